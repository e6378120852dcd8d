"""Records to their enriched copies, in two steps with no I/O.

`read` settles each record's fate and changes no state. Between the steps, the caller puts the
partitions' events in order and has the tracker count them. `write` then adds the features.
"""

from dataclasses import dataclass
from itertools import pairwise, repeat
from operator import contains
from typing import Any

import msgspec
import numpy as np

from streamnb.errors import Refused
from streamnb.events.documents import MAX_RECORD_BYTES
from streamnb.events.lines import NOTHING, Pieces
from streamnb.history import fields
from streamnb.history.keys import NO_KEY
from streamnb.history.spec import HistorySpec
from streamnb.history.tracker import Readings, Tracker
from streamnb.jit import Bytes, Floats, Ints
from streamnb.model.input.columns import take
from streamnb.service.enrich.labels import carried_keys
from streamnb.service.enrich.source import (
    SOURCE_HEADER,
    TIME_HEADER,
    header_values,
    replayed_copies,
)
from streamnb.service.input.decoding import Decoded, Decoder
from streamnb.service.input.keyed import wrong_keys
from streamnb.service.input.native import JOINED, TRACE
from streamnb.service.input.reading import EventReader
from streamnb.transport.outgoing import Headers, Outgoing
from streamnb.transport.records import KEY_SIZE, Partition, Records

_WIDEST_NUMBER, _CARRIED, _ROOM_FOR_FRAMING = 24, 32, 352
_QUOTE = ord('"')  # Far quicker to look for than bytes are.
_json = msgspec.json.Encoder()


@dataclass(frozen=True, slots=True)
class Arrived:
    """Consecutive records of one partition, with an entry for each in the other fields.

    A fate is a refusal, a value that is enriched already, or None for a null. The other records
    are events: `spans` of `text` have each one's id, and then what follows its new features.
    """

    records: Records
    timestamps: Ints  # In milliseconds, by which partitions are merged.
    readings: Readings
    text: Bytes
    spans: Ints
    fates: dict[int, Refused | bytes | None]  # By row.
    spec: HistorySpec  # The features that it was read for.

    def __len__(self) -> int:
        return len(self.records)

    @property
    def partition(self) -> Partition:
        return self.records.partition

    @property
    def next_offset(self) -> int:
        return self.records.next_offset

    def cut(self, rows: int) -> tuple["Arrived", "Arrived | None"]:
        head, rest = self.records.cut(rows)
        return (self, None) if rest is None else (self._part(head, 0), self._part(rest, rows))

    def _part(self, records: Records, start: int) -> "Arrived":
        rows = slice(start, stop := start + len(records))
        fates = {row - start: fate for row, fate in self.fates.items() if start <= row < stop}
        readings, spans = self.readings.take(rows), self.spans[rows]
        return Arrived(records, self.timestamps[rows], readings, self.text, spans, fates, self.spec)


