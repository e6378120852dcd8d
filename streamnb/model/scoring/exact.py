"""An immutable snapshot of the model that scores exactly. Any thread may use it.

A logit is a bias, one term for each feature that is present, and the joint terms. Scoring sums the
terms, explaining lists them, and `compiled` stores the features' terms in tables.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from streamnb.jit import Floats, Ints
from streamnb.model.densities.statistics import Densities
from streamnb.model.input.encoding import Encoder
from streamnb.model.options import Options
from streamnb.model.replacements import kept, true_log_prior
from streamnb.model.state import State
from streamnb.model.weights.calibration import EffectiveWeights
from streamnb.model.weights.descent import LEAST_LOG_PRIOR

# Terms (values times classes) computed at once, which keeps the working set in cache.
BLOCK = 2**15
# An explanation shows the textbook classifier's infinite log-odds as this, since JSON has none.
CERTAIN = 1e9


class Explanations(NamedTuple):
    """By row. The first `counts` of `features` have the largest `shares`; the rest are missing."""

    best: Ints
    second: Ints
    bias: Floats
    features: Ints
    shares: Floats
    counts: Ints


class Decision:
    """Gives each row's class: the most probable, or with costs the one of least expected cost.

    A class with a `threshold` is chosen exactly when its posterior reaches it. A budget gives it
    as `log_odds` too, which tell apart the posteriors that round to 1.
    """

    log_odds: float | None = None

    def __init__(self, classes: Sequence[str], options: Options) -> None:
        self._classes, self.threshold, self._costs = classes, options.threshold, None
        if costs := options.costs:
            table = [[costs.get(a, {}).get(p, float(a != p)) for p in classes] for a in classes]
            self._costs = np.array(table)

    def __call__(self, posteriors: Floats) -> Ints:
        merits = posteriors if self._costs is None else -(posteriors @ self._costs)
        for name, least in (self.threshold or {}).items():
            if name in self._classes:
                place, merits = self._classes.index(name), merits.copy()
                is_alert = posteriors[:, place] >= least
                if self.log_odds is not None:
                    is_alert = log_odds(posteriors, place) >= self.log_odds
                merits[:, place] = np.where(is_alert, np.inf, -np.inf)
        return np.asarray(merits.argmax(axis=1))


def log_odds(posteriors: Floats, place: int) -> Floats:
    own, others = posteriors[:, place], np.delete(posteriors, place, axis=1).sum(axis=1)
    return np.asarray(np.log(own.clip(1e-300)) - np.log(others.clip(1e-300)))


class Predictor(Encoder):
    def __init__(self, state: State, densities: Densities) -> None:
        features, options = tuple(state.vocabulary.features), state.options
        super().__init__(features, features)
        self.numbers = np.arange(len(features))  # By column, its feature's number.
        self.classes, self.densities = state.classes, densities
        self.decide = Decision(self.classes, options)
        tallies, decay = state.statistics.tallies[densities.classes], state.statistics.decay
        overall, lately = state.replacements.shares(self.classes, tallies, decay)
        self.correction = overall[:0] if state.calibration else overall
        self.replaced = lately if state.calibration else overall  # Among the recent events.
        log_prior = true_log_prior(densities.log_prior, overall)
        self.prior = self.learned_prior = np.exp(log_prior)
        is_learned = log_prior > -np.inf
        if state.calibration:
            self.weights = state.calibration.effective(densities)
            log_prior = np.where(is_learned, np.maximum(log_prior, LEAST_LOG_PRIOR), -np.inf)
        else:
            fixed = densities.trust.T[..., None].repeat(len(log_prior), axis=2)
            self.weights = EffectiveWeights(np.zeros(len(log_prior)), fixed)
        self.joint, self.presence = self.weights.joint, self.weights.presence
        if options.priors:
            given = np.array([options.priors[name] for name in self.classes])
            self.prior, log_prior = given / given.sum(), np.log(given / given.sum())
        if len(self.correction):  # The default's density holds the others as they came.
            gain = self.prior.clip(1e-100) / self.learned_prior.clip(1e-100)
            self.correction = overall * gain / gain[:, None]
            log_prior = densities.log_prior + np.log(gain)
        self.bias: Floats = log_prior + self.weights.bias * is_learned

    def narrowed(self, numbers: Ints) -> Self:
        """A predictor for rows with only these features, and those that the joint terms read.

        A model that has met many stray names then pays for none that a batch lacks.
        """
        numbers = np.union1d(numbers, self.joint.columns if self.joint else [0])
        narrow = copy.copy(self)
        Encoder.__init__(narrow, [self.schema[number] for number in numbers.tolist()], self.schema)
        narrow.numbers = numbers
        narrow.presence = self.presence[numbers] if len(self.presence) else self.presence
        if self.joint is not None:
            narrow.joint = copy.copy(self.joint)
            narrow.joint.columns = numbers.searchsorted(self.joint.columns)
        return narrow

    def widened(self, rows: Floats) -> Floats:
        """A copy of its rows, with a column for each of the model's features."""
        out = np.full((len(rows), len(self.densities.index)), np.nan)
        out[:, self.numbers] = rows
        return out

    def posteriors(self, rows: Floats) -> Floats:
        """By row and class. A row with no values gets the bias alone."""
        raw = self.raw_posteriors(rows)
        if len(self.correction):
            raw *= kept(raw, self.correction)
            raw /= raw.sum(axis=1, keepdims=True)
        return raw

    def raw_posteriors(self, rows: Floats) -> Floats:
        """Only the classes with the fewest zero densities compete."""
        rows, out = self._checked(rows), np.empty((len(rows), len(self.classes)))
        for some in self.blocks(len(rows)):
            _, logits, zeros = self._logits(rows[some])
            if not self.densities.bounded:
                logits[zeros > zeros.min(axis=1, keepdims=True)] = -np.inf
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            out[some] = odds / odds.sum(axis=1, keepdims=True)
        return out

    def blocks(self, rows: int, least: int = 1) -> Iterator[slice]:
        """At least one slice, each of as many rows as have their terms in cache together."""
        step = max(BLOCK // (len(self.classes) * len(self.features)), least)
        return (slice(start, start + step) for start in range(0, rows or 1, step))

    def explain(self, rows: Floats, top: int | None = None) -> list[dict[str, object]]:
        """Each feature's share of the log-odds between a row's two most probable classes."""
        found = zip(*(part.tolist() for part in self.explanations(rows, top)), strict=True)
        return [
            {
                "class": self.classes[best],
                "versus": self.classes[second] if second != best else None,
                "bias": bias,
                "features": {self.features[features[n]]: shares[n] for n in range(count)},
            }
            for best, second, bias, features, shares, count in found
        ]

    def explanations(self, rows: Floats, top: int | None = None) -> Explanations:
        rows = self._checked(rows)
        blocks = [self._explain(rows[some], top) for some in self.blocks(len(rows))]
        return Explanations(*map(np.concatenate, zip(*blocks, strict=True)))

    def terms(self, features: Ints, values: Floats) -> Floats:
        """What each value adds to each class's logit."""
        evidence = self.densities.evidence(numbers := self.numbers[features], values)
        weights = self.weights.features.take(numbers, axis=1)
        return np.asarray(np.einsum("kpc,kpc->pc", weights, evidence))

    def terms_by_row(self, rows: Floats) -> Floats:
        """`terms` by row, feature and class; 0 for a missing value."""
        features, owners = np.divmod(np.flatnonzero(~np.isnan(rows.T)), max(len(rows), 1))
        terms = np.zeros((*rows.shape, len(self.classes)))
        terms[owners, features] = self.terms(features, rows[owners, features])
        return terms

    def _logits(self, rows: Floats) -> tuple[Floats, Floats, Floats]:
        """The features' terms, each class's logit but for zero densities, and how many it has."""
        terms = finite = self.terms_by_row(rows)
        if len(self.presence):
            terms += ~np.isnan(rows)[..., None] * self.presence
        logits = self.joint.logits(rows) if self.joint else np.zeros(terms.shape[::2])
        zeros = np.zeros(logits.shape)
        if not self.densities.bounded:  # A class with no prior comes last.
            zeros += (terms < -1e300).sum(axis=1) + 1e6 * (self.bias == -np.inf)
            finite = np.where(terms < -1e300, 0.0, terms)
        return terms, logits + self.bias + np.einsum("rfc->rc", finite), zeros

    def _explain(self, rows: Floats, top: int | None) -> Explanations:
        (terms, logits, zeros), every = self._logits(rows), np.arange(len(rows))
        biases = np.tile(np.maximum(self.bias, -CERTAIN * (rows.shape[1] + 1)), (len(rows), 1))
        if len(self.correction):  # It is of no one feature, so it joins the bias.
            factors = np.log(kept(self.raw_posteriors(rows), self.correction))
            biases, logits = biases + factors, logits + factors
        likeliest = np.lexsort((-logits, zeros))[:, :2]
        best, second = likeliest[:, 0], likeliest[:, -1]
        firsts, seconds = (terms[every, :, classes] for classes in (best, second))
        shares = np.nan_to_num(firsts, neginf=-CERTAIN) - np.nan_to_num(seconds, neginf=-CERTAIN)
        if self.joint:
            self.joint.divide(rows, best, second, shares)
        is_present = ~np.isnan(rows)
        order = np.argsort(np.where(is_present, -np.abs(shares), 1.0), kind="stable")[:, :top]
        counts = np.minimum(is_present.sum(axis=1), order.shape[1])
        bias = biases[every, best] - biases[every, second]
        return Explanations(best, second, bias, order, shares[every[:, None], order], counts)

    def _checked(self, rows: Floats) -> Floats:
        """`rows` as kernels need them: they check no bounds, and compile again for each layout."""
        if rows.ndim != 2 or rows.shape[1] != len(self.features):
            raise ValueError(f"expected rows of {len(self.features)} features, got {rows.shape}")
        return rows if rows.flags.carray and rows.dtype == np.float64 else rows.astype(float, "C")
