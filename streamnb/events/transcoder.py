"""The kernel that runs `programs`: binary values in, JSON for the scanner out.

It has one register, `number`. Instructions that read leave their result there, and those that write
take it from there. Every read is checked against `end`, and every loop writes, so a value can cost
no more than the text that it is allowed.
"""

from enum import IntEnum, auto

import numpy as np

from streamnb.events.buffers import byte_at, has_prefix, put_digits, put_word, read_varint, word_at
from streamnb.events.documents import MAX_DEPTH, MAX_RECORD_BYTES
from streamnb.events.grammar import DOUBLE, NULL
from streamnb.jit import Bytes, Ints, helper, loop


class Op(IntEnum):
    TEXT = 0  # Only the instruction's own text.
    END = auto()
    FAIL = auto()
    GO = auto()
    SWITCH = auto()  # To the instruction that is `number` further on, of `argument`.
    ITEM = auto()  # Jumps if an Avro array or map has no more. Fails if an item took no bytes.
    FIELD = auto()  # Reads the Protobuf tag `argument`; or else jumps, with `number` 0.
    EMPTY = auto()  # Jumps if no bytes are left.
    ONCE = auto()  # Fails if it has been passed with this `argument` since CALL.
    CALL = auto()  # Jumps until RETURN. With an argument, `end` then comes after `number` bytes.
    RETURN = auto()
    # Reading.
    CONSTANT = auto()
    VARINT = auto()  # With an argument, zigzag.
    FIXED = auto()  # `argument` bytes, little-endian; signed if that is negative.
    BIG_ENDIAN = auto()  # `number` bytes of two's complement.
    KEEP = auto()  # Puts `number` aside for TIME.
    # Writing.
    INTEGER = auto()  # Which must fit `argument` bits, with a sign if that is negative.
    FLOAT = auto()  # Of `argument` bytes.
    STRING = auto()  # `number` bytes, escaped.
    BASE64 = auto()
    TIME = auto()  # The seconds that were kept and `number` nanoseconds, as RFC 3339 has them.
    # `number` as `connect.typed_time` has it, with `argument` decimals; or else null, and it jumps.
    TYPED_TIME = auto()
    CLOSE = auto()  # The byte `argument`, in place of a last comma.
    COPY = auto()  # All that is left, which is JSON already.


OP, ARGUMENT, JUMP, SIZE, WORD = range(5)  # Columns of a program.
STACK = (MAX_DEPTH, 4)  # The shape of the array in which calls are kept.
SLACK = 64  # The most that one instruction writes past the limit of the text.
ROOM = MAX_RECORD_BYTES + SLACK  # For one value of a batch.
_QUOTE, _BACKSLASH, _COMMA, _MINUS, _Z, _EQUALS = b'"\\,-Z='
_ESCAPE = np.uint64(int.from_bytes(b"\\u00", "little"))
_TIME_MARKS = np.frombuffer(b"--T::.", np.uint8)
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_BASE64 = np.frombuffer(
    b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/", np.uint8
)


@loop
def transcode(
    data: Bytes,
    values: Ints,
    rows: Ints,
    header: Bytes,
    program: Ints,
    stack: Ints,
    text: Bytes,
    to: int,
    spans: Ints,
) -> tuple[int, int]:
    """Rewrites those `rows` that start with `header`, while there is ROOM, and notes their `spans`.

    A value that fails is empty. The other rows move to the front. Returns their number, and where
    the text now ends.
    """
    left = 0
    for row in rows:
        at, size = values[row, 0], values[row, 1]
        if len(text) - to >= ROOM and has_prefix(data, at, size, header):
            size = run(data, at + len(header), at + size, program, stack, text[to : to + ROOM])
            spans[row, 0], spans[row, 1] = to, max(size, 0)
            to += spans[row, 1] + 1
        else:
            rows[left], left = row, left + 1
    return left, to


