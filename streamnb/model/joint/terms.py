"""All the joint terms together: when their space is chosen, and what they add to a logit.

The terms' statistics mean something only in one space, so a new space starts them afresh from the
replay buffer. That happens while the buffer is still filling, which loses little, and later only
when the buffer no longer resembles the sample that the space was chosen on.
"""

import copy
import math
from typing import Self

import numpy as np

from streamnb.jit import Floats, Ints
from streamnb.lanes import padded
from streamnb.model.densities.statistics import Statistics
from streamnb.model.file.storage import ArrayReader, Arrays, named, require
from streamnb.model.joint.densities import Covariance, Mixture
from streamnb.model.joint.groups import Groups
from streamnb.model.joint.space import KNOTS, Points, Space, relevance
from streamnb.model.joint.term import JointTerm
from streamnb.model.limits import MOST_EVENTS
from streamnb.model.samples import RESERVED, ReplayBuffer

TERMS: tuple[type[JointTerm], ...] = (Covariance, Mixture, Groups)
MOST_FEATURES = 32
ALL_COVARIANCES = 2**16  # Features squared, times classes.
# The events that a feature needs in the sample, and that the smaller classes need together.
FEWEST = 16
# The share of the sample that must have moved, beyond chance, for the space to be chosen again.
MOVED = 0.25
# The sample is looked at again when about a quarter of it is new, or after this many events.
LONGEST_UNCHECKED = 8192

_CHOICE = np.dtype([(name, "<i8") for name in ("events", "checked", "classes", "minority")])


