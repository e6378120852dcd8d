"""Kernel density estimates over a cell's sorted support points.

Only the points within a kernel's reach of the query are visited. The Gaussian kernel's reach is
measured from the nearest point, so its log density stays exact far from all data.

One bandwidth cannot serve a feature with spikes, sentinels or a long tail. Such a crowded feature
is smoothed over z = rank + distance instead: its rank among the values of all classes, from 0 to 1,
plus its distance in a unit that gives the two equal spread. Ranks open up the crowded places, and
set a repeated value apart by as much as it holds. Distance keeps real gaps. z is piecewise linear
and the same for every class, so its slope cancels in a posterior.
"""

import math
from typing import Any, ClassVar, Self

import numpy as np

from streamnb.jit import Flags, Floats, Ints, Structured, helper, loop, vectorised
from streamnb.lanes import exp
from streamnb.model.bins import around, below, midranks, search
from streamnb.model.densities.density import SMOOTH, CellSummaries, Density, pointwise
from streamnb.model.densities.moments import joined, with_tails
from streamnb.model.file.storage import floats
from streamnb.model.options import Options

GAUSSIAN, EPANECHNIKOV, BOX = range(3)
KERNELS = {"gaussian": GAUSSIAN, "epanechnikov": EPANECHNIKOV, "box": BOX}
SILVERMAN, SCOTT = -1.0, -2.0
RULES = {"silverman": SILVERMAN, "scott": SCOTT}
# Bandwidths that smooth as much as the Gaussian's 1 (Marron and Nolan, 1988).
EQUIVALENT = (1.0, (30.0 * math.sqrt(math.pi)) ** 0.2, (9.0 * math.sqrt(math.pi)) ** 0.2)
HEIGHTS = (1.0 / math.sqrt(2.0 * math.pi), 0.75, 0.5)
# A point this close to the edge is on it, whatever rounding made of the distance.
EDGE = 1e-9
# Terms below exp(-REACH) of the nearest point's are left out.
REACH = 36.0
# On the scale of ranks, classes with more events than this share one bandwidth.
QUORUM = 32.0

# Of one cell's sample: its weight, its least step, its interquartile range and its densest span.
SURVEY = floats("total", "step", "quartiles", "span")

# Each class gives this many quantiles, if it has as many events. Twice as many become knots.
QUANTILES = 32
# A feature is crowded when a sixteenth of a class, and at least this many events, lie within
# CROWDED standard deviations. That is eight times as dense as the peak of a normal.
CROWD = 16.001
CROWDED = 0.02


class Kde(Density):
    channels: ClassVar = {"kde": SMOOTH}
    surveys: Structured  # By cell. Only a fit reads them, so the next may take them over.

    @staticmethod
    def sample_size(options: Options) -> int:
        return options.reservoir

    def fit(self, records: Structured, previous: Self | None) -> None:
        cells, rule, features = self.cells, self.options.bandwidth, len(self.wanted)
        rule, most = RULES[rule] if isinstance(rule, str) else rule, float(self.options.reservoir)
        self.shape, self.bandwidths = KERNELS[self.options.kernel], np.zeros(len(cells.normals))
        self.surveys = previous.surveys if previous else np.zeros(len(cells.normals), SURVEY)
        self.crowded = np.zeros(features, np.bool_)
        # By crowded feature, x or z, and knot. The first and last knots are the fences.
        self.scales = np.zeros((features, 2, 2 * QUANTILES + 2))
        if _survey(cells, most, cells.adaptive and rule < 0.0, self.surveys, self.crowded):
            cells = self._on_scales()
        _fit(cells, self.surveys, self.crowded, (self.shape, rule, most), self.bandwidths)
        self.sample = cells.sample
        kernels = self.sample, self.surveys["total"].copy(), self.bandwidths, self.shape
        self._fitted = *kernels, self.crowded, self.scales, self.cells.normals, cells.smoothing

    def _on_scales(self) -> CellSummaries:
        """Fill in `scales`, and return the cells with the crowded features' values as z."""
        cells, features, knots = self.cells, np.flatnonzero(self.crowded), 2 * QUANTILES
        quantiles = np.full((len(features), cells.cell_of.shape[1], QUANTILES), np.inf)
        _quantiles(cells, self.surveys, cells.cell_of[features], quantiles)
        pooled, own = np.sort(quantiles.reshape(len(features), -1)), cells.spreads[features, None]
        places = np.arange(1, 2 * knots, 2) * np.isfinite(pooled).sum(1)[:, None] // (2 * knots)
        low, high = own["low"], own["high"]
        x = np.hstack([low, np.take_along_axis(pooled, places, 1).clip(low, high), high])
        # Knots that are too close for a finite slope between them become one.
        x[:, 1:][np.diff(x) < 1e-30 * np.sqrt(own["variance"])] = -np.inf
        x = self.scales[features, 0] = np.maximum.accumulate(x, axis=1)
        ranks = (np.array([midranks(row, row) for row in x]) * (knots + 2) - 0.5) / knots
        self.scales[features, 1] = ranks + (x - own["mean"]) / np.sqrt(12 * own["variance"])
        sample = cells.sample._replace(values=cells.sample.values.copy())
        cells = cells._replace(sample=sample, normals=cells.normals.copy())
        _rescale(cells, features, self.scales)
        return cells

    def log_density(self, features: Ints, values: Floats, out: Floats) -> None:
        _log_density(self._fitted, self.cells.cell_of, features, values, out[SMOOTH])

    def knots(self, feature: int, cells: Ints) -> Floats:
        supports = [self.sample.of(cell)[0] for cell in cells.tolist()]
        points = np.concatenate(supports)
        widths = np.repeat(self.bandwidths[cells], list(map(len, supports)))
        if self.shape == GAUSSIAN:
            knots = around(points, widths)
        else:
            reach = widths * (1 + EDGE if self.shape == BOX else 1 - EDGE)
            knots = np.concatenate([points - reach, np.nextafter(points + reach, np.inf)])
        if self.crowded[feature]:
            x, z = self.scales[feature]
            return np.concatenate([x, np.interp(np.unique(knots), z, x)])
        return knots


