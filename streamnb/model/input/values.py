"""The one set of value rules, for the library, files and topics.

A value means the same however it was spelled: 1, 1.0, "1" and " 1.0" are one number, one label and
one category. That is what lets a CSV file and a JSON topic train the same model.
"""

import math
import re
import reprlib
import unicodedata
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np

from streamnb.errors import Refused
from streamnb.model.limits import MAX_MAGNITUDE, MAX_NAME_LENGTH, MAX_WEIGHT, MIN_WEIGHT

# Both in any letter case. The first are how programs write "no value".
MISSING = frozenset({"", "?", "n/a", "#n/a", "nan", "null", "\\n", "<na>"})
# The rest are missing among numbers, but among text NA is a region and "none" an answer.
PLACEHOLDERS = MISSING | {"na", "none", "nil", "unknown", "missing", "undefined", "-", "--", "."}
# How programs write "no time": the zero of Go, .NET and MySQL in any zone, and the last day.
_NO_TIME = re.compile(r"(?:000[01]-\d\d-\d\d|9999-12-31)(?:[t ]\d\d:.*)?", re.ASCII)
_FLAGS = {"true": "true", "1": "true", "false": "false", "0": "false"}
# Narrower than float(), which also reads "1_000", "nan", "infinity" and other scripts' digits.
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_INTEGRAL = re.compile(r"(-?[0-9]+)\.0+")
# Text that is its own category: visible ASCII, and no other spelling of a number, flag or gap.
_SPECIAL = "|".join(map(re.escape, sorted({*MISSING, *_FLAGS})))
AS_WRITTEN = re.compile(rf"(?!(?ai:{_SPECIAL}|{_INTEGRAL.pattern})\Z)[!-~]{{1,{MAX_NAME_LENGTH}}}")
_BOOLEANS = (bool, np.bool_)
_NUMBERS = (float, int, Real, Decimal)
_NAMES = (UUID, IPv4Address, IPv6Address, np.datetime64)  # Each is known by its text.
# pandas' own missing values, known by name since pandas need not be installed.
_MISSING_TYPES = frozenset({"NAType", "NaTType"})

_short = reprlib.Repr()
_short.maxlevel, _short.maxstring, _short.maxother = 2, 60, 60


class Category(str):
    """Text that its source, such as a data frame, says is a category even if it spells a number."""

    __slots__ = ()


def shown(value: object) -> str:
    """A short repr for a message, with control characters escaped."""
    if isinstance(value, np.generic) and not isinstance(value, np.datetime64):
        value = value.item()
    if isinstance(value, int) and value.bit_length() > 200:
        return f"an integer of {value.bit_length()} bits"
    return _short.repr(value)


def is_missing(value: object, words: frozenset[str] = MISSING) -> bool:
    """Whether a value is missing in a feature of any type, or is one of other such `words`."""
    if not isinstance(value, str):
        return _is_null(value)
    text = value.strip().lower()
    return text in words or _NO_TIME.fullmatch(text) is not None


def is_placeholder(value: object) -> bool:
    """Whether a value is missing if its feature is numeric."""
    return is_missing(value, PLACEHOLDERS)


def bit(value: object) -> float | None:
    """1 or 0 for any spelling of a flag, and None for all else."""
    return {"true": 1.0, "false": 0.0}.get(_FLAGS.get((spelling(value) or "").lower(), ""))


def seconds(duration: Any) -> Any:
    """NumPy's time span, or an array of them, in seconds. A month is a twelfth of a mean year."""
    if np.datetime_data(duration.dtype)[0] in ("Y", "M"):
        duration = duration.astype("m8[s]")
    return duration / np.timedelta64(1, "s")


def number(text: str) -> float | None:
    """The number that `text` spells, if any.

    >>> number(" 12.5"), number("twelve"), number("nan")
    (12.5, None, None)
    """
    text = text.strip()
    return float(text) if _NUMBER.fullmatch(text) else None


def label(value: object) -> str:
    """The class that `value` names.

    >>> [label(value) for value in (1, 1.0, " 1", "1.0", False)]
    ['1', '1', '1', '1', 'false']
    """
    text = "" if _is_null(value) else spelling(value)
    if text is None:
        raise Refused(
            "bad_label", f"the label must be text, a finite number or a boolean, got {shown(value)}"
        )
    if not text:
        raise Refused("missing_label", "the label is missing; every event to learn needs one")
    return _checked_name(text, "the label", "bad_label")


def look(name: str) -> str:
    """What names have in common that a person would take for one."""
    folded = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
    return "".join(filter(str.isprintable, folded))


def weight(value: object) -> float:
    """How many events this one counts as. None means 1."""
    if value is None:
        return 1.0
    amount = as_number(value)
    if amount is None or not (amount == 0 or MIN_WEIGHT <= amount <= MAX_WEIGHT):
        raise Refused(
            "bad_weight",
            f"the weight must be 0 or a number from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}, "
            f"got {shown(value)}",
        )
    return amount


