"""The mapping applied to a file, which finds each event's id, label, weight and features.

In a table a dotted path names a column, as in `payment.amount`. JSON Lines and nested Parquet hold
documents, which go through the topics' own mapper.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from functools import reduce
from itertools import chain, count
from typing import Any

from msgspec.structs import replace

from streamnb.errors import InputError, Refused
from streamnb.events.documents import parse_json
from streamnb.events.mapping import FLAT, NATIVE, Event, FieldMap, Mapper, escaped, parse_path
from streamnb.events.mapping import find as at_path
from streamnb.files.chunk import Chunk, Origin, rows_per_chunk
from streamnb.files.names import find, listed
from streamnb.files.options import Request
from streamnb.model.input.values import as_category, is_missing, shown

_ONE_A_LINE = "each line must hold one event (`jq -c '.[]'` turns an array into lines)"
_REPLACES = "this event came before; keep each id's last record, without replaces"


class Layout:
    """Each part of an event by its column's place among `names`. `typed` ones hold categories."""

    def __init__(
        self, names: Sequence[str], origin: Origin, request: Request, typed: Set[int] = frozenset()
    ) -> None:
        self._origin, self._typed, mapping = origin, typed, request.mapping
        places = {name: place for place, name in enumerate(names) if name}

        def place(name: str, needed_for: str | None = None) -> int | None:
            if (found := find(name, places)) is not None:
                return places[found]
            if not request.header and name.isdecimal() and 1 <= int(name) <= len(names):
                return int(name) - 1
            if needed_for and request.labelled:
                raise _no_such_column(origin, name, needed_for, names)
            return None

        prefix = f"{_column(mapping.features)}." if isinstance(mapping.features, str) else "."
        held = {it.removeprefix(prefix): at for it, at in places.items() if it.startswith(prefix)}
        origin.holder = str(mapping.features) if held else FLAT
        self._id = place(_column(_id_path(request, places)))
        self._label = place(request.label or _column(mapping.label), "label")
        if asked := request.weight or (mapping.weight and _column(mapping.weight)):
            self._weight = place(asked, "weight")
        else:
            self._weight = place(mapping.weight_path) if held and mapping.weight_path else None
        self._passthrough = {name: place(_column(it)) for name, it in mapping.passthrough.items()}

        self._features: dict[str, list[int]] = {}  # Of several places, the first value counts.
        for name, paths in mapping.paths.items():
            columns = [column for column in map(_column, paths) if find(column, places)] or [name]
            if found := [at for at in map(place, columns) if at is not None]:
                self._features[name] = found
            elif request.labelled:
                raise _no_such_column(origin, _column(paths[0]), f"feature {shown(name)}", names)
        if isinstance(mapping.features, str):
            taken = {self._id, self._label, self._weight, *chain(*self._features.values())}
            others = {name: [at] for name, at in (held or places).items() if at not in taken}
            self._features = others | self._features

    def chunk(self, lines: Sequence[int], rows: Sequence[Sequence[object]]) -> Chunk:
        columns: list[Sequence[object]] = list(zip(*rows, strict=False))
        features = {}
        for name, places in self._features.items():
            cells = reduce(_first_present, [columns[at] for at in places])
            features[name] = [*map(as_category, cells)] if self._typed >= set(places) else cells
        fields = [
            {name: None if at is None else row[at] for name, at in self._passthrough.items()}
            for row in (rows if self._passthrough else ())
        ]
        parts = [() if at is None else columns[at] for at in (self._id, self._label, self._weight)]
        return Chunk.of(self._origin, features, [lines, *parts, fields])


def json_chunks(
    batches: Iterable[Iterable[str]], origin: Origin, request: Request
) -> Iterator[Chunk]:
    numbers = count(1)

    def parsed(lines: Iterable[str]) -> Iterator[tuple[int, object]]:
        for line, number in zip(lines, numbers, strict=False):
            if number > (request.skip or 0) and line.strip():
                try:
                    if not isinstance(document := parse_json(line.encode()), dict):
                        raise Refused("bad_shape", "this is not a JSON object")
                except Refused as refusal:
                    raise origin.error(number, f"{refusal}; {_ONE_A_LINE}") from None
                yield number, document

    return document_chunks(map(parsed, batches), origin, request)


