"""Times written as text: ISO 8601, the plain spellings that dateutil reads, and `strptime` formats.

dateutil makes a time of almost anything, and fills in what is lacking from today's date. So it gets
only text that holds a whole date, and what could be read in two ways is `Ambiguous`.
"""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import lru_cache

from dateutil import parser, tz

from streamnb.errors import SettingsError

# The offset of a time that names no zone. It counts as UTC, and only its sign tells it apart.
NO_ZONE = -0.0
# The formats for numbers: the unit in nanoseconds, and the origin and the offset in seconds.
UNITS = {
    "seconds": (1e9, 0.0, 0.0),
    "milliseconds": (1e6, 0.0, 0.0),
    "microseconds": (1e3, 0.0, 0.0),
    "nanoseconds": (1.0, 0.0, 0.0),
    "days": (86_400e9, 0.0, NO_ZONE),
    "spreadsheet": (86_400e9, -25_569 * 86_400.0, NO_ZONE),  # From 30 December 1899.
}
DAY_FIRST, MONTH_FIRST = ORDERS = "day first", "month first"
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_FLAGS = re.ASCII | re.IGNORECASE
_ISO = re.compile(
    r"(\d{4}-\d\d-\d\d|\d{8}(?=T))"
    r"(?:[T ](\d\d)(?::?(\d\d)(?::?(\d\d)(?:[.,](\d+))?)?)?"
    r" ?(?:(Z|UTC)|([+-])(\d\d)(?::?([0-5]\d))?)?)?",
    _FLAGS,
)
# Java, Go and JavaScript follow an offset with its zone's name, and JavaScript puts GMT before it.
_NAMED_ZONE = re.compile(
    r"(.*:\d\d(?:[.,]\d+)? ?(?:[AP]M )?)(?:GMT|UTC)?([+-][\d:]+|Z)(?:\[.*\]| \D.*)?", _FLAGS
)
_YEAR, _CLOCK = r"(?:19|2[01])\d\d", r"(?:(?:T|,? +| at )\d\d?(?::\d\d| ?[AP]M).{0,40}?)"
_MONTH = "(?:" + "|".join(name for names in parser.parserinfo.MONTHS for name in names) + r")\.?"
_DAY, _WEEKDAY = r"\d\d?(?:st|nd|rd|th)?", r"(?:[a-z]{3,9},? +)?"
_PLAIN = re.compile(
    rf"{_WEEKDAY}(?:(?:{_YEAR}(?:([-/])\d\d?\1\d\d?|\.\d\d\.\d\d|[-/ ]{_MONTH}[-/ ]\d\d?)"
    rf"|(?:{_DAY}[-/ ]?{_MONTH}[-/ ]?|{_MONTH} +{_DAY},? ){_YEAR}){_CLOCK}?"
    rf"|{_MONTH} +\d\d?{_CLOCK} {_YEAR})",
    _FLAGS,
)
# A file's reader adds the order that the whole column shows, as in "01/02/2015 [day first]".
_ORDER = re.compile(rf" \[({DAY_FIRST}|{MONTH_FIRST})\]")
_YEAR_LAST = re.compile(
    rf"(\d\d?)([-/.])(\d\d?)\2({_YEAR})({_CLOCK}?)(?:{_ORDER.pattern})?", _FLAGS
)
# Without a clock, 10-20-30 and 1.2.10 are more often a code or a version.
_SHORT_YEAR = re.compile(
    rf"(?:\d\d?/\d\d?/|\d\d?-{_MONTH}-)\d\d{_CLOCK}?|\d\d?[-.]\d\d?[-.]\d\d{_CLOCK}", _FLAGS
)
_MINUTES = re.compile(r":([0-5]\d)(?::([0-5]\d)(?:[.,](\d+))?)?", _FLAGS)

Time = tuple[float, float]  # Seconds since 1970 in UTC, and the seconds to add for its own clock.


class Ambiguous(Exception):
    """Text is surely a time, but could be more than one. The message says what is in doubt."""


def checked_format(time_format: str) -> str:
    """`time_format`, if it is a named one or a `strptime` format that holds a whole date."""
    if time_format in UNITS or time_format in ORDERS:
        return time_format
    sample = datetime(2026, 11, 23, tzinfo=UTC)
    with suppress(ValueError, re.error):
        if datetime.strptime(sample.strftime(time_format), time_format).date() == sample.date():
            return time_format
    raise SettingsError(
        "a time format must be a strptime format with the year, month and day, such as %d/%m/%Y, "
        f"or one of {', '.join([*UNITS, *ORDERS])}; got {time_format!r}"
    )


