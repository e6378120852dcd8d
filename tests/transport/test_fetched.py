"""Reading batches, against kafka-python's own record-at-a-time writer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamnb.transport import fetched
from streamnb.transport.records import Corrupt
from tests.transport.batches import batch, contents, fetch, marker, of_values, resealed

blobs = st.none() | st.binary(max_size=200)
headers = st.lists(st.tuples(st.text(max_size=5), blobs), max_size=3)
records = st.lists(st.tuples(st.integers(0, 2**41), blobs, blobs, headers), min_size=1, max_size=8)
codecs = st.integers(0, 4)


def values(pieces):
    return [(offset, value) for offset, _, _, value, _ in contents(pieces)]


@given(batches=st.lists(st.tuples(records, codecs), max_size=4), first=st.integers(0, 10))
def test_records_come_back_as_they_were_written(batches, first):
    data, written = b"", []
    for some, codec in batches:
        data += batch(some, len(written), codec)
        written += some
    expected = [(offset, *record) for offset, record in enumerate(written)]
    assert contents(fetch(data, first)) == expected[first:]


def test_offsets_keep_the_gaps_that_compaction_leaves():
    (piece,) = fetch(of_values(b"a", b"b", base=10, deltas=[2, 7]))
    assert (piece.offsets.tolist(), piece.next_offset) == ([12, 17], 18)


@pytest.mark.parametrize("empty", [False, True])
def test_aborted_records_and_markers_only_advance_the_position(empty):
    data = (
        of_values(b"aborted", producer=7)
        + of_values(b"another's", base=1, producer=8)
        + marker(2, 7, empty)
        + of_values(b"committed", base=3, producer=7)
        + marker(4, 7, empty)
    )
    pieces = fetch(data, aborted=[(0, 7)])
    assert values(pieces) == [(1, b"another's"), (3, b"committed")]
    assert pieces[-1].next_offset == 5


def test_a_response_may_end_anywhere_within_a_batch():
    first, second = of_values(b"a"), of_values(b"b", base=1)
    for length in range(len(second)):
        assert values(fetch(first + second[:length])) == [(0, b"a")]


def test_every_flipped_byte_under_the_checksum_is_noticed():
    data = of_values(b"some", b"values")
    for at in range(16, len(data)):
        with pytest.raises(Corrupt, match="topic:0"):
            fetch(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])


@pytest.mark.slow
@settings(max_examples=500)
@given(some=records, codec=codecs, data=st.data())
def test_damage_with_a_valid_checksum_is_refused_or_stays_within_bounds(some, codec, data):
    damaged = bytearray(batch(some, codec=codec))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(21, len(damaged)))
        damaged[at : at + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=10))
    try:
        pieces = fetch(resealed(damaged))
    except Corrupt:
        return
    for piece in pieces:
        parts = [part or b"" for part in piece.keys() + piece.values()]
        assert sum(map(len, parts)) <= len(piece.data)
        assert all(len(piece.headers(row)) <= len(piece.data) for row in range(len(piece)))


@pytest.mark.parametrize("codec", [1, 2, 3, 4])
def test_a_batch_that_inflates_past_the_limit_is_set_aside(codec, monkeypatch):
    monkeypatch.setattr(fetched, "MAX_BATCH_BYTES", 100_000)
    bomb = of_values(bytes(200_000), base=1, codec=codec)
    pieces = fetch(of_values(b"before") + bomb + of_values(b"after", base=2))
    assert values(pieces) == [(0, b"before"), (1, bomb), (2, b"after")]
    assert [why.reason for each in pieces for why in each.unreadable.values()] == [
        "unreadable_batch"
    ]
