"""The learned weights, and the frozen densities that they are trained against.

Scoring each event exactly would cost far more than learning it, so the steps of `descent` read
coarse tables that are rebuilt now and then. The schedule depends on counts alone and the tables are
saved with the model, so neither batching nor a restart can change a step.
"""

import math
from typing import NamedTuple

import numpy as np

from streamnb._jit import Floats, Ints
from streamnb.model.densities.fitted import Densities
from streamnb.model.densities.sparse_rows import SparseRows, draws
from streamnb.model.densities.statistics import Statistics, grown
from streamnb.model.limits import MAX_CLASSES
from streamnb.model.weights import descent
from streamnb.model.weights.descent import CHANNELS, Frozen, ReplayBuffer, Scratch, Weights

KNOTS = 64
CATEGORIES = 256
# Knots times classes in all tables together; a larger model gets coarser ones.
TABLE_BUDGET = 2**22
MEMORY = 2048
REPLAYS = 1
# About how many parameters a KDE amounts to: the kernel's height times the bandwidths it spans.
KDE_FREEDOM = 5.0
# A class or feature takes part once it has been seen this often, so a flood of names costs no time.
ESTABLISHED = 4
LONGEST_INTERVAL = 4096
# The prior is evidence too, and is bounded like the rest.
LEAST_LOG_PRIOR = -20.0
# Fresh events contradict the weights when they drive the log of the logits' scale below this. Each
# nat further down, the weights fade this many times as fast as the densities do.
CONTRADICTED = -0.5
FADING = 16.0


class EffectiveWeights(NamedTuple):
    """What turns evidence into logits: bias + Σ (shared + own) · evidence."""

    bias: Floats  # By class.
    log_prior: Floats  # The prior that `bias` was trained under.
    shared: Floats  # By feature and channel.
    own: Floats  # By cell and channel.


def fixed_weights(densities: Densities) -> EffectiveWeights:
    """Plain naive Bayes."""
    own = np.zeros((len(densities.normals), CHANNELS))
    return EffectiveWeights(
        densities.log_prior, densities.log_prior, densities.families.shares, own
    )


