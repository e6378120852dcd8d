"""One multivariate density for each class, from a covariance matrix by Welford's method.

A class's matrix leans on the pooled one by as many events as it takes to have full rank. A missing
value is marginalised exactly when scoring. When learning it counts for nothing, which weakens that
feature's correlations and keeps the matrix positive definite.
"""

import math
from typing import ClassVar

import numpy as np

from streamnb._jit import Floats, Ints, helper, kernel, loop, vectorised
from streamnb.model.file.arrays import Ranges
from streamnb.model.joint.space import Points, Space
from streamnb.model.joint.term import COUNT, STUDENT, Block, DensityTerm

# Features that are functions of each other would otherwise have no variance left.
RIDGE = 1e-5
# Marginalising costs the square of this. An event that lacks more gets no evidence.
MOST_MISSING = 8


class Covariance(DensityTerm):
    name = "covariance"
    ranges: ClassVar[dict[str, Ranges]] = {
        "counts": COUNT,
        "means": (-100.0, 100.0),
        "m2": (-1e70, 1e70),
    }

    def __init__(self, space: Space, classes: int, seed: tuple[int, int]) -> None:
        super().__init__(space, classes, seed)
        size = len(space.coordinates)
        self.lean = size + 2.0
        self.state = {
            "counts": np.zeros((size, classes)),
            "means": np.zeros((size, classes)),
            "m2": np.zeros((size, size, classes)),  # The lower triangle.
        }

    def update(self, block: Block) -> None:
        counts, means, m2 = self.state.values()
        at = block.points.coordinates, block.classes, block.within_class
        _update(counts, means, m2, *at, np.empty(len(means)))

    def fade(self, factor: float, reserve: float) -> None:
        factors = self.fading(factor, reserve)
        self.state["counts"] *= factors
        self.state["m2"] *= factors

    def fit(self, prior: Floats) -> None:
        counts, means, m2 = self.state.values()
        self.prior, self.events = prior, counts.max(axis=0, initial=0.0)
        self._whitening, self._heights = _factorise(counts, m2, self.lean)
        self._means = means

    def densities(self, points: Points) -> Floats:
        return _measure(self._means, self._whitening, self._heights, points.coordinates)[0]

    def distances(self, points: Points) -> Floats:
        """Squared Mahalanobis distances by event and class; NaN where too much is missing."""
        return _measure(self._means, self._whitening, self._heights, points.coordinates)[1]

    def attribute(self, points: Points, first: Ints, second: Ints) -> Floats:
        out = np.zeros(points.levels.shape)
        for classes, sign in ((first, -0.5), (second, 0.5)):
            _add_distance_parts(
                self._means, self._whitening, points.coordinates, classes, sign, out
            )
        return out


@loop
def _update(
    counts: Floats,
    means: Floats,
    m2: Floats,
    points: Floats,
    classes: Ints,
    weights: Floats,
    deltas: Floats,
) -> None:
    for row, label in enumerate(classes):
        for i in range(len(deltas)):
            deltas[i] = 0.0
            if np.isnan(points[row, i]):
                continue
            delta, count = points[row, i] - means[i, label], counts[i, label]
            share = weights[row] / (count + weights[row])
            counts[i, label] += weights[row]
            means[i, label] += delta * share
            deltas[i] = delta * math.sqrt(count * share)
            for j in range(i + 1):
                m2[i, j, label] += deltas[i] * deltas[j]


