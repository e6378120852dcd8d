"""What the joint terms must learn, and withstand."""

import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

from streamnb import NaiveBayes
from streamnb.model.weights import calibration
from tests.model.samples import accuracy, blobs, learned, opened


def crossed(random, count, noise=0):
    """The class is whether two features have the same sign, so neither says anything alone."""
    X = random.normal(size=(count, 2 + noise))
    return X, (X[:, 0] * X[:, 1] > 0).astype(int)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def veteran():
    return learned(*crossed(np.random.default_rng(1), 6000, noise=2))


def test_features_that_say_nothing_alone_are_read_together(random, veteran):
    X, y = crossed(random, 3000, noise=2)
    assert accuracy(veteran, X, y) > 0.95
    assert accuracy(learned(X, y, interactions=False), *crossed(random, 3000, noise=2)) < 0.55


def test_features_that_were_renamed_leave_the_joint_terms(random):
    (X, y), model = crossed(random, 12_000, noise=8), NaiveBayes(half_life=500)
    model.learn_many(pd.DataFrame(X[:3000]).add_prefix("old"), y[:3000])
    model.learn_many(X[3000:], y[3000:])
    engine = opened(model)
    read = [engine.features[number] for number in engine.calibration.joint.space.features]
    assert sorted(read) == [f"x{number}" for number in range(10)]


def test_curved_classes_are_followed(random):
    ring, angle = random.integers(4, size=8000), random.uniform(0, 2 * np.pi, 8000)
    X = np.c_[np.cos(angle), np.sin(angle)] * (ring + random.normal(1, 0.15, 8000))[:, None]
    assert accuracy(learned(X[:6000], ring[:6000] % 2), X[6000:], ring[6000:] % 2) > 0.97


def test_categories_act_together_with_each_other_and_with_numbers(random):
    shop, card = random.integers(5, size=(2, 6000))
    frame = pd.DataFrame({"shop": [f"s{n}" for n in shop], "card": [f"c{n}" for n in card]})
    frame["amount"] = random.normal(size=6000)
    for y in ((shop + card) % 2, (shop + (frame["amount"] > 0)) % 2):
        model = NaiveBayes()
        model.learn_many(frame[:4000], y[:4000])
        assert (model.predict_many(frame[4000:]) == np.asarray(y[4000:], str)).mean() > 0.95


