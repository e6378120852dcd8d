"""A batch of events, as rows or as columns. The model learns the same from either."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray


class DictionaryColumn(Sequence[object]):
    """Row r holds `values[places[r]]`, so the value rules run once for each distinct value."""

    __slots__ = ("places", "values")
    # A decoder's subclass may know the number that each row spells: NaN for null, and infinity
    # where only the value itself can tell.
    numbers: NDArray[np.float64] | None = None

    def __init__(self, values: Sequence[object], places: NDArray[np.int64]) -> None:
        self.values, self.places = values, places

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: Any) -> Any:
        places = self.places[rows]
        return DictionaryColumn(self.values, places) if places.ndim else self.values[places]


Column: TypeAlias = NDArray[Any] | Sequence[object]


class Columns:
    """Events by feature. A float64 array has NaN for missing; any other column holds raw values."""

    __slots__ = ("columns", "length", "matrix")

    def __init__(self, columns: Mapping[str, Column], length: int) -> None:
        for name, column in columns.items():
            if len(column) != length:
                raise ValueError(f"column {name!r} has {len(column)} rows, expected {length}")
        self.columns, self.length = columns, length
        self.matrix: NDArray[np.float64] | None = None

    @classmethod
    def of_matrix(cls, names: Sequence[str], matrix: NDArray[np.float64]) -> "Columns":
        """Columns that remember they lie side by side, which saves copying them."""
        columns = cls(dict(zip(names, matrix.T, strict=True)), len(matrix))
        columns.matrix = matrix
        return columns

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice) -> "Columns":
        if rows.indices(self.length) == (0, self.length, 1):
            return self
        if self.matrix is not None:
            return Columns.of_matrix(list(self.columns), self.matrix[rows])
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Columns(columns, len(range(self.length)[rows]))


Events: TypeAlias = Sequence[Mapping[str, object]] | Columns


def pick(column: Column, rows: NDArray[np.int64]) -> Column:
    """The values at `rows`."""
    if isinstance(column, np.ndarray | DictionaryColumn):
        return column[rows]
    return [column[row] for row in rows.tolist()]


def take(events: Events, rows: NDArray[np.int64]) -> Events:
    """The events at `rows`."""
    if not isinstance(events, Columns):
        return [events[row] for row in rows.tolist()]
    if events.matrix is not None:
        return Columns.of_matrix(list(events.columns), events.matrix[rows])
    return Columns({name: pick(each, rows) for name, each in events.columns.items()}, len(rows))
