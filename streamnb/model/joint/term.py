"""What every joint term does. To add one, subclass `JointTerm` in a file and list it in `terms`.

The covariance and the mixture are sums of Student's t. A component's density is height · (freedom +
squared distance)^-32. Kernels work with its `root`, the -1/32nd power, which is a sum of squares
and cannot overflow even in single precision. They take a tile of events, one to a vector lane.
"""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from streamnb.jit import Floats, Ints, Reals, helper
from streamnb.lanes import Lanes, if_below, lanes
from streamnb.model.file.storage import ArrayReader, Arrays, named
from streamnb.model.joint.space import Points, Space

# The degrees of freedom and the dimensions add up to this, so that the power is five squarings.
STUDENT = 64.0
# No class's density is believed to be less than one part in this many of the pooled density.
SUREST = 150.0
TILE = 32
# Roots are held to this ratio, whose power is 1e-26. Subnormal floats would be slow.
_LEAST_RATIO = 0.155


class Block(NamedTuple):
    """Events that are learned together."""

    points: Points
    classes: Ints
    within_class: Floats  # Weights that average 1 in each class.
    importances: Floats  # Weights that average 1 over all; 0 where the order of labels misleads.
    logits: Floats  # By event and padded class, from everything but this term.
    came: Floats  # From `replacements.came_as`.


class JointTerm(ABC):
    """One term of the logit. Each array of its `state` has the classes along its last axis."""

    name: ClassVar[str]
    state: Any  # A named tuple of `Stored` arrays.
    sizes: dict[str, int]  # The lengths of their axes.

    @abstractmethod
    def __init__(self, space: Space, classes: int, seed: tuple[int, int]) -> None:
        """`classes` decides how large it may be, and `seed` whatever it draws."""

    @abstractmethod
    def update(self, block: Block) -> None: ...

    @abstractmethod
    def fade(self, factor: float, reserve: float) -> None:
        """Forget, but leave each class the weight of `reserve` events."""

    def fit(self, prior: Floats, precision: Any) -> None:  # noqa: B027
        """Get ready to give evidence in floats of that type, after any change of `state`."""

    @abstractmethod
    def add_evidence(self, points: Points, weight: float, logits: Floats) -> None:
        """Add `weight` times its evidence to `logits`, by event and class, padded to quads."""

    @abstractmethod
    def attribute(self, points: Points, first: Ints, second: Ints) -> Floats:
        """By event and feature, about how much each favours the class `first` over `second`."""

    def select(self, classes: Ints) -> None:
        """Keep these classes, in this order. -1 stands for a new one."""
        self.sizes = self.sizes | {"classes": len(classes)}
        self.state = self.state._make(array.take(classes, axis=-1) for array in self.state)
        for array in self.state:
            array[..., classes < 0] = 0

    def snapshot(self, classes: Ints, prior: Floats, precision: Any) -> Self:
        """A fitted copy for these of its classes, which learning does not touch."""
        twin = copy.copy(self)
        twin.select(classes)
        twin.fit(prior, precision)
        return twin

    def arrays(self) -> Arrays:
        return named(self.name, self.state)

    def restore(self, reader: ArrayReader) -> None:
        self.state = reader.read(type(self.state), self.name, **self.sizes)


class DensityTerm(JointTerm):
    """A joint term whose evidence is the log of a class's density over the pooled density."""

    events: Floats  # By class.
    faded: tuple[str, ...]  # The arrays of `state` that grow with the events.

    def fade(self, factor: float, reserve: float) -> None:
        factors = np.clip(reserve / np.maximum(self.events, 1e-30), factor, 1.0)
        for name in self.faded:
            getattr(self.state, name)[...] *= factors

    def fit(self, prior: Floats, precision: Any) -> None:
        # By class: its prior, and the share of the pooled density in its own.
        self.beliefs = np.array([prior, 1.0 / (1.0 + np.minimum(self.events, SUREST))], precision)


@helper
def load_tile(points: Floats, start: int, tile: Reals) -> Lanes:
    """Copy the events from `start` into `tile`; returns how many values each has."""
    for feature in range(len(tile)):
        own = points[feature, start : start + TILE]
        for lane in range(TILE):  # A full tile needs no `min`, and so can be copied by vectors.
            tile[feature, lane] = own[lane if len(own) == TILE else min(lane, len(own) - 1)]
    present = 0.0
    for values in lanes(tile, TILE):
        present += if_below(values, math.inf, 1.0, 0.0)
    return present


@helper
def add_contrast(roots: Reals, beliefs: Reals, weight: Lanes, out: Floats) -> None:
    """Add a tile's evidence to `out`. `roots` is by component and then class, and is spoiled."""
    own, classes = lanes(roots, TILE), beliefs.shape[1]
    least, pooled = own[0], 0.0
    for root in own:
        least = min(least, root)
    for label in range(classes):
        density = 0.0
        for component in range(label, len(own), classes):
            ratio = max(least / own[np.uint64(component)], _LEAST_RATIO)
            for _ in range(5):
                ratio *= ratio
            density += ratio
        own[label] = density
        pooled += beliefs[0, label] * density
    for label, doubt in enumerate(beliefs[1]):
        own[label] = weight * math.log(doubt + (1.0 - doubt) * own[label] / pooled)
    for lane in range(min(TILE, len(out))):
        for label in range(classes):
            out[lane, label] += roots[label, lane]
