"""The configurations and generated data that the model's tests share."""

import numpy as np
import pytest

from streamnb import NaiveBayes
from streamnb.model.engine import Engine
from streamnb.model.options import Options

TEXTBOOK = {"calibrate": False, "smoothing": 0}
FAMILIES = {
    "gaussian": {"density": "gaussian"},
    "mixture": {"density": "mixture"},
    "kde": {"density": "kde"},
    "kde-epanechnikov": {"density": "kde", "kernel": "epanechnikov"},
    "kde-box": {"density": "kde", "kernel": "box"},
    "auto": {"density": "auto"},
}
MODES = {"calibrated": {}, "smoothed": {"calibrate": False}, "textbook": TEXTBOOK}


def configurations(*modes):
    """Runs a test with `options` for every family in each of `modes`, by default all three."""
    return pytest.mark.parametrize(
        "options",
        [
            pytest.param(FAMILIES[family] | MODES[mode], id=f"{family}-{mode}")
            for family in FAMILIES
            for mode in modes or MODES
        ],
    )


def learned(X, y, weights=None, **options):
    model = NaiveBayes(**options)
    model.learn_many(X, y, weights)
    return model


def engine_of(events, labels, weights=None, **options):
    engine = Engine(Options(**options))
    assert engine.learn(events, labels, weights) == {}
    return engine


def opened(model):
    """A copy of a `NaiveBayes` as the service would open it."""
    return Engine.from_bytes(model.__getstate__())


def one_feature(values_by_label, **options):
    """An engine that has learned each label's values of the feature x, label by label."""
    pairs = [(value, label) for label, values in values_by_label.items() for value in values]
    return engine_of([{"x": x} for x, _ in pairs], [label for _, label in pairs], **options)


def blobs(random, count, centres, shares=None):
    """Unit normals around one centre per class."""
    y = random.choice(len(centres), count, p=shares)
    return centres[y] + random.normal(size=(count, centres.shape[1])), y


def accuracy(model, X, y):
    return float((model.compile().predict_many(X) == np.asarray(y).astype(str)).mean())


def mixed_events(count, seed=0):
    """Events and labels with two numeric features, a categorical one, and missing values."""
    random = np.random.default_rng(seed)
    y = random.integers(3, size=count)
    x = np.round(y + random.normal(size=count), 3).tolist()
    n = random.poisson(1 + 2 * y).tolist()
    colour = np.array(["red", "green", "blue", "grey"])[y + random.integers(2, size=count)].tolist()
    events = [{"x": x[i], "n": n[i] if i % 7 else None, "colour": colour[i]} for i in range(count)]
    return events, ["abc"[label] for label in y]
