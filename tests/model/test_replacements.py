import math
import pickle

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import softmax

from streamnb import NaiveBayes, Refused
from streamnb.jit import kernel
from streamnb.model.replacements import came_as, to_errors

SHARES = {"fine": 0.6, "fraud": 0.25, "refund": 0.15}


def stream(count=6000, seed=0):
    """Each event is learned as `fine`, and 50 events later with its real label if that differs."""
    generator = np.random.default_rng(seed)
    truths = generator.choice(list(SHARES), count, p=list(SHARES.values()))
    X = generator.normal(size=(count, 2))
    X += 1.2 * np.column_stack([truths == "fraud", truths == "refund"])
    real = np.flatnonzero(truths != "fine")
    order = np.argsort(np.concatenate([np.arange(count), real + 50.5]))
    labels = np.concatenate([["fine"] * count, truths[real]])[order]
    replaces = np.array([None] * count + ["fine"] * len(real))[order]
    return (X, truths), (np.concatenate([X, X[real]])[order], labels, replaces)


def provisional(**options):
    model, (_, (X, labels, replaces)) = NaiveBayes(**options), stream()
    model.learn_many(X, labels, replaces=replaces)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"half_life": 3000}, {"priors": SHARES}])
def test_provisional_labels_end_in_the_posteriors_of_the_true_ones(options):
    (X, truths), (twice, labels, _) = stream()
    true, naive = NaiveBayes(**options), NaiveBayes()
    true.learn_many(X, truths)
    naive.learn_many(twice, labels)
    model, later = provisional(**options), stream(2000, 1)[0][0]
    expected, found = true.predict_proba_many(later), model.predict_proba_many(later)
    assert model.class_counts == true.class_counts
    assert (
        np.abs(found - expected).mean()
        < np.abs(naive.predict_proba_many(later) - expected).mean() / 2
    )
    np.testing.assert_allclose(found.mean(axis=0), list(SHARES.values()), atol=0.03)
    np.testing.assert_allclose(model.compile().predict_proba_many(later), found, atol=1e-3)


def test_priors_other_than_the_learned_shares_give_the_posteriors_of_the_true_labels():
    options = {"priors": dict.fromkeys(SHARES, 1), "density": "mixture", "calibrate": False}
    (true := NaiveBayes(**options)).learn_many(*stream()[0])
    later = stream(2000, 1)[0][0]
    found = provisional(**options).predict_proba_many(later)
    assert np.abs(found - true.predict_proba_many(later)).mean() < 0.04


@pytest.mark.parametrize("half_life", [None, 5000])
def test_obvious_frauds_get_the_posterior_that_their_true_labels_give(half_life):
    random = np.random.default_rng(0)
    labels = np.where(random.random(8000) < 0.05, "fraud", "fine")
    X = random.normal(2.0 * (labels == "fraud")[:, None], size=(8000, 5))
    true, model = NaiveBayes(half_life=half_life), NaiveBayes(half_life=half_life)
    true.learn_many(X, labels)
    for rows in np.split(np.arange(8000), 80):
        frauds = rows[labels[rows] == "fraud"]
        model.learn_many(X[rows], ["fine"] * 100)
        model.learn_many(X[frauds], labels[frauds], replaces=["fine"] * len(frauds))
    later = random.normal(2.0, size=(1000, 5))
    expected = true.predict_proba_many(later)[:, 1].mean()
    assert model.predict_proba_many(later)[:, 1].mean() == pytest.approx(expected, abs=0.05)


def test_the_errors_are_the_gradient_of_the_loss_of_a_record_s_label():
    shares = np.array([[0, 0, 0], [0.9, 0, 0.05], [0.4, 0, 0]])

    def chances(logits):
        records = softmax(logits) + softmax(logits) @ shares
        return records / records.sum()

    @kernel
    def errors_of(posteriors, label, came):
        return to_errors(posteriors, label, came), posteriors

    logits = np.array([0.3, -1.0, 0.8])
    for label in range(3):
        chance, errors = errors_of(np.append(softmax(logits), 0.0), label, came_as(shares))
        slopes = approx_fprime(logits, lambda it, label=label: -np.log(chances(it)[label]))
        assert (chance, *errors) == pytest.approx((chances(logits)[label], *slopes, 0), abs=1e-6)


@pytest.mark.parametrize("calibrate", [True, False])
def test_explanations_add_up_and_thresholds_see_the_corrected_posteriors(calibrate):
    model = provisional(threshold={"fraud": 0.5}, calibrate=calibrate)
    for x0, x1 in stream(100, 1)[0][0].tolist():
        event = {"x0": x0, "x1": x1}
        posteriors, why = model.predict_proba_one(event), model.explain_one(event)
        assert why["class"] == max(posteriors, key=posteriors.get)
        log_odds = math.log(posteriors[why["class"]] / posteriors[why["versus"]])
        assert why["bias"] + sum(why["features"].values()) == pytest.approx(log_odds)
        assert (model.predict_one(event) == "fraud") == (posteriors["fraud"] >= 0.5)


