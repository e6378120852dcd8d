"""Kernel density estimates, beside direct NumPy sums."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from tests.model.samples import TEXTBOOK, configurations, engine_of, learned, one_feature

KERNELS = {
    "gaussian": stats.norm.pdf,
    "epanechnikov": lambda u: 0.75 * (1 - u**2) * (abs(u) <= 1),
    "box": lambda u: 0.5 * (abs(u) <= 1),
}
PLAIN = {"density": "kde"} | TEXTBOOK


def bandwidth_of(engine):
    return engine.predictor(exact=True).densities.fitted["kde"].bandwidths[0]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("width", [0.05, 0.7, 30.0])
def test_each_kernel_equals_a_direct_sum(kernel, width):
    random = np.random.default_rng(0)
    x, weights = np.round(random.normal(size=400), 2), random.uniform(0.1, 3, 400)
    events = [{"x": value} for value in x]
    engine = engine_of(events, ["a"] * 400, weights, kernel=kernel, bandwidth=width, **PLAIN)
    grid = random.uniform(-5, 5, 300)
    expected = KERNELS[kernel]((grid[:, None] - x) / width) @ weights / (weights.sum() * width)
    np.testing.assert_allclose(engine.density("x", grid)[0], expected, rtol=1e-9, atol=1e-300)


def test_the_gaussian_kernel_stays_exact_where_densities_underflow():
    a, b, grid = np.array([0.0, 1.0, 2.0]), np.array([1.5, 2.001]), np.array([60.0, 500.0])
    model = learned(np.r_[a, b][:, None], list("aaabb"), bandwidth=1.0, **PLAIN)
    logs = np.transpose([logsumexp(-0.5 * (grid[:, None] - s) ** 2, axis=1) for s in (a, b)])
    expected = np.exp(logs - logsumexp(logs, axis=1, keepdims=True))
    np.testing.assert_allclose(model.predict_proba_many(grid[:, None]), expected, rtol=1e-8)


def test_the_box_kernel_includes_its_edge():
    engine = one_feature({"a": [0.1]}, kernel="box", bandwidth=0.2, **PLAIN)
    assert engine.density("x", [-0.1, 0.1 + 0.2, 0.3001])[0] == pytest.approx([2.5, 2.5, 0])


def test_classes_with_the_fewest_zero_densities_compete_on_the_rest():
    X = [[0, 0, 0], [0, 0, 5], [0, 9, 0], [9, 9, 9], [5, 0, 9]]
    model = learned(X, list("aabcd"), kernel="box", bandwidth=1.0, **PLAIN)
    # Both a and b miss on one feature; a has twice the prior and half the density on the last.
    expected = {"a": 0.5, "b": 0.5, "c": 0, "d": 0}
    for scorer in (model, model.compile()):
        found = scorer.predict_proba_one({"x0": 0, "x1": 4, "x2": 0})
        assert found == pytest.approx(expected)


def test_bandwidth_rules_are_silvermans_and_scotts():
    x = np.random.default_rng(0).standard_t(3, size=200)
    spread = min(x.std(), stats.iqr(x) / 1.34)
    assert bandwidth_of(one_feature({"a": x}, **PLAIN)) == pytest.approx(0.9 * spread * 200**-0.2)
    scott = one_feature({"a": x}, bandwidth="scott", **PLAIN)
    assert bandwidth_of(scott) == pytest.approx(1.06 * x.std() * 200**-0.2)


@pytest.mark.parametrize(("kernel", "ratio"), [("epanechnikov", 2.214), ("box", 1.740)])
def test_rules_are_scaled_to_the_kernel(kernel, ratio):
    x = {"a": np.random.default_rng(0).normal(size=200)}
    widths = [bandwidth_of(one_feature(x, kernel=k, **PLAIN)) for k in (kernel, "gaussian")]
    assert widths[0] / widths[1] == pytest.approx(ratio, abs=1e-3)


def test_smoothing_keeps_the_bandwidth_above_the_datas_resolution():
    x = {"a": np.random.default_rng(0).integers(3, size=500)}
    assert bandwidth_of(one_feature(x, **PLAIN)) < 0.3
    assert bandwidth_of(one_feature(x, density="kde")) == 0.5


@configurations()
def test_every_density_integrates_to_one(options):
    random = np.random.default_rng(0)
    data = {"modes": random.normal(np.tile([-4, 3], 400)), "skewed": random.exponential(size=40)}
    grid = np.sinh(np.linspace(-6, 6, 40_001))
    areas = np.trapezoid(one_feature(data, **options).density("x", grid), grid)
    np.testing.assert_allclose(areas, 1, atol=1e-3)
