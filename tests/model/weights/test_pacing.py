"""Real labels come with the traffic of a delay ago, and provisional ones with that of now."""

import numpy as np
import pytest

from streamnb import NaiveBayes, Refused
from tests.harness.traffic import SHARE, by_day_and_night

pytestmark = pytest.mark.slow


def records(days, seed=0, every=None, **traffic):
    """The labelled records in order: their days, values, labels, and what they replace."""
    days, x, is_fraud, arrivals = by_day_and_night(days, seed, **traffic)
    arrivals = arrivals if every is None else np.ceil(arrivals / every) * every
    frauds = np.flatnonzero(is_fraud)
    rows, times = np.r_[np.arange(len(x)), frauds], np.r_[days, arrivals[frauds]]
    behind = (days.searchsorted(arrivals[frauds]) - frauds).tolist()
    replaces = [None] * len(x) + [("fine", None, it) for it in behind]
    order = np.argsort(times, kind="stable")[: (times <= days[-1]).sum()]
    labels = np.where(order < len(x), "fine", "fraud").tolist()
    return times[order], x[rows[order]], labels, [replaces[at] for at in order]


def learn(model, stream, start, stop):
    _, x, labels, replaces = (it[start:stop] for it in stream)
    model.learn_many({"x": x}, labels, replaces=replaces)


def levels(stream, first, last, **options):
    """Every three hours, the mean posterior of the same events over their true share of frauds."""
    model, done, unseen = NaiveBayes(**options), 0, {"x": by_day_and_night(1, 99)[1]}
    for stop in stream[0].searchsorted(np.arange(first, last, 1 / 8)):
        learn(model, stream, done, done := stop)
        yield model.predict_proba_many(unseen)[:, 1].mean() / SHARE


@pytest.mark.parametrize("longest", [0.5, 3])
def test_the_level_is_the_same_by_day_and_by_night(longest):
    found = [*levels(records(9, longest=longest), 7, 9)]
    assert 0.85 < min(found) < max(found) < 1.15


def test_labels_in_daily_batches_give_the_true_level():
    assert np.mean([*levels(records(7, every=1), 5, 7)]) == pytest.approx(1, abs=0.12)


def test_a_true_fall_is_followed_nearly_as_far_as_if_labels_came_at_once():
    late, prompt = (
        np.mean([*levels(records(11, longest=it, halves_at=7), 10, 11)]) for it in (0.5, 0.001)
    )
    assert late < 1.15 * prompt < 0.75


@pytest.mark.parametrize("half_life", [None, 500])
def test_neither_batches_nor_a_save_and_load_change_the_model(half_life):
    stream, (whole, cut) = records(3, longest=1), (NaiveBayes(half_life=half_life) for _ in "ab")
    learn(whole, stream, 0, None)
    for start in range(0, len(stream[0]), 7777):
        learn(cut, stream, start, start + 7777)
        cut.__setstate__(cut.__getstate__())
    assert cut.__getstate__() == whole.__getstate__()


def test_one_wild_delay_changes_little_and_a_bad_one_is_refused():
    stream = records(6, longest=0.5)
    (usual,) = levels(stream, 5.9, 6)
    last = max(at for at, it in enumerate(stream[3]) if it and stream[0][at] < 5.8)
    stream[3][last] = "fine", None, 1e15
    assert [*levels(stream, 5.9, 6)] == [pytest.approx(usual, rel=0.03)]
    with pytest.raises(Refused, match="got -1"):
        NaiveBayes().learn_one({"x": 1}, "fraud", replaces=("fine", None, -1))
