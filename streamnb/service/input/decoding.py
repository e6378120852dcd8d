"""Records to columns that no model owns. The scanner reads what it can, and the reader the rest."""

import math
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from streamnb.errors import Refused
from streamnb.events.documents import Parse
from streamnb.events.mapping import NATIVE, Mapper, key_id
from streamnb.events.scanner import Scanner, is_sparse, plain_number
from streamnb.jit import Bytes
from streamnb.model.input.columns import Column, Columns, DictionaryColumn, Events
from streamnb.service.input.native import place_id
from streamnb.service.input.reading import EventReader
from streamnb.transport.records import Records

LATE_MEMBERS = "provisional", "replaces", "replaces_weight"
_encode = msgspec.json.Encoder().encode
_raw_lines = msgspec.json.Decoder(msgspec.Raw).decode_lines


class Decoder:
    """Reads the named `features`, or with None all that come. For one thread at a time.

    `members` are the further parts of a `NativeEvent` that `Decoded.member` is to give.
    """

    def __init__(
        self,
        reader: EventReader,
        features: Sequence[str] | None = None,
        members: Sequence[str] = (),
    ) -> None:
        self.reader, self.features, self._members = reader, features, members
        self.scanners = {it: self._scanner(it) for it in {reader.mapper, reader.native}}

    def decode(self, records: Records) -> "Decoded":
        return Decoded(self, records)

    def _scanner(self, mapper: Mapper) -> Scanner:
        names = mapper.listed if self.features is None else self.features
        paths = [*map(mapper.feature_path, names), mapper.holder, mapper.id, mapper.label]
        paths += [mapper.weight, *mapper.passthrough.values()]
        paths += [(name,) for name in self._members]
        members_of = mapper.holder if self.features is None else None
        return Scanner([path for path in paths if path is not None], members_of)


