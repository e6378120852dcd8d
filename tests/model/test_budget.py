"""A model with a budget keeps its alerts at that share, on simulated events."""

import pickle

import numpy as np
import pytest

from streamnb import NaiveBayes, SettingsError
from streamnb.model.engine import Engine
from streamnb.model.input import frames
from streamnb.model.options import Options
from tests.model.file.test_frozen_format import FIXTURE
from tests.model.samples import mixed_events

RANDOM = np.random.default_rng(0)
Y = np.where(RANDOM.random(24_000) < 0.1, "late", "ok")
X = RANDOM.normal((Y == "late")[:, None], size=(len(Y), 2))


def share_of_alerts(model, rows=slice(14_000, None)):
    return (model.predict_many(X[rows]) == "late").mean()


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.03, 0.1, 0.3])
@pytest.mark.parametrize("options", [{}, {"calibrate": False}, {"priors": {"late": 1, "ok": 1}}])
def test_alerts_are_the_share_that_is_asked_for(share, options):
    model = NaiveBayes("gaussian", budget={"late": share}, **options)
    model.learn_many(X[:14_000], Y[:14_000])
    assert share_of_alerts(model) == pytest.approx(share, rel=0.25)
    assert share_of_alerts(model.compile()) == pytest.approx(share, rel=0.25)


def test_priors_that_undo_a_balanced_sample_count_in_the_budget():
    kept = np.flatnonzero((Y == "late") | (np.arange(len(Y)) % 9 == 0))
    model = NaiveBayes("gaussian", budget={"late": 0.05}, priors={"late": 1, "ok": 9})
    model.learn_many(X[kept], Y[kept])
    assert share_of_alerts(model) == pytest.approx(0.05, rel=0.25)


@pytest.mark.parametrize("last", ["late", "ok"])
def test_the_budget_holds_on_rows_that_are_sorted_by_class(last):
    rows, model = np.argsort(Y[:9500] == last), NaiveBayes("gaussian", budget={"late": 0.05})
    model.learn_many(X[rows], Y[rows])
    assert share_of_alerts(model) == pytest.approx(0.05, rel=0.4)


def test_the_threshold_follows_a_class_that_grows():
    model = NaiveBayes("gaussian", budget={"late": 0.05})
    model.learn_many(X[:4000], Y[:4000])
    before, rows = (
        model.threshold["late"],
        np.flatnonzero((Y == "late") | (np.arange(len(Y)) % 4 == 0)),
    )
    for _ in range(2):
        model.learn_many(X[rows], Y[rows])
    assert model.threshold["late"] > before + 0.1
    assert share_of_alerts(model, rows) == pytest.approx(0.05, rel=0.25)


def test_an_event_whose_label_was_replaced_counts_once():
    model = NaiveBayes("gaussian", budget={"late": 0.05})
    for start in range(0, 14_000, 100):
        x, y = X[start : start + 100], Y[start : start + 100]
        model.learn_many(x, ["ok"] * 100)
        model.learn_many(x[y == "late"], y[y == "late"], replaces=["ok"] * (y == "late").sum())
    assert share_of_alerts(model) == pytest.approx(0.05, rel=0.2)


def test_neither_batches_nor_a_save_change_the_threshold():
    whole, parts = (NaiveBayes(budget={"late": 0.05}) for _ in range(2))
    whole.learn_many(X[:3100], Y[:3100])
    for rows in np.split(np.arange(3100), [1, 999, 1000, 1001, 2500]):
        parts.learn_many(X[rows], Y[rows])
        parts = pickle.loads(pickle.dumps(parts))
    assert pickle.dumps(parts) == pickle.dumps(whole)
    assert parts.threshold == whole.threshold


def test_a_budget_takes_the_place_of_a_threshold_at_once():
    engine = Engine(Options(threshold={"late": 0.9}))
    engine.learn(frames.events(X[:3000]), Y[:3000])
    engine.change(budget={"late": 0.1})
    predictor = engine.predictor(exact=True)
    alerts = predictor.decide(predictor.posteriors(X[3000:])) == predictor.classes.index("late")
    assert (engine.options.threshold, alerts.mean()) == (None, pytest.approx(0.1, rel=0.3))


