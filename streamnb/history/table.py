"""The keys of one `by`, with all the statistics of their events.

Keys are dropped in sweeps. A sweep is due after a number of events, or when there are too many
keys, so the same events drop the same keys however they are batched, saved or restored.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Literal, get_args

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from streamnb.durations import seconds
from streamnb.history import kernels
from streamnb.history.kernels import CHANGED, COMMITTED, EARLIER, EVENTS, LAST, SEEN, SIZE
from streamnb.history.spec import HistorySpec, Kind, Statistic
from streamnb.jit import Flags, Floats, Ints
from streamnb.model.input.feature import category_code

_FEWEST_BETWEEN_SWEEPS, _KEYS_PER_EVENT_SWEPT = 1024, 16
_EVICTED_SHARE, _ROWS_IN_EIGHT_SLOTS = 32, 5
_MOST_DROPPED = 200_000  # In one sweep, since each is a record in the enricher's transaction.
_RECENT_EVENTS, _STRANGERS = 256, 100
_Count = Annotated[int, Meta(ge=0, le=2**53)]
Role = Literal["events", "labels", "recent"]
NO_LABELS = np.zeros(0, kernels.LABEL)


class TableState(Struct, frozen=True, forbid_unknown_fields=True):
    """All that is stored of a table but its rows.

    Rows outlive a change of the statistics, so each is stored with the number of its layout. A
    layout says where in such a row each of today's cells is, or has -1. The last one is today's.
    """

    number: Annotated[int, Meta(ge=0, lt=2**32)]
    key: tuple[str, ...]
    statistics: tuple[Statistic, ...] = ()
    spreads: tuple[tuple[float, float], ...] = ()
    layouts: tuple[tuple[Annotated[int, Meta(ge=-1, lt=4096)], ...], ...] = ()
    events: _Count = 0
    next_sweep: _Count = _FEWEST_BETWEEN_SWEEPS
    clock: float | None = None  # The time of recent events, as of the last sweep.
    role: Role = "events"  # What writes its rows: see `Table`, `Rates` and `Recent`.
    has_shadows: bool = False  # And an earlier time. Rates have neither, nor do rows of format 1.
    warm: tuple[Statistic, ...] = ()  # The statistics to which a trained file has given its past.

    def with_statistics(self, statistics: Sequence[Statistic]) -> "TableState":
        """Those that did not change keep their cells and their spread."""
        has_shadows = self.role != "labels"
        if (tuple(statistics), has_shadows) == (self.statistics, self.has_shadows):
            return self
        blank = replace(self, statistics=(), spreads=(), layouts=(), has_shadows=has_shadows)
        before = dict(zip(self.statistics, self.cells, strict=True))
        sources = [LAST, SEEN, *[EARLIER if self.has_shadows else -1] * has_shadows]
        for each in statistics:
            width = len(blank.fresh(each))
            sources += [*before.get(each, ()), *[-1] * width][:width]
        layouts = [tuple(old[at] if at >= 0 else -1 for at in sources) for old in self.layouts]
        spreads = dict(zip(self.statistics, self.spreads, strict=True))
        return replace(
            blank,
            statistics=tuple(statistics),
            warm=tuple(each for each in self.warm if each in statistics),
            spreads=tuple(spreads.get(each, (0.0, 0.0)) for each in statistics),
            layouts=(*layouts, tuple(range(len(sources)))),
        )

    def fresh(self, statistic: Statistic) -> tuple[float, ...]:
        """The statistic's cells for a key with no past."""
        if self.role == "recent":
            return (math.nan,)
        is_shadowed = self.has_shadows and self.role == "events" and bool(statistic.half_life)
        return kernels.FRESH_CELLS[_kind(statistic)] * (1 + is_shadowed)

    @property
    def cells(self) -> list[range]:
        """Where in a row each statistic is."""
        first = kernels.FIRST_CELL if self.has_shadows else EARLIER
        ends = list(accumulate([first, *(len(self.fresh(each)) for each in self.statistics)]))
        return list(map(range, ends, ends[1:]))

    def __post_init__(self) -> None:
        if len(self.spreads) != len(self.statistics) or bool(self.statistics) != bool(self.layouts):
            raise ValueError("a table lacks a spread or a layout")
        if self.role != "labels" and any(min(each) < 0 for each in self.spreads):
            raise ValueError("a spread is below zero")
        if any(len(layout) != self.cells[-1].stop for layout in self.layouts):
            raise ValueError("a layout does not fit its table")


def home(statistic: Statistic) -> tuple[Role, tuple[str, ...]]:
    """The role and the key of the table that holds a statistic."""
    return "labels" if statistic.statistic == "rate" else "events", statistic.key


