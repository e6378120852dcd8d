"""Keeps the posteriors' level right while real labels trail the provisional ones.

Default labels come with the present traffic, and real ones with that of a delay ago. So at night a
block may have several times the true share of real labels, and in a rush a fraction of it. The
weights would follow that. Instead each class is reweighted from its share of late to its share over
two delays, which is as soon as a true change could be told from a change of traffic.

The prior has the same fault: the newest default labels have had no time to be replaced. So it
leaves out as many as come in a mean delay. Delays are counted in provisional labels.
"""

import math
from typing import NamedTuple

import numpy as np

from streamnb.jit import Flags, Floats, Ints, Structured
from streamnb.model.densities.statistics import Statistics
from streamnb.model.file.storage import ArrayReader, Arrays, floats, grown

# While fewer real labels than this come in a delay, chance outweighs the traffic.
FEWEST = 30.0
# In real labels: the memory of the share of late, and of the mean delay.
LATELY, MEASURED = 15.0, 300.0
# The true share is taken over this many mean delays. Until the model is as old as the second, the
# labels that its start lacked would weigh on that, so it takes the share from its prior.
DELAYS, YOUNG = 2.0, 3.0
HEAVIEST = 10.0  # A real label counts at most so many times.
_MOST_UNSETTLED = 0.8  # Of all default labels.
_STOPPED = 0.02  # A class whose r of late is below this no longer replaces provisional labels.
_SLACK = 10.0  # Real labels that may be missing by chance.
_RANGE = (0.0, 1e300)
# By class: its mean delay, and of how many labels; its share of `late`, and over `long`, as real
# labels for each default one; and the default labels' mean risk of it, and of how many.
_CLASS = floats("delay", "measured", "late", "long", "risk", "at_risk")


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
        credit = max(paid - kept * due, 0.0)
        return kept, Owed(max(self.events - len(importances), 0), self.share, credit)


