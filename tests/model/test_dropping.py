"""A dropped feature is forgotten, and stays out until it is asked for again."""

import numpy as np
import pytest

from streamnb.model.engine import Engine
from streamnb.model.options import Options

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.choice(["a", "b"], 600).tolist()
EVENTS = [
    {"x": RANDOM.normal(label == "a"), "leak": f"it-is-{label}", "y": RANDOM.normal()}
    for label in LABELS
]


@pytest.fixture(params=["leak", "y"])
def dropped(request):
    engine = Engine(Options(features={"y": "kde"}))
    engine.learn(EVENTS, LABELS)
    engine.drop([request.param])
    engine.learn(EVENTS, LABELS)
    return Engine.from_bytes(engine.to_bytes()), request.param


def test_it_is_gone_from_the_model_and_its_answers(dropped):
    engine, name = dropped
    kept = {"leak", "x", "y"} - {name}
    assert {each.name for each in engine.summary().features} == {*engine.features} == kept
    assert engine.health() == []
    for predictor in engine.predictor(exact=True), engine.predictor(exact=False):
        rows, refusals = predictor.encode([EVENTS[0] | {name: it} for it in (None, 3, "junk", [1])])
        assert (refusals, len(np.unique(predictor.posteriors(rows), axis=0))) == ({}, 1)
        assert predictor.explain(rows)[1]["features"].keys() == kept


def test_it_is_learned_again_only_once_it_is_given_a_family(dropped):
    engine, name = dropped
    engine.learn_one(EVENTS[0], "a", 1.0)
    engine.learn_all(EVENTS, LABELS, None, None, allow_empty=False)
    assert name not in engine.features
    engine.change(features={name: "categorical"})
    engine.learn(EVENTS, LABELS)
    assert name in Engine.from_bytes(engine.to_bytes()).features


def test_a_declared_time_that_never_came_can_be_dropped():
    engine = Engine(Options(features={"when": "time"}))
    engine.learn(EVENTS[:50], LABELS[:50])
    engine.drop(["when"])
    assert Engine.from_bytes(engine.to_bytes()).vocabulary.dropped == {"when"}
