"""What a model has learned, for people to read: its densities, and what moves its predictions."""

from itertools import combinations

import numpy as np
from msgspec import Struct

from streamnb.jit import Floats
from streamnb.model.densities.statistics import Densities
from streamnb.model.densities.time import WEEK, Time
from streamnb.model.input.columns import Column
from streamnb.model.input.encoding import encode_column, raise_first
from streamnb.model.input.values import for_display, shown
from streamnb.model.limits import MAX_MAGNITUDE
from streamnb.model.options import Family, Options
from streamnb.model.scoring.exact import CERTAIN, Predictor
from streamnb.model.state import State

_FEWEST_EVENTS, _MOST_EVENTS, _MOST_SHARES = 8, 2048, 2**20
# In nats. Beyond this a class is ruled out, and one far value must not outweigh all the others.
_DECISIVE = 20.0

# Pairs are tried among this many features, whose ties are worth most.
_MOST_TIED = 12
_MOST_PAIRS = 10
_LEAST_GAIN = 0.005  # In nats an event.


class ClassSummary(Struct, frozen=True):
    """One feature within one class. `count` is the weight that is still remembered."""

    count: float
    mean: float | None = None
    std: float | None = None
    # The most frequent categories that the model may name, with their shares of `count`.
    categories: dict[str, float] | None = None
    # A time's shares of the 24 hours from midnight, and of the 7 days from Monday.
    hours: list[float] | None = None
    days: list[float] | None = None


class FeatureSummary(Struct, frozen=True):
    name: str
    family: Family
    weights: dict[str, float]  # The trust in each density. In plain naive Bayes they sum to 1.
    classes: dict[str, ClassSummary]  # Only those that have had a value.
    range: tuple[float, float] | None  # Where a plot shows nearly all of a numeric feature.
    contribution: float = 0.0  # How far it moves the log-odds of a typical prediction.


class Interaction(Struct, frozen=True):
    features: tuple[str, str]
    gain: float  # The log loss that reading the two together saves.


class Summary(Struct, frozen=True):
    options: Options
    events: int
    class_counts: dict[str, float]
    features: tuple[FeatureSummary, ...]
    interactions: tuple[Interaction, ...]


def summarise(state: State, predictor: Predictor) -> Summary:
    moved, numbers = contributions(state, predictor), state.vocabulary.numbers
    features = tuple(_describe(state, predictor, numbers[it], moved[it]) for it in state.features)
    pairs = _interactions(state, predictor)
    return Summary(state.options, state.events, state.class_counts, features, pairs)


def _describe(state: State, predictor: Predictor, feature: int, moved: float) -> FeatureSummary:
    densities, schema = predictor.densities, predictor.schema[feature]
    present = densities.index[feature] >= 0
    if not present.any():  # It has started afresh.
        return FeatureSummary(schema.name, schema.family, {}, {}, None)
    cells = densities.index[feature][present]
    labels = [label for label, has in zip(predictor.classes, present, strict=True) if has]
    normals = densities.normals[cells]
    own = np.average(predictor.weights.features[:, feature, present], 1, normals["count"])
    trusted = (own * (densities.maturity[feature] if state.calibration else 1.0)).tolist()
    fitted, shares = densities.of(feature), densities.families.shares[feature]
    weights = {name: trusted[c] for one in fitted for name, c in one.channels.items() if shares[c]}

    classes = {}
    if not schema.is_numeric:
        spellings = state.common.named([feature])
        frequent = for_display([fitted[0].frequent(cell, spellings) for cell in cells])
        for label, cell, named in zip(labels, cells, frequent, strict=True):
            profile = fitted[0].profile(cell) if isinstance(fitted[0], Time) else ()
            count, cycles = float(densities.normals["count"][cell]), (it.tolist() for it in profile)
            classes[label] = ClassSummary(count, None, None, named, *cycles)
        return FeatureSummary(schema.name, schema.family, weights, classes, None, moved)

    deviations = np.sqrt(normals["observed"])
    for label, normal, deviation in zip(labels, normals, deviations.tolist(), strict=True):
        classes[label] = ClassSummary(float(normal["count"]), float(normal["mean"]), deviation)
    reach, moments = 3.5 * np.sqrt(normals["variance"]), state.statistics.moments[cells]
    low = float(max((normals["mean"] - reach).min(), moments["low"].min()))
    high = float(min((normals["mean"] + reach).max(), moments["high"].max()))
    margin = 0.1 * (high - low) or float(reach.max())
    plotted = max(low - margin, -MAX_MAGNITUDE), min(high + margin, MAX_MAGNITUDE)
    return FeatureSummary(schema.name, schema.family, weights, classes, plotted, moved)


