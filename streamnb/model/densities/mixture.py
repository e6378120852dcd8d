"""A mixture of normals per cell, by incremental EM (Neal and Hinton, 1998).

EM alone never recovers from a poor start, and never finds a mode that arrives late. So a value
that no component explains starts one of its own, as does every value while the cell is young, and
the pair whose merging loses least (Runnalls, 2007) makes room. A cell has SPARE more components
than it may use, so that a stray value never forces two real modes together.

With smoothing, a component that has settled no longer borrows the width of the others. So a spike
stays a spike, and a long tail does not blur the values beneath it.
"""

import math
from typing import Any, ClassVar, Self

import numpy as np

from streamnb.jit import Flags, Floats, Ints, Record, Structured, helper, inlined, loop
from streamnb.lanes import exp, if_below, padded, quad_sum, quads
from streamnb.model.bins import around
from streamnb.model.densities import moments
from streamnb.model.densities.density import DETAILED, CellSummaries, Density, SparseRows, pointwise
from streamnb.model.densities.moments import TINY, with_tails
from streamnb.model.file.storage import floats, require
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

COMPONENT = floats("count", "mean", "m2")
BELL = floats("log_height", "mean", "deviation")


class Mixture(Density):
    channels: ClassVar = {"mixture": DETAILED}
    stored_as = "components"
    merged: Structured  # By cell: its components, with the spare ones merged away.

    @staticmethod
    def record(options: Options) -> np.dtype[Any]:
        return np.dtype((COMPONENT, (options.components + SPARE,)))

    @staticmethod
    def update(records: Structured, batch: SparseRows, wanted: Flags, adaptive: bool) -> None:
        _update(records, batch, wanted, adaptive, np.zeros((5, padded(records.shape[1]))))

    @staticmethod
    def check(records: Structured) -> None:
        moments.check("components", records)
        require((records["count"].sum(axis=1) >= MIN_WEIGHT / 2).all(), "a mixture is empty")

    def fit(self, records: Structured, previous: Self | None) -> None:
        self.bells = np.zeros((len(records), self.options.components), BELL)
        # Merging is most of the work. Only a fit reads the result, so the next may take it over.
        self.merged = previous.merged if previous else np.zeros(records.shape, COMPONENT)
        _fit(self.cells, records, self.merged, np.empty(records.shape[1]), self.bells)

    def log_density(self, features: Ints, values: Floats, out: Floats) -> None:
        fitted = self.bells, self.cells.normals, self.cells.smoothing
        _log_density(fitted, self.cells.cell_of, features, values, out[DETAILED])

    def knots(self, feature: int, cells: Ints) -> Floats:
        bells = self.bells[cells].ravel()
        bells = bells[bells["deviation"] > 0]
        return around(bells["mean"], bells["deviation"])


@inlined
def _typical_variance(parts: Structured) -> tuple[float, float]:
    """The total weight, and the variance within components apart from the widest."""
    count = m2 = widest = 0.0
    for part in parts:
        count += part.count
        m2 += min(part.m2, widest)
        widest = max(part.m2, widest)
    return count, (m2 / count if m2 > 0.0 else 0.0)


@helper
def _log_variances(parts: Structured) -> tuple[float, float]:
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
def _merge_closest(parts: Structured, settled: float, logs: Floats) -> int:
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
        logs[i] = math.log(_blurred(parts[i].m2, parts[i].count, blur, settled))
        for j in range(i):
            a, b = parts[j], parts[i]
            if a.count > 0.0 and b.count > 0.0:
                count = a.count + b.count
                between = a.count * (b.count / count) * (a.mean - b.mean) ** 2
                merged = math.log(_blurred(a.m2 + b.m2 + between, count, blur, settled))
                loss = a.count * (merged - logs[j]) + b.count * (merged - logs[i])
                if drop == 0 or loss < least * (1.0 - MARGIN):
                    least, keep, drop = loss, j, i
    a, b = parts[keep], parts[drop]
    a.count, a.mean, a.m2 = moments.joined(a.count, a.mean, a.m2, b.count, b.mean - a.mean, b.m2)
    b.count = b.mean = b.m2 = 0.0
    return drop