class Pacing:
    """Each block is `weighted`, learned, and counted. `default` is that class's number."""

    # By class, for the block in hand: its share by the prior, and whether its labels are paced.
    _priors: Floats
    _is_slow: Flags

    def __init__(self, statistics: Statistics) -> None:
        self._statistics, self._classes, self._owed = statistics, np.zeros(0, _CLASS), Owed()
        # Default labels: those that the prior does not count, those since the last real one, and
        # those before the last batch of real ones, less all that have come among real ones since.
        self._left_out, self._silence, self._pause = 0.0, _RANGE[1], 0.0

    @property
    def delay(self) -> float:
        """The mean over the real labels whose delay is known."""
        own = self._classes
        totals = self._statistics.tallies["total"][: len(own)] * (own["measured"] > 0)
        return math.fsum(totals * own["delay"]) / (math.fsum(totals) or 1.0)

    @property
    def is_counting(self) -> bool:
        """Whether the block that was last `weighted` is to be counted."""
        return not self._owed.events and bool(self._is_slow.any())

    def note(self, label: int, delay: float) -> None:
        """With the delay of one more real label."""
        own = self._table()[label]
        own["measured"] += 1
        own["delay"] += (delay - own["delay"]) / own["measured"]

    def owe(self, default: int, events: float, unsettled: float) -> None:
        """For so many `events` real labels will be lacking. The `unsettled` have yet to get any."""
        if self._left_out:
            self._leave_out(default, unsettled)
        long, shares = self._table()["long"], self._shares(default, unsettled)
        is_known = self._are_slow(shares) & (long > 0)
        self._owed = Owed(events, math.fsum(np.where(is_known, long, shares)))

    def weighted(
        self, default: int, replaced: Floats, labels: Ints, importances: Floats, added: float
    ) -> Floats:
        """A block's importances at the true shares. Its default labels have `added` that weight.

        `replaced` has each class's r, overall and of late.
        """
        own, is_default = self._table(), labels == default
        seen = self._statistics.tallies["seen"][: len(own)]
        self._silence = min(self._silence, float(seen[default]))  # At first, all of them.
        if (defaults := int(is_default.sum())) == len(labels):
            self._silence += defaults
        else:
            self._silence, self._pause = 0.0, max(self._silence, self._pause - defaults)
        if defaults:  # A batch of real labels may be sorted by age, so it counts whole.
            own["measured"] = np.minimum(own["measured"], MEASURED)
        own[replaced[1] < _STOPPED] = 0
        # Labels in a batch have on average waited half a pause for it, and are then all caught up.
        delays = (own["delay"] - self._pause / 2).clip(0.0) + self._silence * (own["delay"] > 0)
        delays *= replaced[0].clip(max=1.0)
        self._priors = self._shares(default, delays)
        self._is_slow = is_slow = self._are_slow(self._priors)
        # The prior goes by the promptest class, which a longer delay would overrate.
        is_common = (seen >= FEWEST) & (self._priors > 0)
        unsettled = min(delays[is_common], default=0.0) if self._left_out or is_slow.any() else 0.0
        if self._owed.events:
            kept, self._owed = self._owed.after(importances, is_default)
            self._statistics.discount(default, (1 - kept) * added)
            self._left_out = unsettled  # That discount stands in for it.
            return np.asarray(np.where(is_default, kept, 1.0) * importances)
        if unsettled != self._left_out:
            self._leave_out(default, unsettled)
        factors = np.where(is_slow, (own["long"] + 1e-100) / (own["late"] + 1e-100), 1.0)
        return np.asarray(factors.clip(1e-9, HEAVIEST)[labels] * importances)

    def count(self, default: int, labels: Ints, importances: Floats, risks: Floats) -> None:
        """Add that block to the shares. The importances are unweighted, and 0 in a burst."""
        is_slow = self._is_slow
        own, sums = self._classes[is_slow], np.bincount(labels, importances, len(is_slow))
        reals, defaults = sums[is_slow], sums[default]
        risk = (importances * (labels == default)) @ risks[:, is_slow]
        is_young = self._statistics.tallies["seen"][default] < YOUNG * own["delay"]
        np.copyto(own["long"], self._priors[is_slow], where=is_young | (own["long"] == 0))
        np.copyto(own["late"], own["long"], where=own["late"] == 0)
        long, late = DELAYS * own["delay"], LATELY / np.maximum(own["late"], own["long"])
        own["long"] = (own["long"] * long + reals) / (long + defaults)
        before = own["at_risk"].clip(1e-9, long)
        own["at_risk"] = before + defaults
        own["risk"] = (own["risk"] * before + risk + 1e-100) / own["at_risk"]
        # Default labels count by their risk, so a swing that the features explain is not undone.
        own["late"] = (own["late"] * late + reals) / (late + risk / own["risk"])
        self._classes[is_slow] = own

    def arrays(self) -> Arrays:
        if not len(self._classes):  # No label has replaced another.
            return {}
        numbers = [*self._owed, self._left_out, self._silence, self._pause]
        return {"pacing.classes": self._table(), "pacing": np.array(numbers)}

    def restore(self, reader: ArrayReader) -> None:
        if "pacing" in reader.unread:
            ranges = dict.fromkeys(_CLASS.names or (), _RANGE)
            size = self._statistics.classes
            self._classes = reader.take("pacing.classes", _CLASS, size, within=ranges)
            numbers = reader.take("pacing", float, 6, within=_RANGE).tolist()
            self._owed = Owed(*numbers[:3])
            self._left_out, self._silence, self._pause = numbers[3:]

    def _table(self) -> Structured:
        if len(self._classes) < (size := self._statistics.classes):
            self._classes = grown(self._classes, size)[:size]
        return self._classes

    def _are_slow(self, shares: Floats) -> Flags:
        return np.asarray(self._classes["delay"] * shares > FEWEST)

    def _shares(self, default: int, unsettled: Floats | float) -> Floats:
        """By class, its real labels over the default ones that are settled, by weight."""
        tallies = self._statistics.tallies[: self._statistics.classes]
        settled = 1 - np.minimum(unsettled / tallies["seen"][default], _MOST_UNSETTLED)
        is_real = np.arange(len(tallies)) != default
        return np.asarray(is_real * tallies["total"] / (settled * tallies["total"][default]))

    def _leave_out(self, default: int, unsettled: float) -> None:
        statistics, own = self._statistics, self._statistics.tallies[default]
        # The real labels that are lacking are those of the start, which may have faded by now.
        each = own["total"] / own["seen"] * math.exp(-statistics.decay * statistics.events)
        more = min(unsettled, _MOST_UNSETTLED * own["seen"]) - self._left_out
        more = min(more, own["recent"] / (2 * each + 1e-200))
        statistics.discount(default, more * each)
        self._left_out = max(self._left_out + float(more), 0.0)
