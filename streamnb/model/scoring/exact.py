"""An immutable snapshot of the model that scores exactly. Any thread may use it.

A logit is a bias, one term for each feature that is present, and the joint terms. Scoring sums the
terms, explaining lists them, and `compiled` stores the features' terms in tables.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from streamnb._jit import Floats, Ints, loop
from streamnb.model.densities.fitted import Densities
from streamnb.model.densities.statistics import CHANNELS
from streamnb.model.input.encoding import Encoder
from streamnb.model.options import Options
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

    A class with a `threshold` is chosen exactly when its posterior reaches it.
    """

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
                merits[:, place] = np.where(posteriors[:, place] >= least, np.inf, -np.inf)
        return np.asarray(merits.argmax(axis=1))


class Predictor(Encoder):
    def __init__(self, state: State, densities: Densities) -> None:
        features, options = tuple(state.vocabulary.features), state.options
        super().__init__(features, features)
        self.numbers = np.arange(len(features))  # By column, its feature's number.
        self.classes, self.densities, log_prior = state.classes, densities, densities.log_prior
        self.decide = Decision(self.classes, options)
        tallies, decay = state.statistics.tallies[densities.classes], state.statistics.decay
        self.correction = state.replacements.correction(self.classes, tallies, decay)
        self.prior: Floats = self.corrected(np.exp(log_prior)[None])[0]
        is_learned = log_prior > -np.inf
        if state.calibration:
            self.weights = state.calibration.effective(densities)
            log_prior = np.where(is_learned, np.maximum(log_prior, LEAST_LOG_PRIOR), -np.inf)
        else:
            own = np.zeros((len(densities.normals), CHANNELS))
            self.weights = EffectiveWeights(np.zeros(len(log_prior)), densities.trust, own)
        self.joint, self.presence = self.weights.joint, self.weights.presence
        if options.priors:
            given = np.array([options.priors[name] for name in self.classes])
            self.prior = given / given.sum()
            raw = self.prior.copy()  # As if the replaced events had been learned twice.
            if self.correction:
                raw[self.correction.replaced] += self.prior @ self.correction.shares
            log_prior = np.log(raw)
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
        return self.corrected(self.raw_posteriors(rows))

    def corrected(self, raw: Floats) -> Floats:
        """Take out, in place, what came of learning some events twice."""
        return self.correction(raw) if self.correction else raw

    def raw_posteriors(self, rows: Floats) -> Floats:
        rows = self._checked(rows)
        out = np.empty((len(rows), len(self.classes)))
        step = max(BLOCK // (len(self.classes) * len(self.features)), 1)
        for start in range(0, len(rows), step):
            block = rows[start : start + step].T
            features, owners = np.divmod(np.flatnonzero(block == block), block.shape[1])  # Not NaN.
            terms = self.terms(features, block[features, owners])
            sums = np.zeros((2, block.shape[1], len(self.classes)))
            if self.joint is not None:
                sums[0] = self.joint.logits(rows[start : start + step])
            if len(self.presence):
                terms += self.presence[features]
            _posteriors(self.bias, owners, terms, sums, out[start : start + step])
        return out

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
        step = max(BLOCK // (len(self.classes) * len(self.features)), 1)
        blocks = [self._explain(rows[at : at + step], top) for at in range(0, len(rows) or 1, step)]
        return Explanations(*map(np.concatenate, zip(*blocks, strict=True)))

    def terms(self, features: Ints, values: Floats) -> Floats:
        """What each value adds to each class's logit."""
        out, features = np.zeros((len(values), len(self.classes))), self.numbers[features]
        evidence = self.densities.evidence(features, values)
        _weigh(evidence, self.densities.index, self.weights.shared, self.weights.own, features, out)
        return out

    def terms_by_row(self, rows: Floats) -> Floats:
        """`terms` by row, feature and class; 0 for a missing value."""
        features, owners = (axis.copy() for axis in np.nonzero(~np.isnan(rows.T)))
        terms = np.zeros((*rows.shape, len(self.classes)))
        terms[owners, features] = self.terms(features, rows[owners, features])
        return terms

    def _explain(self, rows: Floats, top: int | None) -> Explanations:
        terms, every = self.terms_by_row(rows), np.arange(len(rows))
        if len(self.presence):
            terms += ~np.isnan(rows)[..., None] * self.presence
        biases = np.tile(np.maximum(self.bias, -CERTAIN * (rows.shape[1] + 1)), (len(rows), 1))
        if self.correction:  # It is of no one feature, so it joins the bias.
            factors = self.correction.kept(self.raw_posteriors(rows))
            biases[:, self.correction.replaced] += np.log(factors)
        others = biases + self.joint.logits(rows) if self.joint else biases
        # As for the posteriors, the number of zero densities counts before any logit.
        zeros, finite = np.where(others > -CERTAIN, 0.0, np.inf), terms
        if (is_zero := terms == -np.inf).any():
            zeros, finite = zeros + is_zero.sum(axis=1), np.where(is_zero, 0.0, terms)
        likeliest = np.lexsort((-others - np.einsum("rfc->rc", finite), zeros))[:, :2]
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


@loop
def _weigh(
    evidence: Floats, index: Ints, shared: Floats, own: Floats, features: Ints, out: Floats
) -> None:
    for point, feature in enumerate(features):
        for label, cell in enumerate(index[feature]):
            if cell >= 0:
                for channel in range(len(evidence)):
                    weight = shared[feature, channel] + own[cell, channel]
                    out[point, label] += weight * evidence[channel, point, label]


@loop
def _posteriors(bias: Floats, owners: Ints, terms: Floats, sums: Floats, out: Floats) -> None:
    """Sum each row's terms and normalise. Only classes with the fewest zero densities compete."""
    logits, zeros = sums[0], sums[1]
    for point, row in enumerate(owners):
        for label in range(len(bias)):
            if terms[point, label] < -1e300:
                zeros[row, label] += 1.0
            else:
                logits[row, label] += terms[point, label]
    for row in range(len(out)):
        fewest, top, total = math.inf, -math.inf, 0.0
        for label in range(len(bias)):
            fewest = min(fewest, zeros[row, label] if bias[label] > -math.inf else math.inf)
        for label in range(len(bias)):
            logit = logits[row, label] + bias[label]
            out[row, label] = logit if zeros[row, label] == fewest else -math.inf
            top = max(top, out[row, label])
        for label in range(len(bias)):
            out[row, label] = math.exp(out[row, label] - top)
            total += out[row, label]
        for label in range(len(bias)):
            out[row, label] /= total
