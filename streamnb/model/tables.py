"""Scoring from lookup tables, which costs the same for every family and reservoir size.

A uniform grid over each feature's range names the piece in which each slot starts. Most pieces end
on the grid, so most values need no search. A row that meets a NaN piece is scored again, with the
exact term for that one value.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamnb._jit import Floats, Ints, Records, helper, loop
from streamnb.model.predictor import Predictor
from streamnb.model.tabulation import tabulate

SLOTS = 1024
# Rows that go through each feature's table together, while it is in cache.
ROWS = 128
AXIS = np.dtype([("origin", "f8"), ("scale", "f8"), ("last", "u8")])

Grid = NDArray[np.uint32]


class TablePredictor(Predictor):
    def __init__(self, exact: Predictor) -> None:
        super().__init__(exact.classes, exact.schema, exact.densities, exact.trust)
        features, left, coefficients = tabulate(exact)
        edges = np.searchsorted(features, np.arange(len(self.features) + 1))
        axes = np.zeros(len(self.features), AXIS)
        grid = np.empty((len(self.features), SLOTS), np.uint32)
        for feature in range(len(self.features)):
            knots = left[edges[feature] : edges[feature + 1]]
            pitch = 2.0 ** math.ceil(math.log2(max((knots[-1] - knots[0]) / (SLOTS - 2), 1e-300)))
            origin = math.floor(knots[0] / pitch) * pitch if len(knots) > 1 else 0.0
            axes[feature] = origin, 1.0 / pitch, edges[feature + 1] - 1
            slots = origin + pitch * np.arange(SLOTS)
            grid[feature] = edges[feature] + np.searchsorted(knots[1:], slots, "right")
            grid[feature, 0] = edges[feature]
        right = np.append(left[1:], np.inf)
        right[axes["last"]] = np.inf
        # One row per piece: its right and left ends, then three coefficients per class.
        pieces = np.column_stack([right, left, coefficients.reshape(len(left), -1)])
        self._tables = axes, grid, pieces

    def posteriors(self, rows: Floats) -> Floats:
        rows = self._checked(rows)
        out = np.empty((len(rows), len(self.classes)))
        if _score(*self._tables, self.bias, rows, out):
            missed = np.isnan(out[:, 0])
            out[missed] = super().posteriors(rows[missed])
        return out

    def terms(self, features: Ints, values: Floats) -> Floats:
        out = np.zeros((len(values), len(self.classes)))
        _look_up(*self._tables, features, values, out)
        missed = np.isnan(out[:, -1])
        if missed.any():
            out[missed] = super().terms(features[missed], values[missed])
        return out


@helper
def _search(pieces: Floats, piece: np.uint64, last: np.uint64, value: float) -> np.uint64:
    while piece < last:
        middle = (piece + last) >> np.uint64(1)
        if pieces[middle, 0] <= value:
            piece = middle + np.uint64(1)
        else:
            last = middle
    return piece


@helper
def _find(axes: Records, grid: Grid, pieces: Floats, feature: int, value: float) -> np.uint64:
    axis = axes[feature]
    slot = np.uint32(np.int32(min(max((value - axis.origin) * axis.scale, 0.0), SLOTS - 1.0)))
    piece = np.uint64(grid[feature, slot])
    if pieces[piece, 0] <= value:
        last = np.uint64(grid[feature, slot + 1]) if slot < SLOTS - 1 else axis.last
        piece = _search(pieces, piece, last, value)
    return piece


@loop
def _look_up(
    axes: Records, grid: Grid, pieces: Floats, features: Ints, values: Floats, out: Floats
) -> None:
    for point, value in enumerate(values):
        piece = pieces[_find(axes, grid, pieces, features[point], value)]
        d = value - piece[1]
        for label in range(1, out.shape[1]):
            at = 3 * label
            out[point, label] = piece[at - 1] + d * (piece[at] + d * piece[at + 1])


@loop
def _score(
    axes: Records, grid: Grid, pieces: Floats, bias: Floats, rows: Floats, out: Floats
) -> int:
    """Fill `out` with posteriors; returns how many rows came out NaN."""
    missed = 0
    for start in range(0, len(rows), ROWS):
        block, logits = rows[start : start + ROWS], out[start : start + ROWS]
        for row in range(len(block)):
            for label in range(len(bias)):
                logits[row, label] = bias[label]
        for feature in range(len(axes)):
            for row in range(len(block)):
                value = block[row, feature]
                if np.isnan(value):
                    continue
                piece = _find(axes, grid, pieces, feature, value)
                d = value - pieces[piece, 1]
                for label in range(len(bias) - 1):
                    at = 3 * label + 2
                    term = pieces[piece, at + 1] + d * pieces[piece, at + 2]
                    logits[row, label + 1] += pieces[piece, at] + d * term
        for row in range(len(block)):
            top, total = -math.inf, 0.0
            for label in range(len(bias)):
                top = max(top, logits[row, label])
            for label in range(len(bias)):
                logits[row, label] = math.exp(logits[row, label] - top)
                total += logits[row, label]
            scale = 1.0 / total
            for label in range(len(bias)):
                logits[row, label] *= scale
            missed += np.isnan(total)
    return missed
