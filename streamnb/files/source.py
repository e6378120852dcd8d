"""An open file or pipe: what format it holds, and how far it has been read."""

import glob
import gzip
import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, cast

import duckdb

from streamnb.files.chunk import Origin

_GZIP, _PARQUET = b"\x1f\x8b", b"PAR1"
_WORKBOOKS_AND_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass
class Source:
    origin: Origin
    format: Literal["delimited", "json", "parquet"]
    stream: io.BufferedIOBase  # Decompressed.
    # The file that `stream` reads. Only JSON Lines can be read from a pipe, which has none.
    path: Path | None
    stored: io.BufferedReader

    @property
    def is_gzipped(self) -> bool:
        return self.stream is not self.stored

    @property
    def pattern(self) -> str:
        """The path for DuckDB, which would take `[`, `*`, `~` or `s3:` as more than a name."""
        assert self.path is not None
        return glob.escape(str(self.path.resolve()))

    @contextmanager
    def lines(self, encoding: str) -> Iterator[Iterator[str]]:
        """From the top, for counting and searching. It is DuckDB that judges the encoding."""
        self.stream.seek(0)
        text = io.TextIOWrapper(cast(BinaryIO, self.stream), encoding, errors="replace")
        try:
            yield text
        finally:
            if not text.closed:
                text.detach()

    def fraction_read(self) -> float | None:
        if self.path is None:
            return None
        return self.stored.tell() / max(self.path.stat().st_size, 1)


@contextmanager
def opened(path: str | Path, encoding: str) -> Iterator[Source]:
    """The content tells the format, so a file may have any name. `-` is standard input."""
    is_stdin = str(path) == "-"
    origin = Origin("standard input" if is_stdin else str(path))
    with ExitStack() as stack:
        if is_stdin:
            stored = cast(io.BufferedReader, sys.stdin.buffer)
        else:
            stored = stack.enter_context(Path(path).open("rb"))
        is_gzipped = stored.peek().startswith(_GZIP)
        stream = stack.enter_context(gzip.GzipFile(fileobj=stored)) if is_gzipped else stored
        start = stream.peek(64)
        if start.startswith(_WORKBOOKS_AND_ARCHIVES):
            raise origin.error(None, "this is a workbook or a zip archive; save the table as CSV")
        file = None if is_stdin or not Path(path).is_file() else Path(path)
        source = Source(origin, _format(origin.name, start, encoding), stream, file, stored)
        if source.format != "json" and (not file or (is_gzipped and source.format == "parquet")):
            # DuckDB goes back and forth in a file.
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="streamnb-"))) / "in"
            with copy.open("wb") as target:
                shutil.copyfileobj(stream, target)
            stored = stack.enter_context(copy.open("rb"))
            source = Source(origin, source.format, stored, copy, stored)
        yield source


@contextmanager
def database() -> Iterator[duckdb.DuckDBPyConnection]:
    """A DuckDB that fetches nothing, leaves nothing behind, and uses one core."""
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with (
        tempfile.TemporaryDirectory(prefix="streamnb-") as spill,
        duckdb.connect(config={**offline, "temp_directory": spill, "threads": 1}) as db,
    ):
        db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        yield db


def _format(name: str, start: bytes, encoding: str) -> Literal["delimited", "json", "parquet"]:
    if start.startswith(_PARQUET):
        return "parquet"
    if name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
        return "json"
    text = "".join(start.decode(encoding, "ignore").removeprefix("\ufeff").split())
    return "json" if text.startswith(("{", "[{")) else "delimited"
