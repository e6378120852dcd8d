"""Coarse tables of the evidence, since scoring each event exactly would dwarf learning it."""

import math

import numpy as np

from streamnb._jit import Floats, Ints
from streamnb.model.densities.fitted import Densities
from streamnb.model.densities.statistics import Statistics
from streamnb.model.file.arrays import Reader, require
from streamnb.model.limits import MAX_CLASSES, MAX_MAGNITUDE
from streamnb.model.weights.descent import CHANNELS, Frozen

CATEGORIES = 256
# Knots times classes in all tables together; a larger model gets coarser ones.
TABLE_BUDGET = 2**22
# About how many parameters a KDE amounts to: the kernel's height times the bandwidths it spans.
KDE_FREEDOM = 5.0
# A class or feature takes part once it has been seen this often, so a flood of names costs no time.
ESTABLISHED = 4
# The prior is evidence too, and is bounded like the rest.
LEAST_LOG_PRIOR = -20.0


def initial(densities: Densities) -> Floats:
    """Features overlap, so the more there are, the less each is trusted at first."""
    return np.asarray(densities.families.shares / math.sqrt(densities.breadth))


def nothing(patience: Ints) -> Frozen:
    return Frozen(
        np.zeros(0, np.int64),
        np.zeros(0),
        np.zeros((0, CHANNELS)),
        patience,
        np.zeros(1, np.int64),
        np.zeros(0, np.bool_),
        np.zeros((0, CHANNELS)),
        np.zeros((0, 0), np.int64),
        np.zeros(0),
        np.zeros((0, 0, CHANNELS), np.float32),
    )


def freeze(densities: Densities, classes: Ints, patience: Ints) -> Frozen:
    seen = densities.spreads["seen"]
    chosen = np.flatnonzero(densities.informative & (seen >= 2 * ESTABLISHED))
    if not len(chosen):
        return nothing(patience)
    count = chosen[-1] + 1
    most = max(TABLE_BUDGET // (len(chosen) * len(classes)), 4)
    knots = [_knots(densities, feature, most) for feature in chosen.tolist()]
    sizes = np.zeros(count, np.int64)
    sizes[chosen] = [len(some) for some in knots]
    features, values = np.repeat(np.arange(count), sizes), np.concatenate(knots)

    evidence = np.empty((len(values), len(classes), CHANNELS), np.float32)
    step = max(2**16 // len(classes), 1)
    for start in range(0, len(values), step):
        at = features[start : start + step], values[start : start + step]
        block = densities.evidence(*at)
        counted = densities.families.discrete[at[0]]
        if counted.any():
            block[1, counted] = densities.evidence(at[0][counted], at[1][counted], left_out=True)[0]
        block *= densities.maturity[at[0], None]
        evidence[start : start + step] = block.transpose(1, 2, 0)
    # A density with k parameters overrates each of its own n events by k/n nats (Akaike, 1974).
    freedom = np.array([2.0, 3.0 * densities.options.components, KDE_FREEDOM, 0.0])
    events = densities.normals["events"][densities.index].max(
        axis=0, where=densities.index >= 0, initial=1.0
    )
    return Frozen(
        classes,
        np.maximum(densities.log_prior, LEAST_LOG_PRIOR),
        freedom / (freedom + events[:, None]),
        patience,
        np.concatenate([[0], np.cumsum(sizes)]),
        densities.families.discrete[:count].copy(),
        initial(densities)[:count],
        densities.index[:count],
        values,
        evidence,
    )


def without(tables: Frozen, feature: int) -> Frozen:
    """The tables with no knots for `feature`, which then gives no evidence."""
    if feature >= len(tables.categorical):
        return tables
    starts, knots = tables.starts.copy(), np.arange(*tables.starts[feature : feature + 2])
    starts[feature + 1 :] -= len(knots)
    evidence = np.delete(tables.evidence, knots, axis=0)
    return tables._replace(starts=starts, knots=np.delete(tables.knots, knots), evidence=evidence)


def _knots(densities: Densities, feature: int, most: int) -> Floats:
    if densities.families.discrete[feature]:
        codes, weights = densities.categories(feature)
        return np.sort(codes[np.argsort(-weights, kind="stable")[: min(CATEGORIES, most)]])
    marks = densities.landmarks(feature, 32)
    count = min(
        densities.most_landmarks(feature), most, 2 * int(densities.spreads["seen"][feature])
    )
    return marks[np.rint(np.arange(count) * (len(marks) - 1) / (count - 1)).astype(np.int64)]


def restore(reader: Reader, statistics: Statistics) -> Frozen:
    take, most = reader.take, 1e3 * MAX_MAGNITUDE
    active = take("frozen.classes", np.int64, within=(0, statistics.classes - 1))
    discrete = take("frozen.categorical", np.uint8, within=(0, 1))
    knots = take("frozen.knots", float, within=(-most, most))
    features, classes = len(discrete), len(active)
    starts = take("frozen.starts", np.int64, features + 1, within=(0, len(knots)))
    ordered = (np.diff(active) > 0).all() and (np.diff(starts) >= 0).all()
    require(ordered and features <= statistics.features, "the frozen tables are out of bounds")
    return Frozen(
        active,
        take("frozen.log_prior", float, classes, within=(LEAST_LOG_PRIOR, 0.0)),
        take("frozen.optimism", float, classes, CHANNELS, within=(0.0, 1.0)),
        take("frozen.patience", np.int64, MAX_CLASSES),
        starts,
        discrete.view(np.bool_),
        take("frozen.initial", float, features, CHANNELS, within=(0.0, 10.0)),
        take("frozen.cells", np.int64, features, classes, within=(-1, statistics.cells - 1)),
        knots,
        take("frozen.evidence", np.float32, len(knots), classes, CHANNELS, within=(-1e3, 1e3)),
    )
