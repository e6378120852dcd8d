"""CSV and its relatives as rows of text. DuckDB decodes them and finds the dialect.

DuckDB passes over blank lines without a word, and reads on past a quote that is never closed. So
the file's lines are counted beside it: each row gets its line, and every line must end up in a row.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import duckdb

from streamnb.errors import InputError
from streamnb.files.chunk import Origin, rows_per_chunk
from streamnb.files.options import FileOptions
from streamnb.files.source import Source

_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_STRAY_QUOTE = 'a quote opens here and does not close its cell; write a quote inside a cell as ""'
# Read beyond the table's width, so that a row with too many cells shows.
_SPARE_COLUMNS = 4
_LENIENT = {
    "header": False,
    "null_padding": True,
    "strict_mode": False,  # Strict mode refuses a file with two kinds of line end.
    "parallel": False,  # The parallel reader cannot pad rows that have a quoted line break.
    "comment": "",
    "hive_partitioning": False,
    "buffer_size": 2**22,
}


class Row(NamedTuple):
    line: int
    cells: Sequence[str]


class Dialect(NamedTuple):
    delimiter: str
    width: int


def sniff(
    db: duckdb.DuckDBPyConnection, source: Source, options: FileOptions, delimiter: str | None
) -> Dialect:
    given = {"delim": delimiter} if delimiter else {}
    query = "SELECT Delimiter, len(Columns) FROM sniff_csv"
    # Told of quotes, the lenient sniffer finds commas in "a";"b".
    sniffing = {"quote": "", "all_varchar": True, "ignore_errors": True}
    try:
        _execute(db, query, source, options, **sniffing, **given)
        [(found, width)] = db.fetchall()
    except duckdb.Error as error:
        raise _explained(error, source.origin, options) from None
    return Dialect(found, width)


def read_rows(
    db: duckdb.DuckDBPyConnection,
    source: Source,
    options: FileOptions,
    dialect: Dialect,
    text: Iterable[str],
) -> Iterator[Row]:
    """Every row that is not blank, with as many cells as it has."""
    width, well_quoted = dialect.width + _SPARE_COLUMNS, _well_quoted(dialect.delimiter)
    lines = islice(enumerate(text, 1), options.skip, None)
    filled = (each for each in lines if each[1] not in ("\n", "\ufeff\n", "\ufeff"))
    try:
        # DuckDB holds on to all that it has read until it reaches this limit.
        db.execute(f"SET memory_limit = '{64 + width // 2}MB'")
        _execute(
            db,
            "SELECT * FROM read_csv",
            source,
            options,
            auto_detect=False,
            skip=options.skip or 0,
            columns={f"c{number}": "VARCHAR" for number in range(width)},
            delim=dialect.delimiter,
            quote='"',
            escape='"',
            # No cell can be this, so that an empty cell is "" and only an absent one is None.
            nullstr="\n",
            allow_quoted_nulls=False,
        )
        while rows := db.fetchmany(rows_per_chunk(width)):
            for row, (line, first) in zip(rows, filled, strict=False):
                cells = row[: row.index(None)] if row[-1] is None else row
                if '"' in first:
                    more = islice(lines, len(_LINE_BREAK.findall(" ".join(cells))))
                    if not well_quoted.fullmatch(first + "".join(each for _, each in more)):
                        raise source.origin.error(line, _STRAY_QUOTE)
                if len(cells) == width and "".join(first.split(dialect.delimiter)[width:]).strip():
                    raise source.origin.error(line, "this row has more cells than the others")
                if "".join(cells).strip():
                    yield Row(line, cells)
    except duckdb.Error as error:
        raise _explained(error, source.origin, options) from None
    for line, rest in filled:
        if rest.strip():
            raise source.origin.error(line, "the file cannot be read as a table from here on")


def _execute(
    db: duckdb.DuckDBPyConnection, query: str, source: Source, options: FileOptions, **more: object
) -> None:
    compression = "gzip" if source.is_gzipped else "none"
    given = {"compression": compression, "encoding": options.encoding}
    arguments = _LENIENT | given | more
    named = ", ".join(f"{name} = ?" for name in arguments)
    db.execute(f"{query}(?, {named})", [source.pattern, *arguments.values()])


def _well_quoted(delimiter: str) -> re.Pattern[str]:
    """A row in which every cell that opens with a quote also ends with one."""
    mark, padding = re.escape(delimiter), "" if delimiter == " " else " *+"
    cell = rf'(?:{padding}"(?:[^"]++|"")*+"{padding}|(?!{padding}")[^{mark}\n]*+)'
    return re.compile(rf"\ufeff?+{cell}(?:{mark}{cell})*+\n?")


def _explained(error: duckdb.Error, origin: Origin, options: FileOptions) -> InputError:
    message = str(error)
    found = re.search(r"Error on Line: ([0-9]+)", message)
    line = int(found[1]) if found else None
    if re.search(r"not \S+ encoded", message):
        return origin.error(
            line,
            f"the text is not {options.encoding.upper()}; give its --encoding "
            "(utf-8, utf-16 or latin-1), or save the file as UTF-8",
        )
    if "sniffing" in message:
        return origin.error(None, "no table can be made out; give --delimiter, or --skip a title")
    if "line size" in message:
        return origin.error(line, "the row is longer than 2 MB; look for a quote left open")
    return origin.error(line, message.splitlines()[0])
