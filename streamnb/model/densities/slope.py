"""The standardised value itself as evidence, as in logistic regression.

Its share is 0, so it is not read as a density, and counts only as far as its weights are learned.
"""

import math
from typing import ClassVar

from streamnb._jit import Flags, Floats, Ints, Records, loop
from streamnb.model.densities.density import SLOPE, Density

# It levels off at this many standard deviations.
LIMIT = 3.0


class Slope(Density):
    channels: ClassVar = {"slope": SLOPE}

    def log_density(self, features: Ints, values: Floats, out: Floats) -> None:
        if self.cells.options.calibrate:
            _slopes(self.cells.spreads, self.wanted, features, values, out[SLOPE])


DENSITY = Slope


@loop
def _slopes(spreads: Records, wanted: Flags, features: Ints, values: Floats, out: Floats) -> None:
    for point, feature in enumerate(features):
        spread = spreads[feature]
        if wanted[feature] and spread.informative:
            z = (values[point] - spread.mean) / math.sqrt(spread.variance)
            z /= math.sqrt(1.0 + (z / LIMIT) ** 2)
            for label in range(out.shape[1]):
                out[point, label] = z
