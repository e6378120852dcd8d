"""The threshold that keeps one class's alerts at a share of all events.

It is a quantile of the log-odds that recent versions gave to the labelled events. Late labels come
in bursts, which move all of a model's log-odds up or down together. So each is counted from its
version's level: a high quantile of what that version gives to a steady sample of ordinary events.
"""

import numpy as np

from streamnb._jit import Floats
from streamnb.model.samples import RECENT
from streamnb.model.scoring.exact import Predictor
from streamnb.model.state import BUDGET_BINS, State

# The bins' edges, in log-odds. They are finest near the level, and reach beyond any posterior.
_EDGES = np.sinh(np.linspace(-7.5, 7.5, BUDGET_BINS - 1))
# The counts fade by half over this many alerts, but over no fewer events than the second.
_ALERTS, _EVENTS = 100, 2000
_REFERENCE_EVENTS, _LEVEL = 256, 0.9


def count(state: State, predictor: Predictor, name: str, share: float) -> None:
    """Count the recent events, which are all new. `name` is the class of alerts."""
    counts = _recent_counts(state, predictor, name, _level(state, predictor, name))
    kept = 0.5 ** (RECENT / max(_ALERTS / share, _EVENTS))
    earlier = state.budget_counts
    state.budget_counts = kept * earlier + counts if len(earlier) else counts


def threshold(state: State, predictor: Predictor, name: str, share: float) -> float:
    """The lowest posterior that at most `share` of the events reach."""
    level, counts = _level(state, predictor, name), state.budget_counts
    counts = counts if len(counts) else _recent_counts(state, predictor, name, level)
    above = np.cumsum(counts[::-1])[::-1][1:]  # The events beyond each edge.
    edge = _EDGES[min(int((above > share * counts.sum()).sum()), len(_EDGES) - 1)]
    return float(np.exp(-np.logaddexp(0.0, -(level + edge))))


def _recent_counts(state: State, predictor: Predictor, name: str, level: float) -> Floats:
    recent, densities, is_old = state.recent, predictor.densities, len(state.budget_counts) > 0
    places = np.argsort(densities.classes)[recent.slots.classes[: recent.size]]
    rows, weights = recent.matrix(), recent.slots.weights[: recent.size]
    # The model knows an event by heart, as by its card, if its class has learned a category mostly
    # from these events. None to come will score so well, so that is hidden, except at the start.
    for feature in np.flatnonzero(densities.families.discrete & is_old).tolist():
        for place in np.unique(places[~np.isnan(rows[:, feature])]).tolist():
            codes, learned = densities.sample.of(densities.index[feature, place])
            own = np.flatnonzero((places == place) & np.isin(rows[:, feature], codes))
            at = np.searchsorted(codes, rows[own, feature])
            is_memorised = np.bincount(at, weights[own], len(codes)) > learned / 2
            rows[own[is_memorised[at]], feature] = np.nan
    if predictor.correction:  # An event whose label was replaced is there twice.
        weights = weights * (1.0 - predictor.correction.shares.sum(axis=1)).clip(0.0)[places]
    bins = np.searchsorted(_EDGES, _log_odds(predictor, rows, name) - level)
    return np.bincount(bins, weights, BUDGET_BINS).astype(float)


def _level(state: State, predictor: Predictor, name: str) -> float:
    if not state.calibration or not (sample := state.calibration.sample).size:
        return 0.0
    classes = sample.slots.classes[: min(sample.size, _REFERENCE_EVENTS)]
    rows = sample.matrix(np.flatnonzero(classes == np.bincount(classes).argmax()))
    return float(np.quantile(_log_odds(predictor, rows, name), _LEVEL))


def _log_odds(predictor: Predictor, rows: Floats, name: str) -> Floats:
    posteriors = predictor.posteriors(rows)[:, predictor.classes.index(name)]
    posteriors = posteriors.clip(1e-300, 1 - 1e-16)
    return np.asarray(np.log(posteriors) - np.log1p(-posteriors))
