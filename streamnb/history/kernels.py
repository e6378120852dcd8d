"""The work on one table of keys: finding a key's row, describing an event by it, and updating it.

A row holds the key's latest time in microseconds, the number of the event that last touched it,
and each statistic's cells as of that time. A row whose time is NaN has no past.

The latest time may be a stray one, far ahead. So a row also holds the time of the event before, and
each fading statistic has a shadow: its cells as if the latest event had come at that earlier time.
An event that falls near the earlier time is described by the shadows. Both sets count every event,
so it costs nothing to have doubted a time that was right.

An event that is further than `expire` from its key's row, in either direction, sees no past. The
row is not wiped but set aside under the complement of the key's id. It comes back if the key's next
event is near it again, and otherwise expires like any other.

Rates have tables of their own, whose rows are written by labels and only read by events.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb.jit import Flags, Floats, Ints, Record, Structured, helper, inlined, loop, monomorphic

LAST, SEEN, EARLIER, FIRST_CELL = range(4)
SIZE, EVENTS, COMMITTED, CHANGED, LABELS = range(5)
COUNT, SUM, MEAN, DEVIATION, SINCE_LAST, RATE = range(6)
# By kind, the cells of a key with no past: a weight; a total; a weight, a mean and Welford's M2;
# the weights of a class and of all others.
FRESH_CELLS = ((0.0,), (math.nan,), (0.0, math.nan), (0.0, math.nan, 0.0), (), (0.0, 0.0))
# One statistic, whose shadow starts `shadow` cells after its own, if it has one. `part` and `whole`
# are pooled over all keys: a deviation's squares and degrees of freedom, or the weight of a rate's
# class and that of all labels. A rate's `source` is its class's id.
STEP = np.dtype(
    [(name, np.int64) for name in ("kind", "cell", "shadow", "source", "target", "log")]
    + [(name, np.float64) for name in ("decay", "part", "whole")]
)
# A label counts before the first event whose clock is past `arrival`, and fades from `time`.
LABEL = np.dtype(
    [("key", "<i8"), ("class", "<i8"), ("arrival", "<f8"), ("time", "<f8"), ("weight", "<f8")]
)

_LARGEST = 1e100  # What a model accepts.
# All keys' variance counts as this many of a new key's own events, and as none of a mature key's.
_LEAN, _MATURE = 10.0, 50.0
# It is that of about so many recent events, and one wild value counts as ten deviations at most.
_MOST_FREEDOM, _WILDEST = 10_000.0, 100.0


class Store(NamedTuple):
    """Open addressing: a slot holds a row's number plus one, and at most 5/8 are in use."""

    slots: NDArray[np.int32]
    ids: Ints
    rows: Floats
    marks: Ints  # SIZE, EVENTS, COMMITTED, CHANGED, and how many of a batch's LABELS are counted.
    fresh: Floats


class Work(NamedTuple):
    """`changed` gets the id of each row that is touched for the first time since COMMITTED."""

    keys: Ints
    times: Floats
    values: Floats
    features: Floats
    changed: Ints
    labels: Structured


class Bounds(NamedTuple):
    expire: float
    clock: float
    most_events: int
    most_rows: int
    is_counting: bool


