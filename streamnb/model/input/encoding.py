"""Events to a matrix of floats, for learning and scoring alike.

A number stands for itself, a category for a hash of its text, and NaN for a missing value. A
column's plain values are converted in bulk. The rest go through the value rules, once for each
distinct value.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress, repeat
from typing import Any, TypeVar

import numpy as np

from streamnb.errors import Refused
from streamnb.jit import Floats, Ints
from streamnb.model.input import times, values
from streamnb.model.input.columns import Column, Columns, DictionaryColumn, Events, pick
from streamnb.model.input.feature import PLAIN_NUMBERS, Feature, Spellings, category_codes
from streamnb.model.limits import MAX_MAGNITUDE

_FACTORABLE = frozenset({str, int, float, bool, values.Category})
_MANY = 64  # Distinct categories, from which hashing them in bulk pays.
Refusals = dict[int, Refused]
_Result = TypeVar("_Result")


class Encoder:
    """Encodes events to score, with a column for each of `features`, which are among `known`."""

    def __init__(self, features: Sequence[Feature], known: Sequence[Feature]) -> None:
        self.schema, self._known = tuple(features), known
        self.features = tuple(feature.name for feature in features)
        # Within its limit a float stands for itself, but only in a numeric feature.
        self._readers = [(f.name, MAX_MAGNITUDE if f.is_numeric else -1.0, f) for f in features]

    def encode(self, events: Events) -> tuple[Floats, Refusals]:
        """The rows, and the refusals by row. A refused row is all NaN."""
        rows, refusals = encode(events, self.schema)
        if refusals:
            rows[list(refusals)] = np.nan
        if empty := empty_rows(rows):
            refusals = dict.fromkeys(empty, self._unusable()) | refusals
        return rows, refusals

    def encode_one(self, event: Mapping[str, object], allow_empty: bool = False) -> Floats:
        """`encode` for one event, without the fixed cost of bulk work; raises its refusal."""
        codes = [
            value
            if type(value := event.get(name)) is float and -limit <= value <= limit
            else feature.code(value)
            for name, limit, feature in self._readers
        ]
        if math.isnan(codes[0]) and not allow_empty and all(map(math.isnan, codes)):
            raise self._unusable()
        return np.array([codes])

    def _unusable(self) -> Refused:
        return Refused(
            "no_features",
            f"the event has no value for any of the {len(self._known)} known features: "
            + ", ".join(values.shown(feature.name) for feature in self._known[:20])
            + (", ..." if len(self._known) > 20 else ""),
        )


def factorize(column: Column) -> tuple[Sequence[object], Ints]:
    """Values that cover `column`, as few as is cheap, and where each row finds its own."""
    if isinstance(column, DictionaryColumn):
        if len(column.values) <= len(column):
            return column.values, column.places
        used, found = np.unique(column.places, return_inverse=True)
        return [column.values[place] for place in used.tolist()], found
    if isinstance(column, np.ndarray):
        if column.dtype.kind in "iu" and len(column) > 256:
            low, high = int(column.min()), int(column.max())
            if high - low < 256 and high < 2**63:
                return range(low, high + 1), np.subtract(column, low, dtype=np.int64)
        # As Python's objects, the finer times would be mere integers.
        column = list(column) if column.dtype.kind in "mM" else column.tolist()
    kinds = set(map(type, column)) - {type(None)}
    # As keys 1, 1.0 and True are equal, so types must not be mixed.
    if len(kinds) > 1 or not kinds <= _FACTORABLE:
        return column, np.arange(len(column))
    places = {value: place for place, value in enumerate(dict.fromkeys(column))}
    return list(places), np.fromiter(map(places.__getitem__, column), np.int64, len(column))


def apply_rule(
    rule: Callable[[object], _Result], column: Column, refused: _Result
) -> tuple[list[_Result], Ints, Refusals]:
    """The results for a column's distinct values, each row's place among them, and its refusal."""
    distinct, places = factorize(column)
    results, faults = [refused] * len(distinct), {}
    for place, value in enumerate(distinct):
        try:
            results[place] = rule(value)
        except Refused as refusal:
            faults[place] = refusal.with_traceback(None)
    rows = np.flatnonzero(np.isin(places, list(faults))).tolist() if faults else ()
    return results, places, {row: faults[places[row]] for row in rows}


def encode(
    events: Events, features: Sequence[Feature], spellings: Spellings | None = None
) -> tuple[Floats, Refusals]:
    """One column for each of `features`, and the rows that break a value rule."""
    if not isinstance(events, Columns):
        return _encode_rows(events, features, spellings)
    if (
        events.matrix is not None
        and list(events.columns) == [f.name for f in features if f.is_numeric]
        and len(events.columns) == len(features)
        and _in_range(events.matrix)
    ):
        return np.require(events.matrix, np.float64, ["C", "A", "W"]), {}
    matrix = np.full((len(events), len(features)), np.nan)
    refusals: Refusals = {}
    for place, feature in enumerate(features):
        if (column := events.columns.get(feature.name)) is not None:
            matrix[:, place], refused = encode_column(column, feature, spellings)
            refusals = refused | refusals
    return matrix, refusals


def encode_column(
    column: Column, feature: Feature, spellings: Spellings | None = None
) -> tuple[Floats, Refusals]:
    """What `feature.code` gives for each row, and the refusals by row."""
    is_duration = isinstance(column, np.ndarray) and column.dtype.kind == "m"
    if is_duration and not feature.counts_nanoseconds:
        column = values.seconds(column)
    if feature.is_numeric:
        codes = _plain_numbers(column)
    elif feature.family == "time":
        read, unread = times.read(feature.name, column, feature.time_format)
        codes = feature.in_week(*read)
        codes[list(unread)] = np.inf  # A word may stand for a missing time.
    elif feature.aliases or len(column) < _MANY:
        codes = np.full(len(column), np.inf)
    else:  # Text that seldom repeats, such as a user's id, mostly needs no rule but its hash.
        column, matches = DictionaryColumn(*factorize(column)), values.AS_WRITTEN.fullmatch
        codes = np.full(len(column.values), np.inf)
        if len(codes) >= _MANY:
            is_plain = [type(it) is str and matches(it) is not None for it in column.values]
            texts: list[Any] = list(compress(column.values, is_plain))
            codes[is_plain] = hashed = category_codes(texts)
            if spellings is not None:
                spellings.update(zip(hashed.tolist(), texts, strict=True))
        codes = codes[column.places]
    # Each of those leaves a number out of range wherever it takes the rules to decide.
    rest = np.flatnonzero(np.abs(codes) > MAX_MAGNITUDE)
    if not len(rest):
        return codes, {}
    codes, column = codes.copy(), column if len(rest) == len(column) else pick(column, rest)
    found, places, refused = apply_rule(partial(feature.code, spellings=spellings), column, np.nan)
    codes[rest] = np.array(found)[places]
    return codes, {int(rest[row]): why for row, why in refused.items()}


def empty_rows(matrix: Floats) -> list[int]:
    """The rows in which every value is missing."""
    suspects = np.flatnonzero(np.isnan(matrix[:, :1]).all(axis=1))
    if len(suspects):
        suspects = suspects[np.isnan(matrix[suspects]).all(axis=1)]
    return list(suspects.tolist())


def raise_first(refusals: Refusals, allow_empty: bool, start: int = 0) -> None:
    for row, why in sorted(refusals.items()):
        if not (allow_empty and why.reason == "no_features"):
            raise Refused(why.reason, f"row {start + row}: {why}")


def _in_range(numbers: Floats) -> bool:
    """Whether every number is acceptable; fmin and fmax pass over NaN."""
    low = np.fmin.reduce(numbers, axis=None, initial=0.0)
    high = np.fmax.reduce(numbers, axis=None, initial=0.0)
    return bool(low >= -MAX_MAGNITUDE and high <= MAX_MAGNITUDE)


def _plain_numbers(column: Column) -> Floats:
    """`column` as floats, if it holds only numbers and None; otherwise infinity."""
    if isinstance(column, DictionaryColumn):
        if column.numbers is not None:
            return column.numbers
    elif isinstance(column, np.ndarray) and column.dtype.kind in "fiu":
        return column.astype(np.float64, copy=False)
    elif set(map(type, column)) - {type(None)} <= PLAIN_NUMBERS:
        with suppress(OverflowError):
            return np.array(column, np.float64)
    return np.full(len(column), np.inf)


def _encode_rows(
    rows: Sequence[Mapping[str, object]], features: Sequence[Feature], spellings: Spellings | None
) -> tuple[Floats, Refusals]:
    """Rows are flattened to entries, so that the cost follows the values present."""
    place_of = {feature.name: place for place, feature in enumerate(features)}
    raw: list[Any] = list(chain.from_iterable([row.values() for row in rows]))
    names = chain.from_iterable(rows)
    places = np.fromiter(map(place_of.get, names, repeat(len(features))), np.int64, len(raw))
    owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    matrix = np.full((len(rows), len(features)), np.nan)
    refusals: Refusals = {}

    numeric = all(feature.is_numeric for feature in features)
    if numeric and _in_range(numbers := _plain_numbers(raw)):
        known = places < len(features)
        matrix.ravel()[(owners * len(features) + places)[known]] = numbers[known]
        return matrix, refusals

    order = np.argsort(places, kind="stable")
    edges = np.searchsorted(places[order], np.arange(len(features) + 1))
    for place in np.flatnonzero(np.diff(edges)).tolist():
        entries = order[edges[place] : edges[place + 1]]
        column = [raw[entry] for entry in entries.tolist()]
        matrix[owners[entries], place], refused = encode_column(column, features[place], spellings)
        for entry, refusal in refused.items():
            refusals.setdefault(int(owners[entries[entry]]), refusal)
    return matrix, refusals
