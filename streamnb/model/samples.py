"""Whole events that a model keeps: the latest ones, and a sample of all that it remembers.

The latest are what the weights and the joint terms learn from, and what novelty is measured
against. The sample is replayed to the weights, and seeds the joint terms. Both hold an event only
as `common_values` has blurred it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb._jit import Floats, Ints, loop
from streamnb.model.densities.density import SparseRows
from streamnb.model.densities.reservoir import uniform
from streamnb.model.densities.statistics import Statistics
from streamnb.model.file.arrays import VALUE, ArrayReader, Arrays, grown, require
from streamnb.model.limits import MAX_WEIGHT

RECENT, SAMPLED = 1000, 2048
# The slots of the sample that each class may keep for itself, while they add up to at most half.
RESERVED = 256


class Slots(NamedTuple):
    """An event in each slot, padded to the widest."""

    classes: Ints
    weights: Floats
    lengths: Ints
    features: NDArray[np.int16]
    values: Floats


class EventBuffer:
    """Up to `capacity` events, of which the first `size` slots are filled."""

    def __init__(self, name: str, capacity: int, statistics: Statistics) -> None:
        self.name, self.capacity, self.size = name, capacity, 0
        self._statistics = statistics
        (classes, lengths), entries = np.zeros((2, capacity), np.int64), np.zeros((0, 0))
        self.slots = Slots(classes, np.zeros(capacity), lengths, entries.astype(np.int16), entries)

    def matrix(self, slots: Ints | None = None, features: Ints | None = None) -> Floats:
        """The events in `slots` by `features`, with NaN for missing. Either is all by default."""
        slots = np.arange(self.size) if slots is None else slots
        features = np.arange(self._statistics.features) if features is None else features
        columns = np.full(self._statistics.features, -1)
        columns[features] = np.arange(len(features))
        out = np.full((len(slots), len(features)), np.nan)
        _spread(self.slots, slots, columns, out)
        return out

    def write(self, batch: SparseRows, slot: int) -> None:
        """Put the events in the slots from `slot` on, going round at the end. NaN is left out."""
        while width := _append(batch, slot, self.slots):
            self._reserve(self.size, width)

    def presence(self) -> Ints:
        """How many of the events have each feature."""
        features = self.slots.features[: self.size][self._filled()]
        return np.bincount(features, minlength=self._statistics.features)

    def forget(self, feature: int) -> None:
        features, values = self.slots.features[: self.size], self.slots.values[: self.size]
        kept = self._filled() & (features != feature)
        self.slots.lengths[: self.size] = kept.sum(axis=1)
        filled = self._filled()
        features[filled], values[filled] = features[kept], values[kept]

    def arrays(self) -> Arrays:
        own = {field: array[: self.size] for field, array in self.slots._asdict().items()}
        own |= {field: own[field][self._filled()] for field in ("features", "values")}
        return {f"{self.name}.{field}": array for field, array in own.items()}

    def restore(self, reader: ArrayReader) -> None:
        name, take, features = self.name, reader.take, self._statistics.features
        classes = take(f"{name}.classes", np.int64, within=(0, self._statistics.classes - 1))
        size = len(classes)
        require(size <= min(self.capacity, self._statistics.events), f"{name} has too many events")
        lengths = take(f"{name}.lengths", np.int64, size, within=(0, features))
        self._reserve(size, lengths.max(initial=0))
        self.slots.classes[:size], self.slots.lengths[:size] = classes, lengths
        self.slots.weights[:size] = take(f"{name}.weights", float, size, within=(0, MAX_WEIGHT))
        filled, count = self._filled(), lengths.sum()
        numbers = take(f"{name}.features", np.int16, count, within=(0, features - 1))
        self.slots.features[filled] = numbers
        self.slots.values[filled] = take(f"{name}.values", float, count, within=VALUE)

    def _filled(self) -> NDArray[np.bool_]:
        return np.arange(self.slots.values.shape[1]) < self.slots.lengths[: self.size, None]

    def _reserve(self, size: int, width: int) -> None:
        self.size, (features, values) = size, self.slots[3:]
        if size > len(values) or width > values.shape[1]:
            roomier = grown(features, size, width), grown(values, size, width)
            self.slots = Slots(*self.slots[:3], *(each[: self.capacity] for each in roomier))


class RecentEvents(EventBuffer):
    """A ring, in which the next event goes to the slot `head`."""

    def __init__(self, statistics: Statistics) -> None:
        super().__init__("recent", RECENT, statistics)
        self.head = 0

    def add(self, batch: SparseRows) -> None:
        self._reserve(min(self.size + len(batch.classes), self.capacity), 0)
        self.write(batch, self.head)
        self.head = (self.head + len(batch.classes)) % self.capacity

    def latest(self, count: int) -> Ints:
        """The slots of the last `count` events, oldest first."""
        return np.arange(self.head - count, self.head) % self.capacity

    def arrays(self) -> Arrays:
        return super().arrays() | {"recent.head": np.array([self.head])}

    def restore(self, reader: ArrayReader) -> None:
        super().restore(reader)
        ends = (0, self.capacity - 1) if self.size == self.capacity else (self.size, self.size)
        self.head = int(reader.take("recent.head", np.int64, 1, within=ends)[0])


class ReplayBuffer(EventBuffer):
    """A reservoir sample (Vitter, 1985) that keeps room for each rare class."""

    def __init__(self, statistics: Statistics, horizon: float) -> None:
        """It reaches back about `horizon` events."""
        super().__init__("memory", int(min(SAMPLED, horizon / 2)), statistics)
        self._horizon = horizon

    def offer(self, source: EventBuffer, slots: Ints, established: Ints) -> None:
        """Offer the latest events, in `slots`. Room is kept for the `established` classes."""
        statistics, size = self._statistics, self.size
        events, seen = statistics.events, statistics.tallies["seen"][: statistics.classes]
        reserved = np.zeros(len(seen), np.int64)
        reserved[established] = min(RESERVED, self.capacity // max(2 * len(established), 1))
        span = min(events, self._horizon)
        chances = np.maximum(self.capacity / span, reserved / np.maximum(seen * span / events, 1.0))
        self._reserve(min(size + len(slots), self.capacity), source.slots.values.shape[1])
        held = np.bincount(self.slots.classes[:size], minlength=len(seen))
        random = statistics.options.seed, events - len(slots)
        _sample(source.slots, slots, random, (chances, reserved, held), size, self.slots)

    def importances(self, prior: Floats) -> Floats:
        """By slot, weights that average 1 and give each class its share in `prior`."""
        classes, weights = self.slots.classes[: self.size], self.slots.weights[: self.size]
        totals = np.maximum(np.bincount(classes, weights, len(prior)), 1e-300)
        return np.asarray(weights / totals[classes] * (prior * self.size)[classes])


@loop
def _append(batch: SparseRows, head: int, ring: Slots) -> int:
    """Returns 0, or the width that `ring` must have first."""
    count, capacity = len(batch.classes), len(ring.classes)
    for row in range(count):
        if batch.starts[row + 1] - batch.starts[row] > ring.values.shape[1]:
            return int(batch.starts[row + 1] - batch.starts[row])
    for row in range(max(count - capacity, 0), count):
        slot = (head + row) % capacity
        ring.classes[slot], ring.weights[slot] = batch.classes[row], batch.weights[row]
        length = 0
        for entry in range(np.uint64(batch.starts[row]), np.uint64(batch.starts[row + 1])):
            ring.features[slot, length] = batch.features[entry]
            ring.values[slot, length] = batch.values[entry]
            length += not np.isnan(batch.values[entry])
        ring.lengths[slot] = length
    return 0


@loop
def _sample(source: Slots, slots: Ints, random: Any, quotas: Any, size: int, out: Slots) -> None:
    """By class: the `chances` that an event is taken, and the slots `reserved` and `held`."""
    (seed, clock), (chances, reserved, held), capacity = random, quotas, len(out.classes)
    for row, slot in enumerate(slots):
        label, target = source.classes[slot], size
        if size < capacity:
            size += 1
        elif uniform(seed, clock + row, 1) < chances[label]:
            target = int(uniform(seed, clock + row, 2) * capacity)
            for _ in range(capacity):
                owner = out.classes[target]
                if held[owner] + (owner == label) > reserved[owner]:
                    break
                target = (target + 1) % capacity
            held[out.classes[target]] -= 1
        else:
            continue
        held[label] += 1
        out.classes[target], out.weights[target] = label, source.weights[slot]
        out.lengths[target] = source.lengths[slot]
        for entry in range(source.lengths[slot]):
            out.features[target, entry] = source.features[slot, entry]
            out.values[target, entry] = source.values[slot, entry]


@loop
def _spread(events: Slots, slots: Ints, columns: Ints, out: Floats) -> None:
    for row, slot in enumerate(slots):
        for entry in range(events.lengths[slot]):
            column = columns[events.features[slot, entry]]
            if column >= 0:
                out[row, column] = events.values[slot, entry]
