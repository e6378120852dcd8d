"""Moments and the normal density, beside scikit-learn and direct NumPy sums."""

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_iris, load_wine
from sklearn.naive_bayes import GaussianNB

from streamnb.model.densities import moments
from tests.model.samples import TEXTBOOK, engine_of, learned, one_feature, opened

PLAIN = {"density": "gaussian"} | TEXTBOOK


@pytest.mark.parametrize("load", [load_iris, load_wine])
@pytest.mark.parametrize("weighted", [False, True])
def test_textbook_mode_equals_scikit_learn(load, weighted):
    X, y = load(return_X_y=True)
    weights = np.random.default_rng(0).uniform(0.1, 5, len(y)) if weighted else None
    expected = GaussianNB(var_smoothing=0).fit(X, y, weights).predict_proba(X)
    found = learned(X, y, weights, **PLAIN).predict_proba_many(X)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)


def test_fixed_priors_equal_scikit_learns():
    X, y = load_iris(return_X_y=True)
    expected = GaussianNB(priors=[0.1, 0.2, 0.7], var_smoothing=0).fit(X, y).predict_proba(X)
    found = learned(X, y, priors={0: 1, 1: 2, 2: 7}, **PLAIN).predict_proba_many(X)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("half_life", [None, 20])
def test_moments_and_priors_are_decayed_weighted_averages(half_life):
    random = np.random.default_rng(0)
    x, weights = 1e9 + random.normal(size=300), random.uniform(0.1, 3, 300)
    labels = random.choice(["a", "b"], 300)
    engine = engine_of([{"x": v} for v in x], labels, weights, half_life=half_life, **PLAIN)
    faded = weights * (0.5 ** (np.arange(300)[::-1] / half_life) if half_life else 1)
    for place, (label, found) in enumerate(engine.summary().features[0].classes.items()):
        own = labels == label
        mean = np.average(x[own] - 1e9, weights=faded[own])
        variance = np.average((x[own] - 1e9 - mean) ** 2, weights=faded[own])
        assert found.mean - 1e9 == pytest.approx(mean, abs=1e-5)
        assert found.std**2 == pytest.approx(variance, rel=1e-5)
        prior = engine.predictor(exact=True).prior[place]
        assert prior == pytest.approx(faded[own].sum() / faded.sum())
        assert engine.class_counts[label] == pytest.approx(weights[own].sum())


def test_a_missing_value_counts_for_its_class_but_not_for_its_feature():
    X = np.array([[0, 1], [2, np.nan], [4, 3], [9, 9], [8, 7]])
    engine = opened(learned(X, list("aaabb"), **PLAIN))
    assert engine.class_counts["a"] == 3
    found = engine.summary().features[1].classes["a"]
    assert (found.count, found.mean, found.std) == (2, 2, 1)


@pytest.mark.parametrize("place", [0, 1, 500, 1000])
def test_one_wild_value_has_bounded_influence(place):
    x = np.insert(np.random.default_rng(0).normal(size=1000), place, 1e9)
    found = one_feature({"a": x}, density="gaussian").summary().features[0].classes["a"]
    assert abs(found.mean) < 0.1
    assert found.std**2 < 1.1 * (1 + moments.FENCE**2 / 1000)


def test_forgetting_does_not_starve_a_rare_class():
    x = np.random.default_rng(0).normal(size=20_500)
    rare = {"rare": x[:500], "common": x[500:-1]}
    engine = one_feature(rare, density="gaussian", half_life=1000, calibrate=False)
    engine.learn([{"x": x[-1]}], ["rare"])
    assert engine.summary().features[0].classes["rare"].count == pytest.approx(moments.RESERVE + 1)


def test_smoothing_mixes_in_one_events_worth_of_students_t():
    x, grid = np.array([0.0, 1.0, 3.0, 7.0]), np.linspace(-50, 50, 41)
    engine = one_feature({"a": x}, density="kde", bandwidth=0.5)
    body = stats.norm.pdf(grid[:, None], x, 0.5).mean(axis=1)
    tail = stats.t.pdf(grid, 3, x.mean(), x.std() / np.sqrt(3))
    np.testing.assert_allclose(engine.density("x", grid)[0], (5 * body + tail) / 6, rtol=1e-8)
