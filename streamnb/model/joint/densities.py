"""The two joint terms that are densities of a class over the numeric features.

`Covariance` has one for each class, from a matrix by Welford's method, which leans on the pooled
one by as many events as it takes to have full rank. Scoring marginalises a missing value exactly.
In learning it counts for nothing, which keeps the matrix positive definite but weakens its ties.

`Mixture` has small clusters, which follow curved and scattered shapes. It learns by incremental
classification EM (Celeux and Govaert, 1992): an event goes to its class's nearest component, which
takes one Welford step. Distances count a feature by the root of its relevance, so that noise does
not decide them. A class's first events each start a component.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from streamnb.jit import Floats, Ints, Reals, helper, kernel, loop
from streamnb.lanes import Lanes, if_below, lanes
from streamnb.model.file.storage import Stored, blank
from streamnb.model.joint.space import Points, Space
from streamnb.model.joint.term import STUDENT, TILE, Block, DensityTerm, add_contrast, load_tile
from streamnb.model.limits import COUNT

# Features that are functions of each other would otherwise have no variance left.
RIDGE = 1e-5
# Marginalising costs the square of this. An event that lacks more gets no evidence.
MOST_MISSING = 8

COMPONENTS = 32
ALL_COMPONENTS = 1024
# A component follows about this many of its latest events, so that its poor start fades.
MEMORY = 50.0
# The variance within all components counts as this many events in each one's own.
LEAN = 4.0
LEAST_VARIANCE = 0.002
# A component must be nearer by this share, so that on whole numbers rounding decides nothing.
MARGIN = 1e-6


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
        (size, classes), self.events = self.state.counts.shape, self.state.counts.max(0, initial=0)
        super().fit(prior, precision)
        whitening, heights = np.zeros((classes, size, size + 1)), np.ones(classes)
        _factorise(self.state, self.lean, np.zeros((2, size, size + 1)), whitening, heights)
        self._fitted = whitening.astype(precision), heights ** (-2 / STUDENT), self.beliefs

    def add_evidence(self, points: Points, weight: float, logits: Floats) -> None:
        _measure(self._fitted, points.coordinates, weight, logits, np.empty((0, 0)))

    def distances(self, points: Points) -> Floats:
        """Squared Mahalanobis distances by event and class; NaN where too much is missing."""
        logits, distances = np.full((2, len(points.levels), len(self.events)), np.nan)
        _measure(self._fitted, points.coordinates, 0.0, logits, distances)
        return np.asarray(distances)

    def attribute(self, points: Points, first: Ints, second: Ints) -> Floats:
        """A squared distance is the sum of each deviation times that of precision · deviations."""
        out, factors = np.zeros(points.levels.shape), self._fitted[0][..., :-1]
        precisions = factors.transpose(0, 2, 1) @ factors
        for classes, sign in ((first, -0.5), (second, 0.5)):
            gaps = np.nan_to_num(points.coordinates.T - self.state.means.T[classes])
            out[:, : gaps.shape[1]] += sign * gaps * (precisions[classes] @ gaps[..., None])[..., 0]
        return out


@loop
def _update(state: Moments, block: Block, deltas: Floats) -> None:
    (counts, means, m2), points, weights = state, block.points.coordinates, block.within_class
    for row, label in enumerate(block.classes):
        for i in range(len(deltas)):
            deltas[i] = 0.0
            if np.isnan(points[i, row]):
                continue
            delta, count = points[i, row] - means[i, label], counts[i, label]
            share = weights[row] / (count + weights[row])
            counts[i, label] += weights[row]
            means[i, label] += delta * share
            deltas[i] = delta * math.sqrt(count * share)
            for j in range(i + 1):
                m2[i, j, label] += deltas[i] * deltas[j]


@loop
def _factorise(state: Moments, lean: float, room: Floats, out: Floats, heights: Floats) -> None:
    """Fill in each class's inverse Cholesky factor, and multiply `heights` by its determinant.

    The last column of `out` takes away the mean. That of `lower` holds roots of counts.
    """
    (counts, means, m2), size = state, len(state.counts)
    pooled, lower = room[0], room[1]
    for i in range(size):
        lower[i, size] = math.sqrt(1.0 + counts[i].sum())
        for j in range(i + 1):
            pooled[i, j] = ((i == j) + m2[i, j].sum()) / (lower[i, size] * lower[j, size])
    for label, inverse in enumerate(out):
        for i in range(size):
            lower[i, size] = math.sqrt(counts[i, label] + lean)
            for j in range(i + 1):
                rest = (m2[i, j, label] + lean * pooled[i, j]) / (lower[i, size] * lower[j, size])
                for k in range(j):
                    rest -= lower[i, k] * lower[j, k]
                lower[i, j] = rest / lower[j, j] if j < i else math.sqrt(max(rest, 0.0) + RIDGE)
            heights[label] /= lower[i, i]
            for j in range(i + 1):
                rest = 1.0 * (i == j)
                for k in range(j, i):
                    rest -= lower[i, k] * inverse[k, j]
                inverse[i, j] = rest / lower[i, i]
                inverse[i, size] -= inverse[i, j] * means[j, label]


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
    (whitening, scales, beliefs), size = fitted, len(points)
    vectors = np.empty((MOST_MISSING + 2, size, TILE), beliefs.dtype)
    roots, missing = np.empty((len(scales), TILE), beliefs.dtype), np.empty((TILE, size), np.int64)
    tile, own = vectors[-1], lanes(vectors, TILE)
    values, most = lanes(tile, TILE), min(MOST_MISSING, size - 2)
    for start in range(0, points.shape[1] if size > 1 else 0, TILE):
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


class Clusters(NamedTuple):
    counts: Annotated[Floats, Stored(float, "components", "classes", within=COUNT)]
    means: Annotated[Floats, Stored(float, "numbers", "components", "classes", within=(-100, 100))]
    variances: Annotated[Floats, Stored(float, "numbers", "components", "classes", within=(0, 1e5))]


class Mixture(DensityTerm):
    name, faded = "mixture", ("counts",)
    state: Clusters

    def __init__(self, space: Space, classes: int, seed: tuple[int, int]) -> None:
        size, components = len(space.coordinates), min(COMPONENTS, ALL_COMPONENTS // classes)
        self._metric = np.sqrt(space.relevance[:size] / space.relevance[:size].max(initial=1e-9))
        self.sizes = {"numbers": size, "components": components, "classes": classes}
        self.state = blank(Clusters, **self.sizes)

    def update(self, block: Block) -> None:
        _update_clusters(self.state, self._metric, block, np.empty(len(self.state.counts)))

    def fit(self, prior: Floats, precision: Any) -> None:
        """Smooth the variances, and lay all classes' components along one axis for the kernel."""
        (counts, means, variances), shape = self.state, (len(self._metric), self.state.counts.size)
        self.events, m2, freedom = counts.sum(axis=0), counts * variances, (counts - 1.0).clip(0.0)
        typical = (1.0 + m2.sum(axis=(1, 2), keepdims=True)) / (1.0 + freedom.sum())
        smoothed = ((m2 + LEAN * typical) / (freedom + LEAN)).reshape(shape)
        self._variances = smoothed + LEAST_VARIANCE / self._metric[:, None]
        self._means, roots = means.reshape(shape), self._variances ** (1 / STUDENT)
        # An empty component's root is too large to count.
        shares = (counts / (self.events + 1e-30)).ravel() + 1e-300
        scales = shares ** (-2 / STUDENT) * roots.prod(axis=0)
        slopes = np.sqrt(scales / self._variances)
        super().fit(prior, precision)
        terms = np.array([slopes, slopes * self._means, 1.0 / roots], precision).swapaxes(1, 2)
        self._fitted = terms.copy(), scales * (STUDENT - len(means)), self.beliefs

    def add_evidence(self, points: Points, weight: float, logits: Floats) -> None:
        _evaluate(self._fitted, points.coordinates, weight, logits, np.empty((0, 0), np.int64))

    def attribute(self, points: Points, first: Ints, second: Ints) -> Floats:
        """Each class is stood for by its most probable component."""
        out, shape = np.zeros(points.levels.shape), (len(first), len(self.events))
        nearest = np.zeros(shape, np.int64)
        _evaluate(self._fitted, points.coordinates, 0.0, np.zeros(shape), nearest)
        for classes, sign in ((first, -0.5), (second, 0.5)):
            own = nearest[np.arange(len(first)), classes]
            variances, gaps = self._variances.T[own], points.coordinates.T - self._means.T[own]
            costs = np.nan_to_num(np.log(variances) + gaps**2 / variances)
            out[:, : len(self._means)] += sign * costs
        return out


