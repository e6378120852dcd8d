"""Everything that is counted from the events themselves: the running state of every density."""

import math
from collections.abc import Sequence

import numpy as np

from streamnb._jit import Flags, Floats, Ints, Structured, loop
from streamnb.model.densities import moments
from streamnb.model.densities.density import SparseRows
from streamnb.model.densities.registry import FAMILIES, density
from streamnb.model.densities.reservoir import Reservoir
from streamnb.model.file.arrays import (
    COUNT,
    MOST_EVENTS,
    VALUE,
    ArrayReader,
    Arrays,
    grown,
    require,
)
from streamnb.model.input.feature import Feature
from streamnb.model.limits import MAX_WEIGHT, MIN_WEIGHT
from streamnb.model.options import Options

CHANNELS = 4


class Families:
    """Which densities each feature uses. Immutable."""

    def __init__(self, features: Sequence[Feature], options: Options) -> None:
        self.shares = np.zeros((len(features), CHANNELS))
        self.numeric, self.discrete = np.zeros((2, len(features)), np.bool_)
        self.periods = np.zeros(len(features))
        self.sample_sizes = np.zeros(len(features), np.int64)
        self.wanted: dict[str, Flags] = {}  # By density in use, and feature.
        self.names = sorted({feature.family for feature in features})
        for family in self.names:
            members = np.array([feature.family == family for feature in features])
            self.numeric |= members & FAMILIES[family].numeric
            for name, share in FAMILIES[family].shares.items():
                kind = density(name)
                self.wanted[name] = members | self.wanted.get(name, False)
                for channel in kind.channels.values():
                    self.shares[:, channel] += members * share
                self.discrete |= members & kind.discrete
                self.periods[members] = kind.period
                self.sample_sizes += members * kind.sample_size(options)
        self.kinds = {name: density(name) for name in self.wanted}
        self.sampled = bool(self.sample_sizes.any())


