"""The rules for names, labels and weights that every format's chunks pass through."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from streamnb.errors import Refused
from streamnb.events.mapping import Mapper
from streamnb.files.cells import Cells, FindOrder
from streamnb.files.chunk import Chunk, Origin
from streamnb.files.names import find, folded, listed
from streamnb.files.options import Request
from streamnb.model.input import values
from streamnb.model.input.columns import Column, Columns
from streamnb.model.input.encoding import apply_rule
from streamnb.model.input.values import shown
from streamnb.model.limits import MAX_CLASSES, MAX_FEATURES

_IF_MEANT = "or name every class in --classes if that is meant"


class Rules:
    """For one pass over one file, since earlier chunks decide how later ones are read."""

    def __init__(self, origin: Origin, request: Request, find_order: FindOrder) -> None:
        self.events, self._has_labels = 0, False
        self._origin, self._request, mapping = origin, request, request.mapping
        self._cells, self._alias = Cells(origin, request, find_order), Mapper(mapping).alias
        # The declared classes, and those that aliases lead to, are meant as they are spelled.
        self._meant = {*request.classes, *map(values.label, mapping.aliases.values())}
        self._by_look: dict[str, str] = {}
        no_features = {folded(mapping.id), folded(request.label or mapping.label)}
        ignored = [name for name in request.ignore if folded(name) not in no_features]
        # The names that the user or the model gave, until a column turns up for each.
        self._unmet = [*ignored, *request.families]

    def apply(self, chunk: Chunk) -> Chunk:
        columns, labelled = self._named(chunk.features.columns), self._request.labelled
        if labelled and not columns and not self.events:
            raise self._origin.error(None, "no column is left to learn from")
        if self._origin.delimiter:  # A table's first chunk has every column.
            self._cells.settle_decimal(columns)
            self._check_names()
            if len(columns) > MAX_FEATURES:
                limit = f"a model holds at most {MAX_FEATURES} features"
                cause = f"{limit}, and the table has {len(columns)}"
                raise self._origin.error(
                    None, f"{cause}; list those to learn in [mapping.features]"
                )
        features = {name: self._feature(name, cells, chunk) for name, cells in columns.items()}
        nothing, first = [None] * len(chunk), self.events + 1
        self.events += len(chunk)
        self._origin.has_ids |= bool(chunk.ids)
        self._has_labels |= bool(chunk.labels)
        return replace(
            chunk,
            features=Columns(features, len(chunk)),
            ids=[self._id(cell, number) for number, cell in enumerate(chunk.ids or nothing, first)],
            labels=_each(self._label, chunk.labels or nothing, chunk) if labelled else (),
            weights=_each(self._weight, chunk.weights, chunk) if labelled else (),
        )

    def finish(self) -> None:
        if self.events:
            self._check_names()
            if self._request.labelled and not self._has_labels:
                name = shown(self._request.label or self._request.mapping.label)
                raise self._origin.error(None, f"no row has a label in {name}; check --label")
            if self._unmet:
                self._origin.warn(None, f"there is no column for {listed(self._unmet)}")
        elif self._request.labelled:
            raise self._origin.error(None, "there are no events in it")

    def _check_names(self) -> None:
        if absent := [
            it for it in self._unmet if self._request.labelled or it in self._request.raw
        ]:
            advice = "check the spelling in --ignore, --features, --time-formats and [history]"
            raise self._origin.error(None, f"there is no column for {listed(absent)}; {advice}")

    def _named(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        """The columns to keep, under the names that the model knows them by."""
        self._unmet = [name for name in self._unmet if find(name, columns) is None]
        request = self._request
        # As on a topic, the mapping ignores no feature that it names, but for the labels' time.
        named = request.mapping.paths.keys() - {request.mapping.label_time}
        names = {*request.mapping.ignore} - named | {*request.ignore}
        ignored = {it for name in names if (it := find(name, columns)) is not None}
        self._origin.ignored |= ignored
        known = {find(name, columns): name for name in request.families if name not in columns}
        known |= {name: name for name in request.families}
        return {
            known.get(name, name): cells
            for name, cells in columns.items()
            if name not in ignored and (name in known or not request.only_known)
        }

    def _feature(self, name: str, cells: Column, chunk: Chunk) -> Column:
        column = self._cells.convert(name, cells, chunk.lines)
        if self._origin.delimiter and not isinstance(column, np.ndarray):
            spellings: dict[object, str] = {
                cell: type(cell)(_respelled(cell)) for cell in set(column) if isinstance(cell, str)
            }
            return [spellings.get(cell, cell) for cell in column]
        return column

    def _id(self, cell: object, number: int) -> object:
        """An event without an id is known by its number in the file."""
        cell = cell.strip() or None if isinstance(cell, str) else cell
        if cell is None or cell != cell:
            return f"{prefix}{number}" if (prefix := self._request.id_prefix) else number
        return cell

    def _label(self, cell: object) -> str:
        """A cell's class. One that is probably not meant as a class of its own is refused."""
        spelled = self._cells.with_point(cell) if self._cells.decimal == "," else None
        if not values.is_numeric(spelled):
            spelled = _respelled(str(cell)) if self._origin.delimiter else cell
        aliased = self._alias(cell)  # An alias may be for either spelling.
        given = self._alias(spelled) if aliased is cell else aliased
        is_blank = values.is_missing(given) or given == "NA"
        if is_blank and values.spelling(given) not in self._meant:
            given = self._request.default_label
        if given is None:
            cause = f"the label is missing, got {shown(cell)}; remove the row"
            raise Refused("missing_label", f"{cause}, give --default-label, {_IF_MEANT}")
        label = values.label(given)
        look = values.look(label)
        if len(self._by_look) < MAX_CLASSES:
            self._by_look.setdefault(look, label)
        if (other := self._by_look.get(look, label)) != label and {label, other} - self._meant:
            cause = f"the labels {shown(other)} and {shown(label)} would be two classes"
            raise Refused("bad_label", f"{cause}; merge them in [mapping.aliases], {_IF_MEANT}")
        return label

    def _weight(self, cell: object) -> float:
        spelled = self._cells.with_point(cell)
        return values.weight(None if values.is_missing(spelled) else spelled)


def _each(rule: Callable[[object], object], cells: Sequence[object], chunk: Chunk) -> list[object]:
    results, places, refusals = apply_rule(rule, cells, None)
    chunk.raise_first(refusals)
    return [results[place] for place in places.tolist()]


def _respelled(cell: str) -> str:
    """As a JSON event would have it: spreadsheets write TRUE, and macOS may split off accents."""
    lower = cell.strip().lower()
    return lower if lower in ("true", "false") else unicodedata.normalize("NFC", cell.strip())