@monomorphic
def advance(store: Store, steps: Structured, work: Work, limits: Any, start: int) -> int:
    """Describe events from `start`, until one reaches a bound. Returns the next to describe.

    `limits` are the `Bounds`. An event may add a row, so the store needs room for one more.
    """
    rows, bounds, is_counting = store.rows, Bounds(*limits), limits[-1]
    for event in range(start, len(work.keys)):
        key, time = work.keys[event], work.times[event]
        if key == 0:
            continue
        row = _row_for(store, work, bounds, key, time)
        last, earlier = rows[row, LAST], rows[row, EARLIER]
        elapsed = time - last
        doubts_last = abs(time - earlier) < (last - earlier) / 2
        for index in range(len(steps)):
            step = steps[index]
            cell, shadow = step["cell"], step["shadow"]
            value = work.values[event, step["source"]] if SUM <= step["kind"] <= DEVIATION else 1.0
            if step["log"]:
                value = math.copysign(math.log1p(abs(value)), value)
            if shadow and is_counting and not doubts_last:
                for at in range(cell, cell + shadow):
                    rows[row, at + shadow] = rows[row, at]
                _apply(step, rows, row, cell + shadow, 0.0, value, True)
            if doubts_last and (shadow or step["kind"] == SINCE_LAST):
                feature = _apply(step, rows, row, cell + shadow, time - earlier, value, is_counting)
                _apply(step, rows, row, cell, elapsed, value, is_counting)
            else:
                feature = _apply(step, rows, row, cell, elapsed, value, is_counting)
            if abs(feature) > _LARGEST:
                feature = math.copysign(_LARGEST, feature)
            work.features[event, step["target"]] = feature
        if is_counting:
            if elapsed < 0.0:
                rows[row, EARLIER] = max(time, earlier) if doubts_last else time
            else:
                rows[row, LAST], rows[row, EARLIER] = time, last
            if _touch(store, work, bounds, row):
                return event + 1
    return len(work.keys)


@monomorphic
def advance_rates(store: Store, steps: Structured, work: Work, limits: Any, start: int) -> int:
    """`advance` for a table of rates. `work.values` has each event's clock."""
    rows, marks, bounds = store.rows, store.marks, Bounds(*limits)
    for event in range(start, len(work.keys)):
        key, time = work.keys[event], work.times[event]
        while marks[LABELS] < len(work.labels):
            label = work.labels[marks[LABELS]]
            if not label["arrival"] < work.values[event, 0]:
                break
            marks[LABELS] += 1
            if _touch(store, work, bounds, _count_label(store, steps, bounds, label, time)):
                return event
        if key == 0:
            continue
        row = row_of(store, key, False)
        is_known = row >= 0 and time - rows[row, LAST] <= bounds.expire
        for index in range(len(steps)):
            step, feature = steps[index], 0.0
            if is_known:
                fade = math.exp(-max(time - rows[row, LAST], 0.0) * step["decay"])
                own, others = rows[row, step["cell"]], rows[row, step["cell"] + 1]
                feature = _log_odds(step, max(own * fade, 0.0), max(others * fade, 0.0))
            work.features[event, step["target"]] = feature
    return len(work.keys)


@loop
def find(store: Store, ids: Ints, rows: Ints, may_add: bool) -> None:
    """Fill in the row of each id, or -1. To add those that are absent, the store needs room."""
    for index in range(len(ids)):
        rows[index] = row_of(store, ids[index], may_add)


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
def row_of(store: Store, key: int, may_add: bool) -> int:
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
def _touch(store: Store, work: Work, bounds: Bounds, row: int) -> bool:
    """Note that `row` has changed. Returns whether the table has reached a bound."""
    marks = store.marks
    if store.rows[row, SEEN] <= marks[COMMITTED]:
        _note(marks, work.changed, store.ids[row])
    marks[EVENTS] += 1
    store.rows[row, SEEN] = marks[EVENTS]
    return bool(marks[EVENTS] >= bounds.most_events or marks[SIZE] > bounds.most_rows)


@inlined
def _count_label(store: Store, steps: Structured, bounds: Bounds, label: Record, now: float) -> int:
    """Add a label to its key's row, and return the row. A negative weight takes one back."""
    rows, row, time = store.rows, row_of(store, label["key"], True), label["time"]
    if min(time, now) - rows[row, LAST] > bounds.expire:  # No sweep has dropped it yet.
        _wipe(store, row)
    # Nothing that has been counted is later than `now`, so a stray time does not last.
    last = time if math.isnan(rows[row, LAST]) else min(rows[row, LAST], max(now, time))
    rows[row, LAST] = latest = max(last, time)
    for index in range(len(steps)):
        step = steps[index]
        cell, is_own = step["cell"], label["class"] == step["source"]
        for at in range(cell, cell + 2):
            rows[row, at] *= math.exp((last - latest) * step["decay"])
        at = cell if is_own else cell + 1
        # It may dip below 0: a rollback takes back a provisional label before its withdrawal.
        rows[row, at] += label["weight"] * math.exp((time - latest) * step["decay"])
        step["part"] += label["weight"] * is_own
        step["whole"] += label["weight"]
    return row


