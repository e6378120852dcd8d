"""Inputs that are known to break other naive Bayes classifiers."""

import math

import numpy as np
import pytest
from sklearn.datasets import load_iris

from streamnb import NaiveBayes, Refused
from tests.model.samples import TEXTBOOK, accuracy, configurations, learned, one_feature

VALUES = [0, 1, 2, 4, 5, 6]
LABELS = ["a", "a", "a", "b", "b", "b"]
smoothed = configurations("calibrated", "smoothed")


def base(options, event=lambda x: {"x": x}):
    """a:[0, 1, 2] and b:[4, 5, 6]."""
    return learned([event(x) for x in VALUES], LABELS, **options)


def same_as_base(options):
    return pytest.approx(base(options).predict_proba_one({"x": 2}), abs=1e-6)


def test_the_textbook_gaussian_gives_the_textbook_answer():
    model = base({"density": "gaussian"} | TEXTBOOK)
    assert model.predict_proba_one({"x": 2})["a"] == pytest.approx(0.997527, abs=1e-6)


@smoothed
def test_a_class_seen_once_wins_near_its_value(options):
    model = learned([[0], [1], [2], [5]], list("aaab"), **options)
    at, near = (model.predict_proba_one({"x0": x})["b"] for x in (5, 4.99))
    assert min(at, near) > 0.5
    assert near == pytest.approx(at, abs=0.01)


@configurations()
def test_a_constant_feature_says_nothing(options):
    model = base(options, lambda x: {"x": x, "k": 0})
    assert model.predict_proba_one({"x": 2, "k": 100_000}) == same_as_base(options)


@configurations()
def test_a_feature_that_is_constant_in_each_class_decides(options):
    assert (
        learned([[1], [1], [1], [2], [2]], list("aaabb"), **options).predict_one({"x0": 2}) == "b"
    )


@configurations("textbook")
def test_a_wide_feature_does_not_drown_a_narrow_one(options):
    model = base(options, lambda x: {"x": x, "bytes": x % 4 * 1e6})
    assert model.predict_proba_one({"x": 2, "bytes": 1e6}) == same_as_base(options)


@configurations()
@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e9, 0), (1e12, 0), (1, 1.7e9)])
def test_units_and_offsets_change_nothing(options, scale, shift):
    model = base(options, lambda x: {"x": x * scale + shift})
    for scorer in (model, model.compile()):
        found = scorer.predict_proba_one({"x": 2 * scale + shift})
        tolerance = 1e-6 if scorer is model else 1e-3
        assert found == pytest.approx(base(options).predict_proba_one({"x": 2}), abs=tolerance)


@smoothed
@pytest.mark.parametrize("x", [20, 1e6, 1e100])
def test_the_nearer_class_wins_in_the_far_tail(options, x):
    assert base(options).predict_proba_one({"x": x})["b"] > 0.55


@pytest.mark.slow
@configurations()
def test_thousands_of_features_do_not_underflow(options):
    model = learned(np.repeat(np.c_[VALUES], 2000, axis=1), LABELS, **options)
    found = model.predict_proba_many(np.full((1, 2000), 2))[0]
    assert found.sum() == pytest.approx(1)
    assert found[0] > 0.99


@configurations()
@pytest.mark.parametrize("event", [{"x": 1e200}, {"x": 1, "y": math.inf}, {"x": 10**400}])
def test_a_huge_value_is_refused_whole(options, event):
    model = base(options)
    with pytest.raises(Refused) as refusal:
        model.learn_one(event, "a")
    assert refusal.value.reason == "out_of_range"
    assert model.class_counts == {"a": 3, "b": 3}
    assert model.predict_proba_one({"x": 2}) == same_as_base(options)


@pytest.mark.parametrize("smoothing", [0, 1])
@pytest.mark.parametrize("values", [[0, 0, 0, 0, 0, 0, 0, 8], [5, 5, 5]])
def test_repeated_values_get_a_bandwidth_that_scales_with_them(values, smoothing):
    def bandwidth(scale):
        engine = one_feature({"a": np.multiply(values, scale)}, density="kde", smoothing=smoothing)
        return engine.predictor(exact=True).densities.fitted["kde"].bandwidths[0]

    assert bandwidth(1) > 0
    assert bandwidth(0.001) == pytest.approx(0.001 * bandwidth(1))