@loop
def _update_clusters(state: Clusters, metric: Floats, block: Block, distances: Floats) -> None:
    counts, means, variances = state
    points, weights = block.points.coordinates, block.within_class
    for row, label in enumerate(block.classes):
        for k in range(len(distances)):
            distances[k] = 0.0
        for j in range(len(metric)):
            value, scale = points[j, row], metric[j]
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
            if not np.isnan(points[j, row]):
                delta = points[j, row] - means[j, nearest, label]
                means[j, nearest, label] += share * delta
                variances[j, nearest, label] += share * delta * delta
                variances[j, nearest, label] *= 1.0 - share


@kernel
def _evaluate(fitted: Any, points: Floats, weight: float, logits: Floats, nearest: Ints) -> None:
    """Add to `logits`, and unless `nearest` is empty fill it with each class's likeliest component.

    A root is its base plus the squares of value · slope - shift. A missing value adds no square,
    and multiplies the root by a factor that takes its deviation out of the component's height.
    """
    terms, bases, beliefs = fitted
    slopes, shifts, factors = terms[0], terms[1], terms[2]
    tile = np.empty((len(points), TILE), terms.dtype)
    roots = np.empty((len(bases), TILE), terms.dtype)
    values, own, classes = lanes(tile, TILE), lanes(roots, TILE), beliefs.shape[1]
    for start in range(0, points.shape[1] if len(tile) > 1 else 0, TILE):
        own[0] = present = load_tile(points, start, tile)
        is_whole = True
        for count in roots[0]:
            is_whole &= count == len(values)
        for k in range(len(own)):
            root, factor = bases[k], 1.0
            for j in range(len(values) if is_whole else 0):
                gap = values[j] * slopes[k, j] - shifts[k, j]
                root += gap * gap
            for j in range(0 if is_whole else len(values)):
                gap = if_below(values[j], math.inf, values[j] * slopes[k, j] - shifts[k, j], 0.0)
                root += gap * gap
                factor *= if_below(values[j], math.inf, 1.0, factors[k, j])
            own[k] = root * factor
        for lane in range(min(TILE, len(nearest) - start)):
            best = nearest[start + lane]
            for k in range(len(own)):
                if k < classes or roots[k, lane] < roots[best[k % classes], lane]:
                    best[k % classes] = k
        # One value alone shows no interaction, so it gives no evidence here.
        add_contrast(roots, beliefs, if_below(present, 2.0, 0.0, weight), logits[start:])
