"""How well the model predicted recent labels, beside the prior. Each version stores these sums.

They fade with the number of labelled events, so the figures describe the last thousand or so
whatever the rate. With a rare class they reach further back, to hold enough of its events.
"""

import math
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamnb.evaluation import scores
from streamnb.evaluation.ranking import Histogram, Threshold, logits
from streamnb.jit import Flags, Floats, Ints
from streamnb.model.input import values
from streamnb.model.input.columns import Column
from streamnb.model.input.encoding import apply_rule
from streamnb.model.input.labelled import replaced_label
from streamnb.model.input.vocabulary import WILD

HALF_LIFE = 500
# In nats. If the model is right about its odds, a spell has a chance of exp(-30) to cost this much.
SURPRISING = 30.0
# The log-likelihood ratio, in nats, at which a class's labels are taken to have gone missing.
SHORT = 10.0
# The feed is dead after a silence that should have had this many real labels, that is this many
# times the longest lately, since real labels come in bursts, and that has this many default labels.
_EXPECTED, _TIMES_LONGEST, _SHORTEST = 30, 3, 1000
# The real labels to judge by. Rare ones come slowly, and need more to span a day's ups and downs.
_FEWEST_REALS = 20, 100
_FADING = 0.05  # What each default label takes off the longest silence, so an outage is forgotten.
_LOGITS = np.linspace(-16.0, 16.0, 161)  # Between the bins of a ranking.


class RecentScores(Struct, frozen=True):
    """Faded sums. `gaps` is confidence minus correctness, in ten bins of confidence."""

    weight: float = 0.0
    correct: float = 0.0
    loss: float = 0.0
    gaps: tuple[float, ...] = (0.0,) * scores.BINS
    surplus: float = 0.0  # What `loss` would gain if every label had the weight 1.
    squares: float = 0.0  # Of the weights.

    def figures(self) -> dict[str, float]:
        return {
            "accuracy": min(max(self.correct / self.weight, 0.0), 1.0),
            "log_loss": max(self.loss / self.weight, 0.0),
            "ece": scores.calibration_error(self.gaps, self.weight),
        }

    def after(
        self,
        posteriors: Floats,
        truth: Ints,
        events: int,
        half_life: float = HALF_LIFE,
        withdrawn: tuple[Ints, Floats] | None = None,
        weights: Floats | None = None,
    ) -> "RecentScores":
        """With a sample that stands for `events` more. A truth of -1 is a class not yet known.

        `withdrawn` has the label and the weight with which each row was counted before, if it was.
        """
        kept, each = _fading(events, len(truth), half_life)
        weights = np.ones(len(truth)) if weights is None else weights
        sums = scores.add_by_confidence(np.zeros((scores.BINS, 4)), posteriors, truth, weights)
        earlier, taken = withdrawn or (truth, 0 * weights)
        rows = taken > 0
        scores.add_by_confidence(sums, posteriors[rows], earlier[rows], -taken[rows])
        added = scores.log_losses(posteriors, truth) @ (np.sign(weights) - weights)
        added -= scores.log_losses(posteriors[rows], earlier[rows]) @ (1 - taken[rows])
        surplus = kept * self.surplus + each * float(added)
        squares = kept * self.squares + each * float(weights @ weights - taken @ taken)
        weight, confidence, hits, loss = each * sums.T
        before = np.array([self.weight, self.correct, self.loss])
        totals = (kept * before + np.sum([weight, hits, loss], axis=1)).tolist()
        gaps = tuple((kept * np.array(self.gaps) + confidence - hits).tolist())
        return RecentScores(totals[0], totals[1], totals[2], gaps, surplus, squares)


