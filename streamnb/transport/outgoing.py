"""Records to be written, and their encoding as batches of Kafka's message format v2."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from kafka.record.util import encode_varint

from streamnb._jit import Bytes, Ints, inlined, kernel
from streamnb.transport import records
from streamnb.transport.records import Header, Records

# Columns of `Outgoing.table`. A start is followed by its size, which is -1 for null.
_KEY, _KEY_SIZE, _VALUE, _VALUE_SIZE, _HEADERS, _HEADERS_SIZE, _HEADER_COUNT = range(7)
_BATCH_HEADER_SIZE = 61
# Five varints of up to five bytes, the attributes and a time delta of 0.
_MOST_RECORD_OVERHEAD = 27
OVERHEAD = _BATCH_HEADER_SIZE + _MOST_RECORD_OVERHEAD


class Batch(NamedTuple):
    """Encoded records, still without the batch header."""

    parts: list[memoryview]
    records: int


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
    """Keys and headers point into `envelopes`, and values into `contents`."""

    envelopes: Bytes
    contents: Bytes
    table: Ints

    @classmethod
    def of(
        cls,
        values: Sequence[bytes | None],
        keys: Sequence[bytes | None] | None = None,
        headers: Sequence[Headers] | None = None,
    ) -> "Outgoing":
        table = np.zeros((len(values), 7), np.int64)
        keys = keys or [None] * len(values)
        encoded = [each.encoded for each in headers or ()]
        envelopes = _spans([*keys, *encoded])
        table[:, _KEY:_VALUE] = envelopes[: len(values)]
        table[:, _VALUE:_HEADERS] = _spans(values)
        if headers:
            table[:, _HEADERS:_HEADER_COUNT] = envelopes[len(values) :]
            table[:, _HEADER_COUNT] = [each.number for each in headers]
        return cls(_joined([*keys, *encoded]), _joined(values), table)

    @classmethod
    def replying(cls, source: Records, lines: Bytes, bounds: Ints, header: bytes) -> "Outgoing":
        """One line for each record of `source`, with that record's key and its `header`."""
        if len(bounds) != len(source) + 1:
            raise ValueError("every record needs one line")
        table = np.empty((len(source), 7), np.int64)
        table[:, _KEY:_VALUE] = source.table[:, records.KEY : records.VALUE]
        table[:, _VALUE] = bounds[:-1]
        table[:, _VALUE_SIZE] = bounds[1:] - bounds[:-1] - 1
        table[:, _HEADERS:_HEADER_COUNT] = source.find_header(header)
        table[:, _HEADER_COUNT] = table[:, _HEADERS_SIZE] > 0
        return cls(source.data, lines, table)

    def sizes(self) -> Ints:
        """An upper bound on each record's size in a batch of its own."""
        return _sizes(self.table)

    def without(self, rows: Sequence[int]) -> "Outgoing":
        return self._replace(table=np.delete(self.table, rows, axis=0)) if rows else self


class BatchBuilder:
    """Packs one partition's records into batches of up to `limit` bytes.

    The client keeps one batch in flight per partition, so small batches would each cost a round
    trip. A record that is over the limit on its own gets a batch to itself.
    """

    def __init__(self, limit: int) -> None:
        self._room = limit - _BATCH_HEADER_SIZE
        self._parts: list[memoryview] = []
        self._size = self._records = 0

    def add(self, records: Outgoing) -> list[Batch]:
        """Returns the batches that are now full."""
        # Numba would compile again for each mix of read-only and writable buffers.
        envelopes, contents = records.envelopes.view(), records.contents.view()
        envelopes.flags.writeable = contents.flags.writeable = False
        body, ends = _encode(
            envelopes, contents, records.table, self._room, self._size, self._records
        )
        full, start = [], 0
        for index, (end, count) in enumerate(ends.tolist()):
            full += self.flush() if index else []
            self._parts.append(body.data[start:end])
            self._size, self._records, start = self._size + end - start, count, end
        return full

    def flush(self) -> list[Batch]:
        """The unfinished batch, if there is one."""
        batch = Batch(self._parts, self._records)
        self._parts, self._size, self._records = [], 0, 0
        return [batch] if batch.records else []


