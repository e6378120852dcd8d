"""Labels that replace provisional ones, and the correction for having learned those events twice.

An event that is learned early with a default label, and again when its real label comes, makes
the default class look as if it also held the others' events (Ktena et al., 2019). If r_c is the
share of class c's weight that came as replacements, true posteriors p give records whose labels are
in proportion to p_c, and to p_default + Σ r_c · p_c.

A calibrated model fits p to the labels through that relation (Patrini et al., 2017). Any other
learns the records' posteriors, and has the sum taken out again when it scores. A model may have
learned final labels before provisional ones, so new events are fitted with the r of late.
"""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from streamnb.jit import Floats, Reals, Structured, inlined
from streamnb.lanes import padded
from streamnb.model.limits import MAX_CLASSES

# Noise can take the difference below zero, so the default keeps this share of its raw posterior.
LEAST_KEPT = 0.01
_LATELY = 30.0  # The r of late is a mean over the weight of about this many replacements.
_Amount = Annotated[float, Meta(ge=0, le=1e300)]


class Tally(NamedTuple):
    """As a class's tally: all the weight, the faded weight, the events, and the latest's number."""

    total: _Amount = 0.0
    recent: _Amount = 0.0
    seen: _Amount = 0.0
    time: _Amount = 0.0
    lately: _Amount = 0.0  # The r of late.
    pending: _Amount = 0.0  # The weight that is not in it yet.


class Replacements(dict[tuple[str, str], Tally]):
    """By the real label and the one that it replaced."""

    def add(self, pair: tuple[str, str], weight: float, now: int, decay: float) -> None:
        if pair in self or len(self) < 4 * MAX_CLASSES:
            total, recent, seen, time, lately, due = self.get(pair, Tally())
            recent = recent * math.exp(decay * (time - now)) + weight
            self[pair] = Tally(total + weight, recent, seen + 1, float(now), lately, due + weight)

    def close_block(self, numbers: dict[str, int], totals: Floats, added: Reals) -> None:
        """Move each r of late. By class, `totals` is all the weight, and `added` the block's."""
        for pair, it in self.items():
            if it.total and pair[0] in numbers and (weight := float(added[numbers[pair[0]]])):
                rate = -it.seen / it.total / _LATELY
                step = math.expm1(rate * weight) / math.expm1(rate * totals[numbers[pair[0]]])
                lately = it.lately + min(step, 1.0) * (it.pending / weight - it.lately)
                self[pair] = it._replace(lately=max(lately, 0.0), pending=0.0)

    def shares(self, classes: Sequence[str], tallies: Structured, decay: float) -> Floats:
        """Overall and of late, r by real class and replaced one. `tallies` are of `classes`."""
        shares = np.zeros((2, *(len(classes) if self else 0,) * 2))
        for (label, name), tally in self.items():
            if name in classes and label in classes:
                whole = tallies[place := classes.index(label)]
                recent = tally.recent * math.exp(decay * min(tally.time - whole["time"], 0.0))
                overall = recent / max(whole["recent"], 1e-300)
                shares[:, place, classes.index(name)] = overall, tally.lately
        return shares


def kept(raw: Floats, shares: Floats) -> Floats:
    """The factors that take the replaced labels out of records' posteriors."""
    return np.maximum(1.0 - raw @ shares / np.maximum(raw, 1e-300), LEAST_KEPT)


def true_log_prior(raw: Floats, shares: Floats) -> Floats:
    """From the log of each class's share of the records."""
    if not len(shares):
        return raw
    logs = raw + np.log(kept(np.exp(raw), shares))
    return np.asarray(logs - np.logaddexp.reduce(logs))


def came_as(shares: Floats) -> Floats:
    """`shares` as `to_errors` reads them: a row for each replaced class, and then their sum."""
    if not len(shares):
        return shares
    # A label that replaces itself, with another weight, has an r of its class's records and not p.
    shares = shares / (1.0 - shares.diagonal()).clip(LEAST_KEPT)
    by_real = np.pad(shares, [(0, padded(len(shares)) - len(shares)), (0, 0)])
    return np.array([*by_real.T, by_real.sum(axis=1)])


@inlined
def to_errors(posteriors: Floats, label: int, came: Floats) -> float:
    """Turn true posteriors into the gradient of a record's log loss; returns its label's chance."""
    own = chance = posteriors[label] + 1e-300
    records = 1.0
    if len(came):
        for place, posterior in enumerate(posteriors):
            records += posterior * came[-1, place]
            chance += posterior * came[label, place]
        for place in range(len(posteriors)):
            posteriors[place] *= (1.0 + came[-1, place]) / records - came[label, place] / chance
    posteriors[label] -= own / chance
    return float(chance / records)
