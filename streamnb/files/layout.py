"""The mapping applied to a table: a dotted path names a column, as in `payment.amount`."""

from collections.abc import Sequence
from dataclasses import dataclass

from streamnb.errors import InputError
from streamnb.events.mapping import FieldMap, parse_path
from streamnb.files.chunk import Chunk, Origin
from streamnb.files.names import find, listed
from streamnb.files.options import FileOptions
from streamnb.model.input.columns import Columns
from streamnb.model.input.values import shown


def column_name(path: str) -> str:
    return ".".join(map(str, parse_path(path)))


def no_such_column(
    origin: Origin, name: str, purpose: str, names: Sequence[str], *, is_text: bool = False
) -> InputError:
    advice = f"name one with --{purpose}" if purpose in ("label", "weight") else "check [mapping]"
    if is_text:
        advice += ", or give --delimiter, --skip or --no-header if the table is misread"
    return origin.error(
        None,
        f"there is no column {shown(name)} for the {purpose}, "
        f"only {listed(filter(None, names))}; {advice}",
    )


@dataclass(frozen=True)
class Layout:
    """Each part of an event by the place of its column."""

    origin: Origin
    id: int | None
    label: int | None
    weight: int | None
    features: dict[str, int]
    passthrough: dict[str, int | None]

    def chunk(self, lines: Sequence[int], rows: Sequence[Sequence[object]]) -> Chunk:
        columns = list(zip(*rows, strict=False))
        fields = [
            {name: None if at is None else row[at] for name, at in self.passthrough.items()}
            for row in (rows if self.passthrough else ())
        ]
        return Chunk(
            self.origin,
            lines,
            Columns({name: columns[at] for name, at in self.features.items()}, len(rows)),
            ids=[None] * len(rows) if self.id is None else columns[self.id],
            labels=() if self.label is None else columns[self.label],
            weights=None if self.weight is None else columns[self.weight],
            fields=fields or None,
        )


def lay_out(
    names: Sequence[str], origin: Origin, options: FileOptions, mapping: FieldMap, *, labelled: bool
) -> Layout:
    places = {name: place for place, name in enumerate(names) if name}

    def place(name: str, needed_for: str | None = None) -> int | None:
        found = find(name, places)
        if found is not None:
            return places[found]
        if not options.header and name.isdecimal() and 1 <= int(name) <= len(names):
            return int(name) - 1
        if needed_for:
            raise no_such_column(origin, name, needed_for, names, is_text=origin.unit == "line")
        return None

    prefix = f"{column_name(mapping.features)}." if isinstance(mapping.features, str) else "."
    held = {name.removeprefix(prefix): at for name, at in places.items() if name.startswith(prefix)}
    label = place(options.label or column_name(mapping.label), "label" if labelled else None)
    weight = None
    if asked := options.weight or (mapping.weight and column_name(mapping.weight)):
        weight = place(asked, "weight" if labelled else None)
    elif held and mapping.weight_path:
        weight = place(mapping.weight_path)
    identifier = place(column_name(mapping.id))

    if isinstance(mapping.features, str):
        taken = (identifier, label, weight)
        features = {name: at for name, at in (held or places).items() if at not in taken}
    else:
        paths = {name: column_name(path) for name, path in mapping.features.items()}
        found = {name: place(path if find(path, places) else name) for name, path in paths.items()}
        features = {name: at for name, at in found.items() if at is not None}
        if labelled and (absent := [name for name in paths if name not in features]):
            raise no_such_column(origin, paths[absent[0]], f"feature {shown(absent[0])}", names)
    passthrough = {name: place(column_name(path)) for name, path in mapping.passthrough.items()}
    return Layout(origin, identifier, label, weight, features, passthrough)


def expected_names(options: FileOptions, mapping: FieldMap) -> list[str]:
    """Names that would mark a row as the header."""
    paths = mapping.features.values() if isinstance(mapping.features, dict) else ()
    return [options.label or column_name(mapping.label), *map(column_name, paths)]
