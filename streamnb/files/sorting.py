"""Puts the rows of a file in order, in bounded memory: they wait in a temporary SQLite table."""

import math
import pickle
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import repeat, zip_longest

import numpy as np

from streamnb.files.chunk import Chunk, rows_per_chunk
from streamnb.jit import Floats

_FEWEST_CHANGES = 8  # Fewer may all go one way by chance.
_HASHED = "* 2654435761 % 4294967296"
_DELETE_REPEATS = """DELETE FROM rows WHERE rowid IN (SELECT row FROM (
    SELECT row, row_number() OVER (PARTITION BY key, digest ORDER BY rank, row) AS nth FROM ids
) WHERE nth > 1)"""
Identity = tuple[int, float]  # A row's digest and rank.


class Sorter:
    """One sort. It notes the `rows`, their `highest` key, and whether they came in order."""

    def __init__(self) -> None:
        self.rows, self.repeated, self.is_ascending, self._is_descending = 0, 0, True, True
        self.highest = self._last = math.nan
        self._is_array: dict[str, bool] = {}  # By feature, whether every chunk had it as one.

    def sort(
        self,
        keyed: Iterable[tuple[Chunk, Floats]],
        *,
        mixes: bool = False,
        identify: Callable[[Chunk, Floats], Iterable[Identity]] | None = None,
    ) -> Iterator[Chunk]:
        """The rows by their keys. Ties keep their order, unless the whole input is reversed.

        If it `mixes`, a hash interleaves the ties of unsorted input, and ties sorted by label.
        Of the ties to which `identify` gives one digest, only that of the lowest rank is kept.
        """
        changes = Counter[tuple[object, object]]()  # From one label to another, within a tie.
        try:
            with closing(sqlite3.connect("")) as db:  # No other process can open its file.
                db.execute("CREATE TABLE rows (key, row)")
                db.execute("CREATE TABLE ids (row, key, digest, rank)")
                for chunk, keys in keyed:
                    ids = zip(
                        keys.tolist(), identify(chunk, keys) if identify else (), strict=False
                    )
                    numbered = ((n, key, *it) for n, (key, it) in enumerate(ids, self.rows + 1))
                    db.executemany("INSERT INTO ids VALUES (?, ?, ?, ?)", numbered)
                    self._note(keys)
                    for at in np.flatnonzero((np.diff(keys) == 0) & mixes).tolist():
                        if chunk.labels[at] != chunk.labels[at + 1]:
                            changes[chunk.labels[at], chunk.labels[at + 1]] += 1
                    rows = zip(keys.tolist(), self._packed(chunk), strict=True)
                    db.executemany("INSERT INTO rows VALUES (?, ?)", rows)
                self.repeated = db.execute(_DELETE_REPEATS).rowcount
                ties = "DESC" if self._is_descending else _HASHED * mixes
                order = "rowid" if self.is_ascending else f"key, rowid {ties}"
                is_one_way = not any(pair[::-1] in changes for pair in changes)
                if is_one_way and changes.total() >= _FEWEST_CHANGES:
                    order = f"key, rowid {_HASHED}"
                    chunk.origin.warn(None, "interleaving rows of one time, which go by label")
                found = db.execute(f"SELECT row FROM rows ORDER BY {order}")
                while batch := found.fetchmany(rows_per_chunk(len(self._is_array))):
                    yield self._unpacked(batch, chunk)
        except sqlite3.OperationalError as error:
            raise OSError(f"the rows cannot be sorted in TMPDIR: {error}") from None

    def _note(self, keys: Floats) -> None:
        steps = np.diff(keys, prepend=self._last)
        self.is_ascending &= not (steps < 0).any()
        self._is_descending &= not (steps > 0).any()
        self._last = keys[-1] if len(keys) else self._last
        self.highest = np.fmax.reduce(keys, initial=self.highest)
        self.rows += len(keys)

    def _packed(self, chunk: Chunk) -> Iterator[bytes]:
        """Each row as a pickled tuple of its parts, and then of every feature so far."""
        columns, parts = chunk.features.columns, [it or repeat(None) for it in chunk.parts]
        for name, column in columns.items():
            self._is_array[name] = self._is_array.get(name, True) and isinstance(column, np.ndarray)
        for cells in (columns.get(name, [None] * len(chunk)) for name in self._is_array):
            parts.append(cells.tolist() if isinstance(cells, np.ndarray) else cells)
        return map(pickle.dumps, zip(*parts, strict=False) if len(chunk) else ())

    def _unpacked(self, batch: list[tuple[bytes]], like: Chunk) -> Chunk:
        columns, first = [*zip_longest(*(pickle.loads(row) for (row,) in batch))], len(like.parts)
        features = {
            name: np.array(cells, float) if is_array else cells
            for (name, is_array), cells in zip(
                self._is_array.items(), columns[first:], strict=False
            )
        }
        return Chunk.of(like.origin, features, columns[:first])
