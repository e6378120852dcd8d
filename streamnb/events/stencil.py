"""The quickest way from JSON values to the model's rows, for events that are spelled alike.

A producer writes the same text around different scalars, event after event. A stencil is one sample
with its scalars cut out. A kernel lays it over each value where that lies in the fetched batch,
compares the text and reads the numbers. What fits is valid JSON of the sample's shape, so no JSON
is parsed here and no object is made. Like `shaped`, this decides nothing: the rest is left over.
"""

import itertools
import re
from typing import Any

import msgspec
import numpy as np

from streamnb._jit import Bytes, Flags, Floats, Ints, inlined, kernel, loop
from streamnb.errors import Refused
from streamnb.events.documents import MAX_RECORD_BYTES, parse_json
from streamnb.events.mapping import Mapper, Path, find
from streamnb.events.shaped import Decoded, NoFastPath, empty_rows
from streamnb.model.scoring.exact import Predictor

# A key with its colon, or else a scalar.
_TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*"\s*:|("(?:[^"\\]|\\.)*"|[-+.\w]+)')
_LARGEST_SAMPLE = 16 * 1024
# What a hole is for, unless it is the number of a numeric column.
_ANYTHING, _ID = -1, -2
_MISFIT = -1
_POWERS = 10.0 ** np.arange(23)  # All that a double holds exactly.
_QUOTE, _BACKSLASH, _PLUS, _MINUS, _POINT, _ZERO, _E, _COMMA, _OPEN, _CLOSE = b'"\\+-.0e,[]'
_NULL, _TRUE, _FALSE = (np.frombuffer(word, np.uint8) for word in (b"null", b"true", b"false"))


class Stencil:
    def __init__(self, sample: bytes, mapper: Mapper, predictor: Predictor) -> None:
        texts, numbered = _cut(sample)

        def hole(path: Path | None) -> int | None:
            found = None if path is None else find(numbered, path)
            if isinstance(found, dict | list):
                raise NoFastPath
            return None if found is None else int(found)

        self._predictor = predictor
        self._text = np.frombuffer(b"".join(texts), np.uint8)
        self._bounds = np.cumsum([0, *map(len, texts)])
        self._uses = np.full(len(texts) - 1, _ANYTHING)
        self._id = hole(mapper.id)
        self._fields = {name: hole(path) for name, path in mapper.passthrough.items()}
        self._categories: dict[int, int] = {}
        if self._id is not None:
            self._uses[self._id] = _ID
        for column, name in enumerate(predictor.features):
            if (place := hole(mapper.feature_path(name))) is None:
                continue
            if predictor.categorical[column]:
                self._categories[column] = place
            elif self._uses[place] == _ANYTHING:
                self._uses[place] = column
            else:
                raise NoFastPath
        wanted = {self._id, *self._fields.values(), *self._categories.values()}
        read = [place for place in wanted if place is not None]
        self._kept = np.full(len(self._uses), -1)  # By hole: its place among the spans.
        self._kept[read] = range(len(read))
        try:
            mapper.event(numbered)
        except Refused:
            raise NoFastPath from None

    def decode(self, data: Bytes, values: Ints) -> Decoded:
        """`values` holds the start and size of each in `data`."""
        rows = np.full((len(values), len(self._predictor.features)), np.nan)
        spans = np.empty((self._kept.max(initial=-1) + 1, len(values), 2), np.int64)
        fits = values[:, 1] <= MAX_RECORD_BYTES
        _trace(data, values, self._text, self._bounds, self._uses, self._kept, rows, spans, fits)

        def scalars(place: int | None) -> list[Any]:
            if place is None:
                return [None] * len(values)
            return msgspec.json.decode(_as_array(data, spans[self._kept[place]], fits).data)  # type: ignore[no-any-return]

        try:
            for column, place in self._categories.items():
                rows[:, column] = self._predictor.category_codes(column, scalars(place))
        except Refused:
            fits[:] = False
        rows[~fits] = np.nan
        passed = zip(*map(scalars, self._fields.values()), strict=True)
        fields = [dict(zip(self._fields, each, strict=False)) for each in passed]
        return Decoded(rows, scalars(self._id), fields if self._fields else None, empty_rows(rows))


def _cut(sample: bytes) -> tuple[list[bytes], object]:
    """The text around the holes, and the document with each hole's number in it."""
    if len(sample) > _LARGEST_SAMPLE:
        raise NoFastPath
    try:
        parse_json(sample)
    except Refused:
        raise NoFastPath from None
    edges = [0, *(at for each in _TOKEN.finditer(sample) if each[1] for at in each.span()), None]
    texts = [sample[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    numbered = b"".join(b"%s%d" % each for each in zip(texts[:-1], itertools.count())) + texts[-1]
    return texts, msgspec.json.decode(numbered)


@loop
def _trace(
    data: Bytes,
    values: Ints,
    text: Bytes,
    bounds: Ints,
    uses: Ints,
    kept: Ints,
    rows: Floats,
    spans: Ints,
    fits: Flags,
) -> None:
    for row in range(len(values)):
        at, end = values[row, 0], values[row, 0] + values[row, 1]
        at = _after(data, at, end, text, 0, bounds[1])
        for hole in range(len(uses)):
            if at == _MISFIT or at >= end:
                at = _MISFIT
                break
            start, use = at, uses[hole]
            if data[at] == _QUOTE:
                at = _after_string(data, at, end) if use < 0 else _MISFIT
            elif data[at] > _BACKSLASH:
                at = _after_word(data, at, end, use == _ANYTHING)
            else:
                at, number = _number(data, at, end)
                if use >= 0:
                    rows[row, use] = number
            if kept[hole] >= 0:
                spans[kept[hole], row, 0], spans[kept[hole], row, 1] = start, at
            if at != _MISFIT:
                at = _after(data, at, end, text, bounds[hole + 1], bounds[hole + 2])
        fits[row] &= at == end and values[row, 1] > 0


@inlined
def _after(data: Bytes, at: int, end: int, text: Bytes, start: int, stop: int) -> int:
    """The position after `text[start:stop]`, if that is what comes next."""
    if stop - start > end - at:
        return _MISFIT
    for index in range(stop - start):
        if data[np.uint64(at + index)] != text[np.uint64(start + index)]:  # Unsigned is quicker.
            return _MISFIT
    return at + stop - start


@inlined
def _after_word(data: Bytes, at: int, end: int, may_be_boolean: bool) -> int:
    after = _after(data, at, end, _NULL, 0, 4)
    if may_be_boolean:
        return max(after, _after(data, at, end, _TRUE, 0, 4), _after(data, at, end, _FALSE, 0, 5))
    return after


@inlined
def _after_string(data: Bytes, at: int, end: int) -> int:
    """Only for plain ASCII, which needs no checking."""
    for index in range(at + 1, end):
        byte = data[np.uint64(index)]
        if byte == _QUOTE:
            return index + 1
        if byte == _BACKSLASH or not 0x20 <= byte < 0x80:
            break
    return _MISFIT


@inlined
def _digits(data: Bytes, at: int, end: int, number: int) -> tuple[int, int]:
    """Appends digits to `number`, and stops short rather than overflow."""
    while at < end and number < 10**17:
        digit = int(np.int64(data[np.uint64(at)])) - _ZERO
        if digit < 0 or digit > 9:
            break
        number, at = 10 * number + digit, at + 1
    return at, number


@inlined
def _number(data: Bytes, at: int, end: int) -> tuple[int, float]:
    """Only for up to 18 digits, and a power of ten that is exact."""
    is_negative = data[at] == _MINUS
    first = at + is_negative
    at, digits = _digits(data, first, end, 0)
    if at == first or (data[first] == _ZERO and at > first + 1):
        return _MISFIT, 0.0
    power = 0
    if at < end and data[at] == _POINT:
        first = at + 1
        at, digits = _digits(data, first, end, digits)
        power = first - at
        if at == first:
            return _MISFIT, 0.0
    if at + 1 < end and data[at] | 0x20 == _E:
        sign = data[at + 1]
        first = at + 1 + (sign == _MINUS) + (sign == _PLUS)
        at, exponent = _digits(data, first, end, 0)
        power += -exponent if sign == _MINUS else exponent
        if at == first:
            return _MISFIT, 0.0
    if abs(power) >= len(_POWERS) or (power > 0 and digits > 2**53):
        return _MISFIT, 0.0
    size = digits * _POWERS[power] if power >= 0 else _quotient(digits, _POWERS[-power])
    return at, size * (1 - 2 * is_negative)


@inlined
def _quotient(digits: int, scale: float) -> float:
    """Rounded once, as by `float`, although `digits` may have more bits than a double holds."""
    high = float(digits)
    guess = high / scale
    if digits <= 2**53:
        return guess
    # Dekker (1971): the error of a product, from halves whose products are exact.
    (a, b), (c, d), product = _halves(guess), _halves(scale), guess * scale
    error = a * c - product + a * d + b * c + b * d
    return guess + (high - product - error + (digits - int(high))) / scale


@inlined
def _halves(number: float) -> tuple[float, float]:
    stretched = (2**27 + 1) * number
    high = stretched - (stretched - number)
    return high, number - high


@kernel
def _as_array(data: Bytes, spans: Ints, fits: Flags) -> Bytes:
    """The spans as a JSON array, with null for the rows that do not fit."""
    size = 2
    for row in range(len(spans)):
        size += 1 + (spans[row, 1] - spans[row, 0] if fits[row] else len(_NULL))
    array, at = np.empty(size, np.uint8), 1
    for row in range(len(spans)):
        if fits[row]:
            for index in range(spans[row, 0], spans[row, 1]):
                array[at], at = data[index], at + 1
        else:
            for byte in _NULL:
                array[at], at = byte, at + 1
        array[at], at = _COMMA, at + 1
    last = max(at - 1, 1)
    array[0], array[last] = _OPEN, _CLOSE
    return array[: last + 1]
