"""Gradient steps on the log loss, which learn how far to trust each feature.

    sum(c) = bias(c) + Σ_feature Σ_channel (start + shared + own(c)) · evidence(c)

Each event is scored before it is learned, on densities frozen into tables, so its step is an honest
test. Each event also replays one from a sample of the past. Without that, a file sorted by class
would leave the weights believing in its last class alone.

The steps follow a drift quickly, and so jitter when there is none. The stack therefore gets two
terms: the sum under the weights' running mean, and what the latest weights add to that. The latest
are tested a little out of date, as a served model is, or a few labels in a row would flatter them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb._jit import Flags, Floats, Ints, Record, Records, helper, inlined, loop
from streamnb.model.samples import Slots

CHANNELS = 4
# The last channel, the slope, is the same for every class, so a shared weight could not matter.
SHARED_CHANNELS = 3
# Step sizes. Those of a feature's weights are divided by the root of the number of features. A
# class's own weights move less than the shared ones, but for the slope, which has no shared one.
SHARED_RATE = 0.2
OWN_RATES = (0.1, 0.1, 0.1, 0.6)
BIAS_RATE = 0.2
TEMPERATURE_RATE = 0.15
# AdaGrad's sums stop here, so that steps never shrink to nothing.
MOST_SQUARES = 1000.0
# A class's weights are left alone when its probability is this close to right.
NEGLIGIBLE = 1e-3
# A run of one label is a burst, and teaches the weights nothing, once it is this long and its
# log probability under the prior this low.
BURST_LENGTH = 64
BURST_SURPRISE = -14.0
# The mean and the lagged copy of the weights are updated after this many events.
LAG = 32
# The mean spans the latter half of all the loss so far, or this many nats if that is less.
MEAN_SPAN = 3000.0

# What is kept of each weight, beside its channels.
KINDS = 4
VALUE, SQUARES, LAGGED, MEAN = range(KINDS)
PROGRESS = np.dtype(
    [(name, "<i8") for name in ("frozen_at", "due", "run_label", "run_length")]
    + [(name, "<f8") for name in ("rate", "mean_weight", "log_scale", "scale_squares")]
    + [("block_start", "<i8"), ("loss", "<f8"), ("latest_loss", "<f8")]
)


class Weights(NamedTuple):
    shared: Floats  # By feature, kind and channel.
    own: Floats  # By cell, kind and channel.
    bias: Floats  # By class and kind, with one channel.


class Tests(NamedTuple):
    """What the stack learns from."""

    importances: Floats  # By event; 0 for one that is no fair test.
    sums: Floats  # By term (the mean's, then what the latest weights add), event and place.


class Frozen(NamedTuple):
    """Evidence at knots, for the classes and features that have been seen often enough."""

    classes: Ints
    log_prior: Floats
    optimism: Floats  # By place in `classes` and channel: the evidence an event lends itself.
    patience: Ints  # By class: its further events until the tables are due.
    starts: Ints  # By feature: its knots.
    categorical: Flags
    initial: Floats  # By feature and channel.
    cells: Ints  # By feature and place in `classes`.
    knots: Floats
    # By knot, place in `classes` and channel. A category's second channel is its first with one
    # event of that class left out.
    evidence: NDArray[np.float32]


class Scratch(NamedTuple):
    places: Ints  # By class: its place in `Frozen.classes`, or -1.
    features: Ints
    evidence: Floats  # By entry, place and channel.
    logits: Floats
    errors: Floats
    gradients: Floats  # By channel.


@helper
def _look_up(frozen: Frozen, events: Slots, slot: int, replayed: int, scratch: Scratch) -> int:
    """Put one event's evidence in `scratch`; returns how many entries have any.

    `replayed` is the place of its class if the tables have already counted it, else -1. Its own
    part in them is then discounted, or the weights would learn to trust a rare class's noise.
    """
    kept = 0
    for entry in range(events.lengths[slot]):
        feature, value = np.int64(events.features[slot, entry]), events.values[slot, entry]
        if feature >= len(frozen.categorical):
            continue
        knot = frozen.starts[feature]
        span = frozen.starts[feature + 1] - knot
        if span == 0:
            continue
        last = knot + span - 1
        while span > 1:
            half = span >> 1
            knot += half * (frozen.knots[np.uint64(knot + half)] <= value)
            span -= half
        here, out = frozen.evidence[knot], scratch.evidence[kept]
        if frozen.categorical[feature]:
            if frozen.knots[knot] != value:
                continue
            for place in range(len(out)):
                out[place, 0] = here[place, 1 if place == replayed else 0]
                for channel in range(1, CHANNELS):
                    out[place, channel] = 0.0
        else:
            after = min(knot + 1, last)
            gap = frozen.knots[after] - frozen.knots[knot]
            along = max(value - frozen.knots[knot], 0.0) / gap if gap > 0.0 else 0.0
            there = frozen.evidence[after]
            for place in range(len(out)):
                for channel in range(CHANNELS):
                    low = np.float64(here[place, channel])
                    out[place, channel] = low + along * (there[place, channel] - low)
            for channel in range(CHANNELS if replayed >= 0 else 0):
                if frozen.initial[feature, channel] > 0.0:
                    out[replayed, channel] -= frozen.optimism[replayed, channel]
        scratch.features[kept] = feature
        kept += 1
    return kept


@helper
def _sum(
    frozen: Frozen, weights: Weights, kind: Any, scratch: Scratch, length: int, out: Floats
) -> None:
    for place, label in enumerate(frozen.classes):
        out[place] = weights.bias[label, kind, 0]
    for entry in range(length):
        feature = np.uint64(scratch.features[entry])
        initial, shared = frozen.initial[feature], weights.shared[feature, kind]
        for place in range(len(out)):
            cell = frozen.cells[feature, place]
            if cell >= 0:
                own, total = weights.own[np.uint64(cell), kind], 0.0
                for channel in range(CHANNELS):
                    weight = initial[channel] + shared[channel] + own[channel]
                    total += weight * scratch.evidence[entry, place, channel]
                out[place] += total


@helper
def _errors(scratch: Scratch, truth: int, scale: float, importance: float) -> float:
    """The log loss's gradient by logit; returns the loss."""
    logits, errors = scratch.logits, scratch.errors
    top = logits[0]
    for logit in logits:
        top = max(top, logit)
    total = 0.0
    for place in range(len(logits)):
        errors[place] = math.exp(scale * (logits[place] - top))
        total += errors[place]
    for place in range(len(logits)):
        errors[place] = importance * (errors[place] / total - (place == truth))
    return float(importance * (math.log(total) + scale * (top - logits[truth])))


