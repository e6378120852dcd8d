"""Events in, history features out: the one implementation behind the library, files and topics.

Reading and counting are apart. `read` applies the value rules and changes nothing, so a caller can
refuse a whole batch, or put events from several sources in order, before it counts them.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import add
from typing import Any, NamedTuple, cast

import numpy as np
from msgspec import Struct

from streamnb.errors import Refused
from streamnb.history import fields, keys
from streamnb.history.kernels import Work
from streamnb.history.rates import Labels, Rates
from streamnb.history.recent import Recent
from streamnb.history.spec import MOST, HistorySpec, Statistic
from streamnb.history.table import NO_LABELS, Table, TableState, home
from streamnb.jit import Floats, Ints
from streamnb.model.input import times
from streamnb.model.input.columns import Column, Columns, Events
from streamnb.model.input.encoding import Refusals, encode_column
from streamnb.model.input.feature import Feature
from streamnb.model.input.values import shown

ID = "id"  # The field that holds an event's id, unless ids are given beside the events.
ENOUGH_TO_JUDGE = 2048  # The events of a stream after which `findings` are worth telling.
_TABLES = {"events": Table, "labels": Rates, "recent": Recent}


class HistoryState(Struct, frozen=True, forbid_unknown_fields=True):
    """All that is stored of a history but its keys' rows."""

    tables: tuple[TableState, ...] = ()
    tables_made: int = 0  # A number is never used twice, so no row of a past table comes back.
    numbers: tuple[str, ...] = ()  # The fields that were found in the events, for `keys`.
    categories: tuple[str, ...] = ()
    latest: float | None = None  # The time of the event that was counted last.
    origin: str = ""  # Names the model that was trained beside it.
    secret: str = ""  # See `keys.secret_check`.


