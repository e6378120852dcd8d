"""The fitted densities of one moment, and the evidence that they give.

A value's evidence for a class is log p(x | c) - log p(x), where p(x) mixes the classes by their
priors. The second term cancels in a posterior. It makes evidence independent of the feature's unit,
and gives a class that has no data for the feature the pooled density, that is, evidence 0.

Everything is asked for at points, pairs of a feature and a value. Exact scoring, the calibrator's
tables and the compiled tables are all made from this one function.
"""

import math

import numpy as np

from streamnb._jit import Flags, Floats, Ints, Records, loop
from streamnb.model.densities import categorical, gaussian, kde, mixture, reservoir
from streamnb.model.densities.statistics import CHANNELS, GAUSSIAN, KDE, MIXTURE, SLOPE, Statistics

# The share of the pooled density in each class's own, which bounds the evidence against it.
CALIBRATED_DOUBT = math.exp(-5.0)
SMOOTHED_DOUBT = math.exp(-40.0)
# A rare class is doubted more, as if it had this many further events from the pooled density. Its
# few events overfit its densities, and give the weights too few steps to find that out.
RARE_DOUBT = 8.0
# The standardised value levels off at this many standard deviations.
SLOPE_LIMIT = 3.0
# A feature counts for half when it has been seen this often, unless the model is as young.
MATURITY = 100.0

_NORMAL_MARKS = np.array([-6.0, -4.0, -3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 6.0])
_BELL_MARKS = np.array([-3.0, -1.5, 0.0, 1.5, 3.0])


