"""Keeps the posteriors' level right while real labels trail the provisional ones.

Default labels come with the present traffic, and real ones with that of a delay ago. So at night a
block may have several times the true share of real labels, and in a rush a fraction of it. The
weights would follow that. Instead each block is reweighted from the share of late to the share over
two delays, which is as soon as a true change could be told from a change of traffic.

The prior has the same fault: the newest default labels have had no time to be replaced. So it
leaves out as many as come in a mean delay.
"""

import math
from typing import NamedTuple

import numpy as np

from streamnb.jit import Flags, Floats, Ints
from streamnb.model.densities.statistics import Statistics
from streamnb.model.file.storage import ArrayReader, Arrays
from streamnb.model.limits import COUNT

# In real labels: the memory of the share of late, and of the mean delay. While fewer than the first
# come in a delay, chance outweighs the traffic and nothing is corrected.
LATELY, MEASURED = 30.0, 300.0
# The true share is taken over this many mean delays. Until the model is as old as the second, the
# labels that its start lacked would weigh on that, so it takes the share from its prior.
DELAYS, YOUNG = 2.0, 3.0
# A real label counts at most so many times. Beyond that the default ones count less.
HEAVIEST = 3.0
_MOST_UNSETTLED = 0.8  # Of all default labels.
_SLACK = 10.0  # Real labels that may be missing by chance.


class Owed(NamedTuple):
    """After a file's end or a rollback, some real labels will never come.

    So for some `events`, default labels move the prior and the weights only as far as real ones
    have paid for them, at their former `share`. `credit` is what is paid ahead.
    """

    events: float = 0.0
    share: float = 0.0
    credit: float = _SLACK

    def after(self, importances: Floats, is_default: Flags) -> tuple[float, "Owed"]:
        """How much of a block's default labels counts, and what is owed after that block."""
        due = self.share * float(importances @ is_default)
        paid = self.credit + float(importances @ ~is_default)
        kept = min(paid / (due + _SLACK), 1.0)
        return kept, Owed(max(self.events - len(importances), 0), self.share, paid - kept * due)


class Pacing:
    """Delays are counted in provisional labels, and `default` is the number of their class."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics, self._owed = statistics, Owed()
        # The mean delay, how many it is the mean of, and how many labels the prior leaves out.
        self.delay = self._measured = self._left_out = 0.0
        self._flows = np.zeros((2, 2))  # Of late, and over some delays: real and default labels.

    def note(self, delay: float) -> None:
        """With the delay of one more real label."""
        self._measured += 1
        self.delay += (delay - self.delay) / self._measured

    def owe(self, default: int, events: float, unsettled: float) -> None:
        """For so many `events` real labels will be lacking. The `unsettled` have yet to get any."""
        if self._left_out:
            self._leave_out(default, unsettled)
        share = self._share(default, unsettled)
        self._owed = Owed(events, _ratio(self._flows[1]) if self._is_slow(default) else share)

    def weighted(self, default: int, labels: Ints, importances: Floats, added: float) -> Floats:
        """A block's importances at the true share. Its default labels have `added` that weight."""
        is_default, factor = labels == default, 1.0
        if is_default.any():  # A batch of real labels may be sorted by age, so it counts whole.
            self._measured = min(self._measured, MEASURED)
        if self._owed.events:
            kept, self._owed = self._owed.after(importances, is_default)
            self._statistics.discount(default, (1 - kept) * added)
            self._left_out = self.delay * self._is_slow(default)  # Or it would leave out twice.
            return np.where(is_default, kept, 1.0) * importances
        if self._is_slow(default):
            self._leave_out(default, self.delay)
            factor = _ratio(self._flows[1]) / _ratio(self._flows[0])
        real = min(factor, HEAVIEST)
        return np.where(is_default, real / factor, real) * importances

    def count(self, default: int, labels: Ints, importances: Floats) -> None:
        """Add a block to the shares. The importances are unweighted, and 0 in a burst."""
        if self._owed.events or not self._is_slow(default):
            return
        late, long = self._flows
        reals, defaults = now = np.bincount(labels == default, importances, 2)
        if not long.all() or self._statistics.tallies["seen"][default] < YOUNG * self.delay:
            long[:] = DELAYS * self.delay * np.array([self._share(default, self.delay), 1.0])
        late[:] = late if late.any() else long * LATELY / long[0]
        quick = math.exp(-max(reals, defaults * _ratio(long)) / LATELY)
        slow = math.exp(-np.count_nonzero(labels == default) / (DELAYS * self.delay))
        self._flows = self._flows * [[quick], [slow]] + now

    def arrays(self) -> Arrays:
        own = *self._owed, self.delay, self._measured, self._left_out, *self._flows.flat
        return {"pacing": np.array(own)} if self._owed.events or self._measured else {}

    def restore(self, reader: ArrayReader) -> None:
        if "pacing" in reader.unread:
            own = reader.take("pacing", float, 10, within=COUNT).tolist()
            self.delay, self._measured, self._left_out = own[3:6]
            self._owed, self._flows = Owed(*own[:3]), np.reshape(own[6:], (2, 2))

    def _is_slow(self, default: int) -> bool:
        return self.delay * self._share(default, self.delay) > LATELY

    def _share(self, default: int, unsettled: float) -> float:
        """All real labels over the default ones that are settled, by weight."""
        totals, seen = self._statistics.tallies["total"], self._statistics.tallies["seen"][default]
        settled = totals[default] * (1 - min(unsettled / seen, _MOST_UNSETTLED))
        return float(math.fsum(np.delete(totals, default)) / settled)

    def _leave_out(self, default: int, unsettled: float) -> None:
        statistics, own = self._statistics, self._statistics.tallies[default]
        # The real labels that are lacking are those of the start, which may have faded by now.
        each = own["total"] / own["seen"] * math.exp(-statistics.decay * statistics.events)
        more = min(unsettled, _MOST_UNSETTLED * own["seen"]) - self._left_out
        more = min(more, own["recent"] / (2 * each + 1e-300))
        statistics.discount(default, more * each)
        self._left_out = max(self._left_out + float(more), 0.0)


def _ratio(flow: Floats) -> float:
    return float((flow[0] + 1e-9) / (flow[1] + 1e-9))
