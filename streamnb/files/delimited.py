"""CSV and its relatives: the delimiter, the row that names the columns, and the rows below it."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from typing import Any, NamedTuple

from streamnb.files.chunk import Chunk, Origin, rows_per_chunk
from streamnb.files.layout import Layout, expected_names
from streamnb.files.names import folded, listed
from streamnb.files.options import Request
from streamnb.model.input import values

LONGEST_LINE = 2**21
_MOST_TITLE_ROWS = 30
_TOTALS = {"total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt"}
_STRAY_QUOTE = (
    'a quote opens here and does not close its cell; write a quote inside a cell as "", '
    "or give --no-quotes if the file's cells are not quoted"
)


class Row(NamedTuple):
    line: int  # The one on which it starts.
    cells: Sequence[str]


def table_chunks(lines: Iterator[str], origin: Origin, request: Request) -> Iterator[Chunk]:
    csv.field_size_limit(LONGEST_LINE + 2**16)  # Beyond any one line, which the reader has checked.
    skip, expected = request.skip or 0, expected_names(request)
    first = list(islice(lines, skip, skip + _MOST_TITLE_ROWS))
    origin.delimiter = request.delimiter or _find_delimiter(first, _telling(expected))
    rows = _rows(chain(first, lines), skip + 1, origin.delimiter, origin, request.quotes)
    if not (top := list(islice(rows, _MOST_TITLE_ROWS))):
        return
    names = [f"x{number}" for number in range(len(top[0].cells))]
    if request.header:
        place = _header_place(top if request.skip is None else top[:1], origin, expected)
        for row in top[:place]:
            origin.warn(row.line, "not read, as it is above the header")
        header, *top = top[place:]
        names = _names(header, top, origin)
    layout = Layout(names, origin, request)
    rows = islice(_fitted(chain(top, rows), names, origin), request.limit)
    while batch := list(islice(rows, rows_per_chunk(len(names)))):
        yield layout.chunk(*zip(*batch, strict=True))


def _telling(expected: Collection[str]) -> set[str]:
    """The names that mark a header. One that is a number could as well be a value."""
    return {folded(name) for name in expected if values.number(name) is None}


def _find_delimiter(top: Sequence[str], expected: set[str]) -> str:
    """What sets off the `expected` names, or else what cuts most lines into equally many cells.

    Counting marks would mislead: a row of `1,5;2,5` has more commas than semicolons.
    """

    def fit(mark: str) -> tuple[int, int]:
        rows = [row for line in top for row in csv.reader([line], delimiter=mark) if len(row) > 1]
        names = sum(folded(cell).strip('"') in expected for row in rows for cell in row)
        return names, max(Counter(map(len, rows)).values(), default=0)

    fits = {mark: fit(mark) for mark in ";\t,|"}
    best = max(fits, key=fits.__getitem__)
    if not fits[best][0] and fit(" ")[0]:  # As R writes a table. Any text has spaces.
        return " "
    return best if any(fits[best]) else ","


def _rows(
    lines: Iterator[str], line: int, delimiter: str, origin: Origin, has_quotes: bool
) -> Iterator[Row]:
    """Every row that is not blank, with as many cells as it has. `line` is the first's number."""
    # The csv module's strict mode would refuse a space after a quote, so quotes are checked here.
    mark, padding = re.escape(delimiter), "" if delimiter == " " else " *+"
    cell = rf'(?:{padding}"(?:[^"]++|"")*+"{padding}|(?!{padding}")[^{mark}\n]*+)'
    well_quoted = re.compile(rf"{cell}(?:{mark}{cell})*+\r?\n?")
    lines, written = tee(lines)
    quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=bool(padding), quoting=quoting)
    done = 0
    try:
        for cells in reader:
            own = list(islice(written, reader.line_num - done))
            if has_quotes and '"' in (text := "".join(own)):
                # Two stray quotes in one column would make one cell of all the rows between them.
                marks = {each.count(delimiter) for each in own}
                are_rows = len(own) > 1 and delimiter == "\t" and marks == {len(cells) - 1}
                if are_rows or not well_quoted.fullmatch(text):
                    raise origin.error(line + done, _STRAY_QUOTE)
            if "".join(cells).strip():
                yield Row(line + done, cells)
            done = reader.line_num
    except csv.Error:
        cause = "the row is longer than 2 MB; look for a quote left open"
        raise origin.error(line + done, cause) from None


