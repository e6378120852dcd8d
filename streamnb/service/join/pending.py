"""One row per id, on disk in SQLite. It is only a cache: Kafka holds all that it is made from.

Rows are stored in the order in which they come, and found by a checksum of the id. An index of the
ids themselves is several times as large, and with random ids every page of it is soon out of cache.

SQLite works without the GIL, so the large writes run on a thread while the next batch is decoded.
Each call first waits for the write before it, and raises its error.
"""

import math
import sqlite3
import zlib
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import json

from streamnb.errors import ServiceError
from streamnb.lags import STRATA
from streamnb.service.join.rows import EVENT, HELD, Horizon, Row

_ROWS_AT_ONCE = 2048  # In one statement, since the thread waits for the GIL after each.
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
    CREATE TABLE IF NOT EXISTS bookmark (content BLOB)
"""
# The subquery sorts the places, so that this and the next `put` go through the file in order.
_GET = """
    SELECT id, time, kind, body, place FROM rows
    WHERE place IN (SELECT place FROM json_each(?) CROSS JOIN rows ON crc = value)
"""
_STRATUM, _WAITS = f"crc % {STRATA}", f"kind IN ({EVENT}, {HELD})"
_IN_TURN = f"""
    SELECT id, time, kind, body FROM rows INDEXED BY by_turn
    WHERE {_STRATUM} = ? AND {_WAITS} AND (time, id) > (?, ?) AND time <= ?
    ORDER BY time, id LIMIT ?
"""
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
        self._database = sqlite3.connect(
            path or "", 0, check_same_thread=False, cached_statements=16
        )
        self._thread, self._earliest = ThreadPoolExecutor(1, "disk"), -math.inf
        self._writing = self._thread.submit(self._execute, *([it] for it in _SCHEMA.split(";")))
        self._writing.result()

    def get(self, ids: Iterable[str]) -> dict[str, Row]:
        """The rows of these ids, and of any others that have the same checksums."""
        found = self.run(_GET, json.encode(np.sort(_crcs(ids)).tolist()).decode())
        self._places = {row[0]: row[4] for row in found}
        return {row[0]: row[:4] for row in found}

    def put(self, rows: Collection[Row]) -> None:
        """Store rows. Those that the last `get` gave are replaced, and others are added."""
        ids, times, kinds, bodies = ([*map(itemgetter(at), rows)] for at in range(4))
        self._earliest = min(self._earliest, min(times, default=math.inf))
        ((last,),) = self.run("SELECT ifnull(max(place), 0) FROM rows")
        places = map(self._places.get, ids, count(last + 1))
        # sqlite3 binds a bytearray at once, while for bytes it first looks for an adapter.
        columns = places, _crcs(ids), ids, times, kinds, map(bytearray, bodies)
        values: list[object] = [0] * (6 * len(rows))
        for at, column in enumerate(columns):
            values[at::6] = column
        step = 6 * min(
            _ROWS_AT_ONCE, self._database.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // 6
        )
        lots = (values[at : at + step] for at in range(0, len(values), step))
        self._write(
            *([_PUT.format(",".join(["(?,?,?,?,?,?)"] * (len(it) // 6))), it] for it in lots)
        )

    def remove(self, ids: Iterable[str]) -> None:
        """Delete those of the rows that the last `get` gave."""
        places = json.encode([*map(self._places.get, ids)]).decode()
        self.run("DELETE FROM rows WHERE place IN (SELECT value FROM json_each(?))", places)

    def oldest(self, before: int, limit: int) -> list[Row]:
        if self._earliest < before:  # It is only a lower bound, which spares most calls the wait.
            ((self._earliest,),) = self.run("SELECT ifnull(min(time), 9e999) FROM rows")
        query = "SELECT id, time, kind, body FROM rows WHERE time < ? ORDER BY time, id LIMIT ?"
        return self.run(query, before, limit) if self._earliest < before else []

    def index_turns(self) -> None:
        key = f"({_STRATUM}, time, id)"
        self.run(f"CREATE INDEX IF NOT EXISTS by_turn ON rows {key} WHERE {_WAITS}")

    def in_turn(self, stratum: int, after: Horizon, through: int, limit: int) -> list[Row]:
        """The next events and held pairs of a stratum. It needs `index_turns`."""
        return self.run(_IN_TURN, stratum, *after, through, limit)

    def take(self, kind: int, limit: int) -> list[Row]:
        """Remove some rows of a kind, and return them."""
        some = "FROM rows WHERE place IN (SELECT place FROM rows WHERE kind = ? LIMIT ?)"
        return self.run(f"DELETE {some} RETURNING id, time, kind, body", kind, limit)

    def remove_through(self, time: int, id_: str) -> None:
        self._write(["DELETE FROM rows WHERE (time, id) <= (?, ?)", (time, id_)])

    def commit(self, bookmark: bytes) -> None:
        self._write(
            ["REPLACE INTO bookmark (rowid, content) VALUES (1, ?)", [bookmark]], ["COMMIT"]
        )

    def roll_back(self) -> None:
        self._writing.result()
        self._database.rollback()
        self._earliest = -math.inf

    def close(self) -> None:
        self._thread.shutdown()
        self._database.close()

    def run(self, statement: str, *values: object) -> list[Any]:
        self._writing.result()
        return self._execute([statement, values])

    def _write(self, *statements: list[Any]) -> None:
        self._writing.result()
        self._writing = self._thread.submit(self._execute, *statements)

    def _execute(self, *statements: list[Any]) -> list[Any]:
        try:
            return [row for it in statements for row in self._database.execute(*it).fetchall()]
        except sqlite3.DatabaseError as error:
            raise ServiceError(
                f"cannot use {self._path or 'a temporary file'}: {error}; each joiner needs a "
                "--state-dir of its own, and the file may be deleted, as it is rebuilt from Kafka"
            ) from None


def _crcs(ids: Iterable[str]) -> list[int]:
    return [*map(zlib.crc32, map(str.encode, ids))]
