"""Parquet through DuckDB: a flat file is a table, and a nested one holds documents.

Parquet stores a time without its zone, a duration as a bare count, and a category as its value.
pandas, Polars and Arrow note the rest in an Arrow schema, which DuckDB does not read.
"""

import base64
import glob
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, tzinfo
from functools import cache, partial
from itertools import starmap
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import duckdb
from nanoarrow import ArrayStream, Type

from streamnb.files.chunk import Chunk, Origin, rows_per_chunk
from streamnb.files.layout import Layout, document_chunks
from streamnb.files.options import Request

_NESTED = ("struct", "list", "array", "map")
_AS_THEY_ARE = ("boolean", "float", "double", "integer", "int")
_FILE, _ARROW = "read_parquet(?, hive_partitioning = false)", b"ARROW:schema"


@contextmanager
def database() -> Iterator[duckdb.DuckDBPyConnection]:
    """A DuckDB that fetches nothing, leaves nothing behind, and uses one core."""
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config={**offline, "temp_directory": "", "threads": 1}) as db:
        db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        yield db


def parquet_chunks(
    source: Path | Iterator[bytes], origin: Origin, request: Request
) -> Iterator[Chunk]:
    """Parquet is read from its end, so the blocks of a pipe or a gzipped file are saved first."""
    if not isinstance(source, Path):
        with tempfile.NamedTemporaryFile(prefix="streamnb-") as copy:
            copy.writelines(source)
            copy.flush()
            yield from parquet_chunks(Path(copy.name), origin, request)
        return
    origin.unit = "row"
    try:
        with database() as db:
            # DuckDB would take `[`, `*`, `~` or `s3:` as more than a name.
            yield from _chunks(db, [glob.escape(str(source.resolve()))], origin, request)
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        raise origin.error(None, f"the Parquet file cannot be read: {cause}") from None


def _chunks(db: Any, pattern: list[str], origin: Origin, request: Request) -> Iterator[Chunk]:
    [(total,)] = db.execute(f"SELECT count(*) FROM {_FILE}", pattern).fetchall()
    columns = db.execute(f"FROM {_FILE} LIMIT 0", pattern).description
    names, kinds = [column[0].strip() for column in columns], [column[1] for column in columns]
    notes = dict(db.execute("SELECT key, value FROM parquet_kv_metadata(?)", pattern).fetchall())
    fields = _arrow_fields(notes[_ARROW], origin) if _ARROW in notes else []
    parsers = [(place, json.loads) for place, kind in enumerate(kinds) if kind.id in _NESTED]
    restorers = [(place, found) for place, it in enumerate(fields) if (found := _restorer(it))]
    restorers += [(place, _decimal) for place, kind in enumerate(kinds) if _may_be_id(kind)]
    selected = ", ".join(_selected(number, kind) for number, kind in enumerate(kinds, 1))
    db.execute(f"SELECT {selected} FROM {_FILE}", pattern)

    def batches() -> Iterator[tuple[range, list[Any]]]:
        size = rows_per_chunk(len(names))
        for start in range(0, total, size):
            rows = list(map(list, db.fetchmany(size)))
            for place, restore in (*parsers, *restorers):
                for row in rows:
                    row[place] = None if row[place] is None else restore(row[place])
            origin.share_read = (start + len(rows)) / total
            yield range(start + 1, start + 1 + len(rows)), rows

    if parsers:
        documents = (dict(zip(names, row, strict=True)) for _, rows in batches() for row in rows)
        return document_chunks([enumerate(documents, 1)], origin, request)
    # pandas stores its index under this name.
    named = ["" if name.startswith("__index_level_") else name for name in names]
    typed = {place for place, field in enumerate(fields) if field.type == Type.DICTIONARY}
    return starmap(Layout(named, origin, request, typed).chunk, batches())


def _arrow_fields(note: bytes, origin: Origin) -> list[Any]:
    try:
        return list(ArrayStream.from_readable(base64.b64decode(note)).schema.fields)
    except (RuntimeError, ValueError) as error:
        cause = f"its Arrow schema, which has the zones and units, cannot be read: {error}"
        raise origin.error(None, f"{cause}; save the file again") from None


def _selected(number: int, kind: Any) -> str:
    """A column as a JSON event would hold it: dates, times and the like are text."""
    if kind.id in _NESTED:
        return f"to_json(#{number})"
    if kind.id == "interval":
        return f"epoch(#{number})"
    if kind.id == "blob":  # Hive and Impala keep text so. Other bytes are spelled as on a topic.
        is_printable = f"regexp_full_match(hex(#{number}), '([2-6].|7[^F])*')"
        return f"if({is_printable}, decode(#{number}), to_base64(#{number}))"
    if kind.id == "decimal" and not _may_be_id(kind):
        return f"#{number}::DOUBLE"
    return f"#{number}" if kind.id.endswith(_AS_THEY_ARE) else f"#{number}::VARCHAR"


def _may_be_id(kind: Any) -> bool:
    """Whether it is a decimal that is whole, or has more whole digits than a double."""
    parts = dict(kind.children) if kind.id == "decimal" else None
    return bool(parts and (not parts["scale"] or parts["precision"] - parts["scale"] > 15))


def _decimal(text: str) -> int | float:
    whole, _, rest = text.partition(".")
    return int(whole) if not rest or (len(whole) > 15 and not int(rest)) else float(text)


def _restorer(field: Any) -> Callable[[Any], object] | None:
    """What gives each duration in seconds, and each time on the clock of its zone, at any depth."""
    if field.type == Type.DURATION:
        per_second = 1000**field.unit.value
        return lambda count: count / per_second if isinstance(count, int) else count
    if field.timezone:
        return partial(_on_clock, field.timezone)
    inner = {each.name: restore for each in field.fields if (restore := _restorer(each))}
    if inner and field.type == Type.STRUCT:
        return lambda it: it and it | {name: inner[name](it[name]) for name in inner}
    if inner and field.type != Type.MAP:
        return lambda items: items and [restore(it) for restore in inner.values() for it in items]
    return None


def _on_clock(zone: str, text: Any) -> object:
    with suppress(TypeError, LookupError, ValueError, OverflowError):  # It then stays in UTC.
        at = datetime.fromisoformat(text).replace(tzinfo=UTC)  # Spark's name no zone.
        return at.astimezone(_zone(zone)).isoformat()
    return text


@cache
def _zone(name: str) -> tzinfo:
    offset = datetime.strptime(name, "%z").tzinfo if name.startswith(("+", "-")) else None
    return offset or ZoneInfo(name)
