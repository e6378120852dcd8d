"""Tests labelled events before they are learned, on versions that are already fitted.

The newest version gives the recent figures. Bad labels that come a few at a time hardly move them,
since the model soon agrees, so two of Page's (1954) cumulative sums watch as well. One adds up the
newest version's loss less the prior's, and sees a short spell of confident misses. The other holds
each rare class's labels against what a much older version expects, and sees them slowly go missing.
"""

from typing import Any

import numpy as np

from streamnb.evaluation.ranking import ranked_classes, rare_classes
from streamnb.evaluation.scores import columns_of, log_losses
from streamnb.jit import Flags, Floats, Ints
from streamnb.model.engine import Engine
from streamnb.model.input.columns import Column, DictionaryColumn, Events, take
from streamnb.model.input.encoding import apply_rule
from streamnb.model.scoring.compiled import CompiledPredictor
from streamnb.service.versions.quality import (
    HALF_LIFE,
    SHORT,
    SURPRISING,
    Quality,
    RecentRanking,
    weighed,
)

# A model of fewer events, or of fewer of a rare class, can be sure and wrong.
_FEWEST_EVENTS = 20
# Testing an event exactly costs several times as much as learning it. So each version may test this
# many pairs of a feature and a class, and after that only a share of the events.
_PAIRS_A_VERSION, _SHARE, _LARGEST_SAMPLE = 2**16, 1 / 32, 128
# A sample would miss a rare class, so then every event is tested: by tables, from this many on.
_WORTH_TABLES = 512
# In events of the rare class: the figures' half-life, and how long until an older version is used.
_RARE_HALF_LIFE, _RARE_AGE = 100, 200
# A label is taken back at its full weight, so it must hardly fade between batches of real ones.
_SPELLS = 4
# Where one class has nearly all events, a few misses swing the loss, and a young model may well be
# a little behind the prior. So the model counts as behind only beyond this multiple of its loss.
_LOPSIDED, _RARE_TOLERANCE = 0.9, 1.5
# The share of lost labels that is tested for, and the most that any posterior is believed.
_LOST, _SUREST = 0.4, 0.98
# Missing labels mean something only once the older versions' hits have led their misses by this.
# A model that has learned single cards by heart is sure of them, and wrong from the start.
_PROVEN = 4


class _Version:
    def __init__(self, engine: Engine, number: int) -> None:
        self.number, self.events, self.counts = number, engine.events, engine.class_events
        self.predictor = predictor = engine.predictor(exact=True)
        self.rare = rare_classes(self.counts)
        # Where default labels are sampled, only the weights show which class is rare.
        self.ranked = ranked_classes(engine.class_counts) or ranked_classes(self.counts)
        self.spacing = self.events / self.counts[self.rare[0]] if self.rare else 0.0
        is_lopsided = max(self.counts.values()) >= _LOPSIDED * self.events
        self.tolerance = _RARE_TOLERANCE if is_lopsided else 1.0
        # From posteriors to what labels to expect, which neither `priors` nor weights change.
        weights = [total / (self.counts[name] or 1) for name, total in engine.class_counts.items()]
        tilt = np.maximum(predictor.prior * weights, 1e-300)
        self.to_labels: Floats = predictor.learned_prior / tilt
        self.mean_weight, self._tested = engine.statistics.mean_weight, 0

    def score(self, events: Events, labels: list[str], places: Ints) -> tuple[Floats, Ints, Flags]:
        """The posteriors and true columns of those that it can read, and which those are."""
        before, self._tested = self._tested, self._tested + len(places)
        if self.rare and before < _WORTH_TABLES <= self._tested:
            self.predictor = CompiledPredictor(self.predictor)
        rows, refusals = self.predictor.encode(events)
        truth = columns_of(labels, self.predictor.classes)[places]
        usable = np.array([*map(bool, labels)])[places]
        usable[list(refusals)] = False
        return self.predictor.posteriors(rows[usable]), truth[usable], usable


