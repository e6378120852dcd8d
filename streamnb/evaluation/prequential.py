"""Test, then train: each block of events is predicted with the labels that came before it.

So every score is on events that the model had not seen, in the order that they came. The first
block is only learned. With a holdout, that block is long, and nothing after it is learned.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from statistics import fmean
from typing import cast, get_args

import numpy as np
from msgspec.structs import replace

from streamnb.evaluation.ranking import ALERT_RATES, Threshold
from streamnb.evaluation.replay import Step
from streamnb.evaluation.scores import ClassScores, Curve, Scores
from streamnb.files.chunk import Chunk
from streamnb.history.spec import HistorySpec
from streamnb.jit import Floats
from streamnb.model.engine import Engine
from streamnb.model.input.columns import Column
from streamnb.model.input.encoding import Refusals
from streamnb.model.options import Density, Options
from streamnb.model.scoring.exact import Predictor

_RECENT_ROWS = 1024


class Trial:
    """One model's way through the stream.

    With `history`, it also scores each event with one key's features `shuffled`: taken from a
    recent event at random. What that costs is the key's permutation importance (Breiman, 2001).
    """

    def __init__(self, options: Options, positive: str | None, history: HistorySpec | None) -> None:
        self.engine, self.scores = Engine(options), Scores(positive)
        self.shuffled: dict[str, Scores] = defaultdict(lambda: Scores(positive))
        self.predictor: Predictor | None = None
        self._keys_of = cache(history.keys_of) if history else None
        self._recent, self._random = np.zeros((0, 0)), np.random.default_rng(0)

    def score(self, events: Chunk, weights: Floats) -> Refusals:
        """An event whose features are all new gets the prior, and is not among the refusals."""
        predictor = cast(Predictor, self.predictor)
        rows, refusals = predictor.encode(events.features)
        for scores, shown in [(self.scores, rows), *self._shuffle(predictor, rows)]:
            posteriors = predictor.posteriors(shown)
            predictions = predictor.decide(posteriors).tolist()
            scores.add(predictor.classes, posteriors, predictions, _labels(events), weights)
        return {row: why for row, why in refusals.items() if why.reason != "no_features"}

    def _shuffle(self, predictor: Predictor, rows: Floats) -> Iterator[tuple[Scores, Floats]]:
        if self._keys_of:
            is_alike = self._recent.shape[1] == rows.shape[1]
            self._recent = np.vstack([self._recent[-_RECENT_ROWS:], rows]) if is_alike else rows
            others = self._recent[self._random.integers(len(self._recent), size=len(rows))]
            by_column = list(map(self._keys_of, predictor.features))
            for key in sorted(set().union(*by_column)):
                yield self.shuffled[key], np.where([key in own for own in by_column], others, rows)


class Evaluation:
    """The model as `options` describe it beside two baselines, and with `compare` its rivals."""

    def __init__(
        self,
        options: Options,
        block: int,
        *,
        compare: bool = False,
        holdout: bool = False,
        positive: str | None = None,
        labels_came: str = "at once",
        history: HistorySpec | None = None,
    ) -> None:
        self.block, self.holdout, self.labels_came, self.rows = block, holdout, labels_came, 0
        self.budget = next(iter((options.budget or {}).values()), None)
        self.model = Trial(options, positive, history)
        self.rivals = {
            name: self.model if variant == options else Trial(variant, positive, None)
            for name, variant in (_variants(options) if compare else {}).items()
        }
        self._trials = list(dict.fromkeys([self.model, *self.rivals.values()]))
        # The baselines predict the class frequencies, and the label that came last.
        self.majority, self.repeat = Scores(positive), Curve()
        self._last_label, self._prior = "", dict[str, float]()  # The counts as the block began.

    def feed(self, step: Step) -> list[tuple[Predictor, Chunk]]:
        """Returns the events that were scored, each block with the model that scored it.

        Blocks are counted from the start of the stream, however it is cut into steps.
        """
        events, labels, known = step
        latest = np.array([self._last_label, *labels.labels], object)
        scored, start, learned = [], 0, 0
        while start < len(events):
            if self.rows % self.block == 0 and self._is_learning():
                self._learn(labels[learned : known[start]])
                learned, self._prior = known[start], self.model.engine.class_counts
                for trial in self._trials if self.model.engine.events else ():
                    trial.predictor = trial.engine.predictor(exact=True)
            rows = slice(start, start + self.block - self.rows % self.block)
            block = events[rows]
            if self.model.predictor:
                if (is_known := (np.array(block.labels, object) != "") & (block.amounts > 0)).any():
                    settled = block if is_known.all() else block.only(is_known)
                    self._score(settled, latest[known[rows]][is_known])
                scored.append((self.model.predictor, block))
            start += len(block)
            self.rows += len(block)
        if self._is_learning():
            self._learn(labels[learned:])
        self._last_label = latest[-1]
        return scored

    def _is_learning(self) -> bool:
        return not self.holdout or self.rows <= self.block

    def _learn(self, labelled: Chunk) -> None:
        for trial in self._trials if labelled else ():
            labelled.teach(trial.engine)

    def _score(self, events: Chunk, last_labels: Column) -> None:
        weights = events.amounts
        for trial in self._trials:
            refusals = trial.score(events, weights)
            if self.holdout:  # Otherwise learning the event will tell whether it is refused.
                events.raise_first(refusals)
        counts = np.array([*self._prior.values()])
        prior = np.broadcast_to(counts / counts.sum(), (len(events), len(counts)))
        commonest = [int(counts.argmax())] * len(events)
        self.majority.add([*self._prior], prior, commonest, _labels(events), weights)
        self.repeat.add(np.array(events.labels, object) == last_labels, weights)

    def classes(self) -> dict[str, ClassScores]:
        scores = self.model.scores
        return scores.by_class(sorted({*self.model.engine.classes, *scores.support}))

    def thresholds(self) -> list[Threshold]:
        """At the usual alert rates, up to the first that catches every event."""
        histogram = self.model.scores.histogram()
        usual = histogram.within(*ALERT_RATES) if histogram else []
        return usual[: 1 + sum(row.recall < 1 for row in usual)]

    def within_budget(self) -> Threshold | None:
        """What the model's alerts came to under its budget, and its last threshold."""
        scores, predictor = self.model.scores, self.model.predictor
        if not (self.budget and predictor and predictor.decide.threshold):
            return None
        ((name, threshold),) = predictor.decide.threshold.items()
        alerts, own = scores.predicted[name] / scores.weight, scores.by_class([name])[name]
        return Threshold(threshold, alerts, own.precision or 0.0, own.recall or 0.0)

    def figures(self) -> dict[str, object]:
        """What `--json` prints."""
        scores, positive = self.model.scores, self.model.scores.positive()
        figures: dict[str, object] = {"rows": self.rows, "scored": scores.rows, "block": self.block}
        figures["labels_came"] = self.labels_came
        if positive:
            figures["positive"] = positive
        recalls = [each.recall or 0.0 for each in scores.by_class(scores.support).values()]
        figures |= scores.figures() | {"balanced_accuracy": fmean(recalls)}
        if positive:
            figures["thresholds"] = self.thresholds()
        if self.budget:
            figures["budget"] = self.within_budget()
        figures["classes"], repeat = self.classes(), {"accuracy": self.repeat.accuracy}
        figures["baselines"] = {"majority": self.majority.figures(), "repeat_last": repeat}
        rivals = {name: trial.scores for name, trial in self.rivals.items()}
        for key, others in ("shuffled_keys", self.model.shuffled), ("compare", rivals):
            if others:
                figures[key] = {name: each.figures() for name, each in others.items()}
        return figures


def _variants(options: Options) -> dict[str, Options]:
    variants = {density: replace(options, density=density) for density in get_args(Density)}
    return variants | {"textbook": replace(variants["gaussian"], calibrate=False, smoothing=0.0)}


def _labels(events: Chunk) -> Sequence[str]:
    return cast(Sequence[str], events.labels)  # The reader has applied the value rules.
