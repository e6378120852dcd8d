"""Compiled tables beside exact scoring, on the shapes that defeat a plain grid."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from streamnb.model.scoring.compiled import PIECES
from tests.model.samples import (
    MODES,
    TEXTBOOK,
    blobs,
    configurations,
    engine_of,
    learned,
    mixed_events,
    opened,
)


def awkward(count, seed):
    random = np.random.default_rng(seed)
    y = random.integers(3, size=count)
    columns = [
        random.normal(y, 1 + y),
        np.where(random.random(count) < 0.7 + 0.1 * y, 0, random.lognormal(y, 2)),  # A spike.
        random.standard_cauchy(count) + y,
        random.poisson(2 + y),
        1.7e9 + random.normal(y) * 1e-2,
        np.where(y == 1, 4.0, random.normal(4, 1e-3, count)),  # Constant in one class.
        np.where(y == 0, np.nan, random.normal(y)),
        np.full(count, 7.0),
    ]
    X = np.transpose(columns)
    X[:, 1:][random.random((count, len(columns) - 1)) < 0.2] = np.nan
    return X, y


@configurations()
def test_tables_agree_with_exact_scoring(options):
    X, y = awkward(900, seed=0)
    model = learned(X, y, reservoir=128, **options)
    far = awkward(200, seed=2)[0] * np.random.default_rng(0).choice([-50, 1, 1e6], (200, 8))
    queries = np.concatenate([X, awkward(1500, seed=1)[0], far])
    errors = np.abs(model.compile().predict_proba_many(queries) - model.predict_proba_many(queries))
    assert np.quantile(errors.max(axis=1), 0.999) < 1e-3
    assert errors.max() < 1e-2


@configurations("calibrated", "textbook")
def test_tables_answer_and_explain_mixed_events_alike(options):
    events, labels = mixed_events(300)
    engine = engine_of(events, labels, **options)
    exact, tabled = engine.predictor(exact=True), engine.predictor(exact=False)
    rows, refusals = tabled.encode([*events, {"colour": "unseen"}, {}])
    assert list(refusals) == [301]
    np.testing.assert_allclose(tabled.posteriors(rows), exact.posteriors(rows), atol=1e-3)
    for found, posteriors in zip(tabled.explain(rows), tabled.posteriors(rows), strict=True):
        first, second = (posteriors[tabled.classes.index(found[k])] for k in ("class", "versus"))
        if second > 0:
            odds = found["bias"] + sum(found["features"].values())
            assert odds == pytest.approx(np.log(first / second), abs=1e-8)


def test_the_default_model_needs_no_exact_scoring():
    predictor = opened(learned(*awkward(900, seed=0))).predictor(exact=False)
    assert not np.isnan(predictor.coefficients).any()


def test_a_model_too_large_for_tables_is_scored_exactly(monkeypatch):
    monkeypatch.setattr("streamnb.model.scoring.compiled.TABLE_BYTES", 100)
    events, labels = mixed_events(300)
    model = learned(events, labels)
    compiled = model.compile()
    assert opened(model).predictor(exact=False).coefficients.nbytes < 1500
    np.testing.assert_allclose(
        compiled.predict_proba_many(events), model.predict_proba_many(events)
    )


@pytest.mark.filterwarnings("ignore::streamnb.HealthWarning")
def test_the_rarest_features_are_the_first_to_lose_their_tables_and_are_named(monkeypatch):
    X, y = blobs(np.random.default_rng(0), 900, np.eye(3, 4))
    X[1::2, 1] = np.nan
    model = learned(X, y)
    assert model.health() == []
    monkeypatch.setattr("streamnb.model.scoring.compiled.TABLE_BYTES", 3 * PIECES * 64)
    (finding,) = model.health()
    assert (finding.reason, finding.names) == ("scored_exactly", ("x1",))
    fast = model.compile()
    tables = opened(model).predictor(exact=False)
    is_exact = np.isnan(tables.coefficients[tables.bins.grid, 0, 1])
    assert is_exact.any(axis=1).tolist() == [False, True, False, False]
    np.testing.assert_allclose(fast.predict_proba_many(X), model.predict_proba_many(X), atol=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_tables_agree_with_exact_scoring_for_many_classes(mode):
    random = np.random.default_rng(0)
    X, y = blobs(random, 2000, random.normal(size=(21, 3)))
    X[:, 1:][random.random((2000, 2)) < 0.2] = np.nan
    model = learned(np.c_[np.ones(2000), X], y, reservoir=32, **MODES[mode])
    queries = np.c_[np.ones(1000), X[:1000] * random.choice([1, 30], (1000, 1))]
    found = model.compile().predict_proba_many(queries)
    np.testing.assert_allclose(found, model.predict_proba_many(queries), atol=1e-3)


def test_terms_beyond_the_reach_of_rounding_are_not_refined_in_vain():
    model = learned(np.c_[[1e100, 0, 1, 3, 2, 5]], list("abbccc"), density="gaussian", **TEXTBOOK)
    compiled, queries = model.compile(), np.c_[[0.5, 2, 4, 1e100]]
    assert len(opened(model).predictor(exact=False).coefficients) < 1000
    np.testing.assert_allclose(
        compiled.predict_proba_many(queries), model.predict_proba_many(queries), atol=1e-3
    )


def test_a_rows_answer_does_not_depend_on_its_batch_or_thread():
    X, y = awkward(700, seed=0)
    compiled = learned(X, y).compile()
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(compiled.predict_proba_many, np.split(X, [1, 2, 9, 300, 301, 650]))
    np.testing.assert_array_equal(np.concatenate(list(parts)), compiled.predict_proba_many(X))


def test_a_compiled_model_does_not_follow_later_learning():
    X, y = awkward(300, seed=0)
    model = learned(X, y)
    compiled = model.compile()
    before = compiled.predict_proba_many(X)
    model.learn_many(X, y + 1)
    np.testing.assert_array_equal(compiled.predict_proba_many(X), before)
    assert compiled.classes == ["0", "1", "2"]