def test_the_time_of_day_acts_together_with_a_number(random):
    seconds, amounts = random.integers(30 * 86_400, size=5000), random.normal(size=5000)
    frame = pd.DataFrame({"at": pd.to_datetime(seconds, unit="s"), "amount": amounts})
    y, model = ((seconds // 3600 % 24 < 8) ^ (amounts > 0)).astype(int), NaiveBayes()
    model.learn_many(frame[:4000], y[:4000])
    assert (model.predict_many(frame[4000:]) == y[4000:].astype(str)).mean() > 0.95


def test_a_wide_model_finds_the_pair_among_the_noise(random):
    X, y = crossed(random, 6000, noise=40)
    model = learned(X[:4000, ::-1], y[:4000])
    assert accuracy(model, X[4000:, ::-1], y[4000:]) > 0.9
    assert len(opened(model).predictor(exact=True).joint.space.features) == 32


def test_missing_values_cost_only_the_events_that_lack_them(random):
    X, y = crossed(random, 9000, noise=2)
    X[random.random(X.shape) < 0.2] = np.nan
    X[:, 3] = random.normal(size=9000)
    model, X, y = learned(X[:6000], y[:6000]), X[6000:], y[6000:]
    whole = ~np.isnan(X[:, :2]).any(axis=1)
    assert accuracy(model, X[whole], y[whole]) > 0.93
    assert model.predict_proba_many(X[~whole]).max(axis=1).mean() < 0.62


def test_a_feature_that_fails_only_at_scoring_makes_no_false_certainty(random, veteran):
    X, _ = crossed(random, 2000, noise=2)
    X[:, 0] = np.nan
    assert veteran.predict_proba_many(X).max(axis=1).mean() < 0.62


def test_a_file_sorted_by_class_is_learned(random):
    X, y = crossed(random, 6000)
    order = np.argsort(y, kind="stable")
    assert accuracy(learned(X[order], y[order]), *crossed(random, 2000)) > 0.95


def test_weights_count(random):
    """Half of the labels are flipped, but weigh next to nothing."""
    X, y = crossed(random, 8000)
    flipped = random.random(8000) < 0.5
    model = NaiveBayes()
    model.learn_many(X, y ^ flipped, np.where(flipped, 1e-3, 1.0))
    assert accuracy(model, *crossed(random, 2000)) > 0.93


def test_a_late_feature_joins_in(random):
    X, y = crossed(random, 16_000, noise=1)
    X[:10_000, 1] = np.nan
    assert accuracy(learned(X, y), *crossed(random, 2000, noise=1)) > 0.9


def test_a_late_class_joins_in_and_the_others_lose_nothing(random, veteran):
    def with_late_class(count):
        X, y = crossed(random, count, noise=2)
        return X, np.where((y == 1) & (X[:, 0] * X[:, 2] > 0.3), 2, y)

    model, (X, y) = copy.deepcopy(veteran), with_late_class(3000)
    model.learn_many(*with_late_class(3000))
    assert accuracy(model, X[y == 2], y[y == 2]) > 0.8
    assert accuracy(model, X[y == 0], y[y == 0]) > 0.93


@pytest.mark.parametrize("shift", [0, 5])
def test_a_half_life_forgets_an_interaction(random, shift):
    model = learned(*crossed(random, 10_000), half_life=1000)
    X, y = crossed(random, 7000)
    model.learn_many(X[:5000] + shift, 1 - y[:5000])
    assert accuracy(model, X[5000:] + shift, 1 - y[5000:]) > 0.93


def test_terms_that_earn_nothing_are_not_scored(random):
    model = learned(*blobs(random, 30_000, np.array([[0.0, 0, 0], [1, 1, 1]])))
    assert opened(model).predictor(exact=True).joint is None


def test_an_explanation_adds_up_and_names_the_pair(random, veteran):
    X, _ = crossed(random, 40, noise=2)
    X[:10, 2] = X[10:14, 0] = np.nan
    for model in (veteran, veteran.compile()):
        for row in X:
            event = {f"x{n}": value for n, value in enumerate(row) if not np.isnan(value)}
            why, posteriors = model.explain_one(event), model.predict_proba_one(event)
            odds = np.log(posteriors[why["class"]] / posteriors[why["versus"]])
            assert why["bias"] + sum(why["features"].values()) == pytest.approx(odds, abs=1e-8)
            assert why["features"].keys() == event.keys()
    why = veteran.explain_one({"x0": 1.0, "x1": 1.0, "x2": 0.3, "x3": -0.3})
    assert set(list(why["features"])[:2]) == {"x0", "x1"}


def test_only_the_pair_is_said_to_act_together(veteran):
    assert [each.features for each in opened(veteran).summary().interactions] == [("x0", "x1")]


@pytest.mark.slow
@pytest.mark.parametrize("half_life", [None, 700])
def test_batching_reloading_and_units_change_nothing(random, half_life):
    """The general laws draw streams too short for a full sample or the longest blocks."""
    X, y = crossed(random, 14_000, noise=2)
    X[:, 2], X[:3000, 3], y[9000::7] = X[:, 2].round(), np.nan, 2
    X[6000:, 0] += 2
    whole, parts = learned(X, y, half_life=half_life), NaiveBayes(half_life=half_life)
    for rows in np.split(np.arange(len(y)), np.sort(random.integers(len(y), size=12))):
        parts.learn_many(X[rows], y[rows])
        parts = copy.copy(parts)  # Saved and loaded.
    assert parts.__getstate__() == whole.__getstate__()
    assert opened(whole).predictor(exact=True).joint is not None
    moved = learned(X * 1e6 - 7, y, half_life=half_life).predict_proba_many(X[-500:] * 1e6 - 7)
    np.testing.assert_allclose(moved, whole.predict_proba_many(X[-500:]), atol=1e-4)


def test_a_compiled_copy_never_changes(random, veteran):
    model, (X, y) = copy.deepcopy(veteran), crossed(random, 1000, noise=2)
    compiled = model.compile()
    before = compiled.predict_proba_many(X), compiled.novelty_many(X)
    model.learn_many(X + 1, 1 - y)
    np.testing.assert_array_equal(compiled.predict_proba_many(X), before[0])
    np.testing.assert_array_equal(compiled.novelty_many(X), before[1])


@pytest.mark.slow
def test_their_size_is_bounded_however_many_classes(random):
    X, y = random.normal(size=(6000, 40)), random.integers(300, size=6000)
    arrays = opened(learned(X, y, density="gaussian")).calibration.joint.arrays()
    assert 0 < sum(array.nbytes for array in arrays.values()) < 2**25


def spates(seed, count=60_000):
    """The rare class comes ten at a time in one shop, while amounts creep up and down."""
    random = np.random.default_rng(seed)
    y, shops = np.zeros(count, bool), random.choice(list("abcdefghijkl"), count)
    for start in random.integers(count - 80, size=80):
        rows = start + random.integers(80, size=10)
        y[rows], shops[rows] = True, shops[start]
    times = np.datetime64("2026-01-01") + np.arange(count) * np.timedelta64(20, "s")
    amounts = random.normal(2.0 * y) + np.sin(np.arange(count) / 2000)
    return pd.DataFrame({"at": times, "shop": shops, "amount": amounts}), y


@pytest.mark.slow
def test_groups_that_wait_foresee_later_spates_better_than_those_that_chase_each(monkeypatch):
    def precision(X, y):
        posteriors = learned(X[:40_000], y[:40_000]).predict_proba_many(X[40_000:])
        return average_precision_score(y[40_000:], posteriors[:, 1])

    streams = [spates(seed) for seed in range(3)]
    waiting = sum(precision(*stream) for stream in streams)
    monkeypatch.setattr(calibration, "GROUPS_WAIT", 0.0)
    assert waiting > 1.1 * sum(precision(*stream) for stream in streams)


def test_groups_that_wait_depend_on_neither_batching_nor_reloading(tmp_path):
    X, y = spates(0)
    whole, pieces = learned(X[:20_000], y[:20_000]), NaiveBayes()
    for start in range(0, 20_000, 2500):
        pieces.learn_many(X[start : start + 2500], y[start : start + 2500])
        pieces.save(tmp_path / "model.snb")
        pieces = NaiveBayes.load(tmp_path / "model.snb")
    assert (whole.predict_proba_many(X[-500:]) == pieces.predict_proba_many(X[-500:])).all()
