"""The work on one table of keys: finding a key's row, describing an event by it, and updating it.

A row holds the key's latest time in microseconds, the number of the event that last touched it,
and each statistic's cells as of that time. A row whose time is NaN has no past.

An event that is further than `expire` from its key's row, in either direction, sees no past. Its
time may be wrong, so the row is not wiped but set aside under the complement of the key's id. It
comes back if the key's next event is near it again, and otherwise expires like any other.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb._jit import Flags, Floats, Ints, Record, Records, helper, inlined, loop

LAST, SEEN, FIRST_CELL = range(3)
SIZE, EVENTS, COMMITTED, CHANGED = range(4)
COUNT, SUM, MEAN, DEVIATION, SINCE_LAST = range(5)
# By kind, the cells of a key with no past: a weight; a total; a weight, a mean and Welford's M2.
FRESH_CELLS = ((0.0,), (math.nan,), (0.0, math.nan), (0.0, math.nan, 0.0), ())
# One statistic. `squares` over `freedom` is a deviation's variance within all keys.
STEP = np.dtype(
    [(name, np.int64) for name in ("kind", "cell", "source", "target", "log")]
    + [(name, np.float64) for name in ("rate", "squares", "freedom")]
)

_LARGEST = 1e100  # What a model accepts.
# All keys' variance counts as this many of a new key's own events, and as none of a mature key's.
_LEAN, _MATURE = 10.0, 50.0
# It is that of about so many recent events, and one wild value counts as ten deviations at most.
_MOST_FREEDOM, _WILDEST = 10_000.0, 100.0


class Store(NamedTuple):
    """Open addressing: a slot holds a row's number plus one, and at most half are in use."""

    slots: NDArray[np.int32]
    ids: Ints
    rows: Floats
    marks: Ints  # SIZE, EVENTS, COMMITTED and CHANGED.
    fresh: Floats


class Batch(NamedTuple):
    """`changed` gets the id of each row that is touched for the first time since COMMITTED."""

    keys: Ints
    times: Floats
    values: Floats
    features: Floats
    changed: Ints


class Bounds(NamedTuple):
    expire: float
    clock: float
    most_events: int
    most_rows: int
    is_counting: bool


@loop
def advance(store: Store, steps: Records, batch: Batch, bounds: Bounds, start: int) -> int:
    """Describe events from `start`, until one reaches a bound. Returns the next to describe.

    An event may add a row, so the store needs room for one more than `most_rows`.
    """
    rows, marks = store.rows, store.marks
    for event in range(start, len(batch.keys)):
        key, time = batch.keys[event], batch.times[event]
        if key == 0:
            continue
        row = _row_for(store, batch, bounds, key, time)
        elapsed = time - rows[row, LAST]
        for index in range(len(steps)):
            step = steps[index]
            value = batch.values[event, step["source"]] if SUM <= step["kind"] <= DEVIATION else 1.0
            if step["log"]:
                value = math.copysign(math.log1p(abs(value)), value)
            feature = _apply(step, rows, row, elapsed, value, bounds.is_counting)
            if abs(feature) > _LARGEST:
                feature = math.copysign(_LARGEST, feature)
            batch.features[event, step["target"]] = feature
        if bounds.is_counting:
            if not elapsed < 0.0:
                rows[row, LAST] = time
            if rows[row, SEEN] <= marks[COMMITTED]:
                _note(marks, batch.changed, key)
            marks[EVENTS] += 1
            rows[row, SEEN] = marks[EVENTS]
            if marks[EVENTS] >= bounds.most_events or marks[SIZE] > bounds.most_rows:
                return event + 1
    return len(batch.keys)


@loop
def find(store: Store, ids: Ints, rows: Ints, may_add: bool) -> None:
    """Fill in the row of each id, or -1. To add those that are absent, the store needs room."""
    for index in range(len(ids)):
        rows[index] = _find(store, ids[index], may_add)


@loop
def reindex(store: Store, keep: Flags) -> None:
    """Move the rows to keep to the front, and enter them in `slots`, which must be empty."""
    size = 0
    for row in range(len(keep)):
        if keep[row]:
            store.ids[size] = store.ids[row]
            for cell in range(len(store.fresh)):
                store.rows[size, cell] = store.rows[row, cell]
            size += 1
            store.slots[_slot(store, store.ids[row])] = size
    store.marks[SIZE] = size