def feature_name(name: object) -> str:
    """`name`, if a feature may be called that."""
    if not isinstance(name, str):
        raise Refused("bad_name", f"a feature's name must be text, got {shown(name)}")
    return _checked_name(str(name), "a feature's name", "bad_name")


def is_of_key(name: str, key: str) -> bool:
    """Whether a history's `keys` gives a feature such a name. `card.brand` is an event's own."""
    endings = r"(?s)gap|count_(1h|30d)|.+_(rate(_2h|_1d)?|deviation|share)"
    return name.startswith(f"{key}.") and bool(re.fullmatch(endings, name[len(key) + 1 :]))


def is_numeric(value: object) -> bool:
    """Whether `value` is a number or a duration, or spells a number."""
    return as_number(value) is not None


def numeric(feature: str, value: object) -> float:
    """The value of a numeric feature, NaN if it is missing."""
    if is_placeholder(value):
        return math.nan
    amount = as_number(value)
    if amount is None:
        expected, advice = "a number", "; send a number, or null if it is missing"
        raise _refusal("not_a_number", feature, expected, value, advice)
    if abs(amount) > MAX_MAGNITUDE:
        expected = f"finite and within ±{MAX_MAGNITUDE:g}"
        raise _refusal("out_of_range", feature, expected, value, "; send null if it is missing")
    return amount


def category(
    feature: str, value: object, *, declared: bool, aliases: Mapping[str, str] | None = None
) -> str | None:
    """The value of a categorical feature, None if it is missing.

    Where the user has `declared` the feature categorical, "?" and "null" are values too. Long text
    is known by its beginning, so that a free-text column never costs an event.

    >>> [category("c", value, declared=False) for value in (True, "TRUE", 1, "NA", "Null")]
    ['true', 'true', 'true', 'NA', None]
    """
    if _is_null(value):
        return None
    text = spelling(value)
    if text is None or not _is_unicode(text := text[:MAX_NAME_LENGTH]):
        raise _refusal("bad_value", feature, "text, a finite number or a boolean", value, "")
    folded = text.lower()
    usual = "" if folded in MISSING and not declared else _FLAGS.get(folded, text)
    return (aliases.get(text) or aliases.get(usual, usual) if aliases else usual) or None


def as_category(value: object) -> object:
    """`value` as a `Category`, if it can be one."""
    text = None if _is_null(value) else spelling(value)
    return value if text is None else Category(text)


def for_display(by_class: list[dict[str, float]]) -> list[dict[str, float]]:
    """One feature's categories. A flag's two are shown as 1 and 0 where they stand among others."""
    names = {name for shares in by_class for name in shares}
    if all(name in _FLAGS or is_placeholder(name) for name in names):
        return by_class
    digits = {_FLAGS[digit]: digit for digit in {"0", "1"} - names}
    return [{digits.get(name, name): own[name] for name in own} for own in by_class]


def _is_null(value: object) -> bool:
    if isinstance(value, (float, np.floating, np.timedelta64)):
        return bool(value != value)
    if value is None or type(value).__name__ in _MISSING_TYPES:
        return True
    if isinstance(value, (date, np.datetime64)):
        return bool(value != value) or is_missing(str(value))
    return isinstance(value, Decimal) and value.is_nan()


def as_number(value: object) -> float | None:
    """The number that `value` is or spells, with a duration in seconds; None for all else."""
    if isinstance(value, str):
        return number(value)
    if isinstance(value, timedelta):
        return value / timedelta(seconds=1)
    if isinstance(value, np.timedelta64):
        return float(seconds(value))
    if isinstance(value, _BOOLEANS) or not isinstance(value, _NUMBERS):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except ValueError:  # Decimal's signalling NaN.
        return None


def spelling(value: object) -> str | None:
    """The one spelling of a label or category; None for what can be neither."""
    if isinstance(value, str):
        text = value.strip()
        integral = _INTEGRAL.fullmatch(text)
        return integral[1] if integral else text
    if isinstance(value, _BOOLEANS):
        return "true" if value else "false"
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, _NAMES) or type(value).__name__ == "Interval":  # As pandas.cut makes.
        return str(value)
    amount = as_number(value)
    if amount is None or not math.isfinite(amount):
        return None
    if isinstance(value, (int, np.integer)) and not isinstance(value, np.timedelta64):
        return str(int(value))
    if isinstance(value, Decimal) and value == int(value):  # It may outdo a float's digits.
        return str(int(value))
    return str(int(amount)) if amount.is_integer() else repr(amount)


def _refusal(reason: str, feature: str, expected: str, got: object, advice: str) -> Refused:
    return Refused(reason, f"feature {shown(feature)} must be {expected}, got {shown(got)}{advice}")


def _checked_name(text: str, what: str, reason: str) -> str:
    if len(text) > MAX_NAME_LENGTH:
        raise Refused(
            "name_too_long",
            f"{what} may have at most {MAX_NAME_LENGTH} characters, got {len(text)}: {shown(text)}",
        )
    if not _is_unicode(text):
        raise Refused(reason, f"{what} must be valid Unicode, got {shown(text)}")
    return text


def _is_unicode(text: str) -> bool:
    """Python lets a lone surrogate into a string, which no file or message could then hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
