"""The features that the joint terms read: which are relevant, and their common scale.

Relevance is a feature's mutual information with the class over a few bins, less what chance would
give. A feature that says nothing alone, like a coordinate of a checkerboard, also gets half of what
it adds to its best partner.

A number's coordinate is the mean of its rank and its standard score, each with variance 1. The rank
spreads out spikes and long tails, and the score, softened beyond two deviations, keeps linear
relations and distances. Both are read from knots, which are quantiles of a sample. A value's level
is the knot at or below it, or its category.
"""

import itertools
import math
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb.jit import Flags, Floats, Ints, kernel
from streamnb.model.bins import Bins, indexed, locate, midranks, quantiles
from streamnb.model.densities.statistics import Families
from streamnb.model.file.storage import ArrayReader, Stored, require
from streamnb.model.limits import FENCES

KNOTS = 256
# The levels of a category that has no knot, and of a missing value.
OTHER, MISSING = KNOTS - 1, KNOTS
# The range of a rank with variance 1.
SPAN = math.sqrt(12.0)
# Knots beyond the sample, in standard deviations. Past the last, a coordinate grows no more.
_TAILS = np.outer([-1.0, 1.0], 2.0 ** np.arange(2, 7)).ravel()
_TRIMMED = 0.005

Levels = NDArray[np.uint16]

BINS = 8
# Pairs are tried among this many features.
SCREENED = 48
# In nats. Every feature that varies has some chance to be used.
LEAST = 0.002


class Points(NamedTuple):
    coordinates: Floats  # By numeric feature and event; NaN for missing.
    levels: Levels  # By event and feature.


class Scales(NamedTuple):
    """By feature, with the numeric ones first. Knots are sorted, and padded with infinity."""

    relevance: Annotated[Floats, Stored(float, "features", within=(1e-9, 1e3))]
    knots: Annotated[Floats, Stored(float, "features", KNOTS, within=(FENCES[0], math.inf))]
    coordinates: Annotated[Floats, Stored(float, "numbers", KNOTS, within=(-100.0, 100.0))]


class Space:
    """Turns rows into `Points`. It never changes once it is made."""

    def __init__(self, features: Ints, scales: Scales, families: Families) -> None:
        self.features, self.scales = features, scales
        self.relevance, self.knots, self.coordinates = scales
        self.periods = families.periods[features]
        self._bins = indexed(list(self.knots))

    def locate(self, rows: Floats, columns: Ints | None = None) -> Points:
        """`columns` says where each of its features is in `rows`, unless those have no others."""
        columns = np.arange(len(self.knots)) if columns is None else columns
        levels = np.empty((len(rows), len(self.knots)), np.uint16)
        points = Points(np.empty((len(self.coordinates), len(rows))), levels)
        _locate(self._bins, self.periods, self.coordinates, rows, columns, points)
        return points

    @classmethod
    def fit(cls, sample: Floats, features: Ints, relevance: Floats, families: Families) -> "Space":
        """`sample` has a column for each of `features`, within its period, and each varies."""
        discrete = families.discrete[features]
        order = np.argsort(discrete, kind="stable")
        knots = np.full((len(order), KNOTS), np.inf)
        coordinates = np.zeros((int((~discrete).sum()), KNOTS))
        for place, column in enumerate(order.tolist()):
            values = np.sort(sample[~np.isnan(sample[:, column]), column])
            if discrete[column]:
                codes, counts = np.unique(values, return_counts=True)
                repeated = max(np.count_nonzero(counts > 1), 1)  # The rest are all OTHER.
                own = np.sort(codes[np.argsort(-counts, kind="stable")[: min(repeated, OTHER)]])
            else:
                own, heights = _scale(values)
                coordinates[place] = heights[np.arange(KNOTS).clip(max=len(own) - 1)]
            knots[place, : len(own)] = own
        return cls(features[order], Scales(relevance[order], knots, coordinates), families)

    @classmethod
    def restore(cls, reader: ArrayReader, features: Ints, families: Families) -> "Space":
        numbers = int((~families.discrete[features]).sum())
        scales = reader.read(Scales, "joint", features=len(features), numbers=numbers)
        earlier, later = scales.knots[:, :-1], scales.knots[:, 1:]
        is_sorted = ((later > earlier) | (later == np.inf)).all()
        is_padded = (later[:, -1] == np.inf).all() and (earlier[:, 0] < np.inf).all()
        require(is_sorted and is_padded, "the joint terms' knots are out of order")
        return cls(features, scales, families)


