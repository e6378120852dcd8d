"""Records to be written, and their encoding as batches of Kafka's message format v2."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from kafka.partitioner import murmur2
from kafka.record.util import encode_varint
from numpy.typing import NDArray

from streamnb.events.buffers import put_bytes, read_only
from streamnb.jit import Bytes, Flags, Ints, inlined, loop
from streamnb.transport.records import KEY, VALUE, Header, Records

# Columns of `Outgoing.table`. A start is followed by its size, which is -1 for null.
_KEY, _KEY_SIZE, _VALUE, _VALUE_SIZE, _HEADERS, _HEADERS_SIZE, _ADDED, _ADDED_SIZE = range(8)
_HEADER_COUNT, _COLUMNS = 8, 9
_BATCH_HEADER_SIZE = 61
# Five varints of up to five bytes, the attributes and a time delta of up to ten.
_MOST_RECORD_OVERHEAD = 36
OVERHEAD = _BATCH_HEADER_SIZE + _MOST_RECORD_OVERHEAD


class Headers(NamedTuple):
    """One record's headers, encoded."""

    number: int
    encoded: bytes

    @classmethod
    def of(cls, headers: Sequence[Header]) -> "Headers":
        encoded = bytearray()
        for header in headers:
            for part in header:
                encode_varint(-1 if part is None else len(part), encoded.append)
                encoded += part or b""
        return cls(len(headers), bytes(encoded))


class Outgoing(NamedTuple):
    """Keys and headers point into `envelopes`; values, and headers added later, into `contents`.

    Either all or none of what one writer sends to a partition has `timestamps`.
    """

    envelopes: Bytes
    contents: Bytes
    table: Ints
    timestamps: Ints | None = None

    @classmethod
    def of(
        cls,
        values: Sequence[bytes | None],
        keys: Sequence[bytes | None] | None = None,
        headers: Sequence[Headers] | None = None,
    ) -> "Outgoing":
        table = np.zeros((len(values), _COLUMNS), np.int64)
        contents, table[:, _VALUE:_HEADERS] = _packed(values)
        encoded = [each.encoded for each in headers or ()]
        envelopes, spans = _packed([*(keys or [None] * len(values)), *encoded])
        table[:, _KEY:_VALUE] = spans[: len(values)]
        if headers:
            table[:, _HEADERS:_ADDED] = spans[len(values) :]
            table[:, _HEADER_COUNT] = [each.number for each in headers]
        return cls(envelopes, contents, table)

    @classmethod
    def of_rows(cls, keys: NDArray[Any], values: NDArray[Any], is_null: Flags) -> "Outgoing":
        """A record for each row of two matrices, whose bytes are its key and its value."""
        table = np.zeros((len(keys), _COLUMNS), np.int64)
        envelopes, contents = _place_rows(keys, table, _KEY), _place_rows(values, table, _VALUE)
        table[is_null, _VALUE_SIZE] = -1
        return cls(envelopes, contents, table)

    @classmethod
    def replying(cls, source: Records, lines: Bytes, bounds: Ints, header: bytes) -> "Outgoing":
        """One line for each record of `source`, with that record's key and its `header`."""
        if len(bounds) != len(source) + 1:
            raise ValueError("every record needs one line")
        table = np.zeros((len(source), _COLUMNS), np.int64, order="F")
        table[:, _KEY:_VALUE] = source.table[:, KEY:VALUE]
        table[:, _VALUE], table[:, _VALUE_SIZE] = bounds[:-1], bounds[1:] - bounds[:-1] - 1
        table[:, _HEADERS:_ADDED] = source.find_header(header)
        table[:, _HEADER_COUNT] = table[:, _HEADERS_SIZE] > 0
        return cls(source.data, lines, table)

    def with_headers(self, values: Mapping[bytes, Bytes]) -> "Outgoing":
        """Each record gains a header of each name, whose value is its row of that name's values.

        This can be done once.
        """
        parts, table = [], self.table.copy("K")
        for name, rows in values.items():
            blank = np.frombuffer(Headers.of([(name, bytes(rows.shape[1]))]).encoded, np.uint8)
            parts += [np.tile(blank[: -rows.shape[1]], (len(table), 1)), rows]
        added = _place_rows(np.hstack(parts), table, _ADDED)
        table[:, _ADDED] += len(self.contents)
        table[:, _HEADER_COUNT] += len(values)
        return self._replace(contents=np.concatenate([self.contents, added]), table=table)

    def sizes(self) -> Ints:
        """An upper bound on each record's size in a batch of its own."""
        return np.asarray(
            np.maximum(self.table.T[_KEY_SIZE::2], 0, order="C").sum(axis=0) + OVERHEAD
        )

    def without(self, rows: Sequence[int]) -> "Outgoing":
        if not rows:
            return self
        timestamps = None if self.timestamps is None else np.delete(self.timestamps, rows)
        return self._replace(table=np.delete(self.table, rows, axis=0), timestamps=timestamps)


