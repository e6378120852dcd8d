"""Test, then train: each block of events is predicted before it is learned.

So every score is on events that the model had not seen, in the order that they came. The first
block is only learned.
"""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import msgspec
import numpy as np

from streamnb.evaluation.scores import Curve, Scores
from streamnb.files.chunk import Chunk
from streamnb.model.engine import Engine
from streamnb.model.options import Options
from streamnb.model.scoring.exact import Predictor


class Trial:
    """One model's way through the stream."""

    def __init__(self, options: Options) -> None:
        self.engine = Engine(options)
        self.scores = Scores()
        self._predictor: Predictor | None = None

    def start_block(self) -> None:
        self._predictor = self.engine.predictor(exact=True)

    def run(self, events: Chunk) -> None:
        if predictor := self._predictor:
            # An event that has only features new to the model gets the prior.
            posteriors = predictor.posteriors(predictor.encode(events.features)[0])
            predictions = predictor.decide(posteriors).tolist()
            self.scores.add(predictor.classes, posteriors, predictions, _labels(events))
        events.raise_first(self.engine.learn(events.features, events.labels, events.weights))


class Baselines:
    """What can be had without looking at a single feature."""

    def __init__(self) -> None:
        self.majority = Scores()  # The class frequencies before the block, as the posterior.
        self.repeat = Curve()  # The previous row's label.
        self._counts: Counter[str] = Counter()
        self._before: dict[str, int] = {}
        self._last = ""

    def start_block(self) -> None:
        self._before = dict(sorted(self._counts.items()))

    def run(self, events: Chunk) -> None:
        labels = _labels(events)
        if self._before:
            counts = np.array(list(self._before.values()))
            prior = np.broadcast_to(counts / counts.sum(), (len(labels), len(counts)))
            self.majority.add([*self._before], prior, [int(counts.argmax())] * len(labels), labels)
            pairs = zip([self._last, *labels], labels, strict=False)
            self.repeat.add(np.array([previous == label for previous, label in pairs]))
        self._counts.update(labels)
        self._last = labels[-1]


class Evaluation:
    """The model as `options` describe it beside the baselines, and with `compare` its rivals."""

    def __init__(self, options: Options, block: int, *, compare: bool = False) -> None:
        self.block = block
        self.rows = 0
        self.model = Trial(options)
        self.baselines = Baselines()
        self.rivals = {
            name: self.model if variant == options else Trial(variant)
            for name, variant in (_variants(options) if compare else {}).items()
        }
        trials = dict.fromkeys([self.model, *self.rivals.values()])
        self._runners: list[Trial | Baselines] = [*trials, self.baselines]

    def feed(self, chunk: Chunk) -> None:
        """Blocks are counted from the start of the stream, however it is cut into chunks."""
        start = 0
        while start < len(chunk):
            starts_block = self.rows % self.block == 0 and self.model.engine.events > 0
            events = chunk[start : start + self.block - self.rows % self.block]
            for runner in self._runners:
                if starts_block:
                    runner.start_block()
                runner.run(events)
            start += len(events)
            self.rows += len(events)

    def figures(self) -> dict[str, object]:
        """What `--json` prints."""
        scores = self.model.scores
        figures = {
            "rows": self.rows,
            "scored": scores.rows,
            "block": self.block,
            **_headline(scores),
            "classes": scores.by_class(self.model.engine.classes),
            "baselines": {
                "majority": _headline(self.baselines.majority),
                "repeat_last": {"accuracy": self.baselines.repeat.accuracy},
            },
        }
        compared = {name: _headline(trial.scores) for name, trial in self.rivals.items()}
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


def _headline(scores: Scores) -> dict[str, float]:
    return {"accuracy": scores.accuracy, "log_loss": scores.log_loss, "ece": scores.ece}


def _labels(events: Chunk) -> Sequence[str]:
    return cast(Sequence[str], events.labels)  # The reader has applied the value rules.