@pytest.mark.parametrize(("before", "after"), [(0.02, 0.1), (0.1, 0.02)])
def test_another_share_holds_at_once(before, after):
    engine = Engine(Options(budget={"late": before}))
    engine.learn(frames.events(X[:4000]), Y[:4000])
    engine.change(budget={"late": after})
    predictor = engine.predictor(exact=True)
    alerts = predictor.decide(predictor.posteriors(X[4000:])) == predictor.classes.index("late")
    assert alerts.mean() == pytest.approx(after, rel=0.4)


def test_the_budget_holds_among_posteriors_that_round_to_1():
    rows = np.c_[X, X[::-1] - (Y[::-1] == "late")[:, None]] + 5.0 * (Y == "late")[:, None]
    model = NaiveBayes("gaussian", budget={"late": 0.03}, calibrate=False)
    model.learn_many(rows[:6000], Y[:6000])
    for scorer in model, model.compile():
        assert (scorer.predict_many(rows[6000:]) == "late").mean() == pytest.approx(0.03, rel=0.3)


@pytest.mark.slow
def test_a_budget_below_the_share_of_obvious_events_holds_from_version_to_version():
    rows = np.exp(X) + 12.0 * (Y == "late")[:, None]
    model, shares = NaiveBayes(budget={"late": 0.03}), []
    for some in np.split(np.arange(14_000), 28):
        model.learn_many(rows[some], Y[some])
        shares.append((model.predict_many(rows[14_000:]) == "late").mean())
    assert shares[6:] == pytest.approx([0.03] * 22, rel=0.4)


def test_the_budget_holds_where_sampling_makes_the_classes_as_many():
    kept = np.flatnonzero((Y == "late") | (np.arange(len(Y)) % 9 == 0))
    model, shares = NaiveBayes("gaussian", budget={"late": 0.05}), []
    for rows in np.array_split(kept, 16):
        model.learn_many(X[rows], Y[rows], np.where(Y[rows] == "ok", 9, 1))
        shares.append(share_of_alerts(model))
    assert shares[4:] == pytest.approx([0.05] * 12, rel=0.5)


def test_alerts_keep_their_share_when_a_strong_feature_is_added():
    model = NaiveBayes("gaussian", budget={"late": 0.02})
    rows = X + [0, 2] * (Y == "late")[:, None]
    model.learn_many(rows[:12_000, :1], Y[:12_000])
    model.learn_many(rows[12_000:15_000], Y[12_000:15_000])
    assert (model.predict_many(rows[15_000:]) == "late").mean() == pytest.approx(0.02, rel=0.4)


def test_a_model_of_format_1_keeps_a_budget_at_once():
    engine, (events, _) = Engine.load(FIXTURE), mixed_events(2000)
    engine.change(budget={"a": 0.1})
    predictor = engine.predictor(exact=True)
    found = predictor.decide(predictor.posteriors(predictor.encode(events)[0]))
    assert (found == 0).mean() == pytest.approx(0.1, rel=0.4)


def test_alerts_keep_their_share_when_the_best_feature_is_dropped():
    rows, engine = X + [5, 0] * (Y == "late")[:, None], Engine(Options(budget={"late": 0.03}))
    engine.learn(frames.events(rows[:4000]), Y[:4000])
    engine.drop(["x0"])
    predictor = engine.predictor(exact=True)
    found = predictor.decide(predictor.posteriors(predictor.encode(frames.events(rows))[0]))
    assert (found == predictor.classes.index("late")).mean() == pytest.approx(0.03, rel=0.4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"budget": {"late": 5}}, "a share between 0 and 1"),
        ({"budget": {"late": 0.1}, "threshold": {"late": 0.5}}, "only one of the two"),
        ({"budget": {"lat": 0.1}, "classes": ["late", "ok"]}, "option budget names"),
    ],
)
def test_a_budget_that_cannot_hold_is_refused(options, words):
    with pytest.raises(SettingsError, match=words):
        NaiveBayes(**options)
