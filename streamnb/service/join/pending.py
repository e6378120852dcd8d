"""One row per id, on disk in SQLite. It is only a cache: Kafka holds all that it is made from."""

import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from streamnb.service.join.rows import Horizon, Row

_VALUES_AT_ONCE = 800  # Whole rows of four. Older builds of SQLite take 999 at most.
_SCHEMA = """
    PRAGMA page_size = 16384;
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA cache_size = -32768;
    PRAGMA wal_autocheckpoint = 4096;
    CREATE TABLE IF NOT EXISTS rows (id TEXT UNIQUE, time INTEGER, kind INTEGER, body BLOB);
    CREATE INDEX IF NOT EXISTS by_time ON rows (time, id);
    CREATE TABLE IF NOT EXISTS bookmark (content BLOB);
"""
_PUT = """
    INSERT INTO rows VALUES {}
    ON CONFLICT (id) DO UPDATE SET time = excluded.time, kind = excluded.kind, body = excluded.body
"""


class Pending:
    """Changes last only once `commit` has stored them with a bookmark."""

    def __init__(self, path: Path | None) -> None:
        # Without a path, SQLite unlinks a temporary file as it opens it, so a kill leaves nothing.
        self._database = sqlite3.connect(path or "", timeout=0, check_same_thread=False)
        self._database.executescript(_SCHEMA)

    def get(self, ids: list[str]) -> dict[str, Row]:
        found: dict[str, Row] = {}
        for some in _in_lots(ids):
            query = f"SELECT * FROM rows WHERE id IN ({','.join('?' * len(some))})"
            found |= {row[0]: row for row in self._database.execute(query, some)}
        return found

    def put(self, rows: Iterable[Row]) -> None:
        self._insert(_PUT, rows)

    def put_if_later(self, rows: Iterable[Row]) -> None:
        self._insert(_PUT + "WHERE excluded.time > time", rows)

    def remove(self, ids: Collection[str]) -> None:
        self._database.executemany("DELETE FROM rows WHERE id = ?", zip(ids))

    def oldest(self, before: int, limit: int) -> list[Row]:
        query = "SELECT * FROM rows WHERE time < ? ORDER BY time, id LIMIT ?"
        return self._database.execute(query, (before, limit)).fetchall()

    def remove_through(self, horizon: Horizon) -> None:
        self._database.execute("DELETE FROM rows WHERE (time, id) <= (?, ?)", horizon)

    def kinds(self) -> Counter[int]:
        """How many rows there are of each kind."""
        return Counter(dict(self._database.execute("SELECT kind, count(*) FROM rows GROUP BY 1")))

    def bookmark(self) -> bytes | None:
        content: bytes | None = self._database.execute(
            "SELECT max(content) FROM bookmark"
        ).fetchone()[0]
        return content

    def commit(self, bookmark: bytes) -> None:
        self._database.execute("DELETE FROM bookmark")
        self._database.execute("INSERT INTO bookmark VALUES (?)", (bookmark,))
        self._database.commit()

    def roll_back(self) -> None:
        self._database.rollback()

    def clear(self) -> None:
        self._database.execute("DELETE FROM rows")
        self._database.execute("DELETE FROM bookmark")

    def close(self) -> None:
        self._database.close()

    def _insert(self, statement: str, rows: Iterable[Row]) -> None:
        """Many rows to a statement, which is much quicker than `executemany`."""
        for values in _in_lots([*chain.from_iterable(rows)]):
            places = ",".join(["(?,?,?,?)"] * (len(values) // 4))
            self._database.execute(statement.format(places), values)


def _in_lots(values: Sequence[object]) -> Iterator[Sequence[object]]:
    return (values[at : at + _VALUES_AT_ONCE] for at in range(0, len(values), _VALUES_AT_ONCE))
