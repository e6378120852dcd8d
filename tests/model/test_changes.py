"""Thresholds, and changing the options of a model that has learned."""

import numpy as np
import pytest

from streamnb import NaiveBayes, SettingsError
from streamnb.model.engine import Engine
from streamnb.model.file.storage import unseal
from streamnb.model.options import Options
from tests.model.samples import MODES, engine_of, learned, mixed_events

EVENTS, LABELS = mixed_events(600)


def posteriors(engine, events, exact=True):
    predictor = engine.predictor(exact=exact)
    return predictor.posteriors(predictor.encode(events)[0])


def reloaded(engine):
    return Engine.from_bytes(engine.to_bytes())


@pytest.mark.parametrize("least", [0.02, 0.9])
@pytest.mark.parametrize("cost", [1, 30])
def test_a_class_is_predicted_exactly_when_it_reaches_its_threshold(least, cost):
    model = learned(EVENTS, LABELS, threshold={"b": least}, costs={"c": {"a": cost}})
    a, b, c = model.predict_proba_many(EVENTS).T
    expected = np.where(b >= least, "b", np.where(a >= cost * c, "a", "c"))
    assert len(set(expected)) > 1
    assert model.predict_many(EVENTS).tolist() == expected.tolist()
    assert [model.predict_one(event) for event in EVENTS[:30]] == expected[:30].tolist()


def test_a_posterior_equal_to_the_threshold_reaches_it():
    least = learned(EVENTS, LABELS).predict_proba_one({"x": -1.0})["c"]
    for threshold, expected in ((least, "c"), (np.nextafter(least, 1), "a")):
        model = learned(EVENTS, LABELS, threshold={"c": threshold})
        assert model.predict_one({"x": -1.0}) == expected


def test_a_threshold_waits_for_its_class():
    model = learned([[0], [5]], ["a", "b"], threshold={1.0: 0.01})
    assert model.predict_one({"x0": 5}) == "b"
    model.learn_one({"x0": 5}, 1)
    assert model.predict_one({"x0": 5}) == "1"


@pytest.mark.parametrize("threshold", [0.5, {"a": 0}, {"a": 1.5}, {"a": 0.1, "b": 0.1}, {"z": 0.1}])
def test_a_bad_threshold_is_refused(threshold):
    with pytest.raises(SettingsError, match="option threshold"):
        NaiveBayes(classes=["a", "b"], threshold=threshold)


def test_a_changed_model_answers_as_one_made_with_those_options():
    options = {
        "threshold": {"b": 0.1},
        "costs": {"a": {"c": 9}},
        "priors": {"a": 1, "b": 2, "c": 7},
    }
    engine, made = engine_of(EVENTS, LABELS), engine_of(EVENTS, LABELS, **options)
    before = engine.to_bytes()
    engine.predictor(exact=True)
    engine.change(**options)
    for changed in (engine, reloaded(engine)):
        assert changed.options == made.options
        np.testing.assert_allclose(posteriors(changed, EVENTS), posteriors(made, EVENTS))
    assert engine.learn([{"x": 1}], ["d"])[0].reason == "unknown_class"
    engine.change(threshold=None, costs={}, priors=None)
    assert engine.to_bytes() == before


def test_a_model_that_has_learned_nothing_takes_any_names():
    engine = Engine(Options(density="gaussian"))
    options = {"priors": {"a": 1, "b": 2, "c": 7}, "features": {"x": "mixture"}}
    engine.change(**options)
    engine = reloaded(engine)
    assert engine.learn(EVENTS, LABELS) == {}
    assert engine.to_bytes() == engine_of(EVENTS, LABELS, density="gaussian", **options).to_bytes()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"threshold": {"B": 0.1}}, r"threshold names \['B'\].*classes are \['a', 'b', 'c'\]"),
        ({"threshold": {"b": 2}}, "threshold must be"),
        ({"costs": {"a": {"z": 1}}}, r"costs names \['z'\]"),
        ({"priors": {"a": 1, "b": 1}}, r"lacks \['c'\]"),
        ({"features": {"X": "kde"}}, r"features names \['X'\]"),
        ({"features": {"x": "normal"}}, "features must be"),
        ({"half_life": 5}, "half_life is fixed"),
    ],
)
def test_a_refused_change_changes_nothing(bad, message):
    engine = engine_of(EVENTS, LABELS)
    before = engine.to_bytes()
    with pytest.raises(SettingsError, match=message):
        engine.change(**{"features": {"n": "kde"}, "threshold": {"a": 0.5}} | bad)
    assert engine.to_bytes() == before


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("density", "name", "family"),
    [("auto", "n", "categorical"), ("gaussian", "x", "auto"), ("kde", "colour", "categorical")],
)
def test_a_restarted_feature_says_nothing_and_is_then_learned_anew(mode, density, name, family):
    engine = engine_of(EVENTS, LABELS, density=density, half_life=900, **MODES[mode])
    engine.change(features={name: family})
    without = [event | {name: None} for event in EVENTS]
    for exact in (True, False):
        found = posteriors(engine, EVENTS, exact)
        np.testing.assert_allclose(found, posteriors(engine, without, exact), atol=1e-12)
    (summary,) = (feature for feature in engine.summary().features if feature.name == name)
    assert (summary.family, summary.classes) == (family, {})

    twin, (events, labels) = reloaded(engine), mixed_events(900, seed=1)
    for model in (engine, twin):
        assert model.learn(events, labels) == {}
    assert twin.to_bytes() == engine.to_bytes()
    alone = posteriors(engine, [{name: event[name]} for event in EVENTS])
    assert (np.array([*"abc"])[alone.argmax(axis=1)] == LABELS).mean() > 0.5


def test_a_restarted_feature_leaves_none_of_its_values_in_the_file():
    events = [{"secret": 1234.5 + row % 7} for row in range(600)]
    engine = engine_of(events, LABELS)

    def holds_one():
        arrays = unseal(engine.to_bytes())[0].arrays.values()
        return any(np.float64(1237.5).tobytes() in bytes(array) for array in arrays)

    assert holds_one()
    engine.change(features={"secret": "categorical"})
    assert not holds_one()
    assert reloaded(engine).learn([{"secret": "text"}] * 50, LABELS[:50]) == {}


def test_a_feature_that_starts_afresh_is_served_as_after_a_reload():
    events, labels = mixed_events(600)
    engine = engine_of(events, labels)
    engine.change(features={"x": "kde"})
    for event, label in zip(events[:12], labels, strict=False):
        predictors = [
            it.predictor(exact=True) for it in (engine, Engine.from_bytes(engine.to_bytes()))
        ]
        np.testing.assert_array_equal(*(it.posteriors(it.encode(events)[0]) for it in predictors))
        engine.learn_one(event, label, 1.0)
