"""Probabilities as JSON, to 12 significant digits.

Finding the shortest text that reads back exactly costs more than the rest of scoring, and a
posterior from lookup tables has no such precision to keep.
"""

import math
from collections.abc import Sequence

import numpy as np

from streamnb._jit import Bytes, Floats, Ints, inlined, kernel

_DIGITS, _WORD = 12, 8
_LEAST, _MOST_LEADING_ZEROS = 1e-290, 4
_LOG10_2 = math.log10(2)
_POWERS = 10.0 ** np.arange(303)
_TRIPLES = np.frombuffer(b"".join(b"%03d" % number for number in range(1000)), np.uint8)
_WIDEST = _DIGITS + _MOST_LEADING_ZEROS + 3
_ZERO, _POINT, _E, _MINUS = b"0.e-"


def rounded_json(probabilities: Floats) -> Bytes:
    """A JSON array of numbers from 0 to 1.

    >>> rounded_json(np.array([0, 1, 0.25, 1 / 3, 1.5e-40])).tobytes()
    b'[0.0,1.0,0.25,0.333333333333,1.5e-40]'
    """
    text = rounded_rows(probabilities.reshape(-1, 1), *_COMMAS)[0]
    return np.frombuffer(b"[%s]" % text[1:].tobytes(), np.uint8)


def prefixes(texts: Sequence[bytes]) -> tuple[Bytes, Ints]:
    """What comes before each column's number, as `rounded_rows` takes it."""
    bounds = np.cumsum([0, *map(len, texts)], dtype=np.int64)
    return np.frombuffer(b"".join(texts) + bytes(_WORD), np.uint8), bounds


_COMMAS = prefixes([b","])


@kernel
def rounded_rows(probabilities: Floats, prefixes: Bytes, bounds: Ints) -> tuple[Bytes, Ints]:
    """Each number after its column's prefix, and where each row ends."""
    rows, columns = probabilities.shape
    text = np.empty(rows * (len(prefixes) + _WIDEST * columns), np.uint8)
    ends, at = np.empty(rows, np.int64), 0
    for row in range(rows):
        for column in range(columns):
            start, size, offset = bounds[column], bounds[column + 1] - bounds[column], 0
            while offset < size:
                _copy_word(prefixes, start + offset, text, at + offset)
                offset += _WORD
            at = _put_number(text, at + size, probabilities[row, column])
        ends[row] = at
    return text[:at], ends


@inlined
def _copy_word(source: Bytes, start: int, text: Bytes, at: int) -> None:
    word = np.uint64(0)
    for byte in range(_WORD):  # Each loop compiles to one instruction.
        word |= np.uint64(source[np.uint64(start + byte)]) << np.uint64(8 * byte)
    for byte in range(_WORD):
        text[np.uint64(at + byte)] = word >> np.uint64(8 * byte)


@inlined
def _put_number(text: Bytes, at: int, probability: float) -> int:
    digits = shift = 0  # The number is d.ddd, divided `shift` times by ten.
    if probability > _LEAST:
        # From the binary exponent, which is much quicker than a logarithm and at most one short.
        shift = int((1023 - (np.float64(probability).view(np.int64) >> 52)) * _LOG10_2)
        shift += probability * _POWERS[shift] < 1.0
        digits = int(probability * _POWERS[shift + _DIGITS - 1] + 0.5)
        if digits == 10**_DIGITS:
            digits, shift = digits // 10, shift - 1
    is_plain = 0 < shift <= _MOST_LEADING_ZEROS + 1
    if is_plain:
        _put_digits(text, at, 0, _MOST_LEADING_ZEROS + 2)
        text[np.uint64(at + 1)] = _POINT
        end = _put_all_digits(text, at + 1 + shift, digits)
    else:
        end = _put_all_digits(text, at + 1, digits)
        text[at], text[at + 1] = text[at + 1], _POINT
    while end > at + 3 and text[np.uint64(end - 1)] == _ZERO:
        end -= 1
    if shift and not is_plain:
        text[end], text[end + 1] = _E, _MINUS
        end = _put_digits(text, end + 2, shift, 1 + (shift >= 10) + (shift >= 100))
    return end


@inlined
def _put_all_digits(text: Bytes, at: int, number: int) -> int:
    rest, thousand = np.uint64(number), np.uint64(1000)
    for place in range(_DIGITS - 3, -1, -3):
        start, rest = np.uint64(3) * (rest % thousand), rest // thousand
        for digit in range(3):
            text[np.uint64(at + place + digit)] = _TRIPLES[start + np.uint64(digit)]
    return at + _DIGITS


@inlined
def _put_digits(text: Bytes, at: int, number: int, count: int) -> int:
    rest, ten = np.uint64(number), np.uint64(10)
    for index in range(at + count - 1, at - 1, -1):
        text[np.uint64(index)], rest = _ZERO + np.uint8(rest % ten), rest // ten
    return at + count
