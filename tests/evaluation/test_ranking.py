import numpy as np
import pytest
from sklearn import metrics

from streamnb.evaluation.ranking import Ranking, rare_classes
from streamnb.evaluation.scores import Scores


def stream(count, share, sharpness=1.0, digits=20):
    random = np.random.default_rng(0)
    is_positive = random.random(count) < share
    odds = sharpness * (2.5 * random.normal(2.5 * is_positive) - 8)
    return np.exp(-np.logaddexp(0, -odds)).round(digits), is_positive


def ranked(posteriors, is_positive, parts=7):
    ranking = Ranking()
    for part in zip(
        *(np.array_split(each, parts) for each in (posteriors, is_positive)), strict=True
    ):
        ranking.add(*part)
    return ranking.histogram()


@pytest.mark.parametrize(
    "shape",
    [
        (3000, 0.003),
        (3000, 0.1, 1, 1),
        (300_000, 0.003),
        (300_000, 0.0001),
        (200_000, 0.5, 40, 300),
    ],
    ids=["few", "ties", "many", "very rare", "saturated"],
)
def test_the_figures_are_scikit_learns_in_bounded_memory(shape):
    posteriors, is_positive = stream(*shape)
    histogram = ranked(posteriors, is_positive)
    expected = {
        "average_precision": metrics.average_precision_score(is_positive, posteriors),
        "roc_auc": metrics.roc_auc_score(is_positive, posteriors),
    }
    assert histogram.figures() == pytest.approx(expected, abs=1e-4)
    assert len(histogram.events) <= 2**16


def test_the_bins_do_not_depend_on_how_the_stream_was_cut():
    events = stream(200_000, 0.01)
    np.testing.assert_array_equal(ranked(*events, parts=1), ranked(*events, parts=50))


def test_a_threshold_gives_the_alerts_that_its_row_says():
    posteriors, is_positive = stream(200_000, 0.003)
    [row] = ranked(posteriors, is_positive).within(0.005)
    alerts = posteriors >= row.threshold
    assert 0.00499 < alerts.mean() == row.alert_rate <= 0.005
    assert row.precision == metrics.precision_score(is_positive, alerts)
    assert row.recall == metrics.recall_score(is_positive, alerts)


def test_no_threshold_splits_a_tie():
    histogram = ranked(np.array([0.9] * 5 + [0.1] * 5), np.arange(10) < 2)
    assert [row.alert_rate for row in histogram.within(0.4, 0.5, 0.9)] == [0.5]


def test_events_before_a_class_is_known_have_a_posterior_of_0_for_it():
    scores = Scores("b")
    scores.add(["a"], np.ones((2, 1)), [0, 0], "aa")
    scores.add(["a"], np.ones((1, 1)), [0], "b")
    scores.add(["a", "b"], np.array([[0.4, 0.6], [0.8, 0.2]]), [1, 0], "ba")
    truth, posteriors = [0, 0, 1, 1, 0], [0, 0, 0, 0.6, 0.2]
    assert scores.figures()["roc_auc"] == pytest.approx(metrics.roc_auc_score(truth, posteriors))


def test_among_many_classes_none_is_rare():
    assert rare_classes({"a": 900, "b": 9, "c": 90}) == ["c", "b"]
    assert rare_classes({"a": 900} | dict.fromkeys("bcdefghijklm", 9)) == []
