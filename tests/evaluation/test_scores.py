import numpy as np
import pytest
from sklearn import metrics

from streamnb.evaluation.scores import Curve, Scores


def test_the_scores_are_scikit_learns():
    random, classes = np.random.default_rng(0), ["a", "b", "c"]
    posteriors, labels = random.dirichlet([2, 2, 2], 500), random.choice(classes, 500)
    predicted = np.array(classes)[posteriors.argmax(axis=1)]
    scores = Scores()
    for rows in np.array_split(np.arange(500), 7):
        part = posteriors[rows]
        scores.add(classes, part, part.argmax(axis=1).tolist(), labels[rows].tolist())

    assert scores.accuracy == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert scores.log_loss == pytest.approx(metrics.log_loss(labels, posteriors))
    assert scores.losses.points()[1][-1] == pytest.approx(500 * scores.log_loss)
    precision, recall, _, support = metrics.precision_recall_fscore_support(labels, predicted)
    ours = [(c.precision, c.recall, c.support) for c in scores.by_class(classes).values()]
    np.testing.assert_allclose(ours, np.column_stack([precision, recall, support]))


@pytest.mark.parametrize(
    ("labels", "weights", "positive"),
    [
        ("ab" * 20 + "c", {"a": 20, "b": 20, "c": 20}, None),
        ("ab" * 20, {"a": 20, "b": 1}, "b"),
        ("a" * 90 + "b" * 5, {"a": 1, "b": 500}, "b"),
    ],
    ids=["a stray label", "a sampled class", "costs"],
)
def test_weights_show_a_rare_class_where_the_rows_show_none(labels, weights, positive):
    scores, amounts = Scores(), np.array([weights[it] for it in labels], float)
    scores.add("ab", np.full((len(labels), 2), 0.5), [0] * len(labels), labels, amounts)
    assert scores.positive() == positive


def test_calibration_error_weighs_each_bin_by_its_events():
    scores = Scores()
    scores.add("ab", np.array([[1.0, 0.0]] * 3 + [[0.35, 0.65]]), [0, 0, 0, 1], "aabb")
    assert scores.ece == pytest.approx(3 / 4 * (1 - 2 / 3) + 1 / 4 * (1 - 0.65))
    assert np.array(scores.reliability()).tolist() == [[1, 3], [0.65, 1], [1, 2 / 3]]


def test_a_class_that_the_model_has_not_met_is_a_miss_of_bounded_cost():
    scores = Scores()
    scores.add(["a"], np.array([[1.0]]), [0], ["new"])
    assert (scores.accuracy, scores.log_loss) == (0, pytest.approx(-np.log(1e-6)))
    by_class = scores.by_class(["a", "new"])
    assert (by_class["a"].recall, by_class["new"].precision) == (None, None)


def test_the_curve_stays_small_and_exact():
    hits, curve = np.random.default_rng(0).random(100_001) < 0.7, Curve()
    for part in np.split(hits, [5, 40, 50_000]):
        curve.add(part, np.ones(len(part)))
    ends, totals, _ = curve.points()
    assert 64 < len(ends) <= 128
    assert ends[-1] == len(hits)
    np.testing.assert_array_equal(totals, np.cumsum(hits)[ends.astype(int) - 1])
