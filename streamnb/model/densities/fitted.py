"""The fitted densities of one moment, and the evidence that they give.

A value's evidence for a class is log p(x | c) - log p(x), where p(x) mixes the classes by their
priors. The second term cancels in a posterior. It makes evidence independent of the feature's unit,
and gives a class that has no data for the feature the pooled density, that is, evidence 0.

Everything is asked for at points, pairs of a feature and a value. Exact scoring, the calibrator's
tables and the compiled tables are all made from this one function.
"""

import math
from typing import Self

import numpy as np

from streamnb._jit import Flags, Floats, Ints, loop
from streamnb.model.densities import moments
from streamnb.model.densities.density import CellSummaries, Density, around
from streamnb.model.densities.moments import NORMAL, SPREAD
from streamnb.model.densities.statistics import CHANNELS, Statistics

# The share of the pooled density in each class's own, which bounds the evidence against it.
CALIBRATED_DOUBT = math.exp(-5.0)
SMOOTHED_DOUBT = math.exp(-40.0)
# A rare class is doubted more, as if it had this many further events from the pooled density. Its
# few events overfit its densities, and give the weights too few steps to find that out.
RARE_DOUBT = 8.0
# With calibration, a feature counts for half when it has been seen this often, unless the model is
# as young. Its weights have had no time to learn what it is worth.
MATURITY = 100.0


