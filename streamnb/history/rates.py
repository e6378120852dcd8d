"""The rates of one `by`: a table that labels write to, and the labels that have yet to arrive.

A label may be told ahead of its time. It then waits, so that no earlier event can see it.
"""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamnb.history import kernels
from streamnb.history.table import Table
from streamnb.jit import Floats, Ints, Structured
from streamnb.model.input import values
from streamnb.model.input.columns import Column
from streamnb.model.input.encoding import Refusals, apply_rule
from streamnb.model.input.feature import category_code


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

    def advance(self, ids: Ints, times: Floats, values: Floats, out: Floats, count: bool) -> None:
        """Write each event's rates to `out`. `values` has one column, with each event's clock."""
        arrivals = self.waiting["arrival"]
        due = len(arrivals) and int(arrivals.searchsorted(values.max(initial=-np.inf)))
        if due and not count:
            self._copy_for(ids).advance(ids, times, values, out, True)
            return
        if due and (np.diff(values[:, 0]) < 0).any():
            # Once a later event had made a label count, an earlier one would see it, even its own.
            turns = np.argsort(values[:, 0], kind="stable")
            self.advance(ids[turns], times[turns], values[turns], found := out[turns], count)
            out[turns] = found
            return
        labels, self.waiting = self.waiting[:due], self.waiting[due:]
        self._run(kernels.Work(ids, times, values, out, np.empty(due, np.int64), labels), count)

    def release(self) -> None:
        """Count every label that waits."""
        if len(self.waiting):
            never = np.full((1, 1), np.inf)
            self.advance(np.zeros(1, np.int64), never[0], never, np.empty((1, 0)), True)

    def _copy_for(self, ids: Ints) -> "Rates":
        """A table that describes these keys as this one does, and that may be changed."""
        copy = Rates(self._spec, replace(self.state, next_sweep=2**53))
        places = np.unique(self._find(ids, may_add=False))
        places = places[places >= 0]
        copy.put(self.ids[places], self.rows[places])
        copy.waiting = self.waiting
        return copy
