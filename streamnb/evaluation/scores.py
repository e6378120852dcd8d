"""Running scores of predictions against labels, in memory that does not grow with the stream."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from streamnb._jit import Flags, Floats, Ints

BINS = 10
# A probability counts as at least this, so that one impossible event cannot make the loss infinite.
FLOOR = 1e-6
_MOST_STRETCHES = 128
_CONFIDENCE, _HITS, _LOSS = 1, 2, 3


def columns_of(labels: Iterable[str], classes: Sequence[str]) -> Ints:
    """Each label's column among the posteriors, and -1 for a class that the model has not met."""
    columns = {name: column for column, name in enumerate(classes)}
    return np.array([columns.get(label, -1) for label in labels], np.int64)


def log_losses(posteriors: Floats, truth: Ints) -> Floats:
    likelihood = np.where(truth < 0, 0.0, posteriors[np.arange(len(truth)), truth])
    return np.asarray(-np.log(np.maximum(likelihood, FLOOR)))


def add_by_confidence(sums: Floats, posteriors: Floats, truth: Ints) -> Floats:
    """Add each event's 1, top probability, hit and log loss to the row for that probability."""
    confidence, hits = posteriors.max(axis=1), posteriors.argmax(axis=1) == truth
    bins = np.minimum(confidence * BINS, BINS - 1).astype(np.int64)
    terms = np.column_stack([np.ones(len(bins)), confidence, hits, log_losses(posteriors, truth)])
    np.add.at(sums, bins, terms)  # One by one, so that no digit depends on how the stream was cut.
    return sums


def calibration_error(gaps: Iterable[float], events: float) -> float:
    """`gaps` has each bin's total confidence less its hits."""
    return float(sum(map(abs, gaps)) / events)


class ClassScores(Struct, frozen=True):
    """Precision is None for a class never predicted, and recall for one that never came."""

    precision: float | None
    recall: float | None
    support: int


class Bin(Struct, frozen=True):
    """The predictions whose top probability fell in one tenth of the scale."""

    rows: int
    confidence: float
    accuracy: float


class Curve:
    """Accuracy over equal stretches of the stream. When there are too many, neighbours merge."""

    def __init__(self) -> None:
        self._stretch = 16
        self._length = 0
        self._hits = np.zeros(_MOST_STRETCHES)

    def add(self, hits: Flags) -> None:
        start, self._length = self._length, self._length + len(hits)
        while self._length > self._stretch * _MOST_STRETCHES:
            self._stretch *= 2
            self._hits = np.pad(self._hits[::2] + self._hits[1::2], (0, _MOST_STRETCHES // 2))
        stretches = np.arange(start, self._length) // self._stretch
        self._hits += np.bincount(stretches, hits, _MOST_STRETCHES)

    @property
    def accuracy(self) -> float:
        return float(self._hits.sum() / self._length)

    def points(self) -> tuple[Floats, Floats]:
        """Where each stretch ends, and the hits up to there."""
        count = -(-self._length // self._stretch)
        ends = np.minimum(np.arange(1.0, count + 1) * self._stretch, self._length)
        return ends, np.cumsum(self._hits[:count])


class Scores:
    def __init__(self) -> None:
        self.rows = 0
        self.curve = Curve()
        self.confusion: Counter[tuple[str, str]] = Counter()  # By actual and predicted class.
        self._bins = np.zeros((BINS, 4))  # Sums of rows, confidence, hits and loss.

    def add(
        self,
        classes: Sequence[str],
        posteriors: Floats,
        predictions: Sequence[int],
        labels: Sequence[str],
    ) -> None:
        """A label that is not among `classes` had no chance, and counts as a miss."""
        truth = columns_of(labels, classes)
        add_by_confidence(self._bins, posteriors, truth)
        self.rows += len(labels)
        self.curve.add(truth == predictions)
        self.confusion.update(zip(labels, (classes[each] for each in predictions), strict=True))

    @property
    def accuracy(self) -> float:
        return self.curve.accuracy

    @property
    def log_loss(self) -> float:
        return float(self._bins[:, _LOSS].sum() / self.rows)

    @property
    def ece(self) -> float:
        return calibration_error(self._bins[:, _CONFIDENCE] - self._bins[:, _HITS], self.rows)

    def reliability(self) -> list[Bin]:
        return [
            Bin(int(rows), confidence / rows, hits / rows)
            for rows, confidence, hits, _ in self._bins.tolist()
            if rows
        ]

    def by_class(self, classes: Sequence[str]) -> dict[str, ClassScores]:
        came: Counter[str] = Counter()
        called: Counter[str] = Counter()
        for (actual, predicted), count in self.confusion.items():
            came[actual] += count
            called[predicted] += count
        return {
            name: ClassScores(
                precision=self.confusion[name, name] / called[name] if called[name] else None,
                recall=self.confusion[name, name] / came[name] if came[name] else None,
                support=came[name],
            )
            for name in classes
        }
