"""Labelled events to numbers, with the verdict that each would get if it came alone.

A row that brings a new class or feature, evidence of a feature's type or a doubtful weight changes
the rules for the rows after it. So a batch that has such news is halved, until each part either
has none and is encoded in bulk, or is short enough to go through the vocabulary row by row.
"""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np

from streamnb.errors import Refused
from streamnb.jit import Floats, Ints
from streamnb.model.input import values
from streamnb.model.input.columns import Column, Columns, DictionaryColumn, Events
from streamnb.model.input.encoding import Refusals, apply_rule, empty_rows, encode, factorize
from streamnb.model.input.feature import Spellings
from streamnb.model.input.type_rules import without_cards
from streamnb.model.input.vocabulary import Vocabulary, nothing_to_learn

# Mappings are encoded this many at a time, as each may bring names that widen the matrix.
ROWS_AT_ONCE = 1024
FEW_ROWS = 16


class EncodedRows(NamedTuple):
    """Rows ready to learn, each with a weight above 0."""

    matrix: Floats
    features: Ints  # Of each column, ascending.
    classes: Ints
    weights: Floats
    spellings: Spellings
    retyped: list[int]  # The features that must start afresh before these rows.
    replaces: Mapping[int, tuple[str, float]]  # By row, as `replaced_label` gives them.


Portion = tuple[EncodedRows | None, Refusals]


def prepare(vocabulary: Vocabulary, events: Events, *columns: Column | None) -> Iterator[Portion]:
    """Apply the rules and limits to a portion at a time, adding new names to `vocabulary`.

    The `columns` are the labels, the weights, and the labels that they replace.
    """
    blank = DictionaryColumn([None], np.zeros(len(events), np.int64))
    given = [blank if column is None else column for column in columns]
    for name, column in zip(("labels", "weights", "replaces"), given, strict=True):
        if len(column) != len(events):
            raise ValueError(f"there are {len(events)} events but {len(column)} {name}")

    def portions(start: int, stop: int) -> Iterator[Portion]:
        some, parts = events[start:stop], [column[start:stop] for column in given]
        if found := _in_bulk(vocabulary, some, *parts):
            yield found[0], {start + row: why for row, why in sorted(found[1].items())}
        elif stop - start > FEW_ROWS:
            yield from portions(start, middle := (start + stop) // 2)
            yield from portions(middle, stop)
        else:
            for row, rest in enumerate(zip(*parts, strict=True)):
                try:
                    yield prepare_one(vocabulary, _event(some, row), *rest), {}
                except Refused as refusal:
                    yield None, {start + row: refusal.with_traceback(None)}

    step = ROWS_AT_ONCE
    if isinstance(events, Columns):
        step = max(2**19 // max(len(events.columns), 1), step)
    for start in range(0, len(events), step):
        yield from portions(start, min(start + step, len(events)))


def prepare_one(
    vocabulary: Vocabulary, event: Mapping[str, object], y: object, weight: object, replaces: object
) -> EncodedRows | None:
    """`prepare` for one event, without the fixed cost of bulk work; raises its refusal."""
    spellings: Spellings = {}
    name, amount = vocabulary.label(y), values.weight(weight)
    replaced = {0: it} if replaces is not None and (it := replaced_label(replaces))[0] else {}
    numbers, codes, retyped = vocabulary.admit(event, name, amount, spellings)
    if not amount:
        return None
    labelled = np.array([vocabulary.classes[name]]), np.array([amount])
    row = without_cards(np.array([codes]), [vocabulary.features[number] for number in numbers])
    return EncodedRows(row, np.array(numbers, np.int64), *labelled, spellings, retyped, replaced)


def replaced_label(value: object) -> tuple[str, float]:
    """A provisional label or "", and its weight, which is NaN if not given."""
    label, weight = (*value, None)[:2] if isinstance(value, tuple) else (value, None)
    is_absent = not label.strip() if isinstance(label, str) else values.is_missing(label)
    name = "" if is_absent else values.label(label)
    return name, np.nan if weight is None else values.weight(weight)


def _in_bulk(
    vocabulary: Vocabulary, events: Events, labels: Column, weights: Column, replaces: Column
) -> Portion | None:
    """Encode and count the rows, unless any has news for `vocabulary`."""
    if _has_news(vocabulary, events):
        return None
    names, places, refusals = apply_rule(vocabulary.label, labels, "")
    distinct, which, bad_weights = apply_rule(values.weight, weights, 0.0)
    amounts = np.array(distinct)[which]
    earlier, which, bad_replaced = apply_rule(replaced_label, replaces, ("", 0.0))
    refusals = bad_replaced | bad_weights | refusals

    classes = np.array([vocabulary.classes.get(name, -1) for name in names], np.int64)[places]
    has_new_class = not all(row in refusals for row in np.flatnonzero(classes < 0).tolist())
    if has_new_class or amounts.max() > vocabulary.safe_weight(len(events)):
        return None

    present = events.columns if isinstance(events, Columns) else set(chain.from_iterable(events))
    numbers = sorted(vocabulary.numbers[name] for name in present if name in vocabulary.numbers)
    features = [vocabulary.features[number] for number in numbers]
    spellings: Spellings = {}
    matrix, bad_values = encode(events, features, spellings)
    empty = {row: nothing_to_learn() for row in empty_rows(matrix) if amounts[row] > 0}
    refusals = empty | bad_values | refusals
    amounts[list(refusals)] = 0.0
    if not (is_learned := amounts > 0).all():
        matrix, classes = matrix[is_learned], classes[is_learned]
        amounts, which = amounts[is_learned], which[is_learned]
    rows = np.flatnonzero(np.array([bool(it[0]) for it in earlier])[which]).tolist()
    replaced = {row: earlier[which[row]] for row in rows}
    pairs = zip(features, matrix.T, strict=True)
    by_feature = {it.name: int((own == own).sum()) for it, own in pairs if it.evidence is not None}
    vocabulary.count(len(amounts), float(amounts.sum()), by_feature)
    matrix, columns = without_cards(matrix, features), np.array(numbers, np.int64)
    return EncodedRows(matrix, columns, classes, amounts, spellings, [], replaced), refusals


def _has_news(vocabulary: Vocabulary, events: Events) -> bool:
    """Whether any value would introduce a feature, or bear on how one is read."""
    settled, is_news = vocabulary.settled, vocabulary.is_news
    if not isinstance(events, Columns):
        if settled.issuperset(chain.from_iterable(events)):
            return False
        return any(is_news(name, it[name]) for it in events for name in it.keys() - settled)
    for name in events.columns.keys() - settled:
        column = events.columns[name]
        if isinstance(column, np.ndarray) and column.dtype.kind == "f":
            column = column[~np.isnan(column)][:1]
        if any(is_news(name, value) for value in factorize(column)[0]):
            return True
    return False


def _event(events: Events, row: int) -> Mapping[str, object]:
    if not isinstance(events, Columns):
        return events[row]
    # A wide table may be mostly NaN, which the rules would take much longer to dismiss.
    cells = ((name, column[row]) for name, column in events.columns.items())
    return {name: x for name, x in cells if not isinstance(x, float) or x == x}
