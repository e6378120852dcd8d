"""A file of events, in chunks of bounded size. Each row becomes an event or stops the reading."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from streamnb.errors import InputError
from streamnb.files.cells import has_year_last, order_in
from streamnb.files.chunk import Chunk, Origin
from streamnb.files.delimited import LONGEST_LINE, table_chunks
from streamnb.files.layout import json_chunks
from streamnb.files.names import find
from streamnb.files.options import Request
from streamnb.files.parquet import parquet_chunks
from streamnb.files.rules import Rules

# Told the events read so far, and what share of the file they are if that is known.
Progress = Callable[[int, float | None], None]

_BLOCK = 2**16
# As on the web, Latin-1 means the Windows code page, which adds € and curly quotes to it.
_CODECS = {"utf-8": "utf-8-sig", "utf-16": "utf-16", "latin-1": "cp1252"}
_GZIP, _PARQUET, _WORKBOOKS = b"\x1f\x8b", b"PAR1", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_events(
    path: str | Path, request: Request, progress: Progress | None = None
) -> Iterator[Chunk]:
    """The events of a CSV, TSV, JSON Lines or Parquet file, gzipped or not. `-` is standard input.

    Raises `InputError` at a bad row.
    """
    families = {**request.families, **dict.fromkeys(request.raw, "categorical")}
    request, limit = replace(request, families=families), request.limit
    if not request.labelled and find(request.mapping.label, families):
        # A feature happens to be called as the label is, so the label gets a name that none has.
        request = replace(request, mapping=replace(request.mapping, label="\0"))
    origin = Origin("standard input" if str(path) == "-" else str(path))
    rules = Rules(origin, request, lambda: _find_order(path, request))
    with closing(_chunks(path, origin, request)) as chunks:
        for chunk in chunks:
            yield rules.apply(chunk[: limit - rules.events])
            if progress:
                share = origin.share_read
                progress(rules.events, share and max(share, rules.events / limit))
            if rules.events == limit:
                break
    rules.finish()


def _is_file(path: str | Path) -> bool:
    return str(path) != "-" and Path(path).is_file()


def _find_order(path: str | Path, request: Request) -> str | None:
    """Read ahead for the order of day and month: a sorted file may take long to reach a 13th."""
    with suppress(InputError):
        for chunk in _chunks(path, Origin(str(path)), request) if _is_file(path) else ():
            for column in filter(has_year_last, chunk.features.columns.values()):
                if order := order_in(column):
                    return order
    return None


def _chunks(path: str | Path, origin: Origin, request: Request) -> Generator[Chunk, None, None]:
    """The events as they were written. The content tells the format, whatever the file's name."""
    stdin: Any = sys.stdin
    size = Path(path).stat().st_size if _is_file(path) else 0
    with nullcontext(stdin.buffer) if str(path) == "-" else Path(path).open("rb") as stored:
        stream = gzip.GzipFile(fileobj=stored) if stored.peek().startswith(_GZIP) else stored

        def block() -> bytes:
            data = stream.read1(_BLOCK)
            origin.share_read = stored.tell() / size if size else None
            return data

        try:
            if stream.peek(4).startswith(_WORKBOOKS):
                raise origin.error(None, "this is a workbook or a zip archive; save it as CSV")
            if stream.peek(4).startswith(_PARQUET):
                source = Path(path) if size and stream is stored else iter(block, b"")
                yield from parquet_chunks(source, origin, request)
            else:
                # Events to score are handed on as a pipe delivers them, without waiting for more.
                batches = _lines(iter(block, b""), origin, request.encoding)
                yield from _text_chunks(batches, origin, request, not (size or request.labelled))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise origin.error(None, f"the gzip data is damaged or cut short: {error}") from None


def _text_chunks(
    batches: Iterator[list[str]], origin: Origin, request: Request, is_live: bool
) -> Iterator[Chunk]:
    first = next(filter(None, batches))
    batches = chain([first], batches)
    is_named_json = origin.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    if is_named_json or "".join("".join(first).split()).startswith(("{", "[{")):
        return json_chunks(batches if is_live else [chain.from_iterable(batches)], origin, request)
    content = (line for line in first if line.strip() and not line.startswith("%"))
    if not request.skip and next(content, "").lower().startswith("@relation"):
        raise origin.error(
            None, "this is an ARFF file; save it as CSV, or give --no-header and --skip up to @data"
        )
    return table_chunks(chain.from_iterable(batches), origin, request)


def _lines(blocks: Iterator[bytes], origin: Origin, encoding: str) -> Iterator[list[str]]:
    """The lines with their ends, as many at a time as have arrived."""
    count, rest = 0, ""
    try:
        for text in codecs.iterdecode(blocks, _CODECS[encoding]):
            lines = io.StringIO(rest + text, newline="").readlines()
            rest = "" if text.endswith("\n") else lines.pop()
            count += len(lines)
            yield lines
            if len(rest) > LONGEST_LINE:
                raise origin.error(count + 1, "a line may have at most 2 MB")
    except UnicodeError as error:
        good = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        raise origin.error(
            count + 1 + max(good.count(b"\n"), good.count(b"\r")),
            f"the text is not {encoding.upper()}; give its --encoding "
            "(utf-8, utf-16 or latin-1), or save the file as UTF-8",
        ) from None
    yield [rest]
