"""The kernels that check JSON's grammar (RFC 8259) and note where the wanted values are.

A zero byte follows each value in `text`. No token may hold one, so no loop needs to look for the
end. `text` also starts with one, which makes position 0 the way to fail: nothing can be read there.

The wanted paths form a tree of numbered nodes. A hash table of `keys` leads from a node and the
spelling of a member's name, or an item's index, to the node below.

`text` is a copy, and may hold two marks that JSON cannot, since they are control characters. DOUBLE
is followed by a number's 8 bytes, which spares a binary format the trip through decimal digits.
MISSING is written over Python's `NaN`.
"""

from codecs import BOM_UTF8
from fractions import Fraction

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from streamnb.events.buffers import byte_at, word_at
from streamnb.jit import Bytes, Flags, Floats, Ints, helper, inlined, loop

PARENT, NAME, CHILD = range(3)  # Columns of `keys`. NAME is a span.
COLUMN, LAST_ROW, IS_MIXED = range(3)  # Columns of `nodes`.
NONE = -1
SIZE_BITS = 30  # A span is a start and a size in one number. 0 stands for null.
INDEX_BITS = 32  # An item's key has no name; its index, plus 1, is in the high bits of PARENT.
DOUBLE, MISSING = 1, 2
PADDING = 16  # Zero bytes at the end of `text`, since words are read whole.

SIZE = 2**SIZE_BITS - 1
_DEEPEST, _GUESSES = 64, 1024
_MOST_DIGITS, _MOST_POWER = 9 * 10**18, 120
_EXACT_POWERS = [Fraction(10) ** power for power in range(-_MOST_POWER, _MOST_POWER + 1)]
_POWERS = np.array([(float(each), float(each - Fraction(float(each)))) for each in _EXACT_POWERS])
_QUOTE, _BACKSLASH, _PLUS, _MINUS, _POINT, _ZERO, _E, _U, _COMMA, _COLON = b'"\\+-.0eu,:'
_OPEN_OBJECT, _CLOSE_OBJECT = b"{}"
NULL, _TRUE, _FALSE, _NAN, _BYTE_ORDER_MARK = (
    int.from_bytes(word, "little") for word in (b"null", b"true", b"false", b"NaN", BOM_UTF8)
)
_IS_SPACE, _IS_ESCAPE, _IS_HEX = (
    np.isin(np.arange(256), list(members))
    for members in (b" \t\n\r", b'"\\/bfnrt', b"0123456789abcdefABCDEF")
)
_ONES, _HIGHS, _QUOTES, _BACKSLASHES, _SPACES, _ZEROS, _OVER_NINE = (
    np.uint64(0x0101010101010101 * byte) for byte in b'\x01\x80"\\ 0\x76'
)
_MASKS = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)
_TENS = 10 ** np.arange(9)
_MOST_BEFORE = _MOST_DIGITS // _TENS
SCRATCH = (_DEEPEST + _GUESSES, 4)  # The shape of the zeros that `scan` works in.
_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing.