def test_batching_and_a_save_and_load_change_nothing():
    _, (X, labels, replaces) = stream(300)
    whole, parts = NaiveBayes(half_life=100), NaiveBayes(half_life=100)
    weights = np.arange(len(X)) % 3
    whole.learn_many(X, labels, weights, replaces=replaces)
    for row, (x0, x1) in enumerate(X.tolist()):
        parts = pickle.loads(pickle.dumps(parts)) if row % 50 == 0 else parts
        parts.learn_one({"x0": x0, "x1": x1}, labels[row], weights[row], replaces=replaces[row])
    assert pickle.dumps(parts) == pickle.dumps(whole)


def test_a_replaced_label_that_is_no_label_is_refused():
    model = NaiveBayes()
    with pytest.raises(Refused, match="label must be text"):
        model.learn_one({"x": 1}, "fraud", replaces=["fine"])
    assert model.class_counts == {}


def test_group_tables_give_up_the_time_at_the_first_replacement_however_it_is_batched():
    """Only they can see that each gate is late in its own half of the day."""
    generator = np.random.default_rng(0)
    minutes, gates = generator.integers(7 * 1440, size=4000), generator.choice(["A", "B"], 4000)
    times = np.datetime64("2026-03-02T00:00:00") + 60 * minutes
    events = [{"time": str(time), "gate": gate} for time, gate in zip(times, gates, strict=True)]
    labels = np.where((minutes % 1440 < 720) == (gates == "A"), "late", "ok")
    replaces = [None] * len(events)
    replaces[1500 + labels[1500:].tolist().index("late")] = "ok"
    plain, whole, parts = NaiveBayes(), NaiveBayes(), NaiveBayes()
    plain.learn_many(events, labels)
    whole.learn_many(events, labels, replaces=replaces)
    for rows in (slice(start, start + 397) for start in range(0, len(events), 397)):
        parts.learn_many(events[rows], labels[rows], replaces=replaces[rows])
    assert pickle.dumps(parts) == pickle.dumps(whole)
    assert np.mean(plain.predict_many(events) == labels) > 0.9
    assert np.mean(whole.predict_many(events) == labels) < 0.6


def test_a_batch_of_real_labels_does_not_raise_every_posterior():
    """As when each day's chargebacks come in one file."""
    random, model = np.random.default_rng(0), NaiveBayes()
    for _ in range(4):
        is_fraud = np.arange(8000) % 100 == 0
        X = random.normal(size=(8000, 3)) + is_fraud[:, None]
        model.learn_many(X, ["fine"] * 8000)
        model.learn_many(X[is_fraud], ["fraud"] * 80, replaces=["fine"] * 80)
        model.learn_many(X[1:40], ["fine"] * 39)
        assert model.predict_proba_many(X)[:, 1].mean() == pytest.approx(0.01, rel=0.5)


@pytest.mark.parametrize("is_provisional", [True, False])
def test_posteriors_keep_their_level_when_labels_become_provisional_or_final(is_provisional):
    model = NaiveBayes("gaussian")
    for seed, as_provisional in enumerate([not is_provisional] * 2 + [is_provisional]):
        final, (X, labels, replaces) = stream(seed=seed)
        if as_provisional:
            model.learn_many(X, labels, replaces=replaces)
        else:
            model.learn_many(*final)
    found = model.predict_proba_many(stream(4000, 9)[0][0]).mean(axis=0)
    np.testing.assert_allclose(found, list(SHARES.values()), atol=0.025)


def test_a_default_label_that_is_confirmed_with_another_weight_counts_once():
    draw, records = np.random.default_rng(0), []
    is_fraud, is_sampled = draw.random(20_000) < 0.1, draw.random(20_000) < 0.5
    x = draw.normal(is_fraud)
    for value, label, has_default in zip(
        x, np.where(is_fraud, "fraud", "fine"), is_sampled, strict=True
    ):
        records += [(value, "fine", 2, None)] * int(has_default)
        records += [(value, label, 1, ("fine", 2) if has_default else None)]
    values, labels, weights, replaces = map(list, zip(*records, strict=True))
    (model := NaiveBayes()).learn_many({"x": values}, labels, weights, replaces=replaces)
    assert model.predict_proba_many({"x": x})[:, 1].mean() == pytest.approx(0.1, rel=0.08)
