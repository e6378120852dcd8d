"""A fetch response's bytes to committed records: checksums, markers, aborts and compression."""

import struct
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import cramjam
import numpy as np
from crc32c import crc32c

from streamnb.errors import Refused
from streamnb.transport.records import Corrupt, Extent, Partition, Records, split

MAX_BATCH_BYTES = 64 * 1024 * 1024  # Uncompressed.
_PIECE_BYTES = 2 * 1024 * 1024

# https://kafka.apache.org/documentation/#recordbatch, with the unused fields skipped.
_HEADER = struct.Struct(">q4xixIhiqqq6xi")
_LENGTH = struct.Struct(">8xi")
_CHECKED_FROM = 21
_CODEC, _APPEND_TIME, _TRANSACTIONAL, _CONTROL = 0x07, 0x08, 0x10, 0x20
_XERIAL_MAGIC, _XERIAL_HEADER_SIZE = b"\x82SNAPPY\x00", 16


def committed_records(
    partition: Partition, data: bytes, offset: int, aborted: Iterable[tuple[int, int]]
) -> Iterator[tuple[Records, int]]:
    """One partition's response in pieces, so that compression cannot flood memory.

    Each comes with the leader's epoch. `aborted` lists the first offset and producer id of each
    aborted transaction in the response.
    """
    held: list[tuple[Extent, bytes | memoryview]] = []
    aborts, aborting, size, end, epoch = sorted(aborted, reverse=True), set(), 0, offset, -1
    scratch = cache(lambda: np.empty(MAX_BATCH_BYTES, np.uint8).data)  # Only touched pages count.
    for batch in _batches(memoryview(data), f"{partition}:{offset}"):
        base, epoch, crc, flags, delta, time, latest, producer, count = _HEADER.unpack_from(batch)
        last, body = base + delta, batch[_HEADER.size :]
        if crc32c(batch[_CHECKED_FROM:]) != crc or not 0 <= base <= last < 2**62:
            raise Corrupt(f"the batch at {partition}:{base} fails its checksum")
        while aborts and aborts[-1][0] <= last:
            aborting.add(aborts.pop()[1])
        if flags & _CONTROL:
            # Whichever marker follows an aborted transaction is its abort, so none need be opened;
            # compaction leaves some of them empty.
            aborting.discard(producer)
        elif count and not (flags & _TRANSACTIONAL and producer in aborting):
            try:
                if codec := flags & _CODEC:
                    body = memoryview(bytes(scratch()[: _DECOMPRESS[codec](body, scratch())]))
            except (cramjam.DecompressionError, KeyError):
                yield split(partition, held, offset, end), epoch
                yield _unreadable(partition, batch, base, last, latest), epoch
                held, size, offset = [], 0, last + 1
            else:
                is_appended, size = bool(flags & _APPEND_TIME), size + len(body)
                time = latest if is_appended else time
                held.append((Extent(len(body), count, base, time, is_appended), body))
        end = max(end, last + 1)
        if size >= _PIECE_BYTES:
            yield split(partition, held, offset, end), epoch
            held, size, offset = [], 0, end
    if end > offset:
        yield split(partition, held, offset, end), epoch


def _batches(data: memoryview, place: str) -> Iterator[memoryview]:
    """The whole ones, since the broker cuts a response wherever the size limit falls."""
    while len(data) >= _LENGTH.size:
        if (size := _LENGTH.size + _LENGTH.unpack_from(data)[0]) > len(data):
            return
        if size < _HEADER.size or data[16] != 2:
            raise Corrupt(
                f"a batch from {place} on is damaged, or older than message format v2 (Kafka 0.11)"
            )
        yield data[:size]
        data = data[size:]


def _unreadable(
    partition: Partition, batch: memoryview, base: int, last: int, time: int
) -> Records:
    """The batch as the value of one record, to be dead-lettered in place of its contents."""
    table = np.array([[last, time, 0, -1, 0, len(batch), 0, 0, 0]], np.int64)
    why = (
        f"the batch of offsets {base} to {last} does not decompress within {MAX_BATCH_BYTES} bytes"
    )
    return Records(
        partition, bytes(batch), table, last + 1, {last: Refused("unreadable_batch", why)}
    )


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
