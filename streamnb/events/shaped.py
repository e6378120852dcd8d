"""The quick way from JSON values to the model's rows, for events of the expected shape.

The mapping and the model's features say exactly which leaves of an event matter. From them we make
nested msgspec Structs, so that decoding builds no dictionaries and skips everything else. The
Structs are then written as MessagePack, where every event has the same sequence of tokens, and a
kernel picks the numbers out: twice as fast as reading them off the objects.

This path decides nothing. Whatever it cannot decode, or finds empty, it leaves to the general one,
which applies the value rules and words the refusal.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from streamnb._jit import Bytes, Floats, Ints, inlined, kernel
from streamnb.errors import Refused
from streamnb.events.documents import doubtful_rows
from streamnb.events.mapping import Id, Mapper, Path
from streamnb.model.limits import MAX_MAGNITUDE
from streamnb.model.scoring.exact import Predictor

_Number = Annotated[float, msgspec.Meta(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
_Whole = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]
_STRUCTURE, _OTHER_LEAF = -2, -1  # What a token is, unless it is the leaf of a numeric column.
_MAX_INDEX = 256
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError)


class Decoded(NamedTuple):
    rows: Floats
    ids: list[Any]
    fields: list[Any] | None
    left_over: list[int]

    def with_rows(self, rows: list[int], other: "Decoded") -> "Decoded":
        """Fills in `rows`, in place, from another decoding of just those."""
        self.rows[rows] = other.rows
        for index, row in enumerate(rows):
            self.ids[row] = other.ids[index]
            if self.fields and other.fields:
                self.fields[row] = other.fields[index]
        return self._replace(left_over=[rows[index] for index in other.left_over])


class NoFastPath(Exception):
    """A quick way does not suit this mapping, as when one path runs through another's leaf."""


@dataclass
class _Node:
    children: dict[str | int, "_Node"] = field(default_factory=dict)
    column: int = _OTHER_LEAF
    is_id: bool = False
    is_read: bool = False  # As a Python object, as well as or instead of by the kernel.

    def place(self, path: Path) -> tuple["_Node", str]:
        """The node at `path`, made if need be, and the attributes that lead to it."""
        node, attributes = self, []
        for step in path:
            if isinstance(step, int) and node is not self:
                if step > _MAX_INDEX:
                    raise NoFastPath
                for index in range(step):
                    node.children.setdefault(index, _Node())
            node.children.setdefault(step, _Node())
            attributes.append(f"a{list(node.children).index(step)}")
            node = node.children[step]
        return node, ".".join(attributes)

    def is_list(self) -> bool:
        return list(self.children) == list(range(len(self.children)))

    def annotation(self) -> tuple[Any, object]:
        """This node's type and default."""
        is_numeric = self.column >= 0
        if not self.children:
            if is_numeric:
                return (_Number | _Whole | None if self.is_read else _Number | None), None
            return (Id | None if self.is_id else Any), None
        if is_numeric or self.is_read:
            raise NoFastPath
        fields = [(f"a{i}", *child.annotation()) for i, child in enumerate(self.children.values())]
        names = {f"a{index}": str(step) for index, step in enumerate(self.children)}
        try:
            struct = msgspec.defstruct(
                "Shape", fields, rename=names, array_like=self.is_list(), frozen=True, gc=False
            )
        except ValueError:  # A name with a quote, a backslash or a control character.
            raise NoFastPath from None
        return struct, struct()

    def tokens(self) -> Iterator[int]:
        yield _STRUCTURE if self.children else self.column
        is_list = self.is_list()
        for child in self.children.values():
            yield from () if is_list else (_STRUCTURE,)
            yield from child.tokens()