class JointTerms:
    """The joint terms as they learn. Their classes are the frozen tables', in that order."""

    def __init__(self, statistics: Statistics, sample: ReplayBuffer) -> None:
        self._statistics, self._sample = statistics, sample
        self.space: Space | None = None
        self.terms: list[JointTerm] = []
        self._choice = np.zeros(1, _CHOICE)
        self._shares = np.zeros(0)  # Of each class in the sample, and then of each level.
        self._levels = np.zeros((0, KNOTS + 1))

    def choose_again(self, classes: Ints, horizon: float) -> bool:
        """If it is due, choose a space and make empty terms, which the caller must then seed."""
        events, choice, size = self._statistics.events, self._choice[0], self._sample.size
        labels = self._sample.slots.classes[:size]
        counts = np.bincount(labels, minlength=self._statistics.classes)[classes]
        minority = counts.sum() - counts.max()
        is_young = size < self._sample.capacity or choice["minority"] < RESERVED
        is_due = is_young and minority >= max(2 * choice["minority"], FEWEST)
        is_due |= len(classes) > 2 * choice["classes"] > 0
        interval = min(events / 4, horizon / 2, LONGEST_UNCHECKED)
        if not is_due and (minority < FEWEST or events < choice["checked"] + interval):
            return False
        choice["checked"] = events
        presence = self._sample.presence() / max(FEWEST, size // 32)
        candidates = np.flatnonzero((presence >= 1) & (self._statistics.arrivals["waits"] == 0))
        sample = self._sample.matrix(features=candidates)
        families = self._statistics.families
        periods = families.periods[candidates]
        np.mod(sample, periods, out=sample, where=periods > 0)
        varies = np.fmin.reduce(sample, axis=0) < np.fmax.reduce(sample, axis=0)
        candidates, sample = candidates[varies], sample[:, varies]
        # Features that have stopped coming must go: with many missing there is no covariance.
        kept = self.space if self.space and presence[self.space.features].min() > 0.25 else None
        is_due = is_due or kept is None or self._has_moved(kept)
        known = np.isin(candidates, self.space.features if self.space else [])
        if not is_due and known.all():
            return False

        discrete = families.discrete[candidates]
        scores = relevance(sample, labels, discrete) if len(candidates) else np.zeros(0)
        room = min(MOST_FEATURES, math.isqrt(ALL_COVARIANCES // len(classes)))
        best = np.argsort(-scores, kind="stable")[: min(room, np.count_nonzero(scores))]
        has_room = len(best) < room
        is_better = scores[known].sum() < (1 - MOVED) * scores[best].sum()
        if not (is_due or is_better or (has_room and not known[best].all())):
            return False
        self._choice[0] = events, events, len(classes), minority
        self.space, self.terms = None, []
        if len(best) > 1:
            space = Space.fit(sample[:, best], candidates[best], scores[best], families)
            self._start(space, len(classes))
            self._shares, self._levels = self._profile(space)
        return bool(self.terms)

    def select(self, places: Ints) -> None:
        """Keep these of the terms' classes, in this order. -1 stands for a new one."""
        if not len(places):
            self.space, self.terms, self._choice[0] = None, [], 0
        for term in self.terms:
            if places.tolist() != list(range(term.sizes["classes"])):
                term.select(places)

    def forget(self, feature: int) -> None:
        if self.space is not None and feature in self.space.features:
            self.space, self.terms, self._choice[0] = None, [], 0

    def arrays(self) -> Arrays:
        arrays: Arrays = {"joint.choice": self._choice, "joint.features": np.zeros(0, np.int64)}
        if self.space is None:
            return arrays
        arrays |= {"joint.features": self.space.features} | named("joint", self.space.scales)
        arrays |= {"joint.shares": self._shares, "joint.levels": self._levels}
        return arrays | {name: own for term in self.terms for name, own in term.arrays().items()}

    def restore(self, reader: ArrayReader, classes: int) -> None:
        ranges = dict.fromkeys(_CHOICE.names or (), (0, MOST_EVENTS))
        self._choice = reader.take("joint.choice", _CHOICE, 1, within=ranges)
        within = 0, self._statistics.features - 1
        features = reader.take("joint.features", np.int64, within=within)
        if not len(features):
            return
        fits = 1 < len(features) <= MOST_FEATURES and 1 < self._choice["classes"][0] <= classes
        require(fits, "the joint terms have an impossible size")
        self._start(Space.restore(reader, features, self._statistics.families), classes)
        self._shares = reader.take("joint.shares", float, within=(0.0, 1.0))
        require(len(self._shares) <= self._statistics.classes, "joint.shares is too long")
        self._levels = reader.take("joint.levels", float, len(features), KNOTS + 1, within=(0, 1))
        for term in self.terms:
            term.restore(reader)

    def _start(self, space: Space, classes: int) -> None:
        """Make empty terms. Their sizes and draws follow from the choice, which is stored."""
        events, _, chosen_for, _ = self._choice[0].item()
        self.space, seed = space, (self._statistics.options.seed, events)
        self.terms = [kind(space, chosen_for, seed) for kind in TERMS]
        self.select(np.full(classes, -1))

    def _profile(self, space: Space) -> tuple[Floats, Floats]:
        size = self._sample.size
        levels = space.locate(self._sample.matrix(features=space.features)).levels
        counts = np.array([np.bincount(own, minlength=KNOTS + 1) for own in levels.T])
        return np.bincount(self._sample.slots.classes[:size]) / size, counts / size

    def _has_moved(self, space: Space) -> bool:
        """By total variation between the classes, or Kolmogorov's distance between the levels."""
        shares, levels = self._profile(space)
        size = max(len(shares), len(self._shares))
        now, then = (np.pad(each, (0, size - len(each))) for each in (shares, self._shares))
        distances = np.abs(np.cumsum(levels - self._levels, axis=1)).max(axis=1)
        moved = max(np.abs(now - then).sum() / 2, np.average(distances, weights=space.relevance))
        return bool(moved > MOVED + 1 / math.sqrt(self._sample.size))


class JointPredictor:
    """An immutable copy of the terms that have any weight."""

    def __init__(self, joint: JointTerms, weights: Floats, places: Ints, prior: Floats) -> None:
        """`places` says where each of a predictor's classes is among the terms', or holds -1."""
        assert joint.space is not None
        self.space, self.columns = joint.space, joint.space.features
        self._count, self._covered = len(places), np.flatnonzero(places >= 0)
        self._ranks = (np.cumsum(places >= 0) - 1).clip(0) * (places >= 0)
        places = places[self._covered]
        self._prior, pairs = prior[places], zip(joint.terms, weights.tolist(), strict=True)
        self.terms = [(it.snapshot(places, self._prior, np.float64), w) for it, w in pairs if w]

    def in_single_precision(self) -> Self:
        """A copy that is twice as fast, and whose logits are off by about 1e-5."""
        twin, places = copy.copy(self), np.arange(len(self._prior))
        twin.terms = [(it.snapshot(places, self._prior, np.float32), w) for it, w in self.terms]
        return twin

    def logits(self, rows: Floats, *, in_quads: bool = False) -> Floats:
        """What the terms add, by row and class. They say nothing of a class too new to know."""
        sums = self._sum(self.space.locate(rows, self.columns), self.terms)
        return sums if in_quads else sums[:, : self._count]

    def divide(self, rows: Floats, first: Ints, second: Ints, shares: Floats) -> None:
        """Add the terms' log-odds of `first` over `second` to `shares`, by row and feature.

        A term's log-odds go to the features that favour the same class, in proportion.
        """
        points, every = self.space.locate(rows, self.columns), np.arange(len(rows))
        for term, weight in self.terms:
            logits = self._sum(points, [(term, weight)])
            odds = (logits[every, first] - logits[every, second])[:, None]
            parts = term.attribute(points, self._ranks[first], self._ranks[second])
            parts = np.maximum(parts * np.sign(odds), 1e-12) * (points.levels < KNOTS)
            shares[:, self.columns] += parts * (odds / parts.sum(axis=1, keepdims=True).clip(1e-12))

    def _sum(self, points: Points, terms: list[tuple[JointTerm, float]]) -> Floats:
        sums = np.zeros((len(points.levels), padded(len(self._covered))))
        for term, weight in terms:
            term.add_evidence(points, weight, sums)
        if len(self._covered) == self._count:
            return sums
        out = np.zeros((len(sums), padded(self._count)))
        out[:, self._covered] = sums[:, : len(self._covered)]
        return out
