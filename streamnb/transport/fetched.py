"""A fetch response's bytes to committed records: checksums, markers, aborts and compression."""

import struct
from collections.abc import Callable, Iterable, Iterator

import cramjam
import numpy as np
from crc32c import crc32c

from streamnb._jit import Bytes
from streamnb.errors import Refused
from streamnb.transport import records
from streamnb.transport.records import Corrupt, Extent, Partition, Records

MAX_BATCH_BYTES = 64 * 1024 * 1024  # Uncompressed.
_PIECE_BYTES = 2 * 1024 * 1024

# https://kafka.apache.org/documentation/#recordbatch, without the producer's epoch and sequence.
_HEADER = struct.Struct(">qiibIhiqqq6xi")
_LENGTH = struct.Struct(">8xi")
_CHECKED_FROM = 21
_CODEC, _APPEND_TIME, _TRANSACTIONAL, _CONTROL = 0x07, 0x08, 0x10, 0x20
_XERIAL_MAGIC, _XERIAL_HEADER_SIZE = b"\x82SNAPPY\x00", 16


class Fetched:
    """Iterates over one partition's response in pieces, so that compression cannot flood memory.

    `aborted` lists the first offset and producer id of each aborted transaction in the response.
    """

    def __init__(
        self, partition: Partition, data: bytes, offset: int, aborted: Iterable[tuple[int, int]]
    ) -> None:
        self.leader_epoch = -1
        self._partition = partition
        self._data = memoryview(data)
        self._first_offset = self._next_offset = offset
        self._aborted = sorted(aborted, reverse=True)
        self._aborting: set[int] = set()
        self._bodies: list[bytes | memoryview] = []
        self._extents: list[Extent] = []
        self._scratch: Bytes | None = None

    def __iter__(self) -> Iterator[Records]:
        held = 0
        for batch in self._batches():
            base, _, epoch, _, crc, flags, delta, time, max_time, producer, count = (
                _HEADER.unpack_from(batch)
            )
            if crc32c(batch[_CHECKED_FROM:]) != crc or not 0 <= base <= base + delta < 2**62:
                raise Corrupt(f"the batch at {self._partition}:{base} fails its checksum")
            if self._is_committed_data(flags, producer, base + delta) and count:
                body = self._uncompressed(batch[_HEADER.size :], flags & _CODEC)
                if body is None:
                    yield self._piece()
                    yield self._unreadable(batch, base, base + delta, max_time)
                    continue
                is_append_time = bool(flags & _APPEND_TIME)
                time = max_time if is_append_time else time
                self._bodies.append(body)
                self._extents.append(Extent(len(body), count, base, time, is_append_time))
                held += len(body)
            self.leader_epoch = epoch
            self._next_offset = max(self._next_offset, base + delta + 1)
            if held >= _PIECE_BYTES:
                held = 0
                yield self._piece()
        if self._next_offset > self._first_offset:
            yield self._piece()

    def _batches(self) -> Iterator[memoryview]:
        data, at = self._data, 0
        while at + _LENGTH.size <= len(data):
            end = at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0]
            if end > len(data):
                return  # The broker cuts a response wherever the size limit falls.
            if end - at < _HEADER.size or data[at + 16] != 2:
                raise Corrupt(
                    f"the batch at {self._partition}:{self._next_offset} is damaged, "
                    "or older than message format v2 (Kafka 0.11)"
                )
            yield data[at:end]
            at = end

    def _is_committed_data(self, flags: int, producer: int, last_offset: int) -> bool:
        while self._aborted and self._aborted[-1][0] <= last_offset:
            self._aborting.add(self._aborted.pop()[1])
        if flags & _CONTROL:
            # Whichever marker follows an aborted transaction is its abort, so none need be opened;
            # compaction leaves some of them empty.
            self._aborting.discard(producer)
            return False
        return not (flags & _TRANSACTIONAL and producer in self._aborting)

    def _uncompressed(self, body: memoryview, codec: int) -> bytes | memoryview | None:
        if not codec:
            return body
        if self._scratch is None:
            self._scratch = np.empty(MAX_BATCH_BYTES, np.uint8)  # Only touched pages cost memory.
        try:
            return self._scratch[: _DECOMPRESS[codec](body, self._scratch.data)].tobytes()
        except (cramjam.DecompressionError, KeyError):
            return None

    def _piece(self) -> Records:
        payload, first = b"".join(self._bodies), self._first_offset
        piece = records.split(self._partition, payload, self._extents, first, self._next_offset)
        self._bodies, self._extents, self._first_offset = [], [], self._next_offset
        return piece

    def _unreadable(self, batch: memoryview, first: int, last: int, time: int) -> Records:
        """The batch as the value of one record, to be dead-lettered in place of its contents."""
        self._first_offset = self._next_offset = last + 1
        table = np.array([[last, time, 0, -1, 0, len(batch), 0, 0, 0]], np.int64)
        refusal = Refused(
            "unreadable_batch",
            f"the batch of offsets {first} to {last} does not decompress "
            f"within {MAX_BATCH_BYTES} bytes",
        )
        data = np.frombuffer(bytes(batch), np.uint8)
        return Records(self._partition, data, table, last + 1, {last: refusal})


def _unsnappy(body: memoryview, output: memoryview) -> int:
    """Java's client frames its Snappy blocks; librdkafka sends one bare block."""
    if body[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        return int(cramjam.snappy.decompress_raw_into(body, output))
    at, size = _XERIAL_HEADER_SIZE, 0
    while at < len(body):
        end = at + 4 + int.from_bytes(body[at : at + 4])
        size += cramjam.snappy.decompress_raw_into(body[at + 4 : end], output[size:])
        at = end
    return size


_DECOMPRESS: dict[int, Callable[[memoryview, memoryview], int]] = {
    1: cramjam.gzip.decompress_into,
    2: _unsnappy,
    3: cramjam.lz4.decompress_into,
    4: cramjam.zstd.decompress_into,
}
