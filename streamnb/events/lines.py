"""JSON Lines, put together a column at a time.

Building an object for each event would cost more than scoring it. So each column's text is made in
one call, a table of spans says which pieces make up each line, and a kernel copies them.

A negative span holds a probability, which the kernel writes to 12 significant digits. Finding the
shortest text that reads back exactly would cost more than the rest of scoring.
"""

import math
import re
import struct
from collections.abc import Sequence

import msgspec
import numpy as np

from streamnb.events.buffers import put_digits, put_word, word_at
from streamnb.events.grammar import DOUBLE, MISSING, NULL, PADDING, SIZE, SIZE_BITS
from streamnb.jit import Bytes, Floats, Ints, inlined, kernel

NOTHING = 1 << SIZE_BITS  # A span of no bytes. The span 0 is written as null.

_MARK = re.compile(b"%c(.{8})|%caN" % (DOUBLE, MISSING), re.DOTALL)
_PADDING = np.zeros(PADDING, np.uint8)
_DIGITS, _MOST_LEADING_ZEROS, _LEAST = 12, 4, 1e-290
_WIDEST = _DIGITS + _MOST_LEADING_ZEROS + 3
_LOG10_2, _POWERS = math.log10(2), 10.0 ** np.arange(303)
_TRIPLES = np.frombuffer(b"".join(b"%03d " % number for number in range(1000)), "<u4")
_THOUSANDS = tuple(np.uint64(10**power) for power in range(_DIGITS - 3, -1, -3))
_ZEROS = np.uint64(int.from_bytes(b"00000000"))
_ZERO, _POINT, _E, _MINUS, _NEWLINE = b"0.e-\n"
_encode_lines = msgspec.json.Encoder().encode_lines


class Pieces:
    """Text that grows. Each method adds to it, and returns the spans of what it added."""

    def __init__(self, text: Bytes = _PADDING) -> None:
        self._parts, self._size = [text], len(text)

    def texts(self, *texts: bytes) -> Ints:
        ends = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum()
        return self.cut(np.frombuffer(b"".join(texts), np.uint8), ends)

    def values(self, values: Sequence[object]) -> Ints:
        return self.split(np.frombuffer(_encode_lines(values), np.uint8))

    def split(self, text: Bytes) -> Ints:
        """Its lines, without their newlines."""
        return self.cut(text, (text == _NEWLINE).nonzero()[0] + 1) - 1

    def copied(self, text: Bytes, spans: Ints) -> Ints:
        """Just these spans of another text."""
        lines, bounds = _join(text, spans.reshape(1, -1))
        return (self.cut(lines, bounds[1:]) - 1).reshape(spans.shape)

    def cut(self, text: Bytes, ends: Ints) -> Ints:
        starts = np.zeros(len(ends), np.int64)
        starts[1:] = ends[:-1]
        self._parts.append(text)
        self._size += len(text)
        return (starts + (self._size - len(text)) << SIZE_BITS) + ends - starts

    def text(self) -> Bytes:
        return np.concatenate([*self._parts, _PADDING])

    def lines(self, rows: int, columns: Sequence[Ints | np.int64]) -> tuple[Bytes, Ints]:
        """The lines and their bounds. A column has one span, or one or more for each row."""
        singles = [
            it for each in columns for it in ([*np.transpose(each)] if each.ndim == 2 else [each])
        ]
        spans = np.empty((len(singles), rows), np.int64)
        for place, column in enumerate(singles):
            spans[place] = column
        return _join(self.text(), spans)


def rounded(probabilities: Floats) -> Ints:
    """Spans that stand for these numbers, which are from 0 to 1."""
    return np.copysign(probabilities, -1, dtype=np.float64).view(np.int64)


def lines_of(spans: Ints, text: Bytes = _PADDING) -> Bytes:
    """A line for each span."""
    return _join(text, np.ascontiguousarray(spans)[None])[0]


def unmarked(lines: Bytes) -> Bytes:
    """With JSON in place of the scanner's own marks."""
    if lines.min(initial=255) > MISSING:
        return lines
    return np.frombuffer(_MARK.sub(_spelled, lines.tobytes()), np.uint8)


def _spelled(mark: re.Match[bytes]) -> bytes:
    return msgspec.json.encode(mark[1] and struct.unpack("<d", mark[1])[0])


@kernel
def _join(text: Bytes, spans: Ints) -> tuple[Bytes, Ints]:
    """`spans` is by column and then by line."""
    room = spans.shape[1] + PADDING
    for span in spans.ravel():
        room += _WIDEST if span <= 0 else span & SIZE
    lines, bounds, at = np.empty(room, np.uint8), np.empty(spans.shape[1] + 1, np.int64), 0
    bounds[0] = 0
    for row in range(spans.shape[1]):
        for column in range(len(spans)):
            span, offset = spans[column, row], 0
            if span < 0:
                at = _put_probability(lines, at, -np.int64(span).view(np.float64))
                continue
            size = span & SIZE if span else 4
            while offset < size:
                word = word_at(text, (span >> SIZE_BITS) + offset) if span else np.uint64(NULL)
                put_word(lines, at + offset, word)
                offset += 8
            at += size
        lines[np.uint64(at)], at = _NEWLINE, at + 1
        bounds[row + 1] = at
    return lines[:at], bounds


@inlined
def _put_probability(text: Bytes, at: int, probability: float) -> int:
    digits = shift = 0  # The number is d.ddd, divided `shift` times by ten.
    if probability > _LEAST:
        # From the binary exponent, which is much quicker than a logarithm and at most one short.
        shift = int((1023 - (np.float64(probability).view(np.int64) >> 52)) * _LOG10_2)
        shift += probability * _POWERS[shift] < 1.0
        digits = int(probability * _POWERS[shift + _DIGITS - 1] + 0.5)
        if digits == 10**_DIGITS:
            digits, shift = digits // 10, shift - 1
    is_plain = 0 < shift <= _MOST_LEADING_ZEROS + 1
    put_word(text, at, _ZEROS)
    end = at + 1 + shift * is_plain
    for power in _THOUSANDS:
        put_word(text, end, np.uint64(_TRIPLES[np.uint64(digits) // power % np.uint64(1000)]))
        end += 3
    text[at], text[at + 1] = text[at + 1], _POINT
    while end > at + 3 and text[np.uint64(end - 1)] == _ZERO:
        end -= 1
    if shift and not is_plain:
        text[end], text[end + 1] = _E, _MINUS
        end = put_digits(text, end + 2, shift, 1 + (shift >= 10) + (shift >= 100))
    return end