@inlined
def _log_odds(step: Record, own: float, others: float) -> float:
    """A key's odds over all keys' odds, in nats. It leans on them by half a label of the rarer."""
    all_own, all_others = max(step["part"], 0.0) + 0.5, max(step["whole"] - step["part"], 0.0) + 0.5
    scale = 2.0 * min(all_own, all_others)
    return math.log((1.0 + own * scale / all_own) / (1.0 + others * scale / all_others))


@inlined
def _row_for(store: Store, work: Work, bounds: Bounds, key: int, time: float) -> int:
    """The row that holds this event's past. Without counting, the store stays as it is."""
    rows = store.rows
    row = row_of(store, key, bounds.is_counting)
    if row >= 0 and not abs(time - rows[row, LAST]) > bounds.expire:
        return row
    aside = row_of(store, ~key, bounds.is_counting) if row >= 0 else -1
    is_near = aside >= 0 and abs(time - rows[aside, LAST]) <= bounds.expire
    if not bounds.is_counting:
        _wipe(store, len(rows) - 1)  # The last row is spare.
        return aside if is_near else len(rows) - 1
    # If neither row is near, the one that is nearer to the other keys' time is kept.
    if is_near or not abs(rows[aside, LAST] - bounds.clock) < abs(rows[row, LAST] - bounds.clock):
        for cell in range(len(store.fresh)):
            rows[row, cell], rows[aside, cell] = rows[aside, cell], rows[row, cell]
        _note(store.marks, work.changed, ~key)
    if not is_near:
        _wipe(store, row)
    rows[row, SEEN] = 0.0
    return row


@inlined
def _apply(
    step: Record, rows: Floats, row: int, cell: int, elapsed: float, value: float, is_counting: bool
) -> float:
    """The statistic before this event. A late one sees it as of the row's time, and weighs less."""
    kind = step["kind"]
    if kind == SINCE_LAST:
        return 0.0 if elapsed < 0.0 else elapsed / 1e6
    age = abs(elapsed) * step["decay"]  # NaN for a key with no past.
    fading = math.exp(-age) if age > 0.0 else 1.0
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
    shared = step["part"] / step["whole"] if step["whole"] else 0.0
    # A key whose values never varied has no spread of its own, however old it is.
    lean = _LEAN * max(1.0 - freedom / _MATURE, 0.0) if squares else _LEAN
    variance = (squares + lean * shared) / (freedom + lean)
    variance += variance / max(past, 1.0)  # The mean is itself an estimate.
    if is_counting:
        near = delta
        # One sentinel would otherwise hide every later change of its key.
        if freedom >= _LEAN and squares and delta * delta > _WILDEST * variance:
            near = math.copysign(math.sqrt(_WILDEST * variance), delta)
            rows[row, cell + 1] = mean + share * near
        # Welford (1962), weighted. Without fading, each event adds one degree of freedom.
        added = near * near * past * share if past and weight else 0.0
        rows[row, cell + 2] = squares + added
        if cell == step["cell"]:  # Not again for its shadow.
            _pool(step, added, share * (past + min(past, 1.0)), shared)
    if variance > 0.0:
        return delta / math.sqrt(variance)
    return 0.0 if delta == 0.0 else math.nan


@inlined
def _pool(step: Record, squares: float, freedom: float, variance: float) -> None:
    if variance > 0.0 and step["whole"] >= _MATURE:
        squares = min(squares, _WILDEST * variance * freedom)
    kept = min(_MOST_FREEDOM / (step["whole"] + freedom), 1.0)
    step["part"] = (step["part"] + squares) * kept
    step["whole"] = (step["whole"] + freedom) * kept
