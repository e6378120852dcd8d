"""A file's cells, respelled as the value rules expect. Those rules then decide each column's type.

Files write numbers and dates in local ways, which only the file as a whole can tell apart: it has
one decimal mark, and one order of day and month.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from streamnb.files.chunk import Origin
from streamnb.files.options import Request
from streamnb.jit import Floats
from streamnb.model.densities.registry import FAMILIES
from streamnb.model.input import time_spellings, type_rules, values
from streamnb.model.input.columns import Column
from streamnb.model.limits import MAX_MAGNITUDE

FindOrder = Callable[[], str | None]  # Looks through the file for a date that tells day from month.

_EXACT = 2.0**53  # A longer whole number may be a code, whose digits a float would lose.
_COMMONLY_MISSING = frozenset({"", "?", "NA", "N/A", "NaN", "NULL"})
_SAY_WHICH = "say which mark is decimal: --decimal . or --decimal ,"
_PLAIN = re.compile(r"[0-9eE+\-. ]*")
# What a person would read as a number: 1,234.5  (7.5)  $12  12 kg  5%
_LIKE_A_NUMBER = re.compile(
    r"[-+\u2212(]?[$€£¥]?\s?-?"
    r"(?:(?:\d+|\d{1,3}(?:[.,'\u2019\s]\d{3})+)(?:[.,]\d+)?|[.,]\d+)(?:[eE][+-]?\d+)?[-)]?"
    r"(?:\s?[%$€£¥]|\s?°[CF]?|\s[^\W\d]{1,3}(?:/\w{1,3})?|[kmc]?[gm]|m?s)?"
)
# Spaces of any width, or apostrophes, between groups of three digits can only set off thousands.
_SPACED = r"[+-]?[1-9]\d{0,2}(?:(?:[^\S\n]|['\u2019])\d{3})+"
_SPACED_NUMBER = re.compile(rf"{_SPACED}(?:[.,]\d*)?")
# A mark is surely decimal unless it could be setting off thousands, as in 1,234.
_SURELY_DECIMAL = {
    mark: re.compile(
        rf"^ *(?:{_SPACED}|[+-]?(?![1-9]\d{{0,2}}[{mark}]\d{{3}} *$)\d+)[{mark}]\d+ *$",
        re.MULTILINE,
    )
    for mark in ".,"
}
_ANY_POINT = re.compile(r"^ *[+-]?\d*\.\d+ *$", re.MULTILINE)
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{other}'\s]\d{{3}})+(?:[{mark}]\d*)?")
    for mark, other in (".,", ",.")
}


class Cells:
    """Converts the columns of one file, chunk after chunk."""

    def __init__(self, origin: Origin, request: Request, find_order: FindOrder) -> None:
        self._origin = origin
        self.decimal: str | None = request.decimal
        # Only once the user has named the decimal mark is it safe to drop the other one.
        self._allows_thousands = request.decimal is not None
        families = self._families = request.families
        self._raw, self._find_order = request.raw, cache(find_order)
        self._as_written = {name for name in families if not FAMILIES[families[name]].numeric}
        self._has_words, self._has_codes = set[str](), set[str]()
        # By column with words, how many more of its cells have looked like numbers than have not.
        self._leads = Counter[str]()

    def settle_decimal(self, columns: Mapping[str, Column]) -> None:
        """Take the decimal mark from the first numbers that show it."""
        if self.decimal is not None or self._origin.delimiter == ",":
            return
        measured = (cells for name, cells in columns.items() if name not in self._as_written)
        text = "\n".join("\n".join(map(str, cells)) for cells in measured)
        self.decimal = next((it for it, sure in _SURELY_DECIMAL.items() if sure.search(text)), None)
        if self.decimal is None and (point := _ANY_POINT.search(text)):
            self.decimal = "."
            if self._origin.delimiter == ";" and _GROUPED[","].fullmatch(
                number := point[0].strip()
            ):
                doubt = f"whether the point in {number} is decimal or sets off thousands"
                raise self._origin.error(None, f"nothing shows {doubt}; {_SAY_WHICH}")

    def convert(self, name: str, cells: Column, lines: Sequence[int]) -> Column:
        """An array for a column of nothing but numbers, and otherwise its cells."""
        if name in self._has_codes:  # In every chunk, since any row may come first once sorted.
            return list(map(values.as_category, cells))
        is_plain = name not in self._as_written and name not in self._has_words
        if is_plain and (numbers := self._plain_numbers(cells)) is not None:
            if name in self._families or not np.isnan(numbers).all():
                self._leads[name] += len(numbers)
                return numbers
            return cells  # NA may yet be a category.
        _refuse_containers(name, cells, lines, self._origin)
        if name not in self._as_written and values.Category not in map(type, cells):
            cells = self._numbers_among_words(name, cells, lines)
        may_be_dates = self._families.get(name, "time") == "time" or name in self._raw
        return self._with_order(cells) if may_be_dates else cells

    def _numbers_among_words(self, name: str, cells: Column, lines: Sequence[int]) -> Column:
        """The cells with their numbers respelled, unless those are few or are codes.

        It stops at a number that cannot be respelled, such as 12 kg, which would pass for a word.
        """
        tally = {cell: n for cell, n in Counter(cells).items() if type_rules.is_evidence(cell)}
        spelled = {cell: self.with_point(cell) for cell in tally if _is_like_a_number(cell)}
        misspelt = [cell for cell in spelled if not _is_in_range(spelled[cell])]
        words = sum(count for cell, count in tally.items() if cell not in spelled)
        is_undecided = name not in self._leads and name not in self._families
        self._leads[name] += sum(tally.values()) - 2 * words
        is_numeric = self._leads[name] > 0 or name in self._families
        if is_numeric and misspelt and sum(map(tally.__getitem__, misspelt)) >= words:
            line = lines[list(cells).index(misspelt[0])]
            raise self._origin.error(line, self._not_a_number(name, misspelt[0]))
        respelled = [spelled.get(cell, cell) if isinstance(cell, str) else cell for cell in cells]
        # Sorted codes may start with so many numbers that the model would settle on those.
        if is_undecided and next(iter(tally), None) in spelled and type_rules.are_codes(respelled):
            self._as_written.add(name)
            self._has_codes.add(name)
            return list(map(values.as_category, cells))
        if words and name not in self._has_words:
            self._has_words.add(name)
            word = next(cell for cell in tally if cell not in spelled)
            if is_numeric and values.bit(word) is None:
                said = f"column {values.shown(name)} has {values.shown(word)} among its numbers"
                self._origin.warn(lines[list(cells).index(word)], said)
        if name not in self._has_words and (numbers := _as_floats(respelled)) is not None:
            return numbers
        return respelled if is_numeric or 2 * len(spelled) > len(tally) else cells

    def _with_order(self, cells: Column) -> Column:
        """Each date such as 01/02/2015 with the file's order, if the file shows one."""
        if not has_year_last(cells):
            return cells
        order = self._origin.order = self._origin.order or order_in(cells) or self._find_order()
        if not order:
            return cells
        is_date = time_spellings.has_year_last
        return [f"{str(it).strip()} [{order}]" if is_date(it) else it for it in cells]

    def with_point(self, cell: object) -> object:
        """A cell that should be a number, spelled as the value rules expect."""
        if not isinstance(cell, str):
            return cell
        if values.is_placeholder(cell):
            return None
        text, mark = cell.strip().replace("\u2212", "-"), self.decimal or "."
        if _SPACED_NUMBER.fullmatch(text):
            text = re.sub(r"[^\d.,+-]", "", text)
        elif self._allows_thousands and _GROUPED[mark].fullmatch(text):
            text = re.sub(rf"[^0-9+{mark}-]", "", text)
        # Swapped, so that a point among decimal commas is refused.
        return text.translate({ord(","): ".", ord("."): ","}) if mark == "," else text

    def _plain_numbers(self, cells: Column) -> Floats | None:
        """The common case in bulk: nothing but ordinary numbers and missing values."""
        kinds = set(map(type, cells))
        plain: Any = cells
        if kinds == {str}:
            plain = ["nan" if cell in _COMMONLY_MISSING else cell for cell in plain]
            if self.decimal == ",":
                plain = [cell.replace(".", "!").replace(",", ".") for cell in plain]
            if not _PLAIN.fullmatch(" ".join(plain).replace("nan", "")):
                return None
        elif not kinds <= {float, int, type(None)}:
            return None
        try:
            numbers = np.array(plain, np.float64)
        except (ValueError, OverflowError):
            return None
        return None if (np.abs(numbers) > _EXACT).any() else numbers

    def _not_a_number(self, name: str, cell: object) -> str:
        got = f"column {values.shown(name)} holds numbers, but {values.shown(cell)} is not one"
        text = str(cell).strip()
        if values.is_numeric(cell) and not _is_in_range(cell):
            return f"{got}; it must be finite and within ±{MAX_MAGNITUDE:g}"
        if _LIKE_A_NUMBER.fullmatch(text) and re.fullmatch(r"[+-]?[\d.,'\s]+", text):
            if not self._allows_thousands:
                return f"{got} as it stands; {_SAY_WHICH}"
            return f"{got} with --decimal {self.decimal}"
        if name in self._families:
            return f"{got}; mend it, or leave it empty if it is missing"
        return (
            f"{got}; mend or remove it, "
            f"or give --ignore {name!r} or --features {name + '=categorical'!r}"
        )