def _scale(values: Floats) -> tuple[Floats, Floats]:
    """Knots for sorted values that vary, and their coordinates."""
    trim = math.ceil(_TRIMMED * len(values))
    core = np.clip(values, values[trim], values[-1 - trim])
    core = core if core[0] < core[-1] else values
    centre, deviation = core.mean(), max(core.std(), 1e-150)
    tails = centre + deviation * _TAILS
    tails = tails[(tails < core[0]) | (tails > core[-1])]
    knots = np.unique(np.concatenate([quantiles(values, KNOTS - 1 - len(_TAILS)), tails]))
    scores = np.clip((knots - centre) / deviation, _TAILS.min(), _TAILS.max())
    return knots, np.arcsinh(scores / 2) + (midranks(values, knots) - 0.5) * SPAN / 2


@kernel
def _locate(
    bins: Bins, periods: Floats, heights: Floats, rows: Floats, columns: Ints, out: Points
) -> None:
    along, found = np.empty(len(rows)), np.empty(len(rows), np.uint32)
    for place in range(len(columns)):
        column, period = np.uint64(columns[place]), periods[place]
        for row in range(len(rows)):
            along[row] = rows[row, column]
        for row in range(len(rows) if period else 0):
            along[row] %= period
        locate(bins, place, along, found)
        for row in range(len(rows) if place < len(heights) else 0):
            level = found[row] & (KNOTS - 1)
            low = heights[place, level]
            out.coordinates[place, row] = low + along[row] * (heights[place, level + 1] - low)
            out.levels[row, place] = MISSING if np.isnan(along[row]) else level
        for row in range(0 if place < len(heights) else len(rows)):
            value = rows[row, column]
            level = found[row] & (KNOTS - 1) if bins.knots[found[row]] == value else OTHER
            out.levels[row, place] = MISSING if np.isnan(value) else level


def relevance(sample: Floats, classes: Ints, discrete: Flags) -> Floats:
    """For each column; 0 for one that is constant, or is a category that hardly ever repeats."""
    bins = np.array([_binned(*each) for each in zip(sample.T, discrete, strict=True)])
    usable = np.flatnonzero(bins.max(axis=1) > 0)
    alone = np.zeros(len(bins))
    alone[usable] = _information(bins, np.c_[usable, usable], classes, 0.0).clip(0.0)
    screened = usable[np.argsort(-alone[usable], kind="stable")[:SCREENED]]
    pairs = np.array([*itertools.combinations(screened, 2)], np.int64).reshape(-1, 2)
    # Of so many pairs some are bound to look good, so a gain must stand out from chance.
    gains = _information(bins, pairs, classes, 3.0) - alone[pairs].sum(axis=1)
    together = np.zeros(len(bins))
    np.maximum.at(together, pairs, gains[:, None] / 2)
    return np.where(bins.max(axis=1) > 0, alone + together + LEAST, 0.0)


def _binned(column: Floats, is_discrete: bool) -> Ints:
    """Quantiles, or the commonest categories; -1 for missing."""
    out, present = np.full(len(column), -1), ~np.isnan(column)
    values = column[present]
    if not is_discrete:
        bins = (midranks(np.sort(values), values) * BINS).astype(np.int64)
        out[present] = bins - bins.min()
        return out
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    if 2 * (counts == 1).sum() < len(places):
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        out[present] = np.minimum(ranks, BINS - 1)[places]
    return out


def _information(bins: Ints, pairs: Ints, classes: Ints, caution: float) -> Floats:
    """Nats an event that each pair tells of the class, less its bias and `caution` deviations."""
    out, labels, counts = np.empty(len(pairs)), classes.max() + 1, np.arange(len(classes) + 1)
    n_log_n = counts * np.log(counts.clip(1))
    for start in range(0, len(pairs), 16):  # A few at a time, since there may be many classes.
        first, second = bins[pairs[start : start + 16].T]
        cells = (np.arange(len(first))[:, None] * BINS + first) * BINS + second
        keys = (cells * labels + classes)[(first >= 0) & (second >= 0)]
        table = np.bincount(keys, None, len(first) * BINS**2 * labels).reshape(-1, BINS**2, labels)
        rows, columns = table.sum(axis=2), table.sum(axis=1)
        nats = (n_log_n[table].sum(axis=2) - n_log_n[rows]).sum(axis=1)
        nats += n_log_n[columns.sum(axis=1)] - n_log_n[columns].sum(axis=1)
        # By chance alone, twice the nats follow a chi-squared distribution.
        bias = ((rows > 0).sum(axis=1) - 1).clip(0) * ((columns > 0).sum(axis=1) - 1).clip(0) / 2
        out[start : start + 16] = nats - bias - caution * np.sqrt(bias)
    return out / len(classes)
