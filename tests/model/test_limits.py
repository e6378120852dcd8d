"""Past a limit an event is refused with a reason, and the model goes on."""

import copy
import tracemalloc

import numpy as np
import pytest

from streamnb import NaiveBayes, Refused
from streamnb.model import limits
from streamnb.model.densities import reservoir
from streamnb.model.file import storage
from streamnb.model.input import vocabulary
from tests.model.samples import blobs, engine_of, learned, mixed_events, opened


def reasons(refusals):
    return {refusal.reason for refusal in refusals.values()}


def test_a_flood_of_labels_does_not_stop_known_ones():
    events, labels = mixed_events(4000)
    engine = engine_of(events[:500], labels[:500])
    refusals = engine.learn(events, [f"id {row}" for row in range(4000)])
    assert len(engine.classes) == limits.MAX_CLASSES
    assert len(refusals) == 4000 + 3 - limits.MAX_CLASSES
    assert reasons(refusals) == {"too_many_classes"}
    assert engine.learn(events, labels) == {}
    assert len(engine.to_bytes()) < 1e6

    predictor, (events, labels) = engine.predictor(exact=True), mixed_events(200, seed=1)
    choices = predictor.decide(predictor.posteriors(predictor.encode(events)[0]))
    assert (np.array(predictor.classes)[choices] == labels).mean() > 0.7


@pytest.mark.slow
def test_a_flood_of_feature_names_does_not_stop_known_ones(tmp_path):
    events, labels = mixed_events(5000)
    engine = engine_of(events[:500], labels[:500])
    flood = [event | {f"id {row}": 1.0} for row, event in enumerate(events)]
    refusals = engine.learn(flood, labels)
    assert (refusals, len(engine.features)) == ({}, limits.MAX_FEATURES)
    assert "no_room" in {finding.reason for finding in engine.health()}
    engine.save(tmp_path / "full.snb")
    model = NaiveBayes.load(tmp_path / "full.snb")
    model.learn_many(events, labels)
    assert len(model.__getstate__()) < 1e6

    model.predict_many(events[:1])
    tracemalloc.start()
    predictions = model.predict_many(events)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6  # All rows at the model's full width would take 160 MB.
    assert (predictions == labels).mean() > 0.7


def test_one_event_with_too_many_features_adds_none():
    engine = engine_of([{"x": 1}], ["a"])
    wide = {f"f{number}": 1 for number in range(limits.MAX_FEATURES)}
    assert reasons(engine.learn([wide], ["b"])) == {"too_many_features"}
    assert (engine.classes, engine.predictor(exact=True).features) == (("a",), ("x",))


@pytest.mark.parametrize(("components", "room"), [(6, 250), (14, 125)])
def test_features_and_classes_are_limited_together(components, room):
    wide = {f"f{number}": 1 for number in range(4000)}
    engine = engine_of([wide], ["first"], components=components, calibrate=False)
    refusals = engine.learn([{"f0": 1}] * 300, list(range(300)))
    assert len(engine.classes) == room
    assert reasons(refusals) == {"model_too_large"}
    assert engine.learn([wide], ["first"]) == {}
    assert room * 4000 == vocabulary.Vocabulary(engine.options).max_pairs


@pytest.mark.parametrize(
    ("within", "beyond", "reason"),
    [
        (({"n" * 256: 1}, "a", 1), ({"n" * 257: 1}, "a", 1), "name_too_long"),
        (({"x": 1}, "l" * 256, 1), ({"x": 1}, "l" * 257, 1), "name_too_long"),
        (({"x": -1e100}, "a", 1), ({"x": -1.1e100}, "a", 1), "out_of_range"),
        (({"x": 1}, "a", 1e6), ({"x": 1}, "a", 1e12), "bad_weight"),
        (({"x": 1}, "a", 1e-15), ({"x": 1}, "a", 1e-16), "bad_weight"),
    ],
)
def test_each_limit_lies_where_it_is_stated(within, beyond, reason):
    model = learned([{"x": 0}], ["a"])
    model.learn_one(*within)
    with pytest.raises(Refused) as refusal:
        model.learn_one(*beyond)
    assert refusal.value.reason == reason
    assert len(str(refusal.value)) < 250


def test_long_text_is_a_category_known_by_its_beginning():
    model = learned([{"note": "x" * 10**6}, {"note": "y"}] * 3, list("ababab"))
    assert model.predict_one({"note": "x" * 256}) == "a"
    assert len(storage.unseal(model.__getstate__())[0].spellings[0][1]) < 50


def test_reservoirs_stop_growing_when_the_whole_model_has_enough_support(monkeypatch):
    monkeypatch.setattr(reservoir, "MAX_SUPPORT", 300)
    X, y = blobs(np.random.default_rng(0), 2000, np.array([[0.0, 0], [3, 3]]))
    model = learned(X, y, density="kde")
    assert len(opened(model).predictor(exact=True).densities.sample.values) <= 300
    assert (model.predict_many(X) == y.astype(str)).mean() > 0.95

    resumed = copy.copy(learned(X[:60], y[:60], density="kde"))  # Saved and loaded.
    resumed.learn_many(X[60:], y[60:])
    assert resumed.__getstate__() == model.__getstate__()
