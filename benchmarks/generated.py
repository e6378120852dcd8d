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
