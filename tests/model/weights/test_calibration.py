"""What the default model must withstand: drift, outliers, noise, order, rarity and redundancy."""

import copy
import pickle

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits

from streamnb import NaiveBayes
from streamnb.model.weights import descent, feature_weights
from tests.model.samples import accuracy, blobs, configurations, learned, opened

CENTRES = np.array([[0.0, 0, 1], [2, 0, -1], [0, 2, 0]])


def log_loss(model, X, y):
    return -np.log(model.compile().predict_proba_many(X)[np.arange(len(y)), y] + 1e-12).mean()


@pytest.fixture(scope="module")
def veterans():
    """Models that have seen 100,000 stable events, by half-life. Tests take copies."""
    X, y = blobs(np.random.default_rng(0), 100_000, CENTRES)
    return {half_life: learned(X, y, half_life=half_life) for half_life in (None, 1000)}


def points_lost_to_drift(model, events):
    random, drifted = np.random.default_rng(1), np.roll(CENTRES, 1, axis=0) + 3
    before = accuracy(model, *blobs(random, 20_000, CENTRES))
    held_out = blobs(random, 20_000, drifted)
    assert accuracy(model, *held_out) < before - 0.3
    model.learn_many(*blobs(random, events, drifted))
    return 100 * (before - accuracy(model, *held_out))


@pytest.mark.slow
def test_the_default_model_recovers_from_drift_in_five_half_lives(veterans):
    assert points_lost_to_drift(copy.deepcopy(veterans[1000]), 5000) < 2


def test_weights_that_a_drift_contradicts_are_forgotten():
    """The features share their noise, so much of the accuracy lies in the weights."""
    random = np.random.default_rng(0)
    X, y = blobs(random, 55_000, np.array([np.zeros(10), np.linspace(0, 2, 10)]), [0.7, 0.3])
    X += 4 * random.normal(size=(len(y), 1))
    model = learned(X[:30_000], y[:30_000], half_life=1000)
    before = accuracy(model, X[35_000:], y[35_000:])
    model.learn_many(X[30_000:31_500], 1 - y[30_000:31_500])
    replayed = opened(model).calibration.sample.slots.weights
    assert np.mean(replayed < 0.1) > 0.25  # The events from before the drift.
    model.learn_many(X[31_500:35_000], 1 - y[31_500:35_000])
    assert accuracy(model, X[35_000:], 1 - y[35_000:]) > before - 0.02


@pytest.mark.slow
@configurations()
def test_every_family_recovers_from_drift_in_ten_half_lives(options):
    stable = blobs(np.random.default_rng(0), 10_000, CENTRES)
    assert points_lost_to_drift(learned(*stable, half_life=1000, **options), 10_000) < 2


@pytest.mark.slow
@pytest.mark.parametrize("half_life", [None, 1000])
@pytest.mark.parametrize("share", [0.02, 0.25, 1.0])
def test_a_late_class_is_recognised_within_100_of_its_events(veterans, half_life, share):
    random, model = np.random.default_rng(1), copy.deepcopy(veterans[half_life])
    centres = np.vstack([CENTRES, [-3, -3, 3]])
    X, y = blobs(random, 10_000, centres, [(1 - share) / 3] * 3 + [share])
    stop = np.flatnonzero(y == 3)[100]
    model.learn_many(X[:stop], y[:stop])
    # A burst says nothing of the class's rate. At its share of 0.1%, Bayes' rule recalls 0.87.
    # From seed to seed the model then recalls 0.70 to 0.84.
    least = 0.85 if share < 1 else 0.7
    assert accuracy(model, centres[3] + random.normal(size=(1000, 3)), [3] * 1000) > least


@pytest.mark.slow
def test_the_weights_still_adapt_when_steps_have_stopped_shrinking(veterans, tmp_path):
    """A feature turns to noise, which without forgetting only the weights can notice.

    Every other step replays the past, so they cannot go all the way.
    """
    random, engine = np.random.default_rng(1), opened(veterans[None])
    for weights in engine.calibration.features.weights:
        assert weights[:, descent.SQUARES].max() == descent.MOST_SQUARES
        weights[:, descent.SQUARES] = descent.MOST_SQUARES  # As after any number of events.
    engine.save(tmp_path / "old.snb")
    model = NaiveBayes.load(tmp_path / "old.snb")
    X, y = blobs(random, 25_000, CENTRES)
    X[:, 0] = random.permutation(X[:, 0])
    before, ideal = log_loss(model, X, y), log_loss(learned(X[:, 1:], y), X[:, 1:], y)
    model.learn_many(X[:10_000], y[:10_000])
    assert log_loss(model, X[10_000:], y[10_000:]) - ideal < (before - ideal) / 4


