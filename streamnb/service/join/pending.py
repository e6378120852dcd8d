"""One row per id, on disk in SQLite. It is only a cache: Kafka holds all that it is made from.

Rows are stored in the order in which they come, and found by a checksum of the id. An index of the
ids themselves is several times as large, and with random ids every page of it is soon out of cache.
"""

import sqlite3
import zlib
from collections.abc import Collection, Iterable, Iterator
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import Any

from msgspec import json

from streamnb.errors import ServiceError
from streamnb.service.join.rows import Row

_VALUES_AT_ONCE = 960  # Whole rows of six. Older builds of SQLite take 999 at most.
_SCHEMA = """
    PRAGMA page_size = 16384;
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA cache_size = -32768;
    PRAGMA wal_autocheckpoint = 4096;
    CREATE TABLE IF NOT EXISTS rows (
        place INTEGER PRIMARY KEY, crc INTEGER, id TEXT, time INTEGER, kind INTEGER, body BLOB
    );
    CREATE INDEX IF NOT EXISTS by_crc ON rows (crc);
    CREATE INDEX IF NOT EXISTS by_time ON rows (time);
    CREATE TABLE IF NOT EXISTS bookmark (content BLOB);
"""
_GET = "SELECT rows.id, time, kind, body, place FROM json_each(?) CROSS JOIN rows ON crc = value"
# With OR FAIL and no function call, SQLite need not copy each page in order to undo a statement.
_PUT = """
    INSERT OR FAIL INTO rows VALUES {} ON CONFLICT (place) DO UPDATE
    SET time = excluded.time, kind = excluded.kind, body = excluded.body
"""


class Pending:
    """Changes last only once `commit` has stored them with a bookmark."""

    def __init__(self, path: Path | None) -> None:
        # Without a path, SQLite unlinks a temporary file as it opens it, so a kill leaves nothing.
        self._path, self._places = path, dict[str, int]()  # Of the rows that were last got.
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)  # It holds whole events.
        self.database = sqlite3.connect(path or "", timeout=0, check_same_thread=False)
        for statement in _SCHEMA.split(";"):
            self.run(statement)

    def get(self, ids: Iterable[str]) -> dict[str, Row]:
        """The rows of these ids, and of any others that have the same checksums."""
        found = self.run(_GET, json.encode(sorted(_crcs(ids))).decode())
        found.sort(key=itemgetter(4))  # By place, so that `put` goes through the file in order.
        names, times, kinds, bodies, places = zip(*found, strict=True) if found else [()] * 5
        self._places = dict(zip(names, places, strict=True))
        return dict(zip(names, zip(names, times, kinds, bodies, strict=True), strict=True))

    def put(self, rows: Collection[Row]) -> None:
        """Store rows with distinct ids, all of which the last `get` asked for or gave."""
        ids, times, kinds, bodies = zip(*rows, strict=True) if rows else [()] * 4
        (last,) = self.run("SELECT max(place) FROM rows")[0]
        places = map(self._places.get, ids, count((last or 0) + 1))
        # sqlite3 binds a bytearray at once, while for bytes it first looks for an adapter.
        columns = places, _crcs(ids), ids, times, kinds, map(bytearray, bodies)
        values: list[object] = [0] * (6 * len(rows))
        for at, column in enumerate(columns):
            values[at::6] = column
        # Many rows to a statement, which is much quicker than `executemany`.
        for at in range(0, len(values), _VALUES_AT_ONCE):
            some = values[at : at + _VALUES_AT_ONCE]
            self.run(_PUT.format(",".join(["(?,?,?,?,?,?)"] * (len(some) // 6))), *some)

    def remove(self, ids: Iterable[str]) -> None:
        """Delete those of the rows that the last `get` gave."""
        places = json.encode([*map(self._places.get, ids)]).decode()
        self.run("DELETE FROM rows WHERE place IN (SELECT value FROM json_each(?))", places)

    def oldest(self, before: int, limit: int) -> list[Row]:
        query = "SELECT id, time, kind, body FROM rows WHERE time < ? ORDER BY time, id LIMIT ?"
        return self.run(query, before, limit)

    def remove_through(self, time: int, id_: str) -> None:
        self.run("DELETE FROM rows WHERE (time, id) <= (?, ?)", time, id_)

    def commit(self, bookmark: bytes) -> None:
        self.run("REPLACE INTO bookmark (rowid, content) VALUES (1, ?)", bookmark)
        self.run("COMMIT")

    def run(self, statement: str, *values: object) -> list[Any]:
        try:
            return self.database.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise ServiceError(
                f"cannot use {self._path or 'a temporary file'}: {error}; each joiner needs a "
                "--state-dir of its own, and the file may be deleted, as it is rebuilt from Kafka"
            ) from None


def _crcs(ids: Iterable[str]) -> Iterator[int]:
    return map(zlib.crc32, map(str.encode, ids))
