"""The weight of each feature's evidence, and the tables against which `descent` learns it.

The tables are coarse and frozen for a while, since scoring each event exactly would dwarf learning
it. The steps follow a drift quickly, and so jitter when there is none. The stack therefore gets two
terms: the sum under the weights' running mean, and what the latest weights add to that.
"""

import math

import numpy as np

from streamnb.jit import Floats, Ints, Structured, loop
from streamnb.lanes import padded
from streamnb.model.bins import quantiles
from streamnb.model.densities.statistics import CHANNELS, Densities, Statistics
from streamnb.model.file.storage import ArrayReader, Arrays, blank, grown, named, require
from streamnb.model.limits import COUNT, MAX_CLASSES, MAX_WEIGHT, MIN_WEIGHT
from streamnb.model.samples import EventBuffer, RecentEvents, ReplayBuffer
from streamnb.model.weights import descent
from streamnb.model.weights.descent import MEAN, SQUARES, VALUE, Frozen, Scratch, Weights

# Bounds on the events between two freezes.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 8, 4096
# The tables' knots follow this many recent events, and as many from the sample.
KNOT_EVENTS = 256
# The mean spans the latter half of all the loss so far, or this many nats if that is less.
MEAN_SPAN = 3000.0
# Fresh events contradict the weights when they drive the log of the logits' scale below this. Each
# nat further down, the weights fade this many times as fast as the densities do.
CONTRADICTED = -0.5
FADING = 32.0

PROGRESS = np.dtype(
    [(name, "<i8") for name in ("frozen_at", "due", "run_label", "run_length")]
    + [(name, "<f8") for name in ("rate", "mean_weight", "log_scale", "scale_squares")]
    + [("block_start", "<i8"), ("loss", "<f8")]
)
_RANGES = {"rate": (0.0, 10.0), "mean_weight": (MIN_WEIGHT / 2, 2 * MAX_WEIGHT), "loss": COUNT}
_RANGES |= {"log_scale": (-10.0, 10.0), "scale_squares": (0.0, descent.MOST_SQUARES)}

# The most knots of a number, and of any other feature.
KNOTS, CATEGORIES = 64, 256
# Knots times classes in all tables together; a larger model gets coarser ones.
TABLE_BUDGET = 2**22
# About how many parameters a KDE amounts to: the kernel's height times the bandwidths it spans.
KDE_FREEDOM = 5.0
# A class or feature takes part once it has been seen this often, so a flood of names costs no time.
ESTABLISHED = 4

_DEVIATIONS = np.array([-6.0, -4.0, -3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 6.0])
_NO_TABLES = blank(Frozen, edges=1)