def document_chunks(
    batches: Iterable[Iterable[tuple[int, Any]]], origin: Origin, request: Request
) -> Iterator[Chunk]:
    """No chunk spans two batches. The events above a bad one are handed on before its error."""
    mapper = None
    for documents in batches:
        events: list[tuple[int, Event]] = []
        names: dict[str, object] = {}
        failure = None
        try:
            for line, document in documents:
                mapper = mapper or _mapper(document, origin, request)
                is_native = request.labelled and mapper.holder == NATIVE.holder
                if is_native and document.get("replaces") is not None:
                    raise Refused("bad_label", _REPLACES)
                events.append((line, mapper.event(document)))
                names |= events[-1][1].features
                if len(events) >= rows_per_chunk(len(names)):
                    yield _chunk(origin, events, names)
                    events, names = [], {}
        except (Refused, InputError) as error:
            failure = origin.error(line, error) if isinstance(error, Refused) else error
        if events:
            yield _chunk(origin, events, names)
        if failure:
            raise failure


def _chunk(origin: Origin, numbered: Sequence[tuple[int, Event]], names: Iterable[str]) -> Chunk:
    lines, events = zip(*numbered, strict=True)
    columns = {name: [event.features.get(name) for event in events] for name in names}
    parts = zip(*((it.id, it.label, it.weight, it.fields) for it in events), strict=True)
    return Chunk.of(origin, columns, [lines, *parts])


def _mapper(first: object, origin: Origin, request: Request) -> Mapper:
    """The first document shows whether the events are flat, and how their keys are spelled."""
    assert isinstance(first, dict)

    def path(name: str) -> str:
        key = find(name, first)
        return escaped(key) if key else name

    mapping, label = request.mapping, request.label or request.mapping.label
    holder = mapping.features
    if holder == FieldMap().features:
        key = find(str(holder), first)
        holder = path(key) if key and isinstance(first[key], dict) else FLAT
    weight = request.weight or (mapping.weight if holder == FLAT else mapping.weight_path)
    origin.holder, origin.label = str(holder), path(label)
    named: dict[str, Any] = {name: tuple(map(path, it)) for name, it in mapping.paths.items()}
    # As in a table, events to score may have the features' own names.
    for feature, paths in () if request.labelled else named.items():
        if not any(find(str(parse_path(it)[0]), first) for it in paths):
            own = escaped(feature), f"features.{escaped(feature)}"
            named[feature] += tuple(it for it in own if at_path(first, parse_path(it)) is not None)
    mapper = Mapper(
        replace(
            mapping,
            id=path(_id_path(request, first)),
            id_from_key=False,
            label=path(label),
            weight=weight and path(weight),
            features=holder,
            named=named,
            aliases={},  # The reader applies them, to every format.
        )
    )
    event = mapper.event(first)
    needed = None if request.default_label else label  # Then only some rows need have one.
    for purpose, name in (("label", needed), ("weight", request.weight)):
        if request.labelled and name and getattr(event, purpose) is None and not find(name, first):
            raise _no_such_column(origin, name, purpose, list(first))
    return mapper


def _id_path(request: Request, names: Collection[str]) -> str:
    """Events to score may have a plain `id`, though the model was trained with another."""
    starts, path = {it.partition(".")[0] for it in names}, request.mapping.id
    is_plain = find("id", names) and not (request.labelled or "id" in request.families)
    return "id" if is_plain and not find(_column(path).partition(".")[0], starts) else path


def expected_names(request: Request) -> list[str]:
    """Names that would mark a row as the header."""
    paths = map(_column, chain(*request.mapping.paths.values()))
    return [request.label or _column(request.mapping.label), *paths, *request.families]


def _no_such_column(origin: Origin, name: str, purpose: str, names: Sequence[str]) -> InputError:
    advice = f"name one with --{purpose}" if purpose in ("label", "weight") else "check [mapping]"
    if origin.delimiter:
        advice += ", or give --delimiter, --skip or --no-header if the table is misread"
    absent = f"there is no column {shown(name)} for the {purpose}"
    return origin.error(None, f"{absent}, only {listed(filter(None, names))}; {advice}")


def _column(path: str) -> str:
    return ".".join(map(str, parse_path(path)))


def _first_present(first: Sequence[object], second: Sequence[object]) -> Sequence[object]:
    return [b if is_missing(a) else a for a, b in zip(first, second, strict=True)]
