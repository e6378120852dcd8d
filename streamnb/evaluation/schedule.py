"""When a joiner would give each event of a file its turn for a provisional label."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from streamnb.jit import Flags, Floats
from streamnb.lags import STRATA, Lags, stratum


class Schedule:
    """No turn depends on a label that comes after it. Times are in milliseconds."""

    def __init__(self, labels: Iterable[str], happened: Floats, arrivals: Floats) -> None:
        """Of all real labels, in the order of their arrival."""
        lags, starts, rows = Lags(), [-math.inf], [np.zeros(STRATA)]
        # By class: when it became prompt, when it ceased to be, and so on.
        self._flips: dict[str, list[float]] = defaultdict(list)
        for label, time, arrived in zip(labels, happened, arrivals, strict=True):
            if lags.note(label, round(time), round(arrived)):
                starts.append(arrived)
                rows.append(np.array(lags.by_stratum(), float))
            if lags.is_prompt(label) != len(self._flips[label]) % 2:
                self._flips[label].append(arrived)
        # By stratum and change: the lag from then on, and how far events have gone by the next one.
        self._starts, self._lags = np.array(starts), np.array(rows).T
        self._reached = np.maximum.accumulate([*starts[1:], math.inf] - self._lags, axis=1)

    def turns(self, ids: Iterable[object], happened: Floats) -> Floats:
        strata, turns = np.array([stratum(str(it)) for it in ids]), np.empty(len(happened))
        for number, (lags, reached) in enumerate(zip(self._lags, self._reached, strict=True)):
            times = happened[rows := strata == number]
            change = reached.searchsorted(times)
            turns[rows] = np.maximum(self._starts[change], times + lags[change])
        return turns

    def are_prompt(self, labels: Iterable[object], arrivals: Floats) -> Flags:
        pairs = zip(map(str, labels), arrivals.tolist(), strict=True)
        return np.array([bisect_right(self._flips.get(it, ()), at) % 2 for it, at in pairs], bool)
