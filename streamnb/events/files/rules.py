"""The rules for names and values that every format's chunks pass through."""

import logging
from collections.abc import Callable, Mapping, Sequence

from streamnb.errors import Refused
from streamnb.events.files.cells import Cells
from streamnb.events.files.chunk import Chunk, Origin
from streamnb.events.files.names import find, folded, listed
from streamnb.events.files.options import FileOptions
from streamnb.events.mapping import FieldMap, Mapper
from streamnb.model import values
from streamnb.model.columns import Column, Columns
from streamnb.model.encoding import factorize

log = logging.getLogger(__name__)


class Rules:
    """For one pass over one file, since earlier chunks decide how later ones are read."""

    def __init__(
        self,
        options: FileOptions,
        mapping: FieldMap,
        families: Mapping[str, str],
        *,
        labelled: bool,
        only_known: bool,
    ) -> None:
        self.events = 0
        self.finds_decimal_mark = False  # Only for text whose cells are not separated by commas.
        self._labelled = labelled
        self._only_known = only_known
        self._families = families
        self._alias = Mapper(mapping).alias
        self._cells = Cells(options.decimal, families)
        self._ignored = (*options.ignore, *mapping.ignore)
        # The names that the user or the model gave, until a column turns up for each.
        self._unmet = [name for name in options.ignore if folded(name) != folded(mapping.id)]
        self._unmet += families
        self._doubtful_labels: set[str] = set()

    def apply(self, chunk: Chunk) -> Chunk:
        columns = self._named(chunk.features.columns)
        if self.finds_decimal_mark:
            self._cells.settle_decimal(columns)
        if self._labelled and not columns and not self.events:
            raise chunk.origin.error(None, "no column is left to learn from")
        features = {
            name: self._cells.convert(name, cells, chunk.lines, chunk.origin)
            for name, cells in columns.items()
        }
        labels = _each(self._label, chunk.labels, chunk) if self._labelled else ()
        weights = None
        if self._labelled and chunk.weights is not None:
            weights = _each(self._weight, chunk.weights, chunk)
        ids = [_id(cell, number) for number, cell in enumerate(chunk.ids, self.events + 1)]
        self.events += len(chunk)
        converted = Columns(features, len(chunk))
        return Chunk(chunk.origin, chunk.lines, converted, ids, labels, weights, chunk.fields)

    def finish(self, origin: Origin) -> None:
        if self._labelled and not self.events:
            raise origin.error(None, "there are no events in it")
        if self._unmet and self.events:
            log.warning("%s: there is no column for %s", origin.name, listed(self._unmet))
        for label in sorted(self._doubtful_labels):
            log.warning("%s: the label %r is read as a class, not as missing", origin.name, label)

    def _named(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        """The columns to keep, under the names that the model knows them by."""
        self._unmet = [name for name in self._unmet if find(name, columns) is None]
        ignored = {find(name, columns) for name in self._ignored}
        known = {find(name, columns): name for name in self._families if name not in columns}
        known |= {name: name for name in self._families}
        return {
            known.get(name, name): cells
            for name, cells in columns.items()
            if name not in ignored and (name in known or not self._only_known)
        }

    def _label(self, cell: object) -> object:
        if self._cells.decimal == "," and values.is_numeric(
            spelled := self._cells.with_point(cell)
        ):
            cell = spelled
        label = values.label(self._alias(cell))
        if values.is_missing(label):
            self._doubtful_labels.add(label)
        return label

    def _weight(self, cell: object) -> object:
        spelled = self._cells.with_point(cell)
        return values.weight(None if values.is_missing(spelled) else spelled)


def _each(rule: Callable[[object], object], cells: Sequence[object], chunk: Chunk) -> list[object]:
    distinct, places = factorize(cells)
    results = []
    for place, cell in enumerate(distinct):
        try:
            results.append(rule(cell))
        except Refused as refusal:
            raise chunk.origin.error(chunk.lines[places.tolist().index(place)], refusal) from None
    return [results[place] for place in places.tolist()]


def _id(cell: object, number: int) -> object:
    """An event without an id is known by its number in the file."""
    if isinstance(cell, str):
        return cell.strip() or number
    return number if values.is_missing(cell) else cell