class QualityCheck:
    """It keeps fitted versions in memory only, and starts again with each new engine."""

    spell = 0.0  # The provisional labels that may come between two batches of real ones.

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._versions: list[_Version] = []  # An older one, its successor, and the newest.
        self._allowance = 0.0
        self._leads: dict[str, float] = {}  # By rare class.

    def test(
        self,
        quality: Quality,
        engine: Engine,
        version: int,
        events: Events,
        labels: Column,
        weights: Column | None = None,
        replaces: Column | None = None,
        provisional: Column | None = None,
    ) -> Quality:
        """`version` is the number last published. Call this before `engine` learns the events.

        A label that `replaces` a `provisional` one takes back what that one added to the figures.
        The sums that raise alarms pass over provisional labels, which may yet prove wrong.
        """
        if len(engine.classes) < 2 or engine.events < _FEWEST_EVENTS or not len(labels):
            return quality
        older, _, newest = self._renewed(engine, version)
        names, places, _ = apply_rule(engine.vocabulary.label, labels, "")
        blank = DictionaryColumn([None], np.zeros(len(places), np.int64))
        flags, at, _ = apply_rule(bool, provisional or blank, False)
        weights, replaces = (blank if it is None else it for it in (weights, replaces))
        parts: list[Any] = [~np.array(flags)[at], *weighed(weights, replaces, newest.mean_weight)]
        if not newest.rare:
            sample = self._sample(len(places), seed=engine.events)
            events, (places, *parts) = take(events, sample), (it[sample] for it in (places, *parts))
        if not len(places):
            return quality
        posteriors, truth, usable = newest.score(events, names, places)
        if not len(truth):
            return quality

        is_final, amounts, replaced, taken = (it[usable] for it in parts)
        withdrawn = columns_of(replaced, newest.predictor.classes), taken
        count = len(labels) * len(truth) // len(places)
        half_life = max(HALF_LIFE, _RARE_HALF_LIFE * newest.spacing, _SPELLS * self.spell)
        prior = np.broadcast_to(newest.predictor.prior, posteriors.shape)
        excess = log_losses(posteriors, truth) - newest.tolerance * log_losses(prior, truth)
        ranking = None
        for name in newest.ranked[:1]:
            is_same = quality.ranking and quality.ranking.positive == name
            ranking = (is_same and quality.ranking) or RecentRanking(name)
            column = newest.predictor.classes.index(name)
            own = amounts * (truth == column) - taken * (withdrawn[0] == column)
            ranking = ranking.after(posteriors[:, column], own, amounts - taken, count, half_life)
        is_watched = newest.rare and is_final.all() and not taken.any()
        return Quality(
            quality.model.after(posteriors, truth, count, half_life, withdrawn, amounts),
            quality.prior.after(prior, truth, count, half_life, withdrawn, amounts),
            _cumulative_sum(quality.deficit, excess[is_final & (amounts > 0)], SURPRISING),
            newest.tolerance,
            ranking,
            self._shortfalls(quality, older, events, names, places) if is_watched else {},
        )

    def _renewed(self, engine: Engine, number: int) -> list[_Version]:
        """A model is also fitted as it doubles, since one version may take in a whole backlog."""
        if engine is self._engine:
            older, successor, newest = self._versions
            if newest.number == number and engine.events < 2 * newest.events:
                return self._versions
        newest = _Version(engine, number)
        if engine is not self._engine:
            older = successor = newest
            self._leads = {}
        elif newest.events - successor.events >= min(successor.events, _RARE_AGE * newest.spacing):
            older, successor = (successor if newest.rare else newest), newest
        self._engine, self._versions = engine, [older, successor, newest]
        pairs = len(newest.predictor.features) * len(newest.predictor.classes)
        self._allowance = max(_PAIRS_A_VERSION / pairs, 1.0)
        return self._versions

    def _shortfalls(
        self, quality: Quality, older: _Version, events: Events, labels: list[str], places: Ints
    ) -> dict[str, float]:
        """Only events that `older` gives to the class count, as small posteriors are unreliable."""
        watched = [name for name in older.rare if older.counts[name] >= _FEWEST_EVENTS]
        if not watched:
            return {}
        posteriors, truth, _ = older.score(events, labels, places)
        expected = posteriors * older.to_labels
        expected /= expected.sum(axis=1, keepdims=True)
        shortfalls = {}
        for name, column in zip(watched, columns_of(watched, older.predictor.classes), strict=True):
            is_sure = expected[:, column] >= 0.5
            came, lead = truth[is_sure] == column, self._leads.get(name, 0.0)
            if lead > _PROVEN:
                steps = _evidence(expected[is_sure, column], came)
                shortfalls[name] = _cumulative_sum(quality.shortfalls.get(name, 0.0), steps, SHORT)
            else:
                self._leads[name] = _cumulative_sum(lead, np.where(came, 1.0, -1.0), _PROVEN)
        return shortfalls

    def _sample(self, count: int, seed: int) -> Ints:
        self._allowance += _SHARE * count
        size = min(count, _LARGEST_SAMPLE, int(self._allowance))
        self._allowance -= size
        # Not a fixed stride, which could fall in step with a pattern in the labels.
        return np.sort(np.random.default_rng(seed).choice(count, size, replace=False))


def _evidence(expected: Floats, came: Flags) -> Floats:
    """Each label's log-likelihood ratio for the class losing labels, against its losing none.

    The older version gets the benefit of the doubt: its posterior is squared, and capped.
    """
    chance = _SUREST * expected**2
    ratios = np.where(came, 1 - _LOST, (1 - (1 - _LOST) * chance) / (1 - chance))
    return np.asarray(np.log(ratios))


def _cumulative_sum(start: float, steps: Floats, limit: float) -> float:
    """A sum that never falls below 0, and is capped so that it clears soon.

    If it passes `limit` within these steps it ends at its peak, so that a batch hides no spell.
    """
    sums = np.cumsum(np.append(start, steps))
    sums -= np.minimum(np.minimum.accumulate(sums), 0.0)
    return float(min(sums.max() if start <= limit < sums.max() else sums[-1], 2 * limit))