@inlined
def _nudge(weights: Floats, number: int, channel: int, gradient: float, rate: float) -> None:
    """AdaGrad (Duchi, Hazan and Singer, 2011)."""
    at = np.uint64(number)
    squares = weights[at, SQUARES, channel] + gradient * gradient
    weights[at, VALUE, channel] -= rate * gradient / math.sqrt(1.0 + squares)
    weights[at, SQUARES, channel] = min(squares, MOST_SQUARES)


@helper
def _descend(frozen: Frozen, weights: Weights, scratch: Scratch, length: int, rate: float) -> None:
    errors, gradients = scratch.errors, scratch.gradients
    for place, label in enumerate(frozen.classes):
        _nudge(weights.bias, label, 0, errors[place], BIAS_RATE)
    for entry in range(length):
        feature = scratch.features[entry]
        for channel in range(CHANNELS):
            gradients[channel] = 0.0
        for place in range(len(errors)):
            cell, error = frozen.cells[feature, place], errors[place]
            if cell >= 0 and abs(error) > NEGLIGIBLE:
                for channel in range(CHANNELS):
                    gradient = error * scratch.evidence[entry, place, channel]
                    gradients[channel] += gradient
                    _nudge(weights.own, cell, channel, gradient, rate * OWN_RATES[channel])
        for channel in range(SHARED_CHANNELS):
            _nudge(weights.shared, feature, channel, gradients[channel], rate * SHARED_RATE)


