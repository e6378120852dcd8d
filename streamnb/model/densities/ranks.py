"""A scale on which spikes, sentinels and long tails are as easy to smooth as a bell.

One bandwidth cannot serve a feature whose values crowd into a small part of their range. Such a
feature is smoothed over z = rank + distance instead: its rank among the values of all classes, from
0 to 1, plus its distance in a unit that gives the two equal spread. Ranks open up the crowded
places, and set a repeated value apart by as much as it holds. Distance keeps real gaps.

z is piecewise linear and the same for every class, so its slope cancels in a posterior.
"""

import math

import numpy as np

from streamnb._jit import Flags, Floats, Ints, Records, helper, loop
from streamnb.model.densities.density import Cells
from streamnb.model.densities.reservoir import Sample

# Each class gives this many quantiles, if it has as many events. Twice as many become knots.
QUANTILES = 32
# A feature is crowded when a sixteenth of a class, and at least this many events, lie within
# CROWDED standard deviations. That is eight times as dense as the peak of a normal.
CROWD = 16.001
CROWDED = 0.02


class Ranks:
    """The scales of the crowded features, and the sample with their values as z."""

    def __init__(self, cells: Cells, crowded: Flags) -> None:
        self.crowded, sample = crowded, cells.sample
        self.rows = np.cumsum(crowded) - 1
        index, spreads = cells.index[crowded], cells.spreads[crowded]
        quantiles = np.full((*index.shape, QUANTILES), np.inf)
        _quantiles(sample, cells.normals, index, quantiles)
        pooled = np.sort(quantiles.reshape(len(index), -1))
        # By row and knot. The first and last knots are the fences; a repeated value repeats.
        self.x, self.z = np.empty((2, len(index), 2 * QUANTILES + 2))
        self.sample = sample._replace(values=sample.values.copy())
        self.normals = cells.normals.copy()
        _scales(pooled, spreads, self.x, self.z)
        _rescale(self.x, self.z, index, self.sample, self.normals)

    def scaled(self, features: Ints, values: Floats) -> tuple[Floats, Floats]:
        """The values, as z where the feature is crowded, and the log of the slope dz/dx."""
        values, slopes = values.copy(), np.zeros(len(values))
        _look_up(self.x, self.z, self.crowded, self.rows, features, values, slopes)
        return values, slopes

    def unscaled(self, feature: int, z: Floats) -> Floats:
        """The values at `z`, and the knots."""
        x = self.x[self.rows[feature]]
        return np.concatenate([x, np.interp(z.ravel(), self.z[self.rows[feature]], x)])


@helper
def _densest_span(values: Floats, weights: Floats, events: float) -> float:
    least = 1.0
    for weight in weights:
        least = min(least, weight)
    # In a full sample, each point stands for several events.
    wanted = max(1.0 / CROWD, CROWD * max(1.0 / events, least))
    first, held, span = 0, 0.0, math.inf
    for last in range(len(values)):
        held += weights[last]
        while held >= wanted and first <= last:
            span = min(span, values[last] - values[first])
            held -= weights[first]
            first += 1
    return span


@loop
def find_crowded(
    sample: Sample, normals: Records, index: Ints, changed: Flags, surveys: Records, out: Flags
) -> None:
    """Clear `out` for each feature that is not crowded. Whole numbers are a step wide."""
    for feature, row in enumerate(index):
        step, tightest = math.inf, math.inf
        for number in row:
            if out[feature] and number >= 0:
                step = min(step, surveys[number].step)
        for number in row:
            if out[feature] and number >= 0 and normals[number].events > 2.0 * CROWD:
                normal, survey = normals[number], surveys[number]
                if changed[number]:
                    first, last = sample.starts[number], sample.starts[number + 1]
                    points = sample.values[first:last], sample.weights[first:last]
                    survey.span = _densest_span(*points, normal.events)
                tightest = min(tightest, (survey.span + step) / math.sqrt(normal.variance))
        out[feature] = tightest < CROWDED


@loop
def _quantiles(sample: Sample, normals: Records, index: Ints, out: Floats) -> None:
    for row in range(index.shape[0]):
        for label, number in enumerate(index[row]):
            if number >= 0 and normals[number].events > 2.0 * CROWD:
                first, last = sample.starts[number], sample.starts[number + 1]
                total = 0.0
                for i in range(first, last):
                    total += sample.weights[i]
                passed = sample.weights[first]
                for k in range(QUANTILES):
                    while passed < (k + 0.501) / QUANTILES * total and first + 1 < last:
                        first += 1
                        passed += sample.weights[first]
                    out[row, label, k] = sample.values[first]


@loop
def _scales(pooled: Floats, spreads: Records, x: Floats, z: Floats) -> None:
    knots = x.shape[1] - 2
    for row, spread in enumerate(spreads):
        count = 0
        for value in pooled[row]:
            count += value < math.inf
        x[row, 0], x[row, -1] = spread.low, spread.high
        for k in range(knots):
            value = pooled[row, (2 * k + 1) * count // (2 * knots)]
            x[row, k + 1] = min(max(value, spread.low), spread.high)
        for k in range(knots + 1):  # Knots too close for the slope between them to be finite.
            if x[row, k + 1] - x[row, k] < 1e-30 * math.sqrt(spread.variance):
                x[row, k + 1] = x[row, k]
        first = 0
        for k in range(knots + 2):
            if k == knots + 1 or x[row, k + 1] > x[row, k]:
                distance = (x[row, k] - spread.mean) / math.sqrt(12.0 * spread.variance)
                for same in range(first, k + 1):
                    z[row, same] = 0.5 * (first + k) / knots + distance
                first = k + 1


@helper
def _at(x: Floats, z: Floats, value: float) -> tuple[float, float]:
    """z at `value`, which is level beyond the fences, and the slope on its right."""
    low, high = 0, len(x) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if x[middle] <= value and x[middle] < x[-1]:
            low = middle
        else:
            high = middle
    while x[high] == x[low] and high < len(x) - 1:
        high += 1
    slope = (z[high] - z[low]) / (x[high] - x[low]) if x[high] > x[low] else 1.0
    return z[low] + slope * (min(max(value, x[0]), x[-1]) - x[low]), slope


@loop
def _rescale(x: Floats, z: Floats, index: Ints, sample: Sample, normals: Records) -> None:
    """Turn the sample's values into z, and each variance into that of z."""
    for row in range(len(index)):
        for number in index[row]:
            if number >= 0:
                total = mean = m2 = 0.0
                for i in range(sample.starts[number], sample.starts[number + 1]):
                    value = sample.values[i] = _at(x[row], z[row], sample.values[i])[0]
                    delta = value - mean
                    step = delta * (sample.weights[i] / (total + sample.weights[i]))
                    mean, m2 = mean + step, m2 + total * delta * step
                    total += sample.weights[i]
                # As if one more event had the variance of the ranks themselves.
                events = normals[number].events
                normals[number].variance = (events * m2 / total + 1.0 / 12.0) / (events + 1.0)


@loop
def _look_up(
    x: Floats, z: Floats, crowded: Flags, rows: Ints, features: Ints, values: Floats, slopes: Floats
) -> None:
    for point, feature in enumerate(features):
        if crowded[feature]:
            values[point], slope = _at(x[rows[feature]], z[rows[feature]], values[point])
            slopes[point] = math.log(slope)
