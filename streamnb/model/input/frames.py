"""The containers that library users hold, as events. No data frame library is imported."""

from collections.abc import Mapping, Sequence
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
    """A data frame, a list of mappings, or anything that NumPy reads as a 2-D array."""
    if hasattr(table, "columns"):
        return _frame(table)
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


def column(name: str, values: Any, length: int) -> Column:
    """One value for each of `length` events."""
    found: Column = values if isinstance(values, list | tuple) else np.asarray(values)
    shape = found.shape if isinstance(found, np.ndarray) else (len(found),)
    if shape != (length,):
        raise Refused(
            "bad_shape", f"{name} must have one value for each of {length} rows, got shape {shape}"
        )
    return found


def _frame(frame: Any) -> Columns:
    # A frame made from an array has the array's column numbers, and gets the array's names.
    names = [f"x{key}" if isinstance(key, int | np.integer) else key for key in frame.columns]
    if len(set(names)) < len(names):
        raise Refused("bad_shape", f"the columns of X must differ in name, got {shown(names)}")
    arrays = (np.asarray(frame[key]) for key in frame.columns)
    return Columns(dict(zip(names, arrays, strict=True)), len(frame))