class ShapedDecoder:
    def __init__(self, mapper: Mapper, predictor: Predictor) -> None:
        self._predictor = predictor
        self._root = _Node()
        self._categories: dict[int, attrgetter[Any]] = {}
        for column, name in enumerate(predictor.features):
            path = mapper.feature_path(name)
            if path is not None and predictor.categorical[column]:
                self._categories[column] = self._reader(path)
            elif path is not None:
                node, _ = self._root.place(path)
                if node.column >= 0:
                    raise NoFastPath
                node.column = column
        self._fields = {name: self._reader(path) for name, path in mapper.passthrough.items()}
        self._id = None if mapper.id is None else self._reader(mapper.id, is_id=True)
        if self._root.is_list():
            raise NoFastPath
        shape, self._blank = self._root.annotation()
        self._decode = msgspec.json.Decoder(shape).decode
        self._pack = msgspec.msgpack.Encoder().encode
        self._tokens = np.fromiter(self._root.tokens(), np.int64)

    def decode(self, values: Sequence[bytes | None]) -> Decoded:
        events = self._events(values)
        rows = np.full((len(events), len(self._predictor.features)), np.nan)
        try:
            _pick_numbers(np.frombuffer(self._pack(events), np.uint8), self._tokens, rows)
            for column, read in self._categories.items():
                rows[:, column] = self._predictor.category_codes(column, list(map(read, events)))
        except (OverflowError, RecursionError, Refused):
            rows[:] = np.nan
        rows[doubtful_rows(values)] = np.nan
        ids = list(map(self._id, events)) if self._id else [None] * len(events)
        passed = zip(*(map(read, events) for read in self._fields.values()), strict=True)
        fields = [dict(zip(self._fields, each, strict=False)) for each in passed]
        return Decoded(rows, ids, fields if self._fields else None, empty_rows(rows))

    def _reader(self, path: Path, *, is_id: bool = False) -> "attrgetter[Any]":
        node, attributes = self._root.place(path)
        node.is_read = True
        node.is_id |= is_id
        return attrgetter(attributes)

    def _events(self, values: Sequence[Any]) -> list[object]:
        events: list[object] = []
        decoded = map(self._decode, values)
        while len(events) < len(values):
            try:
                events.extend(decoded)  # Keeps what came before an error, and goes on after it.
            except _UNDECODABLE:
                events.append(self._blank)
        return events


def empty_rows(rows: Floats) -> list[int]:
    found: list[int] = _empty_rows(rows).tolist()
    return found


@kernel
def _pick_numbers(packed: Bytes, tokens: Ints, rows: Floats) -> None:
    """`packed` is msgspec's own output, so it needs no checking."""
    at = _token(packed, 0)[0]
    for row in range(len(rows)):
        for column in tokens:
            kind = packed[at]
            if kind == 0xCB:
                if column >= 0:
                    rows[row, column] = np.int64(_big_endian(packed, at + 1, 8)).view(np.float64)
                at += 9
                continue
            end, inside = _token(packed, at)
            if column >= 0 and kind != 0xC0:
                rows[row, column] = _integer(packed, at, end)
            at = end
            while column == _OTHER_LEAF and inside:
                at, more = _token(packed, at)
                inside += more - 1


@inlined
def _token(packed: Bytes, at: int) -> tuple[int, int]:
    """Where a token ends, and how many values it holds: https://msgpack.org's table of formats."""
    kind: Any = np.int64(packed[at])
    if 0xA0 <= kind < 0xC0:
        return at + 1 + (kind & 0x1F), 0
    if 0x80 <= kind < 0xA0:
        return at + 1, (kind & 0x0F) * (2 if kind < 0x90 else 1)
    if 0xCA <= kind <= 0xD3:  # Floats, unsigned and signed integers.
        return at + 1 + (1 << (kind & 3)), 0
    if 0xD9 <= kind <= 0xDB:  # Longer strings.
        width = 1 << (kind - 0xD9)
        return at + 1 + width + int(_big_endian(packed, at + 1, width)), 0
    if 0xDC <= kind <= 0xDF:  # Longer arrays and maps.
        width = 2 << (kind & 1)
        return at + 1 + width, int(_big_endian(packed, at + 1, width)) * (2 if kind > 0xDD else 1)
    return at + 1, 0


@inlined
def _integer(packed: Bytes, at: int, end: int) -> int:
    width = end - at - 1
    if width == 0:
        return int(np.int8(packed[at]))
    unused = 64 - 8 * width if packed[at] >= 0xD0 else 0  # Shifting there and back extends a sign.
    return int(_big_endian(packed, at + 1, width) << unused >> unused)


@inlined
def _big_endian(packed: Bytes, at: int, width: int) -> np.int64:
    bits = np.int64(0)
    for byte in packed[at : at + width]:
        bits = bits << 8 | np.int64(byte)
    return np.int64(bits)


@kernel
def _empty_rows(rows: Floats) -> Ints:
    is_empty = np.ones(len(rows), np.bool_)
    for row in range(len(rows)):
        for value in rows[row]:
            if not np.isnan(value):
                is_empty[row] = False
                break
    return np.flatnonzero(is_empty)
