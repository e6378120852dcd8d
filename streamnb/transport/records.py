"""Records that were read, as one buffer and a table of where each record's parts are in it.

A Python object per record would cost ten times what scoring it does. The layout is that of Kafka's
message format v2: https://kafka.apache.org/documentation/#record
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from kafka.record.util import decode_varint

from streamnb.errors import Refused, ServiceError
from streamnb.events.buffers import has_prefix, read_varint
from streamnb.jit import Bytes, Ints, inlined, kernel

# Columns of `Records.table`. A start is followed by its size, which is -1 for null.
OFFSET, TIMESTAMP, KEY, KEY_SIZE, VALUE, VALUE_SIZE, HEADERS, HEADERS_SIZE, HEADER_COUNT = range(9)
COLUMNS = 9
_SMALLEST_RECORD = 7
_BAD = -1

Header = tuple[bytes, bytes | None]


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}:{self.number}"


class Extent(NamedTuple):
    """One batch's share of a buffer of uncompressed records."""

    size: int
    records: int
    base_offset: int
    base_timestamp: int
    is_append_time: bool


class Corrupt(ServiceError):
    """Fetched bytes are not a well-formed record batch."""


@dataclass(frozen=True, slots=True)
class Records:
    """Consecutive records of one partition. Markers alone advance `next_offset` with none."""

    partition: Partition
    payload: bytes
    table: Ints
    next_offset: int
    unreadable: Mapping[int, Refused] = field(default_factory=dict)  # By offset.

    @classmethod
    def none(cls, partition: Partition, next_offset: int) -> "Records":
        return cls(partition, b"", np.empty((0, COLUMNS), np.int64), next_offset)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def data(self) -> Bytes:
        return np.frombuffer(self.payload, np.uint8)

    @property
    def offsets(self) -> Ints:
        return self.table[:, OFFSET]

    @property
    def timestamps(self) -> Ints:
        return self.table[:, TIMESTAMP]

    def keys(self) -> list[bytes | None]:
        return self._parts(KEY)

    def values(self) -> list[bytes | None]:
        return self._parts(VALUE)

    def value_spans(self) -> Ints:
        return np.ascontiguousarray(self.table[:, VALUE:HEADERS])

    def spans(self, starts: Ints, size: int) -> Bytes:
        """A row of `size` bytes for each start."""
        if not len(starts):
            return np.empty((0, size), np.uint8)
        return np.lib.stride_tricks.sliding_window_view(self.data, size)[starts]

    def headers(self, row: int) -> list[Header]:
        at, _, count = self.table[row, HEADERS:].tolist()
        parts: list[bytes | None] = []
        for _ in range(2 * count):
            size, at = decode_varint(self.payload, at)
            parts.append(self.payload[at : at + size] if size >= 0 else None)
            at += max(size, 0)
        return [(name or b"", value) for name, value in zip(parts[::2], parts[1::2], strict=True)]

    def find_header(self, name: bytes) -> Ints:
        """Per record, the start and size of the encoded header `name`; size 0 if it has none."""
        return _find_header(self.data, self.table, np.frombuffer(name, np.uint8))

    def only(self, rows: list[int] | Ints) -> "Records":
        return replace(self, table=self.table[rows])

    def without(self, rows: list[int]) -> "Records":
        return replace(self, table=np.delete(self.table, rows, axis=0)) if rows else self

    def cut(self, rows: int) -> tuple["Records", "Records | None"]:
        """The first `rows` records, and the rest if there are any."""
        if rows >= len(self):
            return self, None
        head = replace(self, table=self.table[:rows], next_offset=int(self.table[rows, OFFSET]))
        return head, replace(self, table=self.table[rows:])

    def _parts(self, column: int) -> list[bytes | None]:
        payload = self.payload
        spans = zip(*self.table[:, column : column + 2].T.tolist(), strict=True)
        return [payload[start : start + size] if size >= 0 else None for start, size in spans]


def split(
    partition: Partition, bodies: Sequence[tuple[Extent, bytes | memoryview]], first: int, end: int
) -> Records:
    """Index the batches. A fetch starts at a batch, so records before `first` are dropped."""
    payload = b"".join([body for _, body in bodies])
    batches = np.array([extent for extent, _ in bodies], np.int64).reshape(-1, len(Extent._fields))
    data, sizes, counts = np.frombuffer(payload, np.uint8), batches[:, 0], batches[:, 1]
    # Checked first, because the counts decide how much is allocated.
    implausible = np.flatnonzero((counts < 0) | (counts * _SMALLEST_RECORD > sizes))
    table, bad = (batches, implausible[0]) if len(implausible) else _split(data, batches)
    if bad != _BAD:
        raise Corrupt(f"the batch at {partition}:{batches[bad, 2]} holds malformed records")
    if len(table) and table[0, OFFSET] < first:
        table = table[table[:, OFFSET] >= first]
    return Records(partition, payload, table, end)


@inlined
def _span(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """Length-prefixed bytes: their start, size and end, which is past `end` if they do not fit."""
    size, at = read_varint(data, at, end)
    if size < -1 or size > end - at:
        return at, 0, end + 1
    return at, size, at + max(size, 0)


@kernel
def _split(data: Bytes, batches: Ints) -> tuple[Ints, int]:
    """The table of records, and the first malformed batch or _BAD."""
    table = np.empty((batches[:, 1].sum(), COLUMNS), np.int64)
    row = at = 0
    for batch in range(len(batches)):
        size, count, base_offset, base_timestamp, is_append_time = batches[batch]
        batch_end = at + size
        for _ in range(count):
            at, size, end = _span(data, at, batch_end)
            if size < 1 or end > batch_end:
                return table, batch
            time_delta, at = read_varint(data, at + 1, end)  # After a byte of unused attributes.
            offset_delta, at = read_varint(data, at, end)
            table[row, OFFSET] = base_offset + offset_delta
            table[row, TIMESTAMP] = base_timestamp + (0 if is_append_time else time_delta)
            table[row, KEY], table[row, KEY_SIZE], at = _span(data, at, end)
            table[row, VALUE], table[row, VALUE_SIZE], at = _span(data, at, end)
            headers, at = read_varint(data, at, end)
            if headers < 0 or headers > end - at:
                return table, batch
            table[row, HEADERS], table[row, HEADERS_SIZE] = at, end - at
            table[row, HEADER_COUNT] = headers
            for _ in range(2 * headers):
                at = _span(data, at, end)[2]
            if at != end:
                return table, batch
            row += 1
        if at != batch_end:
            return table, batch
    return table, _BAD


@kernel
def _find_header(data: Bytes, table: Ints, name: Bytes) -> Ints:
    found = np.zeros((len(table), 2), np.int64)
    for row in range(len(table)):
        at = table[row, HEADERS]
        end = at + table[row, HEADERS_SIZE]
        while at < end:
            start, size, after_name = _span(data, at, end)
            after_value = _span(data, after_name, end)[2]
            if size == len(name) and has_prefix(data, start, size, name):
                found[row, 0], found[row, 1] = at, after_value - at
            at = after_value
    return found
