"""What the kernels that read and write bytes share. Only `read_varint` looks for a buffer's end.

Indexes are made unsigned, which spares each access the test for a negative one.
"""

import numpy as np

from streamnb.jit import Bytes, inlined

_ZERO = ord("0")


def read_only(data: Bytes) -> Bytes:
    """A view for a kernel, which Numba would compile again for a writable buffer."""
    view = data.view()
    view.flags.writeable = False
    return view


@inlined
def byte_at(data: Bytes, at: int) -> int:
    return int(np.int64(data[np.uint64(at)]))


@inlined
def word_at(data: Bytes, at: int, size: int = 8) -> np.uint64:
    word = np.uint64(0)
    for offset in range(size):  # With a constant size, this compiles to one load.
        word |= np.uint64(data[np.uint64(at + offset)]) << np.uint64(8 * offset)
    return word


@inlined
def put_word(text: Bytes, to: int, word: np.uint64) -> None:
    for offset in range(8):  # Compiles to one store.
        text[np.uint64(to + offset)] = word >> np.uint64(8 * offset)


@inlined
def put_bytes(text: Bytes, to: int, data: Bytes, start: int, size: int) -> int:
    for offset in range(size):
        text[np.uint64(to + offset)] = data[np.uint64(start + offset)]
    return to + max(size, 0)


@inlined
def put_digits(text: Bytes, to: int, number: int, count: int) -> int:
    """The last `count` decimal digits of `number`, taken as unsigned."""
    rest, ten = np.uint64(number), np.uint64(10)
    for place in range(to + count - 1, to - 1, -1):
        text[np.uint64(place)], rest = np.uint64(_ZERO) + rest % ten, rest // ten
    return to + count


@inlined
def has_prefix(data: Bytes, start: int, size: int, prefix: Bytes) -> bool:
    matches = size >= len(prefix)
    for offset in range(len(prefix) if matches else 0):
        matches &= data[np.uint64(start + offset)] == prefix[offset]
    return matches


@inlined
def read_varint(data: Bytes, at: int, end: int, is_zigzag: bool = True) -> tuple[int, int]:
    """A varint and the position after it, which is past `end` if it is cut short or too long."""
    number = shift = 0
    while at < end and (shift < 63 or byte_at(data, at) <= 1):
        byte = byte_at(data, at)
        number, shift, at = number | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return (number >> 1 & 0x7FFFFFFFFFFFFFFF) ^ -(number & 1) if is_zigzag else number, at
    return 0, end + 1
