"""How unusual an event is, as a share of the recent labelled events that were less so.

An event's distance from a class is a squared Mahalanobis distance. The covariance term gives it for
the features that it reads. Every other number adds its squared standard score, and a category
twice its log improbability. Each counts less what is typical, so that a missing one changes
nothing. The event is as unusual as its least distance to any class.

The recent events have been learned, so each one's own part in its class is first taken out.
Otherwise new events would seem more unusual than they are.
"""

from functools import cached_property, partial

import numpy as np

from streamnb.jit import Flags, Floats, Ints, loop
from streamnb.model.densities.density import CellSummaries
from streamnb.model.joint.densities import Covariance
from streamnb.model.samples import EventBuffer
from streamnb.model.scoring.exact import Predictor
from streamnb.model.state import State
from streamnb.model.weights.feature_weights import ESTABLISHED

# The covariance term's scale softens far values, so a squared score beyond this counts again.
FAR = 16.0
# A model of format 1 starts with no recent events. Until it has this many, its sample stands in.
FEWEST = 100
# An event is never taken to be more than this share of its class's variance.
MOST_LEVERAGE = 0.95


class Novelty:
    """An immutable snapshot. Any thread may use it."""

    def __init__(self, state: State, predictor: Predictor) -> None:
        statistics, calibration = state.statistics, state.calibration
        self._densities, self._numeric = predictor.densities, statistics.families.numeric
        numbers, self._blocks = predictor.densities.classes, partial(predictor.blocks, least=32)
        seen = statistics.tallies["seen"][numbers]
        self._candidates = np.flatnonzero(seen >= min(ESTABLISHED, seen.max()))
        self._covariance: Covariance | None = None
        if calibration and (space := calibration.joint.space):
            places, term = calibration.features.places[numbers], calibration.joint.terms[0]
            assert isinstance(term, Covariance)
            self._space, self._candidates = space, np.flatnonzero(places >= 0)
            prior = predictor.prior[self._candidates]
            self._covariance = term.snapshot(places[self._candidates], prior, np.float64)

        events: EventBuffer = state.recent
        if calibration and events.size < min(FEWEST, calibration.sample.size):
            events = calibration.sample
        slots = np.flatnonzero(events.slots.lengths[: events.size])
        columns = np.full(statistics.classes, -1)
        columns[numbers[self._candidates]] = np.arange(len(self._candidates))
        self._rows, self._own = events.matrix(slots), columns[events.slots.classes[slots]]
        # The covariance term has yet to learn the open block.
        pending = state.recent.latest(calibration.pending if calibration else 0)
        self._is_in_covariance = ~np.isin(slots, pending)

    def __call__(self, rows: Floats) -> Floats:
        """From 0 to 1 for each encoded row; NaN while the model holds no event to compare with."""
        if not len(self._reference):
            return np.full(len(rows), np.nan)
        distances = self._least_distances(rows, np.full(len(rows), -1), np.zeros(len(rows), bool))
        # Equal events are not less unusual, whatever rounding made of their distances.
        below = self._reference.searchsorted(distances - 1e-9 * (1 + np.abs(distances)))
        return np.asarray(below / len(self._reference))

    @cached_property
    def _reference(self) -> Floats:
        return np.sort(self._least_distances(self._rows, self._own, self._is_in_covariance))

    @cached_property
    def _typical_costs(self) -> Floats:
        """By feature, over the recent events that have a category of it; NaN if none has."""
        totals, counts = np.zeros((2, len(self._numeric)))
        for some in self._blocks(len(self._rows)):
            owners, features, costs = self._category_costs(self._rows[some], own := self._own[some])
            of_own = costs[np.arange(len(owners)), own[owners]]
            np.add.at(totals, features, np.where(own[owners] >= 0, of_own, costs.min(axis=1)))
            np.add.at(counts, features, 1.0)
        return np.asarray(totals / np.where(counts > 0, counts, np.nan))

    def _least_distances(self, rows: Floats, own: Ints, is_in_covariance: Flags) -> Floats:
        """`own` is each learned row's place among the candidates, and otherwise -1."""
        parts = ((rows[at].copy(), own[at], is_in_covariance[at]) for at in self._blocks(len(rows)))
        return np.concatenate([self._distances(*part).min(axis=1) for part in parts])

    def _distances(self, rows: Floats, own: Ints, is_in_covariance: Flags) -> Floats:
        """By row and candidate, less what a typical event would get for the values present."""
        out, read = np.zeros((len(rows), len(self._candidates))), np.zeros(rows.shape, bool)
        if covariance := self._covariance:
            space, learned = self._space, np.flatnonzero(is_in_covariance & (own >= 0))
            out, places = covariance.distances(space.locate(rows, space.features)), own[learned]
            leverage = out[learned, places] / (covariance.events + covariance.lean)[places]
            out[learned, places] /= 1.0 - np.minimum(leverage, MOST_LEVERAGE)
            read[:, space.features[: len(space.coordinates)]] = ~np.isnan(out[:, :1])
            out[np.isnan(out)] = 0.0
        if not self._numeric.all():
            owners, features, costs = self._category_costs(rows, own)
            np.add.at(out, owners, np.nan_to_num(costs - self._typical_costs[features, None]))
            rows[:, ~self._numeric] = np.nan
        _add_scores(self._densities.cells, self._candidates, rows, read, own, out)
        return out

    def _category_costs(self, rows: Floats, own: Ints) -> tuple[Ints, Ints, Floats]:
        """Each category's row and feature, and twice its log improbability by candidate."""
        owners, features = (axis.copy() for axis in np.nonzero(~np.isnan(rows) & ~self._numeric))
        densities, values, known = self._densities, rows[owners, features], own[owners] >= 0
        logs = densities.log_densities(features, values)
        logs[:, known] = densities.log_densities(features[known], values[known], left_out=True)
        logs = logs.sum(axis=0)[:, self._candidates]  # Each of their channels has a share of 1.
        # A class that never had the feature is as unlikely as the least likely that did.
        logs[densities.index[np.ix_(features, self._candidates)] < 0] = np.nan
        logs = np.where(np.isnan(logs), np.fmin.reduce(logs, axis=1)[:, None], logs)
        return owners, features, -2.0 * np.nan_to_num(logs, neginf=-1e3)


@loop
def _add_scores(
    cells: CellSummaries, candidates: Ints, rows: Floats, read: Flags, own: Ints, out: Floats
) -> None:
    normals = cells.normals
    for row in range(len(rows)):
        for feature, value in enumerate(rows[row]):
            spread = cells.spreads[feature]
            for place in range(0 if np.isnan(value) or spread.seen == 0 else len(candidates)):
                cell = cells.cell_of[feature, candidates[place]]
                mean = normals[cell].mean if cell >= 0 else spread.mean
                variance = normals[cell].variance if cell >= 0 else spread.variance
                squared = min((value - mean) ** 2 / variance, 1e100)
                if place == own[row] and cell >= 0:
                    squared /= 1.0 - min(squared / normals[cell].events, MOST_LEVERAGE)
                out[row, place] += (max(squared - FAR, 0.0) if read[row, feature] else squared) - 1
