"""How a feature's values are cut into bins: at sorted knots, with interpolation between them.

The joint terms, the weights' tables and the compiled tables all find a value's bin here.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb.jit import Floats, Ints, helper, inlined
from streamnb.lanes import either

# A grid has four slots for each knot, within these bounds. A finer one would crowd the cache.
_SLOTS = 1024, 4096
# The grid leaves out this share of the knots at each end, where they are far apart.
_TAILS = 0.025

Numbers = NDArray[np.uint32]


class Bins(NamedTuple):
    """The knots of several features, behind a uniform grid that spares most values a search."""

    knots: Floats  # One feature after another, each ending in infinity.
    scales: Floats  # By knot: one over the distance to the next.
    axes: Floats  # By feature: where its grid starts, and slots per unit.
    grid: Numbers  # By feature and slot: the last knot that is in an earlier slot.


def indexed(features: list[Floats]) -> Bins:
    """Bins from each feature's sorted knots, which end in infinity."""
    knots, first = np.concatenate([np.zeros(0), *features]), 0
    size = int(np.clip(4 * max(map(len, features), default=0), *_SLOTS))
    axes, grid = np.empty((len(features), 2)), np.empty((len(features), size + 1), np.uint32)
    with np.errstate(all="ignore"):
        scales = np.nan_to_num(1.0 / np.diff(knots, append=np.inf), posinf=1e300)
        for number, own in enumerate(features):
            count = int(np.isfinite(own).sum())
            low, high = own[[int(count * _TAILS), count - 1 - int(count * _TAILS)]]
            axes[number] = low, (size - 1) / max(high - low, 1e-150)
            slots = np.clip((own[1:count] - low) * axes[number, 1], 0, size - 1).astype(np.int64)
            grid[number] = first + np.cumsum(np.bincount(slots + 1, minlength=size + 1))
            first += len(own)
    return Bins(knots, scales, axes, grid)


def midranks(ordered: Floats, values: Floats) -> Floats:
    """The share of the sorted sample that is below each value, with ties counted by half."""
    below, up_to = ordered.searchsorted(values), ordered.searchsorted(values, "right")
    return np.asarray((below + up_to) / (2 * len(ordered)))


def quantiles(rows: Floats, count: int) -> Floats:
    """`count` evenly ranked values of each row, both ends included. NaN is passed over."""
    ordered, last = np.sort(rows), np.maximum((~np.isnan(rows)).sum(axis=-1, keepdims=True) - 1, 0)
    places: Ints = np.rint(np.linspace(0.0, 1.0, count) * last).astype(np.int64)
    return np.take_along_axis(ordered, places, axis=-1)


def around(centres: Floats, widths: Floats) -> Floats:
    """Knots about each bump, on grids of powers of two, so that neighbours share theirs.

    The outer ones keep a narrow bump's flank from hiding at the end of a wide piece.
    """
    pitch = np.exp2(np.ceil(np.log2(widths)))
    return np.asarray((np.rint(centres / pitch) + np.c_[[-8, -4, -2, -1, 0, 1, 2, 4, 8]]) * pitch)


@inlined
def search(knots: Floats, first: Any, count: Any, value: float, strictly: bool = False) -> int:
    """The last of `count` knots from `first` that is up to, or `strictly` below, `value`.

    If none is, it is the first.
    """
    place, span = int(np.int64(first)), int(np.int64(count))
    while span > 1:  # By quarters, since three loads at once take hardly longer than one.
        start, step = place, max(span >> 2, 1)
        for quarter in range(1, 4):
            at = start + min(quarter * step, span - 1)
            knot = knots[np.uint64(at)]
            place = either(knot < value if strictly else knot <= value, at, place)
        span -= 3 * step
    return place


@inlined
def below(ordered: Floats, value: float) -> int:
    """How many of the sorted values are below `value`."""
    place = search(ordered, 0, len(ordered), value, True)
    return place + int(len(ordered) > 0 and ordered[place] < value)


@helper
def locate(bins: Bins, feature: int, values: Floats, found: Numbers) -> None:
    """Put in `found` the knots that `search` would give.

    Each value is replaced by how far it is towards the next knot, from 0 to 1. NaN stays.
    """
    knots, slots, one = bins.knots, bins.grid[feature], np.uint64(1)
    origin, scale, last = bins.axes[feature, 0], bins.axes[feature, 1], len(slots) - 2.0
    for row in range(len(values)):  # A pass of its own, which uses vector instructions.
        position = (values[row] - origin) * scale
        position = position if position > 0.0 else 0.0  # NaN goes here too.
        found[row] = np.int32(position if position < last else last)
    for row in range(len(values)):
        value, knot = values[row], np.uint64(slots[found[row]])
        knot += np.uint64(knots[knot + one] <= value)
        if knots[knot + one] <= value:
            count = np.int64(slots[found[row] + 1]) - np.int64(knot) + 1
            knot = np.uint64(search(knots, np.int64(knot), count, value))
        along = (value - knots[knot]) * bins.scales[knot]
        found[row], values[row] = knot, 0.0 if along < 0.0 else along