class RecentRanking(Struct, frozen=True):
    """Faded counts of events by their posterior for the class `positive`, from the lowest up."""

    positive: str
    positives: tuple[float, ...] = (0.0,) * (len(_LOGITS) + 1)
    events: tuple[float, ...] = (0.0,) * (len(_LOGITS) + 1)

    def histogram(self) -> Histogram:
        lowest = np.concatenate([[0.0], 1 / (1 + np.exp(-_LOGITS))])
        # A newer version scores the label that takes another back, often into a neighbouring bin.
        # So a count can be negative, and is made up from the nearest bins above, or else below.
        sums = np.cumsum([self.positives, np.subtract(self.events, self.positives)], axis=1)
        sums = np.minimum(np.maximum.accumulate(sums, axis=1), sums[:, -1:])
        positives, negatives = np.diff(sums.clip(0.0), prepend=0.0)
        bins = np.array([lowest, positives, positives + negatives])[:, ::-1]
        return Histogram(*bins[:, bins[2] > 0])

    def after(
        self, posteriors: Floats, of_class: Floats, of_all: Floats, count: int, half_life: float
    ) -> "RecentRanking":
        """With what each of a sample of `count` events adds to those `of_class` and `of_all`."""
        kept, each = _fading(count, len(posteriors), half_life)
        bins, size = np.searchsorted(_LOGITS, logits(posteriors), "right"), len(self.events)
        positives = kept * np.array(self.positives) + each * np.bincount(bins, of_class, size)
        events = kept * np.array(self.events) + each * np.bincount(bins, of_all, size)
        return RecentRanking(self.positive, tuple(positives.tolist()), tuple(events.tolist()))


class Quality(Struct, frozen=True):
    model: RecentScores = RecentScores()
    prior: RecentScores = RecentScores()
    deficit: float = 0.0  # How much more than the prior the model has lost in its latest bad spell.
    tolerance: float = 1.0  # The multiple of the prior's loss from which the model is behind.
    ranking: RecentRanking | None = None
    # By rare class, the evidence that fewer of its labels come than an older version expects.
    shortfalls: dict[str, float] = {}

    def figures(self) -> dict[str, dict[str, float]]:
        """Of the "model" and the "prior", once they have been measured."""
        if not (self.model.weight > 0 and self.prior.weight > 0):
            return {}
        model, prior = self.model.figures(), self.prior.figures()
        if self.ranking and (ranked := (bins := self.ranking.histogram()).figures()):
            share = float(bins.positives.sum() / bins.events.sum())
            model, prior = ranked | model, {"average_precision": share, "roc_auc": 0.5} | prior
        return {"model": model, "prior": prior}

    def thresholds(self, *alert_rates: float) -> list[Threshold]:
        if self.ranking and (bins := self.ranking.histogram()).positives.any():
            return bins.within(*alert_rates)
        return []

    def excess_loss(self) -> float:
        """In nats, what recent labels cost the model in all, beyond what is tolerated.

        The weights decide whether it is behind. But one heavy miss is little evidence, so labels
        count alike, or as their effective number, (Σw)² / Σw², whichever shows more.
        """
        own = self.model
        weighted = own.loss - self.tolerance * self.prior.loss
        plain = weighted + own.surplus - self.tolerance * self.prior.surplus
        effective = weighted * own.weight / max(own.squares, own.weight, 1e-300)
        return (max(plain, effective) if weighted > 0 else weighted) * HALF_LIFE / math.log(2)

    def is_worse_than_prior(self) -> bool:
        return self.excess_loss() > SURPRISING

    def is_surprised(self) -> bool:
        return self.deficit > SURPRISING

    def short_classes(self) -> list[str]:
        return [name for name, evidence in self.shortfalls.items() if evidence > SHORT]