class FeatureWeights:
    def __init__(self, statistics: Statistics, recent: RecentEvents, sample: ReplayBuffer) -> None:
        self._statistics, self._recent, self._sample = statistics, recent, sample
        self.progress = np.zeros(1, PROGRESS)
        self.progress["due"], self.progress["mean_weight"] = SHORTEST_INTERVAL, 1.0
        self._weights = blank(Weights)
        self._use(_NO_TABLES._replace(patience=np.full(MAX_CLASSES, ESTABLISHED)))

    @property
    def weights(self) -> Weights:
        """For every feature, cell and class so far."""
        sizes = self._statistics.features, self._statistics.cells, self._statistics.classes
        if tuple(map(len, self._weights)) != sizes:
            own = zip(self._weights, sizes, strict=True)
            self._weights = Weights(*(grown(array, size)[:size] for array, size in own))
        return self._weights

    def test(self, events: EventBuffer, slots: Ints, terms: int) -> Floats:
        """The stack's evidence by term, event and padded place, with the first two filled in."""
        sums = np.zeros((terms, len(slots), padded(len(self.frozen.classes))))
        model = self.frozen, self.weights, self._scratch
        descent.test(model, events.slots, slots, events is self._sample, sums)
        sums[1] -= sums[0]
        return sums

    def importances(self, slots: Ints) -> Floats:
        """Of recent events: each one's weight over the mean."""
        return np.asarray(self._recent.slots.weights[slots] / self.progress["mean_weight"][0])

    def learn(
        self, slots: Ints, importances: Floats, log_prior: Floats, came: tuple[Floats, Floats]
    ) -> None:
        """Step on the latest events. The importance of one in a burst becomes 0.

        `came` is their `came_as`, and then the sample's.
        """
        statistics, progress, weights = self._statistics, self.progress[0], self.weights
        shares = self._sample.importances(self.frozen.classes, np.exp(self.frozen.log_prior))
        seen = statistics.tallies["seen"].copy()
        fresh = self._recent.slots, slots, importances, seen, log_prior, came
        past = self._sample.slots, shares, statistics.options.seed, statistics.events - len(slots)
        model = self.frozen, weights, self._scratch
        if loss := descent.learn(self.progress, model, fresh, past, statistics.decay > 0):
            progress["loss"] = min(progress["loss"] + loss / 2, MEAN_SPAN)
            share = loss / max(progress["loss"], loss)
            for own in weights:
                own[:, MEAN] += share * (own[:, VALUE] - own[:, MEAN])

    def admit(self, labels: Ints) -> int:
        """How many of the next events, which have these labels, come before a refresh is due."""
        at = self._shortest_interval(), self._statistics.events
        return _admit(self.progress, self.frozen.patience, labels, *at)

    def refresh(self, interval: float) -> bool:
        """Freeze the densities anew if that is due, to last for about `interval` events."""
        statistics, progress, events = self._statistics, self.progress[0], self._statistics.events
        if events < progress["due"]:
            return False
        # After a drift the weights fade, so that their steps grow again, and so do the past events
        # that are replayed. The latest shared weights stay, since they mostly hold afterwards too.
        shortfall, age = CONTRADICTED - progress["log_scale"], events - progress["frozen_at"]
        (shared, own, bias), replayed = self.weights, self._sample.slots.weights
        for array in (shared[:, SQUARES:], own, bias, replayed) if shortfall > 0.0 else ():
            array *= math.exp(-FADING * shortfall * statistics.decay * age)
        progress["frozen_at"], progress["mean_weight"] = events, statistics.mean_weight
        interval = max(int(min(interval, LONGEST_INTERVAL)), self._shortest_interval())
        progress["due"] = events + interval
        # Classes yet to come have a place too, or the first of them would wait out the interval.
        seen = grown(statistics.tallies["seen"].astype(np.int64), MAX_CLASSES)[:MAX_CLASSES]
        classes, tables = np.flatnonzero(seen >= ESTABLISHED), _NO_TABLES
        if len(classes) > 1:
            densities, buffers = Densities(statistics, classes), (self._recent, self._sample)
            progress["rate"] = 1.0 / math.sqrt(densities.breadth * imbalance(densities.prior))
            kept = [it.matrix(np.arange(0, it.size, it.size // KNOT_EVENTS + 1)) for it in buffers]
            tables = freeze(densities, np.concatenate(kept))
        self._use(tables._replace(patience=np.maximum(seen // 2, ESTABLISHED)))
        return True

    def forget(self, feature: int) -> None:
        cells, weights = self._statistics.index[feature], self.weights
        weights.shared[feature], weights.own[cells[cells >= 0]] = 0, 0
        if feature < len((tables := self.frozen).categorical):
            knots = slice(*tables.starts[feature : feature + 2])
            tables.initial[feature] = tables.knots[knots] = tables.evidence[knots] = 0

    def arrays(self) -> Arrays:
        own = named("weights", self.weights) | named("frozen", self.frozen)
        return own | {"progress": self.progress}

    def restore(self, reader: ArrayReader) -> None:
        statistics, events = self._statistics, self._statistics.events
        ranges = _RANGES | {"run_length": (0, events), "block_start": (0, events)}
        ranges["frozen_at"] = max(events - LONGEST_INTERVAL, 0), events
        ranges["due"] = events + 1, events + LONGEST_INTERVAL
        ranges["run_label"] = 0, statistics.classes - 1
        self.progress = reader.take("progress", PROGRESS, 1, within=ranges)
        sizes = {name: getattr(statistics, name) for name in ("features", "cells", "classes")}
        self._weights = reader.read(Weights, "weights", **sizes)
        squares = np.concatenate([own[:, SQUARES] for own in self._weights], axis=None)
        require(squares.min(initial=0.0) >= 0, "the weights' steps are out of range")
        tables = reader.read(Frozen, "frozen")
        require(
            (np.diff(tables.classes, append=statistics.classes) > 0).all()
            and (np.diff(tables.starts, append=len(tables.knots)) >= 0).all()
            and len(tables.starts) - 1 == len(tables.categorical) <= statistics.features
            and (tables.cells < statistics.cells).all(),
            "the frozen tables are out of bounds",
        )
        self._use(tables)

    def _shortest_interval(self) -> int:
        """Large tables take long to freeze, and a few events change little in them."""
        tables = self.frozen
        return max(SHORTEST_INTERVAL, len(tables.classes), min(tables.cells.size // 24, 512))

    def _use(self, tables: Frozen) -> None:
        self.frozen, self.places = tables, np.full(MAX_CLASSES, -1)  # By class; -1 for none.
        width, count = self._statistics.features, len(tables.classes)
        self.places[tables.classes] = np.arange(count)
        room, logits = np.empty((width + 1, count, CHANNELS)), np.full((2, padded(count)), -np.inf)
        self._scratch = Scratch(self.places, np.empty(width, np.int64), room[1:], room[0], *logits)


def imbalance(prior: Floats) -> float:
    """How many times as far a step moves a logit as with balanced classes, since a class's evidence
    reaches the log of its rarity. At the usual rate the weights would follow each rare event."""
    surprise = np.average(-np.log(prior), weights=prior * (1.0 - prior))
    return max(float(surprise) / math.log(len(prior)), 1.0)


@loop
def _admit(state: Structured, patience: Ints, labels: Ints, shortest: int, clock: int) -> int:
    """The tables are due early when a class has grown by half."""
    progress = state[0]
    for row, label in enumerate(labels):
        patience[label] -= 1
        if patience[label] <= 0:
            progress.due = min(progress.due, max(progress.frozen_at + shortest, clock + row + 1))
        if clock + row + 1 >= progress.due:
            return row + 1
    return len(labels)


def freeze(densities: Densities, events: Floats) -> Frozen:
    """`events` has a row for each of some kept events, and a column for each feature."""
    chosen = np.flatnonzero(densities.informative & (densities.spreads["seen"] >= 2 * ESTABLISHED))
    if not len(chosen):
        return _NO_TABLES
    classes, count = densities.classes, chosen[-1] + 1
    knots = _knots(densities, chosen, events, max(TABLE_BUDGET // (len(chosen) * len(classes)), 8))
    is_new = knots > np.pad(knots[:, :-1], ((0, 0), (1, 0)), constant_values=-np.inf)
    features, values = chosen[np.nonzero(is_new)[0]], knots[is_new]

    evidence = np.empty((len(values), len(classes), CHANNELS), np.float32)
    step = max(2**14 // len(classes), 1)
    for start in range(0, len(values), step):
        at = features[start : start + step], values[start : start + step]
        block = densities.evidence(*at)
        if (counted := densities.families.discrete[at[0]]).any():
            block[1, counted] = densities.evidence(at[0][counted], at[1][counted], left_out=True)[0]
        evidence[start : start + step] = block.transpose(1, 2, 0)
    # A density with k parameters overrates each of its own n events by k/n nats (Akaike, 1974).
    freedom = np.array([2.0, 3.0 * densities.options.components, KDE_FREEDOM, 0.0])
    sizes = np.where(densities.index >= 0, densities.normals["events"][densities.index], 1.0)
    optimism = freedom / (freedom + sizes.max(axis=0, initial=1.0)[:, None])
    by_class = classes, np.maximum(densities.log_prior, descent.LEAST_LOG_PRIOR), optimism
    categorical = densities.families.discrete[:count].astype(np.uint8)
    by_feature = categorical, densities.trust[:count], densities.index[:count]
    starts = features.searchsorted(np.arange(count + 1))
    return Frozen(*by_class, _NO_TABLES.patience, starts, *by_feature, values, evidence)


def _knots(densities: Densities, chosen: Ints, events: Floats, most: int) -> Floats:
    """By chosen feature, sorted and padded with NaN.

    A number's are quantiles of the events, which find its spikes, and of marks around each class's
    mean, which find a rare class and the tails.
    """
    index, spreads = densities.index[chosen], densities.spreads[chosen]
    normals, count = densities.normals[index], min(KNOTS, most)
    deviations = np.where(index >= 0, np.sqrt(normals["variance"]), np.nan)
    marks = normals["mean"][..., None] + deviations[..., None] * _DEVIATIONS
    fences = spreads["low"][:, None], spreads["high"][:, None]
    own = quantiles(marks.reshape(len(chosen), -1), count * 3 // 8)
    kept = quantiles(events.T[chosen], count - own.shape[1] - 2)
    knots = np.full((len(chosen), min(CATEGORIES, most)), np.nan)
    knots[:, :count] = np.sort(np.clip(np.hstack([*fences, own, kept]), *fences))
    for row in np.flatnonzero(~densities.families.numeric[chosen]).tolist():
        if densities.families.discrete[chosen[row]]:
            codes, weights = densities.categories(chosen[row])
            own = np.sort(codes[np.argsort(-weights, kind="stable")[: knots.shape[1]]])
        else:
            own = quantiles(densities.knots(chosen[row]), knots.shape[1])
        knots[row] = np.append(own, np.full(knots.shape[1] - len(own), np.nan))
    return knots
