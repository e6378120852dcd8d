"""A mixture of small clusters for each class, which follows curved and scattered shapes.

It learns by incremental classification EM (Celeux and Govaert, 1992): an event goes to its class's
nearest component, whose mean and variances take one Welford step. Distances count a feature by the
root of its relevance, so that noise does not decide them. A class's first events each start a
component.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from streamnb._jit import Floats, Ints, kernel, loop
from streamnb._lanes import if_below, lanes
from streamnb.model.file.storage import Stored, blank
from streamnb.model.joint.space import Points, Space
from streamnb.model.joint.term import STUDENT, TILE, Block, DensityTerm, add_contrast, load_tile
from streamnb.model.limits import COUNT

COMPONENTS = 32
ALL_COMPONENTS = 1024
# A component follows about this many of its latest events, so that its poor start fades.
MEMORY = 50.0
# The variance within all components counts as this many events in each one's own.
LEAN = 4.0
LEAST_VARIANCE = 0.002
# A component must be nearer by this share, so that on whole numbers rounding decides nothing.
MARGIN = 1e-6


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
        _update(self.state, self._metric, block, np.empty(len(self.state.counts)))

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
        terms = np.array([slopes, slopes * self._means, 1.0 / roots], precision)
        self._fitted = terms, scales * (STUDENT - len(means)), self.beliefs

    def add_evidence(self, points: Points, weight: float, logits: Floats) -> None:
        _measure(self._fitted, points.coordinates, weight, logits, np.empty((0, 0), np.int64))

    def attribute(self, points: Points, first: Ints, second: Ints) -> Floats:
        """Each class is stood for by its most probable component."""
        out, shape = np.zeros(points.levels.shape), (len(first), len(self.events))
        nearest = np.zeros(shape, np.int64)
        _measure(self._fitted, points.coordinates, 0.0, np.zeros(shape), nearest)
        for classes, sign in ((first, -0.5), (second, 0.5)):
            own = nearest[np.arange(len(first)), classes]
            variances, gaps = self._variances.T[own], points.coordinates - self._means.T[own]
            costs = np.nan_to_num(np.log(variances) + gaps**2 / variances)
            out[:, : len(self._means)] += sign * costs
        return out


@loop
def _update(state: Clusters, metric: Floats, block: Block, distances: Floats) -> None:
    counts, means, variances = state
    points, weights = block.points.coordinates, block.within_class
    for row, label in enumerate(block.classes):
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
def _measure(fitted: Any, points: Floats, weight: float, logits: Floats, nearest: Ints) -> None:
    """Add to `logits`, and unless `nearest` is empty fill it with each class's likeliest component.

    A root is its base plus the squares of value · slope - shift. A missing value adds no square,
    and multiplies the root by a factor that takes its deviation out of the component's height.
    """
    terms, bases, beliefs = fitted
    slopes, shifts, factors = terms[0], terms[1], terms[2]
    tile = np.empty((len(slopes), TILE), terms.dtype)
    roots = np.empty((len(bases), TILE), terms.dtype)
    values, own, classes = lanes(tile, TILE), lanes(roots, TILE), beliefs.shape[1]
    for start in range(0, len(points) if len(tile) > 1 else 0, TILE):
        own[0] = present = load_tile(points, start, tile)
        is_whole = True
        for count in roots[0]:
            is_whole &= count == len(values)
        for k in range(len(own)):
            root, factor = bases[k], 1.0
            for j in range(len(values) if is_whole else 0):
                gap = values[j] * slopes[j, k] - shifts[j, k]
                root += gap * gap
            for j in range(0 if is_whole else len(values)):
                gap = if_below(values[j], math.inf, values[j] * slopes[j, k] - shifts[j, k], 0.0)
                root += gap * gap
                factor *= if_below(values[j], math.inf, 1.0, factors[j, k])
            own[k] = root * factor
        for lane in range(min(TILE, len(nearest) - start)):
            best = nearest[start + lane]
            for k in range(len(own)):
                if k < classes or roots[k, lane] < roots[best[k % classes], lane]:
                    best[k % classes] = k
        # One value alone shows no interaction, so it gives no evidence here.
        add_contrast(roots, beliefs, if_below(present, 2.0, 0.0, weight), logits[start:])
