"""Tables over small groups of features, which learn what the other terms get wrong.

A group cuts two to four features into bins, and has a logit for each cell and class. Groups are
drawn at random, with the relevant features more often, and each has bins of its own width and
offset. Their sum is therefore much finer than any one table (Albus, 1975). The logits learn by
AdaGrad. A group says nothing about an event that lacks one of its features.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb.jit import Floats, Ints, inlined, loop
from streamnb.lanes import QUAD, Lanes, in_double, lanes, padded, quads, softmax
from streamnb.model.file.storage import ArrayReader, Arrays, Stored, blank, named, require
from streamnb.model.joint.space import KNOTS, MISSING, OTHER, SPAN, Levels, Points, Space
from streamnb.model.joint.term import Block, JointTerm
from streamnb.model.replacements import to_errors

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
Numbers = NDArray[np.uint16]


class Logits(NamedTuple):
    """All groups' tables, end to end. A group that lacks a value reads the last cell, always 0."""

    logits: Annotated[Singles, Stored(np.float32, "cells", "classes", within=(-1e6, 1e6))]
    squares: Annotated[Singles, Stored(np.float32, "cells", "classes", within=(0, MOST_SQUARES))]


class Cuts(NamedTuple):
    """The number of bins, which is 0 outside the group, and their offset."""

    bins: Annotated[Floats, Stored(float, "groups", "features", within=(0.0, KNOTS))]
    shifts: Annotated[Floats, Stored(float, "groups", "features", within=(0.0, 1.0))]