class Densities:
    """An immutable copy of what `statistics` says about `classes`, in that order.

    Given the `previous` one for all classes, it refits only the cells that have changed since.
    """

    def __init__(self, statistics: Statistics, classes: Ints, previous: Self | None = None) -> None:
        self.options, self.families = options, families = statistics.options, statistics.families
        self.classes, self.bounded = classes, options.calibrate or options.smoothing > 0
        tallies = statistics.tallies[classes]
        events, seen = math.fsum(tallies["seen"].tolist()), tallies["seen"]
        logs = np.log(tallies["recent"], where=seen > 0, out=np.full(len(seen), -np.inf))
        logs += statistics.decay * (tallies["time"] - statistics.events)
        self.log_prior: Floats = logs - np.logaddexp.reduce(logs)
        self.prior: Floats = np.maximum(np.exp(self.log_prior), 1e-12)
        doubts = [SMOOTHED_DOUBT * self.bounded] * len(seen)
        if options.calibrate:
            rarity = ((1 - n / (events / len(seen))) / (n + RARE_DOUBT) for n in seen.tolist())
            doubts = [max(each * RARE_DOUBT, CALIBRATED_DOUBT) for each in rarity]
        self._beliefs = np.array([self.prior, doubts])

        cells, weight = statistics.cells, statistics.mean_weight
        self.index = statistics.index[: statistics.features].take(classes, axis=1)
        self.normals, self.spreads = np.zeros(cells, NORMAL), np.zeros(len(self.index), SPREAD)
        blocks = statistics.reservoir.blocks[:cells]
        self.grains = np.maximum(blocks["threshold"] * blocks["scale"], weight)
        self.sample = statistics.reservoir.sample(slice(cells))
        self._basis = families, cells, min(weight, 1.0)
        self._seen = statistics.moments["seen"][:cells].copy()
        previous = previous if previous and previous._basis == self._basis else None
        changed = self._seen != (previous._seen if previous else -1.0)
        by_cell = self.normals, self.spreads, self.sample, self.grains, changed
        self.cells = CellSummaries(options.smoothing, statistics.adaptive, self.index, *by_cell)
        moments.fit(statistics.moments, min(weight, 1.0), self.cells)

        self.informative: Flags = self.spreads["informative"] > 0
        seen = self.spreads["seen"] * self.informative
        # How many informative features a typical event has.
        self.breadth = max(math.fsum(seen.tolist()) / events, 1.0)
        # Features overlap, so the more there are, the less a calibrated model trusts each at first.
        self.trust = families.shares / math.sqrt(self.breadth if options.calibrate else 1.0)
        self.maturity: Floats = np.sign(seen)
        if options.calibrate:
            self.maturity = seen / (seen + MATURITY) * (1.0 + MATURITY / events)
        self.fitted: dict[str, Density] = {}
        for name, kind in families.kinds.items():
            wanted, own = families.wanted[name], self.cells
            if len(families.names) > 1:
                own = own._replace(cell_of=np.where(wanted[:, None], self.index, -1))
            self.fitted[name] = kind(options, own, wanted)
            records = statistics.records.get(kind.stored_as, np.zeros(0))[:cells]
            self.fitted[name].fit(records, previous.fitted[name] if previous else None)

    def of(self, feature: int) -> list[Density]:
        return [density for density in self.fitted.values() if density.wanted[feature]]

    def cells_of(self, feature: int) -> Ints:
        return np.asarray(self.index[feature][self.index[feature] >= 0])

    def log_densities(self, features: Ints, values: Floats, *, left_out: bool = False) -> Floats:
        """By channel, point and class; 0 where a feature or class has no such density."""
        out = np.zeros((CHANNELS, len(values), self.index.shape[1]))
        for own in self.fitted.values():
            (own.log_density_left_out if left_out else own.log_density)(features, values, out)
        return out

    def evidence(self, features: Ints, values: Floats, *, left_out: bool = False) -> Floats:
        """By channel, point and class. Only the textbook classifier's can be -inf."""
        if self.bounded:
            values = np.maximum(values, self.spreads["low"][features])
            values = np.minimum(values, self.spreads["high"][features])
        out = self.log_densities(features, values, left_out=left_out)
        shares = self.families.shares
        _contrast(self.index, self._beliefs, shares, self.maturity, features, out)
        return out

    def knots(self, feature: int) -> Floats:
        """Distinct sorted values, fences included, as fine as the narrowest bump near them."""
        cells = self.cells_of(feature)
        normals = self.normals[cells if self.families.numeric[feature] else cells[:0]]
        knots = around(normals["mean"], np.sqrt(normals["variance"]))
        own = [density.knots(feature, cells) for density in self.of(feature)]
        fences = self.spreads["low"][feature], self.spreads["high"][feature]
        return np.unique(np.clip(np.concatenate([fences, knots, *own], axis=None), *fences))

    def categories(self, feature: int, *, in_events: bool = False) -> tuple[Floats, Floats]:
        """The sorted codes that any class has for a discrete feature, and their weights.

        `in_events` counts each weight in the least that its cell can resolve.
        """
        cells = self.cells_of(feature)
        values, weights = zip(*map(self.sample.of, cells.tolist()), strict=True)
        weights = tuple(map(np.divide, weights, self.grains[cells])) if in_events else weights
        codes, places = np.unique(np.concatenate(values), return_inverse=True)
        return codes, np.bincount(places, np.concatenate(weights)).astype(np.float64)


@loop
def _contrast(
    index: Ints, beliefs: Floats, shares: Floats, maturity: Floats, features: Ints, out: Floats
) -> None:
    """Turn log densities into evidence, in place."""
    prior, doubts = beliefs[0], beliefs[1]
    for channel in range(out.shape[0]):
        for point, feature in enumerate(features):
            logs, cells, trust = out[channel, point], index[feature], maturity[feature]
            if shares[feature, channel] == 0.0:
                for label in range(len(logs)):
                    logs[label] *= trust
                continue
            top = -math.inf
            for label in range(len(logs)):
                if cells[label] >= 0:
                    top = max(top, logs[label])
            silent = top == -math.inf or not trust
            pooled = present = 0.0
            for label in range(len(logs)):
                if cells[label] >= 0 and not silent:
                    ratio = math.exp(logs[label] - top)
                    pooled += prior[label] * ratio
                    present += prior[label]
                    logs[label] = ratio if doubts[label] > 0.0 else logs[label] - top
            for label, doubt in enumerate(doubts):
                if cells[label] < 0 or silent:
                    logs[label] = 0.0
                elif doubt > 0.0:
                    ratio = logs[label] * present / pooled
                    logs[label] = trust * math.log(doubt + (1.0 - doubt) * ratio)
                else:
                    logs[label] -= math.log(pooled / present)