@kernel
def _factorise(counts: Floats, m2: Floats, lean: float) -> tuple[Floats, Floats]:
    """Each class's inverse Cholesky factor, by column, row and class, and its determinant."""
    size, classes = counts.shape
    whitening, heights = np.zeros((size, size, classes)), np.empty(classes)
    pooled, lower, roots = np.zeros((size, size)), np.zeros((size, size)), np.zeros(size)
    for i in range(size):
        roots[i] = 1.0
        for label in range(classes):
            roots[i] += counts[i, label]
        roots[i] = math.sqrt(roots[i])
        for j in range(i + 1):
            pooled[i, j] = i == j
            for label in range(classes):
                pooled[i, j] += m2[i, j, label]
            pooled[i, j] /= roots[i] * roots[j]
    for label in range(classes):
        heights[label] = 1.0
        for i in range(size):
            roots[i] = math.sqrt(counts[i, label] + lean)
            for j in range(i + 1):
                rest = (m2[i, j, label] + lean * pooled[i, j]) / (roots[i] * roots[j])
                for k in range(j):
                    rest -= lower[i, k] * lower[j, k]
                lower[i, j] = rest / lower[j, j] if j < i else math.sqrt(max(rest, 0.0) + RIDGE)
            heights[label] /= lower[i, i]
            for j in range(i + 1):
                rest = 1.0 * (i == j)
                for k in range(j, i):
                    rest -= lower[i, k] * whitening[j, k, label]
                whitening[j, i, label] = rest / lower[i, i]
    return whitening, heights


@vectorised
def _dot(first: Floats, second: Floats) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@helper
def _project_out(vectors: Floats, count: int) -> float:
    """Make `vectors[count]` orthogonal to those before; returns the volume that they span.

    Gram-Schmidt on the missing features' columns: a marginal distance is the least distance over
    the missing values, and the marginal determinant differs by this volume.
    """
    volume = 1.0
    for i in range(count):
        squared = _dot(vectors[i], vectors[i])
        volume *= squared
        for j in range(i + 1, count + 1):
            along = _dot(vectors[i], vectors[j]) / squared
            for k in range(vectors.shape[1]):
                vectors[j, k] -= along * vectors[i, k]
    return math.sqrt(volume)


@kernel
def _measure(
    means: Floats, whitening: Floats, heights: Floats, points: Floats
) -> tuple[Floats, Floats]:
    """Densities and squared distances."""
    size, classes = means.shape
    densities, distances = np.zeros((len(points), classes)), np.empty((len(points), classes))
    columns = whitening.reshape(size, size * classes)
    origin, white = np.zeros(size * classes), np.empty(size * classes)
    missing, vectors = np.empty(size, np.int64), np.empty((MOST_MISSING + 1, size))
    for j in range(size):
        for i in range(j, size):
            for label in range(classes):
                origin[i * classes + label] -= whitening[j, i, label] * means[j, label]
    for row in range(len(points)):
        count = _whiten(columns, origin, points[row], white, missing)
        for label in range(classes):
            distances[row, label] = np.nan
            if count > min(MOST_MISSING, size - 2):
                continue
            for i in range(size):
                vectors[count, i] = white[i * classes + label]
            height = heights[label]
            if count:
                for m in range(count):
                    for i in range(size):
                        vectors[m, i] = whitening[missing[m], i, label]
                height /= _project_out(vectors, count)
            distances[row, label] = distance = _dot(vectors[count], vectors[count])
            tail = 1.0 / (1.0 + distance / (STUDENT - size))
            for _ in range(5):
                tail *= tail
            densities[row, label] = height * tail
    return densities, distances


@vectorised
def _whiten(columns: Floats, origin: Floats, point: Floats, out: Floats, missing: Ints) -> int:
    """For all classes at once. Lists the features that are missing, and returns how many."""
    count = 0
    for lane in range(len(out)):
        out[lane] = origin[lane]
    for j in range(len(point)):
        value = point[j]
        if np.isnan(value):
            missing[count] = j
            count += 1
        else:
            for lane in range(len(out)):
                out[lane] += value * columns[j, lane]
    return count


@loop
def _add_distance_parts(
    means: Floats, whitening: Floats, points: Floats, classes: Ints, scale: float, out: Floats
) -> None:
    """A squared distance is the sum of each deviation times its entry of precision · deviations."""
    for row, label in enumerate(classes):
        for i in range(len(means)):
            white = 0.0
            for j in range(i + 1):
                if not np.isnan(points[row, j]):
                    white += whitening[j, i, label] * (points[row, j] - means[j, label])
            for j in range(i + 1):
                if not np.isnan(points[row, j]):
                    part = whitening[j, i, label] * (points[row, j] - means[j, label])
                    out[row, j] += scale * white * part
