"""A feature, and how each of its values becomes the float that the model learns and scores."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb.errors import Refused
from streamnb.model.densities.registry import FAMILIES
from streamnb.model.input import time_spellings, times, values
from streamnb.model.limits import MAX_MAGNITUDE, MAX_NAME_LENGTH
from streamnb.model.options import Family

PLAIN_NUMBERS = frozenset({float, int, np.float64, np.int64})
Spellings = dict[float, str]
WEEK, _FIRST_MONDAY = 604_800.0, 345_600.0
_TYPED_TIME = re.compile(r"(\d{4}-\d\d-\d\d(?:T\d\d:\d\d:\d\d\.(?:\d{3}){1,3})?)Z?", re.ASCII)
# A time feature has one clock if this share of its first values have the same offset.
FIRST_TIMES, ON_ONE_CLOCK = 64, 0.9


class Feature(NamedTuple):
    """A model file holds these fields in this order, so a new one goes last, with a default."""

    name: str
    family: Family
    declared: bool = False
    # How many values have spoken for each family. None once the type is settled.
    evidence: dict[Family, int] | None = None
    # Whether all of those values were 0, 1, true or false, so that true may stand for 1.
    binary: bool = False
    # Whether its source, such as a frame's dtype, called it categorical.
    typed: bool = False
    # Categories that a format 1 model holds under a spelling of its own.
    aliases: dict[str, str] | None = None
    # Whether a format 1 model learned it as a number, which may have been NumPy's nanoseconds.
    counts_nanoseconds: bool = False
    # Whether an older model learned it as a number, which may have been Avro's or Connect's time.
    counts_time: bool = False
    # By family, the `mark_of` each different value among the evidence. Once a numeric type is
    # settled, only the words that stand for a missing value are left.
    marks: dict[Family, tuple[int, ...]] = {}  # noqa: RUF012
    cards: int = 0  # The votes of the evidence that had a card number's form, less those against.
    forgotten: int = 0  # How much of the evidence came before its type last changed.
    since: int = 0  # The count of events at which it took the place of another feature.
    time_format: str | None = None
    # The offset of a time feature's one clock, and those of its first values until it has enough.
    clock: float | None = None
    offsets: tuple[float | None, ...] | None = None

    @property
    def is_numeric(self) -> bool:
        """Whether a number stands for itself."""
        return FAMILIES[self.family].numeric

    @property
    def is_settled(self) -> bool:
        """Whether no further value can change how it is read."""
        return self.evidence is None and (self.offsets is None or self.family != "time")

    def code(self, value: Any, spellings: Spellings | None = None) -> float:
        """The float that stands for `value`. A category's text is noted in `spellings`."""
        if self.family == "categorical":
            if type(value) is str and len(value) <= MAX_NAME_LENGTH and not self.aliases:
                code, text = _recent_category(self.name, value, self.declared)
            else:
                code, text = _category(self.name, value, self.declared, self.aliases)
            if text and spellings is not None:
                spellings[code] = text
            return code
        try:
            if self.family == "time":
                return float(self.in_week(*times.read_one(self.name, value, self.time_format)))
            if type(value) in PLAIN_NUMBERS and -MAX_MAGNITUDE <= value <= MAX_MAGNITUDE:
                return float(value)
            if self.counts_nanoseconds and isinstance(value, np.datetime64):
                value = value - np.datetime64(0, "ns")
            is_span = self.counts_nanoseconds and isinstance(value, timedelta | np.timedelta64)
            return values.numeric(self.name, value) * (1e9 if is_span else 1.0)
        except Refused:
            if self.binary and (bit := values.bit(value)) is not None:
                return bit
            if self.counts_time and (count := _time_count(value)) is not None:
                return count
            if not self._passes_over(value):
                raise
            return math.nan

    def in_week(self, instants: Any, offsets: Any) -> Any:
        """Seconds since Monday 00:00, for one time or for arrays of them.

        Programs turn times into UTC unasked, so UTC is read on the feature's one clock, and a
        feature that learned UTC reads every zone on it. Other times keep the clock that they have.
        """
        if self.clock is not None:
            is_moved = _has_zone(offsets) & ((offsets == 0) | (self.clock == 0))
            offsets = offsets + is_moved * (self.clock - offsets)
        return (instants + offsets - _FIRST_MONDAY) % WEEK

    def after_time(self, value: object) -> "Feature":
        """This time feature, with what one of its first values shows of its clock and its dates."""
        time_format = self.time_format or time_spellings.order_of(value)
        try:
            instant, offset = times.read_one(self.name, value, time_format)
        except Refused:
            return self
        if self.offsets is None or math.isnan(instant):
            return self
        offsets = (*self.offsets, offset if _has_zone(offset) else None)
        [(commonest, count)] = Counter(offsets).most_common(1)
        if commonest:  # Summer time is the same clock.
            count = sum(abs(it - commonest) <= 3600 for it in offsets if it)
        return self._replace(
            time_format=time_format,
            clock=commonest if count >= ON_ONE_CLOCK * len(offsets) else None,
            offsets=offsets if len(offsets) < FIRST_TIMES else None,
        )

    def _passes_over(self, value: object) -> bool:
        """Whether a value of another type is read as missing. An ambiguous time never is."""
        if values.spelling(value) is None:
            return False
        if self.evidence is None:
            return mark_of(value) in self.marks.get("categorical", ())
        if self.family == "time":
            return not times.is_time(value)
        return isinstance(value, str) or not values.is_numeric(value)


def mark_of(value: object) -> int:
    """Twenty bits of a hash: enough to count different values, and too few to give one away."""
    amount = values.as_number(value)
    text = (values.spelling(value) or "").lower() if amount is None else repr(amount + 0.0)
    return zlib.crc32(text.encode(errors="replace")) >> 12


def _has_zone(offsets: Any) -> Any:
    return (offsets != 0) | ~np.signbit(offsets)


def _category(
    feature: str, value: object, declared: bool, aliases: dict[str, str] | None = None
) -> tuple[float, str | None]:
    text = values.category(feature, value, declared=declared, aliases=aliases)
    return math.nan if text is None else category_code(text), text


_recent_category = lru_cache(maxsize=8192)(_category)


def category_code(text: str) -> float:
    """48 bits of a hash, so that a code needs no table and means the same in every model."""
    return float(int.from_bytes(blake2b(text.encode(), digest_size=6).digest(), "little"))


def category_codes(texts: Sequence[str]) -> NDArray[np.float64]:
    """`category_code` for many. Copying a hash is quicker than setting up another."""
    fresh, digests = blake2b(digest_size=6).copy, []
    for data in map(str.encode, texts):
        state = fresh()
        state.update(data)
        digests.append(state.digest())
    return np.frombuffer(b"\0\0".join([*digests, b""]), "<i8").astype(np.float64)


def _time_count(value: object) -> float | None:
    """The count that a typed time was stored as. Its text has as many decimals as the unit.

    >>> _time_count("1970-01-03"), _time_count("1970-01-01T00:00:01.500Z"), _time_count("soon")
    (2.0, 1500.0, None)
    """
    if isinstance(value, str) and (match := _TYPED_TIME.fullmatch(value)):
        with suppress(ValueError):
            return float(np.datetime64(match[1]).astype(np.int64))
    return None