def has_year_last(value: object) -> bool:
    """Whether `value` is like 01/02/2015, and has not been given an order."""
    match = _YEAR_LAST.fullmatch(value.strip()) if isinstance(value, str) else None
    return match is not None and not match[6]


def order_of(value: object) -> str | None:
    """Whether the day or the month comes first, if `value` tells.

    >>> order_of("31/12/2015"), order_of("12.31.2015 9:00"), order_of("01/02/2015")
    ('day first', 'month first', None)
    """
    if not (match := isinstance(value, str) and _YEAR_LAST.fullmatch(value.strip())):
        return None
    first, second = int(match[1]), int(match[3])
    if not min(first, second) <= 12 < max(first, second) <= 31:
        return match[6]
    return DAY_FIRST if first > 12 else MONTH_FIRST


def from_datetime(value: datetime) -> Time:
    offset = value.utcoffset()
    since = (value.replace(tzinfo=UTC) if offset is None else value) - EPOCH
    instant = since // timedelta(microseconds=1) / 1e6
    return instant, NO_ZONE if offset is None else offset.total_seconds()


def from_text(text: str, time_format: str | None = None) -> Time | None:
    """The time that `text` spells, if any. ISO 8601 is read whatever the format."""
    if time_format and "%" in time_format:
        try:
            found = datetime.strptime(bare := _ORDER.sub("", text.strip()), time_format)
            # Fields may lack their zeros, so a count of milliseconds could pass for a date.
            padded = found.strftime(time_format.removesuffix("%f")) if bare.isdecimal() else ""
            is_other = not bare.lstrip("0").startswith(padded.lstrip("0"))
            return None if is_other else from_datetime(found)
        except ValueError:
            return from_iso(text.strip())
    return from_iso(text.strip()) or _from_plain(text.strip(), time_format)


def from_iso(text: str) -> Time | None:
    if not (match := _ISO.fullmatch(text)):
        return None
    day, hour, minute, second, fraction, utc, sign, zone_hours, zone_minutes = match.groups("0")
    try:
        days = (date.fromisoformat(day) - EPOCH.date()).days
    except ValueError:
        return None
    clock = 3600 * int(hour) + 60 * int(minute) + int(second)
    # ISO 8601 has 24:00:00 and leap seconds, and each is the start of what follows.
    if clock > 86_400 or int(minute) > 59 or int(second) > 60 or int(zone_hours) > 23:
        return None
    offset = (3600 * int(zone_hours) + 60 * int(zone_minutes)) * (-1 if sign == "-" else 1)
    microseconds = (86_400 * days + clock - offset) * 10**6 + int(fraction[:6].ljust(6, "0"))
    return microseconds / 1e6, NO_ZONE if utc == sign else float(offset)


def _from_plain(text: str, time_format: str | None) -> Time | None:
    if not 6 <= len(text) <= 100:
        return None
    if match := _YEAR_LAST.fullmatch(text):
        first, _, second, year, clock, order = match.groups()
        order = order or (time_format if time_format in ORDERS else order_of(text))
        if order is None and max(int(first), int(second)) <= 12:
            raise Ambiguous("which comes first, the day or the month")
        month, day = (second, first) if order == DAY_FIRST else (first, second)
        text = f"{year}-{month:0>2}-{day:0>2}{clock}"
    elif _SHORT_YEAR.fullmatch(text):
        raise Ambiguous("which part is the year")
    if match := _NAMED_ZONE.fullmatch(text):
        text = match[1] + match[2]
    if (found := from_iso(text)) or not _PLAIN.fullmatch(text):
        return found
    # dateutil is slow, so it reads each hour once, and the rest is added here.
    minute, second, fraction = match.groups("0") if (match := _MINUTES.search(text)) else "000"
    if (hour := _parsed(_MINUTES.sub(":00", text, count=1))) is None:
        return None
    whole = int(hour[0]) + 60 * int(minute) + int(second)
    return (whole * 10**6 + int(fraction[:6].ljust(6, "0"))) / 1e6, hour[1]


@lru_cache(maxsize=4096)
def _parsed(text: str) -> Time | None:
    try:
        return from_datetime(parser.parse(text, yearfirst=text[:4].isdigit(), tzinfos=_zone))
    except (ValueError, OverflowError):
        return None


def _zone(name: str | None, offset: int | None) -> tzinfo | None:
    """dateutil would read an abbreviation by this machine's zone, or else pass over it."""
    if name and offset is None:
        raise Ambiguous(f"which zone {name} is")
    return None if offset is None else tz.tzoffset(None, offset)
