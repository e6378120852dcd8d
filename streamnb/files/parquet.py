"""Parquet through DuckDB: a flat file is a table, and a nested one holds documents."""

import json
from collections.abc import Callable, Iterator

import duckdb

from streamnb.events.mapping import FieldMap
from streamnb.files.chunk import Chunk, Origin, rows_per_chunk
from streamnb.files.documents import Documents, document_chunks
from streamnb.files.layout import lay_out
from streamnb.files.options import FileOptions
from streamnb.files.source import Source

_NESTED = ("struct", "list", "array", "map")
_AS_THEY_ARE = ("boolean", "float", "double", "integer", "int")
_FILE = "read_parquet(?, hive_partitioning = false)"


def parquet_chunks(
    db: duckdb.DuckDBPyConnection,
    source: Source,
    options: FileOptions,
    mapping: FieldMap,
    *,
    labelled: bool,
) -> Iterator[tuple[Chunk, float]]:
    """Each chunk with the share of the file that has been read."""
    origin = Origin(source.origin.name, "row")
    try:
        [(total,)] = db.execute(f"SELECT count(*) FROM {_FILE}", [source.pattern]).fetchall()
        columns = db.execute(f"FROM {_FILE} LIMIT 0", [source.pattern]).description
        names = [column[0].strip() for column in columns]
        kinds: list[str] = [column[1].id for column in columns]
        is_nested = any(kind in _NESTED for kind in kinds)
        selected = ", ".join(_selected(number, kind) for number, kind in enumerate(kinds, 1))
        db.execute(f"SELECT {selected} FROM {_FILE}", [source.pattern])
        batches = _numbered(lambda: db.fetchmany(rows_per_chunk(len(names))))
        if is_nested:
            documents = (_documents(names, kinds, *batch) for batch in batches)
            chunks = document_chunks(documents, origin, options, mapping, labelled=labelled)
        else:
            # pandas stores its index under this name.
            names = ["" if name.startswith("__index_level_") else name for name in names]
            layout = lay_out(names, origin, options, mapping, labelled=labelled)
            chunks = (layout.chunk(*batch) for batch in batches)
        for chunk in chunks:
            yield chunk, chunk.lines[-1] / total
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        raise origin.error(None, f"the Parquet file cannot be read: {cause}") from None


def _selected(number: int, kind: str) -> str:
    """A column as a JSON event would hold it: dates, times and the like are text."""
    if kind in _NESTED:
        return f"to_json(#{number})"
    if kind == "decimal":
        return f"#{number}::DOUBLE"
    return f"#{number}" if kind.endswith(_AS_THEY_ARE) else f"#{number}::VARCHAR"


def _numbered(
    fetch: Callable[[], list[tuple[object, ...]]],
) -> Iterator[tuple[range, list[tuple[object, ...]]]]:
    first = 1
    while rows := fetch():
        yield range(first, first + len(rows)), rows
        first += len(rows)


def _documents(
    names: list[str], kinds: list[str], numbers: range, rows: list[tuple[object, ...]]
) -> Documents:
    def document(row: tuple[object, ...]) -> dict[str, object]:
        return {
            name: json.loads(cell) if kind in _NESTED and isinstance(cell, str) else cell
            for name, kind, cell in zip(names, kinds, row, strict=True)
        }

    return list(zip(numbers, map(document, rows), strict=True))
