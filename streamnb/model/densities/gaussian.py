"""One normal for each cell, straight from its moments."""

import math
from typing import ClassVar

from streamnb._jit import Flags, Floats, Ints, Records, loop
from streamnb.model.densities.density import SIMPLE, Density


class Gaussian(Density):
    channels: ClassVar = {"gaussian": SIMPLE}

    def log_density(self, features: Ints, values: Floats, out: Floats) -> None:
        cells = self.cells
        _log_density(cells.normals, cells.index, self.wanted, features, values, out[SIMPLE])


DENSITY = Gaussian


@loop
def _log_density(
    normals: Records, index: Ints, wanted: Flags, features: Ints, values: Floats, out: Floats
) -> None:
    for point in range(len(values)):
        if wanted[features[point]]:
            for label, number in enumerate(index[features[point]]):
                if number >= 0:
                    normal = normals[number]
                    z2 = (values[point] - normal.mean) ** 2 / normal.variance
                    out[point, label] = -0.5 * (z2 + math.log(2.0 * math.pi * normal.variance))