@loop
def scan(
    text: Bytes,
    values: Ints,
    has_doubles: bool,
    table: Ints,
    keys: Ints,
    count: int,
    open_node: int,
    nodes: Ints,
    spans: Ints,
    numbers: Floats,
    fits: Flags,
    scratch: Ints,
) -> int:
    """Fills in a row of `spans` and `numbers` for each value, and says whether it `fits`.

    A new key is added, without a child, if it is under `open_node` or has an escape, which might
    be another spelling of a wanted name. Returns the new `count` of keys.
    """
    outer = scratch[:_DEEPEST]  # What is known of each list or object that is open.
    # By the member before: the text that last led from its value to the next, and where that led.
    guesses = scratch[_DEEPEST:]
    for row in range(len(values)):
        at = values[row] >> SIZE_BITS
        at = _after_space(text, at + 3 * (np.int64(word_at(text, at, 3)) == _BYTE_ORDER_MARK))
        at = at if byte_at(text, at) == _OPEN_OBJECT else 0
        depth = node = items = before = 0
        parent = closer = NONE
        while at:
            start, byte = at, byte_at(text, at)
            is_first = byte | 0x20 == _OPEN_OBJECT  # Or a list. Either closes with `byte + 2`.
            if is_first:
                if depth == _DEEPEST:
                    break
                outer[depth, 0], outer[depth, 1] = parent, closer
                outer[depth, 2], outer[depth, 3] = items, start
                depth, parent, closer, items, at = depth + 1, node, byte + 2, 0, at + 1
                node, number, is_plain = NONE, 0.0, True
            else:
                at, number, is_plain = _scalar(text, at, has_doubles)
            while True:  # Note the value that has ended, and each list or object that ends with it.
                if node != NONE:
                    state, cell = nodes[np.uint64(node)], np.uint64(row)
                    if state[LAST_ROW] == row:  # A name given twice.
                        at = 0
                    state[LAST_ROW] = row
                    if not is_plain:
                        state[IS_MIXED] = 1
                    # A null keeps the span 0, and "" does not.
                    if state[COLUMN] != NONE and (number == number or at == start + 2):
                        spans[cell, np.uint64(state[COLUMN])] = (start << SIZE_BITS) + at - start
                        numbers[cell, np.uint64(state[COLUMN])] = number
                at = _after_space(text, at)
                if byte_at(text, at) != closer:
                    break
                depth, node, at, is_first = depth - 1, parent, at + 1, False
                parent, closer = outer[depth, 0], outer[depth, 1]
                items, start, number, is_plain = outer[depth, 2], outer[depth, 3], np.inf, False
            if depth == 0:
                fits[row] = at == (values[row] >> SIZE_BITS) + (values[row] & SIZE)
                break
            guess, place, start = np.uint64(before), 2 * parent + 3 + is_first, at
            if (
                closer == _CLOSE_OBJECT
                and guesses[guess, PARENT] == place
                and _is_at(text, at, guesses[guess, NAME])
            ):
                at, node = at + (guesses[guess, NAME] & SIZE), guesses[guess, CHILD]
            else:
                if not is_first:
                    at = _after_space(text, at + 1) if byte_at(text, at) == _COMMA else 0
                items += 1
                owner, name, is_asked, node = parent + (items << INDEX_BITS), 0, False, NONE
                if closer == _CLOSE_OBJECT:
                    end, is_asked = _after_string(text, at)
                    owner, name = parent, (at + 1 << SIZE_BITS) + end - at - 2
                    at = _after_space(text, end)
                    at = _after_space(text, at + 1) if byte_at(text, at) == _COLON else 0
                    is_asked |= parent == open_node
                if at and parent != NONE:
                    slot = _slot(text, table, keys, owner, name)
                    if table[slot] != NONE:
                        node = keys[np.uint64(table[slot]), CHILD]
                    elif is_asked:
                        if count == len(keys):
                            break
                        keys[count, PARENT], keys[count, NAME] = owner, name
                        keys[count, CHILD], table[slot], count = NONE, count, count + 1
                if at and closer == _CLOSE_OBJECT:
                    guesses[guess, PARENT], guesses[guess, CHILD] = place, node
                    guesses[guess, NAME] = (start << SIZE_BITS) + at - start
            at = _after_space(text, at)
            before = (5 * before + 701 if node == NONE else node) & _GUESSES - 1
    return count


@loop
def index(text: Bytes, table: Ints, keys: Ints, firsts: Ints) -> None:
    """Enters `keys` in `table`, and gives for each the first that is equal to it."""
    for key in range(len(keys)):
        slot = _slot(text, table, keys, keys[key, PARENT], keys[key, NAME])
        if table[slot] == NONE:
            table[slot] = key
        firsts[key] = table[slot]


@helper
def _slot(text: Bytes, table: Ints, keys: Ints, parent: int, name: int) -> np.uint64:
    """Where in `table` this key is, or else belongs."""
    start, size, mask = name >> SIZE_BITS, name & SIZE, np.uint64(len(table) - 1)
    code = np.uint64(parent)
    for offset in range(0, size + 1, 8):
        part = word_at(text, start + offset) & _MASKS[np.uint64(min(size - offset, 8))]
        code = (code * _SCATTER ^ part) * _SCATTER
        code ^= code >> np.uint64(32)
    slot = code * _SCATTER >> np.uint64(32) & mask
    while table[slot] != NONE:
        key = keys[np.uint64(table[slot])]
        if key[PARENT] == parent and key[NAME] & SIZE == size and _is_at(text, start, key[NAME]):
            break
        slot = (slot + np.uint64(1)) & mask
    return slot