class Groups(JointTerm):
    """The joint term that sums the groups' tables. In memory its classes are padded to quads."""

    name = "groups"
    state: Logits

    def __init__(self, space: Space, classes: int, seed: tuple[int, int]) -> None:
        self._space, count = space, min(GROUPS, ALL_GROUPS // classes)
        self._lay_out(_draw(space, count, np.random.default_rng(seed)))
        self.sizes = {"groups": count, "features": len(space.features), "cells": count * CELLS + 1}
        self.state = blank(Logits, **self.sizes, classes=1)
        self.select(np.full(classes, -1))

    def update(self, block: Block) -> None:
        cells, rate = self._cells(block.points.levels), RATE / math.sqrt(len(self.cuts.bins))
        width = block.logits.shape[1]
        _update(self.state, cells, block, rate, np.empty(width), np.empty(width, np.float32))

    def leave_out_times(self) -> None:
        """Take times out of every group that has other features. If any had one, start afresh.

        Where real labels come in batches, the provisional ones between them have other times of
        day. The groups would learn that at once, and it is no use in scoring.
        """
        features = self._space.periods > 0
        has_others = self.cuts.bins[:, ~features].any(axis=1, keepdims=True)
        if self.cuts.bins[gone := features & has_others].any():
            self._lay_out(Cuts(*(np.where(gone, 0.0, own) for own in self.cuts)))
            self.fade(0.0, 0.0)

    def fade(self, factor: float, reserve: float) -> None:
        for array in self.state:
            array *= factor

    def add_evidence(self, points: Points, weight: float, logits: Floats) -> None:
        _add_logits(self.state.logits, self._cells(points.levels), weight, logits)

    def attribute(self, points: Points, first: Ints, second: Ints) -> Floats:
        """A group's logit is split evenly among its features."""
        table, members = self.state.logits, self.cuts.bins > 0
        starts = self._cells(points.levels)[:, : len(members)] * np.int64(table.shape[1])
        by_group = table.take(starts + first[:, None]) - table.take(starts + second[:, None])
        return np.asarray(by_group @ (members / members.sum(axis=1, keepdims=True)))

    def select(self, classes: Ints) -> None:
        super().select(np.append(classes, np.full(padded(len(classes)) - len(classes), -1)))
        self.sizes["classes"] = len(classes)

    def arrays(self) -> Arrays:
        cut = {name: own[:, : self.sizes["classes"]] for name, own in super().arrays().items()}
        return cut | named(self.name, self.cuts)

    def restore(self, reader: ArrayReader) -> None:
        super().restore(reader)
        self.select(np.arange(self.sizes["classes"]))
        self._lay_out(cuts := reader.read(Cuts, self.name, **self.sizes))
        sizes = (cuts.bins > 0).sum(axis=1)
        require(((sizes > 0) & (sizes <= LARGEST_GROUP)).all(), "a group has an impossible size")

    def _cells(self, levels: Levels) -> Numbers:
        """By event and group. Groups beyond those in use, up to a whole quad, get the last cell."""
        cells = np.empty((len(levels), GROUPS), np.uint16)
        _find_cells(self.offsets, levels, len(self.state.logits) - 1, cells)
        return cells

    def _lay_out(self, cuts: Cuts) -> None:
        """Work out what each level of each feature adds to the number of each group's cell."""
        self.cuts, (count, features) = cuts, cuts.bins.shape
        coordinates = np.clip(self._space.coordinates, -SPAN, SPAN) / SPAN
        self.offsets = np.zeros((features, MISSING + 1, GROUPS), np.uint16)
        strides = np.ones(count, np.int64)
        for feature, sizes in enumerate(cuts.bins.T):
            own = np.flatnonzero(sizes)
            if feature < len(coordinates):
                scaled = np.outer(coordinates[feature], sizes[own])
                bins = np.floor(scaled + cuts.shifts[own, feature])
                digits = np.cumsum(np.diff(bins, axis=0, prepend=bins[:1]) > 0, axis=0)
            else:
                digits = np.minimum(np.arange(KNOTS)[:, None], sizes[own].astype(np.int64))
            self.offsets[feature][:MISSING, own] = digits * strides[own] % CELLS
            self.offsets[feature, MISSING, own] = _ABSENT
            # An odd stride reaches every cell of the table, where an even one soon repeats.
            strides[own] = strides[own] * (digits[OTHER] + 1) | 1


def _draw(space: Space, count: int, random: np.random.Generator) -> Cuts:
    numeric, shape = len(space.coordinates), (4 * count, len(space.features))
    categories = np.isfinite(space.knots).sum(axis=1)
    categories[:numeric] = 1
    # Weighted sampling by an exponential race. Each group gives relevance a random power.
    rates = space.relevance ** (random.random((shape[0], 1)) / 2)
    members = np.argsort(-np.log1p(-random.random(shape)) / rates, axis=1)[:, :LARGEST_GROUP]
    draws, places = random.random((shape[0], 2)), np.arange(members.shape[1])
    has_room = (places < 2) | (categories[members].cumprod(axis=1) <= CELLS / 2)
    is_in = has_room & (places <= 1 + draws[:, :1] * (LARGEST_GROUP - 1))
    cells = CELLS / 2 / 8 ** draws[:, 1] / categories[members].prod(axis=1, where=is_in)
    widths = np.clip(cells ** (1 / (is_in & (members < numeric)).sum(axis=1).clip(1)), 2.0, KNOTS)
    bins, sizes = np.zeros(shape), np.where(members < numeric, widths[:, None], categories[members])
    np.put_along_axis(bins, members, sizes * is_in, axis=1)
    # Groups of categories alone can come out the same, and a repeat adds nothing.
    firsts = {row.tobytes(): group for group, row in reversed(list(enumerate(bins)))}
    is_repeat = np.isin(np.arange(len(bins)), list(firsts.values()), invert=True)
    bins = bins[np.argsort(is_repeat, kind="stable")[:count]]
    return Cuts(bins, random.random(bins.shape) * (bins > 0))


@loop
def _find_cells(offsets: Numbers, levels: Levels, last: int, cells: Numbers) -> None:
    vectors, end = lanes(offsets, GROUPS), np.uint16(last)
    for row in range(len(levels)):
        sums = vectors[0, levels[row, 0]]
        for feature in range(1, len(vectors)):
            sums += vectors[feature, levels[row, feature]]
        lanes(cells, GROUPS)[row] = sums
        for group in range(GROUPS):
            cell = np.uint16(group * CELLS + (cells[row, group] & (CELLS - 1)))
            cells[row, group] = cell if (cells[row, group] < _ABSENT) & (cell < end) else end


@inlined
def _sum_of_four(table: Lanes, cells: Numbers, quad: int) -> Lanes:
    pair = table[cells[0], quad] + table[cells[1], quad]
    return in_double(pair + (table[cells[2], quad] + table[cells[3], quad]))


@loop
def _add_logits(logits: Singles, cells: Numbers, weight: float, out: Floats) -> None:
    table, sums = quads(logits), quads(out)
    for group in range(0, len(table) // CELLS, QUAD):  # A few tables at a time stay in cache.
        for row in range(len(cells)):
            own = cells[row, group:]
            sums[row, 0] += weight * _sum_of_four(table, own, 0)
            for quad in range(1, table.shape[1]):
                sums[row, quad] += weight * _sum_of_four(table, own, quad)


@loop
def _update(
    state: Logits, cells: Numbers, block: Block, rate: float, odds: Floats, errors: Singles
) -> None:
    table, summed, sums = quads(state.logits), quads(state.squares), quads(odds)
    groups, others, importances = len(table) // CELLS, block.logits, block.importances
    for row, truth in enumerate(block.classes):
        for quad in range(len(sums)):
            total = quads(others)[row, quad]
            for group in range(0, groups, QUAD):
                total += _sum_of_four(table, cells[row, group:], quad)
            sums[quad] = total
        softmax(sums, sums)
        to_errors(odds, truth, block.came)
        for quad, first in enumerate(range(0, len(odds), QUAD)):
            is_wrong = False
            for label in range(first, first + QUAD):
                error = importances[row] * odds[label]
                errors[label] = error if abs(error) > NEGLIGIBLE else 0.0
                is_wrong |= abs(error) > NEGLIGIBLE
            step = quads(errors)[quad]
            for group in range(groups if is_wrong else 0):
                cell = cells[row, group]
                if cell < len(table) - 1:
                    grown = summed[cell, quad] + step * step
                    table[cell, quad] -= rate * step / math.sqrt(FIRST_SQUARES + grown)
                    summed[cell, quad] = min(grown, MOST_SQUARES)
