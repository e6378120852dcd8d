"""Gradient steps on the log loss, which learn how far to trust each feature.

    logit(c) = bias(c) + log p(c) + Σ_feature Σ_channel (start + shared + own(c)) · evidence(c)

Each event is scored before it is learned, on densities frozen into tables, so its step is an honest
test. Each event also replays one from a uniform sample of the past. Without that, a file sorted by
class would leave the weights believing in its last class alone.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamnb._jit import Flags, Floats, Ints, Record, Records, helper, loop
from streamnb.model.densities.sparse_rows import SparseRows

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
# The tables are due early when a class has grown by half, but never sooner than this.
SOONEST = 8

WEIGHT = np.dtype([("value", "<f8"), ("squares", "<f8")])
PROGRESS = np.dtype(
    [(name, "<i8") for name in ("frozen_at", "due", "run_label", "run_length")]
    + [(name, "<f8") for name in ("rate", "mean_weight", "log_scale", "scale_squares")]
)


class Weights(NamedTuple):
    shared: Records  # By feature and channel.
    own: Records  # By cell and channel.
    bias: Records  # By class.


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


class ReplayBuffer(NamedTuple):
    """Past events, each padded to the widest."""

    classes: Ints
    weights: Floats
    lengths: Ints
    features: NDArray[np.int16]
    values: Floats


class Scratch(NamedTuple):
    places: Ints  # By class: its place in `Frozen.classes`, or -1.
    features: Ints
    values: Floats
    evidence: Floats  # By entry, place and channel.
    logits: Floats
    errors: Floats
    gradients: Floats  # By channel.


@helper
def _look_up(frozen: Frozen, scratch: Scratch, length: int, replayed: int) -> int:
    """Fill in the evidence of the event in `scratch`; returns how many entries have any.

    `replayed` is the place of its class if the tables have already counted it, else -1. Its own
    part in them is then discounted, or the weights would learn to trust a rare class's noise.
    """
    kept = 0
    for entry in range(length):
        feature, value = scratch.features[entry], scratch.values[entry]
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
def _score(frozen: Frozen, weights: Weights, scratch: Scratch, length: int) -> None:
    logits = scratch.logits
    for place, label in enumerate(frozen.classes):
        logits[place] = weights.bias[label].value + frozen.log_prior[place]
    for entry in range(length):
        feature = np.uint64(scratch.features[entry])
        initial, shared = frozen.initial[feature], weights.shared[feature]
        for place in range(len(logits)):
            cell = frozen.cells[feature, place]
            if cell >= 0:
                own, total = weights.own[np.uint64(cell)], 0.0
                for channel in range(CHANNELS):
                    weight = initial[channel] + shared[channel].value + own[channel].value
                    total += weight * scratch.evidence[entry, place, channel]
                logits[place] += total


@helper
def _errors(scratch: Scratch, truth: int, scale: float, importance: float) -> None:
    """The log loss's gradient by logit."""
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


@helper
def _nudge(weight: Record, gradient: float, rate: float) -> None:
    """AdaGrad (Duchi, Hazan and Singer, 2011)."""
    squares = weight.squares + gradient * gradient
    weight.value -= rate * gradient / math.sqrt(1.0 + squares)
    weight.squares = min(squares, MOST_SQUARES)


@helper
def _descend(frozen: Frozen, weights: Weights, scratch: Scratch, length: int, rate: float) -> None:
    errors, gradients = scratch.errors, scratch.gradients
    for place, label in enumerate(frozen.classes):
        _nudge(weights.bias[label], errors[place], BIAS_RATE)
    for entry in range(length):
        feature = np.uint64(scratch.features[entry])
        for channel in range(CHANNELS):
            gradients[channel] = 0.0
        for place in range(len(errors)):
            cell, error = frozen.cells[feature, place], errors[place]
            if cell >= 0 and abs(error) > NEGLIGIBLE:
                evidence, own = scratch.evidence[entry, place], weights.own[np.uint64(cell)]
                for channel in range(CHANNELS):
                    gradient = error * evidence[channel]
                    gradients[channel] += gradient
                    _nudge(own[channel], gradient, rate * OWN_RATES[channel])
        for channel in range(SHARED_CHANNELS):
            _nudge(weights.shared[feature, channel], gradients[channel], rate * SHARED_RATE)


@helper
def _temper(progress: Record, scratch: Scratch, truth: int, importance: float) -> None:
    """Learn one scale for all logits, from fresh events alone: replays flatter the model."""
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
def _remember(memory: ReplayBuffer, batch: SparseRows, row: int, slot: int) -> None:
    first = batch.starts[row]
    length = batch.starts[row + 1] - first
    for entry in range(max(length, memory.lengths[slot])):
        memory.features[slot, entry] = batch.features[first + entry] if entry < length else 0
        memory.values[slot, entry] = batch.values[first + entry] if entry < length else 0.0
    memory.classes[slot] = batch.classes[row]
    memory.weights[slot] = batch.weights[row]
    memory.lengths[slot] = length


@loop
def learn(
    state: Records,
    frozen: Frozen,
    weights: Weights,
    memory: ReplayBuffer,
    scratch: Scratch,
    batch: SparseRows,
    draws: Floats,
    clock: int,
    slots: int,
    horizon: float,
) -> int:
    """Step through `batch` until the tables are due; returns how many rows that took.

    `memory` samples about the last `horizon` events into its first `slots` rows.
    """
    progress = state[0]
    for row, label in enumerate(batch.classes):
        events = clock + row
        progress.run_length = progress.run_length + 1 if label == progress.run_label else 1
        progress.run_label = label
        truth = scratch.places[label]
        burst = progress.run_length > BURST_LENGTH and (
            truth < 0 or progress.run_length * frozen.log_prior[truth] < BURST_SURPRISE
        )
        for turn in range(draws.shape[1] - 2 if len(frozen.classes) > 1 else 0):
            fresh = turn == 0 and not burst
            if fresh:
                first = batch.starts[row]
                length, weight = batch.starts[row + 1] - first, batch.weights[row]
                for entry in range(length):
                    scratch.features[entry] = batch.features[first + entry]
                    scratch.values[entry] = batch.values[first + entry]
            else:
                slot = int(draws[row, 2 + turn] * min(events, slots))
                length, weight = memory.lengths[slot], memory.weights[slot]
                truth = scratch.places[memory.classes[slot]]
                for entry in range(length):
                    scratch.features[entry] = memory.features[slot, entry]
                    scratch.values[entry] = memory.values[slot, entry]
            if truth < 0:
                continue
            length = _look_up(frozen, scratch, length, -1 if fresh else truth)
            _score(frozen, weights, scratch, length)
            importance = weight / progress.mean_weight
            if fresh:
                _temper(progress, scratch, truth, importance)
            _errors(scratch, truth, 1.0, importance)
            if abs(scratch.errors[truth]) > NEGLIGIBLE:
                _descend(frozen, weights, scratch, length, progress.rate)

        slot = events if events < slots else int(draws[row, 1] * min(events + 1.0, horizon))
        if slot < slots:
            _remember(memory, batch, row, slot)
        frozen.patience[label] -= 1
        if frozen.patience[label] <= 0:
            progress.due = min(progress.due, progress.frozen_at + SOONEST)
        if events + 1 >= progress.due:
            return row + 1
    return len(batch.classes)
