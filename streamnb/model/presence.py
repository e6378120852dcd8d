"""The evidence in which features an event has at all, for those that most events lack.

A word in a bag of words is nearly always 1 when it is there, so its density says little. Here each
class has a chance p(f, c) of having each such feature, and each event a gamma-distributed length,
of shape k, that scales them all. With R(c) = -Σ log(1 - p(f, c)), the log-likelihood is about

    Σ_present log(p / (1 - p)) - (present + k) · log(1 + R(c) / k)

For a few rare fields that is their Bernoulli model, and for many words the multinomial one, which a
long text does not mislead. The stack learns how far to trust it.
"""

from typing import Self

import numpy as np

from streamnb._jit import Floats, Ints
from streamnb.model.densities.statistics import Statistics
from streamnb.model.samples import EventBuffer

# Each feature starts with this many events, shared among the classes as all events are.
LEAN = 4.0
# The k above: an event's length varies by about half of its mean.
SHAPE = 4.0
OFTEN_ABSENT = 0.95  # The share of events that have it is below this.


class Presence:
    """How often each of `classes` has each of the optional `features`, by now."""

    def __init__(self, statistics: Statistics, classes: Ints, features: Ints) -> None:
        self._size, self._unit = statistics.features, statistics.mean_weight
        self.features = features
        index = statistics.index[features][:, classes]
        cells, tallies = statistics.moments[index], statistics.tallies[classes]

        def remembered(weights: Floats, times: Floats) -> Floats:
            return weights / self._unit * np.exp(statistics.decay * (times - statistics.events))

        events = np.maximum(remembered(tallies["recent"], tallies["time"]), 1e-3)
        weights = (cells["count"] + cells["low_weight"] + cells["high_weight"]) * (index >= 0)
        self._counts = np.minimum(remembered(weights, cells["time"]), events)
        self._events, self._leans = events, LEAN * events / events.sum()
        self._length = -np.log1p(np.log1p(self._odds(self._counts)).sum(axis=0) / SHAPE)

    @classmethod
    def of(cls, statistics: Statistics, classes: Ints) -> Self | None:
        """None unless some feature is mostly absent. Then all that are often absent count."""
        seen = statistics.seen()
        if not len(classes) or not ((seen > 0) & (2 * seen < statistics.events)).any():
            return None
        is_optional = (seen > 0) & (seen < OFTEN_ABSENT * statistics.events)
        return cls(statistics, classes, np.flatnonzero(is_optional))

    def weighted(self, weight: float) -> tuple[Floats, Floats]:
        """What it adds to each class's logit: for each feature that is present, and always."""
        table = np.zeros((self._size, len(self._length)))
        table[self.features] = self._evidence(self._counts)
        return weight * table, weight * SHAPE * self._length

    def test(self, events: EventBuffer, slots: Ints, places: Ints, out: Floats) -> None:
        """Fill `out` for learned events of the classes at `places`, with each left out in turn."""
        rows, columns = np.nonzero(~np.isnan(events.matrix(slots, self.features)))
        counts, own = self._counts[columns], (np.arange(len(rows)), places[rows])
        counts[own] = np.maximum(counts[own] - events.slots.weights[slots][rows] / self._unit, 0.0)
        out[:] = SHAPE * self._length
        np.add.at(out, rows, self._evidence(counts))

    def _odds(self, counts: Floats) -> Floats:
        """The lean makes them the same for every class that has not had the feature."""
        return np.asarray((counts + self._leans) / (self._events - counts + self._leans))

    def _evidence(self, counts: Floats) -> Floats:
        is_known = counts.sum(axis=1, keepdims=True) > 1e-6
        logs = np.log(self._odds(counts)) + self._length
        return np.asarray((logs - logs.mean(axis=1, keepdims=True)) * is_known)