@inlined
def _is_at(text: Bytes, at: int, span: int) -> bool:
    """Whether the text of `span` comes at `at` too."""
    start, size = span >> SIZE_BITS, span & SIZE
    while True:
        difference = word_at(text, at) ^ word_at(text, start)
        if size <= 8 or difference:
            return not difference & _MASKS[np.uint64(min(size, 8))]
        at, start, size = at + 8, start + 8, size - 8


@inlined
def _after_space(text: Bytes, at: int) -> int:
    while text[np.uint64(at)] <= 0x20 and _IS_SPACE[text[np.uint64(at)]]:
        at += 1
    return at


@inlined
def _scalar(text: Bytes, at: int, has_doubles: bool) -> tuple[int, float, bool]:
    """Its end; the number that it spells, NaN for none and infinity for anything else; and
    whether that number says all that there is to say."""
    is_quoted = byte_at(text, at) == _QUOTE
    end, number = _number(text, at + is_quoted)
    if is_quoted:
        after = _after_string(text, at)[0]
        if after == at + 2:
            return after, np.nan, True
        return after, number if after == end + 1 else np.inf, False
    if end:
        return end, number, abs(number) < 2.0**53
    word = np.int64(word_at(text, at))
    if word & 0xFF == DOUBLE and has_doubles:
        number = float(np.uint64(word_at(text, at + 1)).view(np.float64))
        return at + 9 if abs(number) != np.inf else 0, number, not abs(number) >= 2.0**53
    if word & 0xFFFFFF == _NAN:
        text[at] = MISSING
        return at + 3, np.nan, True
    if word & 0xFFFFFFFF == NULL:
        return at + 4, np.nan, True
    if word & 0xFFFFFFFF == _TRUE:
        return at + 4, np.inf, False
    return at + 5 if word & 0xFFFFFFFFFF == _FALSE else 0, np.inf, False


@inlined
def _after_string(text: Bytes, at: int) -> tuple[int, bool]:
    """The end of the string at `at`, and whether it has an escape."""
    at, is_escaped = at + 1 if byte_at(text, at) == _QUOTE else 0, False
    while at:
        word = word_at(text, at)
        # The lowest bit that is set marks the first byte that is not plain ASCII text.
        stops = (word ^ _QUOTES) - _ONES | (word ^ _BACKSLASHES) - _ONES | word - _SPACES | word
        stops &= _HIGHS
        if not stops:
            at += 8
            continue
        at += int(np.int64(trailing_zeros(stops))) >> 3
        if byte_at(text, at) == _QUOTE:
            return at + 1, is_escaped
        is_escaped |= byte_at(text, at) == _BACKSLASH
        at = _after_character(text, at)
    return 0, False


@helper
def _after_character(text: Bytes, at: int) -> int:
    """The end of an escape or of a UTF-8 sequence (RFC 3629). Surrogates come escaped, in pairs."""
    word = np.int64(word_at(text, at))
    if word & 0xFF == _BACKSLASH:
        if _IS_ESCAPE[word >> 8 & 0xFF]:
            return at + 2
        unit = _escaped_unit(text, at)
        if unit >> 10 == 0xD800 >> 10:
            return at + 12 if _escaped_unit(text, at + 6) >> 10 == 0xDC00 >> 10 else 0
        return 0 if unit == NONE or unit >> 10 == 0xDC00 >> 10 else at + 6
    if word & 0xC0E0 == 0x80C0:
        return at + 2 if word & 0x1E else 0
    if word & 0xC0C0F0 == 0x8080E0:
        return at + 3 if word & 0x200F != 0 and word & 0x200F != 0x200D else 0
    plane = (word & 7) << 2 | word >> 12 & 3
    return at + 4 if word & 0xC0C0C0F8 == 0x808080F0 and 1 <= plane <= 16 else 0


