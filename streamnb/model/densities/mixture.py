"""A mixture of normals per cell, by incremental EM (Neal and Hinton, 1998).

EM alone never recovers from a poor start, and never finds a mode that arrives late. So a value
that no component explains starts one of its own, as does every value while the cell is young, and
the pair whose merging loses least (Runnalls, 2007) makes room. A cell has SPARE more components
than it may use, so that a stray value never forces two real modes together.

With smoothing, a component that has settled no longer borrows the width of the others. So a spike
stays a spike, and a long tail does not blur the values beneath it.
"""

import math
from typing import Any, ClassVar

import numpy as np

from streamnb._jit import Flags, Floats, Ints, Record, Records, helper, loop
from streamnb.model.densities import moments
from streamnb.model.densities.density import DETAILED, Cells, Density, around
from streamnb.model.densities.sparse_rows import SparseRows
from streamnb.model.file.arrays import require
from streamnb.model.limits import MIN_WEIGHT
from streamnb.model.options import Options

SPARE = 2
# Thresholds sit off round numbers and ties have a margin, so that on whole-numbered data
# rounding, and hence the feature's unit, decides nothing.
YOUNG = 48.001
UNEXPLAINED = 12.001
MARGIN = 1e-6
# A component of this many events has a width of its own. If that is 0, it is a spike.
SETTLED = 8.001
# No component is narrower than this share of the pooled variance, so that classes with a spike
# at the same value are compared by its weight and not by its width.
SPIKE = 1e-4
# A variance more than this many times another is no guide to it: a sentinel or a tail made it.
SAME_SCALE = 30.0
TINY = 1e-290

COMPONENT = np.dtype([(name, "<f8") for name in ("count", "mean", "m2")])
BELL = np.dtype([(name, "<f8") for name in ("log_height", "mean", "deviation")])
_MARKS = np.linspace(-3.0, 3.0, 5)[:, None]


class Mixture(Density):
    channels: ClassVar = {"mixture": DETAILED}
    stored_as = "components"

    @staticmethod
    def record(options: Options) -> np.dtype[Any]:
        return np.dtype((COMPONENT, options.components + SPARE))

    @staticmethod
    def update(
        records: Records, batch: SparseRows, wanted: Flags, fades: Floats, adaptive: bool
    ) -> None:
        _update(records, batch, wanted, fades, adaptive, np.empty(records.shape[1]))

    @staticmethod
    def check(records: Records) -> None:
        moments.check("components", records)
        require((records["count"].sum(axis=1) >= MIN_WEIGHT / 2).all(), "a mixture is empty")

    def __init__(self, cells: Cells, wanted: Flags, records: Records) -> None:
        super().__init__(cells, wanted, records)
        self.bells = np.zeros((len(records), cells.options.components), BELL)
        # Merging the spare components away is most of the work.
        parts = cells.carried("merged", self.record(cells.options))
        np.copyto(parts.view(float), records.view(float), where=cells.changed[:, None])
        settings = cells.options.smoothing, cells.adaptive
        _fit(parts, cells.index[wanted], cells.normals, *settings, self.bells)

    def log_density(self, features: Ints, values: Floats, out: Floats) -> None:
        at = self.cells.index, self.wanted, features, values
        _log_density(self.bells, *at, out[DETAILED])
        if smoothing := self.cells.options.smoothing:
            moments.add_tails(self.cells.normals, *at, smoothing, out[DETAILED])

    def landmarks(self, feature: int, cells: Ints, points: int) -> Floats:
        means, deviations = self._in_use(cells)
        return np.asarray(means + deviations * _MARKS)

    def knots(self, feature: int, cells: Ints) -> Floats:
        return around(*self._in_use(cells))

    def _in_use(self, cells: Ints) -> tuple[Floats, Floats]:
        bells = self.bells[cells].ravel()
        bells = bells[bells["deviation"] > 0]
        return bells["mean"], bells["deviation"]


DENSITY = Mixture


