"""Kernel density estimates over a cell's sorted support points.

Only the points within a kernel's reach of the query are visited. The Gaussian kernel's reach is
measured from the nearest point, so its log density stays exact far from all data. A feature with
spikes or a long tail is smoothed on the scale of `ranks`.
"""

import math
from typing import ClassVar

import numpy as np

from streamnb._jit import Flags, Floats, Ints, Records, helper, loop, vectorised
from streamnb.model.densities import moments
from streamnb.model.densities.density import PIECES, SMOOTH, Cells, Density, around
from streamnb.model.densities.ranks import Ranks, find_crowded
from streamnb.model.densities.reservoir import Sample
from streamnb.model.options import Options

GAUSSIAN, EPANECHNIKOV, BOX = range(3)
KERNELS = {"gaussian": GAUSSIAN, "epanechnikov": EPANECHNIKOV, "box": BOX}
SILVERMAN, SCOTT = -1.0, -2.0
RULES = {"silverman": SILVERMAN, "scott": SCOTT}
# Bandwidths that smooth as much as the Gaussian's 1 (Marron and Nolan, 1988).
EQUIVALENT = (1.0, (30.0 * math.sqrt(math.pi)) ** 0.2, (9.0 * math.sqrt(math.pi)) ** 0.2)
# A point this close to the edge is on it, whatever rounding made of the distance.
EDGE = 1e-9
# Terms below exp(-REACH) of the nearest point's are left out.
REACH = 36.0
# On the scale of ranks, classes with more events than this share one bandwidth.
QUORUM = 32.0

# Of one cell's sample: its weight, its least step, its interquartile range and its densest span.
SURVEY = np.dtype([(name, "<f8") for name in ("total", "step", "quartiles", "span")])


class Kde(Density):
    channels: ClassVar = {"kde": SMOOTH}

    @staticmethod
    def sample_size(options: Options) -> int:
        return options.reservoir

    def __init__(self, cells: Cells, wanted: Flags, records: Records) -> None:
        super().__init__(cells, wanted, records)
        options, self.bandwidths = cells.options, np.zeros(len(cells.normals))
        self.shape, rule = KERNELS[options.kernel], options.bandwidth
        rule = RULES[rule] if isinstance(rule, str) else rule
        settings = self.shape, rule, float(options.reservoir), options.smoothing
        self.ranks, self.sample, normals = None, cells.sample, cells.normals
        crowded = wanted & (cells.adaptive and rule < 0.0)
        surveys, at = cells.carried("surveys", SURVEY), (normals, cells.index, cells.changed)
        _survey(cells.sample, *at, wanted, float(options.reservoir), surveys)
        find_crowded(cells.sample, *at, surveys, crowded)
        if crowded.any():
            self.ranks = Ranks(cells, crowded)
            self.sample, normals = self.ranks.sample, self.ranks.normals
        _fit(surveys, cells.index, wanted, crowded, normals, settings, self.bandwidths)

    def log_density(self, features: Ints, values: Floats, out: Floats) -> None:
        index, wanted, logs = self.cells.index, self.wanted, out[SMOOTH]
        scaled, slopes = self.ranks.scaled(features, values) if self.ranks else (values, None)
        _log_density(
            self.sample, self.bandwidths, self.shape, index, wanted, features, scaled, logs
        )
        if slopes is not None:
            logs += slopes[:, None]
        if smoothing := self.cells.options.smoothing:
            moments.add_tails(self.cells.normals, index, wanted, features, values, smoothing, logs)

    def landmarks(self, feature: int, cells: Ints, points: int) -> Floats:
        if self.ranks and self.ranks.crowded[feature]:
            return np.tile(self.ranks.x[self.ranks.rows[feature], 1:-1], len(cells))
        first, last = self.sample.starts[cells], self.sample.starts[cells + 1] - 1
        places = np.arange(points)[:, None] * (last - first) / (points - 1)
        return self.sample.values[first + np.rint(places).astype(np.int64)]

    def knots(self, feature: int, cells: Ints) -> Floats:
        supports = [self.sample.of(cell)[0] for cell in cells.tolist()]
        points = np.concatenate(supports)
        widths = np.repeat(self.bandwidths[cells], list(map(len, supports)))
        if self.shape == GAUSSIAN:
            knots = around(points, widths)
        else:
            reach = widths * (1 + EDGE if self.shape == BOX else 1 - EDGE)
            knots = np.concatenate([points - reach, np.nextafter(points + reach, np.inf)])
        if self.ranks and self.ranks.crowded[feature]:
            return self.ranks.unscaled(feature, np.unique(knots))
        return knots

    def pieces(self, cells: Ints) -> int:
        """A compact kernel has two edges for each support point."""
        points = int((self.sample.starts[cells + 1] - self.sample.starts[cells]).sum())
        return PIECES + 3 * points * (self.shape != GAUSSIAN)


DENSITY = Kde


