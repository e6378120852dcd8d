"""The learned weights, and the frozen densities that they are trained against.

The steps of `descent` read the tables of `frozen`, which are rebuilt now and then. The schedule
depends on counts alone and the tables are saved with the model, so neither batching nor a restart
can change a step.
"""

import math
from typing import NamedTuple

import numpy as np

from streamnb._jit import Floats, Ints
from streamnb.model.densities.fitted import Densities
from streamnb.model.densities.sparse_rows import SparseRows, draws
from streamnb.model.densities.statistics import Statistics
from streamnb.model.file.arrays import VALUE, Arrays, Reader, grown
from streamnb.model.limits import MAX_CLASSES, MAX_WEIGHT, MIN_WEIGHT
from streamnb.model.weights import descent, frozen
from streamnb.model.weights.descent import CHANNELS, WEIGHT, ReplayBuffer, Scratch, Weights
from streamnb.model.weights.frozen import ESTABLISHED, LEAST_LOG_PRIOR

MEMORY = 2048
REPLAYS = 1
LONGEST_INTERVAL = 4096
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
            np.zeros((0, CHANNELS), WEIGHT),
            np.zeros((0, CHANNELS), WEIGHT),
            np.zeros(0, WEIGHT),
        )
        self.memory = ReplayBuffer(
            np.zeros(self.slots, np.int64),
            np.zeros(self.slots),
            np.zeros(self.slots, np.int64),
            np.zeros((0, 0), np.int16),
            np.zeros((0, 0)),
        )
        self.frozen = frozen.nothing(np.full(MAX_CLASSES, ESTABLISHED))

    def learn(self, batch: SparseRows) -> int:
        """Step on the first rows of `batch`, up to when `refresh` is due; returns how many."""
        statistics, tables = self._statistics, self.frozen
        events = statistics.events
        batch = batch.rows(0, int(self.progress["due"][0]) - events)
        width = int((batch.starts[1:] - batch.starts[:-1]).max())
        self._reserve(min(events + len(batch.classes), self.slots), width)
        width, classes = self.memory.values.shape[1], len(tables.classes)
        places = np.full(len(statistics.tallies), -1)
        places[tables.classes] = np.arange(classes)
        scratch = Scratch(
            places,
            np.empty(width, np.int64),
            np.empty(width),
            np.empty((width, classes, CHANNELS)),
            np.empty(classes),
            np.empty(classes),
            np.empty(CHANNELS),
        )
        chances = draws(statistics.options.seed, events, len(batch.classes), 3 + REPLAYS)
        state = (self.progress, tables, self.weights, self.memory, scratch)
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
            self.frozen = frozen.nothing(patience)
            return
        densities = Densities(statistics, classes)
        progress["rate"] = 1.0 / math.sqrt(densities.breadth)
        self.frozen = frozen.freeze(densities, classes, patience)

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
            * (frozen.initial(densities) + shared["value"][:features]),
            scale * maturity[:, None] * own["value"][:cells],
        )

    def forget(self, feature: int) -> None:
        cells, memory = self._statistics.index[feature], self.memory
        self.weights.shared[feature : feature + 1] = 0
        self.weights.own[cells[cells >= 0]] = 0
        self.frozen = frozen.without(self.frozen, feature)
        for row in range(min(self._statistics.events, self.slots)):
            kept = np.flatnonzero(memory.features[row, : memory.lengths[row]] != feature)
            memory.lengths[row] = len(kept)
            for entries in (memory.features[row], memory.values[row]):
                entries[: len(kept)] = entries[kept]

    def arrays(self) -> Arrays:
        statistics, weights, memory = self._statistics, self.weights, self.memory
        if not statistics.events:
            return {}
        rows = min(statistics.events, self.slots)
        filled = np.arange(memory.values.shape[1]) < memory.lengths[:rows, None]
        return {
            "progress": self.progress,
            "weights.shared": weights.shared[: statistics.features],
            "weights.own": weights.own[: statistics.cells],
            "weights.bias": weights.bias[: statistics.classes],
            "memory.classes": memory.classes[:rows],
            "memory.weights": memory.weights[:rows],
            "memory.lengths": memory.lengths[:rows],
            "memory.features": memory.features[:rows][filled],
            "memory.values": memory.values[:rows][filled],
        } | {f"frozen.{name}": array for name, array in self.frozen._asdict().items()}

    def restore(self, reader: Reader) -> None:
        statistics, take, memory = self._statistics, reader.take, self.memory
        events, features, classes = statistics.events, statistics.features, statistics.classes
        if not events:
            return
        learned = {"value": (-1e15, 1e15), "squares": (0.0, descent.MOST_SQUARES)}
        ranges = {
            "frozen_at": (max(events - LONGEST_INTERVAL, 0), events),
            "due": (events + 1, events + LONGEST_INTERVAL),
            "run_label": (0, classes - 1),
            "run_length": (0, events),
            "rate": (0.0, 10.0),
            "mean_weight": (MIN_WEIGHT / 2, 2 * MAX_WEIGHT),
            "log_scale": (-10.0, 10.0),
            "scale_squares": learned["squares"],
        }
        self.progress = take("progress", descent.PROGRESS, 1, within=ranges)
        self.weights = Weights(
            take("weights.shared", WEIGHT, features, CHANNELS, within=learned),
            take("weights.own", WEIGHT, statistics.cells, CHANNELS, within=learned),
            take("weights.bias", WEIGHT, classes, within=learned),
        )
        rows = min(events, self.slots)
        memory.classes[:rows] = take("memory.classes", np.int64, rows, within=(0, classes - 1))
        memory.weights[:rows] = take("memory.weights", float, rows, within=(0, MAX_WEIGHT))
        memory.lengths[:rows] = take("memory.lengths", np.int64, rows, within=(0, features))
        filled = np.arange(memory.lengths.max()) < memory.lengths[:rows, None]
        numbers, values = np.zeros(filled.shape, np.int16), np.zeros(filled.shape)
        numbers[filled] = take("memory.features", np.int16, filled.sum(), within=(0, features - 1))
        values[filled] = take("memory.values", float, filled.sum(), within=VALUE)
        self.memory = memory._replace(features=numbers, values=values)
        self.frozen = frozen.restore(reader, statistics)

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