@helper
def _typical_variance(parts: Records) -> tuple[float, float]:
    """The total weight, and the variance within components apart from the widest."""
    count = m2 = widest = 0.0
    for part in parts:
        count += part.count
        m2 += min(part.m2, widest)
        widest = max(part.m2, widest)
    return count, (m2 / count if m2 > 0.0 else 0.0)


@helper
def _log_variances(parts: Records) -> tuple[float, float]:
    """The weight of the components that have a spread, and their weighted sum of log variances.

    A geometric mean is the scale at which most values lie, however wide a tail is.
    """
    count = total = 0.0
    for part in parts:
        if part.m2 > 0.0:
            count += part.count
            total += part.count * math.log(max(part.m2 / part.count, TINY))
    return count, total


@helper
def _blurred(m2: float, count: float, blur: float, settled: float) -> float:
    """A component's variance plus `blur`, or less if it has settled on a far smaller scale."""
    if count > settled:
        blur = min(blur, SAME_SCALE * m2 / count + SPIKE * blur)
    return m2 / count + blur


@helper
def _merge_closest(parts: Records, settled: float) -> int:
    """Merge two of at least two components; returns the place that is then free."""
    blur = _typical_variance(parts)[1]
    if settled < math.inf and blur > 0.0:
        count, total = _log_variances(parts)
        blur = min(blur, SAME_SCALE * math.exp(total / count))
    if blur == 0.0:
        blur = math.inf
        for i in range(len(parts)):
            for j in range(i):
                if parts[i].count > 0.0 and parts[j].count > 0.0:
                    blur = min(blur, (parts[i].mean - parts[j].mean) ** 2)
    blur = max(0.1 * blur, TINY)
    least, keep, drop = math.inf, 0, 0
    for i in range(len(parts)):
        for j in range(i):
            a, b = parts[j], parts[i]
            if a.count > 0.0 and b.count > 0.0:
                count = a.count + b.count
                between = a.count * (b.count / count) * (a.mean - b.mean) ** 2
                merged = _blurred(a.m2 + b.m2 + between, count, blur, settled)
                loss = a.count * math.log(merged / _blurred(a.m2, a.count, blur, settled))
                loss += b.count * math.log(merged / _blurred(b.m2, b.count, blur, settled))
                if drop == 0 or loss < least * (1.0 - MARGIN):
                    least, keep, drop = loss, j, i
    a, b = parts[keep], parts[drop]
    step = (b.mean - a.mean) * (b.count / (a.count + b.count))
    a.m2 += b.m2 + a.count * (b.mean - a.mean) * step
    a.mean += step
    a.count += b.count
    b.count = b.mean = b.m2 = 0.0
    return drop


@helper
def _absorb(parts: Records, value: float, weight: float, settled: float, shares: Floats) -> bool:
    """One E step and M step, unless the cell is young or no component explains `value`."""
    count, typical = _typical_variance(parts)
    if count < YOUNG * weight or typical < TINY:
        return False
    nearest, total = math.inf, 0.0
    for k in range(len(parts)):
        part = parts[k]
        assumed = typical
        if part.count > settled:
            if part.m2 == 0.0 and value == part.mean:
                part.count += weight
                return True
            assumed = min(typical, max(SAME_SCALE * part.m2 / part.count, TINY))
        precision = (part.count + weight) / (part.m2 + weight * assumed)
        z2 = (value - part.mean) ** 2 * precision
        shares[k] = 0.0
        if part.count > 0.0 and z2 < 3.0 * UNEXPLAINED:
            nearest = min(nearest, z2)
            shares[k] = part.count * math.sqrt(precision) * math.exp(-0.5 * z2)
            total += shares[k]
    if nearest > UNEXPLAINED or not 0.0 < total < math.inf:
        return False
    for k in range(len(parts)):
        if shares[k] > 0.0:
            part, share = parts[k], weight * (shares[k] / total)
            delta = value - part.mean
            step = delta * (share / (part.count + share))
            part.m2 += part.count * delta * step
            part.mean += step
            part.count += share
    return True


