"""The containers that library users hold, as events. No data frame library is imported."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from streamnb.errors import Refused
from streamnb.model.input.columns import Column, Columns, Events
from streamnb.model.input.values import shown


def event(x: Any) -> Mapping[str, object]:
    if isinstance(x, (dict, Mapping)):  # The first is much the quicker test.
        return x
    if hasattr(x, "to_dict"):  # A row of a data frame.
        return dict(x.to_dict())
    raise Refused("bad_shape", f"an event must map feature names to values, got {shown(x)}")


def events(table: Any) -> Events:
    """A data frame, a mapping of columns, a list of mappings, or a 2-D array."""
    if isinstance(table, Mapping):
        return _columns(list(table), table.values())
    if hasattr(table, "columns") and len(table.columns):
        return _columns(list(table.columns), (table[key] for key in table.columns))
    if isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
        return table
    # Left to itself, NumPy would turn the numbers and booleans of a mixed list into text.
    matrix = np.array(table, object) if isinstance(table, Sequence) else np.asarray(table)
    if matrix.ndim != 2:
        raise Refused(
            "bad_shape",
            f"X must be a data frame or a 2-D array with a row per event, got shape {matrix.shape}",
        )
    names = [f"x{number}" for number in range(matrix.shape[1])]
    if matrix.dtype.kind in "fiu":
        return Columns.of_matrix(names, matrix.astype(np.float64, copy=False))
    return Columns(dict(zip(names, matrix.T, strict=True)), len(matrix))


def column(name: str, values: Any, length: int | None = None) -> Column:
    """One value for each of `length` events."""
    found: Column = values if isinstance(values, list | tuple) else np.asarray(values)
    shape = found.shape if isinstance(found, np.ndarray) else (len(found),)
    if len(shape) != 1 or length not in (None, shape[0]):
        rows = "row" if length is None else f"of {length} rows"
        raise Refused("bad_shape", f"{name} must have one value for each {rows}, got shape {shape}")
    return found


def _columns(keys: list[Any], given: Iterable[Any]) -> Columns:
    # A frame made from an array has the array's column numbers, and gets the array's names.
    names = [f"x{key}" if isinstance(key, int | np.integer) else key for key in keys]
    if len(set(names)) < len(names):
        raise Refused("bad_shape", f"the columns of X must differ in name, got {shown(names)}")
    columns, length = {}, None
    for name, values in zip(names, given, strict=True):
        columns[name] = column(f"column {shown(name)} of X", values, length)
        length = len(columns[name])
    return Columns(columns, length or 0)