class Readings(NamedTuple):
    """What the statistics need of each event. A refused event has no keys."""

    times: Floats  # In microseconds.
    keys: Ints  # A column for each table.
    values: Floats
    ids: Ints  # Hashed as keys are.

    def take(self, rows: Ints | slice) -> "Readings":
        return Readings._make(part[rows] for part in self)

    def spread(self, rows: Ints, length: int) -> "Readings":
        """These readings at `rows`, among others that have no keys."""
        spread = Readings._make(np.zeros((length, *it.shape[1:]), it.dtype) for it in self)
        for whole, part in zip(spread, self, strict=True):
            whole[rows] = part
        return spread

    @classmethod
    def joined(cls, parts: Sequence["Readings"]) -> "Readings":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Tracker:
    """`spec` is the `declared` one with its `keys` written out as features.

    `stores` is all that has rows: the `tables` of keys, and the recent events. Hold `lock` to use
    them.
    """

    def __init__(self, spec: HistorySpec, stored: HistoryState | None = None) -> None:
        stored = stored or HistoryState()
        if stored.tables:
            keys.require_secret(stored.secret)
        self.declared, self.lock = spec, threading.Lock()
        self.latest, self.origin = stored.latest, stored.origin
        self._found, self._tables_made = (stored.numbers, stored.categories), stored.tables_made
        self.stores: list[Table] = []
        self._arrange(stored)
        self._held = {(it.role, it.key): it.statistics for it in stored.tables}

    @property
    def afresh(self) -> dict[str, Statistic]:
        """The features of which the stored history knew nothing."""
        return {
            name: each
            for name, each in self.spec.features.items()
            if home(each) not in self._held
            or (each.statistic != "since_last" and each not in self._held[home(each)])
        }

    def __len__(self) -> int:
        """A key that has both rates and other statistics counts once."""
        return sum({table.key: len(table) for table in sorted(self.tables, key=len)}.values())

    @property
    def state(self) -> HistoryState:
        tables = tuple(table.state for table in self.stores)
        (numbers, categories), secret = self._found, keys.secret_check()
        return HistoryState(
            tables, self._tables_made, numbers, categories, self.latest, self.origin, secret
        )

    def admit(self, events: Events) -> bool:
        """Compare `keys` with the numbers and categories that `events` are the first to have.

        Returns whether the features changed, in which case earlier readings no longer fit.
        """
        spec, known = self.declared, self._known
        if not spec.keys or (spec.numbers is not None and spec.categories is not None):
            return False
        numbers, categories = fields.discover(events, known)
        found = (
            _filled(self._found[0], numbers, MOST["numbers"] * (spec.numbers is None)),
            _filled(self._found[1], categories, MOST["categories"] * (spec.categories is None)),
        )
        if found == self._found:
            return False
        self._take(found)
        return True

    def _take(self, found: tuple[tuple[str, ...], tuple[str, ...]]) -> None:
        with self.lock:
            self._found, old = found, self.stores
            self._arrange(self.state)
            for table in (it for it in self.stores if old[0].is_logged and it not in old):
                table.take_changes()

    def read(
        self, events: Events, timestamps: Ints | None = None, ids: Column | None = None
    ) -> tuple[Readings, Refusals]:
        """`timestamps`, in milliseconds, are the events' times if no field holds them."""
        instants, refusals = self.read_times(events, timestamps)
        by_table, refused = self.read_keys(events)
        refusals = refused | refusals
        values = np.empty((len(events), len(self._numeric)))
        for place, feature in enumerate(self._numeric):
            values[:, place], refused = encode_column(fields.column(events, feature.name), feature)
            refusals = refused | refusals if feature.name in self._strict else refusals
        if ids is None and fields.has(events, ID):
            ids = fields.column(events, ID)
        names = np.zeros(len(events), np.int64) if ids is None else keys.ids_of(ID, ids)[0]
        if refusals:
            by_table[list(refusals)] = keys.NO_KEY
        return Readings(instants, by_table, values, names), refusals

    def read_keys(self, events: Events) -> tuple[Ints, Refusals]:
        """The `keys` of `Readings` alone, which is all that a label needs of its event."""
        ids, refusals = np.empty((len(self._key_fields), len(events)), np.int64), Refusals()
        for place, field in enumerate(self._key_fields):
            ids[place], refused = keys.ids_of(field, fields.column(events, field))
            refusals = refused | refusals if field in self._strict else refusals
        return np.column_stack([keys.combined(ids, it) for it in self._key_places]), refusals

    def read_times(self, events: Events, timestamps: Ints | None = None) -> tuple[Floats, Refusals]:
        if (field := self.spec.time) is None:
            stamps = np.zeros(len(events)) if timestamps is None else timestamps.astype(float)
            return 1e3 * stamps, {}
        found, refusals = times.read(field, fields.column(events, field), self.spec.time_format)
        if rows := np.isnan(found.instants).nonzero()[0].tolist():
            refusals = dict.fromkeys(rows, self._no_time()) | refusals
        return np.rint(1e6 * found.instants), refusals

    def extend_one(
        self,
        event: Mapping[str, object],
        timestamp: int = 0,
        *,
        count: bool = True,
        id: object = None,
    ) -> dict[str, object]:
        """All the steps for one event, without the fixed cost of bulk work; raises its refusal."""
        id = event.get(ID) if id is None else id
        instant, by_table, values, name = self._read_one(event, timestamp, id)
        if count and self.admit([event]):
            instant, by_table, values, name = self._read_one(event, timestamp, id)
        with self.lock:
            one, works = self._one
            one.times[0], one.ids[0] = instant, name
            one.keys[:, 0], one.values[0] = by_table, values
            (features := works[0].features).fill(np.nan)
            self._describe(one, works, count, has_ids=name != keys.NO_KEY)
            self.latest = instant if count and any(by_table) else self.latest
            return self.extended_one(event, features.tolist()[0])

    def features(
        self, readings: Readings, *, count: bool = True, clock: Floats | None = None
    ) -> Floats:
        """A row for each event, in the order of the table's features, with NaN for missing.

        Each event sees the labels that arrived before its `clock`, which by default is its time.
        """
        instants, by_table, values, ids = readings
        instants, values = np.where(np.isnan(instants), 0.0, instants), values.astype(float, "C")
        arrivals = (instants if clock is None else clock.astype(float))[:, None]
        length, by_table = len(instants), by_table.T.astype(np.int64, "C")
        shapes = (len(self.tables), length), (length, len(self._numeric)), (length,), (length, 1)
        if (by_table.shape, values.shape, ids.shape, arrivals.shape) != shapes:
            raise ValueError("the readings are not of this history")
        batch, keyed = Readings(instants, by_table, values, ids.copy()), by_table.nonzero()[1]
        with self.lock:
            self._describe(batch, works := self._works(batch, arrivals), count, has_ids=ids.any())
            self.latest = float(instants[keyed.max()]) if count and len(keyed) else self.latest
        return works[0].features

    def _works(self, batch: Readings, clocks: Floats) -> list[Work]:
        """Each table's work on a `batch` whose keys are by table. They share their features."""
        out = np.full((len(clocks), len(self.spec.features)), np.nan)
        rest = out, np.empty(2 * len(clocks), np.int64), NO_LABELS
        return [
            Work(own, batch.times, clocks if table.role == "labels" else batch.values, *rest)
            for table, own in zip(self.tables, batch.keys, strict=True)
        ]

    def _describe(self, batch: Readings, works: list[Work], count: bool, has_ids: object) -> None:
        features, found, has_time = works[0].features, None, self.spec.time is not None
        if has_ids or (not count and len(self._recent)):
            read = batch.ids, batch.times * has_time, batch.keys, batch.values
            found = self._recent.match(*read, bool(count), has_time and not count)
        for table, work in zip(self.tables, works, strict=True):
            table.advance(work, count)
        if len(self._shares):
            parts, wholes = features.take(self._shares, 1), features.take(self._wholes, 1)
            features[:, self._shares] = np.log((1.0 + parts) / (1.0 + wholes))
        if found is not None:
            self._recent.exchange(found, features)

    def last_times(self, by_table: Ints) -> Floats:
        """By event and table, its key's latest time or NaN. Rates go by labels, and come last."""
        with self.lock:
            return np.column_stack([*map(Table.last_times, self.tables, by_table.T)])

    def tell(self, labels: Labels) -> None:
        """Have each label wait for the first event that comes after its arrival."""
        with self.lock:
            for place, table in enumerate(self.rates, -len(self.rates)):
                table.tell(labels.keys[:, place], labels.rest)

    def align(self, past: "Tracker") -> None:
        """Give it and a history that was loaded under the same table all that either found."""
        numbers, categories = map(add, self._found, past._found)
        found = (*dict.fromkeys(numbers),), (*dict.fromkeys(categories),)
        for each in (it for it in (self, past) if it._found != found):
            each._take(found)

    def adopt(self, past: "Tracker", now: float) -> None:
        """Fill in the keys of such a history, and take its origin."""
        self.align(past)
        lacking = {*past.afresh.values()}
        with self.lock:
            for own, other in zip(self.tables, past.tables, strict=True):
                own.take_past(other, lacking, None if self.spec.time else now)
            if not len(self._recent):
                self._recent.adopt(past._recent, None)
            self.origin = past.origin

    def release(self) -> None:
        """Count every label that waits."""
        with self.lock:
            for table in self.rates:
                table.release()

    def findings(self, fewest: int = 1) -> list[str]:
        """What makes a feature useless, judged where a table has `fewest` events or labels."""
        messages = []
        for table in self.tables:
            state = table.state
            if state.events < fewest:
                continue
            if table.role == "labels":
                messages += [
                    f"no label so far is {shown(each.of)}, so its rate says nothing; spell the "
                    "class in [history] as the labels do"
                    for each, (own, whole) in zip(state.statistics, state.spreads, strict=True)
                    if not own and whole >= fewest
                ]
            elif len(table.key) == 1 and len(table) + table.dropped.total() == state.events:
                messages.append(
                    f"no value of the key {shown(table.key[0])} has come twice, so no event has a "
                    "past by it; a key names what recurs, such as a card, and not the event"
                )
            elif len(table.key) == 1 and table.meets_only_strangers():
                messages.append(
                    f"hardly any value of the key {shown(table.key[0])} is one that the past has; "
                    "unless its values are short-lived, check their letter case and leading zeros"
                )
        return list(dict.fromkeys(messages))

    def extended(self, events: Columns, features: Floats) -> Columns:
        """`events` with their `features`, and without the fields that are dropped."""
        names, drop = self.spec.features, self.spec.drop
        kept = {name: cells for name, cells in events.columns.items() if name not in drop}
        return Columns(kept | dict(zip(names, features.T.copy(), strict=True)), len(events))

    def extended_one(self, event: Mapping[str, object], row: list[float]) -> dict[str, object]:
        extended = dict(event)
        for name in self.spec.drop:
            extended.pop(name, None)
        for name, value in zip(self.spec.features, row, strict=True):
            extended[name] = value if value == value else None
        return extended

    def _arrange(self, state: HistoryState) -> None:
        """Make the tables that the features need, and keep those that there are."""
        declared, drop = self.declared, self.declared.drop
        numbers, categories = (tuple(it for it in own if it not in drop) for own in self._found)
        self.spec = spec = declared.expanded(numbers, categories)
        states = {(each.role, each.key): each for each in state.tables}
        made = {(each.role, each.key): each for each in self.stores}
        self.stores = []
        for role, key in [*sorted(set(map(home, spec.features.values()))), ("recent", ())]:
            own = states.get((role, key)) or TableState(self._tables_made, key, role=role)
            self._tables_made += (role, key) not in states
            if (role, key) in made:
                made[role, key].arrange(spec, own)
            self.stores.append(made[role, key] if (role, key) in made else _TABLES[role](spec, own))
        self.tables, self._recent = self.stores[:-1], cast(Recent, self.stores[-1])
        self.rates = [table for table in self.tables if isinstance(table, Rates)]  # They are last.
        names, overs = [*spec.features], [each.over for each in spec.features.values()]
        self._shares = np.array([place for place, over in enumerate(overs) if over], int)
        self._wholes = np.array([names.index(over) for over in overs if over], int)
        self._key_fields = spec.key_fields
        self._numeric = [Feature(name, "gaussian", True, binary=True) for name in spec.value_fields]
        # A field that nobody named refuses no event: what does not fit it is missing.
        self._strict = set(declared.fields)
        named = *declared.key_fields, *drop, spec.time or ID, ID, "label"
        self._known = {*named, *chain(*self._found), *spec.features}
        self._key_places = [[*map(self._key_fields.index, table.key)] for table in self.tables]
        ids = np.zeros((len(self.tables), 1), np.int64)
        one = Readings(np.zeros(1), ids, np.zeros((1, len(self._numeric))), ids[0].copy())
        self._one = one, self._works(one, one.times[:, None])  # `extend_one` fills it each time.

    def _read_one(self, event: Mapping[str, object], timestamp: int, id: object) -> Sequence[Any]:
        """One row of `Readings`, without arrays."""
        instant, field = timestamp / 1e3, self.spec.time
        if field is not None:
            instant, _ = times.read_one(field, event.get(field), self.spec.time_format)
        if math.isnan(instant):
            raise self._no_time()
        try:
            texts = [keys.spelling(field, event.get(field)) for field in self._key_fields]
            values = [feature.code(event.get(feature.name)) for feature in self._numeric]
            texts.append("" if id is None else keys.spelling(ID, id))
        except Refused:  # The bulk way knows which values refuse an event.
            readings, refusals = self.read([event], np.array([timestamp]), [id])
            if refusals:
                raise refusals[0] from None
            return [part.tolist()[0] for part in readings]
        ids = keys.ids_of_spellings(texts).tolist()
        by_table = [keys.combined(ids, places) for places in self._key_places]
        return float(round(1e6 * instant)), by_table, values, ids[-1]

    def _no_time(self) -> Refused:
        field = shown(self.spec.time)
        return Refused("bad_time", f"feature {field} is missing; the history needs every time")


def _filled(found: tuple[str, ...], new: list[str], most: int) -> tuple[str, ...]:
    """`found` with `new` fields up to `most`. A past may have brought more, and those stay."""
    return (*found, *new[: max(most - len(found), 0)])
