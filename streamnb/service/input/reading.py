"""The general way from records to events: any shape or format, and a reason for each refusal."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec import DecodeError, json

from streamnb.errors import Refused
from streamnb.events.documents import Parse, parse_json
from streamnb.events.mapping import NATIVE, Event, Mapper
from streamnb.events.scanner import Scan, Scanner
from streamnb.jit import Bytes, Ints
from streamnb.service.input import native
from streamnb.transport.records import Records

AsJson = Callable[[Bytes, Ints], tuple[Bytes, Ints] | None]


class Read(NamedTuple):
    """What became of each record, by row."""

    events: dict[int, Event]
    refusals: dict[int, Refused]
    nulls: list[int]


class EventReader:
    def __init__(
        self, mapper: Mapper, parse: Parse = parse_json, as_json: AsJson | None = None
    ) -> None:
        self.mapper, self.parse, self._as_json = mapper, parse, as_json
        self.native = NATIVE  # For the records that streamnb wrote.
        self.others: dict[str, EventReader] = {}  # By topic: those with a parser of their own.

    def on(self, topic: str) -> "EventReader":
        """The reader of one topic, since a schema's id may mean another schema on each."""
        return self.others.get(topic, self)

    def with_mapper(self, mapper: Mapper, native: Mapper = NATIVE) -> "EventReader":
        """A reader of the same formats, for events of another shape."""
        reader = EventReader(mapper, self.parse, self._as_json)
        reader.others = {topic: it.with_mapper(mapper, native) for topic, it in self.others.items()}
        reader.native = native
        return reader

    def scan(self, scanner: Scanner, records: Records) -> Scan:
        """The fast way, for values of any format."""
        values, as_json = records.value_spans(), self.on(records.partition.topic)._as_json
        if as_json and not records.unreadable and (text := as_json(records.data, values)):
            return scanner.scan(*text, has_doubles=True)
        return scanner.scan(records.data, values)

    def event(self, value: bytes, key: bytes | None, *, is_native: bool) -> Event:
        return (self.native if is_native else self.mapper).event(self.parse(value), key, self.parse)

    def native_rows(self, records: Records) -> list[int]:
        rows: list[int] = records.find_header(native.NATIVE[0])[:, 1].nonzero()[0].tolist()
        return rows

    def read(self, records: Records, rows: list[int] | None = None) -> Read:
        read, rows = Read({}, {}, []), [*range(len(records))] if rows is None else rows
        if not rows:
            return read
        some, own = records.only(rows), self.on(records.partition.topic)
        keys, offsets, marked = some.keys(), some.offsets.tolist(), set(self.native_rows(some))
        for at, (row, value) in enumerate(zip(rows, some.values(), strict=True)):
            if value is None:
                read.nulls.append(row)
            elif offsets[at] in records.unreadable:
                read.refusals[row] = records.unreadable[offsets[at]]
            else:
                try:
                    read.events[row] = own.event(value, keys[at], is_native=at in marked)
                except Refused as refusal:
                    # A copy, as its traceback would tie the whole batch into a reference cycle.
                    read.refusals[row] = Refused(*refusal.args)
        return read


def member_of(record: Records, name: str) -> object:
    """A member of a record that streamnb wrote, such as a posterior. None if it is not JSON."""
    with suppress(DecodeError, UnicodeDecodeError):
        return json.decode(record.values()[0] or b"", type=dict[str, object]).get(name)
    return None
