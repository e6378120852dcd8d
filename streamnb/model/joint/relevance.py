"""Which features deserve a place in the joint terms.

Relevance is a feature's mutual information with the class over a few bins, less what chance would
give. A feature that says nothing alone, like a coordinate of a checkerboard, also gets half of what
it adds to its best partner.
"""

import itertools
import math

import numpy as np

from streamnb._jit import Flags, Floats, Ints, kernel

BINS = 8
# Pairs are tried among this many features.
SCREENED = 48
# In nats. Every feature that varies has some chance to be used.
LEAST = 0.002


def relevance(sample: Floats, classes: Ints, discrete: Flags) -> Floats:
    """For each column; 0 for one that is constant, or is a category that hardly ever repeats."""
    bins = np.array([_binned(*each) for each in zip(sample.T, discrete, strict=True)])
    usable = np.flatnonzero(bins.max(axis=1) > 0)
    alone = np.zeros(len(bins))
    alone[usable] = _information(bins, np.c_[usable, usable], classes, 0.0).clip(0.0)
    screened = usable[np.argsort(-alone[usable], kind="stable")[:SCREENED]]
    pairs = np.array([*itertools.combinations(screened, 2)], np.int64).reshape(-1, 2)
    # Of so many pairs some are bound to look good, so a gain must stand out from chance.
    gains = _information(bins, pairs, classes, 3.0) - alone[pairs].sum(axis=1)
    together = np.zeros(len(bins))
    np.maximum.at(together, pairs, gains[:, None] / 2)
    return np.where(bins.max(axis=1) > 0, alone + together + LEAST, 0.0)


def _binned(column: Floats, is_discrete: bool) -> Ints:
    """Quantiles, or the commonest categories; -1 for missing."""
    out, present = np.full(len(column), -1), ~np.isnan(column)
    _, places, counts = np.unique(column[present], return_inverse=True, return_counts=True)
    if not is_discrete:
        bins = (2 * np.cumsum(counts) - counts) * BINS // (2 * len(places))
        out[present] = (bins - bins[0])[places]
    elif 2 * (counts == 1).sum() < len(places):
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        out[present] = np.minimum(ranks, BINS - 1)[places]
    return out


@kernel
def _information(bins: Ints, pairs: Ints, classes: Ints, caution: float) -> Floats:
    """Nats an event that each pair tells of the class, less its bias and `caution` deviations."""
    out, labels = np.zeros(len(pairs)), 0
    for label in classes:
        labels = max(labels, label + 1)
    for number in range(len(pairs)):
        table = np.zeros((BINS * BINS + 1, labels + 1))  # The last row and column are totals.
        for row, label in enumerate(classes):
            first, second = bins[pairs[number, 0], row], bins[pairs[number, 1], row]
            if first >= 0 and second >= 0:
                for cell in (first * BINS + second, BINS * BINS):
                    table[cell, label] += 1.0
                    table[cell, labels] += 1.0
        nats, cells, seen = 0.0, -1.0, -1.0
        for label in range(labels):
            seen += table[-1, label] > 0.0
        for cell in range(BINS * BINS):
            cells += table[cell, labels] > 0.0
            for label in range(labels):
                if table[cell, label] > 0.0:
                    expected = table[cell, labels] * table[-1, label] / table[-1, labels]
                    nats += table[cell, label] * math.log(table[cell, label] / expected)
        # By chance alone, twice the nats follow a chi-squared distribution.
        bias = max(cells, 0.0) * max(seen, 0.0) / 2
        out[number] = (nats - bias - caution * math.sqrt(bias)) / len(classes)
    return out