def has_year_last(cells: Column) -> bool:
    """Whether a column starts with dates such as 01/02/2015."""
    first = islice(filter(type_rules.is_evidence, cells), type_rules.WORDS_TO_LEAD)
    return any(map(time_spellings.has_year_last, first))


def order_in(cells: Column) -> str | None:
    """The order of day and month, by the first date that tells it."""
    return next(filter(None, map(time_spellings.order_of, cells)), None)


def _is_in_range(cell: object) -> bool:
    return (number := values.as_number(cell)) is not None and abs(number) <= MAX_MAGNITUDE


def _as_floats(cells: Sequence[object]) -> Floats | None:
    numbers = np.array(list(map(values.as_number, cells)), np.float64)
    return None if (np.abs(numbers) > _EXACT).any() or np.isnan(numbers).all() else numbers


def _refuse_containers(name: str, cells: Column, lines: Sequence[int], origin: Origin) -> None:
    if not set(map(type, cells)) <= {str, bool, int, values.Category, type(None)}:
        for line, cell in zip(lines, cells, strict=True):
            if isinstance(cell, dict | list) or cell in (math.inf, -math.inf):
                raise origin.error(
                    line,
                    f"feature {values.shown(name)} must be a number or text, got "
                    f"{values.shown(cell)}; give --ignore {name!r}, or map its parts in [mapping]",
                )


def _is_like_a_number(cell: object) -> bool:
    if isinstance(cell, str) and _LIKE_A_NUMBER.fullmatch(cell.strip()):
        return True
    return values.is_numeric(cell)
