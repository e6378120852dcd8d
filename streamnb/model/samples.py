"""Whole events that a model keeps, and how much it may keep of each.

The weights and the joint terms learn from the latest events, and novelty is measured against them.
A sample of all that are remembered is replayed to the weights, and seeds the joint terms.

A model is widely read, so it keeps as it came only what many events share:

- A category is named only while it has two events and 1% of its feature's.
- A kept event holds a number exactly only if that number is common. Any other is rounded, to a
  step that follows the gaps between its neighbours, and so the feature's unit and origin too.
- An id, which is a category of a feature whose values hardly ever repeat, becomes a random code.

For this each feature has up to `POINTS` distinct values in ascending order, with a count each.
Numbers are a sample of the latest few thousand. Categories are counted as by Misra and Gries
(1982), which never overstates a count. Nothing says when a point came, or with which others.
"""

import math
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb.jit import Flags, Floats, Ints, Record, Structured, helper, loop
from streamnb.lanes import either
from streamnb.model.bins import below
from streamnb.model.densities.density import SparseRows
from streamnb.model.densities.reservoir import insert, uniform
from streamnb.model.densities.statistics import Statistics
from streamnb.model.file.storage import ArrayReader, Arrays, Stored, blank, grown, named, require
from streamnb.model.input.type_rules import is_card_number
from streamnb.model.limits import MAX_MAGNITUDE, MAX_WEIGHT, MOST_EVENTS, VALUE

RECENT, SAMPLED = 1000, 2048
# The slots of the sample that each class may keep for itself, while they add up to at most half.
RESERVED = 256

POINTS = 256
NAMED_EVENTS, NAMED_SHARE = 2, 0.01
# Categories are counted by their codes. Their text is only ever shown, so its start will do.
SPELLING_LENGTH = 48
# A number is common once it has this count.
COMMON = 3
# After its first values, only this share of a numeric feature's are counted, to save time.
FIRST_VALUES, COUNTED = 2048, 1 / 16
# A step is the mean of this many gaps, and is wide enough to hold this many of the values seen.
# The latter sits off a round number, so that on whole numbers rounding decides nothing.
GAPS, CROWD = 8, 4.0137
# A feature holds ids unless this many of its categories have repeated, and one in this many events.
REPEATS, REPEAT_INTERVAL = 4, 512

_TALLY = np.dtype([(name, "<i8") for name in ("size", "seen", "repeats")])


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
        size = max(self.size, min(slot + len(batch.classes), self.capacity))
        is_wider = len(batch.values) > len(batch.classes) * self.slots.values.shape[1]
        self._reserve(size, np.diff(batch.starts).max() if is_wider else 0)
        _append(batch, slot, self.slots)

    def presence(self, slots: Ints | slice = np.s_[:]) -> Ints:
        """How many of the events have each feature."""
        features = self.slots.features[: self.size][slots][self._filled(slots)]
        return np.bincount(features, minlength=self._statistics.features)

    def forget(self, feature: int) -> None:
        features, values = self.slots.features[: self.size], self.slots.values[: self.size]
        kept = self._filled() & (features != feature)
        self.slots.lengths[: self.size] = kept.sum(axis=1)
        filled = self._filled()
        features[filled], values[filled] = features[kept], values[kept]

    def arrays(self) -> Arrays:
        own, filled = [array[: self.size] for array in self.slots], self._filled()
        return named(self.name, Slots._make([*own[:3], *(array[filled] for array in own[3:])]))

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

    def _filled(self, slots: Ints | slice = np.s_[:]) -> NDArray[np.bool_]:
        return np.arange(self.slots.values.shape[1]) < self.slots.lengths[: self.size][slots, None]

    def _reserve(self, size: int, width: int) -> None:
        self.size, (features, values) = size, self.slots[3:]
        if size > len(values) or width > values.shape[1]:
            roomier = grown(features, size, width), grown(values, size, width)
            self.slots = Slots(*self.slots[:3], *(each[: self.capacity] for each in roomier))


