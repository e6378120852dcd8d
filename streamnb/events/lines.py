"""JSON Lines, put together a column at a time.

Building an object for each event would cost more than scoring it. So each column's text is made in
one call, a table of spans says which pieces make up each line, and a kernel copies them.
"""

import re
import struct
from collections.abc import Sequence

import msgspec
import numpy as np

from streamnb._jit import Bytes, Ints
from streamnb.events import grammar
from streamnb.events.grammar import SIZE_BITS

NOTHING = 1 << SIZE_BITS  # A span of no bytes. The span 0 is written as null.

_MARK = re.compile(b"%c(.{8})|%caN" % (grammar.DOUBLE, grammar.MISSING), re.DOTALL)
_PADDING = np.zeros(grammar.PADDING, np.uint8)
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
        return self.cut(text, (text == ord("\n")).nonzero()[0] + 1) - 1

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
        widths = [each.shape[1] if each.ndim == 2 else 1 for each in columns]
        spans, at = np.empty((rows, sum(widths)), np.int64), 0
        for column, width in zip(columns, widths, strict=True):
            spans[:, slice(at, at + width) if column.ndim == 2 else at] = column
            at += width
        return _joined(self.text(), spans)


def scanned_lines(text: Bytes, spans: Ints) -> Bytes:
    """A line for each span of a scanner's text."""
    return unmarked(_joined(text, spans.reshape(-1, 1))[0])


def unmarked(lines: Bytes) -> Bytes:
    """With JSON in place of the scanner's own marks."""
    if lines.min(initial=255) > grammar.MISSING:
        return lines
    return np.frombuffer(_MARK.sub(_spelled, lines.tobytes()), np.uint8)


def _spelled(mark: re.Match[bytes]) -> bytes:
    return msgspec.json.encode(mark[1] and struct.unpack("<d", mark[1])[0])


def _joined(text: Bytes, spans: Ints) -> tuple[Bytes, Ints]:
    bounds = np.zeros(len(spans) + 1, np.int64)
    return grammar.join(text, np.ascontiguousarray(spans), bounds), bounds
