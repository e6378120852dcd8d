"""The format of the history topic, which must stay readable for ever, and a history read from it.

It is a changelog. A row's key is its table's number and its key's id, as little-endian uint32 and
int64. Its value is the number of its layout and then the row, as little-endian float64.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np
from msgspec.structs import replace

from streamnb.container import Container
from streamnb.errors import ModelFileError
from streamnb.history.kernels import LAST
from streamnb.history.spec import HistorySpec
from streamnb.history.table import Table
from streamnb.history.tracker import HistoryState, Tracker
from streamnb.jit import Floats, Ints, Structured
from streamnb.service.runtime.changelog import Checkpoint
from streamnb.service.runtime.topics import Position
from streamnb.service.versions.gaps import Gaps
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.records import KEY, KEY_SIZE, VALUE, VALUE_SIZE, Records

_ROW_KEY = np.dtype([("table", "<u4"), ("id", "<i8")])


class HistoryCheckpoint(Checkpoint, frozen=True, kw_only=True):
    """Of the events topic: copies begin at `first`, end before `copied`, and `events` is next.

    On the enriched topic they begin at `enriched`. Any before are from state that was lost.
    """

    CONTAINER = Container(b"SNBENRIC", 2, "history")
    history: HistoryState = HistoryState()
    keys: int = 0
    events: Position = Position()
    first: Position = Position()
    copied: Position = Position()
    enriched: Position = Position()
    labelled: Position = Position()  # This and the rest are a `LabelFeed`'s, if there are rates.
    skews: tuple[float, ...] = ()
    gaps: Gaps = ()
    counted: tuple[Position, Gaps] = (Position(), ())

    def of_task(self, number: int) -> Self:
        """Each task reads all of the labelled topic."""
        return replace(Checkpoint.of_task(self, number), labelled=self.labelled)


def encode_changes(table: Table) -> Outgoing:
    ids, rows = table.take_changes()
    values = np.column_stack([np.full(len(ids), len(table.layouts) - 1.0), rows])
    return Outgoing.of_rows(_keys(table.number, ids), values, is_null=np.isnan(rows[:, LAST]))


class Replica:
    """The tables of one checkpoint, as `spec` would have them, and the records applied to them.

    `orphans` has tombstones for the rows whose table is no more.
    """

    def __init__(self, last: HistoryCheckpoint, spec: HistorySpec) -> None:
        self.tracker, self.orphans = Tracker(spec, last.history), list[Outgoing]()
        self._layouts, self._tombstones = _layouts(last.history), 0
        self._tables = {it.number: it for it in self.tracker.stores if it.number in self._layouts}

    def apply(self, records: Records) -> None:
        try:
            with self.tracker.lock:
                for rows in _rows_in(records):
                    self._apply(*rows)
        except ValueError as error:
            where = f"{records.partition} before offset {records.next_offset}"
            raise ModelFileError(f"the history in {where} is damaged: {error}") from None
        if self._tombstones > len(self.tracker) // 4:
            self.compact()

    def follow(self, later: HistoryCheckpoint) -> bool:
        """Take in a later checkpoint. Returns False if the enricher's statistics have changed."""
        with self.tracker.lock:
            for state in later.history.tables:
                if state.number in self._tables:
                    self._tables[state.number].follow(state)
        self.orphans.clear()
        return _layouts(later.history) == self._layouts

    def compact(self) -> None:
        with self.tracker.lock:
            for table in self.tracker.stores:
                table.compact()
        self._tombstones = 0

    def _apply(self, number: int, ids: Ints, layout: int, stored: Floats | None) -> None:
        if (table := self._tables.get(number)) is None:
            if stored is not None:
                is_null = np.ones(len(ids), bool)
                self.orphans.append(Outgoing.of_rows(_keys(number, ids), stored[:, :0], is_null))
        elif stored is None:
            table.put(ids, table.no_past(len(ids)))
            self._tombstones += len(ids)
        elif layout < self._layouts[number]:
            table.put(ids, table.widened(stored, layout))


def _keys(table: int, ids: Ints) -> Structured:
    keys = np.empty((len(ids), 1), _ROW_KEY)
    keys["table"], keys["id"] = table, ids[:, None]
    return keys


def _layouts(state: HistoryState) -> dict[int, int]:
    """How many layouts each table has had."""
    return {table.number: len(table.layouts) for table in state.tables}


def _rows_in(records: Records) -> Iterator[tuple[int, Ints, int, Floats | None]]:
    """Each key's last record, grouped: a table, ids, a layout, and rows or None for tombstones."""
    table = records.table[records.table[:, KEY_SIZE] == _ROW_KEY.itemsize]
    keys = records.spans(table[:, KEY], _ROW_KEY.itemsize).view(_ROW_KEY).ravel()
    for number in np.unique(keys["table"]).tolist():
        own = np.flatnonzero(keys["table"] == number)
        own = own[::-1][np.unique(keys["id"][own[::-1]], return_index=True)[1]]
        for size in np.unique(table[own, VALUE_SIZE]).tolist():
            alike = own[table[own, VALUE_SIZE] == size]
            if size < 0:
                yield number, keys["id"][alike], 0, None
                continue
            if size % 8 or not size:
                raise ValueError(f"a key's row has {size} bytes")
            values = records.spans(table[alike, VALUE], size).view(np.float64)
            for layout in np.unique(values[:, 0]).tolist():
                if not (layout >= 0 and layout.is_integer()):
                    raise ValueError(f"a key's row has layout {layout}")
                chosen = values[:, 0] == layout
                yield number, keys["id"][alike[chosen]], int(layout), values[chosen, 1:]
