"""Probabilities as JSON, to 12 significant digits.

Finding the shortest text that reads back exactly costs more than the rest of scoring, and a
posterior from lookup tables has no such precision to keep.
"""

import math

import numpy as np

from streamnb._jit import Bytes, Floats, inlined, kernel

_DIGITS = 12
_LEAST, _MOST_LEADING_ZEROS = 1e-290, 4
_LOG10_2 = math.log10(2)
_POWERS = 10.0 ** np.arange(303)
_TRIPLES = np.frombuffer(b"".join(b"%03d" % number for number in range(1000)), np.uint8)
_WIDEST = _DIGITS + _MOST_LEADING_ZEROS + 3
_ZERO, _POINT, _E, _MINUS, _COMMA, _OPEN, _CLOSE = b"0.e-,[]"


@kernel
def rounded_json(probabilities: Floats) -> Bytes:
    """A JSON array of numbers from 0 to 1.

    >>> rounded_json(np.array([0, 1, 0.25, 1 / 3, 1.5e-40])).tobytes()
    b'[0.0,1.0,0.25,0.333333333333,1.5e-40]'
    """
    text, at = np.empty(_WIDEST * len(probabilities) + 2, np.uint8), 1
    for probability in probabilities:
        at = _put_number(text, at, probability)
        text[at], at = _COMMA, at + 1
    last = max(at - 1, 1)
    text[0], text[last] = _OPEN, _CLOSE
    return text[: last + 1]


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
        text[at + 1] = _POINT
        end = _put_all_digits(text, at + 1 + shift, digits)
    else:
        end = _put_all_digits(text, at + 1, digits)
        text[at], text[at + 1] = text[at + 1], _POINT
    while end > at + 3 and text[end - 1] == _ZERO:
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