class RecentEvents(EventBuffer):
    """A ring, in which the next event goes to the slot `head`."""

    head = 0

    def add(self, batch: SparseRows) -> None:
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

    def importances(self, classes: Ints, prior: Floats) -> Floats:
        """By slot, weights that average 1 and give each of `classes` its share in `prior`."""
        labels, weights = self.slots.classes[: self.size], self.slots.weights[: self.size]
        shares = np.bincount(classes, prior * self.size, self._statistics.classes)
        totals = np.maximum(np.bincount(labels, weights, len(shares)), 1e-300)
        return np.asarray(weights / totals[labels] * shares[labels])


@loop
def _append(batch: SparseRows, head: int, ring: Slots) -> None:
    count, capacity = len(batch.classes), len(ring.classes)
    for row in range(max(count - capacity, 0), count):
        slot = (head + row) % capacity
        ring.classes[slot], ring.weights[slot] = batch.classes[row], batch.weights[row]
        length = 0
        for entry in range(np.uint64(batch.starts[row]), np.uint64(batch.starts[row + 1])):
            ring.features[slot, length] = batch.features[entry]
            ring.values[slot, length] = batch.values[entry]
            length += not np.isnan(batch.values[entry])
        ring.lengths[slot] = length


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


class Table(NamedTuple):
    """By feature. The first `size` points and counts of a row are in use."""

    tallies: Annotated[Structured, Stored(_TALLY, "features")]
    points: Annotated[Floats, Stored(float, "features", POINTS)]
    counts: Annotated[Ints, Stored(np.int64, "features", POINTS)]


class CommonValues:
    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self.table = blank(Table)
        self.spellings: dict[float, str] = {}  # By code. It also has some that may not be named.
        self._named = 0

    def blur(self, batch: SparseRows, kept: int) -> None:
        """Count the events just learned, and overwrite the last `kept` with what may be kept.

        Earlier events' values become NaN, as does a number with no neighbours to be rounded by.
        """
        statistics, rows = self._statistics, len(batch.classes)
        if len(self.table.tallies) < statistics.features:
            self.table = Table(*(grown(array, statistics.features) for array in self.table))
        # Categories' counts are halved about as often as the densities forget.
        window = max(2 / statistics.decay, 4 / NAMED_SHARE) if statistics.decay else math.inf
        _blur(self.table, statistics.families.discrete, batch, window, rows - kept)

    def note(self, spellings: dict[float, str]) -> None:
        for code, text in spellings.items():
            if len(text) > SPELLING_LENGTH:  # Its end tells it from others that begin alike.
                text = f"{text[: SPELLING_LENGTH - 5]}…{int(code) % 2**16:04x}"
            self.spellings[code] = text
        if len(self.spellings) > 2 * self._named + 4096:
            self.spellings = self.named(range(self._statistics.features))
            self._named = len(self.spellings)

    def named(self, features: Iterable[int]) -> dict[float, str]:
        """By code, the text of these features' common categories, but for card numbers.

        A category can join them only by an event of its own, which brings its text. So a model
        that was saved without that text goes on as one that was not saved.
        """
        known, codes = self.spellings, []
        for feature in features:
            if feature < len(self.table.tallies) and self._statistics.families.discrete[feature]:
                (size, seen, _), points, counts = (array[feature] for array in self.table)
                least = max(NAMED_EVENTS, NAMED_SHARE * seen)
                codes += points[:size][counts[:size] >= least].tolist()
        return {c: known[c] for c in sorted(codes) if c in known and not is_card_number(known[c])}

    def forget(self, feature: int) -> None:
        self.table.tallies[feature : feature + 1] = 0

    def arrays(self) -> Arrays:
        features = self._statistics.features
        tallies, points, counts = (grown(array, features)[:features] for array in self.table)
        used = np.arange(POINTS) < tallies["size"][:, None]
        return {"common": tallies, "common.points": points[used], "common.counts": counts[used]}

    def restore(self, reader: ArrayReader) -> None:
        ranges = {"size": (0, POINTS), "seen": (0, MOST_EVENTS), "repeats": (0, MOST_EVENTS)}
        tallies = reader.take("common", _TALLY, self._statistics.features, within=ranges)
        used, size = np.arange(POINTS) < tallies["size"][:, None], tallies["size"].sum()
        points, counts = blank(Table, features=len(tallies))[1:]
        points[used] = reader.take("common.points", float, size, within=VALUE)
        counts[used] = reader.take("common.counts", np.int64, size, within=(1, MOST_EVENTS))
        require((np.diff(points)[used[:, 1:]] > 0).all(), "the common values are out of order")
        self.table = Table(tallies, points, counts)


