"""The one reader of times, for the library, files, topics, HTTP and history.

A time is an instant and the offset of the clock in which it was written. One that names no zone is
read as UTC, so nothing depends on the machine's zone. Instants are whole microseconds, so that
every spelling of one gives the same float.

A bare number counts seconds, milliseconds, microseconds or nanoseconds since 1970. At most one of
those puts it between 1973 and 2200, and any other number needs a `time_format`.
"""

import math
import re
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NamedTuple

import numpy as np

from streamnb.errors import Refused
from streamnb.jit import Bytes, Floats, inlined, loop
from streamnb.model.input import time_spellings, values
from streamnb.model.input.columns import Column, DictionaryColumn
from streamnb.model.input.time_spellings import NO_ZONE, UNITS, Ambiguous, Time

_EARLIEST, _LATEST = -62_103_974_400.0, 253_402_128_000.0  # A day short of the missing times.
_BARE_UNITS = 1e9, 1e6, 1e3, 1.0  # In nanoseconds.
_BARE_FROM, _BARE_UNTIL = 94_694_400.0, 7_258_118_400.0  # The years 1973 and 2200.
# 202603012359 would pass for milliseconds in 1976.
_DIGITS_FROM, _DIGITS_UNTIL = 1900e8, 2200e8
_DIGITS = re.compile(r"\d{4}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])[0-5]\d\.0")
_WORTH_A_KERNEL = 32
_NEWLINE, _ZERO, _COLON, _POINT = b"\n0:."


class Times(NamedTuple):
    """A column of times."""

    instants: Floats  # Seconds since 1970 in UTC, and NaN where missing.
    offsets: Floats  # The seconds to add for the clock in which each was written, or NO_ZONE.


def is_time(value: object) -> bool:
    """Whether `value` can be nothing but a time, if an ambiguous one. A number could be anything.

    >>> is_time("2 Mar 2026 9:30"), is_time("01/02/2026"), is_time("2026-13-01"), is_time(1.7e9)
    (True, True, False, False)
    """
    try:
        return _written(value, None) is not None and not values.is_missing(value)
    except Ambiguous:
        return True


def read_one(feature: str, value: object, time_format: str | None = None) -> Time:
    """The instant, NaN if it is missing, and the offset.

    >>> read_one("t", "1970-01-01T01:00:02.5+01:00"), read_one("t", 1767256200000)
    ((2.5, 3600.0), (1767256200.0, 0.0))
    """
    if values.is_placeholder(value):
        return math.nan, 0.0
    try:
        found = _written(value, time_format) or _counted(value, time_format)
        if found is not None and _EARLIEST <= found[0] < _LATEST:
            return found
        fault = f"which does not fit the format {time_format!r}" if time_format else "which is none"
    except Ambiguous as doubt:
        fault = f"which does not say {doubt}"
    raise Refused(
        "bad_time",
        f"feature {values.shown(feature)} must be a time, got {values.shown(value)}, {fault}; send "
        "ISO 8601 text such as 2026-01-31T09:30:00Z, or give its format in time_formats (a "
        "history's time_format): a strptime format such as %d/%m/%Y, seconds, days or spreadsheet",
    )


def read(
    feature: str, column: Column, time_format: str | None = None
) -> tuple[Times, dict[int, Refused]]:
    """What `read_one` gives for each row. A refused row is missing."""
    if isinstance(column, DictionaryColumn):
        if column.numbers is not None and not np.isinf(column.numbers).any():
            return read(feature, column.numbers, time_format)
        distinct, faults = read(feature, column.values, time_format)
        rows = np.flatnonzero(np.isin(column.places, list(faults))).tolist() if faults else []
        times = Times(distinct.instants[column.places], distinct.offsets[column.places])
        return times, {row: faults[int(column.places[row])] for row in rows}
    times, refusals = _in_bulk(column, time_format), {}
    is_read = (times.instants >= _EARLIEST) & (times.instants < _LATEST)
    for row in np.flatnonzero(~is_read & ~np.isnan(times.instants)).tolist():
        try:
            times.instants[row], times.offsets[row] = read_one(feature, column[row], time_format)
        except Refused as refusal:
            times.instants[row], refusals[row] = np.nan, refusal.with_traceback(None)
    return times, refusals


def _written(value: object, time_format: str | None) -> Time | None:
    """The time of text or a datetime."""
    if isinstance(value, str):
        return time_spellings.from_text(value, time_format)
    if isinstance(value, np.datetime64):
        return int(value.astype("M8[us]").astype(np.int64)) / 1e6, NO_ZONE
    if not isinstance(value, date) or value != value:
        return None
    whole = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
    return time_spellings.from_datetime(whole)