class Decoded:
    """Each record is among `refusals`, `nulls` or `rows`. Methods give an entry for each row."""

    def __init__(self, decoder: Decoder, records: Records) -> None:
        reader = self._reader = decoder.reader
        native = [] if reader.mapper.is_native else reader.native_rows(records)
        mapper = self._mapper = reader.native if 2 * len(native) > len(records) else reader.mapper
        self._native = set(native)
        scan = reader.scan(decoder.scanners[mapper], records)
        fits = scan.fits & ~scan.starts_with(mapper.id, b"{[tf")
        if native:
            fits &= np.isin(np.arange(len(records)), native, invert=mapper is reader.mapper)
        if mapper.holder is not None and decoder.features != ():
            fits &= scan.starts_with(mapper.holder, b"{")
        self._keys: list[object] = []
        if mapper.id is None:
            parse = reader.on(records.partition.topic).parse
            self._keys = [_key_id(key, parse) for key in records.keys()]  # noqa: SIM118
            fits[[row for row, key in enumerate(self._keys) if key is Refused]] = False
        events, self.refusals, self.nulls = reader.read(records, np.flatnonzero(~fits).tolist())
        self.rows, self._scan = np.arange(len(records)), scan
        if gone := [*self.refusals, *self.nulls]:
            self.rows = np.delete(self.rows, gone)
            self._scan = scan.only(self.rows)
        self.records, self._names, self._events = records, decoder.features, [*events.values()]
        self._others = self.rows.searchsorted(list(events))  # Where the reader's events go.
        if events:
            self._scan.spans[self._others] = ~np.arange(len(events))[:, None]

    def features(self) -> Events:
        """Columns, unless the names were not known in advance and a table would not pay."""
        scan, names, events = self._scan, self._names, [each.features for each in self._events]
        if names is None:
            names = [*dict.fromkeys(chain(self._mapper.listed, scan.members, *events))]
            if len(events) == len(self.rows):
                return events
            if is_sparse(len(self.rows), len(names), len(scan.text)):
                return [each.features for each in self._reader.read(self.records).events.values()]
        present = {*chain.from_iterable(events)}
        places = {name: scan.place(self._mapper.feature_path(name)) for name in names}
        places = {name: place for name, place in places.items() if place >= 0 or name in present}
        matrix = scan.numbers.take(list(places.values()), axis=1)
        mixed: dict[str, Column] = {}
        for (name, place), numbers in zip(places.items(), matrix.T, strict=True):
            if others := [each.get(name) for each in events]:
                numbers[self._others] = [*map(plain_number, others)]
            if scan.is_mixed[place] or (others and np.isinf(numbers[self._others]).any()):
                mixed[name] = scan.column(self._mapper.feature_path(name), others, numbers)
        columns = Columns.of_matrix(list(places), matrix)
        return Columns({**columns.columns, **mixed}, len(columns)) if mixed else columns

    def features_json(self, drop: Collection[str] = ()) -> list[bytes]:
        """Each event's features but `drop`, as a JSON object. The decoder must be finding all."""
        scan, mapper = self._scan, self._mapper
        paths = {name: mapper.feature_path(name) for name in (*mapper.listed, *scan.members)}
        kept = {name: path for name, path in paths.items() if path and name not in drop}
        is_whole = kept == paths and mapper.holder is not None and not mapper.listed
        lines = scan.lines(mapper.holder) if is_whole else scan.objects(kept)
        objects = lines.tobytes().split(b"\n")[:-1]
        if len(objects) > len(self.rows):  # Some are spread over several lines.
            objects = [*map(bytes, _raw_lines(lines.data))]
        for row, event in zip(self._others.tolist(), self._events, strict=True):
            own = event.features
            objects[row] = _encode({name: _finite(own[name]) for name in own if name not in drop})
        return objects

    def ids(self) -> list[Any]:
        if self._mapper.id is None:
            return self._with_others([self._keys[row] for row in self.rows.tolist()], "id")
        return self._with_others(self._scan.values(self._mapper.id), "id")

    def known_ids(self) -> list[Any]:
        """The ids, with its place in the topic for an event that has none."""
        if None not in (ids := self.ids()):
            return ids
        partition, offsets = self.records.partition, self.records.offsets[self.rows].tolist()
        pairs = zip(ids, offsets, strict=True)
        return [place_id(partition, at) if id_ is None else id_ for id_, at in pairs]

    def id_lines(self) -> Bytes | None:
        """The ids as JSON Lines, if the scanner read one for every event."""
        is_whole = self._scan.spans[:, self._scan.place(self._mapper.id)].min(initial=1) > 0
        return self._scan.lines(self._mapper.id) if is_whole else None

    def labels(self) -> DictionaryColumn:
        """Each as the mapping's aliases have it."""
        labels = self._scan.column(self._mapper.label, [each.label for each in self._events])
        scanned = len(labels.values) - len(self._events)
        values = [*map(self._mapper.alias, labels.values[:scanned]), *labels.values[scanned:]]
        return DictionaryColumn(values, labels.places)

    def weights(self) -> Column:
        return self._scan.column(self._mapper.weight, [each.weight for each in self._events])

    def member(self, name: str) -> DictionaryColumn:
        """A part that only the native shape has."""
        is_native, others = self._reader.mapper.holder == NATIVE.holder, self.rows[self._others]
        parse: Any = self._reader.on(self.records.partition.topic).parse
        own = [
            parse(value).get(name) if is_native or row in self._native else None
            for row, value in zip(others.tolist(), self.records.only(others).values(), strict=True)
        ]
        return self._scan.column((name,) if self._mapper.holder == NATIVE.holder else None, own)

    def replaces(self) -> Column:
        """As `Engine.learn` takes them."""
        labels = self.member("replaces")
        has = np.array([it is not None for it in labels.values], bool)[labels.places]
        if not has.any():
            return labels
        parts = labels, self.member("replaces_weight")
        own = zip(*([it.values[at] for at in it.places[has]] for it in parts), strict=True)
        return DictionaryColumn([None, *own], has * has.cumsum())

    def fields(self) -> list[Any] | None:
        """What each event passes through, if the mapping passes anything."""
        if not self._reader.mapper.passthrough:
            return None
        paths = self._mapper.passthrough
        passed = zip(*map(self._scan.values, paths.values()), strict=True)
        fields: list[Any] = [dict(zip(paths, each, strict=True)) for each in passed]
        return self._with_others(fields or [None] * len(self.rows), "fields")

    def _with_others(self, values: list[Any], part: str) -> list[Any]:
        for row, event in zip(self._others.tolist(), self._events, strict=True):
            values[row] = getattr(event, part)
        return values


def _finite(value: object) -> object:
    """JSON would have infinity as null, so it becomes a number that is refused as it is."""
    return math.copysign(1e308, value) if isinstance(value, float) and math.isinf(value) else value


def _key_id(key: bytes | None, parse: Parse) -> object:
    try:
        return key_id(key, parse)
    except Refused:
        return Refused
