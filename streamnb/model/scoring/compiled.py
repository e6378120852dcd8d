"""Scoring from lookup tables, which costs the same for every family and reservoir size.

A uniform grid over each feature's range names the piece in which each slot starts. Most pieces end
on the grid, so most values need no search. A row that meets a NaN piece is scored again, with the
exact term for that one value.

Rows are scored in blocks, one short pass after another, since each pass alone can use vector
instructions.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb._jit import Floats, Ints, helper, kernel, loop, vectorised
from streamnb.model.scoring.exact import Predictor
from streamnb.model.scoring.tabulation import tabulate

SLOTS = 4096
# Rows that go through each feature's table together, while it is in cache.
ROWS = 256
# A piece's columns. Three coefficients for each class but the first start at TERMS.
RIGHT, LEFT, TERMS = range(3)
# The piece of a missing value, which is all zeros.
MISSING = 0

Numbers = NDArray[np.uint32]


class Tables(NamedTuple):
    axes: Floats  # By feature: where its grid starts, and slots per unit.
    grid: Numbers  # By feature and slot; then the feature's last piece.
    pieces: Floats


class CompiledPredictor(Predictor):
    def __init__(self, exact: Predictor) -> None:
        super().__init__(exact.classes, exact.schema, exact.densities, exact.weights)
        self.tables = _indexed(exact)

    def posteriors(self, rows: Floats) -> Floats:
        rows = self._checked(rows)
        out = self.joint.logits(rows) if self.joint else np.zeros((len(rows), len(self.classes)))
        if _score(*self.tables, self.bias, rows, out):
            missed = np.isnan(out[:, 0])
            out[missed] = super().posteriors(rows[missed])
        return out

    def terms(self, features: Ints, values: Floats) -> Floats:
        out = np.zeros((len(values), len(self.classes)))
        _look_up(*self.tables, features, values, out)
        missed = np.isnan(out[:, -1])
        if missed.any():
            out[missed] = super().terms(features[missed], values[missed])
        return out


def _indexed(exact: Predictor) -> Tables:
    features, left, coefficients = tabulate(exact)
    count = len(exact.features)
    edges = np.searchsorted(features, np.arange(count + 1))
    axes, grid = np.empty((count, 2)), np.empty((count, SLOTS + 1), np.uint32)
    for feature in range(count):
        knots, first = left[edges[feature] : edges[feature + 1]], edges[feature] + 1
        pitch = 2.0 ** math.ceil(math.log2(max((knots[-1] - knots[0]) / (SLOTS - 2), 1e-150)))
        origin = math.floor(knots[0] / pitch) * pitch
        axes[feature] = origin, 1.0 / pitch
        slots = origin + pitch * np.arange(SLOTS + 1)
        slots[0], slots[-1] = -np.inf, np.inf
        grid[feature] = first + np.searchsorted(knots[1:], slots, "right")
    pieces = np.zeros((len(left) + 1, TERMS + coefficients[0].size))
    pieces[1:, LEFT], pieces[1:-1, RIGHT] = left, left[1:]
    pieces[grid[:, -1], RIGHT] = np.inf
    pieces[1:, TERMS:] = coefficients.reshape(len(left), -1)
    return Tables(axes, grid, pieces)


@helper
def _slot(value: float, origin: float, scale: float) -> np.uint32:
    slot = (value - origin) * scale
    slot = slot if slot > 0.0 else 0.0  # NaN goes here too.
    return np.uint32(np.int32(slot if slot < SLOTS - 1.0 else SLOTS - 1.0))


@helper
def _search(slots: Numbers, pieces: Floats, slot: np.uint32, value: float) -> np.uint64:
    piece, last = np.uint64(slots[slot]), np.uint64(slots[slot + 1])
    while piece < last:
        middle = (piece + last) >> np.uint64(1)
        if pieces[middle, RIGHT] <= value:
            piece = middle + np.uint64(1)
        else:
            last = middle
    return piece


@loop
def _look_up(
    axes: Floats, grid: Numbers, pieces: Floats, features: Ints, values: Floats, out: Floats
) -> None:
    for point, feature in enumerate(features):
        slot = _slot(values[point], axes[feature, 0], axes[feature, 1])
        piece = pieces[_search(grid[feature], pieces, slot, values[point])]
        d = values[point] - piece[LEFT]
        for label in range(out.shape[1] - 1):
            at = TERMS + 3 * label
            out[point, label + 1] = piece[at] + d * (piece[at + 1] + d * piece[at + 2])


@helper
def _locate(axis: Floats, slots: Numbers, pieces: Floats, values: Floats, found: Numbers) -> bool:
    """Put each value's piece in `found`, and replace the value by its distance into that piece.

    Returns whether any value is present.
    """
    origin, scale, missing = axis[0], axis[1], 0
    for row in range(len(values)):
        found[row] = _slot(values[row], origin, scale)
    for row in range(len(values)):
        value, piece = values[row], np.uint64(slots[found[row]])
        if not value < pieces[piece, RIGHT]:
            if np.isnan(value):
                value, piece = 0.0, np.uint64(MISSING)
                missing += 1
            else:
                piece = _search(slots, pieces, found[row], value)
        found[row], values[row] = piece, value - pieces[piece, LEFT]
    return missing < len(values)


@vectorised
def _add_terms(pieces: Floats, found: Numbers, distances: Floats, logits: Floats) -> None:
    for label in range(len(logits) - 1):
        at, sums = TERMS + 3 * label, logits[label + 1]
        c0, c1, c2 = np.uint64(at), np.uint64(at + 1), np.uint64(at + 2)
        for row in range(len(distances)):
            piece, d = found[row], distances[row]
            sums[row] += pieces[piece, c0] + d * (pieces[piece, c1] + d * pieces[piece, c2])


@vectorised
def _exponentiate(logits: Floats, tops: Floats) -> None:
    for row in range(len(tops)):
        # The library's exp cannot be vectorised: take a series for exp(t / 4096), and square it.
        gap = logits[row] - tops[row]
        t = gap * (1.0 / 4096.0)
        e = 1 / 24 + t * (1 / 120 + t * (1 / 720 + t * (1 / 5040)))
        e = 0.0 if gap < -700.0 else 1.0 + t * (1.0 + t * (1 / 2 + t * (1 / 6 + t * e)))
        for _ in range(12):
            e *= e
        logits[row] = e


@helper
def _normalise(logits: Floats, work: Floats, out: Floats) -> int:
    """From logits by class and row to posteriors by row and class; returns the NaN rows' number."""
    for row in range(len(work)):
        work[row] = logits[0, row]
    for label in range(1, len(logits)):
        for row in range(len(work)):
            work[row] = logits[label, row] if logits[label, row] > work[row] else work[row]
    for label in range(len(logits)):
        _exponentiate(logits[label], work)
    for row in range(len(work)):
        work[row] = 0.0
    for label in range(len(logits)):
        for row in range(len(work)):
            work[row] += logits[label, row]
    missed = 0
    for row in range(len(work)):
        work[row] = 1.0 / work[row]
        missed += np.isnan(work[row])
    for label in range(len(logits)):
        for row in range(len(work)):
            out[row, label] = logits[label, row] * work[row]
    return missed


@kernel
def _score(
    axes: Floats, grid: Numbers, pieces: Floats, bias: Floats, rows: Floats, out: Floats
) -> int:
    """Turn the joint terms' logits in `out` into posteriors; returns how many rows are NaN."""
    size, missed = min(len(rows), ROWS), 0
    logits, scratch = np.empty((len(bias), size)), np.empty(size)
    found = np.empty(size, np.uint32)
    for start in range(0, len(rows), ROWS):
        block = rows[start : start + ROWS]
        values = scratch[: len(block)]
        for label in range(len(bias)):
            for row in range(len(block)):
                logits[label, row] = bias[label] + out[start + row, label]
        for feature in range(len(axes)):
            for row in range(len(block)):
                values[row] = block[row, feature]
            if _locate(axes[feature], grid[feature], pieces, values, found):
                _add_terms(pieces, found, values, logits)
        missed += _normalise(logits, values, out[start : start + ROWS])
    return missed