def _header_place(top: Sequence[Row], origin: Origin, expected: Collection[str]) -> int:
    """The header is the first row that has the most of the `expected` names."""
    wanted = _telling(expected)
    hits = [len(wanted.intersection(map(folded, row.cells))) for row in top]
    used = [[at for at, cell in enumerate(row.cells) if cell.strip()] for row in top]
    filled = list(map(len, used))
    if max(hits):
        best = [place for place, count in enumerate(hits) if count == max(hits)]
        # An index has no name, and an event may hold the label's name as its label.
        place = max(best, key=lambda at: filled[at] + used[at][0] * (filled[at] > 1))
        *above, own = ([*map(values.is_numeric, row.cells)] for row in top[: place + 1])
        # Among rows with numbers, it may be an event whose class was given as a column's name.
        is_event = any(own) and (own in above or len(best) > 1)
        if not is_event or max(filled[:place], default=0) < filled[place]:
            return place
    place = next(place for place, count in enumerate(filled) if 2 * count > max(filled))
    names = [cell.strip() for cell in top[place].cells]
    numbers = [name for name in names if values.number(name) is not None]
    is_numbered = numbers == [str(number) for number in range(max(len(numbers), 2))]
    if numbers and not is_numbered and not set(numbers) <= set(expected):
        raise origin.error(
            top[place].line,
            f"this row holds values, not the columns' names: {listed(names)}; "
            "give --no-header, or --delimiter or --skip if the table is misread",
        )
    return place


def _names(header: Row, below: Sequence[Row], origin: Origin) -> list[str]:
    """The columns' names, with "" for one that has none."""
    line, names = header.line, [cell.strip() for cell in header.cells]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise origin.error(line, f"two columns are called {values.shown(name)}; rename one")
    # R starts each row with a name of its own, and gives that column no cell in the header.
    if all(names) and all(len(row.cells) == len(names) + 1 for row in below):
        are_distinct = len({row.cells[0] for row in below}) == len(below)
        if are_distinct and any(row.cells[-1].strip() for row in below):
            names.insert(0, "")
    if not names[0]:
        origin.warn(line, "the first column has no name, and is not read")
    return names


def _fitted(rows: Iterable[Row], names: list[str], origin: Origin) -> Iterator[Row]:
    width = max(place for place, name in enumerate(names, 1) if name)
    unnamed = [place for place in range(1, width) if not names[place]]
    has_words = any(name and values.number(name) is None for name in names)
    totals: dict[str, int] = {}  # The line on which each name of a total first came.
    line = None
    for row in rows:
        line, cells = row
        if (name := (cells[0] or "".join(cells[1:2])).strip(" :").lower()) in _TOTALS:
            totals.setdefault(name, line)
        if len(cells) < width or "".join(cells[width:]).strip():
            raise origin.error(
                line,
                f"the table has {width} columns but this row has {len(cells)}: {listed(cells)}; "
                "mend or remove the row, or give --delimiter, --skip or --no-quotes if the table "
                "is misread",
            )
        for place in unnamed:
            if cells[place].strip():
                raise origin.error(line, f"column {place + 1} has a value but no name; name it")
        may_repeat = has_words and cells[width - 1].strip() == names[width - 1]
        # Where files were joined end to end, a mark of the second may precede its first name.
        may_repeat = may_repeat and names[0] in cells[0]
        if may_repeat and names[1:width] == [*map(str.strip, cells[1:width])]:
            origin.warn(line, "not read, as it repeats the header")
        else:
            yield row
    if line in totals.values():  # A name that came before is a value like any other.
        advice = "remove it, or move it up if it is an event"
        raise origin.error(line, f"this looks like a row of totals; {advice}")
