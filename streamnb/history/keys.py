"""Keys as 64-bit ids, so that a key of any length costs eight bytes and no Python object.

A key is spelled as a category is: 17, 17.0 and " 17" are one key. Its id is the SipHash-1-3 of that
spelling (Aumasson and Bernstein, 2012). The hash's key comes from STREAMNB_HISTORY_SECRET, and is
zero without it. Ids are stored, so this must never change.
"""

import os
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import numpy as np

from streamnb.errors import SettingsError
from streamnb.jit import Flags, Ints, inlined, monomorphic
from streamnb.model.input import values
from streamnb.model.input.columns import Column, DictionaryColumn
from streamnb.model.input.encoding import Refusals, apply_rule
from streamnb.model.limits import MAX_NAME_LENGTH

NO_KEY = 0
SECRET = "STREAMNB_HISTORY_SECRET"
_ODD, _MASK = 0x2545F4914F6CDD1D, 2**63 - 1
_WORTH_BULK = 16
_LONGEST_WORD = 9  # Of those that the value rules give a meaning, such as "null" and "True".
_SPACE, _DELETE, _POINT, _ZERO, _NINE = b" \x7f.09"
_Lanes = tuple[np.uint64, np.uint64, np.uint64, np.uint64]


def spelling(field: str, value: object) -> str:
    """The one spelling of a key, empty if it is missing. Unlike a category, it is never cut."""
    if type(value) is str and values.AS_WRITTEN.fullmatch(value):
        return value
    if isinstance(value, str) and len(text := value.strip()) > MAX_NAME_LENGTH:
        return text
    return values.category(field, value, declared=False) or ""


def ids_of(field: str, column: Column) -> tuple[Ints, Refusals]:
    """The id of each row's value."""
    if isinstance(column, DictionaryColumn):
        ids, faults = ids_of(field, column.values)
        rows = np.flatnonzero(np.isin(column.places, list(faults))).tolist() if faults else []
        return ids[column.places], {row: faults[int(column.places[row])] for row in rows}
    cells: Any = column.tolist() if isinstance(column, np.ndarray) else column
    kinds = set(map(type, cells))
    if kinds == {int} and max(map(abs, cells)) < 2**64:
        cells, kinds = list(map(str, cells)), {str}
    elif kinds == {str, type(None)}:
        cells, kinds = [cell or "" for cell in cells], {str}
    if kinds != {str} or len(cells) < _WORTH_BULK:
        return _by_rule(field, cells)
    ids, doubtful = _hashed(cells)
    rows = np.flatnonzero(doubtful).tolist()
    if not rows:
        return ids, {}
    ids[doubtful], faults = _by_rule(field, [cells[row] for row in rows])
    return ids, {rows[index]: fault for index, fault in faults.items()}


def ids_of_spellings(texts: Sequence[str]) -> Ints:
    return _hashed(texts)[0]


def combined(by_field: Any, places: Sequence[int]) -> Any:
    """The id, or ids, of the key of the fields at `places`. It is missing if any of them is."""
    ids = by_field[places[0]]
    for place in places[1:]:
        part = by_field[place]
        # An array wraps round by itself, and the mask has a Python integer do the same.
        ids = ((ids * _ODD + part) & _MASK) * ((ids != NO_KEY) & (part != NO_KEY))
    return ids


def secret_check() -> str:
    """What a history stores to tell whether the secret is the same; empty if there is none."""
    return _hash_key(os.environ.get(SECRET, ""))[1]


def require_secret(stored: str) -> None:
    """Under another secret no key would find its past, and nothing else would show it."""
    if stored != secret_check():
        made = "with another" if stored and secret_check() else "with a" if stored else "without a"
        raise SettingsError(
            f"the history was made {made} secret, so its keys cannot be found; "
            f"{'set' if stored else 'unset'} {SECRET} as it was then, or build the history again"
        )


@lru_cache(maxsize=1)
def _hash_key(secret: str) -> tuple[Ints, str]:
    digest = blake2b(os.fsencode(secret), digest_size=20).digest() if secret else bytes(16)
    return np.frombuffer(digest[:16], "<i8"), digest[16:].hex()


def _by_rule(field: str, cells: Sequence[object]) -> tuple[Ints, Refusals]:
    texts, places, refusals = apply_rule(lambda value: spelling(field, value), cells, "")
    return ids_of_spellings(texts)[places], refusals


def _hashed(texts: Sequence[str]) -> tuple[Ints, Flags]:
    joined = "".join(texts)
    parts = texts if joined.isascii() else [text.encode(errors="surrogatepass") for text in texts]
    sizes = np.fromiter(map(len, parts), np.int64, len(parts))
    key, doubtful = _hash_key(os.environ.get(SECRET, ""))[0], np.empty(len(sizes), np.bool_)
    _hash(joined.encode(errors="surrogatepass"), key, sizes, doubtful)
    return sizes, doubtful


@monomorphic
def _hash(data: bytes, key: Ints, ids: Ints, doubtful: Flags) -> None:
    """Turn each text's size into its id; note if the value rules might respell or refuse it."""
    end = 0
    for row in range(len(ids)):
        start, end = end, end + ids[row]
        if start == end:
            ids[row], doubtful[row] = NO_KEY, False
            continue
        has_digit = has_point = is_odd = False
        for at in range(start, end):
            has_digit |= _ZERO <= data[at] <= _NINE
            has_point |= data[at] == _POINT
            is_odd |= data[at] >= _DELETE
        is_odd |= (data[start] <= _SPACE) | (data[end - 1] <= _SPACE)
        is_odd |= has_point & (data[end - 1] == _ZERO)
        doubtful[row] = is_odd | (end - start <= (1 if has_digit else _LONGEST_WORD))
        ids[row] = _siphash(data, start, end, np.uint64(key[0]), np.uint64(key[1]))


@inlined
def _siphash(data: bytes, start: int, end: int, low: np.uint64, high: np.uint64) -> np.int64:
    a, b = low ^ np.uint64(0x736F6D6570736575), high ^ np.uint64(0x646F72616E646F6D)
    c, d = low ^ np.uint64(0x6C7967656E657261), high ^ np.uint64(0x7465646279746573)
    for first in range(start, end + 1, 8):
        word = np.uint64(0 if first + 8 <= end else (end - start) << 56)
        for at in range(first, min(first + 8, end)):
            word |= np.uint64(data[at]) << np.uint64(8 * (at - first))
        a, b, c, d = _round(a, b, c, d ^ word)
        a ^= word
    c ^= np.uint64(0xFF)
    for _ in range(3):
        a, b, c, d = _round(a, b, c, d)
    return np.int64(a ^ b ^ c ^ d)


@inlined
def _round(a: np.uint64, b: np.uint64, c: np.uint64, d: np.uint64) -> _Lanes:
    a, c = a + b, c + d
    b, d = _rotated(b, 13) ^ a, _rotated(d, 16) ^ c
    a, c = _rotated(a, 32) + d, c + b
    return a, _rotated(b, 17) ^ c, _rotated(c, 32), _rotated(d, 21) ^ a


@inlined
def _rotated(word: np.uint64, bits: int) -> np.uint64:
    return (word << np.uint64(bits)) | (word >> np.uint64(64 - bits))