class Calibration:
    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        half_life = statistics.options.half_life
        # The sample reaches back as far as the densities remember.
        self._horizon = max(half_life / math.log(2.0), 2.0) if half_life else math.inf
        self.slots = int(min(MEMORY, self._horizon / 2))
        self.progress = np.zeros(1, descent.PROGRESS)
        self.progress["due"] = descent.SOONEST
        self.progress["mean_weight"] = 1.0
        self.weights = Weights(
            np.zeros((0, CHANNELS), descent.WEIGHT),
            np.zeros((0, CHANNELS), descent.WEIGHT),
            np.zeros(0, descent.WEIGHT),
        )
        self.memory = ReplayBuffer(
            np.zeros(self.slots, np.int64),
            np.zeros(self.slots),
            np.zeros(self.slots, np.int64),
            np.zeros((0, 0), np.int16),
            np.zeros((0, 0)),
        )
        self.frozen = _nothing_frozen(np.full(MAX_CLASSES, ESTABLISHED))

    def learn(self, batch: SparseRows) -> int:
        """Step on the first rows of `batch`, up to when `refresh` is due; returns how many."""
        statistics, frozen = self._statistics, self.frozen
        events = statistics.events
        batch = batch.rows(0, int(self.progress["due"][0]) - events)
        width = int((batch.starts[1:] - batch.starts[:-1]).max())
        self._reserve(min(events + len(batch.classes), self.slots), width)
        width, classes = self.memory.values.shape[1], len(frozen.classes)
        places = np.full(len(statistics.tallies), -1)
        places[frozen.classes] = np.arange(classes)
        scratch = Scratch(
            places,
            np.empty(width, np.int64),
            np.empty(width),
            np.empty((width, classes, CHANNELS)),
            np.empty(classes),
            np.empty(classes),
        )
        chances = draws(statistics.options.seed, events, len(batch.classes), 3 + REPLAYS)
        state = (self.progress, frozen, self.weights, self.memory, scratch)
        return descent.learn(*state, batch, chances, events, self.slots, self._horizon)

    def refresh(self) -> None:
        """Freeze the densities anew, if that is due."""
        statistics, progress = self._statistics, self.progress[0]
        events = statistics.events
        if events < progress["due"]:
            return
        self._fade(events - progress["frozen_at"])
        interval = min(events / 16, LONGEST_INTERVAL, self._horizon / 8)
        progress["frozen_at"] = events
        progress["due"] = events + max(int(interval), descent.SOONEST)
        progress["mean_weight"] = statistics.mean_weight
        # Classes yet to come have a place too, or the first of them would wait out the interval.
        seen, counts = np.zeros(MAX_CLASSES, np.int64), statistics.tallies["seen"][:MAX_CLASSES]
        seen[: len(counts)] = counts
        patience = np.maximum(seen // 2, ESTABLISHED)
        classes = np.flatnonzero(seen >= ESTABLISHED)
        if len(classes) < 2:
            self.frozen = _nothing_frozen(patience)
            return
        densities = Densities(statistics, classes)
        progress["rate"] = 1.0 / math.sqrt(densities.breadth)
        self.frozen = _freeze(densities, classes, patience)

    def effective(self, densities: Densities, classes: Ints) -> EffectiveWeights:
        shared, own, bias = self.weights
        scale = math.exp(self.progress["log_scale"][0])
        features, cells = len(densities.index), len(densities.normals)
        log_prior = np.maximum(densities.log_prior, LEAST_LOG_PRIOR)
        log_prior[densities.log_prior == -np.inf] = -np.inf
        owners, _ = np.nonzero(densities.index >= 0)
        maturity = np.zeros(cells)
        maturity[densities.index[densities.index >= 0]] = densities.maturity[owners]
        return EffectiveWeights(
            scale * (bias["value"][classes] + log_prior),
            log_prior,
            scale
            * densities.maturity[:, None]
            * (_initial(densities) + shared["value"][:features]),
            scale * maturity[:, None] * own["value"][:cells],
        )

    def _fade(self, events: int) -> None:
        """Forget weights that have stopped working, and let their steps grow again.

        After a drift, small steps would take many half-lives to undo them. Fading them at all
        times would cost accuracy on a stable stream.
        """
        shortfall = CONTRADICTED - self.progress["log_scale"][0]
        if self._statistics.decay and shortfall > 0.0:
            factor = math.exp(-FADING * shortfall * self._statistics.decay * events)
            for weights in self.weights:
                weights["value"] *= factor
                weights["squares"] *= factor

    def _reserve(self, rows: int, width: int) -> None:
        statistics = self._statistics
        shared, own, bias = self.weights
        self.weights = Weights(
            grown(shared, len(statistics.index)),
            grown(own, statistics.cells),
            grown(bias, len(statistics.tallies)),
        )
        self.memory = self.memory._replace(
            features=grown(self.memory.features, rows, width),
            values=grown(self.memory.values, rows, width),
        )


def _initial(densities: Densities) -> Floats:
    """Features overlap, so the more there are, the less each is trusted at first."""
    return np.asarray(densities.families.shares / math.sqrt(densities.breadth))


def _nothing_frozen(patience: Ints) -> Frozen:
    return Frozen(
        np.zeros(0, np.int64),
        np.zeros(0),
        np.zeros((0, CHANNELS)),
        patience,
        np.zeros(1, np.int64),
        np.zeros(0, np.bool_),
        np.zeros((0, CHANNELS)),
        np.zeros((0, 0), np.int64),
        np.zeros(0),
        np.zeros((0, 0, CHANNELS), np.float32),
    )


def _freeze(densities: Densities, classes: Ints, patience: Ints) -> Frozen:
    seen = densities.spreads["seen"]
    chosen = np.flatnonzero(densities.informative & (seen >= 2 * ESTABLISHED))
    if not len(chosen):
        return _nothing_frozen(patience)
    count = chosen[-1] + 1
    most = max(TABLE_BUDGET // (len(chosen) * len(classes)), 4)
    knots = [_knots(densities, feature, most) for feature in chosen.tolist()]
    sizes = np.zeros(count, np.int64)
    sizes[chosen] = [len(some) for some in knots]
    features, values = np.repeat(np.arange(count), sizes), np.concatenate(knots)

    evidence = np.empty((len(values), len(classes), CHANNELS), np.float32)
    step = max(2**16 // len(classes), 1)
    for start in range(0, len(values), step):
        at = features[start : start + step], values[start : start + step]
        block = densities.evidence(*at)
        counted = densities.families.categorical[at[0]]
        if counted.any():
            block[1, counted] = densities.evidence(at[0][counted], at[1][counted], left_out=1.0)[0]
        block *= densities.maturity[at[0], None]
        evidence[start : start + step] = block.transpose(1, 2, 0)
    # A density with k parameters overrates each of its own n events by k/n nats (Akaike, 1974).
    freedom = np.array([2.0, 3.0 * densities.options.components, KDE_FREEDOM, 0.0])
    events = densities.normals["events"][densities.index].max(
        axis=0, where=densities.index >= 0, initial=1.0
    )
    return Frozen(
        classes,
        np.maximum(densities.log_prior, LEAST_LOG_PRIOR),
        freedom / (freedom + events[:, None]),
        patience,
        np.concatenate([[0], np.cumsum(sizes)]),
        densities.families.categorical[:count].copy(),
        _initial(densities)[:count],
        densities.index[:count],
        values,
        evidence,
    )


def _knots(densities: Densities, feature: int, most: int) -> Floats:
    if densities.families.categorical[feature]:
        codes, weights = densities.categories(feature)
        return np.sort(codes[np.argsort(-weights, kind="stable")[: min(CATEGORIES, most)]])
    marks = densities.landmarks(feature, 32)
    count = min(KNOTS, most, 2 * int(densities.spreads["seen"][feature]))
    return marks[np.rint(np.arange(count) * (len(marks) - 1) / (count - 1)).astype(np.int64)]