def log_density(predictor: Predictor, feature: str, column: Column) -> Floats:
    """log p(x | c) of a number or a category, by value and class. `auto` averages its three.

    A missing value gets NaN, as does every value of a feature that has just started afresh.
    """
    known = {it.name: n for n, it in enumerate(predictor.schema) if it.family != "time"}
    if feature not in known:
        raise ValueError(f"the model has no number or category named {shown(feature)}")
    codes, refusals = encode_column(column, predictor.schema[known[feature]])
    raise_first(refusals, False)
    return log_density_of_codes(predictor.densities, known[feature], codes)


def log_density_of_codes(densities: Densities, number: int, codes: Floats) -> Floats:
    out, present = np.full((len(codes), len(densities.classes)), np.nan), ~np.isnan(codes)
    if not len(densities.cells_of(number)):
        return out
    # Smoothing lays a floor under every category. -1 stands for all that were never seen.
    every = [*densities.categories(number)[0], -1.0] if densities.families.discrete[number] else []
    points = np.append(codes[present], every)
    logs = densities.log_densities(np.full(len(points), number), points)
    shares, has = densities.families.shares[number], densities.index[number] >= 0
    logs = np.logaddexp.reduce(logs[shares > 0] + np.log(shares[shares > 0])[:, None, None])
    # A class that never had the feature gets the density of all the others.
    prior = np.log(densities.prior[has] / densities.prior[has].sum())
    logs[:, ~has] = np.logaddexp.reduce(logs[:, has] + prior, axis=1, keepdims=True)
    out[present], of_every = np.split(logs, [present.sum()])
    return out - np.logaddexp.reduce(of_every) if every else out