@helper
def _quantile(values: Floats, weights: Floats, share: float, total: float, events: float) -> float:
    """The mean over one event's worth of weight, which for equal weights interpolates linearly."""
    width = total / events
    start = share * (total - width)
    result = passed = 0.0
    origin = values[len(values) // 2]
    for i in range(len(values)):
        overlap = min(passed + weights[i], start + width) - max(passed, start)
        if overlap > 1e-9 * width:
            result += (values[i] - origin) * (overlap / width)
        passed += weights[i]
        if passed > start + width:
            break
    return result


@loop
def _survey(
    sample: Sample,
    normals: Records,
    index: Ints,
    changed: Flags,
    wanted: Flags,
    most: float,
    surveys: Records,
) -> None:
    """Scale each cell's weights in `sample` to sum to 1, and survey the `changed` cells."""
    for feature in range(len(index)):
        for number in index[feature]:
            if number < 0 or not wanted[feature]:
                continue
            values = sample.values[sample.starts[number] : sample.starts[number + 1]]
            weights = sample.weights[sample.starts[number] : sample.starts[number + 1]]
            survey = surveys[number]
            if changed[number]:
                total, step = weights[0], math.inf
                for i in range(1, len(values)):
                    total, step = total + weights[i], min(step, values[i] - values[i - 1])
                survey.total, survey.step = total, step
            total = survey.total
            for i in range(len(weights)):
                weights[i] /= total
            if changed[number]:
                events = min(max(normals[number].events, 1.0), most)
                survey.quartiles = _quantile(values, weights, 0.75, 1.0, events)
                survey.quartiles -= _quantile(values, weights, 0.25, 1.0, events)


@helper
def _share_bandwidth(row: Ints, normals: Records, bandwidths: Floats) -> None:
    """Classes with a spike at one value must be compared by its weight, and not by its width."""
    total = count = 0.0
    for number in row:
        if number >= 0 and normals[number].events > QUORUM:
            total, count = total + bandwidths[number], count + 1.0
    for number in row:
        if number >= 0 and normals[number].events > QUORUM:
            bandwidths[number] = total / count


@loop
def _fit(
    surveys: Records,
    index: Ints,
    wanted: Flags,
    crowded: Flags,
    normals: Records,
    settings: tuple[int, float, float, float],
    bandwidths: Floats,
) -> None:
    """Fill `bandwidths` by cell."""
    shape, rule, most, smoothing = settings
    for feature in range(len(index)):
        if not wanted[feature]:
            continue
        step = math.inf  # The least between two values of one class: 1 for whole numbers.
        for number in index[feature]:
            if number >= 0 and not crowded[feature]:
                step = min(step, surveys[number].step)
        floor = 0.5 * min(smoothing, 1.0) * step if step < math.inf else 0.0
        for number in index[feature]:
            if number < 0:
                continue
            events = min(max(normals[number].events, 1.0), most)
            spread = math.sqrt(normals[number].variance)
            quartiles = surveys[number].quartiles
            if rule == SILVERMAN and not crowded[feature] and quartiles > 1e-6 * spread:
                spread = min(spread, quartiles / 1.34)
            width = (0.9 if rule == SILVERMAN else 1.06) * spread * events**-0.2
            bandwidths[number] = rule if rule > 0.0 else EQUIVALENT[shape] * max(width, floor)
        if crowded[feature]:
            _share_bandwidth(index[feature], normals, bandwidths)


@helper
def _below(values: Floats, value: float) -> int:
    """How many of the sorted `values`, at least one, are below `value`."""
    place, span = 0, len(values)
    while span > 1:
        half = span >> 1
        place += half * (values[np.uint64(place + half - 1)] < value)
        span -= half
    return place + int(values[place] < value)


@vectorised
def _bells(values: Floats, weights: Floats, value: float, scale: float, offset: float) -> float:
    """Σ weight · exp(offset - u²/2), for exponents from -REACH to 0."""
    total = 0.0
    for i in range(len(values)):
        u = (values[i] - value) * scale
        # The library's exp cannot be vectorised: take a series for exp(t / 256), and square it.
        t = (offset - 0.5 * u * u) * (1.0 / 256.0)
        e = 1 / 24 + t * (1 / 120 + t * (1 / 720 + t * (1 / 5040)))
        e = 1.0 + t * (1.0 + t * (1 / 2 + t * (1 / 6 + t * e)))
        for _ in range(8):
            e *= e
        total += weights[i] * e
    return total


@vectorised
def _arches(values: Floats, weights: Floats, value: float, scale: float, bend: float) -> float:
    """Σ weight · (1 - bend · u²)."""
    total = 0.0
    for i in range(len(values)):
        u = (values[i] - value) * scale
        total += weights[i] * (1.0 - bend * u * u)
    return total


@helper
def _log_sum(values: Floats, weights: Floats, value: float, width: float, shape: int) -> float:
    if shape == GAUSSIAN:
        place = _below(values, value)
        nearest = min(
            abs(value - values[max(place - 1, 0)]), abs(values[min(place, len(values) - 1)] - value)
        )
        offset = 0.5 * (nearest / width) ** 2
        if offset > 1e12:  # Rounding would swamp the other terms.
            return -float(offset)
        reach = width * math.sqrt(2.0 * (offset + REACH))
    else:
        offset, reach = 0.0, width * (1.0 + EDGE if shape == BOX else 1.0 - EDGE)
    first, last = _below(values, value - reach), _below(values, value + reach)
    while last < len(values) and values[last] <= value + reach:
        last += 1
    values, weights = values[first:last], weights[first:last]
    if shape == GAUSSIAN:
        total = _bells(values, weights, value, 1.0 / width, offset) / math.sqrt(2.0 * math.pi)
    elif shape == EPANECHNIKOV:
        total = 0.75 * _arches(values, weights, value, 1.0 / width, 1.0)
    else:
        total = 0.5 * _arches(values, weights, value, 1.0 / width, 0.0)
    return math.log(total / width) - offset if 0.0 < total < math.inf else -math.inf


@loop
def _log_density(
    sample: Sample,
    bandwidths: Floats,
    shape: int,
    index: Ints,
    wanted: Flags,
    features: Ints,
    values: Floats,
    out: Floats,
) -> None:
    for point in range(len(values)):
        if wanted[features[point]]:
            for label, number in enumerate(index[features[point]]):
                if number >= 0:
                    first, last = sample.starts[number], sample.starts[number + 1]
                    support, weights = sample.values[first:last], sample.weights[first:last]
                    out[point, label] = _log_sum(
                        support, weights, values[point], bandwidths[number], shape
                    )
