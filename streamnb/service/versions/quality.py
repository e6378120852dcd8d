"""How well the model predicts recent labelled events before it learns them, beside the prior.

Sums decay with the number of labelled events, so the figures describe the last thousand or so
whatever the rate. Testing costs more than learning, so a large batch is tested on a sample.

Bad labels that come a few at a time hardly move those figures, since the model adapts within dozens
of events. Page's cumulative sum of the model's loss less the prior's sees even that short spell.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from msgspec import Struct

from streamnb._jit import Floats, Ints
from streamnb.errors import Refused
from streamnb.evaluation import scores
from streamnb.model.engine import Engine
from streamnb.model.input import values

_HALF_LIFE = 500
_SAMPLE = 128
_FEWEST_EVENTS = 20  # A model of fewer can be sure and wrong, which would set off alerts.
# In nats. If the model is right about its odds, a spell has a chance of exp(-30) to cost this much.
_SURPRISING = 30.0


class RecentScores(Struct, frozen=True):
    """Decayed sums. `gaps` is confidence minus correctness, in ten bins of confidence."""

    weight: float = 0.0
    correct: float = 0.0
    loss: float = 0.0
    gaps: tuple[float, ...] = (0.0,) * scores.BINS

    def figures(self) -> dict[str, float] | None:
        if not self.weight > 0:
            return None
        return {
            "accuracy": self.correct / self.weight,
            "log_loss": self.loss / self.weight,
            "ece": scores.calibration_error(self.gaps, self.weight),
        }

    def after(self, posteriors: Floats, truth: Ints, events: int) -> "RecentScores":
        """With a sample that stands for `events` more. A truth of -1 is a class not yet known."""
        kept = 0.5 ** (events / _HALF_LIFE)
        sums = scores.add_by_confidence(np.zeros((scores.BINS, 4)), posteriors, truth)
        _, confidence, hits, loss = sums.T * (1 - kept) / len(truth)
        return RecentScores(
            weight=kept * self.weight + 1 - kept,
            correct=kept * self.correct + float(hits.sum()),
            loss=kept * self.loss + float(loss.sum()),
            gaps=tuple((kept * np.array(self.gaps) + confidence - hits).tolist()),
        )


class Quality(Struct, frozen=True):
    model: RecentScores = RecentScores()
    prior: RecentScores = RecentScores()
    deficit: float = 0.0  # How much more than the prior the model has lost in its latest bad spell.

    def is_surprised(self) -> bool:
        return self.deficit > _SURPRISING

    def after_testing(
        self, engine: Engine, features: Sequence[Mapping[str, object]], labels: Sequence[object]
    ) -> "Quality":
        if len(engine.classes) < 2 or engine.events < _FEWEST_EVENTS or not features:
            return self
        predictor = engine.predictor(exact=True)
        # Not a fixed stride, which could fall in step with a pattern in the labels.
        shuffled = np.random.default_rng(engine.events).permutation(len(features))
        sample = sorted(shuffled[:_SAMPLE].tolist())
        rows, refusals = predictor.encode([features[row] for row in sample])
        known = {}
        for index, row in enumerate(sample):
            with suppress(Refused):
                if index not in refusals:
                    known[index] = values.label(labels[row])
        if not known:
            return self
        truth = scores.columns_of(known.values(), predictor.classes)
        posteriors = predictor.posteriors(rows[[*known]])
        events = len(features) * len(known) // len(sample)
        prior = np.broadcast_to(predictor.prior, posteriors.shape)
        deficit = self.deficit
        for excess in (
            scores.log_losses(posteriors, truth) - scores.log_losses(prior, truth)
        ).tolist():
            deficit = min(max(deficit + excess, 0.0), 2 * _SURPRISING)  # Capped, to clear soon.
        return Quality(
            self.model.after(posteriors, truth, events),
            self.prior.after(prior, truth, events),
            deficit,
        )