def _spans(parts: Sequence[bytes | None]) -> Ints:
    sizes = np.array([-1 if part is None else len(part) for part in parts], np.int64)
    stored = np.maximum(sizes, 0)
    return np.column_stack([np.cumsum(stored) - stored, sizes])


def _joined(parts: Sequence[bytes | None]) -> Bytes:
    return np.frombuffer(b"".join(filter(None, parts)), np.uint8)


@kernel
def _encode(
    envelopes: Bytes, contents: Bytes, table: Ints, limit: int, used: int, delta: int
) -> tuple[Bytes, Ints]:
    """The encoded records, with each batch's end and count.

    The first batch continues one that has `delta` records in `used` bytes.
    """
    capacity = 0
    for row in range(len(table)):
        capacity += _payload_size(table, row) + _MOST_RECORD_OVERHEAD
    body = np.empty(capacity, np.uint8)
    ends = np.empty((len(table) + 1, 2), np.int64)
    at, batch, batch_start = 0, 0, -used
    ends[0, 0], ends[0, 1] = 0, delta
    for row in range(len(table)):
        size = _payload_size(table, row)
        if delta and at - batch_start + size + _MOST_RECORD_OVERHEAD > limit:
            batch, batch_start, delta = batch + 1, at, 0
        key_size, value_size = table[row, _KEY_SIZE], table[row, _VALUE_SIZE]
        size += 2 + _varint_size(delta) + _varint_size(table[row, _HEADER_COUNT])
        at = _put_varint(body, at, size + _varint_size(key_size) + _varint_size(value_size))
        body[at] = body[at + 1] = 0  # No attributes, and the batch's timestamp.
        at = _put_varint(body, _put_varint(body, at + 2, delta), key_size)
        at = _put_bytes(body, at, envelopes, table[row, _KEY], key_size)
        at = _put_varint(body, at, value_size)
        at = _put_bytes(body, at, contents, table[row, _VALUE], value_size)
        at = _put_varint(body, at, table[row, _HEADER_COUNT])
        at = _put_bytes(body, at, envelopes, table[row, _HEADERS], table[row, _HEADERS_SIZE])
        delta += 1
        ends[batch, 0], ends[batch, 1] = at, delta
    return body, ends[: batch + 1]


@kernel
def _sizes(table: Ints) -> Ints:
    sizes = np.empty(len(table), np.int64)
    for row in range(len(table)):
        sizes[row] = _payload_size(table, row) + OVERHEAD
    return sizes


@inlined
def _payload_size(table: Ints, row: int) -> int:
    key_size, value_size = max(table[row, _KEY_SIZE], 0), max(table[row, _VALUE_SIZE], 0)
    size: int = key_size + value_size + table[row, _HEADERS_SIZE]
    return size


@inlined
def _varint_size(number: int) -> int:
    bits, size = (number << 1) ^ (number >> 63), 1
    while bits >= 0x80:
        bits, size = bits >> 7, size + 1
    return size


@inlined
def _put_varint(body: Bytes, at: int, number: int) -> int:
    bits = (number << 1) ^ (number >> 63)
    while bits >= 0x80:
        body[at] = bits & 0x7F | 0x80
        bits, at = bits >> 7, at + 1
    body[at] = bits
    return at + 1


@inlined
def _put_bytes(body: Bytes, at: int, data: Bytes, start: int, size: int) -> int:
    if size <= 0:
        return at
    # Indexed from zero through views, this loop compiles to vector moves.
    source, target = data[start : start + size], body[at : at + size]
    for index in range(size):
        target[index] = source[index]
    return at + size
