"""The public class: containers, options, declared classes, priors, costs and explanations."""

import numpy as np
import pandas as pd
import pytest

from streamnb import NaiveBayes, NotReady, Refused, SettingsError
from streamnb.model.input import frames
from tests.model.samples import blobs, configurations, learned, mixed_events, opened

EVENTS, LABELS = mixed_events(300)


def test_every_container_gives_the_same_model():
    X, y = blobs(np.random.default_rng(0), 100, np.array([[0.0, 0], [1, 2]]))
    X = X.astype(np.float32)
    frame = pd.DataFrame(X, columns=["x0", "x1"])
    one_by_one = NaiveBayes()
    for (_, row), label in zip(frame.iterrows(), y, strict=True):
        one_by_one.learn_one(row, label)
    lists = X.tolist(), frame.to_dict("records"), frame.to_dict("list")
    for table in (X, np.asfortranarray(X, float), frame, *lists):
        assert learned(table, pd.Series(y)).__getstate__() == one_by_one.__getstate__()


def test_a_wide_array_is_scored_without_a_copy():
    X, y = blobs(np.random.default_rng(0), 20, np.eye(2, 120))
    rows, _ = opened(learned(X, y)).predictor(exact=True).encode(frames.events(X))
    assert np.shares_memory(rows, X)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([1, 2], "ab", "2-D array"),
        ([[1], [2]], ["a"], "one value for each of 2 rows"),
        ({"x": 1}, ["a"], "column 'x' of X must have one value for each row"),
        ({"x": [1], "y": [1, 2]}, ["a"], "column 'y' of X must have one value for each of 1 rows"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), ["a"], "differ in name"),
    ],
)
def test_a_wrong_shape_is_named(X, y, message):
    with pytest.raises(Refused, match=message):
        learned(X, y)


def test_an_empty_model_is_not_ready():
    model = NaiveBayes(classes=["a", "b"])
    with pytest.raises(NotReady):
        model.predict_one({"x": 1})
    with pytest.raises(NotReady):
        model.compile()


@pytest.mark.parametrize(
    "option",
    [
        {"density": "normal"},
        {"bandwidth": 0},
        {"components": 65},
        {"reservoir": 0},
        {"smoothing": float("nan")},
        {"half_life": -1},
        {"features": {"x": "text"}},
        {"classes": "ab"},
        {"priors": {"a": 1, "b": 0}},
        {"priors": {"a": 1}, "classes": ["a", "b"]},
        {"costs": {"a": {"c": 2}}, "classes": ["a", "b"]},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(SettingsError, match=f"option {next(iter(option))}"):
        NaiveBayes(**option)


@configurations()
def test_declared_classes_are_in_every_posterior_and_are_the_only_ones(options):
    model = learned(EVENTS, LABELS, classes=list("abcd"), **options)
    for scorer in (model, model.compile()):
        posteriors = scorer.predict_proba_many(EVENTS)
        np.testing.assert_allclose(posteriors[:, :3].sum(axis=1), 1)
        assert scorer.classes == list("abcd")
    with pytest.raises(Refused) as refusal:
        model.learn_one(EVENTS[0], "e")
    assert refusal.value.reason == "unknown_class"


@configurations()
def test_fixed_priors_replace_the_observed_ones_by_bayes_rule(options):
    plain = learned(EVENTS, LABELS, **options)
    fixed = learned(EVENTS, LABELS, priors={"a": 8, "b": 1, "c": 1}, **options)
    expected = plain.predict_proba_many(EVENTS) * [8, 1, 1] / list(plain.class_counts.values())
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(fixed.predict_proba_many(EVENTS), expected, atol=1e-9)


def test_costs_change_the_prediction_and_not_the_posteriors():
    plain, wary = learned(EVENTS, LABELS), learned(EVENTS, LABELS, costs={"a": {"b": 20, "c": 5}})
    posteriors = plain.predict_proba_many(EVENTS)
    np.testing.assert_array_equal(wary.predict_proba_many(EVENTS), posteriors)
    cheapest = (posteriors @ [[0, 20, 5], [1, 0, 1], [1, 1, 0]]).argmin(axis=1)
    expected = ["abc"[choice] for choice in cheapest]
    assert wary.predict_many(EVENTS).tolist() == expected != plain.predict_many(EVENTS).tolist()
    assert [wary.predict_one(event) for event in EVENTS] == expected


@configurations("calibrated", "smoothed")
def test_an_explanation_adds_up_to_the_log_odds(options):
    model = learned(EVENTS, LABELS, **options)
    for event in EVENTS[:20]:
        why, posteriors = model.explain_one(event), model.predict_proba_one(event)
        first, second, _ = sorted(posteriors, key=posteriors.get, reverse=True)
        shares = list(why["features"].values())
        assert (why["class"], why["versus"]) == (first, second)
        assert set(why["features"]) == {name for name in event if event[name] is not None}
        assert shares == sorted(shares, key=abs, reverse=True)
        odds = np.log(posteriors[first] / posteriors[second])
        assert why["bias"] + sum(shares) == pytest.approx(odds)
