"""The calibrator's steps, beside a slow twin that follows the formulas."""

import copy

import numpy as np
import pytest
from scipy.special import softmax

from streamnb.model.densities.sparse_rows import draws
from streamnb.model.weights import descent
from tests.model.samples import blobs, learned


def evidence_of(frozen, event):
    """By feature, class and channel."""
    out = np.empty((len(event), len(frozen.classes), descent.CHANNELS))
    for feature, label, channel in np.ndindex(out.shape):
        own = slice(frozen.starts[feature], frozen.starts[feature + 1])
        heights = frozen.evidence[own, label, channel]
        out[feature, label, channel] = np.interp(event[feature], frozen.knots[own], heights)
    return out


def logits_of(frozen, weights, evidence):
    trust = frozen.initial + weights.shared["value"]
    trust = trust[:, None] + weights.own["value"][frozen.cells]
    return weights.bias["value"] + frozen.log_prior + (trust * evidence).sum(axis=(0, 2))


def adagrad(weights, gradient, rate):
    squares = weights["squares"] + gradient**2
    weights["value"] -= rate * gradient / np.sqrt(1 + squares)
    weights["squares"] = np.minimum(squares, descent.MOST_SQUARES)


def step(calibration, evidence, truth):
    frozen, weights, rate = calibration.frozen, calibration.weights, calibration.progress["rate"]
    errors = softmax(logits_of(frozen, weights, evidence)) - (frozen.classes == truth)
    if abs(errors[truth]) <= descent.NEGLIGIBLE:
        return
    adagrad(weights.bias, errors, descent.BIAS_RATE)
    gradient = evidence * (errors * (abs(errors) > descent.NEGLIGIBLE))[:, None]
    own = weights.own[frozen.cells]
    adagrad(own, gradient, rate * np.array(descent.OWN_RATES))
    weights.own[frozen.cells] = own
    adagrad(weights.shared[:, :3], gradient.sum(axis=1)[:, :3], rate * descent.SHARED_RATE)


def test_an_event_steps_on_itself_and_on_one_replayed_event():
    X, y = blobs(np.random.default_rng(0), 440, np.array([[0.0, 0], [1, 0], [0, 1]]))
    y[:3] = 0, 1, 2  # So that the classes' numbers are their labels.
    model = learned(X[:400], y[:400])
    calibration = model._engine._state.calibration
    for row in range(400, 440):
        twin = copy.deepcopy(calibration)
        model.learn_many(X[row : row + 1], y[row : row + 1])

        evidence = evidence_of(twin.frozen, X[row])
        logits = np.exp(twin.progress["log_scale"]) * logits_of(twin.frozen, twin.weights, evidence)
        scale = np.array((0.0, twin.progress["scale_squares"][0]), descent.WEIGHT)
        adagrad(scale, softmax(logits) @ logits - logits[y[row]], descent.TEMPERATURE_RATE)
        change = calibration.progress["log_scale"][0] - twin.progress["log_scale"][0]
        assert change == pytest.approx(float(scale["value"]), abs=1e-7)

        step(twin, evidence, y[row])
        past = int(draws(0, row, 1, 4)[0, 3] * row)
        evidence = evidence_of(twin.frozen, X[past])
        evidence[:, y[past]] -= twin.frozen.optimism[y[past]]
        step(twin, evidence, y[past])
        for found, expected in zip(calibration.weights, twin.weights, strict=True):
            np.testing.assert_allclose(found["value"], expected["value"], atol=1e-7)


def test_scoring_applies_the_weights_that_the_steps_trained():
    """On a knot and straight after a refresh, the frozen tables and exact scoring must agree."""
    X, y = blobs(np.random.default_rng(0), 600, np.array([[0.0, 0], [1, 0], [0, 1]]))
    y[:3] = 0, 1, 2
    model = learned(X[:400], y[:400])
    calibration = model._engine._state.calibration
    due = int(calibration.progress["due"][0])
    model.learn_many(X[400:due], y[400:due])
    frozen = calibration.frozen
    for event in frozen.knots.reshape(2, -1).T:
        logits = logits_of(frozen, calibration.weights, evidence_of(frozen, event))
        expected = softmax(np.exp(calibration.progress["log_scale"]) * logits)
        np.testing.assert_allclose(model.predict_proba_many([event])[0], expected, atol=1e-5)
