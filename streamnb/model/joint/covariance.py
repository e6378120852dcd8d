"""One multivariate density for each class, from a covariance matrix by Welford's method.

A class's matrix leans on the pooled one by as many events as it takes to have full rank. A missing
value is marginalised exactly when scoring. When learning it counts for nothing, which weakens that
feature's correlations and keeps the matrix positive definite.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from streamnb._jit import Floats, Ints, Reals, helper, kernel, loop
from streamnb._lanes import Lanes, if_below, lanes
from streamnb.model.file.storage import ArrayReader, Stored, blank, require_within
from streamnb.model.joint.space import Points, Space
from streamnb.model.joint.term import STUDENT, TILE, Block, DensityTerm, add_contrast, load_tile
from streamnb.model.limits import COUNT

# Features that are functions of each other would otherwise have no variance left.
RIDGE = 1e-5
# Marginalising costs the square of this. An event that lacks more gets no evidence.
MOST_MISSING = 8


class Moments(NamedTuple):
    counts: Annotated[Floats, Stored(float, "numbers", "classes", within=COUNT)]
    means: Annotated[Floats, Stored(float, "numbers", "classes", within=(-100.0, 100.0))]
    # The lower triangle.
    m2: Annotated[Floats, Stored(float, "numbers", "numbers", "classes", within=(-1e70, 1e70))]


class Covariance(DensityTerm):
    name, faded = "covariance", ("counts", "m2")
    state: Moments

    def __init__(self, space: Space, classes: int, seed: tuple[int, int]) -> None:
        self.sizes = {"numbers": len(space.coordinates), "classes": classes}
        self.state, self.lean = blank(Moments, **self.sizes), len(space.coordinates) + 2.0

    def update(self, block: Block) -> None:
        _update(self.state, block, np.empty(len(self.state.means)))

    def fit(self, prior: Floats, precision: Any) -> None:
        """Find each class's inverse Cholesky factor. A last column takes away the mean."""
        (counts, means, m2), unit = self.state, np.eye(len(self.state.counts))
        total, own = np.sqrt(1.0 + counts.sum(axis=1)), np.sqrt(counts + self.lean)
        pooled = (unit + m2.sum(axis=2)) / (total[:, None] * total)
        matrices = ((m2 + self.lean * pooled[..., None]) / (own[:, None] * own)).transpose(2, 0, 1)
        inverse = np.linalg.inv(np.linalg.cholesky(matrices + RIDGE * unit))
        centres = inverse @ means.T[..., None]
        self._whitening = np.concatenate([inverse, -centres], axis=2, dtype=precision)
        self._scales = inverse.diagonal(0, 1, 2).prod(axis=1) ** (-2 / STUDENT)
        self.events = counts.max(axis=0, initial=0.0)
        super().fit(prior, precision)

    def restore(self, reader: ArrayReader) -> None:
        """`fit` needs variances that coordinates could have, with none below 0."""
        super().restore(reader)
        own = np.sqrt(self.state.counts + self.lean)
        variances = np.linalg.eigvalsh((self.state.m2 / (own[:, None] * own)).transpose(2, 0, 1))
        require_within("covariance.m2", variances, (-RIDGE / 100, 1e6))

    def add_evidence(self, points: Points, weight: float, logits: Floats) -> None:
        fitted = self._whitening, self._scales, self.beliefs
        _measure(fitted, points.coordinates, weight, logits, np.empty((0, 0)))

    def distances(self, points: Points) -> Floats:
        """Squared Mahalanobis distances by event and class; NaN where too much is missing."""
        logits, distances = np.full((2, len(points.levels), len(self._scales)), np.nan)
        fitted = self._whitening, self._scales, self.beliefs
        _measure(fitted, points.coordinates, 0.0, logits, distances)
        return np.asarray(distances)

    def attribute(self, points: Points, first: Ints, second: Ints) -> Floats:
        """A squared distance is the sum of each deviation times that of precision · deviations."""
        out, factors = np.zeros(points.levels.shape), self._whitening[..., :-1]
        precisions = factors.transpose(0, 2, 1) @ factors
        for classes, sign in ((first, -0.5), (second, 0.5)):
            gaps = np.nan_to_num(points.coordinates - self.state.means.T[classes])
            out[:, : gaps.shape[1]] += sign * gaps * (precisions[classes] @ gaps[..., None])[..., 0]
        return out


@loop
def _update(state: Moments, block: Block, deltas: Floats) -> None:
    (counts, means, m2), points, weights = state, block.points.coordinates, block.within_class
    for row, label in enumerate(block.classes):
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


@helper
def _marginalise(inverse: Reals, missing: Ints, count: int, vectors: Reals) -> Lanes:
    """Project the `missing` features' columns out of `vectors[count]`; returns the root's factor.

    By Gram-Schmidt. A marginal distance is the least distance over the missing values, and the
    marginal determinant differs by the volume that their columns span.
    """
    own, factor = lanes(vectors, TILE), 1.0
    for lane in range(TILE):
        for m in range(count):
            for i in range(len(inverse)):
                vectors[m, i, lane] = inverse[i, missing[lane, m]] if missing[lane, m] >= 0 else 0
    for m in range(count):
        for later in range(m, count + 1):
            product = 0.0
            for i in range(len(inverse)):
                product += own[m, i] * own[later, i]
            if later == m:
                squared = root = if_below(0.0, product, product, 1.0)
                for _ in range(6):
                    root = math.sqrt(root)
                factor *= root
            else:
                along = product / squared
                for i in range(len(inverse)):
                    own[later, i] -= along * own[m, i]
    return factor


@kernel
def _measure(fitted: Any, points: Floats, weight: float, logits: Floats, distances: Floats) -> None:
    """Add to `logits`, and fill `distances` unless it is empty."""
    (whitening, scales, beliefs), size = fitted, points.shape[1]
    vectors = np.empty((MOST_MISSING + 2, size, TILE), beliefs.dtype)
    roots, missing = np.empty((len(scales), TILE), beliefs.dtype), np.empty((TILE, size), np.int64)
    tile, own = vectors[-1], lanes(vectors, TILE)
    values, most = lanes(tile, TILE), min(MOST_MISSING, size - 2)
    for start in range(0, len(points) if size > 1 else 0, TILE):
        present, count = load_tile(points, start, tile), 0
        lanes(roots, TILE)[0] = present
        for lane in range(TILE):
            lacking = size - int(roots[0, lane])
            count = max(count, lacking if lacking <= most else 0)
        for lane in range(TILE if count else 0):
            found = 0
            for j in range(size):
                missing[lane, j] = -1
                if np.isnan(tile[j, lane]):
                    missing[lane, found], found = j, found + 1
        for j in range(size):
            values[j] = if_below(values[j], math.inf, values[j], 0.0)

        for label, inverse in enumerate(whitening):
            for i in range(size):
                white = inverse[i, size] + inverse[i, i] * values[i]
                for j in range(i):
                    white += inverse[i, j] * values[j]
                own[count, i] = white
            factor = _marginalise(inverse, missing, count, vectors) if count else 1.0
            distance = 0.0
            for white in own[count]:
                distance += white * white
            own[0, 0] = if_below(present, size - most, math.nan, distance)
            for lane in range(min(TILE, len(distances) - start)):
                distances[start + lane, label] = vectors[0, 0, lane]
            lanes(roots, TILE)[label] = (STUDENT - size + distance) * factor * scales[label]
        add_contrast(roots, beliefs, if_below(present, size - most, 0.0, weight), logits[start:])