@dataclass
class Batch:
    """Records, encoded in the first `size` bytes of `room`, still without the batch header."""

    room: Bytes
    first_time: int
    latest_time: int = 0  # While this is 0, the records are to be stamped when they are sent.
    size: int = 0
    records: int = 0


class BatchBuilder:
    """Packs one partition's records into batches of up to `limit` bytes.

    The client keeps one batch in flight per partition, so small batches would each cost a round
    trip. A record that is over the limit on its own gets a batch to itself.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: Batch | None = None

    def add(self, records: Outgoing) -> list[Batch]:
        """Returns the batches that are now full."""
        buffers = read_only(records.envelopes), read_only(records.contents)
        columns, sizes = np.ascontiguousarray(records.table.T), records.sizes()
        times = np.zeros_like(sizes) if records.timestamps is None else records.timestamps
        row, full = 0, list[Batch]()
        while row < len(sizes):
            room = max(self._limit, sizes[row]) - _BATCH_HEADER_SIZE
            batch = self._open = self._open or Batch(np.empty(room, np.uint8), int(times[row]))
            delays, count = times - batch.first_time, batch.records
            end, batch.size = _encode(*buffers, columns, delays, row, batch.room, batch.size, count)
            batch.latest_time = int(times[row:end].max(initial=batch.latest_time))
            batch.records, row = count + end - row, end
            full += self.flush() if row < len(sizes) else []
        return full

    def flush(self) -> list[Batch]:
        """The unfinished batch, if there is one."""
        batch, self._open = self._open, None
        return [batch] if batch else []


def partition_for(key: bytes, partitions: int) -> int:
    """Where Java's producer puts a record with that key."""
    return int(murmur2(key) & 0x7FFFFFFF) % partitions


def _packed(parts: Sequence[bytes | None]) -> tuple[Bytes, Ints]:
    """The parts end to end, and the start and size of each."""
    sizes = np.array([-1 if part is None else len(part) for part in parts], np.int64)
    stored = np.maximum(sizes, 0)
    data = np.frombuffer(b"".join(filter(None, parts)), np.uint8)
    return data, np.column_stack([np.cumsum(stored) - stored, sizes])


def _place_rows(matrix: NDArray[Any], table: Ints, column: int) -> Bytes:
    """The matrix's bytes. `table` gets the start and size of each row."""
    table[:, column + 1] = size = matrix.shape[1] * matrix.itemsize
    table[:, column] = size * np.arange(len(table))
    return np.frombuffer(matrix.tobytes(), np.uint8)


@loop
def _encode(
    envelopes: Bytes,
    contents: Bytes,
    columns: Ints,
    delays: Ints,
    first: int,
    room: Bytes,
    at: int,
    count: int,
) -> tuple[int, int]:
    """Appends records from `first` to the `count` in `room`. Returns the next row and `at`."""
    for row in range(first, len(delays)):
        key_size, value_size = columns[_KEY_SIZE, row], columns[_VALUE_SIZE, row]
        headers_size, added_size = columns[_HEADERS_SIZE, row], columns[_ADDED_SIZE, row]
        size = max(key_size, 0) + max(value_size, 0) + headers_size + added_size
        if at + size + _MOST_RECORD_OVERHEAD > len(room):
            return row, at
        delta, headers = count + row - first, columns[_HEADER_COUNT, row]
        size += 1 + _varint_size(delays[row]) + _varint_size(delta) + _varint_size(headers)
        at = _put_varint(room, at, size + _varint_size(key_size) + _varint_size(value_size))
        room[at] = 0  # No attributes.
        at = _put_varint(room, _put_varint(room, at + 1, delays[row]), delta)
        at = _put_varint(room, at, key_size)
        at = put_bytes(room, at, envelopes, columns[_KEY, row], key_size)
        at = _put_varint(room, at, value_size)
        at = put_bytes(room, at, contents, columns[_VALUE, row], value_size)
        at = _put_varint(room, at, headers)
        at = put_bytes(room, at, envelopes, columns[_HEADERS, row], headers_size)
        at = put_bytes(room, at, contents, columns[_ADDED, row], added_size)
    return len(delays), at


@inlined
def _varint_size(number: int) -> int:
    bits, size = (number << 1) ^ (number >> 63), 1
    while bits >= 0x80:
        bits, size = bits >> 7, size + 1
    return size


@inlined
def _put_varint(room: Bytes, at: int, number: int) -> int:
    bits = (number << 1) ^ (number >> 63)
    while bits >= 0x80:
        room[np.uint64(at)], bits, at = bits & 0x7F | 0x80, bits >> 7, at + 1
    room[np.uint64(at)] = bits
    return at + 1