@loop
def run(data: Bytes, at: int, end: int, program: Ints, stack: Ints, text: Bytes) -> int:
    """The size of the text, or `~op` for the instruction that failed; TEXT if `text` is full."""
    limit = len(text) - SLACK
    step = to = number = kept = items = passed = depth = 0
    while at <= end and to <= limit:
        instruction = program[np.uint64(step)]
        op, argument = instruction[OP], instruction[ARGUMENT]
        put_word(text, to, np.uint64(instruction[WORD]))
        to, step, is_jump = to + instruction[SIZE], step + 1, False
        if op == Op.FIXED.value and abs(argument) == 8 <= end - at:
            number, at = int(np.int64(word_at(data, at))), at + 8
        elif op == Op.FLOAT.value:
            value = np.int64(number).view(np.float64)
            if argument == 4:
                value = np.float64(np.uint32(number).view(np.float32))
            put_word(text, to + 1, np.float64(value).view(np.uint64))
            text[np.uint64(to)], to = DOUBLE, to + 9
        elif op == Op.VARINT.value:
            number, at = read_varint(data, at, end, argument != 0)
        elif op == Op.FIELD.value:
            tag, after = read_varint(data, at, end, False)
            number, is_jump = 0, tag != argument or after > end
            at = at if is_jump else after
        elif op == Op.GO.value:
            is_jump = True
        elif op == Op.EMPTY.value:
            is_jump = at == end
        elif op == Op.SWITCH.value and 0 <= number < argument:
            step += number
        elif op == Op.FIXED.value and abs(argument) <= end - at:
            size, unused = abs(argument), 64 + 8 * argument if argument < 0 else 0
            number, at = int(np.int64(word_at(data, at, size))) << unused >> unused, at + size
        elif op == Op.ITEM.value and passed != at:
            if items == 0:
                items, at = read_varint(data, at, end)
            if items < 0:  # The block's size follows.
                items, at = -max(items, -limit), read_varint(data, at, end)[1]
            is_jump, items, passed = items == 0, items - 1, at
        elif op == Op.ONCE.value and not passed >> argument & 1:
            passed |= 1 << argument
        elif op == Op.CALL.value and depth < MAX_DEPTH and 0 <= argument * number <= end - at:
            stack[depth, 0], stack[depth, 1] = end, step
            stack[depth, 2], stack[depth, 3] = items, passed
            end, items, passed = at + number if argument else end, 0, 0
            depth, is_jump = depth + 1, True
        elif op == Op.RETURN.value and (not argument or at == end):
            depth -= 1
            end, step = stack[depth, 0], stack[depth, 1]
            items, passed = stack[depth, 2], stack[depth, 3]
        elif op == Op.CONSTANT.value:
            number = argument
        elif op == Op.BIG_ENDIAN.value and 0 <= number <= end - at:
            size, number = number, -1 if number and data[at] >= 0x80 else 0
            for _ in range(size):
                if max(number, ~number) >> 55:
                    return ~int(op)
                number, at = number << 8 | byte_at(data, at), at + 1
        elif op == Op.KEEP.value:
            kept = number
        elif op == Op.INTEGER.value:
            if (number if argument > 0 else max(number, ~number)) >> abs(argument):
                return ~int(op)
            to = _put_integer(text, to, number)
        elif op == Op.STRING.value and 0 <= number <= min(end - at, (limit - to) // 6):
            to, at = _put_escaped(data, at, at + number, text, to), at + number
        elif op == Op.BASE64.value and 0 <= number <= min(end - at, (limit - to) // 2):
            to, at = _put_base64(data, at, at + number, text, to), at + number
        elif op == Op.TIME.value and _is_time(kept) and 0 <= number < 10**9:
            digits = 9
            while digits and number % 1000 == 0:
                digits, number = digits - 3, number // 1000
            to = _put_time(text, to, kept, number, digits)
            text[to], to = _Z, to + 1
        elif op == Op.TYPED_TIME.value:
            seconds, fraction = divmod(number, 10**argument)
            seconds = seconds if argument else 86_400 * min(max(number, -(2**31)), 2**31)
            if _is_time(seconds):
                to = _put_time(text, to, seconds, fraction, argument)
                to -= 0 if argument else len("T00:00:00")
            else:
                put_word(text, to - 1, np.uint64(NULL))  # Over the opening quote.
                to, is_jump = to + 3, True
        elif op == Op.CLOSE.value:
            to -= text[to - 1] == _COMMA
            text[to], to = argument, to + 1
        elif op == Op.COPY.value and end - at <= limit:
            for offset in range(end - at):
                byte = data[np.uint64(at + offset)]
                text[np.uint64(offset)] = 0 if byte == DOUBLE else byte
            return end - at
        elif op == Op.END.value and at == end:
            return int(to)
        elif op != Op.TEXT.value:
            return ~int(op)
        if is_jump:
            step = instruction[JUMP]
    return ~(Op.VARINT.value if at > end else Op.TEXT.value)


@helper
def _put_integer(text: Bytes, to: int, number: int) -> int:
    size = np.uint64(~number) + np.uint64(1) if number < 0 else np.uint64(number)
    text[to], digits, power = _MINUS, 1, np.uint64(10)
    while power <= size:
        digits, power = digits + 1, power * np.uint64(10)
    return put_digits(text, to + (number < 0), int(np.int64(size)), digits)


@helper
def _put_escaped(data: Bytes, at: int, end: int, text: Bytes, to: int) -> int:
    """Whoever reads the JSON checks that it is UTF-8."""
    for place in range(at, end):
        byte = byte_at(data, place)
        if byte >= 0x20 and byte != _QUOTE and byte != _BACKSLASH:
            text[np.uint64(to)], to = byte, to + 1
        else:
            put_word(text, to, _ESCAPE)
            text[to + 4], text[to + 5], to = _HEX[byte >> 4], _HEX[byte & 15], to + 6
    return to


@helper
def _put_base64(data: Bytes, at: int, end: int, text: Bytes, to: int) -> int:
    for start in range(at, end, 3):
        size, bits = min(end - start, 3), 0
        for offset in range(size):
            bits |= byte_at(data, start + offset) << 16 - 8 * offset
        for offset in range(4):
            text[to + offset] = _BASE64[bits >> 18 - 6 * offset & 63] if offset <= size else _EQUALS
        to += 4
    return to


@helper
def _is_time(seconds: int) -> bool:
    return -62_135_596_800 <= seconds < 253_402_300_800  # The years 1 to 9999.


@helper
def _put_time(text: Bytes, to: int, seconds: int, fraction: int, digits: int) -> int:
    # Years are counted from March of the year 0, so that a leap day comes last.
    days, clock = seconds // 86_400 + 719_468, seconds % 86_400
    century, day = (4 * days + 3) // 146_097, (4 * days + 3) % 146_097 // 4
    year, day = 100 * century + (4 * day + 3) // 1461, (4 * day + 3) % 1461 // 4
    month, day = (5 * day + 2) // 153, (5 * day + 2) % 153 // 5
    parts = year + month // 10, (month + 2) % 12 + 1, day + 1, clock // 3600, clock // 60 % 60
    for place, part in enumerate((*parts, clock % 60)):
        to = put_digits(text, to, part, 2 if place else 4)
        text[to], to = _TIME_MARKS[place], to + 1
    return put_digits(text, to, fraction, digits) - (digits == 0)
