"""Real labels come with the traffic of a delay ago, and provisional ones with that of now."""

import numpy as np
import pytest

from streamnb import NaiveBayes, Refused
from streamnb.model.engine import Engine
from tests.harness.days import SHARE, by_day_and_night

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
    assert 0.8 < min(found) < max(found) < 1.2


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


def delayed(columns, labels, delay):
    """A model that learns each event as fine, and any other label exactly `delay` events later."""
    model, count, real = NaiveBayes(), len(labels), np.flatnonzero(labels[:-delay] != "fine")
    order = np.argsort(np.r_[np.arange(count), real + delay], kind="stable")
    rows = np.r_[np.arange(count), real][order]
    replaces = [("fine", None, delay) if at >= count else None for at in order]
    given = np.where(order < count, "fine", labels[rows]).tolist()
    model.learn_many({name: it[rows] for name, it in columns.items()}, given, replaces=replaces)
    return model


def test_a_swing_that_a_feature_explains_is_learned_in_full():
    draw, is_night = np.random.default_rng(0), np.arange(80_000) % 8000 < 2000
    labels = np.where(draw.random(80_000) < np.where(is_night, 0.2, 0.04), "fraud", "fine")
    model = delayed({"when": np.where(is_night, "night", "day")}, labels, 8000)
    found = model.predict_proba_many({"when": ["night", "day"]})[:, 1]
    assert found == pytest.approx([0.2, 0.04], rel=0.2)


def test_one_class_keeps_its_level_when_anothers_labels_end():
    draw = np.random.default_rng(0)
    labels = draw.choice(["fine", "fraud", "refund"], 80_000, p=[0.75, 0.05, 0.2])
    labels[(labels == "refund") & (np.arange(80_000) > 64_000)] = "fine"
    x = draw.normal(labels == "fraud")
    found = delayed({"x": x}, labels, 8000).predict_proba_many({"x": x})[:, 1]
    assert found.mean() == pytest.approx(0.05, rel=0.2)


def test_the_prior_takes_back_what_it_left_out_once_labels_are_final():
    draw = np.random.default_rng(0)
    labels = draw.choice(["fine", "fraud"], 40_000, p=[0.9, 0.1])
    x = draw.normal(labels == "fraud")
    model = delayed({"x": x[:20_000]}, labels[:20_000], 5000)
    model.learn_many({"x": x[20_000:]}, labels[20_000:])
    prior = Engine.from_bytes(model.__getstate__()).predictor(exact=True).prior
    assert prior[1] == pytest.approx(model.class_counts["fraud"] / 40_000, rel=0.02)
