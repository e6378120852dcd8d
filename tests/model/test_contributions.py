import numpy as np
import pytest

from streamnb.model.engine import Engine
from streamnb.model.options import Options
from tests.model.samples import learned

MODELS = {
    "default": {},
    "uncalibrated": {"calibrate": False},
    "textbook": {"density": "gaussian", "calibrate": False, "smoothing": 0},
}


def contributions(events, labels, **options):
    engine = Engine(Options(**options))
    assert not engine.learn(events, labels)
    return {feature.name: feature.contribution for feature in engine.summary().features}


def payments(count, share):
    random = np.random.default_rng(0)
    labels = (random.random(count) < share).astype(int).tolist()
    return labels, [
        {
            "amount": random.normal(3 * label),
            "weak": random.normal(label),
            "noise": random.normal(),
            "reference": f"r{number}",
            "constant": "k",
        }
        for number, label in enumerate(labels)
    ]


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize(("count", "share"), [(400, 0.5), (5000, 0.5), (5000, 0.02)])
def test_what_tells_the_classes_apart_comes_first_and_an_id_nowhere(options, count, share):
    labels, events = payments(count, share)
    found = contributions(events, labels, **options)
    assert found["amount"] > found["weak"] > found["noise"]
    assert max(found["reference"], found["constant"]) < 0.01


def test_a_contribution_is_the_mean_distance_of_the_log_odds_from_their_mean():
    labels, events = payments(5000, 0.5)
    found = contributions(events, labels, **MODELS["textbook"])
    # Between unit normals that lie d apart, the log-odds are d times x, less a constant.
    amounts = np.array([event["amount"] for event in events])
    assert found["amount"] == pytest.approx(3 * np.abs(amounts - amounts.mean()).mean(), rel=0.1)


def test_a_feature_counts_only_for_the_events_that_have_it():
    labels, events = payments(4000, 0.5)
    for number, event in enumerate(events):
        event["seldom"] = event["amount"] if number % 10 == 0 else None
    found = contributions(events, labels, calibrate=False)
    assert found["seldom"] == pytest.approx(found["amount"] / 10, rel=0.35)


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_a_category_that_decides_the_class_has_a_finite_contribution(options):
    events = [{"colour": colour} for colour in ["red", "blue"] * 100]
    assert 0.5 < contributions(events, ["a", "b"] * 100, **options)["colour"] < 50


def test_with_one_class_nothing_contributes():
    assert contributions([{"x": 1.5}, {"x": 2.5}], ["a", "a"]) == {"x": 0}


@pytest.mark.parametrize("is_sorted", [False, True])
def test_features_that_tell_only_together_come_first(is_sorted):
    rows = np.random.default_rng(0).normal(size=(6000, 4))
    labels = (rows[:, 0] * rows[:, 1] > 0).astype(int)
    rows[:, 2] += 0.5 * labels
    order = np.argsort(labels, kind="stable") if is_sorted else np.arange(len(rows))
    events = [dict(zip("abcd", row, strict=True)) for row in rows[order].tolist()]
    found = contributions(events, labels[order].tolist())
    assert min(found["a"], found["b"]) > 2 * max(found["c"], found["d"])


@pytest.mark.parametrize("calibrate", [False, True])
def test_a_feature_that_stopped_coming_fades_with_its_events(calibrate):
    labels, events = payments(6000, 0.3)
    events[1000:] = [event | {"amount": None} for event in events[1000:]]
    found = contributions(events, labels, half_life=500, calibrate=calibrate)
    assert found["amount"] < found["weak"] / 10


def test_an_optional_field_contributes_by_being_absent_too():
    labels = np.random.default_rng(0).random(4000) < 0.4
    is_there = np.random.default_rng(1).random(4000) < np.where(labels, 0.5, 0.1)
    model = learned(X := np.c_[np.arange(4000) % 2, np.where(is_there, 1, np.nan)], labels)
    log_odds = np.diff(np.log(model.predict_proba_many(X)))
    expected = np.abs(log_odds - log_odds.mean()).mean()
    assert model.contributions()["x1"] == pytest.approx(expected, rel=0.1)
