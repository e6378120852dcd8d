"""What each column of a file is for: the time, an id, a key, a category or a number.

The rules are guesses from a column's name and values, so each verdict comes with its reason.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from streamnb.jit import Floats
from streamnb.model.input import times, type_rules, values

Role = Literal["time", "id", "key", "category", "number", "mixed", "nothing"]
_TIME_WORDS = {"time", "timestamp", "date", "datetime", "ts", "at", "when", "created", "event"}
_CODE_WORDS = {"id", "code", "key", "ref", "ip", "zip", "postcode", "sku", "account", "card"}
_CODE_WORDS |= {"customer", "device", "machine", "merchant", "product", "shop", "store", "user"}
_MEASURE_WORDS = {"age", "amount", "balance", "cents", "count", "days", "distance", "duration"}
_MEASURE_WORDS |= {"hours", "minutes", "price", "quantity", "seconds", "size", "total", "year"}
_MOSTLY = 0.9
_FIRST_CELLS = 100  # If none of so many different cells is a time, the column holds none.


class Verdict(NamedTuple):
    role: Role
    reason: str
    distinct: int
    is_code: bool  # Whether it is written as a number, but is none.
    instants: Floats  # Each cell as a time in seconds, or NaN.


def judge(name: str, cells: Sequence[object], is_time: bool, time_format: str | None) -> Verdict:
    """With `is_time`, the user has said so."""
    counts = Counter({it: n for it, n in Counter(cells).items() if not values.is_missing(it)})
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()) or [""]
    present, distinct = counts.total(), len(counts)
    # A stray word, such as #DIV/0!, makes no text of a column of numbers.
    kinds = Counter(map(values.is_numeric, filter(type_rules.is_evidence, counts)))
    is_numeric = kinds[True] > kinds[False] and not type_rules.are_codes(cells)
    instants = np.full(len(cells), np.nan)
    if np.isfinite(times.read(name, [*counts][:_FIRST_CELLS], time_format)[0].instants).any():
        instants = times.read(name, cells, time_format)[0].instants
    verdict = partial(Verdict, distinct=distinct, is_code=is_numeric, instants=instants)
    if not counts:
        return verdict("nothing", "is empty", is_code=False)
    may_be_time = is_time or not is_numeric or _TIME_WORDS.intersection(words)
    if may_be_time and np.isfinite(instants).sum() >= _MOSTLY * present:
        return verdict("time", "holds times")
    why_code = _why_code(words, counts) if is_numeric else "is text"
    if not why_code:  # The model passes over words among numbers, but a history does not.
        return verdict("mixed" if kinds[False] else "number", "is a number", is_code=False)
    if distinct > _MOSTLY * present:
        return verdict("nothing", f"{why_code}, and hardly repeats")
    reason = f"{why_code}; {distinct:,} values, each about {present / distinct:,.0f} times"
    return verdict("key" if distinct > 2 else "category", reason)


def ids_among(verdicts: dict[str, Verdict], columns: dict[str, list[object]]) -> dict[str, Verdict]:
    """An id repeats only with all of its event, as when a row is exported again with its label."""
    rows, found = len(next(iter(columns.values()))), {}
    # A row's own number tells apart even its copies.
    shared = [it for it, own in verdicts.items() if own.role != "nothing" or own.distinct < rows]
    events = len({*map(repr, zip(*map(columns.__getitem__, shared), strict=True))})
    for name, own in verdicts.items():
        is_unique = own.role in ("key", "nothing") and own.distinct > max(events / 1.01, rows / 2)
        if is_unique and not any(map(values.is_missing, columns[name])):
            found[name] = own._replace(role="id", reason="names each event")
    return found


def _why_code(words: list[str], counts: Counter[object]) -> str | None:
    """Why these numbers name things rather than measure them, if they do."""
    known = {values.numeric("", it): n for it, n in counts.items() if values.is_numeric(it)}
    if not known or any(it % 1 or it < 0 for it in known) or words[-1] in _MEASURE_WORDS:
        return None
    if words[-1] in _CODE_WORDS:
        return "is a code, by its name"
    counts_up = words[-1] == "number" or max(known) - min(known) < 2 * len(known)
    if counts_up and len(known) > _MOSTLY * counts.total():
        return "is a serial number"
    # A measure's neighbouring values are about as common as each other, and a code's are not. The
    # root of a Poisson count varies by a half, so a step of 1.5 in it is seldom chance.
    steps = np.diff(np.sqrt([known[it] for it in sorted(known)]))
    is_large = np.abs(steps) > 1.5
    zigzags = int((is_large[:-1] & is_large[1:] & (steps[:-1] * steps[1:] < 0)).sum())
    is_ragged = zigzags >= max(len(known) / 25, 4)
    return "is a code, since neighbouring values are not alike in number" if is_ragged else None
