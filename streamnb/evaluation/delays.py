"""How long a file's labels took, and so how many had yet to come when the file was made.

Under a default label, a young event that has it may only be waiting for its real one. If a share F
of real labels come within that event's age, keeping the same share of default labels puts the two
back in proportion. Times are in milliseconds.
"""

import math
from collections import Counter
from functools import cached_property

import numpy as np

from streamnb.jit import Flags, Floats

_MINUTE, _FEWEST_AT_RISK = 60_000, 5


class Delays:
    """`add` all of a file, `fit`, and ask in time order which events are `settled` at its end."""

    def __init__(self) -> None:
        self._joined, self._minutes = [np.zeros((2, 0))], Counter[float]()
        self._delays, self._shares = np.zeros(0), np.ones(1)
        self._random = np.random.default_rng(0)

    def add(self, happened: Floats, joined: Floats) -> None:
        """`joined` has the events' and the labels' times, of those that got a real label."""
        self._minutes.update((happened // _MINUTE).tolist())
        self._joined.append(joined)

    @cached_property
    def _clock(self) -> tuple[Floats, Floats]:
        """The end of each minute that has events, and how many there are until then."""
        minutes, counts = np.array(sorted(self._minutes.items())).T
        return _MINUTE * (minutes + 1), counts.cumsum()

    def events_between(self, starts: Floats, ends: Floats) -> Floats:
        return np.asarray(np.interp(ends, *self._clock) - np.interp(starts, *self._clock))

    def fit(self, end: float) -> None:
        """A long delay shows only on old events, which Lynden-Bell's estimate (1971) allows for."""
        happened, arrivals = np.hstack(self._joined)
        if not len(happened):
            return
        delays, ages = np.sort(arrivals - happened), np.sort(end - happened)
        at_risk = np.arange(1, len(delays) + 1) - ages.searchsorted(delays)
        factors = np.where(at_risk < _FEWEST_AT_RISK, 1.0, 1 - 1 / at_risk)
        shares = np.append(np.cumprod(factors[::-1])[::-1], 1.0)
        # Labels that come in batches mislead the estimate, so check it. If labels are missing, the
        # later half of the real ones is spread over that many more events, give or take chance.
        minutes, counts = np.array([*self._minutes.items()]).T
        unsettled = counts @ (1 - shares[delays.searchsorted(end - _MINUTE * minutes, "right")])
        surplus = counts @ np.sign(minutes - np.median(happened) // _MINUTE)
        if unsettled <= surplus + 3 * counts.sum() / math.sqrt(len(delays)):
            self._delays, self._shares = delays, shares

    def settled(self, ages: Floats) -> Flags:
        shares = self._shares[self._delays.searchsorted(ages, "right")]
        return np.asarray(self._random.random(len(ages)) < shares)

    def events_in_a_wait(self) -> float:
        """How many events the file's end had in the time that nine in ten labels take."""
        delays, end = np.diff(np.hstack(self._joined), axis=0), self._clock[0][-1:]
        return self.events_between(end - np.quantile(delays, 0.9), end)[0] if delays.size else 0.0

    def blind_spot(self) -> tuple[float, float]:
        """The real labels that are owed, on average, for events newer than any that has had one;
        and the time over which that is taken."""
        happened, arrivals = (pairs := np.hstack(self._joined))[:, np.argsort(-pairs[0])]
        span = max(float(np.ptp(happened)) if len(happened) else 0.0, 1.0)
        return float((np.minimum.accumulate(arrivals) - happened).sum() / span), span
