"""The one set of value rules, for the library, files and topics.

A value means the same however it was spelled: 1, 1.0, "1" and " 1.0" are one number, one label and
one category. That is what lets a CSV file and a JSON topic train the same model.
"""

import math
import re
import reprlib
from decimal import Decimal
from numbers import Real

import numpy as np

from streamnb.errors import Refused
from streamnb.model.limits import MAX_MAGNITUDE, MAX_NAME_LENGTH, MAX_WEIGHT, MIN_WEIGHT

_MISSING_TEXT = frozenset({"", "NA", "N/A", "?"})
# Narrower than float(), which also reads "1_000", "nan", "infinity" and other scripts' digits.
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_INTEGRAL = re.compile(r"(-?[0-9]+)\.0+")
_BOOLEANS = (bool, np.bool_)
_NUMBERS = (float, int, Real, Decimal)
# pandas' own missing values, known by name since pandas need not be installed.
_MISSING_TYPES = frozenset({"NAType", "NaTType"})

_short = reprlib.Repr()
_short.maxlevel, _short.maxstring, _short.maxother = 2, 60, 60


def shown(value: object) -> str:
    """A short repr for a message, with control characters escaped."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int) and value.bit_length() > 200:
        return f"an integer of {value.bit_length()} bits"
    return _short.repr(value)


def is_missing(value: object) -> bool:
    """Whether a feature value is null, NaN or one of the usual spellings of "unknown"."""
    if isinstance(value, str):
        return value.strip() in _MISSING_TEXT
    return _is_null(value)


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
    text = "" if _is_null(value) else _spelling(value)
    if text is None:
        raise Refused(
            "bad_label", f"the label must be text, a finite number or a boolean, got {shown(value)}"
        )
    if not text:
        raise Refused("missing_label", "the label is missing; every event to learn needs one")
    return _checked_name(text, "the label", "bad_label")


def weight(value: object) -> float:
    """How many events this one counts as. None means 1."""
    if value is None:
        return 1.0
    amount = _as_number(value)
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


def is_numeric(value: object) -> bool:
    """Whether `value`, as a feature's first, makes that feature numeric."""
    return _as_number(value) is not None


def numeric(feature: str, value: object) -> float:
    """The value of a numeric feature, NaN if it is missing."""
    if is_missing(value):
        return math.nan
    amount = _as_number(value)
    if amount is None:
        raise Refused(
            "not_a_number",
            f"feature {shown(feature)} must be a number, got {shown(value)}; "
            "send a number, or null if it is missing",
        )
    if abs(amount) > MAX_MAGNITUDE:
        raise Refused(
            "out_of_range",
            f"feature {shown(feature)} must be finite and within ±{MAX_MAGNITUDE:g}, "
            f"got {shown(value)}; send null if it is missing",
        )
    return amount


def category(feature: str, value: object, *, declared: bool) -> str | None:
    """The value of a categorical feature, None if it is missing.

    Where the user has `declared` the feature categorical, "NA" is Namibia. Long text is known by
    its beginning, so that a free-text column never costs an event.
    """
    if _is_null(value) or (not declared and is_missing(value)):
        return None
    text = _spelling(value)
    if text is None or not _is_unicode(text := text[:MAX_NAME_LENGTH]):
        raise Refused(
            "bad_value",
            f"feature {shown(feature)} must be text, a finite number or a boolean, "
            f"got {shown(value)}",
        )
    return text or None


def _is_null(value: object) -> bool:
    if isinstance(value, (float, np.floating)):
        return math.isnan(value)
    return value is None or type(value).__name__ in _MISSING_TYPES


def _as_number(value: object) -> float | None:
    if isinstance(value, str):
        return number(value)
    if isinstance(value, _BOOLEANS) or not isinstance(value, _NUMBERS):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):  # NumPy's time spans and Decimal's signalling NaN.
        return None


def _spelling(value: object) -> str | None:
    """The one spelling of a label or category; None for what can be neither."""
    if isinstance(value, str):
        text = value.strip()
        integral = _INTEGRAL.fullmatch(text)
        return integral[1] if integral else text
    if isinstance(value, _BOOLEANS):
        return "true" if value else "false"
    amount = _as_number(value)
    if amount is None or not math.isfinite(amount):
        return None
    if isinstance(value, (int, np.integer)):
        return str(int(value))
    return str(int(amount)) if amount.is_integer() else repr(amount)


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