@inlined
def _slot(store: Store, key: int) -> int:
    mask = len(store.slots) - 1
    slot = key & mask
    while store.slots[slot] and store.ids[store.slots[slot] - 1] != key:
        slot = (slot + 1) & mask
    return slot


@helper
def _find(store: Store, key: int, may_add: bool) -> int:
    slot = _slot(store, key)
    if may_add and not store.slots[slot]:
        row = store.marks[SIZE]
        store.slots[slot] = store.marks[SIZE] = row + 1
        store.ids[row] = key
        _wipe(store, row)
    return int(store.slots[slot]) - 1


@inlined
def _wipe(store: Store, row: int) -> None:
    for cell in range(len(store.fresh)):
        store.rows[row, cell] = store.fresh[cell]


@inlined
def _note(marks: Ints, changed: Ints, key: int) -> None:
    changed[marks[CHANGED]] = key
    marks[CHANGED] += 1


@inlined
def _row_for(store: Store, batch: Batch, bounds: Bounds, key: int, time: float) -> int:
    """The row that holds this event's past. Without counting, the store stays as it is."""
    rows = store.rows
    row = _find(store, key, bounds.is_counting)
    if row >= 0 and not abs(time - rows[row, LAST]) > bounds.expire:
        return row
    aside = _find(store, ~key, bounds.is_counting) if row >= 0 else -1
    is_near = aside >= 0 and abs(time - rows[aside, LAST]) <= bounds.expire
    if not bounds.is_counting:
        _wipe(store, len(rows) - 1)  # The last row is spare.
        return aside if is_near else len(rows) - 1
    # If neither row is near, the one that is nearer to the other keys' time is kept.
    if is_near or not abs(rows[aside, LAST] - bounds.clock) < abs(rows[row, LAST] - bounds.clock):
        for cell in range(len(store.fresh)):
            rows[row, cell], rows[aside, cell] = rows[aside, cell], rows[row, cell]
        _note(store.marks, batch.changed, ~key)
    if not is_near:
        _wipe(store, row)
    rows[row, SEEN] = 0.0
    return row


@inlined
def _apply(
    step: Record, rows: Floats, row: int, elapsed: float, value: float, is_counting: bool
) -> float:
    """The statistic before this event. A late one sees it as of the row's time, and weighs less."""
    kind, cell = step["kind"], step["cell"]
    if kind == SINCE_LAST:
        return 0.0 if elapsed < 0.0 else elapsed / 1e6
    fading = math.exp(-abs(elapsed) * step["rate"]) if step["rate"] and elapsed == elapsed else 1.0
    fade, weight = (1.0, fading) if elapsed < 0.0 else (fading, 1.0)
    if math.isnan(value):
        weight = 0.0
    past: float = rows[row, cell] * fade
    if kind <= SUM:
        if is_counting:
            total = 0.0 if math.isnan(past) else past
            rows[row, cell] = past if math.isnan(value) else total + weight * value
        return past

    mean: float = rows[row, cell + 1]
    delta, share = value - mean, weight / (past + weight) if weight else 0.0
    if is_counting:
        rows[row, cell] = past + weight
        if weight:
            rows[row, cell + 1] = value if math.isnan(mean) else mean + share * delta
    if kind == MEAN:
        return mean

    squares, freedom = rows[row, cell + 2] * fade, max(past - 1.0, 0.0)
    shared = step["squares"] / step["freedom"] if step["freedom"] else 0.0
    # A key whose values never varied has no spread of its own, however old it is.
    lean = _LEAN * max(1.0 - freedom / _MATURE, 0.0) if squares else _LEAN
    variance = (squares + lean * shared) / (freedom + lean)
    variance += variance / max(past, 1.0)  # The mean is itself an estimate.
    if is_counting:
        # Welford (1962), weighted. Without fading, each event adds one degree of freedom.
        added = delta * delta * past * share if past and weight else 0.0
        rows[row, cell + 2] = squares + added
        _pool(step, added, share * (past + min(past, 1.0)), shared)
    if variance > 0.0:
        return delta / math.sqrt(variance)
    return 0.0 if delta == 0.0 else math.nan


@inlined
def _pool(step: Record, squares: float, freedom: float, variance: float) -> None:
    if variance > 0.0 and step["freedom"] >= _MATURE:
        squares = min(squares, _WILDEST * variance * freedom)
    kept = min(_MOST_FREEDOM / (step["freedom"] + freedom), 1.0)
    step["squares"] = (step["squares"] + squares) * kept
    step["freedom"] = (step["freedom"] + freedom) * kept
