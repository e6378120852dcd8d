"""Spikes, sentinels and long tails, beside the accuracy of the rule that made them."""

import copy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from streamnb import NaiveBayes
from tests.model.samples import learned, one_feature, opened

FLEXIBLE = pytest.mark.parametrize("density", ["auto", "kde", "mixture"])


def spike_and_tail(y, u, z):
    x = np.where(u < np.where(y, 0.3, 0.9), 0, np.exp(3 + 2 * z))
    return x, x > 0


def sentinel(y, u, z, share=0.05, code=-9999):
    x = np.where(u < share, code, z + 2 * y)
    return x, x > 1


def frequent_sentinel(y, u, z):
    return sentinel(y, u, z, 0.3, 999_999)


def long_tail(y, u, z):
    x = np.exp(3 * z + 6 * y)
    return x, x > np.exp(3)


def prices(y, u, z):
    x = np.where(u < 0.6, 0, np.round(np.exp(2 + 2 * z + 3 * y), 2))
    return x, x > np.exp(3.5)


SHAPES = [spike_and_tail, sentinel, frequent_sentinel, long_tail, prices]


def drawn(shape, count, seed=0):
    random = np.random.default_rng(seed)
    y = random.integers(2, size=count)
    x, best = shape(y, random.random(count), random.normal(size=count))
    return x[:, None], y, best


@pytest.mark.slow
@FLEXIBLE
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(2))
def test_it_comes_within_two_points_of_the_best_rule(density, shape, seed):
    X, y, best = drawn(shape, 20_000, seed)
    model = learned(X[:10_000], y[:10_000], density=density)
    exact = model.predict_proba_many(X[10_000:])
    assert (exact.argmax(axis=1) == y[10_000:]).mean() > (best == y)[10_000:].mean() - 0.02
    assert np.abs(model.compile().predict_proba_many(X[10_000:]) - exact).max() < 2e-3


@FLEXIBLE
def test_a_sentinel_that_every_class_has_is_no_evidence(density):
    random = np.random.default_rng(0)
    y = (random.random(20_000) < 0.02).astype(int)
    x, _ = sentinel(y, random.random(len(y)), random.normal(size=len(y)), share=0.2)
    model = learned(x[:, None], y, density=density, calibrate=False)
    assert model.predict_proba_one({"x0": -9999})["1"] == pytest.approx(0.02, rel=0.35)


@FLEXIBLE
@pytest.mark.parametrize("shape", SHAPES)
def test_unit_and_origin_still_change_no_posterior(density, shape):
    X, y, _ = drawn(shape, 1500)
    moved = (X - 7) * 1e-3
    expected = learned(X, y, density=density).predict_proba_many(X)
    found = learned(moved, y, density=density).predict_proba_many(moved)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov", "box"])
def test_a_kde_over_ranks_is_a_density_close_to_the_true_one(kernel):
    truth = stats.lognorm(2)
    engine = one_feature({"a": truth.rvs(5000, random_state=0)}, density="kde", kernel=kernel)
    assert engine.predictor(exact=True).densities.fitted["kde"].crowded.any()
    grid = np.sinh(np.linspace(-18, 18, 100_001)) * 1e-3
    found = engine.density("x", grid)[0]
    assert np.trapezoid(found, grid) == pytest.approx(1, abs=0.01)
    assert np.trapezoid(np.abs(found - truth.pdf(grid)), grid) < 0.35


@pytest.mark.parametrize("count", [40, 300, 5000])
def test_bells_and_small_whole_numbers_keep_their_own_scale(count):
    random = np.random.default_rng(count)
    X = np.c_[random.normal(size=(count, 20)), random.poisson(2, count), random.random(count) < 0.1]
    assert (
        opened(learned(X, ["a"] * count))
        .predictor(exact=True)
        .densities.fitted["kde"]
        .crowded.sum()
        == 0
    )


def test_a_model_of_format_1_keeps_its_way_of_fitting(tmp_path):
    model = NaiveBayes.load(Path(__file__).parents[2] / "fixtures" / "model-v1.snb")
    X, y, _ = drawn(frequent_sentinel, 500)
    model.learn_many(X, y)
    model.save(tmp_path / "later.snb")
    later = NaiveBayes.load(tmp_path / "later.snb")
    assert opened(later).predictor(exact=True).densities.fitted["kde"].crowded.sum() == 0
    np.testing.assert_array_equal(later.predict_proba_many(X), model.predict_proba_many(X))


@pytest.mark.parametrize("half_life", [None, 200])
def test_refitting_only_what_changed_gives_the_posteriors_of_a_whole_fit(half_life):
    X, y, _ = drawn(spike_and_tail, 900)
    X = np.c_[X, np.random.default_rng(1).normal(y)]
    X[::3, 1], y[800::7] = np.nan, 2
    model = learned(X[:700], y[:700], half_life=half_life, reservoir=64)
    for row in range(700, 900):
        model.learn_one({"x0": X[row, 0], "x1": X[row, 1]}, y[row], 1.0 if row < 850 else 0.1)
        found = model.predict_proba_many(X[:20])
        if row % 10 == 0:
            np.testing.assert_array_equal(found, copy.copy(model).predict_proba_many(X[:20]))

    engine = opened(learned(X[:700], y[:700], half_life=half_life))
    engine.predictor(exact=True)
    engine.learn_one({"x0": X[1, 0], "x1": X[1, 1]}, y[1], 1.0)
    assert engine.predictor(exact=True).densities.cells.changed.sum() == 2
