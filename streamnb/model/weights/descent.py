"""Gradient steps on the log loss, which learn how far to trust each feature.

    sum(c) = bias(c) + Σ_feature Σ_channel (initial + shared + own(c)) · evidence(c)

The evidence comes from tables that were frozen before the event, so its step is an honest test.
Each event also replays one from a sample of the past. Without that, a file sorted by class would
leave the weights believing in its last class alone. The four channels are the lanes of one vector.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from streamnb.jit import Bytes, Floats, Ints, Reals, Record, Structured, inlined, loop
from streamnb.lanes import Lanes, if_below, in_double, lanes, quad_sum, quads, softmax
from streamnb.model.bins import search
from streamnb.model.densities.reservoir import uniform
from streamnb.model.densities.statistics import CHANNELS
from streamnb.model.file.storage import Stored
from streamnb.model.limits import FENCES, MAX_CLASSES
from streamnb.model.replacements import to_errors
from streamnb.model.samples import Slots

# Step sizes by channel. Those of a feature's weights are divided by the root of the number of
# features. The last channel, the slope, is the same for every class, so it has no shared weight.
SHARED_RATES = np.array([0.2, 0.2, 0.2, 0.0])
OWN_RATES = np.array([0.1, 0.1, 0.1, 0.6])
BIAS_RATE = 0.2
REPLAYS = 1
TEMPERATURE_RATE = 0.15
# AdaGrad's sums stop here, so that steps never shrink to nothing.
MOST_SQUARES = 1000.0
# A class's weights are left alone when its probability is this close to right.
NEGLIGIBLE = 1e-3
# A run of one label is a burst, and teaches the weights nothing, once it is this long and its
# log probability under the prior this low. A common class's run gets there while that many events
# of a rare class are due, so labels that come in batches still count in the right proportion.
BURST_LENGTH, BURST_SURPRISE = 14, -14.0
# A class's first events may all be one burst. Each then brings more replays, over the classes.
YOUNG, YOUNG_REPLAYS = 128, 240
# The prior is evidence too, and is bounded like the rest.
LEAST_LOG_PRIOR = -20.0

# What is kept of each weight: its latest value, AdaGrad's sum, and its running mean.
KINDS = 3
VALUE, SQUARES, MEAN = range(KINDS)
_RANGE = (-1e7, 1e7)  # No stream gets near. Near 1e9 the stack's step would lose every digit.


class Frozen(NamedTuple):
    """Evidence at knots, for the classes and features that have been seen often enough.

    A class's place is where it stands in `classes`.
    """

    classes: Annotated[Ints, Stored(np.int64, "places", within=(0, MAX_CLASSES))]
    log_prior: Annotated[Floats, Stored(float, "places", within=(LEAST_LOG_PRIOR, 0.0))]
    # The evidence that an event lends itself.
    optimism: Annotated[Floats, Stored(float, "places", CHANNELS, within=(0.0, 1.0))]
    # By class: its further events until the tables are due.
    patience: Annotated[Ints, Stored(np.int64, MAX_CLASSES)]
    # By feature, and one more: where its knots start.
    starts: Annotated[Ints, Stored(np.int64, "edges", within=(0, math.inf))]
    categorical: Annotated[Bytes, Stored(np.uint8, "features")]
    initial: Annotated[Floats, Stored(float, "features", CHANNELS, within=(0.0, 10.0))]
    cells: Annotated[Ints, Stored(np.int64, "features", "places", within=(-1, math.inf))]
    knots: Annotated[Floats, Stored(float, "knots", within=FENCES)]
    # A category's second channel is its first with one event of that class left out.
    evidence: Annotated[Reals, Stored(np.float32, "knots", "places", CHANNELS, within=(-1e3, 1e3))]


class Weights(NamedTuple):
    shared: Annotated[Floats, Stored(float, "features", KINDS, CHANNELS, within=_RANGE)]
    own: Annotated[Floats, Stored(float, "cells", KINDS, CHANNELS, within=_RANGE)]
    bias: Annotated[Floats, Stored(float, "classes", KINDS, 1, within=_RANGE)]


class Scratch(NamedTuple):
    places: Ints  # By class: its place in `Frozen.classes`, or -1.
    features: Ints  # By entry.
    evidence: Floats  # By entry, place and channel.
    parts: Floats  # By place and channel.
    logits: Floats  # By padded place.
    errors: Floats


@inlined
def _look_up(frozen: Frozen, events: Slots, slot: int, replayed: int, scratch: Scratch) -> int:
    """Put one event's evidence in `scratch`; returns how many entries have any.

    `replayed` is the place of its class if the tables have already counted it, else -1. Its own
    part in them is then discounted, or the weights would learn to trust a rare class's noise.
    """
    table, starts, kept = lanes(frozen.evidence, CHANNELS), frozen.starts, 0
    for entry in range(events.lengths[slot]):
        feature, value = np.int64(events.features[slot, entry]), events.values[slot, entry]
        if feature >= len(starts) - 1 or starts[feature] >= starts[feature + 1]:
            continue
        first, end = starts[feature], starts[feature + 1]
        knot = np.uint64(search(frozen.knots, first, end - first, value))
        out = lanes(scratch.evidence, CHANNELS)[kept]
        if frozen.categorical[feature]:
            if frozen.knots[knot] != value:
                continue
            for place in range(len(out)):
                out[place] = 0.0
                channel = 1 if place == replayed else 0
                scratch.evidence[kept, place, 0] = frozen.evidence[knot, place, channel]
        else:
            after = knot + np.uint64(np.int64(knot) + 1 < end)
            gap = frozen.knots[after] - frozen.knots[knot]
            along = max((value - frozen.knots[knot]) / gap, 0.0) if gap > 0.0 else 0.0
            for place in range(len(out)):
                low = in_double(table[knot, place])
                out[place] = low + along * (in_double(table[after, place]) - low)
            if replayed >= 0:
                initial = lanes(frozen.initial, CHANNELS)[feature]
                optimism = lanes(frozen.optimism, CHANNELS)[replayed]
                out[replayed] -= if_below(0.0, initial, optimism, 0.0)
        scratch.features[kept] = feature
        kept += 1
    return kept


@inlined
def _sum(
    frozen: Frozen, weights: Weights, kind: Any, scratch: Scratch, length: int, out: Floats
) -> None:
    parts, own = lanes(scratch.parts, CHANNELS), lanes(weights.own, CHANNELS)
    initial, shared = lanes(frozen.initial, CHANNELS), lanes(weights.shared, CHANNELS)
    for place in range(len(parts)):
        parts[place] = 0.0
    for entry in range(length):
        feature, evidence = np.uint64(scratch.features[entry]), lanes(scratch.evidence, CHANNELS)
        common = initial[feature] + shared[feature, kind]
        for place in range(len(parts)):
            cell = frozen.cells[feature, place]
            if cell >= 0:
                parts[place] += (common + own[cell, kind]) * evidence[entry, place]
    for place in range(len(parts)):
        out[place] = weights.bias[frozen.classes[place], kind, 0] + quad_sum(parts[place])


@inlined
def _nudge(weight: Lanes, gradient: Lanes, rate: Lanes) -> None:
    """One step of AdaGrad (Duchi, Hazan and Singer, 2011) on a weight, which is by kind."""
    squares = weight[SQUARES] + gradient * gradient
    weight[VALUE] -= rate * gradient / math.sqrt(1.0 + squares)
    weight[SQUARES] = min(squares, MOST_SQUARES)


@inlined
def _descend(frozen: Frozen, weights: Weights, scratch: Scratch, length: int, rate: float) -> None:
    errors, evidence = scratch.errors, lanes(scratch.evidence, CHANNELS)
    own_rates, shared_rates = rate * quads(OWN_RATES)[0], rate * quads(SHARED_RATES)[0]
    for place, label in enumerate(frozen.classes):
        _nudge(weights.bias[label, :, 0], errors[place], BIAS_RATE)
    for entry in range(length):
        feature, total = np.uint64(scratch.features[entry]), 0.0
        for place in range(len(frozen.classes)):
            cell = frozen.cells[feature, place]
            if cell >= 0 and abs(errors[place]) > NEGLIGIBLE:
                gradient = errors[place] * evidence[entry, place]
                total += gradient
                _nudge(lanes(weights.own, CHANNELS)[cell], gradient, own_rates)
        _nudge(lanes(weights.shared, CHANNELS)[feature], total, shared_rates)


@inlined
def _temper(
    progress: Record, scratch: Scratch, truth: int, importance: float, came: Floats
) -> None:
    """Learn the scale that fresh events would give all logits. A low one is a sign of drift."""
    scale, logits, odds = math.exp(progress.log_scale), scratch.logits, scratch.errors
    for place in range(len(logits)):
        odds[place] = scale * logits[place]
    softmax(quads(odds), quads(odds))
    to_errors(odds, truth, came)
    gradient = 0.0
    for place in range(len(scratch.parts)):
        gradient += importance * scale * odds[place] * (logits[place] - logits[truth])
    squares = progress.scale_squares + gradient * gradient
    log_scale = progress.log_scale - TEMPERATURE_RATE * gradient / math.sqrt(1.0 + squares)
    progress.log_scale = -3.0 if log_scale < -3.0 else 1.0 if log_scale > 1.0 else log_scale
    progress.scale_squares = squares if squares < MOST_SQUARES else MOST_SQUARES


@loop
def test(model: Any, events: Slots, slots: Ints, are_learned: bool, sums: Floats) -> None:
    """Fill `sums`, by event and place: under the mean weights, and then under the latest."""
    frozen, weights, scratch = model
    for row, slot in enumerate(slots):
        replayed = scratch.places[events.classes[slot]] if are_learned else -1
        length = _look_up(frozen, events, slot, replayed, scratch)
        for term in range(2):
            _sum(frozen, weights, VALUE if term else MEAN, scratch, length, sums[term, row])


@loop
def learn(state: Structured, model: Any, fresh: Any, past: Any, tempers: bool) -> float:
    """Step on the `fresh` events, and on as many drawn from the `past`; returns their loss.

    `shares` is the importance of each event in `sample`. That of a fresh one in a burst becomes 0.
    """
    frozen, weights, scratch = model
    (recent, slots, importances, seen, log_prior, ways), (sample, shares, seed, clock) = fresh, past
    progress, logits, errors, loss = state[0], scratch.logits, scratch.errors, 0.0
    for row, newest in enumerate(slots):
        label = recent.classes[newest]
        run = progress.run_length + 1 if label == progress.run_label else 1
        progress.run_label, progress.run_length, truth = label, run, scratch.places[label]
        replays = REPLAYS
        if truth < 0 or (run > BURST_LENGTH and run * frozen.log_prior[truth] < BURST_SURPRISE):
            importances[row] = 0.0
            if truth >= 0 and seen[label] <= YOUNG <= clock // 4:  # Or they would overfit.
                replays += YOUNG_REPLAYS // max(len(frozen.classes), 4)
        for turn in range(1 + replays if len(frozen.classes) > 1 else 0):
            is_fresh = turn == 0 and importances[row] > 0.0
            if is_fresh:
                events, slot, importance, came = recent, newest, importances[row], ways[0]
            elif len(shares):
                events, slot = sample, int(uniform(seed, clock + row, 2 + turn) * len(shares))
                importance, came = shares[slot], ways[1]
            else:
                continue
            truth = scratch.places[events.classes[slot]]
            if truth < 0:
                continue
            length = _look_up(frozen, events, slot, -1 if is_fresh else truth, scratch)
            _sum(frozen, weights, np.int64(VALUE), scratch, length, logits)
            for place in range(len(frozen.classes)):
                logits[place] += log_prior[place]
            if is_fresh and tempers:
                _temper(progress, scratch, truth, importance, came)
            softmax(quads(logits), quads(errors))
            loss -= importance * math.log(to_errors(errors, truth, came))
            for place in range(len(errors)):
                errors[place] *= importance
            if abs(errors[truth]) > NEGLIGIBLE:
                _descend(frozen, weights, scratch, length, progress.rate)
    return loss
