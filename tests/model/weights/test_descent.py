"""The calibrator's steps, beside a slow twin that follows the formulas."""

import copy

import numpy as np
import pytest
from scipy.special import softmax

from streamnb.jit import loop
from streamnb.model.densities.reservoir import uniform
from streamnb.model.input import frames
from streamnb.model.weights import descent
from streamnb.model.weights.descent import MEAN, SQUARES, VALUE
from tests.model.samples import blobs, learned, opened


@loop
def draw(event):
    return uniform(0, event, 3)


def evidence_of(frozen, event):
    """By feature, class and channel."""
    out = np.empty((len(event), len(frozen.classes), descent.CHANNELS))
    for feature, label, channel in np.ndindex(out.shape):
        own = slice(frozen.starts[feature], frozen.starts[feature + 1])
        heights = frozen.evidence[own, label, channel]
        out[feature, label, channel] = np.interp(event[feature], frozen.knots[own], heights)
    return np.nan_to_num(out)


def sum_of(features, evidence, kind):
    frozen, (shared, own, bias) = features.frozen, features.weights
    weights = (frozen.initial + shared[:, kind])[:, None] + own[frozen.cells, kind]
    return bias[:, kind, 0] + (weights * evidence).sum(axis=(0, 2))


def adagrad(weights, gradient, rate):
    squares = weights[..., SQUARES, :] + gradient**2
    weights[..., VALUE, :] -= rate * gradient / np.sqrt(1 + squares)
    weights[..., SQUARES, :] = np.minimum(squares, descent.MOST_SQUARES)


def step(features, evidence, truth, importance):
    frozen, weights, rate = features.frozen, features.weights, features.progress["rate"]
    errors = softmax(frozen.log_prior + sum_of(features, evidence, VALUE))
    errors = importance * (errors - (frozen.classes == truth))
    if abs(errors[truth]) <= descent.NEGLIGIBLE:
        return
    adagrad(weights.bias, errors[:, None], descent.BIAS_RATE)
    gradient = evidence * (errors * (abs(errors) > descent.NEGLIGIBLE))[:, None]
    own = weights.own[frozen.cells]
    adagrad(own, gradient, rate * np.array(descent.OWN_RATES))
    weights.own[frozen.cells] = own
    adagrad(weights.shared, gradient.sum(axis=1), rate * descent.SHARED_RATES)


def test_each_event_of_a_block_steps_on_itself_and_on_one_replayed_event():
    X, y = blobs(np.random.default_rng(0), 640, np.array([[0.0, 0], [1, 0], [0, 1]]))
    y[:3] = 0, 1, 2  # So that the classes' numbers are their labels.
    engine, start = opened(learned(X[:576], y[:576], half_life=1e9)), 576
    calibration = engine.calibration
    twin, end = copy.deepcopy(calibration.features), start + calibration.room
    assert (calibration.pending, calibration.sample.size) == (0, start)
    engine.learn(frames.events(X[start:end]), y[start:end])

    kept = engine.recent.matrix()  # The weights learn from rounded events.
    scale = np.array([twin.progress["log_scale"], twin.progress["scale_squares"]])
    for row in range(start, end):
        evidence = evidence_of(twin.frozen, kept[row])
        logits = (twin.frozen.log_prior + sum_of(twin, evidence, VALUE)) * np.exp(scale[VALUE])
        adagrad(scale, softmax(logits) @ logits - logits[y[row]], descent.TEMPERATURE_RATE)
        step(twin, evidence, y[row], 1.0)
        past = int(draw(row) * start)
        evidence = evidence_of(twin.frozen, kept[past])
        evidence[:, y[past]] -= twin.frozen.optimism[y[past]]
        share = (y[:start] == y[past]).mean()
        step(twin, evidence, y[past], np.exp(twin.frozen.log_prior[y[past]]) / share)
    assert calibration.features.progress["log_scale"] == pytest.approx(scale[VALUE], abs=1e-7)
    for found, expected in zip(calibration.features.weights, twin.weights, strict=True):
        np.testing.assert_allclose(found[:, VALUE], expected[:, VALUE], atol=1e-7)


def test_scoring_applies_the_weights_that_the_steps_trained():
    """On a knot and straight after a refresh, the frozen tables and exact scoring must agree."""
    X, y = blobs(np.random.default_rng(0), 600, np.array([[0.0, 0], [1, 0], [0, 1]]))
    y[:3] = 0, 1, 2
    model = learned(X[:400], y[:400], interactions=False)
    due = int(opened(model).calibration.features.progress["due"][0])
    model.learn_many(X[400:due], y[400:due])
    calibration = opened(model).calibration
    features = calibration.features
    (of_mean, of_latest, *_), biases = calibration.stack.served(np.arange(3))
    for event in zip(*np.split(features.frozen.knots, features.frozen.starts[1:2]), strict=False):
        evidence = evidence_of(features.frozen, event)
        mean, latest = (sum_of(features, evidence, kind) for kind in (MEAN, VALUE))
        logits = features.frozen.log_prior + biases + of_mean * mean + of_latest * (latest - mean)
        np.testing.assert_allclose(model.predict_proba_many([event])[0], softmax(logits), atol=1e-5)