class Densities:
    """An immutable copy of what `statistics` says about `classes`, in that order."""

    def __init__(self, statistics: Statistics, classes: Ints) -> None:
        self.options = options = statistics.options
        self.families = families = statistics.families
        self.log_prior = statistics.log_prior(classes)
        self.prior = np.maximum(np.exp(self.log_prior), 1e-12)
        cells, features = statistics.cells, len(families.shares)
        index = statistics.index[:features].take(classes, axis=1)
        # A batch's cells exist before its events are learned.
        index[statistics.moments["seen"][index] == 0] = -1
        self.index = index

        unit = min(statistics.mean_weight, 1.0)
        self.normals = np.zeros(cells, gaussian.NORMAL)
        self.spreads = np.zeros(features, gaussian.SPREAD)
        gaussian.fit(statistics.moments, index, options.smoothing, unit, self.normals, self.spreads)
        counts = statistics.tallies["seen"][classes]
        seen, events = self.spreads["seen"], counts.sum()
        self.informative: Flags = self.spreads["informative"].copy()
        self.maturity = self.informative * seen / (seen + MATURITY) * (1.0 + MATURITY / events)
        # How many informative features a typical event has.
        self.breadth = max(math.fsum(seen[self.informative].tolist()) / events, 1.0)
        self.bounded = options.calibrate or options.smoothing > 0
        self.doubts = np.full(len(classes), SMOOTHED_DOUBT * self.bounded)
        if options.calibrate:
            rarity = 1.0 - counts / counts.mean()
            self.doubts = np.maximum(rarity * RARE_DOUBT / (counts + RARE_DOUBT), CALIBRATED_DOUBT)

        if "mixture" in families.in_use:
            numbers = index[families.mixture].ravel()
            self.bells = np.zeros((cells, options.components), mixture.BELL)
            parts = statistics.components[:cells].view(np.float64).copy().view(mixture.COMPONENT)
            mixture.fit(parts, numbers[numbers >= 0], self.normals, options.smoothing, self.bells)
        if "support" in families.in_use:
            blocks = statistics.blocks[:cells]
            self.sample = reservoir.sample(blocks, statistics.pool)
            self.grains = np.maximum(blocks["threshold"] * blocks["scale"], statistics.mean_weight)
        if "kde" in families.in_use:
            self.bandwidths = np.zeros(cells)
            rule = options.bandwidth
            settings = (
                kde.KERNELS[options.kernel],
                kde.RULES[rule] if isinstance(rule, str) else rule,
                float(options.reservoir),
                options.smoothing,
            )
            kde.fit(self.sample, index, families.kde, self.normals, settings, self.bandwidths)

    def log_densities(self, features: Ints, values: Floats, *, left_out: float = 0.0) -> Floats:
        """By channel, point and class; 0 where a feature or class has no such density."""
        out = np.zeros((len(CHANNELS), len(values), self.index.shape[1]))
        families, index, smoothing = self.families, self.index, self.options.smoothing
        at = (features, values)
        if "gaussian" in families.in_use:
            gaussian.log_density(self.normals, index, families.gaussian, *at, out[GAUSSIAN])
        if "categorical" in families.in_use:
            counts = (self.sample, self.normals, self.grains, index, families.categorical)
            categorical.log_density(*counts, *at, (smoothing, left_out), out[GAUSSIAN])
        if "mixture" in families.in_use:
            mixture.log_density(self.bells, index, families.mixture, *at, out[MIXTURE])
            if smoothing:
                gaussian.add_tails(
                    self.normals, index, families.mixture, *at, smoothing, out[MIXTURE]
                )
        if "kde" in families.in_use:
            shape = kde.KERNELS[self.options.kernel]
            kde.log_density(self.sample, self.bandwidths, shape, index, families.kde, *at, out[KDE])
            if smoothing:
                gaussian.add_tails(self.normals, index, families.kde, *at, smoothing, out[KDE])
        return out

    def evidence(self, features: Ints, values: Floats, *, left_out: float = 0.0) -> Floats:
        """By channel, point and class. Only the textbook classifier's can be -inf."""
        if self.bounded:
            fenced = np.clip(values, self.spreads["low"][features], self.spreads["high"][features])
            values = np.where(self.families.categorical[features], values, fenced)
        out = self.log_densities(features, values, left_out=left_out)
        shares = self.families.shares
        _contrast(self.index, self.prior, shares, self.informative, features, self.doubts, out)
        if self.options.calibrate:
            _slopes(self.spreads, self.families.slope, features, values, out[SLOPE])
        return out

    def landmarks(self, feature: int, points: int) -> Floats:
        """Sorted values, fences included, around which a numeric feature's evidence changes.

        Up to `points` of each class's support points are among them.
        """
        cells = self.index[feature][self.index[feature] >= 0]
        normals, spread = self.normals[cells], self.spreads[feature]
        deviations = np.sqrt(normals["variance"])
        marks = [normals["mean"] + deviations * _NORMAL_MARKS[:, None]]
        if self.families.mixture[feature]:
            bells = self.bells[cells].ravel()
            bells = bells[bells["deviation"] > 0]
            marks.append(bells["mean"] + bells["deviation"] * _BELL_MARKS[:, None])
        if self.families.kde[feature]:
            first, last = self.sample.starts[cells], self.sample.starts[cells + 1] - 1
            ranks = np.arange(points)[:, None] * (last - first) / (points - 1)
            marks.append(self.sample.values[first + np.rint(ranks).astype(np.int64)])
        fences = spread["low"], spread["high"]
        return np.sort(np.clip(np.concatenate([fences, *marks], axis=None), *fences))

    def support(self, cell: int) -> tuple[Floats, Floats]:
        """One cell's support points or category codes, and their weights."""
        points = slice(self.sample.starts[cell], self.sample.starts[cell + 1])
        return self.sample.values[points], self.sample.weights[points]

    def categories(self, feature: int) -> tuple[Floats, Floats]:
        """The sorted codes that any class has for a categorical feature, and their weights."""
        parts = [self.support(cell) for cell in self.index[feature].tolist() if cell >= 0]
        codes, places = np.unique(np.concatenate([p[0] for p in parts]), return_inverse=True)
        return codes, np.bincount(places, np.concatenate([p[1] for p in parts])).astype(np.float64)


@loop
def _contrast(
    index: Ints,
    prior: Floats,
    shares: Floats,
    informative: Flags,
    features: Ints,
    doubts: Floats,
    out: Floats,
) -> None:
    """Turn log densities into evidence, in place."""
    for channel in range(out.shape[0]):
        for point, feature in enumerate(features):
            if shares[feature, channel] == 0.0:
                continue
            logs, cells = out[channel, point], index[feature]
            top = -math.inf
            for label in range(len(logs)):
                if cells[label] >= 0:
                    top = max(top, logs[label])
            silent = top == -math.inf or not informative[feature]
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
                    logs[label] = math.log(doubt + (1.0 - doubt) * logs[label] * present / pooled)
                else:
                    logs[label] -= math.log(pooled / present)


@loop
def _slopes(spreads: Records, wanted: Flags, features: Ints, values: Floats, out: Floats) -> None:
    for point, feature in enumerate(features):
        spread = spreads[feature]
        if wanted[feature] and spread.informative:
            z = (values[point] - spread.mean) / math.sqrt(spread.variance)
            z /= math.sqrt(1.0 + (z / SLOPE_LIMIT) ** 2)
            for label in range(out.shape[1]):
                out[point, label] = z
