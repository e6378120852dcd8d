"""The threshold that keeps a class's alerts to a share of the events.

It is a quantile of the log-odds that recent versions gave to the labelled events. Late labels come
in bursts, and the weights wander, which moves the log-odds together. So each is counted from its
version's level on a steady sample: a quantile of the ordinary events, or, where the highest
log-odds are far above that and so move by themselves, their mean.
"""

import numpy as np

from streamnb.jit import Floats
from streamnb.model.samples import RECENT, EventBuffer
from streamnb.model.scoring.exact import Predictor, log_odds
from streamnb.model.state import BUDGET_BINS, State

# The budget's bins, by their edges in log-odds: finest near the level, and beyond any posterior.
_EDGES = np.sinh(np.linspace(-7.5, 7.5, BUDGET_BINS - 1))
# The counts fade by half over this many alerts, but over no fewer events than the second.
_ALERTS, _EVENTS = 100, 2000
# The highest log-odds are those of this many times the budget's share, or at least of the second.
_LEVEL_SHARES, _LEAST_SHARE = 2.5, 0.05
_ORDINARY, _OBVIOUS = 0.9, 4.0  # A quantile, and nats above it.
_REFERENCE_EVENTS = 256  # Of the class of alerts, and of all others.


def count_alerts(state: State, predictor: Predictor, name: str, share: float) -> None:
    """Count the recent events, which are all new. `name` is the class of alerts."""
    counts = _recent_counts(state, predictor, name, _level(state, predictor, name, share))
    kept = 0.5 ** (RECENT / max(_ALERTS / share, _EVENTS))
    earlier = state.budget_counts if len(state.budget_counts) else 0 * counts
    # A feature that has just come may spread the log-odds, and then the earlier ones are no guide.
    is_new = state.recent.presence() > np.maximum(state.statistics.seen(), RECENT) / 2
    is_over = counts[_edge(earlier, share) + 1 :].sum() > (1.3 * share + 2 / RECENT) * counts.sum()
    state.budget_counts = counts + kept * earlier * (not (is_over and is_new.any()))


def least_log_odds(state: State, predictor: Predictor, name: str, share: float) -> float:
    """The lowest log-odds of the class `name` that at most `share` of the events reach."""
    level, counts = _level(state, predictor, name, share), state.budget_counts
    if not len(counts) or (state.calibration and _are_no_guide(state, predictor, name)):
        counts = _recent_counts(state, predictor, name, level)
    return float(level + _EDGES[_edge(counts, share)])


def _edge(counts: Floats, share: float) -> int:
    """The lowest edge that at most `share` of the events pass."""
    above = np.cumsum(counts[::-1])[::-1][1:]  # The events beyond each edge.
    return min(int((above > share * counts.sum()).sum()), len(_EDGES) - 1)


def _recent_counts(state: State, predictor: Predictor, name: str, level: float) -> Floats:
    densities, is_old = predictor.densities, len(state.budget_counts) > 0
    events: EventBuffer = state.recent
    weights = events.slots.weights[: events.size]
    if state.calibration and _are_no_guide(state, predictor, name):  # The sample stands in.
        events = state.calibration.sample
        shares = events.importances(densities.classes, predictor.learned_prior) / events.size
        weights = shares * (weights.sum() or 1.0)
    rows, labels = events.matrix(), events.slots.classes[: events.size]
    places = np.argsort(densities.classes)[labels]
    # The model knows an event by heart, as by its card, if its class has learned a category mostly
    # from these events. None to come will score so well, so that is hidden, except at the start.
    for feature in np.flatnonzero(densities.families.discrete & is_old).tolist():
        for place in np.unique(places[~np.isnan(rows[:, feature])]).tolist():
            codes, learned = densities.sample.of(densities.index[feature, place])
            own = np.flatnonzero((places == place) & np.isin(rows[:, feature], codes))
            at = np.searchsorted(codes, rows[own, feature])
            is_memorised = np.bincount(at, weights[own], len(codes)) > learned / 2
            rows[own[is_memorised[at]], feature] = np.nan
    if len(predictor.replaced):  # An event whose label was replaced is there twice.
        weights = weights * (1.0 - predictor.replaced.sum(axis=1)).clip(0.0)[places]
    weights = weights * (_mix(predictor, name) / predictor.learned_prior.clip(1e-100))[places]
    bins = np.searchsorted(_EDGES, _log_odds(predictor, rows, name) - level)
    return np.bincount(bins, weights, BUDGET_BINS).astype(float)


def _are_no_guide(state: State, predictor: Predictor, name: str) -> bool:
    """Whether recent events are few, or their labels change a tenth as often as in a fair order."""
    if state.recent.size < min(state.events, RECENT // 2):  # A model of format 1 kept none.
        return True
    is_own = state.recent.slots.classes[: state.recent.size] == state.vocabulary.classes[name]
    shares = np.array([is_own.mean(), state.class_events[name] / state.events])
    changes, fair = np.count_nonzero(np.diff(is_own)), 2 * len(is_own) * shares * (1 - shares)
    return bool(changes + 1 < fair.max() / 10 and not len(predictor.replaced))


def _mix(predictor: Predictor, name: str) -> Floats:
    """The classes' shares among the events to come.

    `priors` that make the class `name` rarer undo a sample. Others only say how much it matters.
    """
    place = predictor.classes.index(name)
    return min(predictor.learned_prior, predictor.prior, key=lambda shares: shares[place])


def _level(state: State, predictor: Predictor, name: str, share: float) -> float:
    if not state.calibration or not (sample := state.calibration.sample).size:
        return 0.0
    is_own = sample.slots.classes[: sample.size] == state.vocabulary.classes[name]
    own, others = (np.flatnonzero(it)[:_REFERENCE_EVENTS] for it in (is_own, ~is_own))
    prior, sizes = _mix(predictor, name)[predictor.classes.index(name)], [len(own), len(others)]
    weights = np.repeat([prior, 1 - prior] / np.maximum(sizes, 1), sizes)
    found = _log_odds(predictor, sample.matrix(np.append(own, others)), name)
    order, top = np.argsort(-found), np.linspace(0.0, max(_LEVEL_SHARES * share, _LEAST_SHARE), 32)
    highest = np.interp(top, weights[order].cumsum() - weights[order] / 2, found[order]).mean()
    ordinary = found[len(own) :] if len(others) else found
    return float(max(np.quantile(ordinary, _ORDINARY), highest - _OBVIOUS))


def _log_odds(predictor: Predictor, rows: Floats, name: str) -> Floats:
    return log_odds(predictor.posteriors(rows), predictor.classes.index(name))
