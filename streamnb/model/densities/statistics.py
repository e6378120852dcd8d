"""The running state of every density, and the densities that are fitted from it at one moment.

A value's evidence for a class is log p(x | c) - log p(x), where p(x) mixes the classes by their
priors. The second term cancels in a posterior. It makes evidence independent of the feature's unit,
and gives a class that has no data for the feature the pooled density, that is, evidence 0. Exact
scoring, the weights' tables and the compiled tables all ask for it at pairs of feature and value.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from streamnb.jit import Flags, Floats, Ints, Structured, loop
from streamnb.model.bins import around
from streamnb.model.densities import late, moments
from streamnb.model.densities.density import CellSummaries, Density, SparseRows
from streamnb.model.densities.moments import NORMAL, SPREAD
from streamnb.model.densities.registry import FAMILIES, density
from streamnb.model.densities.reservoir import Reservoir
from streamnb.model.file.storage import ArrayReader, Arrays, grown, require
from streamnb.model.input.feature import Feature
from streamnb.model.limits import COUNT, MAX_WEIGHT, MIN_WEIGHT, MOST_EVENTS, VALUE
from streamnb.model.options import Options

CHANNELS = 4

# The share of the pooled density in each class's own, which bounds the evidence against it.
CALIBRATED_DOUBT = math.exp(-5.0)
SMOOTHED_DOUBT = math.exp(-40.0)
# A rare class is doubted more, as if it had this many further events from the pooled density. Its
# few events overfit its densities, and give the weights too few steps to find that out.
RARE_DOUBT = 8.0
# With calibration, a feature counts for half when it has been seen this often, unless the model is
# as young. Its weights have had no time to learn what it is worth.
MATURITY = 100.0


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
        self.sampled = bool(self.sample_sizes.any())


class Statistics:
    is_provisional = False  # Whether any label has replaced another.

    def __init__(self, options: Options) -> None:
        self.options = options
        self.decay = math.log(2.0) / options.half_life if options.half_life else 0.0
        self.adaptive = options.smoothing > 0
        self.events = self.features = self.classes = self.cells = 0
        self.index: Ints = np.zeros((0, 0), np.int64)  # By feature and class; -1 for no cell.
        self.tallies = np.zeros(0, moments.TALLY)
        self.moments = np.zeros(0, moments.MOMENTS)
        self.arrivals = np.zeros(0, late.ARRIVAL)  # Only a calibrated model fills them in.
        self.reservoir = Reservoir()
        self.records: dict[str, Structured] = {}  # The densities' own, by `stored_as`.

    def admit(self, features: Sequence[Feature], classes: int) -> None:
        """Make room for these features, under their present families, and this many classes."""
        options, self.features, self.classes = self.options, len(features), classes
        self.families = Families(features, options)
        self.index = grown(self.index, len(features), classes, fill=-1)
        self.tallies = grown(self.tallies, classes)
        self.arrivals = grown(self.arrivals, len(features))[: len(features)]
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
        self.arrivals[feature] = 0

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
        for name, wanted in families.wanted.items():
            if (kind := density(name)).stored_as:
                kind.update(self.records[kind.stored_as], batch, wanted, self.adaptive)
        if families.sampled:
            self.reservoir.update(batch, families.sample_sizes, guarded)
        self.events += len(batch.classes)

    def judge_arrivals(self, lags: late.Side | None) -> None:
        if late.are_early(self.arrivals):
            return
        is_rare = np.arange(self.classes) != self.tallies["total"].argmax()
        index, sides = self.index[: self.features, : self.classes], np.array([~is_rare, is_rare])
        values = sides @ np.where(index >= 0, self.moments["seen"][index], 0.0).T
        late.judge(self.arrivals, values, sides @ self.tallies["seen"][: self.classes], lags)

    def cells_of(self, features: Flags | int) -> Ints:
        """The features' cells that have had a value."""
        cells = self.index[: self.features][features].ravel()
        cells = cells[cells >= 0]
        return np.asarray(cells[self.moments["seen"][cells] > 0])

    def remembered(self, classes: Ints) -> tuple[Floats, Floats]:
        """In events of mean weight: by feature and class those that had it, and by class all."""
        index, unit = self.index[: self.features, classes], self.mean_weight
        counts, events = (
            own["recent"] / unit * np.exp(self.decay * (own["time"] - self.events))
            for own in (self.moments[index], self.tallies[classes])
        )
        return counts * (index >= 0), events

    def seen(self) -> Ints:
        """How many values each feature has had."""
        index = self.index[: self.features]
        return np.asarray(self.moments["seen"][index].sum(axis=1, dtype=int, where=index >= 0))

    @property
    def is_weighted(self) -> bool:
        return bool((self.tallies["total"] != self.tallies["seen"]).any())

    @property
    def mean_weight(self) -> float:
        """The mean weight of the remembered events, or of all unless the model is `adaptive`."""
        tallies = self.tallies
        mean = math.fsum(tallies["total"].tolist()) / self.events
        if not (self.decay and self.adaptive and self.is_weighted):
            return mean
        faded = tallies["recent"] * np.exp(self.decay * (tallies["time"] - tallies["time"].max()))
        count = math.expm1(-self.decay * self.events) / math.expm1(-self.decay)
        return min(max(math.fsum(faded.tolist()) / count, MIN_WEIGHT), MAX_WEIGHT)

    def arrays(self) -> Arrays:
        index = self.index[: self.features, : self.classes].ravel()
        pairs = np.empty(self.cells, np.int64)
        pairs[index[index >= 0]] = np.flatnonzero(index >= 0)
        by_cell = {"moments": self.moments} | dict(sorted(self.records.items()))
        arrays = {name: array[: self.cells] for name, array in by_cell.items()}
        arrays |= {"tallies": self.tallies[: self.classes], "pairs": pairs}
        if self.options.calibrate and not late.are_early(self.arrivals):
            arrays["arrivals"] = self.arrivals
        return arrays | self.reservoir.arrays(self.cells)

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
        ranges |= {"seen": clock, "time": clock, "recent": COUNT}
        self.moments = own = reader.take("moments", moments.MOMENTS, cells, within=ranges)
        moments.check("moments", own)
        weight = own["count"] + own["low_weight"] + own["high_weight"]
        filled = (own["seen"] >= 1) & (weight >= MIN_WEIGHT / 2) & (own["low"] <= own["high"])
        for name, empty in self.records.items():
            self.records[name] = reader.take(name, empty.dtype, cells, *empty.shape[1:])
        for name, records in {"moments": own, **self.records}.items():
            require(not records[~filled].tobytes().strip(b"\0"), f"an empty cell has {name}")
        for name, wanted in self.families.wanted.items():
            if (kind := density(name)).stored_as:
                kind.check(self.records[kind.stored_as][self.cells_of(wanted)])
        self.arrivals[self.seen() > 0] = late.EARLY
        if "arrivals" in reader.unread:
            ranges = dict.fromkeys(late.ARRIVAL.names or (), COUNT) | {"trust": (0.0, 1.0)}
            self.arrivals = reader.take("arrivals", late.ARRIVAL, self.features, within=ranges)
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


