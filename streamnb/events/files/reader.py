"""A file of events, in chunks of bounded size. Each row becomes an event or stops the reading."""

import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from streamnb.errors import InputError
from streamnb.events.files.chunk import Chunk, rows_per_chunk
from streamnb.events.files.delimited import read_rows, sniff
from streamnb.events.files.documents import document_chunks, json_lines
from streamnb.events.files.header import split_header
from streamnb.events.files.layout import expected_names, lay_out
from streamnb.events.files.options import FileOptions
from streamnb.events.files.parquet import parquet_chunks
from streamnb.events.files.rules import Rules
from streamnb.events.files.source import Source, database, opened
from streamnb.events.mapping import FieldMap

# Told the events read so far, and what share of the file they are if that is known.
Progress = Callable[[int, float | None], None]


def read_events(
    path: str | Path,
    options: FileOptions,
    mapping: FieldMap,
    *,
    labelled: bool,
    progress: Progress | None = None,
    families: Mapping[str, str] | None = None,
    only_known: bool = False,
) -> Iterator[Chunk]:
    """The events of a CSV, TSV, JSON Lines or Parquet file, gzipped or not. `-` is standard input.

    `families` has the features whose type is already settled, by the `features` option or by a
    model; with `only_known` no other column is read. Raises `InputError` at the first bad row.
    """
    families = families or {}
    rules = Rules(options, mapping, families, labelled=labelled, only_known=only_known)
    try:
        with opened(path, options.encoding) as source:
            if source.format == "delimited":
                chunks = _delimited(source, options, mapping, rules, families, labelled)
            elif source.format == "json":
                chunks = _json(source, options, mapping, rules, labelled)
            else:
                chunks = _parquet(source, options, mapping, rules, labelled)
            for chunk, fraction in chunks:
                yield chunk
                if progress:
                    progress(rules.events, fraction)
            rules.finish(source.origin)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is damaged or cut short: {error}") from None
    except UnicodeError as error:
        raise InputError(f"{path}: {error}; check --encoding") from None


def _delimited(
    source: Source,
    options: FileOptions,
    mapping: FieldMap,
    rules: Rules,
    known: Iterable[str],
    labelled: bool,
) -> Iterator[tuple[Chunk, float | None]]:
    with database() as db:
        dialect = sniff(db, source, options)
        expected = [*expected_names(options, mapping), *known]
        rows = read_rows(db, source, options, dialect)
        names, rows = split_header(rows, source.origin, options, expected)
        if not names:
            return
        layout = lay_out(names, source.origin, options, mapping, labelled=labelled)
        while batch := list(islice(rows, rows_per_chunk(len(names)))):
            chunk = layout.chunk(*zip(*batch, strict=True))
            chunk = rules.apply(chunk, may_have_decimal_commas=dialect.delimiter != ",")
            yield chunk, source.fraction_read()


def _json(
    source: Source, options: FileOptions, mapping: FieldMap, rules: Rules, labelled: bool
) -> Iterator[tuple[Chunk, float | None]]:
    documents = json_lines(source, options, eager=source.path is None and not labelled)
    for chunk in document_chunks(documents, source.origin, options, mapping, labelled=labelled):
        yield rules.apply(chunk, may_have_decimal_commas=False), source.fraction_read()


def _parquet(
    source: Source, options: FileOptions, mapping: FieldMap, rules: Rules, labelled: bool
) -> Iterator[tuple[Chunk, float | None]]:
    with database() as db:
        for chunk, fraction in parquet_chunks(db, source, options, mapping, labelled=labelled):
            yield rules.apply(chunk, may_have_decimal_commas=False), fraction
