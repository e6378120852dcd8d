"""Record batches made by kafka-python's own writer, as a broker would return them."""

import struct

from crc32c import crc32c
from kafka.record.default_records import DefaultRecordBatchBuilder

from streamnb.transport.fetched import committed_records
from streamnb.transport.records import Partition

PARTITION = Partition("topic", 0)
CONTROL = 0x20


def batch(records, base=0, codec=0, producer=-1, deltas=None):
    """`records` are (timestamp, key, value, headers). A producer makes it transactional."""
    builder = DefaultRecordBatchBuilder(2, codec, producer >= 0, producer, 0, 0, 2**30)
    for delta, record in zip(deltas or range(len(records)), records, strict=True):
        builder.append(delta, *record)
    return struct.pack(">q", base) + bytes(builder.build())[8:]


def of_values(*values, **options):
    return batch([(0, None, value, []) for value in values], **options)


def marker(base, producer, empty=False):
    data = bytearray(batch([(0, b"\0\0\0\0", b"\0" * 6, [])], base, producer=producer))
    data[22] |= CONTROL
    if empty:  # As compaction leaves it.
        data = data[:57] + bytes(4)
    return resealed(data)


def resealed(data):
    """With the length and checksum made right again."""
    data = bytearray(data)
    data[8:12] = struct.pack(">i", len(data) - 12)
    data[17:21] = struct.pack(">I", crc32c(bytes(data[21:])))
    return bytes(data)


def fetch(data, offset=0, aborted=()):
    return [piece for piece, _ in committed_records(PARTITION, data, offset, aborted)]


def contents(pieces):
    """As (offset, timestamp, key, value, headers)."""
    return [
        (offset, time, key, value, [(name.decode(), it) for name, it in piece.headers(row)])
        for piece in pieces
        for row, (offset, time, key, value) in enumerate(
            zip(piece.offsets, piece.timestamps, piece.keys(), piece.values(), strict=True)
        )
    ]
