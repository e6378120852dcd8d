"""A bounded, weighted sample of each cell's values: a KDE's support, or a feature's categories.

Equal values share one point and add their weights, so a cell with few distinct values is counted
exactly. A full cell drops one point per new value by VarOpt sampling (Cohen, Duffield, Kaplan, Lund
and Thorup, 2009): points above a threshold stay with their own weight, and the "light" rest
survive in proportion to theirs and then weigh the threshold. Every total stays unbiased. Equal
weights give a uniform reservoir, and fading weights a time-biased one.

Each cell's points lie in order of value in a block of one shared pool. Blocks double as they fill.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from streamnb.jit import Floats, Ints, Record, Structured, helper, inlined, loop, vectorised
from streamnb.model.bins import below
from streamnb.model.densities.density import SparseRows, Support
from streamnb.model.file.storage import ArrayReader, Arrays, grown, require, require_within
from streamnb.model.limits import MAX_SUPPORT, VALUE

FIRST_CAPACITY = 2
STRIDE = 64  # Points that a search passes over at once.
WEIGHT_STEPS = 4  # With smoothing, a new point's weight is rounded to this many steps a doubling.

BLOCK = np.dtype(
    [(name, "<i8") for name in ("start", "capacity", "size", "light")]
    # A point weighs scale * max(its stored weight, threshold). No heavy one is below `lightest`.
    + [(name, "<f8") for name in ("threshold", "lightest", "scale")]
)


class Pool(NamedTuple):
    values: Floats
    weights: Floats
    marks: Ints  # The end of the last block, and how many more points may be granted.


class Reservoir:
    def __init__(self) -> None:
        self.blocks = np.zeros(0, BLOCK)  # By cell.
        self.pool = Pool(np.zeros(0), np.zeros(0), np.array([0, MAX_SUPPORT]))

    def update(self, batch: SparseRows, limits: Ints, blur: bool) -> None:
        """Learn `batch`, with at most `limits[feature]` points to a cell."""
        entry = 0
        while (entry := _update(self.blocks, self.pool, batch, limits, blur, entry)) >= 0:
            values, weights = (grown(array, len(array) + 1024) for array in self.pool[:2])
            self.pool = Pool(values, weights, self.pool.marks)

    def sample(self, cells: Ints | slice, *, stored: bool = False) -> Support:
        """The points of `cells`, with their true weights or else as `stored`."""
        blocks = self.blocks[cells]
        size = blocks["size"].sum()
        out = Support(np.zeros(len(blocks) + 1, np.int64), np.empty(size), np.empty(size))
        _gather(blocks, self.pool, stored, out)
        return out

    def forget(self, cells: Ints) -> None:
        self.pool.marks[1] += self.blocks["capacity"][cells].sum()
        self.blocks[cells] = 0

    def arrays(self, cells: int) -> Arrays:
        blocks, sample = self.blocks[:cells].copy(), self.sample(slice(cells), stored=True)
        blocks["start"] = 0
        return {"blocks": blocks, "support": sample.values, "support_weights": sample.weights}

    def restore(self, reader: ArrayReader, limits: Ints) -> None:
        """`limits` is the most points that each cell may have."""
        self.blocks = blocks = reader.take("blocks", BLOCK, len(limits))
        size, capacity = blocks["size"], blocks["capacity"]
        require(
            ((np.minimum(limits, 1) <= size) & (size <= capacity) & (capacity <= limits)).all()
            and (capacity <= np.maximum(2 * size, FIRST_CAPACITY)).all()
            and (granted := int(capacity.sum())) <= MAX_SUPPORT + FIRST_CAPACITY * len(blocks)
            and ((blocks["light"] >= 0) & (blocks["light"] <= size)).all(),
            "a reservoir has an impossible size",
        )
        ranges = {"threshold": (0.0, 1e100), "lightest": (0.0, 1e300), "scale": (1e-30, 1.0)}
        require_within("blocks", blocks[size > 0], ranges)
        values, ends = reader.take("support", float, size.sum(), within=VALUE), np.cumsum(size)
        weights = reader.take("support_weights", float, len(values), within=(1e-200, 1e100))
        descents = np.flatnonzero(np.diff(values) <= 0) + 1
        require(np.isin(descents, ends).all(), "support points are out of order")
        blocks["start"] = np.cumsum(capacity) - capacity
        places = np.arange(len(values)) + np.repeat(blocks["start"] - (ends - size), size)
        marks = np.array([granted, MAX_SUPPORT - granted])
        self.pool = Pool(np.zeros(granted), np.zeros(granted), marks)
        self.pool.values[places], self.pool.weights[places] = values, weights


@helper
def uniform(seed: int, event: int, draw: int) -> float:
    """One of an event's 64 random numbers, which depend only on the seed and the event's number.

    SplitMix64 (Steele, Lea and Flood, 2014), which can jump to any place in its sequence.
    """
    place = np.uint64(event) * np.uint64(64) + np.uint64(draw + 1)
    bits = np.uint64(seed) * np.uint64(0xD1342543DE82EF95) + place * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53)


@loop
def _gather(blocks: Structured, pool: Pool, stored: bool, out: Support) -> None:
    for number, block in enumerate(blocks):
        least, scale = (0.0, 1.0) if stored else (block["threshold"], block["scale"])
        first, out.starts[number + 1] = out.starts[number], out.starts[number] + block["size"]
        values, weights = pool.values[block["start"] :], pool.weights[block["start"] :]
        copies, true_weights = out.values[first:], out.weights[first:]
        for i in range(block["size"]):
            copies[i], true_weights[i] = values[i], scale * max(weights[i], least)


@vectorised
def _at_most(weights: Floats, least: float, limit: float) -> tuple[int, float]:
    """The number and total of the points that weigh at most `limit`."""
    count, total = 0, 0.0
    for i in range(len(weights)):
        weight = max(weights[i], least)
        count += weight <= limit
        total += weight * (weight <= limit)  # A choice here would not be vectorised.
    return count, total


@helper
def _sides(bits: Ints, threshold: float) -> tuple[int, float]:
    """How many points are light, and the least heavy weight.

    Positive floats sort as their bits do, and only a minimum of integers can be vectorised.
    """
    limit, lightest = np.float64(threshold).view(np.int64), np.float64(1e300).view(np.int64)
    light = 0
    for i in range(len(bits)):
        light += bits[i] <= limit
        lightest = min(lightest, bits[i] if bits[i] > limit else np.int64(2**63 - 1))
    return light, np.int64(lightest).view(np.float64)


@helper
def _victim(weights: Floats, least: float, threshold: float, draw: float) -> int:
    """A light point, each with the chance that its weight falls short of the threshold by."""
    victim, before, rest = -1, 0.0, draw * threshold
    for start in range(0, len(weights), STRIDE):
        count, total = _at_most(weights[start : start + STRIDE], least, threshold)
        if count:
            victim, before, rest = start, rest, rest - (count * threshold - total)
            if rest < 0.0:
                break
    for i in range(max(victim, 0), min(victim + STRIDE, len(weights))):
        if weights[i] <= threshold and before >= 0.0:
            victim, before = i, before - (threshold - max(weights[i], least))
    return victim


@helper
def _evict(block: Record, weights: Floats, weight: float, draw: float) -> int:
    """Raise the threshold and choose the point that makes way; -1 if it is the newcomer."""
    threshold = block.threshold + weight / max(block.light, 1)
    is_usual = block.light > 0 and weight <= threshold < block.lightest  # No point changes sides.
    is_dropped = draw * threshold >= weight
    if is_usual and (is_dropped or block.light == len(weights)):
        block.threshold, place = threshold, draw * threshold / weight * block.light
        return -1 if is_dropped else min(int(place), len(weights) - 1)
    # At the new threshold the chances of being dropped, the newcomer's included, sum to 1. Any two
    # or more points give an upper bound, and each pass tightens it.
    threshold = block.threshold * block.light / (block.light - 1) if block.light > 1 else math.inf
    while True:
        count, total = _at_most(weights, block.threshold, threshold)
        if weight <= threshold:
            count, total = count + 1, total + weight
        if count < 2.0 or not total / (count - 1.0) < threshold:
            break
        threshold = total / (count - 1.0)
    light, lightest = _sides(weights.view(np.int64), threshold)
    victim = _victim(weights, block.threshold, threshold, draw) if draw * threshold < weight else -1
    if victim >= 0 and weight > threshold:
        light, lightest = light - 1, min(lightest, weight)
    block.threshold, block.light, block.lightest = threshold, light, lightest
    return victim


@helper
def insert(points: Floats, counts: Any, gap: int, place: int, value: float, count: Any) -> None:
    """Move the gap in two sorted arrays to `place`, and fill it."""
    _shift(points, np.uint64(gap), np.uint64(place))
    _shift(counts, np.uint64(gap), np.uint64(place))
    points[place], counts[place] = value, count


@helper
def _shift(array: Floats | Ints, gap: np.uint64, place: np.uint64) -> None:
    """With unsigned indexes, each loop compiles to a `memmove`."""
    one = np.uint64(1)
    for i in range(gap, place):
        array[i] = array[i + one]
    while gap > place:
        array[gap] = array[gap - one]
        gap -= one


@inlined
def _add(block: Record, pool: Pool, value: float, weight: float, draw: float, blur: bool) -> None:
    values = pool.values[block.start : block.start + block.capacity]
    weights = pool.weights[block.start : block.start + block.capacity]
    size = block["size"]
    place = below(values[:size], value)
    if place < size and values[place] == value:
        if weights[place] <= block.threshold < block.threshold + weight:
            block.light = max(block.light - 1, 0)
        weights[place] = max(weights[place], block.threshold) + weight
        block.lightest = min(block.lightest, weights[place])
        return
    other = weights[min(place, size - 1)] if size else weight
    if blur and weight != other:
        # An event's weight, or how far it has faded, would tie its points to each other.
        steps = np.rint(WEIGHT_STEPS * (math.log2(weight) - math.log2(other)))
        weight = other * 2.0 ** (steps / WEIGHT_STEPS)
    gap = size if size < block.capacity else _evict(block, weights, weight, draw)
    if gap >= 0:
        block["size"] += gap == size
        insert(values, weights, gap, place - (gap < place), value, weight)


@helper
def _make_room(block: Record, pool: Pool, limit: int) -> bool:
    """Move a full block to a larger one if it may grow. False if the pool must grow first."""
    capacity = min(max(2 * block.capacity, FIRST_CAPACITY), limit)
    extra = capacity - block.capacity
    if block.capacity > 0 and (extra <= 0 or extra > pool.marks[1] or block.threshold > 0.0):
        return True
    start = pool.marks[0]
    if start + capacity > len(pool.values):
        return False
    for i in range(block["size"]):
        pool.values[start + i] = pool.values[block.start + i]
        pool.weights[start + i] = pool.weights[block.start + i]
    if block.capacity == 0:
        block.scale = 1.0
    block.start, block.capacity = start, capacity
    pool.marks[0] += capacity
    pool.marks[1] -= extra
    return True


@loop
def _update(
    blocks: Structured, pool: Pool, batch: SparseRows, limits: Ints, blur: bool, resume: int
) -> int:
    """Returns -1 when done, or the entry at which to resume once the pool has grown."""
    for row in range(len(batch.classes)):
        draw = uniform(batch.seed, batch.clock + row, 0)
        for entry in range(max(batch.starts[row], resume), batch.starts[row + 1]):
            limit, block = limits[batch.features[entry]], blocks[batch.cells[entry]]
            if limit == 0:
                continue
            if block["size"] == block.capacity < limit and not _make_room(block, pool, limit):
                return entry
            block.scale *= batch.fades[entry]
            if block.scale < 1e-30:  # The stored weights take the scale over before they overflow.
                for i in range(block.start, block.start + block["size"]):
                    pool.weights[i] = max(pool.weights[i] * block.scale, 1e-200)
                block.threshold = max(block.threshold * block.scale, 1e-200 * (block.threshold > 0))
                block.lightest, block.scale = 0.0, 1.0
            weight = batch.weights[row] / block.scale
            _add(block, pool, batch.values[entry], weight, draw, blur)
    return -1
