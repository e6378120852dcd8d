"""Smoothed frequencies of categories, read from the reservoir's counts.

Laplace's rule would give an unseen value a higher frequency in a small class than in a large one,
so that an id column would vote for the rare class on every event. Here a thin class leans on the
value's pooled frequency, and all classes share one floor: a value seen once says little, and a
value never seen says nothing.
"""

import math
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np

from streamnb.jit import Floats, Ints, Structured, loop
from streamnb.model.bins import search
from streamnb.model.densities.density import SIMPLE, CellSummaries, Density
from streamnb.model.limits import MAX_CATEGORIES
from streamnb.model.options import Options

# Both in events, at smoothing 1.
LEAN = 1.0
FLOOR = 2.0
MOST_SHOWN = 8


class Categorical(Density):
    channels: ClassVar = {"categorical": SIMPLE}
    discrete = True

    @staticmethod
    def sample_size(options: Options) -> int:
        return MAX_CATEGORIES

    def fit(self, records: Structured, previous: Self | None) -> None:
        spreads = self.cells.spreads
        spreads["low"][self.wanted], spreads["high"][self.wanted] = -np.inf, np.inf

    def log_density(self, features: Ints, values: Floats, out: Floats) -> None:
        _log_density(self.cells, features, values, 0.0, out[SIMPLE])

    def log_density_left_out(self, features: Ints, values: Floats, out: Floats) -> None:
        _log_density(self.cells, features, values, 1.0, out[SIMPLE])

    def frequent(self, cell: int, spellings: Mapping[float, str]) -> dict[str, float]:
        (codes, weights), count = self.cells.sample.of(cell), self.cells.normals["count"][cell]
        named = [i for i in np.argsort(-weights, kind="stable").tolist() if codes[i] in spellings]
        return {spellings[codes[i]]: float(weights[i] / count) for i in named[:MOST_SHOWN]}


@loop
def _log_density(
    cells: CellSummaries, features: Ints, values: Floats, left_out: float, out: Floats
) -> None:
    """Log frequencies, up to a constant, with `left_out` events taken from each class's count."""
    normals, grains, smoothing = cells.normals, cells.grains, cells.smoothing
    starts, codes, counts = cells.sample
    for point, code in enumerate(values):
        row = cells.cell_of[features[point]]
        matches = total = grain = 0.0
        for label, number in enumerate(row):
            if number >= 0:
                place = search(codes, starts[number], starts[number + 1] - starts[number], code)
                out[point, label] = counts[place] if codes[place] == code else 0.0
                matches += out[point, label]
                total += normals[number].count
                grain = max(grain, grains[number])
        for label, number in enumerate(row):
            if number >= 0:
                normal = normals[number]
                removed = min(left_out * grains[number], out[point, label])
                lean = smoothing * LEAN * normal.count / normal.events
                own = out[point, label] - removed + lean * (matches - removed) / total
                floor = smoothing * FLOOR * grain / total
                out[point, label] = math.log(own / (normal.count + lean) + floor)
