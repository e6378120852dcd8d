"""Which of the events' fields are the numbers and categories that `keys` is compared with."""

from collections.abc import Collection
from itertools import chain

import numpy as np

from streamnb.model.input import times, type_rules, values
from streamnb.model.input.columns import Column, Columns, Events


def column(events: Events, field: str) -> Column:
    if isinstance(events, Columns):
        return events.columns.get(field, np.broadcast_to(np.nan, len(events)))
    return [event.get(field) for event in events]


def has(events: Events, field: str) -> bool:
    if isinstance(events, Columns):
        return field in events.columns
    return any(field in event for event in events)


def discover(events: Events, known: Collection[str]) -> tuple[list[str], list[str]]:
    """The numbers and the categories that are not `known`, judged by their first values.

    They are in the order of those values, and then by name, so batching does not change the choice.
    """
    names = events.columns if isinstance(events, Columns) else set(chain.from_iterable(events))
    found = []
    for name in names:
        if name not in known and isinstance(name, str):
            cells = enumerate(column(events, name))
            row, value = next((it for it in cells if not values.is_placeholder(it[1])), (0, None))
            is_number = values.is_numeric(value) and not isinstance(value, values.Category)
            if is_number or (isinstance(value, str | bool | np.bool_) and not times.is_time(value)):
                found.append((row, name, is_number and not type_rules.is_card_number(value)))
    found.sort()
    return [name for _, name, it in found if it], [name for _, name, it in found if not it]