@helper
def _escaped_unit(text: Bytes, at: int) -> int:
    unit, is_sound = 0, byte_at(text, at) == _BACKSLASH and byte_at(text, at + 1) == _U
    for offset in range(2, 6):
        byte = byte_at(text, at + offset)
        unit, is_sound = 16 * unit + (byte & 15) + 9 * (byte >> 6), is_sound and _IS_HEX[byte]
    return unit if is_sound else NONE


@inlined
def _digits(text: Bytes, at: int) -> tuple[int, int]:
    """Their end and value, which stays just above _MOST_DIGITS rather than overflow."""
    number = 0
    while np.uint64(byte_at(text, at) - _ZERO) < np.uint64(10):
        number, at = 10 * min(number, _MOST_DIGITS // 10) + byte_at(text, at) - _ZERO, at + 1
    return at, number


@inlined
def _decimals(text: Bytes, at: int, number: int) -> tuple[int, int]:
    """`_digits` for a run that is likely to be long, which it appends to `number`."""
    while True:
        word = word_at(text, at) ^ _ZEROS
        count = int(np.int64(trailing_zeros((word + _OVER_NINE | word) & _HIGHS))) >> 3
        # Eight at once, by joining neighbours into pairs, fours and an eight.
        word = word << np.uint64(32 - 4 * count) << np.uint64(32 - 4 * count)
        word = word * np.uint64(10 << 8 | 1) >> np.uint64(8) & np.uint64(0x00FF00FF00FF00FF)
        word = word * np.uint64(100 << 16 | 1) >> np.uint64(16) & np.uint64(0x0000FFFF0000FFFF)
        word = word * np.uint64(10_000 << 32 | 1) >> np.uint64(32)
        scale, most = _TENS[np.uint64(count)], _MOST_BEFORE[np.uint64(count)]
        number, at = min(number, most) * scale + int(np.int64(word)), at + count
        if count < 8:
            return at, number


@inlined
def _number(text: Bytes, start: int) -> tuple[int, float]:
    """Its end and value, which is infinity if it is too long or extreme to be rounded here."""
    is_negative = byte_at(text, start) == _MINUS
    first = start + is_negative
    at, digits = _digits(text, first)
    if at == first or (at > first + 1 and byte_at(text, first) == _ZERO):
        return 0, 0.0
    power = exponent = 0
    if byte_at(text, at) == _POINT:
        first = at + 1
        at, digits = _decimals(text, first, digits)
        power = first - at
    if at > first and byte_at(text, at) | 0x20 == _E:
        sign = byte_at(text, at + 1)
        first = at + 1 + (sign == _MINUS) + (sign == _PLUS)
        at, exponent = _digits(text, first)
        power += -exponent if sign == _MINUS else exponent
    if at == first or at - start + exponent > 300:  # It may be beyond any double.
        return 0, 0.0
    if digits <= 2**53 and -22 <= power <= 0:  # Both are exact, so this rounds once.
        size = digits / _POWERS[np.uint64(_MOST_POWER - power), 0]
    else:
        size = _scaled(digits, power)
    if size == 0 and is_negative and at == start + 2:  # "-0" is an integer, which has no sign.
        return at, np.inf
    return at, size * (1 - 2 * is_negative)


@helper
def _scaled(digits: int, power: int) -> float:
    """The nearest double, from a product of about 100 bits, or infinity if that is too few."""
    if digits >= _MOST_DIGITS or abs(power) > _MOST_POWER:
        return np.inf
    high, scale = float(digits), _POWERS[_MOST_POWER + power, 0]
    # Dekker (1971): the error of a product, from halves whose products are exact.
    (a, b), (c, d), product = _halves(high), _halves(scale), high * scale
    rest = a * c - product + a * d + b * c + b * d
    rest += high * _POWERS[_MOST_POWER + power, 1] + (digits - int(high)) * scale
    doubt = product * 2.0**-98
    nearest: float = product + (rest + doubt)
    return nearest if nearest == product + (rest - doubt) else np.inf


@inlined
def _halves(number: float) -> tuple[float, float]:
    stretched = (2**27 + 1) * number
    high = stretched - (stretched - number)
    return high, number - high