class Densities:
    """An immutable copy of what `statistics` says about `classes`, in that order.

    Given the `previous` one for all classes, it refits only the cells that have changed since.
    """

    def __init__(self, statistics: Statistics, classes: Ints, previous: Self | None = None) -> None:
        self.options, self.families = options, families = statistics.options, statistics.families
        self.classes, self.bounded = classes, options.calibrate or options.smoothing > 0
        _, recent, seen, times = zip(*statistics.tallies.take(classes).tolist(), strict=True)
        logs, events = np.array([math.log(it) if it else -math.inf for it in recent]), sum(seen)
        logs += statistics.decay * np.subtract(times, statistics.events) if statistics.decay else 0
        self.log_prior: Floats = logs - np.logaddexp.reduce(logs)
        self.prior: Floats = np.maximum(np.exp(self.log_prior), 1e-12)
        doubts = [SMOOTHED_DOUBT * self.bounded] * len(seen)
        if options.calibrate:
            rarity = ((1 - n / (events / len(seen))) / (n + RARE_DOUBT) for n in seen)
            doubts = [max(each * RARE_DOUBT, CALIBRATED_DOUBT) for each in rarity]
        self._beliefs = np.array([self.prior, doubts])

        cells, weight = statistics.cells, statistics.mean_weight
        self.index = statistics.index[: statistics.features].take(classes, axis=1)
        self.normals, self.spreads = np.zeros(cells, NORMAL), np.zeros(len(self.index), SPREAD)
        blocks = statistics.reservoir.blocks[:cells]
        self.grains = np.maximum(blocks["threshold"] * blocks["scale"], weight)
        self.sample = statistics.reservoir.sample(slice(cells))
        self._basis = families, cells, min(weight, 1.0)
        self._seen = statistics.moments["seen"][:cells].copy()
        previous = previous if previous and previous._basis == self._basis else None
        changed = self._seen != (previous._seen if previous else -1.0)
        by_cell = self.normals, self.spreads, self.sample, self.grains, changed
        self.cells = CellSummaries(
            options.smoothing, statistics.adaptive, statistics.is_provisional, self.index, *by_cell
        )
        moments.fit(statistics.moments, min(weight, 1.0), self.cells)

        self.informative: Flags = self.spreads["informative"] > 0
        counts = self.spreads["seen"] * self.informative
        # How many informative features a typical event has.
        self.breadth = max(math.fsum(counts.tolist()) / events, 1.0)
        # Features overlap, so the more there are, the less a calibrated model trusts each at first.
        self.trust = families.shares / math.sqrt(self.breadth if options.calibrate else 1.0)
        self.maturity: Floats = np.sign(counts)
        if options.calibrate:
            self.maturity = counts / (counts + MATURITY) * (1.0 + MATURITY / events)
            if events > late.LATE:
                self.maturity = np.minimum(self.maturity, statistics.arrivals["trust"])
        self.fitted: dict[str, Density] = {}
        for name, wanted in families.wanted.items():
            kind, own = density(name), self.cells
            if len(families.names) > 1:
                own = own._replace(cell_of=np.where(wanted[:, None], self.index, -1))
            self.fitted[name] = kind(options, own, wanted)
            records = statistics.records.get(kind.stored_as, np.zeros(0))[:cells]
            self.fitted[name].fit(records, previous.fitted[name] if previous else None)

    def of(self, feature: int) -> list[Density]:
        return [own for own in self.fitted.values() if own.wanted[feature]]

    def cells_of(self, feature: int) -> Ints:
        return np.asarray(self.index[feature][self.index[feature] >= 0])

    def log_densities(self, features: Ints, values: Floats, *, left_out: bool = False) -> Floats:
        """By channel, point and class; 0 where a feature or class has no such density."""
        out = np.zeros((CHANNELS, len(values), self.index.shape[1]))
        for own in self.fitted.values():
            (own.log_density_left_out if left_out else own.log_density)(features, values, out)
        return out

    def evidence(self, features: Ints, values: Floats, *, left_out: bool = False) -> Floats:
        """By channel, point and class. Only the textbook classifier's can be -inf."""
        if self.bounded:
            low, high = self.spreads["low"][features], self.spreads["high"][features]
            values = np.minimum(np.maximum(values, low), high)
        out = self.log_densities(features, values, left_out=left_out)
        _contrast(self.index, self._beliefs, self.families.shares, self.maturity, features, out)
        return out

    def knots(self, feature: int) -> Floats:
        """Distinct sorted values, fences included, as fine as the narrowest bump near them."""
        cells = self.cells_of(feature)
        normals = self.normals[cells if self.families.numeric[feature] else cells[:0]]
        knots = around(normals["mean"], np.sqrt(normals["variance"]))
        own = [each.knots(feature, cells) for each in self.of(feature)]
        fences = self.spreads["low"][feature], self.spreads["high"][feature]
        return np.unique(np.clip(np.concatenate([fences, knots, *own], axis=None), *fences))

    def categories(self, feature: int, *, in_events: bool = False) -> tuple[Floats, Floats]:
        """The sorted codes that any class has for a discrete feature, and their weights.

        `in_events` counts each weight in the least that its cell can resolve.
        """
        cells = self.cells_of(feature)
        values, weights = zip(*map(self.sample.of, cells.tolist()), strict=True)
        weights = tuple(map(np.divide, weights, self.grains[cells])) if in_events else weights
        codes, places = np.unique(np.concatenate(values), return_inverse=True)
        return codes, np.bincount(places, np.concatenate(weights)).astype(np.float64)


