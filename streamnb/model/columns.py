"""A batch of events, as rows or as columns. The model learns the same from either."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

Column: TypeAlias = NDArray[Any] | Sequence[object]


class Columns:
    """Events by feature. A float64 array has NaN for missing; any other column holds raw values."""

    __slots__ = ("columns", "length")

    def __init__(self, columns: Mapping[str, Column], length: int) -> None:
        for name, column in columns.items():
            if len(column) != length:
                raise ValueError(f"column {name!r} has {len(column)} rows, expected {length}")
        self.columns = columns
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice) -> "Columns":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Columns(columns, len(range(self.length)[rows]))


Events: TypeAlias = Sequence[Mapping[str, object]] | Columns
