"""How well one class's posterior sorts that class's events from the rest.

Accuracy says nothing of a rare class, since never predicting it is nearly always right. What counts
is how many of the events above a threshold belong to the class, and how much of the class they are.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from streamnb.jit import Flags, Floats

ALERT_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_RARE_ODDS, _RANKED_ODDS, FEWEST_EVENTS, _MOST_CLASSES = 9, 3, 5, 10
_MOST_BINS = 2**16
_FIRST_WIDTH = 2.0**-40  # Of a bin, in log-odds.
_BEYOND_ANY_LOGIT = 750.0


def rare_classes(counts: Mapping[str, float], odds: int = _RARE_ODDS) -> list[str]:
    """Those that the commonest class outnumbers nine to one, the largest first.

    A handful of stray labels is no class, and among many classes small ones are the rule.

    >>> rare_classes({"fine": 990, "fraud": 9, "frad": 1}), rare_classes({"a": 80, "b": 20})
    (['fraud'], [])
    """
    names = [name for name in counts if counts[name] >= FEWEST_EVENTS]
    names.sort(key=lambda name: (-counts[name], name))
    rare = [name for name in names if counts[name] * odds <= counts[names[0]]]
    return rare if len(names) <= _MOST_CLASSES else []


def ranked_classes(counts: Mapping[str, float]) -> list[str]:
    """Those of which accuracy says little: the rare ones, or else those outnumbered three to one.

    >>> ranked_classes({"ok": 88, "late": 12}), ranked_classes({"a": 70, "b": 30})
    (['late'], [])
    """
    return rare_classes(counts) or rare_classes(counts, _RANKED_ODDS)


def ranked_by_weight(events: Mapping[str, int], weights: Mapping[str, float]) -> list[str]:
    """By the events or, where a class was sampled so that none looks rare, by their weights."""
    enough = {name: weights[name] for name in events if events[name] >= FEWEST_EVENTS}
    return ranked_classes(events) or ranked_classes(enough)


def logits(posteriors: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        odds = np.log(posteriors) - np.log1p(-np.minimum(posteriors, 1.0))
    return np.asarray(np.clip(odds, -_BEYOND_ANY_LOGIT, _BEYOND_ANY_LOGIT))


class Threshold(Struct, frozen=True):
    """The outcome of alerting on every event whose posterior is at least `threshold`."""

    threshold: float
    alert_rate: float
    precision: float
    recall: float


class Histogram(NamedTuple):
    """Events by their posterior for one class, from the highest down. No bin is empty."""

    lowest: Floats  # The lowest posterior in each bin.
    positives: Floats  # Its events of the class.
    events: Floats

    def figures(self) -> dict[str, float] | None:
        """As scikit-learn defines them, with a bin as a tie. They need events of both kinds."""
        negatives = self.events - self.positives
        if not (self.positives.sum() > 0 and negatives.sum() > 0):
            return None
        _, precision, recall = self.curves()
        gain = np.diff(recall, prepend=0.0)
        area = min(float((recall - gain / 2) @ negatives / negatives.sum()), 1.0)
        return {"average_precision": float(precision @ gain), "roc_auc": area}

    def curves(self) -> tuple[Floats, Floats, Floats]:
        """Alert rate, precision and recall with each bin's lowest posterior as the threshold."""
        alerts, caught = np.cumsum(self.events), np.cumsum(self.positives)
        alerts = np.maximum(alerts, caught).clip(1e-300)  # A label that is taken back subtracts.
        return alerts / alerts[-1], caught / alerts, caught / caught[-1]

    def within(self, *alert_rates: float) -> list[Threshold]:
        """The lowest threshold that keeps to each rate, where there is one, without repeats."""
        curves = self.curves()
        bins = np.unique(np.searchsorted(curves[0], alert_rates, side="right")) - 1
        rows = np.column_stack([self.lowest, *curves])[bins[bins >= 0]]
        return [Threshold(*row) for row in rows.tolist()]


class Ranking:
    """One class's `Histogram` of a whole stream.

    At first every distinct posterior has its own bin. When there are too many, all bins double in
    width, so memory is bounded and the result does not depend on how the stream was cut.
    """

    def __init__(self, negatives: float = 0) -> None:
        """`negatives` came before the class did, and so had a posterior of 0 for it."""
        self._parts = [np.array([[0.0, 0.0, negatives]])] if negatives else []
        self._waiting = 0
        self._width = _FIRST_WIDTH

    def add(self, posteriors: Floats, is_positive: Flags, weights: Floats | float = 1.0) -> None:
        events = weights * np.ones(len(posteriors))
        self._parts.append(np.column_stack([posteriors, is_positive * events, events]))
        self._waiting += len(posteriors) + 8  # A part of one event takes memory too.
        if self._waiting > _MOST_BINS:
            self.histogram()

    def histogram(self) -> Histogram:
        rows = np.concatenate(self._parts)
        rows = rows[np.argsort(rows[:, 0])]
        odds = logits(rows[:, 0])
        while True:
            starts = np.flatnonzero(np.diff(np.floor(odds / self._width), prepend=-np.inf))
            if len(starts) <= _MOST_BINS:
                break
            self._width *= 2
        bins = np.column_stack([rows[starts, 0], np.add.reduceat(rows[:, 1:], starts)])
        self._parts, self._waiting = [bins], 0
        return Histogram(*bins[::-1].T)
