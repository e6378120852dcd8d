"""Consecutive events of one file, with where each came from."""

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from streamnb.errors import InputError, Refused
from streamnb.jit import Flags, Floats
from streamnb.model.engine import Engine
from streamnb.model.input.columns import Column, Columns, pick, take
from streamnb.model.input.values import Category
from streamnb.terminal import printable

MOST_ROWS, MOST_CELLS = 8192, 2**18
log = logging.getLogger(__name__)


def rows_per_chunk(width: int) -> int:
    return min(MOST_ROWS, max(MOST_CELLS // max(width, 1), 1))


@dataclass
class Origin:
    """A file that is being read: its name for messages, and what its format's reader has found."""

    name: str
    unit: str = "line"  # Parquet has rows.
    delimiter: str | None = None  # Only CSV and its relatives have one.
    share_read: float | None = None
    order: str | None = None  # Of day and month in its dates.
    ignored: frozenset[str] = frozenset()  # Columns, as it spells them.
    has_ids: bool = False  # Or else its events are known by their numbers.
    holder: str = "."  # The path of its features' object, as a mapping would give it.
    label: str | None = None  # And that of its label, if it holds documents.

    def error(self, line: int | None, cause: object) -> InputError:
        return InputError(f"{self._at(line)}: {cause}")

    def warn(self, line: int | None, doubt: str) -> None:
        log.warning("%s: %s", printable(self._at(line)), doubt)

    def _at(self, line: int | None) -> str:
        return self.name if line is None else f"{self.name}, {self.unit} {line}"


@dataclass(frozen=True)
class Chunk:
    """Each part after `lines` has an item for each event, or is empty if no event has one."""

    origin: Origin
    features: Columns
    lines: Sequence[int]
    ids: Sequence[object]
    labels: Sequence[object]
    weights: Sequence[object]
    fields: Sequence[dict[str, object] | None]
    replaces: Sequence[tuple[object, float] | None] = ()  # As `Engine.learn` takes them.

    @classmethod
    def of(cls, origin: Origin, features: Mapping[str, Column], parts: list[Any]) -> "Chunk":
        """Of `parts` in which None stands for an item that an event lacks."""
        parts = [() if part.count(None) == len(part) else part for part in parts]
        return cls(origin, Columns(features, len(parts[0])), *parts)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice) -> "Chunk":
        return self._picked(self.features[rows], lambda part: part[rows])

    def only(self, is_kept: Flags) -> "Chunk":
        rows = np.flatnonzero(is_kept)
        return self._picked(cast(Columns, take(self.features, rows)), lambda part: pick(part, rows))

    def without(self, names: Container[str]) -> "Chunk":
        kept = {name: it for name, it in self.features.columns.items() if name not in names}
        return replace(self, features=Columns(kept, len(self)))

    @property
    def amounts(self) -> Floats:
        """Each event's weight."""
        return np.array([1 if it is None else it for it in self.weights or [1] * len(self)], float)

    @property
    def parts(self) -> list[Any]:
        return [self.lines, self.ids, self.labels, self.weights, self.fields, self.replaces]

    def _picked(self, features: Columns, choose: Callable[[Any], Any]) -> "Chunk":
        return Chunk(self.origin, features, *(part and choose(part) for part in self.parts))

    def rows(self) -> list[dict[str, object]]:
        """Each event's features for JSON. They teach a model exactly what `features` does."""
        rows: list[dict[str, object]] = [{} for _ in self.lines]
        for name, column in self.features.columns.items():
            cells = column.tolist() if isinstance(column, np.ndarray) else column
            for row, cell in zip(rows, cells, strict=True):
                if cell is not None and cell == cell and cell != "":
                    row[name] = str(cell) if isinstance(cell, Category) else cell
        return rows

    def teach(self, engine: Engine) -> None:
        weights, replaces = self.weights or None, self.replaces or None
        self.raise_first(engine.learn(self.features, self.labels, weights, replaces))

    def raise_first(self, refusals: Mapping[int, Refused]) -> None:
        """Stop at the first row that the model refused, if it refused any."""
        if refusals:
            row = min(refusals)
            cause = str(refusals[row])
            if self.labels and refusals[row].reason == "not_a_number":
                cause += "; or give --ignore NAME, or for codes --features NAME=categorical"
            raise self.origin.error(self.lines[row], cause)
