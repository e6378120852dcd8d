"""Everything that is counted from the events themselves: the running state of every family.

Arrays are allocated ahead of need. The room beyond what is in use is all zeros, and never shows in
a result or a saved model.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from streamnb._jit import Floats, Ints
from streamnb.model.densities import gaussian, mixture, reservoir
from streamnb.model.densities.sparse_rows import SparseRows, draws
from streamnb.model.input.encoding import Feature
from streamnb.model.limits import MAX_CATEGORIES, MAX_SUPPORT
from streamnb.model.options import Options

_Array = TypeVar("_Array", bound=NDArray[Any])
_NO_FADES = np.empty(0)

# What a feature contributes: three log densities, and the value itself. Categories use the first.
CHANNELS = ("gaussian", "mixture", "kde", "slope")
GAUSSIAN, MIXTURE, KDE, SLOPE = range(4)
SHARES = {
    "auto": (0.2, 0.4, 0.4, 0.0),
    "gaussian": (1.0, 0.0, 0.0, 0.0),
    "mixture": (0.0, 1.0, 0.0, 0.0),
    "kde": (0.0, 0.0, 1.0, 0.0),
    "categorical": (1.0, 0.0, 0.0, 0.0),
}


def grown(array: _Array, *shape: int, fill: int = 0) -> _Array:
    """`array`, or a roomier copy if its first axes are shorter than `shape`."""
    if all(have >= need for have, need in zip(array.shape, shape, strict=False)):
        return array
    sizes = [
        have if have >= need else max(need, have + have // 2)
        for have, need in zip(array.shape, shape, strict=False)
    ]
    roomier = np.zeros_like(array, shape=(*sizes, *array.shape[len(shape) :]))
    if fill:
        roomier.fill(fill)
    roomier[tuple(map(slice, array.shape))] = array
    return cast(_Array, roomier)


class Families:
    """Which densities each feature uses. Immutable."""

    def __init__(self, features: Sequence[Feature], options: Options) -> None:
        self.shares = np.array([SHARES[f.family] for f in features]).reshape(-1, len(CHANNELS))
        self.categorical = np.array([f.family == "categorical" for f in features], np.bool_)
        self.gaussian = (self.shares[:, GAUSSIAN] > 0) & ~self.categorical
        self.mixture = self.shares[:, MIXTURE] > 0
        self.kde = self.shares[:, KDE] > 0
        self.slope = self.mixture & self.kde
        self.support: Ints = self.kde * options.reservoir + self.categorical * MAX_CATEGORIES
        self.in_use = {
            name
            for name in ("gaussian", "mixture", "kde", "categorical", "support")
            if getattr(self, name).any()
        }


class Statistics:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.decay = math.log(2.0) / options.half_life if options.half_life else 0.0
        self.families = Families((), options)
        self.events = 0
        self.cells = 0
        self.index: Ints = np.zeros((0, 0), np.int64)  # By feature and class; -1 for no cell.
        self.tallies = np.zeros(0, gaussian.TALLY)
        self.moments = np.zeros(0, gaussian.MOMENTS)
        families = {options.density, *(options.features or {}).values()}
        slots = options.components + mixture.SPARE if families & {"auto", "mixture"} else 0
        self.components = np.zeros((0, slots), mixture.COMPONENT)
        self.blocks = np.zeros(0, reservoir.BLOCK)
        self.pool = reservoir.Pool(np.zeros(0), np.zeros(0), np.array([0, MAX_SUPPORT]))

    def admit(self, features: Sequence[Feature], classes: int) -> None:
        """Make room for the vocabulary as it now stands."""
        if len(features) != len(self.families.shares):
            self.families = Families(features, self.options)
        self.index = grown(self.index, len(features), classes, fill=-1)
        self.tallies = grown(self.tallies, classes)

    def reserve(self, cells: int) -> None:
        if cells != self.cells:
            self.cells = cells
            self.moments = grown(self.moments, cells)
            self.components = grown(self.components, cells)
            self.blocks = grown(self.blocks, cells)

    def update(self, batch: SparseRows) -> None:
        fades = np.empty(len(batch.values)) if self.decay else _NO_FADES
        guarded = self.options.smoothing > 0
        gaussian.tally(self.tallies, batch, self.events, self.decay)
        gaussian.update(self.moments, batch, self.events, self.decay, guarded, fades)
        if "mixture" in self.families.in_use:
            shares = np.empty(self.components.shape[1])
            mixture.update(self.components, batch, self.families.mixture, fades, shares)
        if "support" in self.families.in_use:
            self._sample(batch, fades)
        self.events += len(batch.classes)

    def _sample(self, batch: SparseRows, fades: Floats) -> None:
        chances = draws(self.options.seed, self.events, len(batch.classes), 1)
        limits, entry = self.families.support, 0
        while True:
            entry = reservoir.update(self.blocks, self.pool, batch, limits, fades, chances, entry)
            if entry < 0:
                return
            values, weights, marks = self.pool
            size = len(values) + 1024
            self.pool = reservoir.Pool(grown(values, size), grown(weights, size), marks)

    def log_prior(self, classes: Ints) -> Floats:
        """The log of each class's share of the remembered weight; -inf for one never seen."""
        tallies = self.tallies[classes]
        with np.errstate(divide="ignore"):
            logs = np.log(tallies["recent"]) + self.decay * (tallies["time"] - self.events)
        return np.asarray(logs - np.logaddexp.reduce(logs))

    @property
    def mean_weight(self) -> float:
        return math.fsum(self.tallies["total"].tolist()) / self.events