@inlined
def _absorb(parts: Structured, value: float, weight: float, settled: float, room: Floats) -> bool:
    """One E step and M step, unless the cell is young or no component explains `value`."""
    count, typical = _typical_variance(parts)
    if count < YOUNG * weight or typical < TINY:
        return False
    for k in range(len(parts)):
        part = parts[k]
        if (value == part.mean) & (part.m2 == 0.0) & (part.count > settled):
            part.count += weight
            return True
        room[0, k], room[1, k], room[2, k] = part.count, value - part.mean, part.m2
    own, explained, total = quads(room), 0.0, 0.0
    for quad in range(own.shape[1]):
        counts, gaps, m2 = own[0, quad], own[1, quad], own[2, quad]
        narrower = min(max(SAME_SCALE * m2 / counts, TINY), typical)
        precision = (counts + weight) / (m2 + weight * if_below(settled, counts, narrower, typical))
        z2 = if_below(0.0, counts, gaps * gaps * precision, math.inf)
        height = counts * math.sqrt(precision) * exp(-0.5 * z2, 8)
        own[3, quad] = if_below(z2, 3.0 * UNEXPLAINED, height, 0.0)
        explained, total = explained + if_below(z2, UNEXPLAINED, 1.0, 0.0), total + own[3, quad]
    scale = weight / quad_sum(total)
    if not (quad_sum(explained) and 0.0 < scale < math.inf):
        return False
    for k in range(len(parts)):
        part = parts[k]
        after = moments.joined(part.count, part.mean, part.m2, scale * room[3, k], room[1, k], 0.0)
        part.count, part.mean, part.m2 = after
    return True


@loop
def _update(
    cells: Structured, batch: SparseRows, wanted: Flags, adaptive: bool, room: Floats
) -> None:
    """Learn `batch`. `room` is for one E step."""
    for row, weight in enumerate(batch.weights):
        settled = SETTLED * weight if adaptive else math.inf
        for entry in range(batch.starts[row], batch.starts[row + 1]):
            if not wanted[batch.features[entry]]:
                continue
            parts, value, fade = cells[batch.cells[entry]], batch.values[entry], batch.fades[entry]
            if fade < 1.0:
                for part in parts:
                    part.count, part.m2 = part.count * fade, part.m2 * fade
                    if part.count < 1e-100:
                        part.count = part.mean = part.m2 = 0.0
            if _absorb(parts, value, weight, settled, room):
                continue
            place = -1  # Of a spike at this value, or else a free one.
            for k, part in enumerate(parts):
                is_spike = part.count > 0.0 and part.mean == value and part.m2 == 0.0
                place = k if is_spike or part.count == 0.0 else place
                if is_spike:
                    break
            part = parts[place if place >= 0 else _merge_closest(parts, settled, room[4])]
            part.count, part.mean, part.m2 = part.count + weight, value, 0.0


@loop
def _fit(
    cells: CellSummaries, learned: Structured, merged: Structured, room: Floats, bells: Structured
) -> None:
    """Bring `merged` up to date with the `learned` components, and fill `bells` from it."""
    normals, adaptive = cells.normals, cells.adaptive
    for row in cells.cell_of:
        count = total = 0.0
        for number in row:
            if number >= 0:
                used = 0
                for k in range(merged.shape[1] if cells.changed[number] else 0):
                    merged[number, k] = learned[number, k]
                    used += learned[number, k].count > 0.0
                unit = normals[number].count / normals[number].events
                for _ in range(used - bells.shape[1]):
                    _merge_closest(merged[number], SETTLED * unit if adaptive else math.inf, room)
                own = _log_variances(merged[number])
                count, total = count + own[0], total + own[1]
        usual = SAME_SCALE * math.exp(total / count) if adaptive and count > 0.0 else math.inf
        for number in row:
            if number >= 0:
                floor = max(cells.smoothing * SPIKE * min(normals[number].pooled, usual), TINY)
                _shape(merged[number], normals[number], floor, adaptive, bells[number])


@helper
def _shape(
    parts: Structured, normal: Record, floor: float, adaptive: bool, bells: Structured
) -> None:
    used = 0
    for part in parts:
        used += part.count > 0.0
    count, typical = _typical_variance(parts)
    # What a component of one value assumes: about a KDE's bandwidth, or its fellows' width.
    assumed = normal.variance * max(normal.events, 1.0) ** -0.4
    assumed, place = min(assumed, typical) if typical > 0.0 else assumed, 0
    for part in parts:
        if part.count > 0.0:
            events = normal.events * part.count / count
            lean = 1.0 / (1.0 + events) if used > 1 else 0.0
            variance, target = part.m2 / part.count, assumed
            if adaptive and events > SETTLED:
                target = min(assumed, SAME_SCALE * max(variance, floor))
            variance += lean * max(target - variance, 0.0)
            variance = max(normal.variance if used == 1 else variance, floor)
            bell = bells[place]
            bell.mean, bell.deviation = part.mean, math.sqrt(variance)
            bell.log_height = math.log(part.count / count / math.sqrt(2 * math.pi * variance))
            place += 1


@pointwise
def _log_density(fitted: Any, feature: int, cell: int, value: float) -> float:
    (bells, normals, smoothing), top, total = fitted, -math.inf, 0.0
    for bell in bells[cell]:
        if bell.deviation > 0.0:
            z = (value - bell.mean) / bell.deviation
            term = bell.log_height - 0.5 * z * z
            if term > top:
                top, total = term, 1.0 + total * math.exp(top - term)
            elif term > top - 40.0:
                total += math.exp(term - top)
    return with_tails(top + math.log(total), normals[cell], value, smoothing)
