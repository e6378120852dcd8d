"""The rates of one `by`: a table that labels write to, and the labels that have yet to arrive.

A label may be told ahead of its time. It then waits, so that no earlier event can see it.
"""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamnb.history import kernels
from streamnb.history.table import NO_LABELS, Table
from streamnb.jit import Floats, Ints, Structured
from streamnb.model.input import values
from streamnb.model.input.columns import Column
from streamnb.model.input.encoding import Refusals, apply_rule
from streamnb.model.input.feature import category_code

_DAY = 86_400_000  # In milliseconds, as the times of `arrived_by` are.


def arrived_by(arrivals: Floats, happened: Floats, window: float = np.inf) -> Floats:
    """If most labels come at midnight they are bare dates, so they move to the day's end."""
    is_date = (arrivals % _DAY == 0) & (happened % _DAY != 0)
    is_date &= 2 * is_date.sum() > np.isfinite(arrivals).sum()
    latest = np.fmin(arrivals + _DAY * is_date, happened + window)
    return np.asarray(np.maximum(arrivals, latest))


class Labels(NamedTuple):
    """Labels to tell a tracker. A refused one has weight 0."""

    keys: Ints  # As in `Readings`, or only its last columns, which are those of the rates.
    rest: Structured  # Of `kernels.LABEL`, but for the key.

    @classmethod
    def read(
        cls, keys: Ints, labels: Column, arrivals: Floats, weights: Column | None = None
    ) -> tuple["Labels", Refusals]:
        """`keys` are those of their events' readings, and `arrivals` are in microseconds."""
        rest = np.zeros(len(keys), kernels.LABEL)
        codes, places, refusals = apply_rule(
            lambda it: category_code(values.label(it)), labels, 0.0
        )
        rest["class"], rest["weight"] = np.array(codes, np.int64)[places], 1.0
        rest["arrival"] = rest["time"] = arrivals
        if weights is not None:
            amounts, places, refused = apply_rule(values.weight, weights, 0.0)
            rest["weight"], refusals = np.array(amounts)[places], refused | refusals
        rest["weight"][list(refusals)] = 0.0
        return cls(keys, rest), refusals

    def arriving(self, arrivals: Floats | float) -> "Labels":
        """The same labels, to count at other `arrivals`. They still fade from their own times."""
        rest = self.rest.copy()
        rest["arrival"] = arrivals
        return Labels(self.keys, rest)

    def withdrawn(self, arrivals: Floats) -> "Labels":
        """What takes these provisional labels back, when real ones replace them at `arrivals`."""
        labels = self.arriving(arrivals)
        labels.rest["weight"] *= -1.0
        return labels


class Rates(Table):
    _kernel = staticmethod(kernels.advance_rates)

    def tell(self, ids: Ints, labels: Structured) -> None:
        """Add to the labels that wait, which are in order of arrival, and then of telling."""
        counted = (ids != 0) & (labels["weight"] != 0.0)
        labels = labels[counted]
        labels["key"] = ids[counted]
        labels = labels[np.argsort(labels["arrival"], kind="stable")]
        places = self.waiting["arrival"].searchsorted(labels["arrival"], side="right")
        self.waiting = np.insert(self.waiting, places, labels)

    def advance(self, work: kernels.Work, count: bool) -> None:
        """Fill in each event's rates. `work.values` has one column, with each event's clock."""
        clocks, waiting = work.values[:, 0], self.waiting
        due = len(waiting) and int(waiting["arrival"].searchsorted(clocks.max(initial=-np.inf)))
        if not due:
            super().advance(work, count)
        elif not count:
            self._copy_for(work.keys).advance(work, True)
        else:
            # Once a later event had made a label count, an earlier one would see it, even its own.
            is_sorted, self.waiting = (np.diff(clocks) >= 0).all(), waiting[due:]
            turns = slice(None) if is_sorted else np.argsort(clocks, kind="stable")
            events = work.keys[turns], work.times[turns], work.values[turns]
            out, labels = work.features[turns], waiting[:due].copy()
            super().advance(kernels.Work(*events, out, np.empty(due, np.int64), labels), count)
            work.features[turns] = out

    def release(self) -> None:
        """Count every label that waits."""
        none, never = np.zeros(1, np.int64), np.full((1, 1), np.inf)
        self.advance(kernels.Work(none, never[0], never, np.empty((1, 0)), none, NO_LABELS), True)

    def _copy_for(self, ids: Ints) -> "Rates":
        """A table that describes these keys as this one does, and that may be changed."""
        copy = Rates(self._spec, replace(self.state, next_sweep=2**53))
        places = np.unique(self._find(ids, may_add=False))
        places = places[places >= 0]
        copy.put(self.ids[places], self.rows[places])
        copy.waiting = self.waiting
        return copy
