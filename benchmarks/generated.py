"""Seeded, generated events for the benchmarks."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def workload(events: int, features: int = 10, classes: int = 3) -> tuple[Array, Array]:
    """Overlapping classes with two modes per feature. Easy data would skip most gradient steps."""
    random = np.random.default_rng(0)
    centres = random.normal(scale=1.6 / np.sqrt(features), size=(classes, features))
    y = random.integers(classes, size=events)
    modes = random.choice([-1.5, 1.5], size=(events, features))
    return centres[y] + modes + random.normal(scale=0.7, size=(events, features)), y


def interacting(
    events: int, features: int = 10, classes: int = 3, seed: int = 0
) -> tuple[Array, Array]:
    """Each class has two clusters with correlations of their own, which only joint terms see."""
    shape, random = np.random.default_rng(0), np.random.default_rng(seed + 1)
    centres = shape.normal(scale=2 / np.sqrt(features), size=(classes, 2, features))
    loadings = shape.normal(size=(classes, 2, features))
    y, cluster = random.integers(classes, size=events), random.integers(2, size=events)
    shared = loadings[y, cluster] * random.normal(size=(events, 1))
    return centres[y, cluster] + shared + random.normal(size=(events, features)), y


def checkerboard(events: int, noise: int = 0) -> tuple[Array, Array]:
    """Five squares a side, and `noise` further features."""
    X = np.random.default_rng(0).random((events, 2 + noise))
    return X, (5 * X[:, :2]).astype(int).sum(axis=1) % 2


def rings(events: int) -> tuple[Array, Array]:
    """Four about one centre, of alternate classes."""
    random = np.random.default_rng(0)
    ring, angle = random.integers(4, size=events), random.uniform(0, 2 * np.pi, events)
    radius = ring + random.normal(1, 0.2, events)
    return np.c_[np.cos(angle), np.sin(angle)] * radius[:, None], ring % 2


def crescents(events: int) -> tuple[Array, Array]:
    """Four in a row, of alternate classes, each reaching into its neighbours."""
    random = np.random.default_rng(0)
    moon, angle = random.integers(4, size=events), random.uniform(0, np.pi, events)
    y = moon % 2
    X = np.c_[moon + np.cos(angle), (1 - 2 * y) * np.sin(angle) + y / 2]
    return X + random.normal(scale=0.12, size=X.shape), y
