"""A mixture of small clusters for each class, which follows curved and scattered shapes.

It learns by incremental classification EM (Celeux and Govaert, 1992): an event goes to its class's
nearest component, whose mean and variances take one Welford step. Distances count a feature by the
root of its relevance, so that noise does not decide them. A class's first events each start a
component.
"""

import math
from typing import ClassVar

import numpy as np

from streamnb._jit import Floats, Ints, kernel, loop, vectorised
from streamnb.model.file.arrays import Ranges
from streamnb.model.joint.space import Points, Space
from streamnb.model.joint.term import COUNT, STUDENT, Block, DensityTerm

COMPONENTS = 32
ALL_COMPONENTS = 1024
# A component follows about this many of its latest events, so that its poor start fades.
MEMORY = 50.0
# The variance within all components counts as this many events in each one's own.
LEAN = 4.0
LEAST_VARIANCE = 0.002
# A component must be nearer by this share, so that on whole numbers rounding decides nothing.
MARGIN = 1e-6


class Mixture(DensityTerm):
    name = "mixture"
    ranges: ClassVar[dict[str, Ranges]] = {
        "counts": COUNT,
        "means": (-100.0, 100.0),
        "variances": (0.0, 1e5),
    }

    def __init__(self, space: Space, classes: int, seed: tuple[int, int]) -> None:
        super().__init__(space, classes, seed)
        size, components = len(space.coordinates), min(COMPONENTS, ALL_COMPONENTS // classes)
        self._metric = np.sqrt(space.relevance[:size] / space.relevance[:size].max(initial=1e-9))
        self.state = {
            "counts": np.zeros((components, classes)),
            "means": np.zeros((size, components, classes)),
            "variances": np.zeros((size, components, classes)),
        }

    def update(self, block: Block) -> None:
        counts, means, variances = self.state.values()
        at = block.points.coordinates, block.classes, block.within_class
        _update(counts, means, variances, self._metric, *at, np.empty(len(counts)))

    def fade(self, factor: float, reserve: float) -> None:
        self.state["counts"] *= self.fading(factor, reserve)

    def fit(self, prior: Floats) -> None:
        counts, means, variances = self.state.values()
        self.prior, self.events = prior, counts.sum(axis=0)
        lanes = len(means), counts.size  # Every component of every class, side by side.
        shares = (counts / np.maximum(self.events, 1e-30)).ravel()
        fitted = _fit(counts.ravel(), variances.reshape(lanes), self._metric, shares)
        self._fitted = means.reshape(lanes), fitted, shares

    def densities(self, points: Points) -> Floats:
        return _densities(*self._fitted, points.coordinates, len(self.prior))

    def attribute(self, points: Points, first: Ints, second: Ints) -> Floats:
        """Each class is stood for by its most probable component."""
        out = np.zeros(points.levels.shape)
        _attribute(*self._fitted, points.coordinates, len(self.prior), first, second, out)
        return out


@loop
def _update(
    counts: Floats,
    means: Floats,
    variances: Floats,
    metric: Floats,
    points: Floats,
    classes: Ints,
    weights: Floats,
    distances: Floats,
) -> None:
    for row, label in enumerate(classes):
        for k in range(len(distances)):
            distances[k] = 0.0
        for j in range(len(metric)):
            value, scale = points[row, j], metric[j]
            for k in range(0 if np.isnan(value) else len(distances)):
                distances[k] += scale * (value - means[j, k, label]) ** 2
        nearest, least = 0, math.inf
        for k in range(len(distances)):
            distance = distances[k] if counts[k, label] > 0.0 else 2 * MARGIN
            if distance < least * (1.0 - MARGIN) - MARGIN:
                nearest, least = k, distance
        share = weights[row] / (min(counts[nearest, label], MEMORY) + weights[row])
        counts[nearest, label] += weights[row]
        for j in range(len(metric)):
            if not np.isnan(points[row, j]):
                delta = points[row, j] - means[j, nearest, label]
                means[j, nearest, label] += share * delta
                variances[j, nearest, label] += share * delta * delta
                variances[j, nearest, label] *= 1.0 - share


@kernel
def _fit(counts: Floats, variances: Floats, metric: Floats, heights: Floats) -> Floats:
    """Reciprocal deviations by feature and component, by which `heights` is also multiplied."""
    out = np.empty(variances.shape)
    for j in range(len(metric)):
        m2 = freedom = 1.0
        for lane, count in enumerate(counts):
            m2 += count * variances[j, lane]
            freedom += max(count - 1.0, 0.0)
        for lane, count in enumerate(counts):
            own = count * variances[j, lane] + LEAN * m2 / freedom
            variance = own / (max(count - 1.0, 0.0) + LEAN) + LEAST_VARIANCE / metric[j]
            out[j, lane] = 1.0 / math.sqrt(variance)
            heights[lane] *= out[j, lane]
    return out


@vectorised
def _weigh(
    means: Floats, precisions: Floats, heights: Floats, point: Floats, sums: Floats, out: Floats
) -> int:
    """Each component's weighted density at `point`; returns how many of its values are present."""
    present = len(point)
    for lane in range(len(out)):
        sums[lane], out[lane] = 0.0, heights[lane]
    for j in range(len(point)):
        value = point[j]
        if np.isnan(value):
            present -= 1
            for lane in range(len(out)):
                out[lane] /= precisions[j, lane]
        else:
            for lane in range(len(out)):
                z = (value - means[j, lane]) * precisions[j, lane]
                sums[lane] += z * z
    freedom = STUDENT - len(point)
    for lane in range(len(out)):
        tail = freedom / (freedom + sums[lane])
        for _ in range(5):
            tail *= tail
        out[lane] *= tail
    return present


@kernel
def _densities(
    means: Floats, precisions: Floats, heights: Floats, points: Floats, classes: int
) -> Floats:
    out = np.empty((len(points), classes))
    sums, parts = np.empty(len(heights)), np.empty(len(heights))
    for row in range(len(points)):
        # One feature alone is no business of a joint term.
        lanes = len(parts) * (_weigh(means, precisions, heights, points[row], sums, parts) > 1)
        for label in range(classes):
            total = 0.0
            for k in range(lanes // classes):
                total += parts[np.uint64(k * classes + label)]
            out[row, label] = total
    return out


@kernel
def _attribute(
    means: Floats,
    precisions: Floats,
    heights: Floats,
    points: Floats,
    classes: int,
    first: Ints,
    second: Ints,
    out: Floats,
) -> None:
    sums, parts, logs = np.empty(len(heights)), np.empty(len(heights)), np.log(precisions)
    for row in range(len(points)):
        _weigh(means, precisions, heights, points[row], sums, parts)
        for label, sign in ((first[row], 1.0), (second[row], -1.0)):
            best, most = label, 0.0
            for lane in range(label, len(parts), classes):
                best, most = lane if parts[lane] > most else best, max(parts[lane], most)
            for j in range(len(means)):
                z = (points[row, j] - means[j, best]) * precisions[j, best]
                out[row, j] += 0.0 if np.isnan(z) else sign * (logs[j, best] - 0.5 * z * z)
