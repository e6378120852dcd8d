"""The joiner's rows on disk, whose writes run on a thread."""

from contextlib import closing

import pytest

from streamnb import ServiceError
from streamnb.service.join.pending import Pending


def store(pending, rows):
    pending.get(row[0] for row in rows)
    pending.put(rows)


def test_a_write_that_fails_stops_the_next_commit_and_leaves_the_last_one(tmp_path):
    first, path = ("first", 1, 0, b"kept"), tmp_path / "pending"
    with closing(Pending(path)) as pending:
        store(pending, [first])
        pending.commit(b"one")
        pending.run("PRAGMA max_page_count = 20")
        store(pending, [(str(number), 2, 0, bytes(1000)) for number in range(5000)])
        with pytest.raises(ServiceError, match="disk is full"):
            pending.commit(b"two")
    with closing(Pending(path)) as pending:
        assert pending.run("SELECT content FROM bookmark") == [(b"one",)]
        assert pending.oldest(10, 10) == [first]


def test_an_early_row_is_found_after_a_search_that_found_none():
    with closing(Pending(None)) as pending:
        store(pending, [("late", 100, 0, b"")])
        assert pending.oldest(50, 10) == []
        store(pending, [early := ("early", 20, 0, b"")])
        assert pending.oldest(50, 10) == [early]