def test_a_mixture_with_too_few_points_uses_fewer_components():
    engine = one_feature({"a": [0, 1]}, density="mixture", components=3)
    bells = engine.predictor(exact=True).densities.fitted["mixture"].bells
    assert (bells["deviation"] > 0).sum() == 2
    grid = np.linspace(-60, 60, 20_001)
    assert np.trapezoid(engine.density("x", grid)[0], grid) == pytest.approx(1, abs=1e-3)


@configurations()
def test_a_new_class_joins_the_posterior(options):
    model = base(options)
    model.learn_one({"x": 9}, "c")
    assert list(model.predict_proba_one({"x": 9})) == ["a", "b", "c"]
    assert model.predict_one({"x": 9}) == "c"


@configurations()
def test_a_feature_that_one_class_has_does_not_vote_for_it(options):
    model = base(options, lambda x: {"x": x, "z": x if x < 3 else None})
    assert model.predict_one({"x": 5, "z": 1}) == "b"


@configurations()
def test_an_unseen_category_says_nothing_and_is_not_learned(options):
    model = learned([{"colour": c} for c in "rrg"], list("aab"), **options)
    before = model.__getstate__()
    for scorer in (model, model.compile()):
        assert scorer.predict_proba_one({"colour": "z"}) == pytest.approx({"a": 2 / 3, "b": 1 / 3})
    assert model.__getstate__() == before


def test_renamed_fields_are_refused_with_the_known_names():
    model = base({}, lambda x: {"amount": x, "age": x})
    for scorer in (model, model.compile()):
        with pytest.raises(Refused, match="known features: 'age', 'amount'"):
            scorer.predict_one({"Amount": 2})
        with pytest.raises(Refused, match=r"row 0: .* known features: 'age', 'amount'"):
            scorer.predict_many([[2, 2]])


def test_a_label_is_one_class_however_it_is_spelled(tmp_path):
    labels = [1, 1.0, "1", " 1", 0, False]
    model = learned(np.c_[VALUES], labels)
    model.save(tmp_path / "model.snb")
    for copy in (model, NaiveBayes.load(tmp_path / "model.snb")):
        assert copy.class_counts == {"0": 1, "1": 4, "false": 1}


@smoothed
def test_a_sorted_file_is_as_good_as_a_shuffled_one(options):
    X, y = load_iris(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    shuffled = accuracy(learned(X[order], y[order], **options), X, y)
    assert accuracy(learned(X, y, **options), X, y) >= shuffled - 0.02


@configurations()
def test_weight_zero_has_no_effect_and_a_negative_one_is_refused(options):
    model = base(options)
    before = model.__getstate__()
    model.learn_one({"x": 1e6, "new": 1}, "c", weight=0)
    with pytest.raises(Refused, match="weight"):
        model.learn_one({"x": 1e6}, "a", weight=-1)
    assert model.__getstate__() == before


@pytest.mark.parametrize("calibrate", [True, False])
def test_a_heavy_backfill_is_forgotten_like_any_other_events(calibrate):
    random, model = np.random.default_rng(0), NaiveBayes(half_life=200, calibrate=calibrate)

    def sample(events):
        y = random.integers(2, size=events)
        codes = np.where(random.random(events) < 0.95, y, 1 - y)
        return {"c": np.array(["p", "q"])[codes], "x": random.normal(size=events)}, y

    model.learn_many(*sample(2000), np.full(2000, 1e4))
    model.learn_many(*sample(6000))
    assert model.predict_proba_one({"c": "q"})["1"] > 0.9


def test_an_explanation_names_the_posteriors_class_however_far_the_event_is():
    model = NaiveBayes("gaussian", calibrate=False, smoothing=0)
    model.learn_many({"x": [0, 0, 0, 5, 6, 7], "c": list("pppqqq")}, list("aaabbb"))
    event = {"x": 6, "c": "p"}
    assert model.explain_one(event)["class"] == model.predict_one(event) == "a"
