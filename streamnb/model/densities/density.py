"""The interface of a density, p(x | c). Each has one file, which `registry` names.

A cell is one pair of feature and class. It comes into being with its first value, so a flood of
names costs only a cell each. Every cell has moments, and a sample of its values if a density asks
for one. A density that needs more declares a record, which is allocated, saved and loaded for it.
The static methods learn; an instance is what was fitted at one moment.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from streamnb.jit import Flags, Floats, Ints, Structured, inlined, loop
from streamnb.model.options import Options

# A feature has four channels of evidence, each with a weight of its own. A density picks its
# channel by how closely it can fit its own events, which the calibration discounts.
SIMPLE, DETAILED, SMOOTH, SLOPE = range(4)


class SparseRows(NamedTuple):
    """The values to learn. Row r has the entries from `starts[r]` up to the next row's."""

    starts: Ints
    classes: Ints
    weights: Floats
    features: Ints
    cells: Ints
    values: Floats
    fades: Floats  # By entry: how far its cell must first fade. `moments.update` fills it in.
    seed: int
    clock: int  # The events learned before the first row.


class Support(NamedTuple):
    """A packed copy: cell n has the points from `starts[n]` up to `starts[n + 1]`."""

    starts: Ints
    values: Floats
    weights: Floats

    def of(self, cell: int) -> tuple[Floats, Floats]:
        """One cell's values and their weights."""
        points = slice(self.starts[cell], self.starts[cell + 1])
        return self.values[points], self.weights[points]


class CellSummaries(NamedTuple):
    """What every density is fitted from."""

    smoothing: float
    adaptive: bool  # Whether to allow for spikes, sentinels and long tails.
    is_provisional: bool  # Whether any label has replaced another.
    cell_of: Ints  # By feature and class: the cell, or -1 if it is empty or not this density's.
    normals: Structured  # By cell: `moments.NORMAL`.
    spreads: Structured  # By feature: `moments.SPREAD`. A density may move its `low` and `high`.
    sample: Support
    grains: Floats  # By cell: the least weight that its sample can resolve.
    changed: Flags  # By cell: whether it has learned anything since the previous fit.


class Density:
    channels: ClassVar[Mapping[str, int]]  # Each kind of evidence that it gives, by name.
    discrete: ClassVar[bool] = False  # Whether values are codes, with nothing between them.
    stored_as: ClassVar[str] = ""  # The name of its records in a model file, if it has any.
    period: ClassVar[float] = 0.0  # The joint terms read a value modulo this, unless it is 0.

    @staticmethod
    def sample_size(options: Options) -> int:
        """How many of each cell's values to keep in `CellSummaries.sample`."""
        return 0

    @staticmethod
    def record(options: Options) -> np.dtype[Any]:
        """What it keeps for each cell. A new cell's record is all zeros."""
        raise NotImplementedError

    @staticmethod
    def update(records: Structured, batch: SparseRows, wanted: Flags, adaptive: bool) -> None:
        """Learn the `wanted` features. Each entry first fades its cell by its factor in `fades`."""

    @staticmethod
    def check(records: Structured) -> None:
        """Raise unless these loaded records, of cells that have had a value, are safe to use."""

    def __init__(self, options: Options, cells: CellSummaries, wanted: Flags) -> None:
        self.options, self.cells, self.wanted = options, cells, wanted

    def fit(self, records: Structured, previous: Self | None) -> None:
        """Fit the `wanted` features. Learning goes on changing `records`, so keep only a copy.

        What the `previous` fit worked out still holds for each cell that has not `changed`.
        """

    def log_density(self, features: Ints, values: Floats, out: Floats) -> None:
        """Fill `out`, by channel, point and class, wherever the class has a cell."""
        raise NotImplementedError

    def log_density_left_out(self, features: Ints, values: Floats, out: Floats) -> None:
        """The same with one such event left out of each class. Only a discrete one differs."""
        self.log_density(features, values, out)

    def knots(self, feature: int, cells: Ints) -> Floats:
        """Where compiled tables start their pieces: no bump or step may hide between two."""
        return np.zeros(0)

    def frequent(self, cell: int, spellings: Mapping[float, str]) -> dict[str, float]:
        """If values are not plain numbers: the commonest by name, with their shares."""
        return {}


def pointwise(formula: Callable[[Any, int, int, float], float]) -> Callable[..., None]:
    """A kernel that fills `out`, by point and class, from `formula(fitted, feature, cell, x)`."""
    at_cell = inlined(formula)

    def fill(fitted: Any, index: Ints, features: Ints, values: Floats, out: Floats) -> None:
        for point, feature in enumerate(features):
            for label, cell in enumerate(index[feature]):
                if cell >= 0:
                    out[point, label] = at_cell(fitted, feature, cell, values[point])

    # Numba names machine code after the function, and two of one name could be mistaken.
    fill.__qualname__ = f"{formula.__module__}.{formula.__name__}.fill"
    return loop(fill)
