"""Parquet through DuckDB: a flat file is a table, and a nested one holds documents."""

import glob
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from streamnb.events.mapping import FieldMap
from streamnb.files.chunk import Chunk, Origin, rows_per_chunk
from streamnb.files.documents import document_chunks
from streamnb.files.layout import lay_out
from streamnb.files.options import FileOptions
from streamnb.files.source import Source

_NESTED = ("struct", "list", "array", "map")
_AS_THEY_ARE = ("boolean", "float", "double", "integer", "int")
_FILE = "read_parquet(?, hive_partitioning = false)"


@contextmanager
def database() -> Iterator[duckdb.DuckDBPyConnection]:
    """A DuckDB that fetches nothing, leaves nothing behind, and uses one core."""
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config={**offline, "temp_directory": "", "threads": 1}) as db:
        db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        yield db


def parquet_chunks(
    source: Source, options: FileOptions, mapping: FieldMap, *, labelled: bool
) -> Iterator[tuple[Chunk, float]]:
    """Each chunk with the share of the file that has been read."""
    origin = Origin(source.origin.name, "row")
    try:
        with _seekable(source) as path, database() as db:
            # DuckDB would take `[`, `*`, `~` or `s3:` as more than a name.
            pattern = [glob.escape(str(path.resolve()))]
            [(total,)] = db.execute(f"SELECT count(*) FROM {_FILE}", pattern).fetchall()
            columns = db.execute(f"FROM {_FILE} LIMIT 0", pattern).description
            names = [column[0].strip() for column in columns]
            kinds: list[str] = [column[1].id for column in columns]
            selected = ", ".join(_selected(number, kind) for number, kind in enumerate(kinds, 1))
            db.execute(f"SELECT {selected} FROM {_FILE}", pattern)
            size = rows_per_chunk(len(names))
            batches = ((first, db.fetchmany(size)) for first in range(1, total + 1, size))
            if any(kind in _NESTED for kind in kinds):
                documents = (
                    enumerate((_document(names, kinds, row) for row in rows), first)
                    for first, rows in batches
                )
                chunks = document_chunks(documents, origin, options, mapping, labelled=labelled)
            else:
                # pandas stores its index under this name.
                names = ["" if name.startswith("__index_level_") else name for name in names]
                layout = lay_out(names, origin, options, mapping, labelled=labelled)
                chunks = (layout.chunk(range(at, at + len(rows)), rows) for at, rows in batches)
            for chunk in chunks:
                yield chunk, chunk.lines[-1] / total
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        raise origin.error(None, f"the Parquet file cannot be read: {cause}") from None


@contextmanager
def _seekable(source: Source) -> Iterator[Path]:
    """Parquet is read from its end, so a pipe or a gzipped file is copied first."""
    if source.path and source.stream is source.stored:
        yield source.path
        return
    with tempfile.NamedTemporaryFile(prefix="streamnb-") as copy:
        shutil.copyfileobj(source.stream, copy)
        copy.flush()
        yield Path(copy.name)


def _selected(number: int, kind: str) -> str:
    """A column as a JSON event would hold it: dates, times and the like are text."""
    if kind in _NESTED:
        return f"to_json(#{number})"
    if kind == "decimal":
        return f"#{number}::DOUBLE"
    return f"#{number}" if kind.endswith(_AS_THEY_ARE) else f"#{number}::VARCHAR"


def _document(names: list[str], kinds: list[str], row: tuple[object, ...]) -> dict[str, object]:
    return {
        name: json.loads(cell) if kind in _NESTED and isinstance(cell, str) else cell
        for name, kind, cell in zip(names, kinds, row, strict=True)
    }
