import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from river import compose
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline

from streamnb import HealthWarning, History, NaiveBayes, Refused, SettingsError, river, sklearn
from tests.history.samples import START

DRAW = np.random.default_rng(0)
X = pd.DataFrame({"card": DRAW.integers(2, 30, 900), "time": START + 60 * np.arange(900)})
Y = np.where(DRAW.random(900) < np.where(X.card < 10, 0.9, 0.05), "fraud", "fine")
TABLE = {"time": "time", "keys": ["card"], "rates_of": ["fraud"], "drop": ["card", "time"]}


def test_a_scikit_learn_pipeline_gives_what_the_steps_do_by_hand_and_predicting_changes_nothing():
    history, model = History(**TABLE), NaiveBayes()
    history.label_many(X[:800], Y[:800], X.time[:800])
    extended = history.extend_many(X)
    model.learn_many(extended[:800], Y[:800])
    pipeline = make_pipeline(History(**TABLE), sklearn.StreamNBClassifier())
    pipeline.fit(X[:100], Y[:100]).fit(X[:800], Y[:800], history__label_times=X.time[:800])
    for each in (pipeline, pipeline, pickle.loads(pickle.dumps(pipeline))):
        assert (each.predict_proba(X[800:]) == model.predict_proba_many(extended[800:])).all()


def test_a_search_can_clone_it_and_vary_its_arguments():
    pipeline = make_pipeline(History(**TABLE), sklearn.StreamNBClassifier())
    grid = {"history__rates_of": [[], ["fraud"]]}
    search = GridSearchCV(pipeline, grid, cv=TimeSeriesSplit(2, test_size=100), error_score="raise")
    assert search.fit(X, Y).best_params_ == {"history__rates_of": ["fraud"]}


def test_it_can_end_a_pipeline_and_refuses_to_fit_rates_without_a_time():
    assert len(make_pipeline(History(**TABLE)).fit(X[:800], Y[:800]).transform(X[800:])) == 100
    history = History(features={"r": {"statistic": "rate", "of": "fraud", "by": "card"}})
    with pytest.raises(SettingsError, match="would leak"):
        history.fit(X, Y)


@pytest.mark.parametrize("join", [lambda first, last: first | last, compose.Pipeline])
def test_a_river_pipeline_learns_a_late_label_with_the_features_that_were_scored(join):
    pipeline = join(History(**TABLE), river.StreamNBClassifier()).clone()
    history, model, events, extended = History(**TABLE), NaiveBayes(), X.to_dict("records"), []
    for number, event in enumerate(events[:200]):
        extended.append(history.extend_one(event))
        found = pipeline.predict_proba_one(event)
        assert number < 30 or found == model.predict_proba_one(extended[-1])
        if (late := number - 20) >= 0:
            pipeline.learn_one(events[late], Y[late])
            history.label_one(events[late], Y[late])
            model.learn_one(extended[late], Y[late])


def test_rows_in_any_order_get_the_features_that_they_have_in_time_order():
    """As after `train_test_split`. Otherwise most rows would see their own labels."""
    expected, order = History(**TABLE).fit_transform(X, Y), DRAW.permutation(len(X))
    found = History(**TABLE).fit_transform(X.iloc[order], Y[order])
    pd.testing.assert_frame_equal(found.sort_index(), expected)
    expected = History(**TABLE).fit_transform(X, Y, X.time)
    by_hand = History(**TABLE)
    by_hand.label_many(X, Y, X.time)
    rates = by_hand.extend_many(X.iloc[order]).filter(like="rate")
    pd.testing.assert_frame_equal(rates.sort_index(), expected.filter(like="rate"))


def test_without_label_times_fit_gives_rates_as_stale_as_transform_does():
    """Or the next step would learn to trust fresh rates, which it never meets again."""
    found = History(**TABLE).fit_transform(X, Y)
    for start in range(181, 900, 180):
        rows = slice(start, start + 179)
        expected = History(**TABLE).fit(X[:start], Y[:start]).transform(X[rows])
        pd.testing.assert_frame_equal(found[rows], expected)


def test_rows_whose_future_it_has_seen_are_pointed_out():
    with pytest.warns(HealthWarning, match="split by time"):
        History(**TABLE).fit(X[::2], Y[::2]).transform(X[1::2])


def test_transform_gives_the_columns_that_fit_gave():
    frame, history = X.assign(late=np.where(X.index < 800, np.nan, 1.0)), History(**TABLE)
    columns = list(history.fit_transform(frame[:800], Y[:800]))
    assert list(history.transform(frame[800:])) == columns


def test_an_event_that_waits_for_its_label_is_still_known_after_pickling():
    history, event = History(features={"n": {"statistic": "count", "by": "k"}}), {"k": "a"}
    first = history.transform_one(event)
    assert pickle.loads(pickle.dumps(history)).transform_one(event) == first == event | {"n": 0}


def noise():
    random, times = np.random.default_rng(0), pd.date_range("2026-03-01 00:01", None, 2000, "10min")
    rows = pd.DataFrame({"time": times, "card": random.integers(500, size=2000)})
    return History(time="time", keys=["card"], rates_of=[1]), rows, random.integers(2, size=2000)


def test_a_label_that_has_only_a_date_does_not_reach_its_own_event():
    history, rows, labels = noise()
    rates = history.fit_transform(rows, labels, rows["time"].dt.date)["card.1_rate_2h"]
    assert abs(np.corrcoef(rates, labels)[0, 1]) < 0.1


def test_a_label_from_before_its_event_is_refused():
    history, rows, labels = noise()
    for call in history.fit, history.label_many:
        with pytest.raises(Refused, match="row 0: a label's time is before its event's"):
            call(rows, labels, rows["time"] - pd.Timedelta("4h"))


def test_a_pipeline_may_set_its_output_and_a_frame_may_be_lazy():
    history, rows, labels = noise()
    expected = make_pipeline(history).set_output(transform="pandas").fit_transform(rows, labels)
    found = history.fit_transform(pl.from_pandas(rows).lazy(), labels)
    np.testing.assert_allclose(found["card.count_1h"], expected["card.count_1h"])


def test_a_column_to_drop_that_is_misspelt_is_named():
    with pytest.warns(UserWarning, match="no column 'Card'"):
        History(time="time", keys=["card"], drop=["Card"]).extend_many(noise()[1][:10])
