"""A file of events, in chunks of bounded size. Each row becomes an event or stops the reading."""

import gzip
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from streamnb.errors import InputError
from streamnb.events.mapping import FieldMap
from streamnb.files.checks import Rules
from streamnb.files.chunk import Chunk, rows_per_chunk
from streamnb.files.delimited import read_rows, sniff
from streamnb.files.documents import document_chunks, json_lines
from streamnb.files.header import delimiter_around, split_header
from streamnb.files.layout import expected_names, lay_out
from streamnb.files.names import find
from streamnb.files.options import FileOptions
from streamnb.files.parquet import parquet_chunks
from streamnb.files.source import Source, database, opened

# Told the events read so far, and what share of the file they are if that is known.
Progress = Callable[[int, float | None], None]
_Chunks = Iterator[tuple[Chunk, float | None]]


def read_events(
    path: str | Path,
    options: FileOptions,
    mapping: FieldMap,
    *,
    labelled: bool,
    progress: Progress | None = None,
    families: Mapping[str, str] | None = None,
    only_known: bool = False,
    limit: int | None = None,
) -> Iterator[Chunk]:
    """The events of a CSV, TSV, JSON Lines or Parquet file, gzipped or not. `-` is standard input.

    `families` has the features whose type is already settled, by the `features` option or by a
    model; with `only_known` no other column is read. Raises `InputError` at a bad row, unless it
    lies beyond the first `limit` events.
    """
    families, limit = families or {}, limit or sys.maxsize
    if not labelled and find(mapping.label, families):  # A feature that happens to be called so.
        mapping = replace(mapping, label="\0")  # A name that no column has.
    rules = Rules(options, mapping, families, labelled=labelled, only_known=only_known)
    try:
        with opened(path, options.encoding) as source:
            if source.format == "delimited":
                chunks = _delimited(source, options, mapping, labelled, rules, families, limit)
            elif source.format == "json":
                chunks = _json(source, options, mapping, labelled)
            else:
                chunks = _parquet(source, options, mapping, labelled)
            for chunk, fraction in chunks:
                yield rules.apply(chunk[: limit - rules.events])
                if progress:
                    progress(rules.events, fraction and max(fraction, rules.events / limit))
                if rules.events == limit:
                    break
            rules.finish(source.origin)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is damaged or cut short: {error}") from None
    except UnicodeError as error:
        raise InputError(f"{path}: {error}; check --encoding") from None


def _delimited(
    source: Source,
    options: FileOptions,
    mapping: FieldMap,
    labelled: bool,
    rules: Rules,
    known: Iterable[str],
    limit: int,
) -> _Chunks:
    expected = [*expected_names(options, mapping), *known]
    with source.lines(options.encoding) as lines:
        delimiter = options.delimiter or delimiter_around(
            expected, islice(lines, options.skip, None)
        )
    with database() as db, source.lines(options.encoding) as lines:
        dialect = sniff(db, source, options, delimiter)
        rules.delimiter = dialect.delimiter
        rows = read_rows(db, source, options, dialect, lines)
        names, rows = split_header(rows, source.origin, options, expected)
        if not names:
            return
        layout = lay_out(names, source.origin, options, mapping, labelled=labelled)
        rows = islice(rows, limit)
        while batch := list(islice(rows, rows_per_chunk(len(names)))):
            yield layout.chunk(*zip(*batch, strict=True)), source.fraction_read()


def _parquet(source: Source, options: FileOptions, mapping: FieldMap, labelled: bool) -> _Chunks:
    with database() as db:
        yield from parquet_chunks(db, source, options, mapping, labelled=labelled)


def _json(source: Source, options: FileOptions, mapping: FieldMap, labelled: bool) -> _Chunks:
    documents = json_lines(source, options, eager=source.path is None and not labelled)
    for chunk in document_chunks(documents, source.origin, options, mapping, labelled=labelled):
        yield chunk, source.fraction_read()
