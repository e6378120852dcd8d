"""Features that most events lack say something by being there."""

import pickle
from collections import Counter

import numpy as np
import pytest
from river import feature_extraction, naive_bayes

from streamnb.model.engine import Engine
from streamnb.model.options import Options
from streamnb.river import StreamNBClassifier
from tests.harness.ordinary import two_classes
from tests.model.samples import accuracy, learned


def texts(count, words, lengths, shares=None, seed=0):
    """Simulated texts. Each class has its own mean length, and its own tilt on Zipf's law."""
    tilts = np.exp(0.6 * np.random.default_rng(0).normal(size=(len(lengths), words)))
    chances, random = tilts / np.arange(10, words + 10), np.random.default_rng(seed)
    labels = random.choice(len(lengths), count, p=shares).tolist()
    drawn = (
        random.choice(words, 1 + random.poisson(lengths[y]), p=chances[y] / chances[y].sum())
        for y in labels
    )
    return [" ".join(f"w{word}" for word in text) for text in drawn], labels


def bags(*arguments, **options):
    documents, labels = texts(*arguments, **options)
    return [Counter(text.split()) for text in documents], labels


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [(1000, [12, 12]), (400, [15] * 4), (1500, [8, 20], [0.87, 0.13])],
    ids=["two classes", "four classes", "a rare class of long texts"],
)
def test_a_bag_of_words_is_as_good_as_rivers_multinomial_model(kind):
    stream, later, peer = bags(2000, *kind), bags(2000, *kind, seed=1), naive_bayes.MultinomialNB()
    for bag, label in zip(*stream, strict=True):
        peer.learn_one(bag, label)
    expected = np.mean([peer.predict_one(bag) == label for bag, label in zip(*later, strict=True)])
    assert accuracy(learned(*stream), *later) > expected - 0.01


def test_in_rivers_pipeline():
    pipelines = [
        feature_extraction.BagOfWords() | model
        for model in (StreamNBClassifier(), naive_bayes.MultinomialNB())
    ]
    hits = np.zeros(2)
    for text, label in zip(*texts(500, 200, [12, 12]), strict=True):
        for number, pipeline in enumerate(pipelines):
            hits[number] += pipeline.predict_one(text) == label
            pipeline.learn_one(text, label)
    assert hits[0] > hits[1] - 15


@pytest.mark.parametrize("value", [1, True, "yes", 12.5])
def test_one_optional_field_is_evidence_by_being_there_and_explains_itself(value):
    random = np.random.default_rng(0)
    is_fraud = random.random(4000) < 0.1
    is_there = random.random(4000) < np.where(is_fraud, 0.7, 0.02)
    events = [{"noise": random.normal()} | ({"x": value} if it else {}) for it in is_there]
    model = learned(events, np.where(is_fraud, "fraud", "ok"))
    queries = [{"noise": 0, "x": value}, {"noise": 0}]
    found = model.predict_proba_many(queries)
    shares = is_fraud[is_there].mean(), is_fraud[~is_there].mean()
    assert found[:, 0] == pytest.approx(shares, rel=0.1, abs=0.01)
    np.testing.assert_allclose(model.compile().predict_proba_many(queries), found, atol=1e-3)
    for scorer in (model, model.compile()):
        why = scorer.explain_one(queries[0])
        log_odds = why["bias"] + sum(why["features"].values())
        assert log_odds == pytest.approx(np.log(found[0, 0] / found[0, 1]), abs=1e-2)
    assert next(iter(why["features"])) == next(iter(model.contributions())) == "x"


def test_many_fields_that_come_together_and_say_nothing_do_no_harm():
    (events, labels), random = two_classes(2000), np.random.default_rng(0)
    labels = np.where(random.random(2000) < 0.2, "a", labels)
    extra = dict.fromkeys(map(str, range(40)), 1)
    padded = [event | extra if random.random() < 0.2 else event for event in events]

    def log_loss(stream):
        found = learned(stream[:1000], labels[:1000]).predict_proba_many(stream[1000:])
        return -np.log(np.where(labels[1000:] == "a", *found.T)).mean()

    assert log_loss(padded) < log_loss(events) + 0.01