@helper
def _start_component(parts: Records, value: float, weight: float, settled: float) -> None:
    free = -1
    for k in range(len(parts)):
        if parts[k].count == 0.0:
            free = k
        elif parts[k].mean == value and parts[k].m2 == 0.0:
            parts[k].count += weight
            return
    part = parts[free if free >= 0 else _merge_closest(parts, settled)]
    part.count, part.mean, part.m2 = weight, value, 0.0


@loop
def _update(
    cells: Records, batch: SparseRows, wanted: Flags, fades: Floats, adaptive: bool, shares: Floats
) -> None:
    """Learn `batch`. `fades` is empty without forgetting; `shares` is room for one E step."""
    for row in range(len(batch.classes)):
        for entry in range(batch.starts[row], batch.starts[row + 1]):
            if wanted[batch.features[entry]]:
                parts = cells[batch.cells[entry]]
                if len(fades):
                    for part in parts:
                        part.count *= fades[entry]
                        part.m2 *= fades[entry]
                        if part.count < 1e-100:
                            part.count = part.mean = part.m2 = 0.0
                value, weight = batch.values[entry], batch.weights[row]
                settled = SETTLED * weight if adaptive else math.inf
                if not _absorb(parts, value, weight, settled, shares):
                    _start_component(parts, value, weight, settled)


@loop
def _fit(
    cells: Records, index: Ints, normals: Records, smoothing: float, adaptive: bool, bells: Records
) -> None:
    """Fill `bells` for the cells of `index`. The spare components of `cells` are merged away."""
    for row in index:
        count = total = 0.0
        for number in row:
            if number >= 0:
                used = 0
                for part in cells[number]:
                    used += part.count > 0.0
                unit = normals[number].count / normals[number].events
                for _ in range(used - bells.shape[1]):
                    _merge_closest(cells[number], SETTLED * unit if adaptive else math.inf)
                own = _log_variances(cells[number])
                count, total = count + own[0], total + own[1]
        usual = SAME_SCALE * math.exp(total / count) if adaptive and count > 0.0 else math.inf
        for number in row:
            if number >= 0:
                floor = max(smoothing * SPIKE * min(normals[number].pooled, usual), TINY)
                _shape(cells[number], normals[number], floor, adaptive, bells[number])


@helper
def _shape(parts: Records, normal: Record, floor: float, adaptive: bool, bells: Records) -> None:
    used = 0
    for part in parts:
        used += part.count > 0.0
    count, typical = _typical_variance(parts)
    # What a component of one value assumes: about a KDE's bandwidth, or its fellows' width.
    assumed = normal.variance * max(normal.events, 1.0) ** -0.4
    if typical > 0.0:
        assumed = min(assumed, typical)
    place = 0
    for part in parts:
        if part.count > 0.0:
            events = normal.events * part.count / count
            lean = 1.0 / (1.0 + events) if used > 1 else 0.0
            variance = part.m2 / part.count
            target = assumed
            if adaptive and events > SETTLED:
                target = min(assumed, SAME_SCALE * max(variance, floor))
            variance += lean * max(target - variance, 0.0)
            if used == 1 or len(bells) == 1:
                variance = normal.variance
            variance = max(variance, floor)
            bell = bells[place]
            bell.mean, bell.deviation = part.mean, math.sqrt(variance)
            bell.log_height = math.log(part.count / count / math.sqrt(2 * math.pi * variance))
            place += 1


@loop
def _log_density(
    bells: Records, index: Ints, wanted: Flags, features: Ints, values: Floats, out: Floats
) -> None:
    for point in range(len(values)):
        if wanted[features[point]]:
            for label, number in enumerate(index[features[point]]):
                if number >= 0:
                    top, total = -math.inf, 0.0
                    for bell in bells[number]:
                        if bell.deviation > 0.0:
                            z = (values[point] - bell.mean) / bell.deviation
                            term = bell.log_height - 0.5 * z * z
                            if term > top:
                                top, total = term, 1.0 + total * math.exp(top - term)
                            elif term > top - 40.0:
                                total += math.exp(term - top)
                    out[point, label] = top + math.log(total)