class Copier:
    def __init__(
        self, tracker: Tracker, reader: EventReader, size_limit: int, keyed_by: str | None = None
    ) -> None:
        self._tracker, self._decoder, self._keyed_by = tracker, Decoder(reader), keyed_by
        self._size_limit = min(size_limit, MAX_RECORD_BYTES)
        self.never_dropped = {*tracker.spec.drop} - {*tracker.spec.fields}

    def read(self, records: Records) -> Arrived:
        fates: dict[int, Refused | bytes | None] = {}
        decoded = self._decoder.decode(records)
        rows, features = decoded.rows, decoded.features()
        self.never_dropped = {it for it in self.never_dropped if not fields.has(features, it)}
        if again := replayed_copies(records):
            fates = dict(zip(again, records.only(again).values(), strict=True))
        self._tracker.admit(
            take(features, np.flatnonzero(~np.isin(rows, again))) if again else features
        )
        names = decoded.known_ids()
        readings, refused = self._tracker.read(features, records.timestamps[rows], names)
        if field := self._keyed_by:
            values, keys = fields.column(features, field), records.only(rows).keys()
            refused = wrong_keys(field, values, keys, self._decoder.reader.parse) | refused
        fates = {
            **dict.fromkeys(decoded.nulls),
            **decoded.refusals,
            **{int(rows[index]): refusal for index, refusal in refused.items()},
            **fates,
        }
        columns = [(pieces := Pieces()).values(names), *self._rests(decoded, pieces)]
        spans = np.zeros((len(records), len(columns)), np.int64)
        spans[rows] = np.column_stack(columns)
        if len(rows) < len(records):
            readings = readings.spread(rows, len(records))
        sizes = (spans % NOTHING).sum(axis=1) + records.table[:, KEY_SIZE]
        sizes += records.find_header(TRACE)[:, 1]
        for row in np.flatnonzero(sizes > (room := self._room())).tolist():
            message = f"with its history the event would exceed {room} bytes"
            fates.setdefault(row, Refused("too_large", message))
        readings.keys[list(fates)] = NO_KEY
        times = np.nan_to_num(readings.times // 1000).astype(np.int64)
        times[list(fates)] = -1  # So that it goes in the turn of the record before it.
        return Arrived(records, times, readings, pieces.text(), spans, fates, self._tracker.spec)

    def current(self, arrived: Arrived) -> Arrived:
        """The same records, read again if a later one has given `keys` more features."""
        return arrived if arrived.spec is self._tracker.spec else self.read(arrived.records)

    def write(self, arrived: Arrived, features: Floats) -> Outgoing:
        """A copy of each record that is neither refused nor null."""
        records, pieces, (count, width) = arrived.records, Pieces(), features.shape
        own, members = pieces.copied(arrived.text, arrived.spans), np.empty((count, width, 2), int)
        members[:, :, 0] = pieces.texts(*self._names())
        members[:, :, 1] = pieces.values(features.ravel().tolist()).reshape(count, width)
        start, before_keys, after_keys, end = pieces.texts(b'{"id":', b',"keys":"', b'"', b"}")
        columns = [start, own[:, 0], members.reshape(count, -1), own[:, 1:]]
        if self._tracker.rates:
            keys = carried_keys(self._tracker, arrived.readings, records.partition.number)
            ends = keys.shape[1] * np.arange(1, count + 1)
            columns += [before_keys, pieces.cut(keys.ravel(), ends), after_keys]
        text, bounds = pieces.lines(count, [*columns, end])
        if again := {row: it for row, it in arrived.fates.items() if isinstance(it, bytes)}:
            lines = [text[first : last - 1].tobytes() for first, last in pairwise(bounds)]
            copies = _among_others(records, lines, again)
        else:
            copies = Outgoing.replying(records, text, bounds, TRACE)
        # A copy is stamped now, or retention and a topic's limits would go by its event's age.
        headers = {SOURCE_HEADER: records.offsets, TIME_HEADER: records.timestamps}
        copies = copies.with_headers({name: header_values(it) for name, it in headers.items()})
        return copies.without([*arrived.fates.keys() - again.keys()])

    def _names(self) -> list[bytes]:
        """What comes before each new feature's value."""
        first, *others = map(_json.encode, self._tracker.spec.features)
        return [b',"features":{%b:' % first, *(b",%b:" % name for name in others)]

    def _room(self) -> int:
        """The bytes that an event may have, once its features and its keys' hashes have theirs."""
        added = sum(len(name) + _WIDEST_NUMBER for name in self._names())
        return self._size_limit - added - _CARRIED * len(self._tracker.rates) - _ROOM_FOR_FRAMING

    def _rests(self, decoded: Decoded, pieces: Pieces) -> list[Ints]:
        """Columns of spans: the events' own features, and the members that follow those."""
        spec = self._tracker.spec
        objects = decoded.features_json({*spec.drop, *spec.features})
        spans, (comma,) = pieces.texts(*objects), pieces.texts(b",")
        has_members = np.fromiter(map(contains, objects, repeat(_QUOTE)), np.bool_, len(objects))
        rests = [np.where(has_members, comma, NOTHING), spans + NOTHING - 1]  # Without the brace.
        weights: Any = decoded.weights()
        is_weighted = any(weight is not None for weight in weights.values)
        for name, values in (("weight", is_weighted and weights), ("fields", decoded.fields())):
            if values:
                is_given = np.array([it is not None for it in values])
                member = pieces.texts(b',"%b":' % name.encode()), pieces.values([*values])
                rests += [np.where(is_given, each, NOTHING) for each in member]
        return rests


def _among_others(records: Records, values: list[bytes], again: dict[int, bytes]) -> Outgoing:
    """A copy that comes again keeps the mark by which the joiner knows that it has had it."""
    headers = []
    for row in range(len(records)):
        kept = (TRACE, JOINED[0]) if row in again else (TRACE,)
        headers.append(
            Headers.of([it for it in dict(records.headers(row)).items() if it[0] in kept])
        )
    return Outgoing.of([again.get(*each) for each in enumerate(values)], records.keys(), headers)