class Table:
    """`dropped` counts the keys that were expired or evicted, until it is cleared."""

    _kernel = staticmethod(kernels.advance)
    _inherited = 0, 0  # The keys and the events as of the last `put`.

    def __init__(self, spec: HistorySpec, state: TableState) -> None:
        self.number, self.key, self.role = state.number, state.key, state.role
        self._clock, self._next_sweep = state.clock, state.next_sweep
        self.dropped: Counter[str] = Counter()
        self.waiting = NO_LABELS  # Only a table of rates ever has any.
        self._expire, self._max_keys = 1e6 * seconds(spec.expire, "expire"), spec.max_keys
        marks = np.array([0, state.events, state.events, 0, 0])
        nothing = np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros((0, 0))
        self._store = kernels.Store(*nothing, marks, np.zeros(0))
        self._changed: list[Ints] | None = None
        self.arrange(spec, state)

    def arrange(self, spec: HistorySpec, state: TableState) -> None:
        """Take on the statistics of `spec`, and move the rows, which are as `state` has them."""
        self._spec = spec
        features = {
            target: each
            for target, each in enumerate(spec.features.values())
            if self.role == "recent" or home(each) == (self.role, self.key)
        }
        self._state = new = state.with_statistics(list(features.values()))
        self.layouts = new.layouts
        self._steps = np.zeros(len(features), kernels.STEP)
        for index, (cells, (target, each)) in enumerate(
            zip(new.cells, features.items(), strict=True)
        ):
            source = spec.value_fields.index(each.field) if each.field else 0
            if each.statistic == "rate":
                source = int(category_code(str(each.of)))
            life = 1e6 * seconds(each.half_life, "half_life") if each.half_life else math.inf
            places = cells.start, len(cells) // 2 if each.half_life else 0, source, target
            self._steps[index] = (
                _kind(each),
                *places,
                each.log,
                math.log(2) / life,
                *new.spreads[index],
            )
        cells_of_each = (cell for each in new.statistics for cell in new.fresh(each))
        fresh = np.array([np.nan, 0.0, *[np.nan] * new.has_shadows, *cells_of_each])
        if new is not state or not len(self._store.ids):
            old, rows = self.rows, np.empty((len(self._store.ids), len(fresh)))
            if len(old):
                sources = np.array(new.layouts[-2])
                rows[: len(old)] = np.where(sources >= 0, old[:, sources], fresh)
            self._store = self._store._replace(rows=rows, fresh=fresh)
            self.reserve(1)

    def __len__(self) -> int:
        return int(self._store.marks[SIZE])

    @property
    def is_logged(self) -> bool:
        """Whether it notes its changes, as it does from the first `take_changes` on."""
        return self._changed is not None

    @property
    def ids(self) -> Ints:
        return self._store.ids[: len(self)]

    @property
    def rows(self) -> Floats:
        return self._store.rows[: len(self)]

    @property
    def state(self) -> TableState:
        spreads = tuple(self._steps[["part", "whole"]].tolist())
        events, clock, sweep = int(self._store.marks[EVENTS]), self._clock, self._next_sweep
        return replace(self._state, spreads=spreads, events=events, clock=clock, next_sweep=sweep)

    def follow(self, state: TableState) -> None:
        """Take on the later state of a table like this one, whose rows come through `put`."""
        spreads = dict(zip(state.statistics, state.spreads, strict=True))
        for step, each in zip(self._steps, self._state.statistics, strict=True):
            step["part"], step["whole"] = spreads.get(each, (0.0, 0.0))

    def advance(self, work: kernels.Work, count: bool) -> None:
        """Fill in each event's features, with sweeps and evictions wherever a bound is reached."""
        if self._clock is None and count and self.role == "events" and work.keys.any():
            self._clock = float(work.times[work.keys.nonzero()[0][0]])
        marks, done = self._store.marks.data, 0  # A memoryview reads single numbers faster.
        marks[CHANGED] = marks[kernels.LABELS] = 0
        while done < len(work.keys):
            if marks[SIZE] + 1 >= len(self._store.ids):
                self.reserve(1)
            most_rows = min(self._max_keys, len(self._store.ids) - 2)
            bounds = self._expire, self._clock or 0.0, self._next_sweep, most_rows, bool(count)
            done = self._kernel(self._store, self._steps, work, bounds, done)
            if count and marks[EVENTS] >= self._next_sweep:
                self._sweep()
            if count and marks[SIZE] > self._max_keys:
                self._evict()
        if self._changed is not None:
            self._changed.append(work.changed[: marks[CHANGED]].copy())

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
        self._inherited = len(self), int(self._store.marks[EVENTS])

    def take_past(self, other: "Table", lacking: set[Statistic], now: float | None) -> None:
        """Take from a table of the same statistics all but those that it is `lacking`.

        What has had a past takes no other, since it has counted the rest itself. `now` stands in
        for absent times.
        """
        reach, warm = self._expire if now is None else np.inf, {*self._state.warm}
        self._fill_in({*self._state.statistics} - warm - lacking, other, reach)
        if not warm:
            other._fill_in({*self._state.statistics}, self, reach)
            self.adopt(other, now)
        given = (each for each in self._state.statistics if each in warm or each not in lacking)
        self._state = replace(self._state, warm=tuple(given))

    def adopt(self, other: "Table", now: float | None) -> None:
        """Take each key from a table of the same statistics, unless this one has seen it later.

        `now` stands in for absent times.
        """
        is_taken = ~(self.last_times(other.ids) > other.rows[:, LAST])
        state, ids, rows = other.state, other.ids[is_taken], other.rows[is_taken]
        if now is not None:
            rows[:, LAST] = now
        if state.events > (marks := self._store.marks)[EVENTS]:
            self.follow(state)
            marks[EVENTS], self._next_sweep = state.events, state.next_sweep
            self._clock = self._clock or now or state.clock
        self.put(ids, rows)
        self._changed = [*(self._changed or ()), ids]

    def _fill_in(self, statistics: set[Statistic], other: "Table", reach: float) -> None:
        """Of a key that both have within `reach`, take each statistic that has counted more there.

        The two cannot be added, since they may have counted the same events.
        """
        if not (wanted := [at for at, it in enumerate(self._state.statistics) if it in statistics]):
            return
        ages = self.last_times(other.ids) - other.rows[:, LAST]
        shared = np.flatnonzero(abs(ages) <= reach)
        rows, ages = self._find(other.ids[shared], may_add=False), ages[shared, None].clip(0.0)
        for at in wanted:
            self._steps[at] = max(self._steps[at], other._steps[at], key=lambda it: it["whole"])
            step, cells = self._steps[at], self._state.cells[at]
            own, is_sum = slice(cells.start, cells.stop), step["kind"] == kernels.SUM
            decays = step["decay"] * ((self._store.fresh[own] == 0) | is_sum)
            both = self.rows[rows, own], other.rows[shared, own] * np.exp(-ages * decays)
            held, given = (np.nansum(it[:, : 1 + (self.role == "labels")], axis=1) for it in both)
            # A sum of both signs does not show how much it has counted.
            is_signed = is_sum and (np.minimum(held, given) < 0).any()
            is_taken = np.isnan(both[0][:, 0]) if is_signed else given >= held
            self.rows[rows[is_taken], own] = both[1][is_taken]
        self._changed = [*(self._changed or ()), other.ids[shared]]

    def widened(self, stored: Floats, layout: int) -> Floats:
        """Today's rows from those of a layout. Raises ValueError for what no row could hold."""
        if layout >= len(self.layouts) or max(self.layouts[layout]) >= stored.shape[1]:
            raise ValueError("a key's row does not fit its layout")
        sources = np.array(self.layouts[layout])
        rows = np.where(sources >= 0, stored[:, sources], self._store.fresh)
        amounts = rows[:, (self._store.fresh == 0) & (self.role != "labels")]  # Those may dip.
        if np.isinf(rows).any() or np.isnan(rows[:, LAST]).any() or not (amounts >= 0).all():
            raise ValueError("a key's row holds an impossible number")
        return rows

    def last_times(self, ids: Ints) -> Floats:
        places = self._find(ids, may_add=False)
        return np.where(places >= 0, self._store.rows[places, LAST], np.nan)

    def meets_only_strangers(self) -> bool:
        """Whether the keys that were put in had repeated, and hardly any has come since."""
        size, events = self._inherited
        met = int((self.rows[:size, SEEN] > events).sum())
        repeats = min(events - size, size)  # The fewer, the more strangers it takes to tell.
        return (len(self) - size) * repeats > _STRANGERS * (1 + met) * size > 0

    def no_past(self, count: int) -> Floats:
        return np.tile(self._store.fresh, (count, 1))

    def compact(self) -> None:
        if not (keep := ~np.isnan(self.rows[:, LAST])).all():
            self._reindex(keep)

    def _find(self, ids: Ints, *, may_add: bool) -> Ints:
        places = np.empty(len(ids), np.int64)
        kernels.find(self._store, np.array(ids), places, may_add)
        return places

    def reserve(self, more: int) -> None:
        """Make room for `more` rows, and a spare one."""
        store, size = self._store, len(self)
        if size + more >= len(store.ids):
            capacity = _ROWS_IN_EIGHT_SLOTS << ((size + more) // _ROWS_IN_EIGHT_SLOTS).bit_length()
            # Pages of an empty array take no memory until they are written.
            ids, rows = np.empty(capacity, np.int64), np.empty((capacity, len(store.fresh)))
            ids[:size], rows[:size] = self.ids, self.rows
            self._store = store._replace(ids=ids, rows=rows)
            self._reindex(np.ones(size, np.bool_))

    def _reindex(self, keep: Flags) -> None:
        slots = np.zeros(8 * len(self._store.ids) // _ROWS_IN_EIGHT_SLOTS, np.int32)
        self._store = self._store._replace(slots=slots)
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
