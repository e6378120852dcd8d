"""Events in, history features out: the one implementation behind the library, files and topics.

Reading and counting are apart. `read` applies the value rules and changes nothing, so a caller can
refuse a whole batch, or put events from several sources in order, before it counts them.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from streamnb._jit import Floats, Ints
from streamnb.errors import Refused
from streamnb.history import keys
from streamnb.history.spec import HistorySpec
from streamnb.history.table import Table, TableState
from streamnb.model.input import times
from streamnb.model.input.columns import Column, Columns, Events
from streamnb.model.input.encoding import Refusals, encode_column
from streamnb.model.input.feature import Feature
from streamnb.model.input.values import shown


class HistoryState(Struct, frozen=True, forbid_unknown_fields=True):
    """All that is stored of a history but its keys' rows."""

    tables: tuple[TableState, ...] = ()
    tables_made: int = 0  # A number is never used twice, so no row of a past table comes back.


class Readings(NamedTuple):
    """What the statistics need of each event. A refused event has no keys."""

    times: Floats  # In microseconds.
    keys: Ints  # A column for each table.
    values: Floats

    def take(self, rows: Ints | slice) -> "Readings":
        return Readings(self.times[rows], self.keys[rows], self.values[rows])

    def spread(self, rows: Ints, length: int) -> "Readings":
        """These readings at `rows`, among others that have no keys."""
        places = np.full(length, len(rows))
        places[rows] = np.arange(len(rows))
        blank = Readings(
            np.zeros(1),
            np.zeros((1, self.keys.shape[1]), np.int64),
            np.zeros((1, self.values.shape[1])),
        )
        return Readings.joined([self, blank]).take(places)

    @classmethod
    def joined(cls, parts: Sequence["Readings"]) -> "Readings":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Tracker:
    """`afresh` names the features of which `stored` knows nothing. Hold `lock` to use `tables`."""

    def __init__(self, spec: HistorySpec, stored: HistoryState | None = None) -> None:
        stored = stored or HistoryState()
        self.spec, self.lock = spec, threading.Lock()
        self._tables_made = stored.tables_made
        states = {table.key: table for table in stored.tables}
        self.afresh = [
            name
            for name, each in spec.features.items()
            if each.key not in states
            or (each.statistic != "since_last" and each not in states[each.key].statistics)
        ]
        self.tables: list[Table] = []
        for key in sorted({each.key for each in spec.features.values()}):
            self.tables.append(Table(spec, states.get(key) or TableState(self._tables_made, key)))
            self._tables_made += key not in states
        self._key_fields = spec.key_fields
        self._numeric = [Feature(name, "gaussian", True) for name in spec.value_fields]

    def __len__(self) -> int:
        return sum(map(len, self.tables))

    @property
    def state(self) -> HistoryState:
        return HistoryState(tuple(table.state for table in self.tables), self._tables_made)

    def read(self, events: Events, timestamps: Ints | None = None) -> tuple[Readings, Refusals]:
        """`timestamps`, in milliseconds, are the events' times if no field holds them."""
        ids: dict[str, Ints] = {}
        values = np.empty((len(events), len(self._numeric)))
        instants, refusals = self._times(events, timestamps)
        for field in self._key_fields:
            ids[field], refused = keys.ids_of(field, _column(events, field))
            refusals = refused | refusals
        for place, feature in enumerate(self._numeric):
            values[:, place], refused = encode_column(_column(events, feature.name), feature)
            refusals = refused | refusals
        by_table = np.empty((len(events), len(self.tables)), np.int64)
        for place, table in enumerate(self.tables):
            by_table[:, place] = keys.combined([ids[field] for field in table.key])
        if refusals:
            by_table[list(refusals)] = keys.NO_KEY
        return Readings(instants, by_table, values), refusals

    def extend_one(
        self, event: Mapping[str, object], timestamp: int = 0, *, count: bool = True
    ) -> dict[str, object]:
        """All the steps for one event, without the fixed cost of bulk work; raises its refusal."""
        (row,) = self.features(self._read_one(event, timestamp), count=count).tolist()
        return self.extended_one(event, row)

    def features(self, readings: Readings, *, count: bool = True) -> Floats:
        """A row for each event, in the order of the table's features, with NaN for missing."""
        instants, by_table, values = readings
        instants, values = np.ascontiguousarray(instants), np.ascontiguousarray(values)
        if not len(instants) == len(by_table) == len(values) or values.shape[1] < len(
            self._numeric
        ):
            raise ValueError("the readings are not of this history")
        features = np.full((len(instants), len(self.spec.features)), np.nan)
        with self.lock:
            for place, table in enumerate(self.tables):
                table.advance(by_table[:, place].copy(), instants, values, features, count)
        return features

    def extended(self, events: Columns, features: Floats) -> Columns:
        """`events` with their `features`, and without the fields that are dropped."""
        names, drop = self.spec.features, self.spec.drop
        kept = {name: cells for name, cells in events.columns.items() if name not in drop}
        return Columns(kept | dict(zip(names, features.T.copy(), strict=True)), len(events))

    def extended_one(self, event: Mapping[str, object], row: list[float]) -> dict[str, object]:
        extended = {name: value for name, value in event.items() if name not in self.spec.drop}
        for name, value in zip(self.spec.features, row, strict=True):
            extended[name] = None if math.isnan(value) else value
        return extended

    def _read_one(self, event: Mapping[str, object], timestamp: int) -> Readings:
        instant, field = timestamp / 1e3, self.spec.time
        if field is not None and math.isnan(instant := times.read_one(field, event.get(field))[0]):
            raise self._no_time()
        texts = [keys.spelling(field, event.get(field)) for field in self._key_fields]
        ids = dict(zip(self._key_fields, keys.ids_of_spellings(texts).tolist(), strict=True))
        by_table = [keys.combined([ids[field] for field in table.key]) for table in self.tables]
        values = [feature.code(event.get(feature.name)) for feature in self._numeric]
        microseconds = float(round(1e6 * instant))
        return Readings(np.array([microseconds]), np.array([by_table]), np.array([values]))

    def _times(self, events: Events, timestamps: Ints | None) -> tuple[Floats, Refusals]:
        if self.spec.time is None:
            return np.zeros(len(events)) if timestamps is None else 1e3 * timestamps.astype(
                float
            ), {}
        found, refusals = times.read(self.spec.time, _column(events, self.spec.time))
        if rows := np.isnan(found.instants).nonzero()[0].tolist():
            refusals = dict.fromkeys(rows, self._no_time()) | refusals
        return np.rint(1e6 * found.instants), refusals

    def _no_time(self) -> Refused:
        field = shown(self.spec.time)
        return Refused("bad_time", f"feature {field} is missing; the history needs every time")


def _column(events: Events, field: str) -> Column:
    if isinstance(events, Columns):
        return events.columns.get(field, np.broadcast_to(np.nan, len(events)))
    return [event.get(field) for event in events]
