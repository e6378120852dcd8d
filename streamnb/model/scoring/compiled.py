"""Scoring from lookup tables, which costs the same for every family and reservoir size.

Each feature's term of the logit is approximated by quadratic pieces. They start out as fine as the
narrowest bump near them, so that no spike falls between samples, and break where a compact kernel
does. Each is fitted through three exact values, checked at two more, and halved until it fits. One
that never does is left NaN, as are the least frequent features if there is no room for all. A row
that meets such a piece is scored again, with the exact term for that one value.

Posteriors depend only on differences between classes, so the first class's term is subtracted.
"""

import math
from collections.abc import Iterator
from typing import Self

import numpy as np

from streamnb.jit import Floats, Ints, Reals, kernel, loop
from streamnb.lanes import in_double, padded, quads, softmax
from streamnb.model.bins import Bins, indexed, locate
from streamnb.model.densities.statistics import Densities
from streamnb.model.scoring.exact import BLOCK, Predictor

# The rows whose logits are worked out together have about this many, which stay in cache.
LOGITS = 2**13
# Rows that go through each feature's table together.
_ROWS = 256
# The error allowed in the log-odds of a whole event. A posterior's is at most a quarter of it, but
# may be all of it where posteriors are corrected for replaced labels.
TOLERANCE = 2e-3
MOST_HALVINGS = 24
# Beside a larger term, as only the textbook classifier has, rounding would swallow the others.
LARGEST_TERM = 1e10
# Smooth densities need fewer pieces than this, even with hundreds of classes.
PIECES = 768
TABLE_BYTES = 256 * 2**20
# A piece is sampled this far inside its ends, which may lie on a step.
INSET = 1e-7
# By whether evidence is bounded. Then single precision loses nothing that matters.
_PRECISION = {True: "f4", False: "f8"}
# By piece: its feature, its left end, and c0, c1 and c2 for each class after the first. The term is
# c0 + c1·d + c2·d², where d goes from 0 to 1 at the next piece.
Pieces = tuple[Ints, Floats, Reals]


