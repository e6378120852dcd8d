"""The features that the joint terms read, on one scale.

A number's coordinate is the mean of its rank and its standard score, each with variance 1. The rank
spreads out spikes and long tails, and the score, softened beyond two deviations, keeps linear
relations and distances. Both are read from knots, which are quantiles of a sample. A value's level
is the knot at or below it, or its category.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb._jit import Floats, Ints, loop
from streamnb.model.densities.statistics import Families
from streamnb.model.file.arrays import Reader, require
from streamnb.model.limits import MAX_MAGNITUDE

KNOTS = 256
# The levels of a category that has no knot, and of a missing value.
OTHER, MISSING = KNOTS - 1, KNOTS
# The range of a rank with variance 1.
SPAN = math.sqrt(12.0)
# Knots beyond the sample, in standard deviations. Past the last, a coordinate grows no more.
_TAILS = np.outer([-1.0, 1.0], 2.0 ** np.arange(2, 7)).ravel()
_TRIMMED = 0.005

Levels = NDArray[np.uint16]


class Points(NamedTuple):
    coordinates: Floats  # By event and numeric feature; NaN for missing.
    levels: Levels  # By event and feature.


class Space(NamedTuple):
    features: Ints  # The numeric ones first.
    periods: Floats  # 0 for a feature that does not come round again.
    relevance: Floats
    knots: Floats  # By feature: sorted, and padded with infinity.
    coordinates: Floats  # By numeric feature and knot.

    def locate(self, rows: Floats, columns: Ints) -> Points:
        """`columns` says where each of the space's features is in `rows`."""
        coordinates = np.empty((len(rows), len(self.coordinates)))
        levels = np.empty((len(rows), len(self.knots)), np.uint16)
        _locate(self.periods, self.knots, self.coordinates, rows, columns, coordinates, levels)
        return Points(coordinates, levels)

    @classmethod
    def fit(cls, sample: Floats, features: Ints, relevance: Floats, families: Families) -> "Space":
        """`sample` has a column for each of `features`, within its period, and each varies."""
        discrete, periods = families.discrete[features], families.periods[features]
        order = np.argsort(discrete, kind="stable")
        knots = np.full((len(order), KNOTS), np.inf)
        coordinates = np.zeros((int((~discrete).sum()), KNOTS))
        for place, column in enumerate(order.tolist()):
            values = np.sort(sample[~np.isnan(sample[:, column]), column])
            if discrete[column]:
                codes, counts = np.unique(values, return_counts=True)
                own = np.sort(codes[np.argsort(-counts, kind="stable")[:OTHER]])
            else:
                own, heights = _scale(values)
                coordinates[place] = np.pad(heights, (0, KNOTS - len(own)), "edge")
            knots[place, : len(own)] = own
        return cls(features[order], periods[order], relevance[order], knots, coordinates)

    @classmethod
    def restore(cls, reader: Reader, features: Ints, families: Families) -> "Space":
        count, numeric = len(features), int((~families.discrete[features]).sum())
        ranges = (-1e3 * MAX_MAGNITUDE, math.inf)
        knots = reader.take("joint.knots", float, count, KNOTS, within=ranges)
        require(
            (knots[:, -1] == np.inf).all()
            and ((knots[:, 1:] > knots[:, :-1]) | (knots[:, 1:] == np.inf)).all(),
            "the joint terms' knots are out of order",
        )
        return cls(
            features,
            families.periods[features],
            reader.take("joint.relevance", float, count, within=(1e-9, 1e3)),
            knots,
            reader.take("joint.coordinates", float, numeric, KNOTS, within=(-100.0, 100.0)),
        )


def _scale(values: Floats) -> tuple[Floats, Floats]:
    """Knots for sorted values that vary, and their coordinates."""
    trim = math.ceil(_TRIMMED * len(values))
    core = np.clip(values, values[trim], values[-1 - trim])
    core = core if core[0] < core[-1] else values
    centre, deviation = core.mean(), max(core.std(), 1e-150)
    quantiles = np.linspace(0, len(values) - 1, KNOTS - 1 - len(_TAILS)).round().astype(np.int64)
    tails = centre + deviation * _TAILS
    knots = np.unique(np.r_[values[quantiles], tails[(tails < core[0]) | (tails > core[-1])]])
    ranks = (values.searchsorted(knots) + values.searchsorted(knots, "right")) / (2 * len(values))
    scores = np.clip((knots - centre) / deviation, _TAILS.min(), _TAILS.max())
    return knots, np.arcsinh(scores / 2) + (ranks - 0.5) * SPAN / 2


@loop
def _locate(
    periods: Floats,
    knots: Floats,
    heights: Floats,
    rows: Floats,
    columns: Ints,
    coordinates: Floats,
    levels: Levels,
) -> None:
    for place, column in enumerate(columns):
        own, period = knots[place], periods[place]
        for row in range(len(rows)):
            value, level, span = rows[row, column], np.uint64(0), np.uint64(KNOTS // 2)
            value = value % period if period else value
            while span:
                level += span * np.uint64(own[level + span] <= value)
                span >>= np.uint64(1)
            if place < len(heights):
                after = level + np.uint64(1)
                along = (value - own[level]) / (own[after] - own[level])
                along = 0.0 if along < 0.0 else along  # NaN stays.
                low = heights[place, level]
                coordinates[row, place] = low + along * (heights[place, after] - low)
            elif own[level] != value:
                level = np.uint64(OTHER)
            levels[row, place] = MISSING if np.isnan(value) else level
