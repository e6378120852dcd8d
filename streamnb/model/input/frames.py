"""The containers that library users hold, as events. Narwhals reads every kind of data frame."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_pyarrow
from narwhals.exceptions import DuplicateError
from numpy.typing import NDArray

from streamnb.errors import Refused
from streamnb.model.input.columns import Column, Columns, DictionaryColumn, Events
from streamnb.model.input.values import as_category, shown
from streamnb.model.limits import MAX_FEATURES


def event(x: Any) -> Mapping[str, object]:
    if isinstance(x, (dict, Mapping)):  # The first is much the quicker test.
        return x
    if hasattr(x, "to_dict"):  # A row of a data frame.
        return {column_name(key): value for key, value in x.to_dict().items()}
    raise Refused("bad_shape", f"an event must map feature names to values, got {shown(x)}")


def events(table: Any) -> Events:
    """A data frame, a mapping of columns, a list of mappings, or a 2-D array, dense or sparse."""
    if isinstance(table, Mapping):
        return _columns(list(table), table.values())
    if isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
        return table
    if not isinstance(table, np.ndarray) and (frame := as_frame(table)) is not None:
        return _columns(frame.columns, frame.iter_columns())
    if hasattr(table, "columns"):  # A table that Narwhals does not know.
        keys = list(getattr(table, "column_names", table.columns))
        return _columns(keys, (table[key] for key in keys))
    if hasattr(table, "tocsr") and table.ndim == 2:
        return _SparseMatrix(table.tocsr())
    # Left to itself, NumPy would turn the numbers and booleans of a mixed list into text.
    matrix = np.array(table, object) if isinstance(table, Sequence) else _array(table)
    if matrix.ndim != 2:
        raise Refused(
            "bad_shape",
            f"X must be a data frame or a 2-D array with a row per event, got shape {matrix.shape}",
        )
    return _matrix(matrix)


def column(name: str, values: Any, length: int | None = None) -> Column:
    """One value for each of `length` events, from a sequence or a table of one column."""
    found = _column(values)
    shape = found.shape if isinstance(found, np.ndarray) else (len(found),)
    if len(shape) != 1 or length not in (None, shape[0]):
        rows = "row" if length is None else f"of {length} rows"
        raise Refused("bad_shape", f"{name} must have one value for each {rows}, got shape {shape}")
    return found


class _SparseMatrix(Sequence[Mapping[str, object]]):
    """SciPy's matrix, whose gaps are zeros. Only the slice in use is ever dense."""

    def __init__(self, matrix: Any) -> None:
        if matrix.shape[1] > MAX_FEATURES:
            raise Refused(
                "too_many_features",
                f"a model holds at most {MAX_FEATURES} features, and X has {matrix.shape[1]} "
                "columns; select some, or hash them into fewer",
            )
        self._matrix = matrix

    def __len__(self) -> int:
        return int(self._matrix.shape[0])

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return _matrix(self._matrix[rows].toarray())
        return {f"x{n}": value for n, value in enumerate(self._matrix[[rows]].toarray()[0])}


def as_frame(table: Any) -> nw.DataFrame[Any] | None:
    try:
        frame = nw.from_native(_wrapped(table), pass_through=True)
    except DuplicateError:
        raise _repeated(list(getattr(table, "column_names", table.columns))) from None
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, nw.DataFrame) else None


def as_series(values: Any) -> nw.Series[Any] | None:
    series = nw.from_native(_wrapped(values), allow_series=True, pass_through=True)
    if isinstance(series, nw.DataFrame) and series.shape[1] == 1:
        return series.get_column(series.columns[0])
    return series if isinstance(series, nw.Series) else None


def _wrapped(values: Any) -> Any:
    """A bare batch or array as a table or a series, since NumPy would lose its type."""
    pandas, arrow = get_pandas(), get_pyarrow()
    if arrow and isinstance(values, arrow.RecordBatch):
        return arrow.Table.from_batches([values])
    if arrow and isinstance(values, arrow.Array):
        return arrow.chunked_array([values])
    if pandas and isinstance(values, pandas.Index | pandas.api.extensions.ExtensionArray):
        return pandas.Series(values)
    return values


def _array(values: Any) -> NDArray[Any]:
    if isinstance(values, np.ma.MaskedArray):  # NumPy would uncover what the mask hides.
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data)
    return np.asarray(values)


def _matrix(matrix: Any) -> Columns:
    names = [f"x{number}" for number in range(matrix.shape[1])]
    kind = matrix.dtype.kind  # Long whole numbers may be codes, which a float would merge.
    if kind == "f" or (kind in "iu" and np.abs(matrix).max(initial=0) <= 2**53):
        return Columns.of_matrix(names, matrix.astype(np.float64, copy=False))
    return Columns(dict(zip(names, map(_column, matrix.T), strict=True)), len(matrix))


def column_name(key: Any) -> Any:
    """A frame made from an array has the array's column numbers, and gets the array's names."""
    return f"x{key}" if isinstance(key, Integral) else key


def _columns(keys: list[Any], given: Iterable[Any]) -> Columns:
    if len(set(names := [*map(column_name, keys)])) < len(names):
        raise _repeated(names)
    if not names:
        raise Refused("bad_shape", "X has no columns")
    columns, length = {}, None
    for name, values in zip(names, given, strict=True):
        columns[name] = column(f"column {shown(name)} of X", values, length)
        length = len(columns[name])
    return Columns(columns, length or 0)


def _repeated(names: list[Any]) -> Refused:
    return Refused("bad_shape", f"the columns of X must differ in name, got {shown(names)}")


def _column(values: Any) -> Column:
    if isinstance(values, list | tuple):
        return values
    if (series := as_series(values)) is not None:
        return _series(series)
    array = _array(values)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _series(series: nw.Series[Any]) -> Column:
    dtype = series.dtype
    # NumPy has a way to show that a value of these is missing. An integer would become a float.
    if dtype.is_float() or dtype == nw.Duration or (dtype.is_integer() and not series.null_count()):
        return _column(series.to_numpy())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone is None:
        return series.to_numpy()
    items = series.to_list()
    if not isinstance(dtype, nw.Categorical | nw.Enum):
        return items
    places = {item: place for place, item in enumerate(dict.fromkeys(items))}
    rows = np.fromiter(map(places.__getitem__, items), np.int64, len(items))
    return DictionaryColumn(list(map(as_category, places)), rows)