class CompiledPredictor(Predictor):
    def __init__(self, exact: Predictor) -> None:
        vars(self).update(vars(exact))
        self.joint = exact.joint and exact.joint.in_single_precision()
        is_tabled, count = exact.densities.informative, len(self.classes)
        self._places = np.where(is_tabled, np.cumsum(is_tabled) - 1, -1)  # By column, its table.
        with np.errstate(all="ignore"):
            parts = list(_tabulate(exact))
        tables = self._places[np.concatenate([np.zeros(0, int), *(it[0] for it in parts)])]
        left = np.concatenate([np.zeros(0), *(it[1] for it in parts)])
        order = np.lexsort((left, tables))
        by_table = np.split(left[order], np.cumsum(np.bincount(tables)))[:-1]
        self.bins = indexed([np.append(own, np.inf) for own in by_table])
        knots, shape = np.argsort(order) + tables, (len(self.bins.knots), 3, padded(count))
        self.coefficients = np.zeros(shape, _PRECISION[exact.densities.bounded])
        while parts:  # Each is let go once it is copied.
            *_, own = parts.pop()
            own[~np.isfinite(own).all(axis=(1, 2))] = np.nan
            knots, places = np.split(knots, [len(knots) - len(own)])
            self.coefficients[places, :, 1:count] = own
        self._padded_bias = np.append(self.bias, np.full(padded(count) - count, -np.inf))

    def narrowed(self, numbers: Ints) -> Self:
        narrow = super().narrowed(numbers)
        narrow._places = self._places[narrow.numbers]
        return narrow

    def raw_posteriors(self, rows: Floats) -> Floats:
        rows, bias = self._checked(rows), self._padded_bias
        out, step = np.empty((len(rows), len(self.classes))), max(LOGITS // len(bias), 64)
        for start in range(0, len(rows), step):
            some, found = rows[start : start + step], out[start : start + step]
            shape = len(some), len(bias)
            sums = self.joint.logits(some, in_quads=True) if self.joint else np.zeros(shape)
            _look_up(self.bins, self.coefficients, self._places, some, sums[None])
            if _normalise(some, self.presence, bias, sums, found):
                missed = np.isnan(found[:, 0])
                found[missed] = super().raw_posteriors(some[missed])
        return out

    def terms_by_row(self, rows: Floats) -> Floats:
        out = np.zeros((rows.shape[1], len(rows), len(self._padded_bias)))
        _look_up(self.bins, self.coefficients, self._places, self._checked(rows), out)
        terms = out.transpose(1, 0, 2)[..., : len(self.classes)]
        if (missed := np.isnan(terms[..., -1])).any():
            terms[missed] = self.terms(np.nonzero(missed)[1].copy(), rows[missed])
        return terms


def rooms(densities: Densities) -> Ints:
    """The most pieces that each feature may have; 0 if it says nothing or is scored exactly."""
    points = np.append(np.diff(densities.sample.starts), 0)[densities.index].sum(axis=1)
    # A compact kernel has two edges for each support point.
    needs = (PIECES + 3 * points * (densities.options.kernel != "gaussian")) * densities.informative
    for feature in np.flatnonzero(densities.informative & densities.families.discrete).tolist():
        needs[feature] = 2 * len(densities.categories(feature)[0]) + 1
    size = 16 + 3 * np.dtype(_PRECISION[densities.bounded]).itemsize * padded(len(densities.prior))
    left = budget = TABLE_BYTES // size
    for feature in np.lexsort((needs, -densities.spreads["seen"])).tolist():
        needs[feature] *= needs[feature] <= left
        left -= needs[feature]
    return np.asarray(needs * budget // max(needs.sum(), 1))


def _tabulate(exact: Predictor) -> Iterator[Pieces]:
    """The informative features' pieces. Each feature's first also covers all below it."""
    densities, room = exact.densities, rooms(exact.densities)
    pending: dict[int, Floats] = {}
    for feature in np.flatnonzero(densities.informative).tolist():
        left, heights = np.zeros(1), np.full((1, len(exact.classes) - 1), np.nan)
        if room[feature] and densities.families.discrete[feature]:
            # Codes are whole numbers, so the half after each stands for every unknown one.
            codes, _ = densities.categories(feature)
            left = np.concatenate([codes, codes + 0.5, [-1.0]])
            heights = _differences(exact, np.full(len(codes), feature), codes)
        elif room[feature] and len(knots := densities.knots(feature)) <= room[feature]:
            # Beyond its fences a term is level, except in the textbook classifier.
            pending[feature], left = knots, np.array([np.nextafter(knots[0], -np.inf), knots[-1]])
            heights = _differences(exact, np.full(2, feature), left)
            heights *= 1.0 if densities.bounded else np.nan
        level = np.zeros((len(left), 3, heights.shape[1]), _PRECISION[densities.bounded])
        level[: len(heights), 0] = heights
        yield np.full(len(left), feature), left, level
        # Features are refined together to share the calls, but few enough to bound memory.
        if sum(map(len, pending.values())) * len(exact.classes) > BLOCK:
            yield from _refine(exact, pending, room)
            pending = {}
    if pending:
        yield from _refine(exact, pending, room)


def _differences(exact: Predictor, features: Ints, values: Floats) -> Floats:
    out = np.empty((len(values), len(exact.classes) - 1))
    step = max(BLOCK // len(exact.classes), 1)
    for start in range(0, len(values), step):
        terms = exact.terms(features[start : start + step], values[start : start + step])
        out[start : start + step] = terms[:, 1:] - terms[:, :1]
    out[np.abs(out) > LARGEST_TERM] = np.nan
    return out


def _refine(exact: Predictor, knots: dict[int, Floats], room: Ints) -> Iterator[Pieces]:
    tolerance = TOLERANCE / math.sqrt(exact.densities.breadth) / (4 if exact.correction.size else 1)
    features = np.repeat(list(knots), [len(some) - 1 for some in knots.values()])
    left = np.concatenate([some[:-1] for some in knots.values()])
    width = np.concatenate([np.diff(some) for some in knots.values()])
    used = np.bincount(features, minlength=len(exact.features))

    def sample(*shares: float) -> Floats:
        values = (left[:, None] + width[:, None] * shares).ravel()
        found = _differences(exact, np.repeat(features, len(shares)), values)
        return found.reshape(len(left), len(shares), -1).transpose(1, 0, 2)

    start, middle, end = sample(INSET, 0.5, 1 - INSET)
    for halvings in range(MOST_HALVINGS + 1):
        early, late = sample(0.25, 0.75)
        slope, bend = 4 * middle - 3 * start - end, 2 * (start + end) - 4 * middle
        fitted = start + slope / 4 + bend / 16, start + slope * 3 / 4 + bend * 9 / 16
        errors = np.subtract(fitted, (early, late))
        error = (errors.max(axis=2, initial=0.0) - errors.min(axis=2, initial=0.0)).max(axis=0)
        fits = error <= tolerance
        # A piece with no term at its middle will not mend; nor one that floats cannot halve.
        halve = ~fits & np.isfinite(middle).all(axis=1) & (left + width / 8 > left)
        used += np.bincount(features[halve], minlength=len(used))
        halve &= (used[features] <= room[features]) & (halvings < MOST_HALVINGS)

        coefficients = np.stack([start, slope, bend], 1, dtype=_PRECISION[exact.densities.bounded])
        coefficients[~fits] = np.nan
        yield features[~halve], left[~halve], coefficients[~halve]
        if not halve.any():
            return
        features, width = np.tile(features[halve], 2), np.tile(width[halve] / 2, 2)
        left = np.concatenate([left[halve], left[halve] + width[: halve.sum()]])
        halves = (start, middle), (early, late), (middle, end)
        start, middle, end = (np.concatenate([a[halve], b[halve]]) for a, b in halves)


@kernel
def _look_up(bins: Bins, terms: Reals, tables: Ints, rows: Floats, out: Floats) -> None:
    """Add the terms to `out`, by feature, row and class. If it has one feature, that gets all."""
    own, room, found = quads(terms), np.empty(_ROWS), np.empty(_ROWS, np.uint32)
    for start in range(0, len(rows), _ROWS):
        some = rows[start : start + _ROWS]
        along = room[: len(some)]
        for feature, table in enumerate(tables):
            if table < 0:
                continue
            for row in range(len(some)):
                along[row] = some[row, feature]
            locate(bins, table, along, found)
            sums = quads(out)[min(feature, len(out) - 1)][start:]
            for q in range(sums.shape[1]):
                for row in range(len(along)):
                    knot, d = found[row], along[row]
                    if not np.isnan(d):
                        term = own[knot, 0, q] + d * (own[knot, 1, q] + d * own[knot, 2, q])
                        sums[row, q] += in_double(term)


@loop
def _normalise(rows: Floats, presence: Floats, bias: Floats, logits: Floats, out: Floats) -> bool:
    """Add the rest to `logits`, and put the posteriors in `out`; returns whether any is NaN."""
    sums, missed = quads(logits), False
    for row in range(len(rows)):
        for feature, added in enumerate(presence):
            for label in range(0 if np.isnan(rows[row, feature]) else len(added)):
                logits[row, label] += added[label]
        for quad in range(sums.shape[1]):
            sums[row, quad] += quads(bias)[quad]
    for row in range(len(rows)):  # In a loop of its own, the rows' long chains of work overlap.
        softmax(sums[row], sums[row])
    for label in range(out.shape[1]):
        for row in range(len(rows)):
            out[row, label] = logits[row, label]
            missed |= np.isnan(out[row, label])
    return missed