@loop
def _blur(table: Table, discrete: Flags, batch: SparseRows, window: float, first: int) -> None:
    seed = batch.seed ^ 1  # The reservoir draws from the batch's own.
    for row in range(len(batch.classes)):
        chance, draw = uniform(seed, batch.clock + row, 0), uniform(seed, batch.clock + row, 1)
        for entry in range(batch.starts[row], batch.starts[row + 1]):
            feature, value = batch.features[entry], batch.values[entry]
            tally = table.tallies[feature]
            tally.seen += 1
            counted = discrete[feature] or tally.seen <= FIRST_VALUES or chance < COUNTED
            if row < first:
                batch.values[entry] = math.nan
                if not counted:
                    continue
            points, counts, size = table.points[feature], table.counts[feature], tally["size"]
            place = below(points[:size], value)
            count = counts[place] if place < size and points[place] == value else 0
            if discrete[feature]:
                if not count and tally.repeats < max(REPEATS, tally.seen // REPEAT_INTERVAL):
                    batch.values[entry] = -1.0 - math.floor(draw * 2.0**48)
                tally.repeats += count == 1
            elif count < COMMON and row >= first:
                batch.values[entry] = _rounded(points[:size], place, value, tally.seen)
            if count:
                counts[place] += counted
            elif size < POINTS:
                if counted:
                    tally["size"] += 1
                    insert(points, counts, size, place, value, np.int64(1))
            elif discrete[feature]:
                _lower(tally, points, counts, 1, 1)
            elif counted:
                # A number that has repeated loses half its count before it loses its place.
                victim = int(draw * POINTS)
                counts[victim] //= 2
                if not counts[victim]:
                    insert(points, counts, victim, place - (victim < place), value, np.int64(1))
            if discrete[feature] and tally.seen >= window:
                _lower(tally, points, counts, 0, 2)
                tally.seen, tally.repeats = (tally.seen + 1) // 2, tally.repeats // 2


@helper
def _rounded(points: Floats, place: int, value: float, seen: int) -> float:
    """`value` on a lattice that starts a quarter of a step above the nearest of `points`."""
    size, gaps = len(points), min(GAPS, len(points) // 2)
    if not gaps:
        return math.nan
    lower, upper = max(place - 1, 0), min(place, size - 1)
    place = either(value - points[lower] < 1.001 * (points[upper] - value), lower, upper)
    # The narrower side sets the step, so that an outlier among the points does not.
    before = points[place] - points[place - gaps] if place >= gaps else math.inf
    above = points[place + gaps] - points[place] if place + gaps < size else math.inf
    step = max(min(before, above) / gaps * max(CROWD * size / seen, CROWD / 4), 1e-150)
    distance = value - points[place]
    if abs(distance) > 16 * step:  # Far from every point, the step grows with the distance.
        step *= 2.0 ** math.floor(math.log2(abs(distance) / step) - 3)
    rounded = points[place] + step * (np.rint(distance / step - 0.25) + 0.25)
    return float(min(max(rounded, -MAX_MAGNITUDE), MAX_MAGNITUDE))


@helper
def _lower(tally: Record, points: Floats, counts: Ints, less: int, divisor: int) -> None:
    """Lower every count, and drop the points that have none left."""
    size = 0
    for place in range(tally["size"]):
        points[size], counts[size] = points[place], (counts[place] - less) // divisor
        size += counts[size] > 0
    tally["size"] = size
