"""Labelled events to numbers, with the verdict that each would get if it came alone.

There are two passes. The few rows that bring a new class or feature are admitted one at a time, in
order, because each changes the rules for those after it. Then all rows are encoded in bulk: a
feature's type never changes, so the final vocabulary judges them as the earlier one would have.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from streamnb._jit import Flags, Floats, Ints
from streamnb.errors import Refused
from streamnb.model.input import values
from streamnb.model.input.columns import Column, Columns, Events
from streamnb.model.input.encoding import Refusals, encode, factorize, spread_refusals
from streamnb.model.input.vocabulary import Vocabulary, nothing_to_learn


class EncodedRows(NamedTuple):
    """Rows ready to learn. A row that must leave no trace has weight 0."""

    matrix: Floats
    features: Ints  # Of each column, ascending.
    classes: Ints
    weights: Floats
    spellings: dict[float, str]
    refusals: Refusals


def prepare(
    vocabulary: Vocabulary, events: Events, labels: Column, weights: Column | None
) -> EncodedRows:
    """Apply the value rules and the limits, adding what is accepted to `vocabulary`."""
    names, places, refusals = _read_labels(labels)
    amounts, bad_weights = _read_weights(weights, len(events))
    refusals = bad_weights | refusals

    for row, event in _novel_rows(vocabulary, events, names, places):
        if row not in refusals:
            size = len(vocabulary.classes), len(vocabulary.features)
            try:
                vocabulary.admit(event, names[places[row]])
            except Refused as refusal:
                refusals[row] = refusal.with_traceback(None)
            if amounts[row] == 0:
                vocabulary.truncate(*size)

    present = events.columns if isinstance(events, Columns) else set(chain.from_iterable(events))
    numbers = sorted(vocabulary.numbers[name] for name in present if name in vocabulary.numbers)
    spellings: dict[float, str] = {}
    matrix, bad_values = encode(events, [vocabulary.features[n] for n in numbers], spellings)
    refusals = bad_values | refusals
    for row in empty_rows(matrix):
        if amounts[row] > 0:
            refusals.setdefault(row, nothing_to_learn())
    amounts[list(refusals)] = 0.0
    classes = np.array([vocabulary.classes.get(name, -1) for name in names], np.int64)[places]
    return EncodedRows(matrix, np.array(numbers, np.int64), classes, amounts, spellings, refusals)


def empty_rows(matrix: Floats) -> list[int]:
    """The rows in which every value is missing."""
    suspects = np.flatnonzero(np.isnan(matrix[:, :1]).all(axis=1))
    if len(suspects):
        suspects = suspects[np.isnan(matrix[suspects]).all(axis=1)]
    return list(suspects.tolist())


def _read_labels(labels: Column) -> tuple[list[str], Ints, Refusals]:
    """Class names, with "" for a refused one, and each row's place among them."""
    distinct, places = factorize(labels)
    names = [""] * len(distinct)
    faults: Refusals = {}
    for place, value in enumerate(distinct):
        try:
            names[place] = values.label(value)
        except Refused as refusal:
            faults[place] = refusal.with_traceback(None)
    return names, places, spread_refusals(faults, places)


def _read_weights(weights: Column | None, length: int) -> tuple[Floats, Refusals]:
    if weights is None:
        return np.ones(length), {}
    distinct, places = factorize(weights)
    amounts = np.zeros(len(distinct))
    faults: Refusals = {}
    for place, value in enumerate(distinct):
        try:
            amounts[place] = values.weight(value)
        except Refused as refusal:
            faults[place] = refusal.with_traceback(None)
    return amounts[places], spread_refusals(faults, places)


def _novel_rows(
    vocabulary: Vocabulary, events: Events, names: Sequence[str], places: Ints
) -> Iterator[tuple[int, Mapping[str, object]]]:
    """Each row that, when its turn comes, has a class or feature not yet in `vocabulary`."""
    if isinstance(events, Columns):
        yield from _novel_rows_of_columns(vocabulary, events, names, places)
        return
    classes, known = vocabulary.classes, vocabulary.numbers.keys()
    if classes.keys() >= set(names) and known >= set(chain.from_iterable(events)):
        return
    for row, (event, place) in enumerate(zip(events, places.tolist(), strict=True)):
        if names[place] not in classes or any(
            vocabulary.is_new(name, event[name]) for name in event.keys() - known
        ):
            yield row, event


def _novel_rows_of_columns(
    vocabulary: Vocabulary, events: Columns, names: Sequence[str], places: Ints
) -> Iterator[tuple[int, Mapping[str, object]]]:
    """Looks ahead in windows that double while they hold nothing new, as most soon do."""
    start, window = 0, 1
    while start < len(events):
        unknown = np.array([name not in vocabulary.classes for name in names])
        strangers = [name for name in events.columns if name not in vocabulary.numbers]
        if not strangers and not unknown.any():
            return
        rows = slice(start, start + window)
        novel = unknown[places[rows]]
        for name in strangers:
            novel |= _introduces(vocabulary, name, events.columns[name][rows])
        size = len(vocabulary.classes), len(vocabulary.features)
        first, start, window = start, start + window, 2 * window
        for row in (first + np.flatnonzero(novel)).tolist():
            yield row, {name: column[row] for name, column in events.columns.items()}
            if size != (len(vocabulary.classes), len(vocabulary.features)):
                start, window = row + 1, 16
                break


def _introduces(vocabulary: Vocabulary, name: str, column: Column) -> Flags:
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        return np.asarray(~np.isnan(column))
    return np.array([vocabulary.is_new(name, value) for value in column], np.bool_)