def contributions(state: State, predictor: Predictor) -> dict[str, float]:
    """In nats, how far each feature's share of the log-odds lies from its mean, over some events.

    A feature's weight does not say that: a large one on evidence that never varies moves nothing.
    """
    size = len(predictor.features) * len(predictor.classes)
    count = min(max(_MOST_SHARES // size, _FEWEST_EVENTS), _MOST_EVENTS)
    densities, joint = predictor.densities, predictor.joint
    if state.calibration and state.calibration.sample.size:
        sample, prior = state.calibration.sample, (densities.classes, densities.prior)
        slots = np.arange(0, sample.size, sample.size // (count + 1) + 1)
        rows, weights = sample.matrix(slots), sample.importances(*prior)[slots]
    else:
        rows, weights = _drawn(state, densities, count), np.ones(count)
    # A category that came once, such as an id, tells its own event's class but no other's.
    for feature in np.flatnonzero(densities.families.discrete * densities.spreads["seen"]).tolist():
        codes, events = densities.categories(feature, in_events=True)
        rows[~np.isin(rows[:, feature], codes[events > 1.5]), feature] = np.nan
    present = ~np.isnan(rows) * weights[:, None] / weights.sum()

    terms = np.maximum(predictor.terms_by_row(rows), -CERTAIN)
    logits = np.nan_to_num(predictor.bias) + terms.sum(axis=1)
    logits += joint.logits(rows) if joint else 0.0
    terms = np.maximum(terms - terms.max(axis=2, keepdims=True), -_DECISIVE)
    terms -= np.einsum("rf,rfc->fc", present, terms) / np.maximum(present.sum(0), 1e-300)[:, None]

    # Between each event's two most probable classes, in the classes' own order.
    likeliest = np.argsort(-logits, axis=1, kind="stable")[:, :2]
    first, second = likeliest.min(axis=1), likeliest.max(axis=1)
    shares = terms[np.arange(len(rows)), :, first] - terms[np.arange(len(rows)), :, second]
    if joint:
        joint.divide(rows, first, second, parts := np.zeros(rows.shape))
        pairs = first * len(predictor.classes) + second
        for pair in np.unique(pairs).tolist():
            own, counts = parts[pairs == pair], present[pairs == pair]
            shares[pairs == pair] += own - (counts * own).sum(0) / np.maximum(counts.sum(0), 1e-300)
    moved = (present * np.abs(shares)).sum(axis=0)
    if len(predictor.presence):
        how_often = present.sum(axis=0)
        moved += 2 * how_often * (1 - how_often) * np.ptp(predictor.presence, axis=1)
    amounts = moved.tolist()
    return {name: amounts[state.vocabulary.numbers[name]] for name in state.features}


def _drawn(state: State, densities: Densities, count: int) -> Floats:
    """Events as naive Bayes imagines them: a class, and then each feature by itself."""
    random, index = np.random.default_rng(0), densities.index
    edges = np.rint(count * np.cumsum([0, *densities.prior]) / densities.prior.sum()).astype(int)
    held, totals = state.statistics.remembered(densities.classes)
    rows = np.full((count, len(index)), np.nan)
    for feature, label in zip(*np.nonzero(held * np.diff(edges)), strict=True):
        cell, events = index[feature, label], np.arange(edges[label], edges[label + 1])
        events = events[random.random(len(events)) * totals[label] < held[feature, label]]
        (values, weights), normal = densities.sample.of(cell), densities.normals[cell]
        if weights.sum() > 0:
            rows[events, feature] = random.choice(values, len(events), p=weights / weights.sum())
        else:
            drawn = random.normal(normal["mean"], normal["observed"] ** 0.5, len(events))
            rows[events, feature] = drawn if densities.families.numeric[feature] else drawn % WEEK
    return rows


def _interactions(state: State, predictor: Predictor) -> tuple[Interaction, ...]:
    """The pairs of features that act together in the recent events, the strongest first.

    Shuffling a feature among the events of each class keeps all that it says alone, and breaks only
    its ties with the others. Shuffling two alike keeps their own tie, whose worth is what it saves.
    """
    joint, recent = predictor.joint, state.recent
    if joint is None or not recent.size:
        return ()
    rows = recent.matrix()
    truths = np.argsort(predictor.densities.classes)[recent.slots.classes[: recent.size]]
    every, random = np.arange(len(rows)), np.random.default_rng(0)
    partners = np.empty_like(every)
    partners[np.argsort(truths, kind="stable")] = np.lexsort((random.random(len(rows)), truths))
    separate = np.log(predictor.raw_posteriors(rows) + 1e-300) - joint.logits(rows)
    narrow = predictor.narrowed(joint.columns)
    terms = narrow.terms_by_row(rows[:, narrow.numbers]).transpose(1, 0, 2)
    changes = dict(zip(narrow.numbers.tolist(), terms[:, partners] - terms, strict=True))

    def loss(*features: int) -> float:
        shuffled = rows.copy()
        shuffled[:, features] = rows[partners][:, features]
        logits = separate + sum(changes[each] for each in features) + joint.logits(shuffled)
        return float((np.logaddexp.reduce(logits, axis=1) - logits[every, truths]).mean())

    intact = loss()
    alone = {feature: loss(feature) - intact for feature in changes}
    tied = sorted(alone, key=alone.__getitem__, reverse=True)[:_MOST_TIED]
    found = []
    for pair in combinations(sorted(each for each in tied if alone[each] >= _LEAST_GAIN), 2):
        first, second = (alone[each] for each in pair)
        # Each of the two shuffles alone lost the tie, so their sum counts it twice.
        gain = (first + second - (loss(*pair) - intact)) / 2
        found.append(Interaction((predictor.features[pair[0]], predictor.features[pair[1]]), gain))
    found.sort(key=lambda each: -each.gain)
    # Shuffles that spoil the same events overlap by chance, so a pair must stand beside the best.
    least = max(_LEAST_GAIN, found[0].gain / 10) if found else 0.0
    return tuple(each for each in found[:_MOST_PAIRS] if each.gain >= least)
