"""The keys of one `by`, with all the statistics that share it.

Keys are dropped in sweeps. A sweep is due after a number of events, or when there are too many
keys, so the same events drop the same keys however they are batched, saved or restored.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, get_args

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from streamnb._jit import Flags, Floats, Ints
from streamnb.durations import seconds
from streamnb.history import kernels
from streamnb.history.kernels import CHANGED, COMMITTED, EVENTS, FIRST_CELL, LAST, SEEN, SIZE
from streamnb.history.spec import HistorySpec, Kind, Statistic

_FEWEST_BETWEEN_SWEEPS, _KEYS_PER_EVENT_SWEPT = 1024, 16
_EVICTED_SHARE = 32
_MOST_DROPPED = 200_000  # In one sweep, since each is a record in the enricher's transaction.
_RECENT_EVENTS = 256
_Count = Annotated[int, Meta(ge=0, le=2**53)]
_Amount = Annotated[float, Meta(ge=0)]


class TableState(Struct, frozen=True, forbid_unknown_fields=True):
    """All that is stored of a table but its rows.

    Rows outlive a change of the statistics, so each is stored with the number of its layout. A
    layout says where in such a row each of today's cells is, or has -1. The last one is today's.
    """

    number: Annotated[int, Meta(ge=0, lt=2**32)]
    key: tuple[str, ...]
    statistics: tuple[Statistic, ...] = ()
    spreads: tuple[tuple[_Amount, _Amount], ...] = ()
    layouts: tuple[tuple[Annotated[int, Meta(ge=-1, lt=4096)], ...], ...] = ()
    events: _Count = 0
    next_sweep: _Count = _FEWEST_BETWEEN_SWEEPS
    clock: float | None = None  # The time of recent events, as of the last sweep.

    def with_statistics(self, statistics: Sequence[Statistic]) -> "TableState":
        """Those that did not change keep their cells and their spread."""
        if tuple(statistics) == self.statistics:
            return self
        before = dict(zip(self.statistics, _cells(self.statistics), strict=True))
        sources = [LAST, SEEN]
        for each in statistics:
            sources += before.get(each) or [-1] * len(_fresh(each))
        layouts = [tuple(old[at] if at >= 0 else -1 for at in sources) for old in self.layouts]
        spreads = dict(zip(self.statistics, self.spreads, strict=True))
        return replace(
            self,
            statistics=tuple(statistics),
            spreads=tuple(spreads.get(each, (0.0, 0.0)) for each in statistics),
            layouts=(*layouts, tuple(range(len(sources)))),
        )

    def __post_init__(self) -> None:
        width = FIRST_CELL + sum(len(_fresh(each)) for each in self.statistics)
        if len(self.spreads) != len(self.statistics) or (self.statistics and not self.layouts):
            raise ValueError("a table lacks a spread or a layout")
        if any(len(layout) != width for layout in self.layouts):
            raise ValueError("a layout does not fit its table")


class Table:
    """`dropped` counts the keys that were expired or evicted, until it is cleared."""

    def __init__(self, spec: HistorySpec, state: TableState) -> None:
        features = {at: it for at, it in enumerate(spec.features.values()) if it.key == state.key}
        self._state = state = state.with_statistics(list(features.values()))
        self.number, self.key, self.layouts = state.number, state.key, state.layouts
        self._clock, self._next_sweep = state.clock, state.next_sweep
        self.dropped: Counter[str] = Counter()
        self._expire, self._max_keys = 1e6 * seconds(spec.expire, "expire"), spec.max_keys
        self._steps = np.zeros(len(features), kernels.STEP)
        cells = _cells(state.statistics)
        for index, (target, each) in enumerate(features.items()):
            source = spec.value_fields.index(each.of) if each.of else 0
            rate = math.log(2) / 1e6 / seconds(each.half_life, "half_life") if each.half_life else 0
            places = _kind(each), cells[index].start, source, target
            self._steps[index] = *places, each.log, rate, *state.spreads[index]
        fresh = np.array([np.nan, 0.0, *(cell for it in state.statistics for cell in _fresh(it))])
        marks = np.array([0, state.events, state.events, 0])
        nothing = np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros((0, len(fresh)))
        self._store = kernels.Store(*nothing, marks, fresh)
        self._changed: list[Ints] | None = None
        self.reserve(1)

    def __len__(self) -> int:
        return int(self._store.marks[SIZE])

    @property
    def ids(self) -> Ints:
        return self._store.ids[: len(self)]

    @property
    def rows(self) -> Floats:
        return self._store.rows[: len(self)]

    @property
    def state(self) -> TableState:
        spreads = tuple(self._steps[["squares", "freedom"]].tolist())
        events, clock, sweep = int(self._store.marks[EVENTS]), self._clock, self._next_sweep
        return replace(self._state, spreads=spreads, events=events, clock=clock, next_sweep=sweep)

    def follow(self, state: TableState) -> None:
        """Take on the later state of a table like this one, whose rows come through `put`."""
        spreads = dict(zip(state.statistics, state.spreads, strict=True))
        for step, each in zip(self._steps, self._state.statistics, strict=True):
            step["squares"], step["freedom"] = spreads.get(each, (0.0, 0.0))

    def advance(self, keys: Ints, times: Floats, values: Floats, out: Floats, count: bool) -> None:
        """Write each event's features to `out`, and `count` it or not."""
        batch = kernels.Batch(keys, times, values, out, np.empty(2 * len(keys), np.int64))
        marks, done = self._store.marks, 0
        marks[CHANGED] = 0
        if count and self._clock is None and keys.any():
            self._clock = float(times[keys.nonzero()[0][0]])
        while done < len(keys):
            most_rows, clock = min(self._max_keys, self.reserve(1) - 1), self._clock or 0.0
            bounds = kernels.Bounds(self._expire, clock, self._next_sweep, most_rows, count)
            done = kernels.advance(self._store, self._steps, batch, bounds, done)
            if count and marks[EVENTS] >= self._next_sweep:
                self._sweep()
            if count and marks[SIZE] > self._max_keys:
                self._evict()
        if self._changed is not None:
            self._changed.append(batch.changed[: marks[CHANGED]])

    def take_changes(self) -> tuple[Ints, Floats]:
        """The rows that changed since the last call. One that was dropped has no past."""
        ids = np.concatenate(self._changed or [self.ids[:0]])
        self._changed, self._store.marks[COMMITTED] = [], self._store.marks[EVENTS]
        places = self._find(ids, may_add=False)
        return ids, np.where(places[:, None] >= 0, self._store.rows[places], self._store.fresh)

    def put(self, ids: Ints, rows: Floats) -> None:
        """Set the rows of distinct ids. One with no past is a dropped key, until `compact`."""
        self.reserve(len(ids))
        self._store.rows[self._find(ids, may_add=True)] = rows

    def widened(self, stored: Floats, layout: int) -> Floats:
        """Today's rows from those of a layout. Raises ValueError for what no row could hold."""
        if layout >= len(self.layouts) or max(self.layouts[layout]) >= stored.shape[1]:
            raise ValueError("a key's row does not fit its layout")
        sources = np.array(self.layouts[layout])
        rows = np.where(sources >= 0, stored[:, sources], self._store.fresh)
        amounts = rows[:, self._store.fresh == 0]
        if np.isinf(rows).any() or np.isnan(rows[:, LAST]).any() or not (amounts >= 0).all():
            raise ValueError("a key's row holds an impossible number")
        return rows

    def no_past(self, count: int) -> Floats:
        return np.tile(self._store.fresh, (count, 1))

    def compact(self) -> None:
        if not (keep := ~np.isnan(self.rows[:, LAST])).all():
            self._reindex(keep)

    def _find(self, ids: Ints, *, may_add: bool) -> Ints:
        places = np.empty(len(ids), np.int64)
        kernels.find(self._store, np.array(ids), places, may_add)
        return places

    def reserve(self, more: int) -> int:
        """Make room for `more` rows, and return how many there is room for. One more is spare."""
        store, size = self._store, len(self)
        if size + more >= len(store.ids):
            capacity = 1 << (size + more).bit_length()
            # Pages of an empty array take no memory until they are written.
            ids, rows = np.empty(capacity, np.int64), np.empty((capacity, len(store.fresh)))
            ids[:size], rows[:size] = self.ids, self.rows
            self._store = store = store._replace(ids=ids, rows=rows)
            self._reindex(np.ones(size, np.bool_))
        return len(store.ids) - 1

    def _reindex(self, keep: Flags) -> None:
        self._store = self._store._replace(slots=np.zeros(2 * len(self._store.ids), np.int32))
        kernels.reindex(self._store, keep)

    def _sweep(self) -> None:
        """The clock is the median time of the latest keys, so that no few can move it."""
        last, events = self.rows[:, LAST], int(self._store.marks[EVENTS])
        recent = last[self.rows[:, SEEN] > events - _RECENT_EVENTS]
        recent = np.sort(recent[recent <= 1e6 * time.time()])
        if len(recent):
            self._clock = clock = float(recent[(len(recent) - 1) // 2])
            self._drop(np.flatnonzero(last < clock - self._expire), _MOST_DROPPED, "expired")
        period = max(len(self) // _KEYS_PER_EVENT_SWEPT, _FEWEST_BETWEEN_SWEEPS)
        self._next_sweep = events + period

    def _evict(self) -> None:
        count = len(self) - self._max_keys + self._max_keys // _EVICTED_SHARE
        self._drop(np.arange(len(self)), min(count, _MOST_DROPPED), "evicted")

    def _drop(self, rows: Ints, most: int, why: str) -> None:
        """Of `rows`, those that have been idle longest."""
        if len(rows) > most:
            rows = rows[np.argpartition(self.rows[rows, SEEN], most)[:most]]
        if len(rows):
            self.dropped[why] += len(rows)
            if self._changed is not None:
                self._changed.append(self.ids[rows])
            keep = np.ones(len(self), np.bool_)
            keep[rows] = False
            self._reindex(keep)


def _kind(statistic: Statistic) -> int:
    return get_args(Kind).index(statistic.statistic)


def _fresh(statistic: Statistic) -> tuple[float, ...]:
    return kernels.FRESH_CELLS[_kind(statistic)]


def _cells(statistics: Sequence[Statistic]) -> list[range]:
    ends = np.cumsum([FIRST_CELL, *(len(_fresh(each)) for each in statistics)]).tolist()
    return list(map(range, ends, ends[1:]))