@pytest.mark.slow
@pytest.mark.parametrize("row", [0, 5000, 9999])
def test_one_outlier_costs_under_a_point(row):
    random = np.random.default_rng(row)
    (X, y), held_out = blobs(random, 10_000, CENTRES), blobs(random, 10_000, CENTRES)
    clean = accuracy(learned(X, y), *held_out)
    X[row] = 1e9
    assert accuracy(learned(X, y), *held_out) > clean - 0.01


@pytest.mark.parametrize("seed", range(3))
def test_a_new_noise_feature_with_five_labels_costs_under_a_point(seed):
    random = np.random.default_rng(seed)
    model, wider = learned(*blobs(random, 3000, CENTRES)), np.c_[CENTRES, np.zeros(3)]
    held_out = blobs(random, 10_000, wider)
    before = accuracy(model, *held_out)
    model.learn_many(*blobs(random, 5, wider))
    assert accuracy(model, *held_out) > before - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("run", [300, 10_000], ids=["burst", "sorted"])
def test_a_run_of_one_label_costs_under_two_points(label, run):
    random, centres = np.random.default_rng(0), np.array([[0.0] * 4, [0.7] * 4])
    (X, y), held_out = (blobs(random, 10_000, centres, [0.75, 0.25]) for _ in range(2))
    last = np.flatnonzero(y == label)[-run:]
    order = np.r_[np.setdiff1d(np.arange(len(y)), last), last]
    shuffled = accuracy(learned(X, y), *held_out)
    assert accuracy(learned(X[order], y[order]), *held_out) > shuffled - 0.02


@pytest.mark.parametrize("half_life", [None, 5000])
def test_with_two_positives_in_a_thousand_it_beats_the_prior(half_life):
    random, shares = np.random.default_rng(0), np.array([0.998, 0.002])
    centres = np.array([[0.0] * 4, [1.0] * 4])
    model = learned(*blobs(random, 30_000, centres, shares), half_life=half_life)
    X, y = blobs(random, 100_000, centres, shares)
    assert log_loss(model, X, y) < -0.9 * np.log(shares[y]).mean()


def test_a_rare_class_slows_the_steps_and_balanced_classes_do_not():
    def rate(*shares):
        events = blobs(np.random.default_rng(0), 5000, CENTRES[: len(shares)], shares)
        return opened(learned(*events)).calibration.features.progress["rate"][0]

    assert rate(0.995, 0.005) < 0.6 * rate(0.5, 0.5)
    assert feature_weights.imbalance(np.full(3, 1 / 3)) == pytest.approx(1)


def test_four_events_of_a_rare_class_are_little_evidence_against_it():
    X, y = np.r_[np.linspace(-1, 1, 1996), 5, 6, 7, 8][:, None], [0] * 1996 + [1] * 4
    densities = opened(learned(X, y)).predictor(exact=True).densities
    at_common, at_rare = densities.evidence(np.zeros(2, int), np.array([0.0, 6.5]))[0]
    assert at_common[1] == pytest.approx(np.log(8 / 12), abs=0.01)
    assert at_rare[0] == pytest.approx(-5, abs=0.01)


def test_copies_of_a_feature_do_not_make_it_overconfident():
    X, y = blobs(np.random.default_rng(0), 8000, np.array([[0.0], [1.0]]))
    copies = np.repeat(X, 10, axis=1)
    ideal = log_loss(learned(X[:4000], y[:4000], density="gaussian", calibrate=False), X, y)
    assert log_loss(learned(copies[:4000], y[:4000]), copies, y) < ideal + 0.02
    assert log_loss(learned(copies[:4000], y[:4000], calibrate=False), copies, y) > ideal + 0.5


@pytest.mark.parametrize("load", [load_breast_cancer, load_digits])
def test_calibration_lowers_the_log_loss_on_real_data(load):
    X, y = load(return_X_y=True)
    plain = learned(X[::2], y[::2], density="gaussian", calibrate=False)
    default = learned(X[::2], y[::2])
    assert log_loss(default, X[1::2], y[1::2]) < log_loss(plain, X[1::2], y[1::2]) / 2
    assert accuracy(default, X[1::2], y[1::2]) > 0.92


def test_heavy_events_that_cost_nothing_leave_a_model_that_loads():
    draw, model = np.random.default_rng(1), NaiveBayes()
    model.learn_many({"x": draw.normal(1, size=3000)}, ["b"] * 3000, np.full(3000, 1e-15))
    model.learn_many({"x": draw.normal(size=100)}, ["a"] * 100)
    assert pickle.loads(pickle.dumps(model)).class_counts == model.class_counts
