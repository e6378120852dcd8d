"""Categories: frequencies, types, and columns of many values."""

import numpy as np
import pytest
from sklearn.naive_bayes import CategoricalNB

from streamnb import Refused
from streamnb.model.densities import categorical
from streamnb.model.limits import MAX_CATEGORIES
from tests.model.samples import TEXTBOOK, blobs, configurations, engine_of, learned


def test_textbook_frequencies_equal_scikit_learns():
    random = np.random.default_rng(0)
    y = random.integers(3, size=600)
    X = random.binomial(2, 0.3 + 0.2 * y[:, None], size=(600, 2))
    model = learned(X, y, features={"x0": "categorical", "x1": "categorical"}, **TEXTBOOK)
    expected = CategoricalNB(alpha=0).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(model.predict_proba_many(X), expected, atol=1e-12)


def test_smoothed_frequencies_lean_on_the_pooled_one():
    model = learned([[c] for c in "rrrgrbb"], list("aaaabbb"), calibrate=False)
    matches, counts = np.array([3, 1]), np.array([4, 3])
    frequencies = (matches + categorical.LEAN * 4 / 7) / (counts + categorical.LEAN)
    expected = counts * (frequencies + categorical.FLOOR / 7)
    assert model.predict_proba_many([["r"]])[0] == pytest.approx(expected / expected.sum())


@configurations("calibrated", "smoothed")
def test_an_id_column_does_no_harm(options):
    X, y = blobs(np.random.default_rng(0), 5000, np.array([[0.0], [2.0]]), [0.9, 0.1])
    plain = [{"x": x} for x in X[:, 0].tolist()]
    with_ids = [event | {"id": f"event {row}"} for row, event in enumerate(plain)]
    losses = []
    for events in (plain, with_ids):
        model = learned(events[:4000], y[:4000], **options)
        losses.append(
            -np.log(model.predict_proba_many(events[4000:])[range(1000), y[4000:]]).mean()
        )
    assert losses[1] == pytest.approx(losses[0], abs=0.005)


def test_frequent_categories_survive_a_flood_of_rare_ones():
    values = [f"once {row}" if row % 10 else "often" for row in range(20_000)]
    engine = engine_of([{"shop": value} for value in values], ["a"] * len(values))
    assert len(engine.predictor(exact=True).densities.sample.of(0)[0]) == MAX_CATEGORIES
    shares = engine.summary().features[0].classes["a"].categories
    assert shares["often"] == pytest.approx(0.1, rel=0.01)
    assert len(engine.common.spellings) < 8 * MAX_CATEGORIES


def test_spellings_of_one_category_get_one_code():
    predictor = engine_of([{"c": "x"}, {"c": 1}], ["a", "b"]).predictor(exact=True)
    values = ["x", " x ", 1, 1.0, "1", True, None, "unseen"]
    rows, _ = predictor.encode([{"c": value} for value in values])
    assert len(set(rows[:6, 0])) == 2
    with pytest.raises(Refused, match="must be text"):
        predictor.encode_one({"c": {}})