@loop
def _contrast(
    index: Ints, beliefs: Floats, shares: Floats, maturity: Floats, features: Ints, out: Floats
) -> None:
    """Turn log densities into evidence, in place."""
    prior, doubts = beliefs[0], beliefs[1]
    for channel in range(out.shape[0]):
        for point, feature in enumerate(features):
            logs, cells, trust = out[channel, point], index[feature], maturity[feature]
            if shares[feature, channel] == 0.0:  # It is no density, and has no pooled one.
                for label in range(len(logs)):
                    logs[label] *= trust
                continue
            top = -math.inf
            for label in range(len(logs)):
                top = max(top, logs[label] if cells[label] >= 0 else top)
            silent = top == -math.inf or not trust
            pooled = present = 0.0
            for label in range(len(logs)):
                if cells[label] >= 0 and not silent:
                    ratio = math.exp(logs[label] - top)
                    pooled += prior[label] * ratio
                    present += prior[label]
                    logs[label] = ratio if doubts[label] > 0.0 else logs[label] - top
            for label, doubt in enumerate(doubts):
                if cells[label] < 0 or silent:
                    logs[label] = 0.0
                elif doubt > 0.0:
                    ratio = logs[label] * present / pooled
                    logs[label] = trust * math.log(doubt + (1.0 - doubt) * ratio)
                else:
                    logs[label] -= math.log(pooled / present)