class Statistics:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.decay = math.log(2.0) / options.half_life if options.half_life else 0.0
        self.adaptive = options.smoothing > 0
        self.families = Families((), options)
        self.events = self.features = self.classes = self.cells = 0
        self.index: Ints = np.zeros((0, 0), np.int64)  # By feature and class; -1 for no cell.
        self.tallies = np.zeros(0, moments.TALLY)
        self.moments = np.zeros(0, moments.MOMENTS)
        self.reservoir = Reservoir()
        self.records: dict[str, Structured] = {}  # The densities' own, by `stored_as`.

    def admit(self, features: Sequence[Feature], classes: int) -> None:
        """Make room for these features, under their present families, and this many classes."""
        options, self.features, self.classes = self.options, len(features), classes
        self.families = Families(features, options)
        self.index = grown(self.index, len(features), classes, fill=-1)
        self.tallies = grown(self.tallies, classes)
        # There are records for each density that the options name or a feature has, and every file
        # has the mixture's, if only empty ones.
        families = {options.density, *(options.features or {}).values()}
        names = {name for family in families for name in FAMILIES[family].shares}
        old, self.records = self.records, {"components": np.zeros((self.cells, 0))}
        for kind in map(density, names | self.families.wanted.keys()):
            if name := kind.stored_as:
                is_held = name in old and old[name].size
                own = old[name] if is_held else np.zeros(self.cells, kind.record(options))
                self.records[name] = own

    def forget(self, feature: int) -> None:
        """Empty the feature's cells. They keep their numbers."""
        cells = self.cells_of(feature)
        for records in (self.moments, *self.records.values()):
            records[cells] = 0
        self.reservoir.forget(cells)

    def pack(self, matrix: Floats, features: Ints, classes: Ints, weights: Floats) -> SparseRows:
        """The rows as a batch, with room made for the cells that they bring."""
        starts, size = np.zeros(len(matrix) + 1, np.int64), matrix.size
        entries = np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size), np.empty(size)
        batch = SparseRows(starts, classes, weights, *entries, self.options.seed, self.events)
        if (cells := _fill(batch, matrix, features, self.index, self.cells)) != self.cells:
            self.cells = cells
            self.moments = grown(self.moments, cells)
            self.records = {name: grown(own, cells) for name, own in self.records.items()}
            self.reservoir.blocks = grown(self.reservoir.blocks, cells)
        return batch

    def update(self, batch: SparseRows) -> None:
        families, guarded = self.families, self.options.smoothing > 0
        moments.update(self.tallies, self.moments, batch, self.decay, guarded)
        for name, kind in families.kinds.items():
            if kind.stored_as:
                records = self.records[kind.stored_as]
                kind.update(records, batch, families.wanted[name], self.adaptive)
        if families.sampled:
            self.reservoir.update(batch, families.sample_sizes, guarded)
        self.events += len(batch.classes)

    def cells_of(self, features: Flags | int) -> Ints:
        """The features' cells that have had a value."""
        cells = self.index[: self.features][features].ravel()
        cells = cells[cells >= 0]
        return np.asarray(cells[self.moments["seen"][cells] > 0])

    def seen(self) -> Ints:
        """How many values each feature has had."""
        index = self.index[: self.features]
        return np.asarray(self.moments["seen"][index].sum(axis=1, dtype=int, where=index >= 0))

    @property
    def mean_weight(self) -> float:
        """The mean weight of the remembered events, or of all unless the model is `adaptive`."""
        tallies = self.tallies
        mean = math.fsum(tallies["total"].tolist()) / self.events
        if not (self.decay and self.adaptive) or (tallies["total"] == tallies["seen"]).all():
            return mean
        faded = tallies["recent"] * np.exp(self.decay * (tallies["time"] - tallies["time"].max()))
        count = math.expm1(-self.decay * self.events) / math.expm1(-self.decay)
        return min(max(math.fsum(faded.tolist()) / count, MIN_WEIGHT), MAX_WEIGHT)

    def arrays(self) -> Arrays:
        index = self.index[: self.features, : self.classes].ravel()
        pairs = np.empty(self.cells, np.int64)
        pairs[index[index >= 0]] = np.flatnonzero(index >= 0)
        by_cell = {"moments": self.moments} | dict(sorted(self.records.items()))
        return (
            {"tallies": self.tallies[: self.classes], "pairs": pairs}
            | {name: array[: self.cells] for name, array in by_cell.items()}
            | self.reservoir.arrays(self.cells)
        )

    def restore(self, reader: ArrayReader) -> None:
        index, clock = self.index, (0, self.events)
        require(0 <= self.events <= MOST_EVENTS, "the number of events is out of range")
        pairs = reader.take("pairs", np.int64, within=(0, index.size - 1))
        self.cells = cells = len(pairs)
        index.ravel()[pairs] = np.arange(cells)
        require((index >= 0).sum() == cells, "two cells have the same feature and class")

        ranges = {"total": COUNT, "recent": COUNT, "seen": clock, "time": clock}
        self.tallies = tallies = reader.take("tallies", moments.TALLY, self.classes, within=ranges)
        seen = tallies["seen"] > 0
        require(
            tallies["seen"].sum() == self.events
            and (tallies["seen"] % 1 == 0).all()
            and (np.minimum(tallies["total"], tallies["recent"])[seen] >= MIN_WEIGHT).all()
            and not tallies["recent"][~seen].any()
            and ((index >= 0).any(axis=0) == seen).all(),
            "the class counts contradict the rest",
        )
        ranges = {"low": VALUE, "high": VALUE, "low_weight": COUNT, "high_weight": COUNT}
        ranges |= {"seen": clock, "time": clock}
        self.moments = own = reader.take("moments", moments.MOMENTS, cells, within=ranges)
        moments.check("moments", own)
        weight = own["count"] + own["low_weight"] + own["high_weight"]
        filled = (own["seen"] >= 1) & (weight >= MIN_WEIGHT / 2) & (own["low"] <= own["high"])
        for name, empty in self.records.items():
            self.records[name] = reader.take(name, empty.dtype, cells, *empty.shape[1:])
        for name, records in {"moments": own, **self.records}.items():
            require(not records[~filled].tobytes().strip(b"\0"), f"an empty cell has {name}")
        for name, kind in self.families.kinds.items():
            if kind.stored_as:
                kind.check(self.records[kind.stored_as][self.cells_of(self.families.wanted[name])])
        sizes = self.families.sample_sizes[pairs // max(self.classes, 1)]
        self.reservoir.restore(reader, sizes * filled)


@loop
def _fill(batch: SparseRows, matrix: Floats, features: Ints, index: Ints, cells: int) -> int:
    """Fill in the entries from `matrix`, adding new cells to `index`; returns the cell count."""
    entry = 0
    for row, label in enumerate(batch.classes):
        for column, feature in enumerate(features):
            if np.isnan(matrix[row, column]):
                continue
            if index[feature, label] < 0:
                index[feature, label], cells = cells, cells + 1
            batch.features[entry], batch.cells[entry] = feature, index[feature, label]
            batch.values[entry] = matrix[row, column] + 0.0  # Some formats turn -0.0 into 0.0.
            batch.fades[entry] = 1.0
            entry += 1
        batch.starts[row + 1] = entry
    return cells
