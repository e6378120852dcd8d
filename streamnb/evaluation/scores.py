"""Running scores of predictions against labels, in memory that does not grow with the stream."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from streamnb.errors import SettingsError
from streamnb.evaluation.ranking import Histogram, Ranking, ranked_by_weight
from streamnb.files.names import find, folded, listed
from streamnb.jit import Flags, Floats, Ints
from streamnb.model.input import values

BINS = 10
# A probability counts as at least this, so that one impossible event cannot make the loss infinite.
FLOOR = 1e-6
_MOST_STRETCHES = 128
# Which class is rare shows only at the end, so the first few classes are all ranked.
_MOST_RANKED = 16
_CONFIDENCE, _HITS, _LOSS = 1, 2, 3


def columns_of(labels: Iterable[str], classes: Sequence[str]) -> Ints:
    """Each label's column among the posteriors, and -1 for a class that the model has not met."""
    columns = {name: column for column, name in enumerate(classes)}
    return np.array([columns.get(label, -1) for label in labels], np.int64)


def log_losses(posteriors: Floats, truth: Ints) -> Floats:
    likelihood = np.where(truth < 0, 0.0, posteriors[np.arange(len(truth)), truth])
    return np.asarray(-np.log(np.maximum(likelihood, FLOOR)))


def add_by_confidence(sums: Floats, posteriors: Floats, truth: Ints, weights: Floats) -> Floats:
    """Add each event's 1, top probability, hit and log loss to the row for that probability."""
    confidence, hits = posteriors.max(axis=1), posteriors.argmax(axis=1) == truth
    bins = np.minimum(confidence * BINS, BINS - 1).astype(np.int64)
    terms = np.column_stack([np.ones(len(bins)), confidence, hits, log_losses(posteriors, truth)])
    # One by one, so that no digit depends on how the stream was cut.
    np.add.at(sums, bins, terms * weights[:, None])
    return sums


def calibration_error(gaps: Iterable[float], events: float) -> float:
    """`gaps` has each bin's total confidence less its hits."""
    return float(sum(map(abs, gaps)) / events)


class ClassScores(Struct, frozen=True):
    """Precision is None for a class never predicted, and recall for one that never came."""

    precision: float | None
    recall: float | None
    support: int


class Curve:
    """Weighted hits or losses, over equal stretches of the stream. Too many merge in pairs."""

    def __init__(self) -> None:
        self._stretch, self._length = 16, 0
        self._sums = np.zeros((_MOST_STRETCHES, 2))  # Of the terms, and of their weights.

    def add(self, terms: Flags | Floats, weights: Floats) -> None:
        start, self._length = self._length, self._length + len(terms)
        while self._length > self._stretch * _MOST_STRETCHES:
            self._stretch *= 2
            self._sums = np.vstack([merged := self._sums[::2] + self._sums[1::2], 0 * merged])
        stretches = np.arange(start, self._length) // self._stretch
        np.add.at(self._sums, stretches, np.column_stack([terms * weights, weights]))

    @property
    def accuracy(self) -> float:
        return float(np.divide(*self._sums.sum(axis=0)))

    def points(self) -> tuple[Floats, ...]:
        """Where each stretch ends, and the sums of the terms and of the weights up to there."""
        count = -(-self._length // self._stretch)
        ends = np.minimum(np.arange(1.0, count + 1) * self._stretch, self._length)
        return ends, *np.cumsum(self._sums[:count], axis=0).T


class Scores:
    """`positive` is the class whose ranking is wanted. Without it, that is a rare class, if any."""

    def __init__(self, positive: str | None = None) -> None:
        self.rows = 0
        self._asked = positive and values.label(positive)
        self._rankings: dict[str, Ranking] = {}
        self.hits, self.losses = Curve(), Curve()
        self.support = Counter[str]()  # Events by class. All else goes by their weights.
        self.confusion = defaultdict[tuple[str, str], float](float)  # By label and prediction.
        self.came, self.predicted = defaultdict[str, float](float), defaultdict[str, float](float)
        self._bins = np.zeros((BINS, 4))  # Sums of rows, confidence, hits and loss.

    def add(
        self,
        classes: Sequence[str],
        posteriors: Floats,
        predictions: Sequence[int],
        labels: Sequence[str],
        weights: Floats | None = None,
    ) -> None:
        """A label that is not among `classes` had no chance, and counts as a miss."""
        truth = columns_of(labels, classes)
        weights = np.ones(len(truth)) if weights is None else weights
        add_by_confidence(self._bins, posteriors, truth, weights)
        self._rank(classes, posteriors, labels, weights)
        self.rows += len(labels)
        self.hits.add(truth == predictions, weights)
        self.losses.add(log_losses(posteriors, truth), weights)
        self.support.update(labels)
        for label, column, weight in zip(labels, predictions, weights.tolist(), strict=True):
            self.confusion[label, classes[column]] += weight
            self.came[label] += weight
            self.predicted[classes[column]] += weight

    def _rank(
        self, classes: Sequence[str], posteriors: Floats, labels: Sequence[str], weights: Floats
    ) -> None:
        for name in sorted({*classes, *labels} - self._rankings.keys()):
            is_asked = self._asked and folded(name) == folded(self._asked)
            if is_asked or (not self._asked and len(self._rankings) < _MOST_RANKED):
                self._rankings[name] = Ranking(self.weight)
        named = np.array([*labels], object)
        for name, ranking in self._rankings.items():
            own = posteriors[:, classes.index(name)] if name in classes else np.zeros(len(labels))
            ranking.add(own, named == name, weights)

    def positive(self) -> str | None:
        came = self.support
        if not self._asked:
            ranked = ranked_by_weight(came, self.came)
            return next((name for name in ranked if name in self._rankings), None)
        if (name := find(self._asked, came)) and len(came) > 1:
            return name
        raise SettingsError(
            f"--positive {values.shown(self._asked)} needs scored events of that class and of "
            f"another, and their labels are {listed(sorted(came))}"
        )

    def histogram(self) -> Histogram | None:
        """The events by their posterior for the positive class, if there is one."""
        name = self.positive()
        return self._rankings[name].histogram() if name else None

    def figures(self) -> dict[str, float]:
        histogram = self.histogram()
        # Where labels are taken back, noise can pass these bounds.
        usual = {"accuracy": min(self.accuracy, 1.0), "log_loss": max(self.log_loss, 0.0)}
        return ((histogram and histogram.figures()) or {}) | usual | {"ece": self.ece}

    @property
    def weight(self) -> float:
        return sum(self.came.values())

    @property
    def accuracy(self) -> float:
        return self.hits.accuracy

    @property
    def log_loss(self) -> float:
        return float(self._bins[:, _LOSS].sum() / self._bins[:, 0].sum())

    @property
    def ece(self) -> float:
        gaps = self._bins[:, _CONFIDENCE] - self._bins[:, _HITS]
        return calibration_error(gaps, self._bins[:, 0].sum())

    def reliability(self) -> tuple[Floats, Floats, Floats]:
        """By tenth of the top probability: the events, their mean of it, and their accuracy."""
        rows, confidence, hits, _ = self._bins[self._bins[:, 0] > 0].T
        return rows, confidence / rows, hits / rows

    def by_class(self, classes: Iterable[str]) -> dict[str, ClassScores]:
        came, called = self.came, self.predicted
        return {
            name: ClassScores(
                precision=self.confusion[name, name] / called[name] if called[name] else None,
                recall=self.confusion[name, name] / came[name] if came[name] else None,
                support=self.support[name],
            )
            for name in classes
        }
