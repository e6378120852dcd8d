"""Test, then train: each block of events is predicted before it is learned.

So every score is on events that the model had not seen, in the order that they came. The first
block is only learned. With a holdout there are just two blocks, and the second is not learned.
"""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import msgspec
import numpy as np

from streamnb.evaluation.ranking import ALERT_RATES, Threshold
from streamnb.evaluation.scores import ClassScores, Curve, Scores
from streamnb.files.chunk import Chunk
from streamnb.model.engine import Engine
from streamnb.model.options import Options
from streamnb.model.scoring.exact import Predictor


class Trial:
    """One model's way through the stream."""

    def __init__(self, options: Options, positive: str | None) -> None:
        self.engine = Engine(options)
        self.scores = Scores(positive)
        self._predictor: Predictor | None = None

    def start_block(self) -> None:
        self._predictor = self.engine.predictor(exact=True)

    def run(self, events: Chunk, *, learn: bool) -> None:
        if predictor := self._predictor:
            rows, refusals = predictor.encode(events.features)
            if not learn:
                events.raise_first({n: r for n, r in refusals.items() if r.reason != "no_features"})
            posteriors = predictor.posteriors(rows)  # The prior, if every feature is new.
            predictions = predictor.decide(posteriors).tolist()
            self.scores.add(predictor.classes, posteriors, predictions, _labels(events))
        if learn:
            events.raise_first(self.engine.learn(events.features, events.labels, events.weights))


class Baselines:
    """What can be had without looking at a single feature."""

    def __init__(self, positive: str | None) -> None:
        self.majority = Scores(
            positive
        )  # The class frequencies before the block, as the posterior.
        self.repeat = Curve()  # The previous row's label.
        self._counts: Counter[str] = Counter()
        self._before: dict[str, int] = {}
        self._last = ""

    def start_block(self) -> None:
        self._before = dict(sorted(self._counts.items()))

    def run(self, events: Chunk, *, learn: bool) -> None:
        labels = _labels(events)
        if self._before:
            counts = np.array(list(self._before.values()))
            prior = np.broadcast_to(counts / counts.sum(), (len(labels), len(counts)))
            self.majority.add([*self._before], prior, [int(counts.argmax())] * len(labels), labels)
            pairs = zip([self._last, *labels], labels, strict=False)
            self.repeat.add(np.array([previous == label for previous, label in pairs]))
        if learn:
            self._counts.update(labels)
        self._last = labels[-1]


class Evaluation:
    """The model as `options` describe it beside the baselines, and with `compare` its rivals.

    With `holdout`, the first block is learned and all that follows is only scored. `budget` is the
    share of events that may be alerts for the `positive` class.
    """

    def __init__(
        self,
        options: Options,
        block: int,
        *,
        compare: bool = False,
        holdout: bool = False,
        positive: str | None = None,
        budget: float | None = None,
    ) -> None:
        self.block, self.holdout, self.budget = block, holdout, budget
        self.rows = 0
        self.model = Trial(options, positive)
        self.baselines = Baselines(positive)
        self.rivals = {
            name: self.model if variant == options else Trial(variant, positive)
            for name, variant in (_variants(options) if compare else {}).items()
        }
        trials = dict.fromkeys([self.model, *self.rivals.values()])
        self._runners: list[Trial | Baselines] = [*trials, self.baselines]

    def feed(self, chunk: Chunk) -> None:
        """Blocks are counted from the start of the stream, however it is cut into chunks."""
        start = 0
        while start < len(chunk):
            starts_block = self.rows % self.block == 0 and self.model.engine.events > 0
            starts_block &= self.rows == self.block or not self.holdout
            events = chunk[start : start + self.block - self.rows % self.block]
            for runner in self._runners:
                if starts_block:
                    runner.start_block()
                runner.run(events, learn=self.rows < self.block or not self.holdout)
            start += len(events)
            self.rows += len(events)

    def classes(self) -> dict[str, ClassScores]:
        scores = self.model.scores
        return scores.by_class(sorted({*self.model.engine.classes, *scores.support()}))

    def thresholds(self) -> list[Threshold]:
        """At the usual alert rates, up to the first that catches every event, and at the budget."""
        if not (histogram := self.model.scores.histogram()):
            return []
        usual = histogram.within(*ALERT_RATES)
        useful = usual[: 1 + sum(row.recall < 1 for row in usual)]
        asked = histogram.within(self.budget) if self.budget else []
        return sorted({*useful, *asked}, key=lambda row: row.alert_rate)

    def within_budget(self) -> Threshold | None:
        """None if more events than the budget allows share the highest posterior."""
        histogram = self.model.scores.histogram()
        return (
            next(iter(histogram.within(self.budget)), None) if histogram and self.budget else None
        )

    def figures(self) -> dict[str, object]:
        """What `--json` prints."""
        scores = self.model.scores
        figures: dict[str, object] = {"rows": self.rows, "scored": scores.rows, "block": self.block}
        if positive := scores.positive():
            figures["positive"] = positive
        figures |= scores.figures() | {"balanced_accuracy": scores.balanced_accuracy}
        if positive:
            figures["thresholds"] = self.thresholds()
        if self.budget:
            figures["budget"] = self.within_budget()
        figures["classes"] = self.classes()
        figures["baselines"] = {
            "majority": self.baselines.majority.figures(),
            "repeat_last": {"accuracy": self.baselines.repeat.accuracy},
        }
        compared = {name: trial.scores.figures() for name, trial in self.rivals.items()}
        return figures | {"compare": compared} if compared else figures


def _variants(options: Options) -> dict[str, Options]:
    replace = msgspec.structs.replace
    return {
        "auto": replace(options, density="auto"),
        "gaussian": replace(options, density="gaussian"),
        "mixture": replace(options, density="mixture"),
        "kde": replace(options, density="kde"),
        "textbook": replace(options, density="gaussian", calibrate=False, smoothing=0.0),
    }


def _labels(events: Chunk) -> Sequence[str]:
    return cast(Sequence[str], events.labels)  # The reader has applied the value rules.
