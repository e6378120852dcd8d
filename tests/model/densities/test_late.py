"""Features that are added to a model which has learned for a while."""

import pickle

import numpy as np
import pytest

from streamnb import NaiveBayes
from streamnb.job import Job
from streamnb.model.engine import Engine
from streamnb.model.options import Options

pytestmark = pytest.mark.filterwarnings("ignore::streamnb.HealthWarning")
BEFORE, NEW = 6000, [f"new{n}" for n in range(12)]


def payments(count, seed, presence=(1.0, 1.0)):
    """One in 20 is a fraud. Two of the new features tell that, and each class has them so often."""
    random = np.random.default_rng(seed)
    is_fraud = random.random(count) < 0.05
    columns = {f"old{n}": random.normal(is_fraud) for n in range(4)}
    for n, name in enumerate(NEW):
        is_there = random.random(count) < np.take(presence, is_fraud)
        columns[name] = np.where(is_there, random.normal(is_fraud * (n < 2)), np.nan)
    return columns, is_fraud


class Stream:
    """Each event is learned as fine at once, and a fraud again up to `delay` events later."""

    def __init__(self, count, delay, presence=(1.0, 1.0), added=NEW):
        self.model, self._learned, self._tests = NaiveBayes(), 0, payments(10_000, 1, presence)
        columns, is_fraud = payments(BEFORE + count, 0, presence)
        for name in NEW:
            columns[name][: BEFORE if name in added else None] = np.nan
        frauds, events = np.flatnonzero(is_fraud), np.arange(len(is_fraud))
        times = np.r_[events, frauds + np.random.default_rng(2).uniform(1, delay, len(frauds))]
        order = np.argsort(times, kind="stable")
        self._times, self._is_real = times[order] - BEFORE, order >= len(events)
        self._columns = {name: it[np.r_[events, frauds][order]] for name, it in columns.items()}

    def learn_until(self, events):
        rows = slice(self._learned, end := self._times.searchsorted(events))
        self.model.learn_many(
            {name: it[rows] for name, it in self._columns.items()},
            np.where(self._is_real[rows], "fraud", "fine"),
            replaces=np.where(self._is_real[rows], "fine", None),
        )
        self._learned = end
        return self

    def figures(self):
        """The frauds that it expects over those that there are, and its log loss."""
        chances, is_fraud = self.model.predict_proba_many(self._tests[0])[:, 1], self._tests[1]
        loss = -np.log(np.where(is_fraud, chances, 1 - chances)).mean()
        return chances.sum() / is_fraud.sum(), loss

    def waiting(self):
        return {n for it in self.model.health() if it.reason == "awaits_labels" for n in it.names}


@pytest.mark.parametrize("delay", [2, 1500, 4000])
def test_new_features_never_hide_the_frauds_and_then_earn_their_place(delay):
    stream = Stream(16_000, delay)
    _, before = stream.learn_until(0).figures()
    for events in (60, 200, 400, 800, 1500, 3000, 6000, 16_000):
        level, loss = stream.learn_until(events).figures()
        assert 0.65 < level < 1.3
        assert loss < 1.06 * before
    assert loss < 0.85 * before


def test_in_the_order_of_arrival_they_do_not_make_every_event_a_fraud(tmp_path):
    stream, window, empty = Stream(0, 1), 3000, Engine(Options())
    empty.carry(Job(default_label="fine", label_order="arrival").stored())
    empty.save(tmp_path / "empty.snb")
    stream.model = NaiveBayes.load(tmp_path / "empty.snb")
    columns, is_fraud = payments(3 * BEFORE, 0)
    for name in NEW:
        columns[name][: BEFORE + window] = np.nan
    times = np.arange(3 * BEFORE) + np.where(is_fraud, 100, window)
    order, start = np.argsort(times), window
    for end in (BEFORE, 9200, 9500, 10_500, 11_800, 13_000, 15_000, 18_000):
        rows = order[slice(*times[order].searchsorted([start, start := end]))]
        labels = np.where(is_fraud[rows], "fraud", "fine")
        stream.model.learn_many({name: it[rows] for name, it in columns.items()}, labels)
        assert 0.65 < stream.figures()[0] < 1.3


def test_health_names_the_features_that_wait_for_real_labels():
    stream = Stream(12_000, 4000)
    assert stream.learn_until(1000).waiting() == {*NEW}
    assert not stream.learn_until(12_000).waiting()


@pytest.mark.parametrize("usually", [0.8, 0.97, 1.0])
def test_a_feature_that_frauds_mostly_lack_does_not_wait_for_good(usually):
    stream = Stream(30_000, 500, presence=(usually, 0.3), added=NEW[:1])
    assert stream.learn_until(1000).waiting() == {NEW[0]}
    assert not stream.learn_until(30_000).waiting()
    assert stream.model.contributions()[NEW[0]] > 0.2


def test_neither_batches_nor_a_restart_change_how_far_they_count():
    whole, parts = Stream(5000, 3000).learn_until(5000), Stream(5000, 3000)
    for events in (7, 100, 1234, 3500, 5000):
        before = parts.learn_until(events).figures()
        parts.model = pickle.loads(pickle.dumps(parts.model))
        assert parts.figures() == before
    assert pickle.dumps(parts.model) == pickle.dumps(whole.model)
