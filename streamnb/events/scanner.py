"""The fast way from JSON values to columns: one compiled pass, and no object for an event.

It refuses nothing. A value that is malformed, or in any way doubtful, does not fit, and is left to
the general way, which reads it or words the refusal.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache, reduce
from itertools import chain, product
from typing import Any, NamedTuple

import msgspec
import numpy as np

from streamnb.events import grammar
from streamnb.events.connect import converter
from streamnb.events.documents import MAX_RECORD_BYTES
from streamnb.events.grammar import CHILD, COLUMN, IS_MIXED, LAST_ROW, NAME, NONE, PARENT, SIZE_BITS
from streamnb.events.lines import NOTHING, Pieces, lines_of, unmarked
from streamnb.events.mapping import FirstOf, Path
from streamnb.jit import Bytes, Flags, Floats, Ints
from streamnb.model.input.columns import DictionaryColumn
from streamnb.model.limits import MAX_FEATURES

_decode_lines = msgspec.json.Decoder().decode_lines
_MOST_NEW_NAME_BYTES = 2**20
_SCHEMA: Path = ("schema",)


class ScannedColumn(DictionaryColumn):
    """Values that are decoded only when asked for, each distinct spelling once.

    A span of -n stands for `others[n - 1]`, a value that the general way read.
    """

    def __init__(self, text: Bytes, spans: Ints, others: Sequence[object], numbers: Any) -> None:
        self._text, self._spans, self._others, self.numbers = text, spans, others, numbers

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, rows: Any) -> Any:
        spans = self._spans[rows]
        if not spans.ndim:
            return self.values[self.places[rows]]
        numbers = self.numbers[rows] if type(rows) is slice and self.numbers is not None else None
        return ScannedColumn(self._text, spans, self._others, numbers)

    values = property(lambda self: self._distinct[0])
    places = property(lambda self: self._distinct[1])

    @cached_property
    def _distinct(self) -> tuple[list[object], Ints]:
        keys = np.zeros((len(self), 3), np.int64)
        keys[:, NAME] = np.maximum(self._spans, 0)
        firsts = _indexed(self._text, keys, len(keys))[1]
        is_first = firsts == np.arange(len(self))
        values = _values(self._text, keys[is_first, NAME])
        places = is_first.cumsum()[firsts] - 1
        others = np.flatnonzero(self._spans < 0)
        places[others] = len(values) + np.arange(len(others))
        return values + [self._others[~span] for span in self._spans[others].tolist()], places


class Scan(NamedTuple):
    """By row and column. The last column is empty, and stands for every path that never came."""

    text: Bytes
    fits: Flags
    spans: Ints
    numbers: Floats  # As `DictionaryColumn.numbers`.
    is_mixed: list[int]  # By column: whether its numbers leave something out, such as text.
    columns: dict[Path, int]  # By path, with indexes as text.
    members: list[str]  # The names that came in the object at `members_of`.

    def place(self, path: Path | None) -> int:
        return -1 if path is None else self.columns.get(_as_text(path), -1)

    def only(self, rows: Ints) -> "Scan":
        return self._replace(spans=self.spans.take(rows, 0), numbers=self.numbers.take(rows, 0))

    def with_first_of(self, paths: FirstOf) -> "Scan":
        """With a column that has, for each row, the first of `paths` that is present."""
        places, end = np.array([*map(self.place, paths)]), len(self.is_mixed) - 1
        chosen = np.arange(len(self.spans)), places[(self.spans[:, places] > 0).argmax(axis=1)]
        return self._replace(
            spans=np.insert(self.spans, end, self.spans[chosen], axis=1),
            numbers=np.insert(self.numbers, end, self.numbers[chosen], axis=1),
            is_mixed=[*self.is_mixed[:end], max(self.is_mixed[at] for at in places), 0],
            columns=self.columns | {_as_text(paths): end},
        )

    def column(
        self, path: Path | None, others: Sequence[object] = (), numbers: Floats | None = None
    ) -> ScannedColumn:
        return ScannedColumn(self.text, self.spans[:, self.place(path)], others, numbers)

    def values(self, path: Path | None) -> list[Any]:
        return _decode_lines(self.lines(path).data)

    def lines(self, path: Path | None) -> Bytes:
        """Each value as it was written, and a newline."""
        return unmarked(lines_of(np.maximum(self.spans[:, self.place(path)], 0), self.text))

    def objects(self, paths: Mapping[str, Path]) -> Bytes:
        """A line for each row: an object of those values that it has, by these names."""
        pieces, names = Pieces(self.text), [*map(msgspec.json.encode, paths)]
        first, later = (pieces.texts(*(it % name for name in names)) for it in (b"%s:", b",%s:"))
        values = self.spans[:, [*map(self.place, paths.values())]]
        is_present = values > 0
        pairs = np.stack([np.where(is_present.cumsum(axis=1) > 1, later, first), values], axis=2)
        pairs[~is_present] = NOTHING
        start, end = pieces.texts(b"{", b"}")
        members = pairs.reshape(len(values), 2 * len(names))
        return unmarked(pieces.lines(len(values), [start, members, end])[0])

    def starts_with(self, path: Path | None, marks: bytes) -> Flags:
        """Which rows have a value whose first byte is one of `marks`, as `{` for an object."""
        return _is_among(marks).take(self.text.take(self.spans[:, self.place(path)] >> SIZE_BITS))


class Scanner:
    """Finds `paths`, and every member of the object at `members_of`. For one thread at a time."""

    def __init__(self, paths: Iterable[Path], members_of: Path | None = None) -> None:
        paths = list(paths)
        self._choices = [path for path in paths if isinstance(path, FirstOf)]
        plain = [path for path in paths if not isinstance(path, FirstOf)]
        self._wanted = [*chain(*self._choices), *plain, members_of or ()]
        self._in_payload = {_as_text(it) for it in self._wanted if it[:1] == ("payload",)}
        self._wanted[:0] = [_SCHEMA] if self._in_payload else []
        self._members_of = members_of
        self._forget()

    def _forget(self) -> None:
        """Know only the wanted paths."""
        self._paths: list[Path] = [()]
        self._nodes: dict[Path, int] = {(): 0}
        self._names, self._columns = b"\0", [0]
        keys = set()
        for path in self._wanted:
            parent = 0
            for step in path:
                child = self._node((*self._paths[parent], str(step)))
                keys.add((parent, str(step), child))
                if isinstance(step, int) and step < MAX_RECORD_BYTES:
                    keys.add((parent + (step + 1 << grammar.INDEX_BITS), "", child))
                parent = child
        self._open = NONE if self._members_of is None else parent
        self._count = len(keys)
        self._keys = np.empty((len(keys) + 2 * MAX_FEATURES, 3), np.int64)
        for row, (parent, name, child) in enumerate(keys):
            self._keys[row] = parent, self._kept(msgspec.json.encode(name)[1:-1]), child
        text = np.frombuffer(self._names + bytes(grammar.PADDING), np.uint8).copy()
        self._most_names = len(self._names) + _MOST_NEW_NAME_BYTES
        self._table = _indexed(text, self._keys[: self._count], len(self._keys))[0]

    def scan(self, data: Bytes, values: Ints, has_doubles: bool = False) -> Scan:
        """`values` holds the start and size of each in `data`, with bytes between."""
        if self._count == len(self._keys) or len(self._names) > self._most_names:
            self._forget()
        sizes = np.where(values[:, 1] > MAX_RECORD_BYTES, 0, np.maximum(values[:, 1], 0))
        first, last = values[:, 0].min(initial=len(data)), (values[:, 0] + sizes).max(initial=0)
        while True:
            names, padding = np.frombuffer(self._names, np.uint8), np.zeros(grammar.PADDING, "u1")
            text = np.concatenate([names, data[first:last], padding])
            starts = values[:, 0] + (len(names) - first)
            text[np.minimum(starts + sizes, len(text) - 1)] = 0
            scan = self._attempt(text, (starts << SIZE_BITS) + sizes, has_doubles)
            if scan is not None:
                scan = self._opened(scan) if _SCHEMA in scan.columns else scan
                return reduce(Scan.with_first_of, self._choices, scan)

    def _attempt(self, text: Bytes, values: Ints, has_doubles: bool) -> Scan | None:
        """One pass of the kernel. None if it must be repeated, with a new name or a new column."""
        columns, known = self._columns, self._count
        # Finding every name must not make a few values in each event into a vast table.
        is_vast = self._open != NONE and is_sparse(len(values), len(columns), len(text))
        columns = [] if is_vast else columns
        nodes = np.full((len(self._paths), 3), NONE)
        nodes[:, IS_MIXED] = 0
        nodes[columns, COLUMN] = range(len(columns))
        shape, fits = (len(values), len(columns) + 1), np.zeros(len(values), np.bool_)
        spans, numbers = np.zeros(shape, np.int64), np.full(shape, np.nan)
        tree = self._table, self._keys, known, self._open, nodes
        scratch = np.zeros(grammar.SCRATCH, np.int64)
        self._count = grammar.scan(text, values, has_doubles, *tree, spans, numbers, fits, scratch)
        if self._count > known:
            self._learn(text, self._keys[known : self._count])
            return None
        seen = {0, *np.flatnonzero(nodes[:, LAST_ROW] != NONE).tolist()}
        kept = seen.union(self._columns)
        before, self._columns = self._columns, sorted(kept if len(kept) < 2 * len(seen) else seen)
        if self._columns != before and not seen.issubset(columns):
            return None
        fits &= not is_vast
        if len(misfits := (~fits).nonzero()[0]):
            spans[misfits], numbers[misfits] = 0, np.nan
        places = {self._paths[node]: place for place, node in enumerate(columns)}
        members = [str(it[-1]) for it in places if it and self._nodes[it[:-1]] == self._open]
        is_mixed = [*nodes[columns, IS_MIXED].tolist(), 0]
        return Scan(text, fits, spans, numbers, is_mixed, places, members)

    def _opened(self, scan: Scan) -> Scan:
        """With the logical types of Kafka Connect's envelopes decoded."""
        schemas, pieces = scan.column(_SCHEMA), Pieces(scan.text)
        paths = self._in_payload.union(
            path for path in scan.columns if path and self._nodes[path[:-1]] == self._open
        )
        for (kind, schema), path in product(enumerate(schemas.values), paths):
            if path in scan.columns and (convert := converter(schema, path[1:])):
                place = scan.columns[path]
                rows = np.flatnonzero((schemas.places == kind) & (scan.spans[:, place] > 0))
                values = [*map(convert, _values(scan.text, scan.spans[rows, place]))]
                scan.spans[rows, place] = pieces.values(values) * [it is not None for it in values]
                scan.numbers[rows, place] = [*map(plain_number, values)]
                scan.is_mixed[place] |= any(np.isinf(scan.numbers[rows, place]))
        return scan._replace(text=pieces.text())

    def _learn(self, text: Bytes, keys: Ints) -> None:
        for key in keys:
            start, size = divmod(key[NAME], 2**SIZE_BITS)
            spelling = text[start : start + size].tobytes()
            path = (*self._paths[key[PARENT]], msgspec.json.decode(b'"%s"' % spelling))
            is_member = key[PARENT] == self._open
            key[CHILD] = self._node(path) if is_member else self._nodes.get(path, NONE)
            key[NAME] = self._kept(spelling)

    def _node(self, path: Path) -> int:
        if path not in self._nodes:
            self._nodes[path] = len(self._paths)
            self._paths.append(path)
        return self._nodes[path]

    def _kept(self, spelling: bytes) -> int:
        span = (len(self._names) << SIZE_BITS) + len(spelling)
        self._names += spelling
        return span


def plain_number(value: Any) -> float:
    """What `Scan.numbers` would hold for a value that needs nothing else; otherwise infinity."""
    if type(value) in (float, int) and not abs(value) >= 2**53:
        return float(value)
    return np.nan if value is None else np.inf


def is_sparse(rows: int, columns: int, size: int) -> bool:
    """Whether a table would be mostly empty, and large, for events of `size` bytes in all."""
    return rows * columns > 2**16 + size


@lru_cache(2 * MAX_FEATURES)
def _as_text(path: Path) -> Path:
    return tuple(map(str, path))


@cache
def _is_among(marks: bytes) -> Flags:
    return np.isin(np.arange(256), list(marks))


def _values(text: Bytes, spans: Ints) -> list[object]:
    return _decode_lines(unmarked(lines_of(spans, text)).data)


def _indexed(text: Bytes, keys: Ints, room: int) -> tuple[Ints, Ints]:
    table, firsts = np.full(2 << room.bit_length(), NONE), np.empty(len(keys), np.int64)
    grammar.index(text, table, keys, firsts)
    return table, firsts