def test_features_that_every_event_has_from_some_time_on_do_no_harm():
    """An event that is left out of its class must not count as one that lacks them."""
    random = np.random.default_rng(0)
    labels = random.integers(2, size=30_000)
    X = random.normal(size=(30_000, 10)) + 0.5 * labels[:, None]
    grown = learned(X[:15_000, :1], labels[:15_000], half_life=500)
    grown.learn_many(X[15_000:25_000], labels[15_000:25_000])
    always = learned(X[:25_000], labels[:25_000], half_life=500)
    found, expected = (it.predict_proba_many(X[25_000:]) for it in (grown, always))
    assert np.abs(found - expected).mean() < 0.04


def test_a_half_life_leaves_rare_words_what_so_many_events_can_teach():
    """Their densities stop fading, but their counts must fade as their classes' do."""
    stream, later = bags(8000, 150, [10, 10]), bags(2000, 150, [10, 10], seed=1)
    short = learned(stream[0][-600:], stream[1][-600:])
    assert accuracy(learned(*stream, half_life=300), *later) > accuracy(short, *later) - 0.02


@pytest.mark.parametrize("options", [{}, {"half_life": 100}])
def test_batching_reloading_and_narrowing_change_nothing(options):
    (events, labels), alone = bags(300, 80, [5, 5, 5]), Engine(Options(**options))
    for row, (event, label) in enumerate(zip(events, labels, strict=True)):
        alone.learn_one(event, label, 1 + row % 3)
        alone = alone if row % 70 else Engine.from_bytes(alone.to_bytes())
    whole = learned(events, labels, 1 + np.arange(300) % 3, **options)
    assert whole.__getstate__() == alone.to_bytes()
    expected = pickle.loads(pickle.dumps(whole)).compile().predict_proba_many(events[:1])
    tables = alone.predictor(exact=False)
    narrow = tables.narrowed(np.flatnonzero([name in events[0] for name in tables.features]))
    np.testing.assert_allclose(narrow.posteriors(narrow.encode(events[:1])[0]), expected, atol=1e-6)


@pytest.mark.parametrize("count", [50, 500])
def test_a_new_feature_does_not_vote_for_a_class_that_came_late(count):
    random = np.random.default_rng(0)
    labels = np.append(random.choice([*"ab"], 8000), random.choice([*"abc"], 2000 + count))
    X = random.normal(size=(len(labels), 3)) + (labels == "b")[:, None] * [2, 0, 0]
    X[:, 1] = np.where(random.random(len(X)) < np.where(labels == "a", 0.4, 0.03), 1, np.nan)
    queries, X[:-count, 2] = X[-1000:].copy(), np.nan
    assert learned(X, labels).predict_proba_many(queries)[:, 2].mean() < 0.45


def test_an_optional_field_is_still_evidence_after_a_batch_of_the_class_that_has_it():
    random = np.random.default_rng(0)
    is_fraud = np.append(random.random(4000) < 0.1, [True] * 100)
    is_there = is_fraud | (random.random(4100) < 0.02)
    model = learned(np.c_[random.normal(size=4100), np.where(is_there, 1, np.nan)], is_fraud)
    there, absent = model.predict_proba_many([[0, 1], [0, np.nan]])[:, 1]
    assert there > 0.7 > 0.05 > absent


def test_a_burst_of_events_with_an_optional_field_does_not_make_it_new():
    random = np.random.default_rng(0)
    is_fraud = random.random(8000) < 0.1
    is_there = random.random(8000) < np.where(is_fraud, 0.8, 0.03)
    is_there[7700:7850], is_fraud[7700:7850] = True, np.arange(150) % 2
    model = learned(np.c_[random.normal(size=8000), np.where(is_there, 1, np.nan)], is_fraud)
    assert model.predict_proba_many([[0, 1]])[0, 1] > 0.55
