"""Each joint term beside a slow twin that follows the formulas."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import mutual_info_score

from streamnb.lanes import padded
from streamnb.model.joint import groups, space
from streamnb.model.joint.densities import (
    COMPONENTS,
    LEAN,
    LEAST_VARIANCE,
    RIDGE,
    Covariance,
    Mixture,
)
from streamnb.model.joint.space import Space
from streamnb.model.joint.term import STUDENT, SUREST, Block

SIZE, CLASSES, EVENTS = 5, 5, 500
PRIOR = np.array([0.3, 0.25, 0.2, 0.15, 0.1])
RANDOM = np.random.default_rng(0)
Y = RANDOM.choice(CLASSES, EVENTS, p=PRIOR)
X = RANDOM.normal(size=(EVENTS, SIZE)) @ RANDOM.normal(size=(SIZE, SIZE)) + Y[:, None]
WEIGHTS = RANDOM.uniform(0.5, 2, EVENTS)
NUMBERS = SimpleNamespace(discrete=np.zeros(SIZE, bool), periods=np.zeros(SIZE))
SPACE = Space.fit(X, np.arange(SIZE), np.linspace(0.5, 0.1, SIZE), NUMBERS)
POINTS = SPACE.locate(X, SPACE.features)
# The first tile of events is whole, and every seventh event is far from all classes.
HOLES = (RANDOM.random((100, SIZE)) < 0.25) & (np.arange(100) >= 32)[:, None]
FAR = np.where(np.arange(100) % 7, 1, 1000)[:, None]
HOLED = SPACE.locate(np.where(HOLES, np.nan, X[:100] * FAR), SPACE.features)


precisions = pytest.mark.parametrize(
    ("precision", "error"), [(np.float64, 1e-8), (np.float32, 1e-4)]
)


def taught(kind, precision=np.float64):
    term, others = kind(SPACE, CLASSES, (0, 0)), np.zeros((EVENTS, padded(CLASSES)))
    others[:, CLASSES:] = -np.inf
    term.update(Block(POINTS, Y, WEIGHTS, WEIGHTS, others, np.zeros((0, 0))))
    term.fit(PRIOR, precision)
    return term


def evidence(term, weight=1.0):
    found = np.zeros((len(HOLED.levels), padded(CLASSES)))
    term.add_evidence(HOLED, weight, found)
    return found[:, :CLASSES]


def contrast(densities, has):
    doubts = 1 / (1 + np.minimum(np.bincount(Y, WEIGHTS), SUREST))
    return np.log(doubts + (1 - doubts) * densities / (PRIOR @ densities)) * (has.sum() > 1)


def student(distance):
    return (1 + distance / (STUDENT - SIZE)) ** (-STUDENT / 2)


def test_coordinates_interpolate_between_knots_and_level_off():
    values = np.r_[X[:, 0], -1e100, 1e100, np.nan]
    knots = SPACE.knots[0][np.isfinite(SPACE.knots[0])]
    found = SPACE.locate(np.tile(values[:, None], SIZE), SPACE.features)
    expected = np.interp(values, knots, SPACE.coordinates[0, : len(knots)])
    np.testing.assert_allclose(found.coordinates[0], expected, atol=1e-12)
    levels = np.r_[knots.searchsorted(values[:-1], "right").clip(1) - 1, space.MISSING]
    np.testing.assert_array_equal(found.levels[:, 0], levels)


@precisions
def test_the_covariance_is_the_batch_one_and_marginalises_what_is_missing(precision, error):
    Z, term, lean = POINTS.coordinates.T, taught(Covariance, precision), SIZE + 2
    own = [(Z[c == Y], WEIGHTS[c == Y]) for c in range(CLASSES)]
    m2 = [np.cov(z.T, aweights=w, bias=True) * w.sum() for z, w in own]
    pooled = (sum(m2) + np.eye(SIZE)) / (WEIGHTS.sum() + 1)
    for point, found in zip(HOLED.coordinates.T, evidence(term), strict=True):
        has, densities = ~np.isnan(point), np.zeros(CLASSES)
        for label, (z, w) in enumerate(own):
            matrix = (m2[label] + lean * pooled) / (w.sum() + lean) + RIDGE * np.eye(SIZE)
            matrix, gap = matrix[np.ix_(has, has)], (point - np.average(z, 0, w))[has]
            density = student(gap @ np.linalg.solve(matrix, gap)) / np.linalg.det(matrix) ** 0.5
            densities[label] = density
        np.testing.assert_allclose(found, contrast(densities, has), atol=error)


@precisions
def test_the_mixture_keeps_the_moments_of_each_components_events(precision, error):
    term, metric = taught(Mixture, precision), np.sqrt(SPACE.relevance / 0.5)
    counts, means, variances = term.state
    for label in range(CLASSES):
        clusters, own = [], label == Y
        for point, weight in zip(POINTS.coordinates.T[own], WEIGHTS[own], strict=True):
            if len(clusters) < COMPONENTS:
                clusters.append(([point], [weight]))
                continue
            gaps = [metric @ (point - np.average(z, 0, w)) ** 2 for z, w in clusters]
            clusters[np.argmin(gaps)][0].append(point)
            clusters[np.argmin(gaps)][1].append(weight)
        for k, (z, w) in enumerate(clusters):
            mean = np.average(z, 0, w)
            assert counts[k, label] == pytest.approx(sum(w))
            np.testing.assert_allclose(means[:, k, label], mean, atol=1e-12)
            spread = np.average((z - mean) ** 2, 0, w)
            np.testing.assert_allclose(variances[:, k, label], spread, atol=1e-12)

    freedom, m2 = (counts - 1).clip(0), counts * variances
    typical = (m2.sum(axis=(1, 2), keepdims=True) + 1) / (freedom.sum() + 1)
    fitted = (m2 + LEAN * typical) / (freedom + LEAN)
    fitted += LEAST_VARIANCE / metric[:, None, None]
    for point, found in zip(HOLED.coordinates.T, evidence(term), strict=True):
        has = ~np.isnan(point)
        distances = ((point[:, None, None] - means) ** 2 / fitted)[has].sum(axis=0)
        parts = counts / counts.sum(axis=0) * student(distances) / fitted[has].prod(axis=0) ** 0.5
        np.testing.assert_allclose(found, contrast(parts.sum(axis=0), has), atol=error)


def test_group_tables_take_adagrad_steps_on_the_cells_that_an_event_falls_in():
    term = taught(groups.Groups)
    logits, squares = np.zeros((2, groups.GROUPS, groups.CELLS, CLASSES))

    def cells(levels):
        whole = ~((term.cuts.bins > 0) & (levels == space.MISSING)).any(axis=1)
        numbers = term.offsets[np.arange(SIZE), levels].sum(axis=0) % groups.CELLS
        return np.flatnonzero(whole), numbers[whole]

    for levels, truth, weight in zip(POINTS.levels, Y, WEIGHTS, strict=True):
        at = cells(levels)
        errors = weight * (softmax(logits[at].sum(axis=0)) - (np.arange(CLASSES) == truth))
        errors *= abs(errors) > groups.NEGLIGIBLE
        squares[at] += errors**2
        logits[at] -= groups.RATE * errors / np.sqrt(groups.GROUPS * (4 + squares[at]))
    expected = [2 * logits[cells(levels)].sum(axis=0) for levels in HOLED.levels]
    np.testing.assert_allclose(evidence(term, 2.0), expected, atol=1e-4)


def test_relevance_is_mutual_information_less_its_bias():
    bins = X[:, 0].argsort().argsort() * 2 + 1
    bias = (space.BINS - 1) * (CLASSES - 1) / 2 / EVENTS
    expected = mutual_info_score(Y, bins * space.BINS // (2 * EVENTS)) - bias + space.LEAST
    sample = np.c_[X[:, 0], np.ones(EVENTS), np.arange(EVENTS)]
    found = space.relevance(sample, Y, np.array([False, False, True]))
    assert found == pytest.approx([expected, 0, 0])
