"""The model behind the library, the file commands and the service: one state, one way to learn."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np

from streamnb.atomic import write_atomically
from streamnb.errors import ModelFileError, NotReady
from streamnb.jit import Floats
from streamnb.model import health
from streamnb.model.densities.late import Side
from streamnb.model.densities.statistics import Densities
from streamnb.model.file import migrations
from streamnb.model.input.columns import Column, Events
from streamnb.model.input.encoding import Refusals, raise_first
from streamnb.model.input.labelled import EncodedRows, prepare, prepare_one
from streamnb.model.samples import RECENT
from streamnb.model.scoring import budget
from streamnb.model.scoring.compiled import CompiledPredictor
from streamnb.model.scoring.exact import Predictor
from streamnb.model.scoring.novelty import Novelty
from streamnb.model.state import State
from streamnb.model.summary import Summary, log_density, summarise

# Values learned at a time, so that they stay in cache from one family to the next.
VALUES_AT_ONCE = 2**15
# A batch that encodes to more is not held while it is checked, but encoded a second time.
ENCODED_BYTES = 2**26
PORTION_BYTES = 2**10  # What a portion of it takes beside its values.
_Given = Column | None


class Engine(State):
    """Learns on one thread at a time, and gives predictors that any thread may use."""

    _exact: Predictor | None = None
    _densities: Densities | None = None  # The last fitted, which the next builds on.
    _novelty: tuple[Predictor, Novelty] | None = None

    def learn(
        self, events: Events, labels: _Given, weights: _Given = None, replaces: _Given = None
    ) -> Refusals:
        """Learn every acceptable row, in order; returns the refusals by row.

        `replaces` has the provisional label with which each event was learned before, or None.
        A tuple also gives the weight that it had then.
        """
        refusals: Refusals = {}
        for encoded, refused in prepare(self.vocabulary, events, labels, weights, replaces):
            self._update(encoded)
            refusals |= refused
        return refusals

    def learn_one(
        self, event: Mapping[str, object], label: object, weight: object, replaces: object = None
    ) -> None:
        """Learn one event, or raise its refusal."""
        self._update(prepare_one(self.vocabulary, event, label, weight, replaces))

    def learn_all(self, events: Events, *columns: Column | None, allow_empty: bool) -> None:
        """`learn` every row, given all three columns; or else none, and raise the first refusal."""
        trial, portions, room = self.vocabulary.copy(), [], ENCODED_BYTES
        for encoded, refusals in prepare(trial, events, *columns):
            raise_first(refusals, allow_empty)
            if encoded and room >= 0:
                portions.append(encoded)
                # Rows on either side of a change of type need the vocabulary of their own time.
                room = -1 if encoded.retyped else room - encoded.matrix.nbytes - PORTION_BYTES
        if room < 0:
            portions.clear()
            self.learn(events, *columns)
        else:
            self.vocabulary = trial
        for encoded in portions:
            self._update(encoded)

    def restart(self, features: list[int]) -> None:
        self._exact = None
        super().restart(features)

    def predictor(self, *, exact: bool) -> Predictor:
        """A snapshot to score with. Unless `exact`, it builds tables."""
        if not self.events:
            raise NotReady("the model has learned nothing yet; give it a labelled event first")
        if self._exact is None:
            self._densities = Densities(self.statistics, self.class_numbers(), self._densities)
            self._exact = new = Predictor(self, self._densities)
            if alerts := self._budget():
                new.decide.log_odds = least = budget.least_log_odds(self, new, *alerts)
                new.decide.threshold = {alerts[0]: float(np.exp(-np.logaddexp(0.0, -least)))}
        return self._exact if exact else CompiledPredictor(self._exact)

    def novelty(self) -> Novelty:
        """A snapshot that measures the novelty of a predictor's encoded rows."""
        predictor = self.predictor(exact=True)
        if self._novelty is None or self._novelty[0] is not predictor:
            self._novelty = predictor, Novelty(self, predictor)
        return self._novelty[1]

    def summary(self) -> Summary:
        if not self.events:
            return Summary(self.options, 0, self.class_counts, (), ())
        return summarise(self, self.predictor(exact=True))

    def threshold(self) -> dict[str, float] | None:
        """The option `threshold`, or the one that keeps to `budget` at present."""
        return (self.predictor(exact=True).decide if self._budget() else self.options).threshold

    def health(self) -> list[health.Finding]:
        return health.examine(self)

    def density(self, feature: str, grid: Column) -> Floats:
        """The fitted p(x | c), by class and value."""
        return np.exp(log_density(self.predictor(exact=True), feature, grid).T)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return migrations.opened(data, cls)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model so that a crash leaves either the old file or the new one."""
        write_atomically(path, [self.to_bytes()])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls.from_bytes(Path(path).read_bytes())
        except ModelFileError as error:
            raise ModelFileError(f"{path}: {error}") from None

    def _update(self, encoded: EncodedRows | None) -> None:
        if encoded is None:
            return
        matrix, features, labels, weights, spellings, retyped, replaces = encoded
        vocabulary, statistics, calibration = self.vocabulary, self.statistics, self.calibration
        sizes = len(vocabulary.features), len(vocabulary.classes)
        if retyped or sizes != (statistics.features, statistics.classes):
            self.restart(retyped)
        start, step = 0, max(VALUES_AT_ONCE // max(len(features), 1), 1)
        while start < len(labels):
            # The budget counts, and the calibration closes its blocks, at fixed numbers of events.
            most = min(step, RECENT - self.events % RECENT) if self.options.budget else step
            some = labels[start : start + (min(most, calibration.room) if calibration else most)]
            stop = start + (calibration.features.admit(some) if calibration else len(some))
            for row in filter(replaces.get, range(start, stop)) if replaces else ():
                (replaced, before), now = replaces[row], self.events + row - start + 1
                pair = list(vocabulary.classes)[labels[row]], replaced
                weight = float(weights[row] if np.isnan(before) else before)
                self.replacements.add(pair, weight, now, statistics.decay)
                statistics.is_provisional = True
            rows, start, self._exact = slice(start, stop), stop, None
            batch = statistics.pack(matrix[rows], features, labels[rows], weights[rows])
            statistics.update(batch)
            # Unless something reads the recent events on the way, only the last need to be kept.
            following = 0 if calibration or self.options.budget else len(labels) - stop
            self.common.blur(batch, RECENT - following)
            self.recent.add(batch)
            if calibration and not calibration.room:
                statistics.judge_arrivals(self._lagging())
                calibration.close_block(self.replacements, vocabulary.classes)
            if not self.events % RECENT and (alerts := self._budget()):
                budget.count_alerts(self, self.predictor(exact=True), *alerts)
                self._exact = None
        self.common.note(spellings)

    def _lagging(self) -> Side | None:
        """The side whose labels come later than the other's, if it is known."""
        if (job := self.job) and job.get("default_label") and job.get("label_order") == "arrival":
            return "common"
        return "rare" if self.replacements else None

    def _budget(self) -> tuple[str, float] | None:
        """The class of alerts and their share, once the model has that class, and kept events."""
        shares = (self.options.budget or {}) if self.calibration or self.recent.size else {}
        return next((it for it in shares.items() if self.class_events.get(it[0])), None)
