"""Tables over small groups of features, which learn what the other terms get wrong.

A group cuts two to four features into bins, and has a logit for each cell and class. Groups are
drawn at random, with the relevant features more often, and each has bins of its own width and
offset. Their sum is therefore much finer than any one table (Albus, 1975). The logits learn by
AdaGrad. A group says nothing about an event that lacks one of its features.
"""

import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from streamnb._jit import Floats, Ints, helper, inlined, kernel, vectorised
from streamnb.model.file.arrays import Arrays, Ranges, Reader, require
from streamnb.model.joint.space import KNOTS, MISSING, OTHER, SPAN, Levels, Points, Space
from streamnb.model.joint.term import Block, Term

GROUPS = 64
ALL_GROUPS = 2048  # Groups times classes.
LARGEST_GROUP = 4
# A table has room for twice the cells that a group aims at. Any more share their logits.
CELLS = 512
RATE = 0.9
# AdaGrad's sums start here, and stop here.
FIRST_SQUARES, MOST_SQUARES = 4.0, 1000.0
NEGLIGIBLE = 1e-3
# What a missing value adds to a cell's number: more than any present ones can.
_ABSENT = 8 * CELLS

Singles = NDArray[np.float32]
Offsets = NDArray[np.uint16]


class Groups(Term):
    name = "groups"
    ranges: ClassVar[dict[str, Ranges]] = {"logits": (-1e6, 1e6), "squares": (0.0, MOST_SQUARES)}

    def __init__(self, space: Space, classes: int, seed: tuple[int, int]) -> None:
        super().__init__(space, classes, seed)
        count = min(GROUPS, ALL_GROUPS // classes)
        self._lay_out(*_draw(space, count, np.random.default_rng(seed)))
        # The last row is never learned. It is the cell of every group that lacks a value.
        shape = count * CELLS + 1, classes
        self.state = {name: np.zeros(shape, np.float32) for name in self.ranges}

    def update(self, block: Block) -> None:
        at = block.points.levels, block.classes, block.importances, block.logits
        logits, squares = self.state.values()
        _update(self._offsets, logits, squares, *at, RATE / math.sqrt(len(self.bins)))

    def fade(self, factor: float, reserve: float) -> None:
        for array in self.state.values():
            array *= factor

    def fit(self, prior: Floats) -> None:
        """The logits are the evidence."""

    def add_evidence(self, points: Points, weight: float, logits: Floats) -> None:
        _add_logits(self._offsets, self.state["logits"], points.levels, weight, logits)

    def attribute(self, points: Points, first: Ints, second: Ints) -> Floats:
        """A group's logit is split evenly among its features."""
        members = self.bins > 0
        by_group = _contrasts(self._offsets, self.state["logits"], points.levels, first, second)
        return np.asarray(by_group @ (members / members.sum(axis=1, keepdims=True)))

    def arrays(self) -> Arrays:
        return super().arrays() | {"groups.bins": self.bins, "groups.shifts": self._shifts}

    def restore(self, reader: Reader) -> None:
        super().restore(reader)
        bins = reader.take("groups.bins", float, *self.bins.shape, within=(0.0, KNOTS))
        sizes = (bins > 0).sum(axis=1)
        require(((sizes > 0) & (sizes <= LARGEST_GROUP)).all(), "a group has an impossible size")
        self._lay_out(bins, reader.take("groups.shifts", float, *bins.shape, within=(0.0, 1.0)))

    def _lay_out(self, bins: Floats, shifts: Floats) -> None:
        """Work out what each level of each feature adds to the number of each group's cell."""
        self.bins, self._shifts = bins, shifts
        coordinates = np.clip(self.space.coordinates, -SPAN, SPAN) / SPAN
        self._offsets = np.zeros((bins.shape[1], MISSING + 1, len(bins)), np.uint16)
        strides = np.ones(len(bins), np.int64)
        for feature, sizes in enumerate(bins.T):
            if feature < len(coordinates):
                cuts = np.floor(np.outer(coordinates[feature], sizes) + shifts[:, feature])
                digits = np.cumsum(np.diff(cuts, axis=0, prepend=cuts[:1]) > 0, axis=0)
            else:
                digits = np.minimum(np.arange(KNOTS)[:, None], sizes.astype(np.int64))
            self._offsets[feature, :MISSING] = digits * strides % CELLS
            self._offsets[feature, MISSING] = _ABSENT * (sizes > 0)
            # An odd stride reaches every cell of the table, where an even one soon repeats.
            strides = strides * (digits[OTHER] + 1) | 1


def _draw(space: Space, count: int, random: np.random.Generator) -> tuple[Floats, Floats]:
    """By group and feature, the number of bins (0 outside the group) and their offset."""
    numeric, shape = len(space.coordinates), (4 * count, len(space.features))
    categories = np.isfinite(space.knots).sum(axis=1)
    categories[:numeric] = 1
    # The first to finish an exponential race. Some groups heed relevance, and some hardly.
    rates = space.relevance ** (random.random((shape[0], 1)) / 2)
    orders = np.argsort(-np.log1p(-random.random(shape)) / rates, axis=1)
    bins = np.zeros(shape)
    for group, (order, draws) in enumerate(zip(orders, random.random((len(bins), 2)), strict=True)):
        members = order[: 2 + int(draws[0] * (LARGEST_GROUP - 1))]
        while len(members) > 2 and categories[members].prod() > CELLS / 2:
            members = members[:-1]
        cells = CELLS / 2 / 8 ** draws[1] / categories[members].prod()
        width = max(cells ** (1 / max((members < numeric).sum(), 1)), 2.0)
        bins[group, members] = np.where(members < numeric, min(width, KNOTS), categories[members])
    # Groups of categories alone can come out the same, and a repeat adds nothing.
    is_repeat = np.ones(len(bins), np.bool_)
    is_repeat[np.unique(bins, axis=0, return_index=True)[1]] = False
    bins = bins[np.argsort(is_repeat, kind="stable")[:count]]
    return bins, random.random(bins.shape) * (bins > 0)


@inlined
def _find_cells(offsets: Offsets, levels: Levels, sums: Offsets, cells: NDArray[Any]) -> None:
    groups = len(cells)
    for group in range(groups):
        sums[group] = 0
    for feature in range(len(levels)):
        own = offsets[feature, levels[feature]]
        for group in range(groups):
            sums[group] += own[group]
    for group in range(groups):
        cell = group * CELLS + (sums[group] & (CELLS - 1))
        cells[group] = cell if sums[group] < _ABSENT else groups * CELLS


@vectorised
def _sum(table: Singles, cells: NDArray[Any], label: int) -> float:
    total = 0.0
    for group in range(len(cells)):
        total += table[cells[group], label]
    return total


@kernel
def _add_logits(offsets: Offsets, table: Singles, rows: Levels, weight: float, out: Floats) -> None:
    sums, cells = np.empty(offsets.shape[2], np.uint16), np.empty(offsets.shape[2], np.uint32)
    for row in range(len(rows)):
        _find_cells(offsets, rows[row], sums, cells)
        for label in range(out.shape[1]):
            out[row, label] += weight * _sum(table, cells, label)


@kernel
def _contrasts(offsets: Offsets, table: Singles, rows: Levels, first: Ints, second: Ints) -> Floats:
    sums, cells = np.empty(offsets.shape[2], np.uint16), np.empty(offsets.shape[2], np.uint32)
    out = np.empty((len(rows), len(cells)))
    for row in range(len(rows)):
        _find_cells(offsets, rows[row], sums, cells)
        for group, cell in enumerate(cells):
            out[row, group] = table[cell, first[row]] - table[cell, second[row]]
    return out


@kernel
def _update(
    offsets: Offsets,
    table: Singles,
    squares: Singles,
    rows: Levels,
    classes: Ints,
    importances: Floats,
    others: Floats,
    rate: float,
) -> None:
    sums, cells = np.empty(offsets.shape[2], np.uint16), np.empty(offsets.shape[2], np.uint32)
    odds = np.empty(table.shape[1])
    for row, truth in enumerate(classes):
        _find_cells(offsets, rows[row], sums, cells)
        top, total = -math.inf, 0.0
        for label in range(len(odds)):
            odds[label] = others[row, label] + _sum(table, cells, label)
            top = max(top, odds[label])
        for label in range(len(odds)):
            odds[label] = math.exp(odds[label] - top)
            total += odds[label]
        for label in range(len(odds)):
            error = importances[row] * (odds[label] / total - (label == truth))
            if abs(error) > NEGLIGIBLE:
                _nudge(table, squares, cells, label, np.float32(error), np.float32(rate))


@helper
def _nudge(
    table: Singles, squares: Singles, cells: NDArray[Any], label: int, error: Any, rate: Any
) -> None:
    """In single precision throughout, in which a root and a quotient take half the time."""
    for cell in cells:
        if cell < len(table) - 1:
            summed = squares[cell, label] + error * error
            table[cell, label] -= rate * error / np.sqrt(np.float32(FIRST_SQUARES) + summed)
            squares[cell, label] = min(summed, np.float32(MOST_SQUARES))
