"""A simple stream, and the ways in which real data spoils it."""

import numpy as np

JUNK = ["pending", "TBD", "error", "see note", "x"]
# What stands in place of the first values of x.
STARTS = [
    *([placeholder] for placeholder in ("null", "NaN", "n/a", "-", "unknown", "UNKNOWN", False)),
    ["Null", "NA", "none", "?", "--"],
    [False] * 5,
    JUNK,
]


def two_classes(count=400, seed=0):
    """Alternating classes, with x around 0 and 6, and a feature of noise."""
    random = np.random.default_rng(seed)
    x, noise = random.normal(size=(2, count)).round(4).tolist()
    events = [{"x": round(x[row] + row % 2 * 6, 4), "noise": noise[row]} for row in range(count)]
    return events, ["ab"[row % 2] for row in range(count)]


def starting_with(start, count=400):
    events, labels = two_classes(count)
    for event, value in zip(events, start, strict=False):
        event["x"] = value
    return events, labels


def decided_by(for_a, for_b, count=400):
    """Events whose only feature x cycles through each class's own values."""
    labels = ["ab"[row % 2] for row in range(count)]
    own = [(for_a, for_b)[row % 2] for row in range(count)]
    return [{"x": values[row // 2 % len(values)]} for row, values in enumerate(own)], labels


def postcodes():
    return decided_by(["10115", "SW1A"], ["EC1A", "W1D"])


def regions():
    return decided_by(["NA"], ["EU"])