def _counted(value: object, time_format: str | None) -> Time | None:
    """The time of a number."""
    with suppress(Refused):
        number = values.numeric("", value)
        if time_format and "%" in time_format:
            return time_spellings.from_text(values.label(value), time_format)
        if time_format in UNITS:
            unit, origin, offset = UNITS[time_format]
            return float(_scaled(number, unit, origin)), offset
        if _DIGITS_FROM <= number < _DIGITS_UNTIL and _DIGITS.fullmatch(repr(number)):
            raise Ambiguous("whether it is a date or milliseconds since 1970")
        for unit in _BARE_UNITS:
            if _BARE_FROM <= number * unit / 1e9 < _BARE_UNTIL:
                return float(_scaled(number, unit, 0.0)), 0.0
        raise Ambiguous("what it counts, since no unit puts it between 1973 and 2200")
    return None


def _scaled(numbers: Any, units: Any, origin: float) -> Any:
    return np.rint(numbers * (units / 1e3) + origin * 1e6) / 1e6


def _in_bulk(column: Column, time_format: str | None) -> Times:
    """The common forms. The instant is infinite in every other row."""
    offsets = np.zeros(len(column))
    if isinstance(column, np.ndarray) and column.dtype.kind == "M":
        instants = column.astype("M8[us]").astype(np.int64) / 1e6
        return Times(np.where(np.isnat(column), np.nan, instants), np.full_like(offsets, NO_ZONE))
    if len(column) >= _WORTH_A_KERNEL and "%" not in (time_format or ""):
        if isinstance(column, np.ndarray) and column.dtype.kind in "fiu":
            return _numbers_in_bulk(np.clip(column.astype(np.float64), -1e20, 1e20), time_format)
        kinds = set(map(type, column))
        if kinds <= {int, float} and (array := np.array(column)).dtype.kind in "fi":
            return _in_bulk(array, time_format)
        texts: Any = column if kinds == {str} else [v if isinstance(v, str) else "" for v in column]
        lines = bytearray(("\n".join(texts) + "\n").encode(errors="replace"))
        if lines.count(b"\n") == len(column):
            # Without their clocks most lines are alike, so each day and zone is read once.
            _take_clocks(np.frombuffer(lines, np.uint8), clocks := np.zeros(len(column)))
            days = lines.decode().split("\n")[:-1]
            numbers = {day: number for number, day in enumerate(dict.fromkeys(days))}
            found = np.array([time_spellings.from_iso(day) or (np.inf, 0.0) for day in numbers])
            starts, offsets = found.T.take(np.fromiter(map(numbers.get, days), np.int64), axis=1)
            return Times(np.where(clocks, (starts * 1e6 + clocks) / 1e6, starts), offsets)
    return Times(np.full(len(column), np.inf), offsets)


def _numbers_in_bulk(numbers: Floats, time_format: str | None) -> Times:
    if time_format in UNITS:
        unit, origin, offset = UNITS[time_format]
        return Times(_scaled(numbers, unit, origin), np.full_like(numbers, offset))
    units = np.array(_BARE_UNITS)[np.searchsorted([1e10, 1e13, 1e16], numbers)]
    instants = _scaled(numbers, units, 0.0)
    is_doubtful = (numbers >= _DIGITS_FROM) & (numbers < _DIGITS_UNTIL)
    instants[is_doubtful | (instants <= _BARE_FROM) | (instants >= _BARE_UNTIL)] = np.inf
    return Times(instants, np.zeros(len(numbers)))


@loop
def _take_clocks(lines: Bytes, clocks: Floats) -> None:
    """Set each line like 2026-01-31T09:30:00.5Z to midnight, and note its clock in microseconds."""
    end = -1
    for row in range(len(clocks)):
        at, end = end + 12, end + 1
        while lines[end] != _NEWLINE:
            end += 1
        if at + 8 > end or lines[at + 2] != _COLON or lines[at + 5] != _COLON:
            continue
        seconds = 3600 * _pair(lines, at, 23) + 60 * _pair(lines, at + 3, 59)
        seconds += _pair(lines, at + 6, 59)
        if seconds >= 0:
            for digit in (0, 1, 3, 4, 6, 7):
                lines[at + digit] = _ZERO
            clocks[row], place, has_fraction = seconds * 1e6, 100_000, lines[at + 8] == _POINT
            while has_fraction and 0 <= lines[at + 9] - _ZERO <= 9:
                clocks[row] += (lines[at + 9] - _ZERO) * place
                lines[at + 9], at, place = _ZERO, at + 1, place // 10


@inlined
def _pair(lines: Bytes, at: int, most: int) -> int:
    """Two digits, or a number so far below zero that any sum with it is too."""
    tens, ones = int(lines[at] - _ZERO), int(lines[at + 1] - _ZERO)
    is_good = (tens >= 0) & (ones >= 0) & (ones <= 9) & (10 * tens + ones <= most)
    return 10 * tens + ones if is_good else -1_000_000
