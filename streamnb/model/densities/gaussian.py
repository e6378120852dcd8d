"""The evidence that follows from moments alone: one normal for each cell, and a slope."""

import math
from typing import ClassVar

from streamnb.jit import Floats, Ints, Structured
from streamnb.model.densities.density import SIMPLE, SLOPE, Density, pointwise

# The slope levels off at this many standard deviations.
LIMIT = 3.0


class Gaussian(Density):
    channels: ClassVar = {"gaussian": SIMPLE}

    def log_density(self, features: Ints, values: Floats, out: Floats) -> None:
        _log_density(self.cells.normals, self.cells.cell_of, features, values, out[SIMPLE])


@pointwise
def _log_density(normals: Structured, feature: int, cell: int, value: float) -> float:
    mean, variance = normals[cell].mean, normals[cell].variance
    return float(-0.5 * ((value - mean) ** 2 / variance + math.log(2.0 * math.pi * variance)))


class Slope(Density):
    """The standard score, as in logistic regression. It counts only as far as it gains weight."""

    channels: ClassVar = {"slope": SLOPE}

    def log_density(self, features: Ints, values: Floats, out: Floats) -> None:
        if self.options.calibrate:
            _slopes(self.cells.spreads, self.cells.cell_of, features, values, out[SLOPE])


@pointwise
def _slopes(spreads: Structured, feature: int, cell: int, value: float) -> float:
    spread = spreads[feature]
    z = (value - spread.mean) / math.sqrt(spread.variance)
    return float(z / math.sqrt(1.0 + (z / LIMIT) ** 2)) if spread.informative else 0.0
