"""What every joint term does. To add one, subclass `Term` in a file and list it in `terms`."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from streamnb._jit import Floats, Ints, loop
from streamnb.model.file.arrays import Arrays, Ranges, Reader
from streamnb.model.joint.space import Points, Space

# No class's density is believed to be less than one part in this many of the pooled density.
SUREST = 150.0
# Student's t whose degrees of freedom and dimensions add up to this: its power is five squarings.
STUDENT = 64.0
COUNT = (0.0, 1e60)


class Block(NamedTuple):
    """Events that are learned together."""

    points: Points
    classes: Ints
    within_class: Floats  # Weights that average 1 in each class.
    importances: Floats  # Weights that average 1 over all; 0 where the order of labels misleads.
    logits: Floats  # By event and class, from everything but this term.


class Term(ABC):
    """`state` is all that it remembers, with the classes along each array's last axis."""

    name: ClassVar[str]
    ranges: ClassVar[dict[str, Ranges]]
    state: Arrays

    def __init__(self, space: Space, classes: int, seed: tuple[int, int]) -> None:
        """`classes` decides how large it may be, and `seed` whatever it draws."""
        self.space = space

    @abstractmethod
    def update(self, block: Block) -> None: ...

    @abstractmethod
    def fade(self, factor: float, reserve: float) -> None:
        """Forget, but leave each class the weight of `reserve` events."""

    @abstractmethod
    def fit(self, prior: Floats) -> None:
        """Get ready to give evidence, after any change of `state`."""

    @abstractmethod
    def add_evidence(self, points: Points, weight: float, logits: Floats) -> None:
        """Add `weight` times its evidence to `logits`, by event and class."""

    @abstractmethod
    def attribute(self, points: Points, first: Ints, second: Ints) -> Floats:
        """By event and feature, about how much each favours the class `first` over `second`."""

    def select(self, classes: Ints) -> None:
        """Keep these classes, in this order. -1 stands for a new one."""
        self.state = {name: array.take(classes, axis=-1) for name, array in self.state.items()}
        for array in self.state.values():
            array[..., classes < 0] = 0

    def arrays(self) -> Arrays:
        return {f"{self.name}.{name}": array for name, array in self.state.items()}

    def restore(self, reader: Reader) -> None:
        for name, like in self.state.items():
            full, within = f"{self.name}.{name}", self.ranges[name]
            self.state[name] = reader.take(full, like.dtype, *like.shape, within=within)


class DensityTerm(Term):
    """Its evidence is the log of a class's density over the pooled density."""

    prior: Floats
    events: Floats  # By class.

    @abstractmethod
    def densities(self, points: Points) -> Floats:
        """By event and class, up to a factor for each event."""

    def add_evidence(self, points: Points, weight: float, logits: Floats) -> None:
        _contrast(self.densities(points), self.prior, self.events, weight, logits)

    def fading(self, factor: float, reserve: float) -> Floats:
        """The factor for each class."""
        return np.clip(reserve / np.maximum(self.events, 1e-30), factor, 1.0)


@loop
def _contrast(densities: Floats, prior: Floats, events: Floats, weight: float, out: Floats) -> None:
    for row in range(len(out)):
        pooled = 0.0
        for label in range(len(prior)):
            pooled += prior[label] * densities[row, label]
        if 1e-280 < pooled < 1e280:
            for label in range(len(prior)):
                doubt = 1.0 / (1.0 + min(events[label], SUREST))
                ratio = densities[row, label] / pooled
                out[row, label] += weight * math.log(doubt + (1.0 - doubt) * ratio)