@helper
def _quantile(values: Floats, weights: Floats, share: float, total: float, events: float) -> float:
    """The mean over one event's worth of weight, which for equal weights interpolates linearly."""
    width = total / events
    start = share * (total - width)
    result = passed = 0.0
    origin, first = values[len(values) // 2], 0
    while first + 1 < len(values) and passed + weights[np.uint64(first)] <= start:
        passed, first = passed + weights[np.uint64(first)], first + 1
    for i in range(first, len(values)):
        overlap = min(passed + weights[i], start + width) - max(passed, start)
        if overlap > 1e-9 * width:
            result += (values[i] - origin) * (overlap / width)
        passed += weights[i]
        if passed > start + width:
            break
    return result


@loop
def _survey(
    cells: CellSummaries, most: float, adapts: bool, surveys: Structured, crowded: Flags
) -> int:
    """Survey the changed cells. If it `adapts`, mark the `crowded` features, and count them."""
    normals, sample, count = cells.normals, cells.sample, 0
    for feature, row in enumerate(cells.cell_of):
        step = tightest = math.inf
        for number in row:
            if number < 0:
                continue
            survey, events = surveys[number], normals[number].events
            if cells.changed[number]:
                values = sample.values[sample.starts[number] : sample.starts[number + 1]]
                weights = sample.weights[sample.starts[number] : sample.starts[number + 1]]
                total, least, gap = weights[0], weights[0], math.inf
                for i in range(1, len(values)):
                    total, least = total + weights[i], min(least, weights[i])
                    gap = min(gap, values[i] - values[i - 1])
                survey.total, survey.step = total, gap
                survey.span = _densest_span(values, weights, total, least, events)
                points = min(max(events, 1.0), most)
                survey.quartiles = _quantile(values, weights, 0.75, total, points)
                survey.quartiles -= _quantile(values, weights, 0.25, total, points)
            step = min(step, survey.step)
        for number in row:
            if number >= 0:  # Whole numbers are a step wide.
                deviation = math.sqrt(normals[number].variance)
                tightest = min(tightest, (surveys[number].span + step) / deviation)
        crowded[feature] = adapts and tightest < CROWDED
        count += crowded[feature]
    return count


@loop
def _fit(
    cells: CellSummaries, surveys: Structured, crowded: Flags, settings: Any, bandwidths: Floats
) -> None:
    """Fill `bandwidths` by cell."""
    normals, (shape, rule, most) = cells.normals, settings
    for feature, row in enumerate(cells.cell_of):
        step = math.inf  # The least between two values of one class: 1 for whole numbers.
        for number in row:
            if number >= 0 and not crowded[feature]:
                step = min(step, surveys[number].step)
        floor = 0.5 * min(cells.smoothing, 1.0) * step if step < math.inf else 0.0
        total = count = 0.0
        for number in row:
            if number < 0:
                continue
            events = min(max(normals[number].events, 1.0), most)
            spread, quartiles = math.sqrt(normals[number].variance), surveys[number].quartiles
            if rule == SILVERMAN and not crowded[feature] and quartiles > 1e-6 * spread:
                spread = min(spread, quartiles / 1.34)
            width = (0.9 if rule == SILVERMAN else 1.06) * spread * events**-0.2
            bandwidths[number] = rule if rule > 0.0 else EQUIVALENT[shape] * max(width, floor)
            if normals[number].events > QUORUM:
                total, count = total + bandwidths[number], count + 1.0
        for number in row:  # So that a spike which the classes share is equally wide in each.
            if crowded[feature] and number >= 0 and normals[number].events > QUORUM:
                bandwidths[number] = total / count


@vectorised
def _sum(
    values: Floats, weights: Floats, value: float, width: float, shape: int, offset: float
) -> float:
    """Σ weight · kernel. The Gaussian's is exp(offset - u²/2), for exponents from -REACH to 0."""
    total, scale = 0.0, 1.0 / width
    for i in range(len(values) if shape == GAUSSIAN else 0):
        u = (values[i] - value) * scale
        total += weights[i] * exp(offset - 0.5 * u * u, 8)
    for i in range(0 if shape == GAUSSIAN else len(values)):
        u = (values[i] - value) * scale
        total += weights[i] * (1.0 - (shape == EPANECHNIKOV) * u * u)
    return total * HEIGHTS[shape]


@helper
def _log_sum(values: Floats, weights: Floats, value: float, width: float, shape: int) -> float:
    if shape == GAUSSIAN:
        place = below(values, value)
        before, after = values[max(place - 1, 0)], values[min(place, len(values) - 1)]
        offset = 0.5 * (min(abs(value - before), abs(after - value)) / width) ** 2
        if offset > 1e12:  # Rounding would swamp the other terms.
            return -float(offset)
        reach = width * math.sqrt(2.0 * (offset + REACH))
    else:
        offset, reach = 0.0, width * (1.0 + EDGE if shape == BOX else 1.0 - EDGE)
    first, last = below(values, value - reach), search(values, 0, len(values), value + reach)
    last += values[last] <= value + reach
    total = _sum(values[first:last], weights[first:last], value, width, shape, offset)
    return math.log(total / width) - offset if 0.0 < total < math.inf else -math.inf


@pointwise
def _log_density(fitted: Any, feature: int, cell: int, value: float) -> float:
    sample, totals, bandwidths, shape, crowded, scales, normals, smoothing = fitted
    z, slope = _z(scales[feature], value) if crowded[feature] else (value, 1.0)
    first, last = sample.starts[cell], sample.starts[cell + 1]
    values, weights = sample.values[first:last], sample.weights[first:last]
    log_sum = _log_sum(values, weights, z, bandwidths[cell], shape)
    return with_tails(log_sum + math.log(slope / totals[cell]), normals[cell], value, smoothing)


@helper
def _densest_span(
    values: Floats, weights: Floats, total: float, least: float, events: float
) -> float:
    """The narrowest range that holds a crowd. The weights add up to `total`; `least` is one."""
    # In a full sample, each point stands for several events.
    wanted = max(total / CROWD, CROWD * max(total / events, least))
    first, held, span = np.uint64(0), 0.0, math.inf
    for last in range(len(values) if events > 2.0 * CROWD else 0):
        held += weights[last]
        while held >= wanted and first <= last:
            span = min(span, values[last] - values[first])
            held -= weights[first]
            first += np.uint64(1)
    return span


@loop
def _quantiles(cells: CellSummaries, surveys: Structured, index: Ints, out: Floats) -> None:
    sample, normals = cells.sample, cells.normals
    for row in range(index.shape[0]):
        for label, number in enumerate(index[row]):
            if number >= 0 and normals[number].events > 2.0 * CROWD:
                first, last = sample.starts[number], sample.starts[number + 1]
                passed, total = sample.weights[first], surveys[number].total
                for k in range(QUANTILES):
                    while passed < (k + 0.501) / QUANTILES * total and first + 1 < last:
                        first += 1
                        passed += sample.weights[first]
                    out[row, label, k] = sample.values[first]


@helper
def _z(scale: Floats, value: float) -> tuple[float, float]:
    """z at `value`, and the slope on its right. Beyond the fences the nearest slope goes on."""
    x, z = scale[0], scale[1]
    low = search(x, 0, len(x) - 1, min(max(value, x[0]), x[-1]))
    while low and x[low] == x[-1]:
        low -= 1
    slope = (z[low + 1] - z[low]) / (x[low + 1] - x[low]) if x[low + 1] > x[low] else 1.0
    return z[low] + slope * (value - x[low]), slope


@loop
def _rescale(cells: CellSummaries, features: Ints, scales: Floats) -> None:
    """Turn the sample's values into z, and each variance into that of z."""
    sample, normals = cells.sample, cells.normals
    for feature in features:
        for number in cells.cell_of[feature]:
            if number >= 0:
                total = mean = m2 = 0.0
                for i in range(sample.starts[number], sample.starts[number + 1]):
                    value = min(
                        max(sample.values[i], scales[feature, 0, 0]), scales[feature, 0, -1]
                    )
                    z = sample.values[i] = _z(scales[feature], value)[0]
                    total, mean, m2 = joined(total, mean, m2, sample.weights[i], z - mean, 0.0)
                # As if one more event had the variance of the ranks themselves.
                events = normals[number].events
                normals[number].variance = (events * m2 / total + 1.0 / 12.0) / (events + 1.0)