@helper
def _temper(progress: Record, scratch: Scratch, truth: int, importance: float) -> None:
    """Learn the scale that fresh events would give all logits. A low one is a sign of drift."""
    scale = math.exp(progress.log_scale)
    _errors(scratch, truth, scale, importance)
    gradient = 0.0
    for place in range(len(scratch.errors)):
        gradient += scratch.errors[place] * scale * (scratch.logits[place] - scratch.logits[truth])
    squares = progress.scale_squares + gradient * gradient
    log_scale = progress.log_scale - TEMPERATURE_RATE * gradient / math.sqrt(1.0 + squares)
    progress.log_scale = min(max(log_scale, -3.0), 1.0)
    progress.scale_squares = min(squares, MOST_SQUARES)


@helper
def _average(weights: Floats, share: float) -> None:
    for own in weights:
        for channel in range(own.shape[1]):
            own[LAGGED, channel] = own[VALUE, channel]
            own[MEAN, channel] += share * (own[VALUE, channel] - own[MEAN, channel])


@helper
def _test(
    frozen: Frozen, weights: Weights, scratch: Scratch, length: int, sums: Floats, row: int
) -> None:
    for term, kind in enumerate((MEAN, LAGGED)):
        _sum(frozen, weights, kind, scratch, length, sums[term, row])
    for place in range(sums.shape[2]):
        sums[1, row, place] -= sums[0, row, place]


@loop
def replay(
    frozen: Frozen, weights: Weights, sample: Slots, scratch: Scratch, slots: Ints, sums: Floats
) -> None:
    """Fill `sums`, as in `Tests`, for events that have been learned."""
    for row, slot in enumerate(slots):
        length = _look_up(frozen, sample, slot, scratch.places[sample.classes[slot]], scratch)
        _test(frozen, weights, scratch, length, sums, row)


@loop
def learn(
    state: Records,
    frozen: Frozen,
    weights: Weights,
    scratch: Scratch,
    recent: Slots,
    first: int,
    sample: Slots,
    importances: Floats,
    draws: Floats,
    clock: int,
    tests: Tests,
) -> None:
    """Step on `recent` from the slot `first`, after `clock` events, and add them to `tests`.

    `importances` has one entry for each event in `sample`.
    """
    progress = state[0]
    for row in range(len(draws)):
        newest = (first + row) % len(recent.classes)
        label, number = recent.classes[newest], clock + row - progress.block_start
        progress.run_length = progress.run_length + 1 if label == progress.run_label else 1
        progress.run_label = label
        truth = scratch.places[label]
        burst = progress.run_length > BURST_LENGTH and (
            truth < 0 or progress.run_length * frozen.log_prior[truth] < BURST_SURPRISE
        )
        for turn in range(draws.shape[1] - 2 if len(frozen.classes) > 1 else 0):
            fresh = turn == 0 and not burst
            if fresh:
                events, slot = recent, newest
                importance = recent.weights[slot] / progress.mean_weight
            elif len(importances):
                events, slot = sample, int(draws[row, 2 + turn] * len(importances))
                importance = importances[slot]
            else:
                continue
            truth = scratch.places[events.classes[slot]]
            if truth < 0:
                continue
            length = _look_up(frozen, events, slot, -1 if fresh else truth, scratch)
            _sum(frozen, weights, np.int64(VALUE), scratch, length, scratch.logits)
            for place in range(len(frozen.classes)):
                scratch.logits[place] += frozen.log_prior[place]
            if fresh:
                tests.importances[number] = importance
                _test(frozen, weights, scratch, length, tests.sums, number)
                _temper(progress, scratch, truth, importance)
            progress.latest_loss += _errors(scratch, truth, 1.0, importance)
            if abs(scratch.errors[truth]) > NEGLIGIBLE:
                _descend(frozen, weights, scratch, length, progress.rate)

        if (clock + row + 1) % LAG == 0 and progress.latest_loss > 0.0:
            progress.loss = min(progress.loss + progress.latest_loss / 2, MEAN_SPAN)
            for own in (weights.shared, weights.own, weights.bias):
                _average(own, progress.latest_loss / max(progress.loss, progress.latest_loss))
            progress.latest_loss = 0.0