class LabelWatch(Struct, frozen=True):
    """Whether real labels still come. Under a `default_label`, a dead feed looks like a good day.

    Lengths are in default labels. `good` is the last version that had no unusual silence.
    """

    reals: int = 0
    lead: int = 0  # Before the first real label.
    span: int = 0  # From the first real label to the last.
    silence: int = 0  # Since the last.
    longest: float = 0.0
    good: int = 0
    before_outage: int | None = None  # What `good` was when a dead feed last came back.
    due: int | None = None  # When the first default label's window closes, and then 0.
    pause: int = 0  # The last long silence, less all that has come since.
    expected: float = 0.0  # The model's share of real labels, as of then or once it has one.

    def after(self, is_real: Flags, is_default: Flags) -> "LabelWatch":
        """With the next records of the labelled topic."""
        clock = self.silence + np.cumsum(is_default)
        # Until a window has closed only real labels may come, which says nothing of their rate.
        places = clock[is_real & ((clock > 0) | (self.span > 0))]
        if not len(places):
            return replace(self, silence=int(clock.max(initial=self.silence)))
        gaps = np.diff(places, prepend=0 if self.reals else places[0])
        span, longest = int(gaps.sum()), max(self.longest - _FADING * gaps.sum(), gaps.max())
        reals, silence = self.reals + len(places), int(clock[-1] - places[-1])
        ended = replace(self, span=span + self.span, before_outage=self.last_good())
        lead = self.lead if self.reals else int(places[0])
        ended = replace(ended, pause=max(self.pause - span, int(gaps.max())))
        return replace(ended, reals=reals, lead=lead, silence=silence, longest=float(longest))

    def at(self, now: int, window: int, reals: float, labels: float) -> "LabelWatch":
        """With the clock, once default labels come, and the model's counts. For a `window` one kind
        of label is ahead of the other. A few real labels may be luck, and give no share."""
        due = now + window if self.due is None else self.due
        share = reals / labels if reals >= _FEWEST_REALS[0] else 0.0
        # Labels may pause overnight, so a silence must also be as long as all that was seen by now.
        seen = self.lead + self.span + self.silence
        share = min(share, _EXPECTED / max(seen - 1, 1))  # Less one, as `is_dead` asks for more.
        return replace(self, due=0, expected=share) if due <= now else replace(self, due=due)

    def spell(self) -> float:
        """How many default labels may lie between two batches of real ones."""
        return max(self.pause, self.silence, self.lead - _FADING * self.span)

    def published(self, version: int) -> "LabelWatch":
        return replace(self, good=version) if self.silence <= self.longest else self

    def is_dead(self) -> bool:
        """A few real labels, or one batch, show no rate. Then the model's share must agree."""
        usual = self.span / max(self.reals, 1)
        limit = max(_EXPECTED * usual, _TIMES_LONGEST * self.longest, _SHORTEST)
        has_rate = self.span >= _SHORTEST and self.reals >= np.clip(usual, *_FEWEST_REALS)
        return self.silence > limit and bool(has_rate or self.silence * self.expected > _EXPECTED)

    def last_good(self) -> int | None:
        """The version before the latest outage, which may be over."""
        return self.good if self.is_dead() else self.before_outage

    def warning(self) -> str:
        return (
            f"labels have stopped: the last {self.silence:,} events all got the default label, and "
            "the model is learning that; mend their source, and if the missed labels will never "
            f"come, roll back to version {self.good}"
        )


def weighed(weights: Column, replaces: Column, mean: float) -> tuple[Floats, Any, Floats]:
    """Each label's weight, the provisional label that it takes back, and that one's weight.

    Weights are multiples of a model's `mean`, and 0 where it would refuse the label.
    """
    given, each, _ = apply_rule(values.weight, weights, 0.0)
    earlier, which, _ = apply_rule(replaced_label, replaces, ("", 0.0))
    amounts = np.array([it / mean if it / mean <= WILD else 0.0 for it in given])[each]
    names, had = np.array(earlier, object).reshape(-1, 2)[which].T
    taken = np.where(np.isnan(had := had.astype(float) / mean), amounts, had)
    return amounts, names, taken * ((names != "") & (amounts > 0) & (taken <= WILD))


def _fading(events: int, tested: int, half_life: float) -> tuple[float, float]:
    """What is kept of the sums, and what each tested event adds.

    A fresh event adds the same under any half-life, so the half-life may change as the stream does.
    """
    kept = 0.5 ** (events / half_life)
    return kept, (1 - kept) * half_life / HALF_LIFE / tested
