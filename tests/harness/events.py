"""Seeded events in the native shape."""

import numpy as np

CLASSES = ("low", "mid", "high")


def labelled_events(count, seed=0, features=3, classes=CLASSES, prefix="l"):
    """Each class is a normal cloud, far enough from the others to be told apart most times."""
    random = np.random.default_rng(seed)
    labels = random.integers(len(classes), size=count)
    rows = (random.normal(size=(count, features)) + 2.0 * labels[:, None]).round(5)
    names = [f"x{column}" for column in range(features)]
    return [
        {"id": f"{prefix}{n}", "features": dict(zip(names, row, strict=True)), "label": classes[c]}
        for n, (row, c) in enumerate(zip(rows.tolist(), labels.tolist(), strict=True))
    ]


def events(count, seed=1, prefix="e", **shape):
    return [
        {"id": event["id"], "features": event["features"]}
        for event in labelled_events(count, seed, prefix=prefix, **shape)
    ]
