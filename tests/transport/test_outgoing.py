"""Writing batches, against kafka-python's own record-at-a-time reader."""

import struct

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from kafka.record.default_records import DefaultRecordBatch

from streamnb.transport.outgoing import BatchBuilder, Headers, Outgoing
from tests.transport.batches import of_values, resealed

blobs = st.none() | st.binary(max_size=200)
headers = st.lists(st.tuples(st.text(max_size=5), blobs), max_size=3)
records = st.lists(st.tuples(blobs, blobs, headers), max_size=80)


def framed(batch):
    header = of_values(b"")[:57] + struct.pack(">i", batch.records)
    return resealed(header + batch.room[: batch.size].tobytes())


@given(sends=st.lists(records, max_size=4), limit=st.integers(100, 20_000))
def test_records_are_packed_in_order_into_batches_within_the_limit(sends, limit):
    builder, batches = BatchBuilder(limit), []
    for some in sends:
        encoded = [Headers.of([(name.encode(), it) for name, it in each]) for *_, each in some]
        batches += builder.add(Outgoing.of([r[1] for r in some], [r[0] for r in some], encoded))
    read = []
    for batch in batches + builder.flush():
        assert len(framed(batch)) <= limit or batch.records == 1
        inside = list(DefaultRecordBatch(framed(batch)))
        assert [record.offset for record in inside] == list(range(batch.records))
        read += [(record.key, record.value, record.headers) for record in inside]
    assert read == [record for some in sends for record in some]


def test_timestamps_are_kept_across_sends_and_batches():
    times, builder, batches = np.array([5000, 1000, 9000, 0, 7000] * 10), BatchBuilder(400), []
    for some in np.split(times, 10):
        batches += builder.add(Outgoing.of([bytes(20)] * 5)._replace(timestamps=some))
    read = []
    for batch in batches + builder.flush():
        own = [batch.first_time + it.timestamp for it in DefaultRecordBatch(framed(batch))]
        assert batch.latest_time == max(own)
        read += own
    assert read == times.tolist()
