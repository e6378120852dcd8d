"""What a loaded state must satisfy before any kernel sees it.

A checksum shows only that a file is as it was written. These checks show that every index is in
bounds and every number in a range where the arithmetic stays finite.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamnb._jit import Floats, Ints, Records
from streamnb.errors import ModelFileError, Refused
from streamnb.model.densities import reservoir
from streamnb.model.densities.statistics import Statistics
from streamnb.model.input import values
from streamnb.model.input.vocabulary import Vocabulary
from streamnb.model.limits import (
    MAX_CLASSES,
    MAX_FEATURES,
    MAX_MAGNITUDE,
    MAX_SUPPORT,
    MAX_WEIGHT,
    MIN_WEIGHT,
)
from streamnb.model.options import Family, Options
from streamnb.model.weights import descent
from streamnb.model.weights.calibration import LEAST_LOG_PRIOR, LONGEST_INTERVAL, Calibration

Range = tuple[float, float]

_MOST_EVENTS = 2**53
_MOST_WEIGHT = MAX_WEIGHT * _MOST_EVENTS
_VALUE = (-2 * MAX_MAGNITUDE, 2 * MAX_MAGNITUDE)
_COUNT = (0.0, _MOST_WEIGHT)
_M2 = (0.0, _MOST_WEIGHT * 16 * MAX_MAGNITUDE**2)
_STORED_WEIGHT = (1e-200, 1e100)
_LEARNED = {"value": (-1e15, 1e15), "squares": (0.0, descent.MOST_SQUARES)}


def damaged(fault: str) -> ModelFileError:
    return ModelFileError(f"the model is damaged: {fault}; restore a copy, or train it again")


def require(condition: object, fault: str) -> None:
    if not condition:
        raise damaged(fault)


def within(array: NDArray[Any], low: float, high: float) -> bool:
    """NaN is within no range."""
    return not array.size or bool(low <= array.min() and array.max() <= high)


def _require_ranges(what: str, records: Records, ranges: Mapping[str, Range]) -> None:
    for field, (low, high) in ranges.items():
        require(within(records[field], low, high), f"{what}.{field} is out of range")


def check_names(
    empty: Vocabulary,
    options: Options,
    classes: Sequence[str],
    features: Sequence[tuple[str, Family]],
) -> None:
    require(
        len(classes) <= MAX_CLASSES
        and len(features) <= MAX_FEATURES
        and len(classes) * len(features) <= empty.max_pairs,
        "it has more classes or features than a model may",
    )
    names = [name for name, _ in features]
    try:
        valid = all(values.label(c) == c for c in classes) and list(map(values.feature_name, names))
    except Refused:
        valid = False
    require(valid is not False, "a name breaks the value rules")
    require(len({*classes}) == len(classes) and len({*names}) == len(names), "a name is repeated")
    require(not empty.classes or list(empty.classes) == classes, "a class is not a declared one")
    declared = options.features or {}
    for name, family in features:
        allowed = [declared[name]] if name in declared else [options.density, "categorical"]
        require(family in allowed, "a feature's family contradicts the options")


def check_blocks(blocks: Records, limits: Ints) -> None:
    """`limits` is the most points that each cell may have."""
    size, capacity = blocks["size"], blocks["capacity"]
    require(
        ((np.minimum(limits, 1) <= size) & (size <= capacity) & (capacity <= limits)).all()
        and (capacity <= np.maximum(2 * size, reservoir.FIRST_CAPACITY)).all()
        and capacity.sum() <= MAX_SUPPORT + reservoir.FIRST_CAPACITY * len(blocks)
        and ((blocks["light"] >= 0) & (blocks["light"] <= size)).all(),
        "a reservoir has an impossible size",
    )
    ranges = {"threshold": (0.0, 1e100), "lightest": (0.0, 1e300), "scale": (1e-30, 1.0)}
    _require_ranges("blocks", blocks[size > 0], ranges)


def check_support(sizes: Ints, points: Floats, weights: Floats) -> None:
    require(within(points, *_VALUE), "a support point is out of range")
    require(within(weights, *_STORED_WEIGHT), "a support point's weight is out of range")
    descents = np.flatnonzero(np.diff(points) <= 0) + 1
    require(np.isin(descents, np.cumsum(sizes)).all(), "support points are out of order")


def check_statistics(statistics: Statistics) -> None:
    events, index = statistics.events, statistics.index
    tallies, moments, components = statistics.tallies, statistics.moments, statistics.components
    require(0 <= events <= _MOST_EVENTS, "the number of events is out of range")
    clock = (0.0, float(events))
    _require_ranges(
        "tallies", tallies, {"total": _COUNT, "recent": _COUNT, "seen": clock, "time": clock}
    )
    seen = tallies["seen"] > 0
    require(
        tallies["seen"].sum() == events
        and (tallies["seen"] % 1 == 0).all()
        and (np.minimum(tallies["total"], tallies["recent"])[seen] >= MIN_WEIGHT).all()
        and not tallies["recent"][~seen].any()
        and ((index >= 0).any(axis=0) == seen).all()
        and (index >= 0).any(axis=1).all(),
        "the class counts contradict the rest",
    )
    ranges = {"count": _COUNT, "mean": _VALUE, "m2": _M2}
    _require_ranges("components", components, ranges)
    ranges |= {"low": _VALUE, "high": _VALUE, "low_weight": _COUNT, "high_weight": _COUNT}
    _require_ranges("moments", moments, ranges | {"seen": (1.0, events), "time": clock})
    weight = moments["count"] + moments["low_weight"] + moments["high_weight"]
    require(
        (weight >= MIN_WEIGHT / 2).all() and (moments["low"] <= moments["high"]).all(),
        "a cell is empty",
    )
    mixed = index[statistics.families.mixture].ravel()
    counts = components["count"][mixed[mixed >= 0]]
    require((counts.sum(axis=1) >= MIN_WEIGHT / 2).all(), "a mixture is empty")
    for records in (moments, components):
        widest = records["count"] * 16 * MAX_MAGNITUDE**2
        require((records["m2"] <= widest + 1e-50).all(), "a variance is out of range")


def check_calibration(calibration: Calibration, statistics: Statistics) -> None:
    events, (features, classes) = statistics.events, statistics.index.shape
    ranges: dict[str, Range] = {
        "frozen_at": (max(events - LONGEST_INTERVAL, 0), events),
        "due": (events + 1, events + LONGEST_INTERVAL),
        "run_label": (0, classes - 1),
        "run_length": (0, events),
        "rate": (0.0, 10.0),
        "mean_weight": (MIN_WEIGHT / 2, 2 * MAX_WEIGHT),
        "log_scale": (-10.0, 10.0),
        "scale_squares": _LEARNED["squares"],
    }
    _require_ranges("progress", calibration.progress, ranges)
    for weights in calibration.weights:
        _require_ranges("weights", weights, _LEARNED)

    memory, frozen = calibration.memory, calibration.frozen
    require(
        within(memory.classes, 0, classes - 1)
        and within(memory.features, 0, features - 1)
        and within(memory.weights, 0.0, MAX_WEIGHT)
        and within(memory.values, *_VALUE),
        "a remembered event is out of range",
    )
    require(
        within(frozen.classes, 0, classes - 1)
        and (np.diff(frozen.classes) > 0).all()
        and len(frozen.categorical) <= features
        and within(frozen.categorical.view(np.uint8), 0, 1)
        and within(frozen.cells, -1, statistics.cells - 1)
        and within(frozen.starts, 0, len(frozen.knots))
        and (np.diff(frozen.starts) >= 0).all(),
        "the calibrator's tables are out of bounds",
    )
    require(
        within(frozen.log_prior, LEAST_LOG_PRIOR, 0.0)
        and within(frozen.optimism, 0.0, 1.0)
        and within(frozen.initial, 0.0, 10.0)
        and within(frozen.knots, -1e3 * MAX_MAGNITUDE, 1e3 * MAX_MAGNITUDE)
        and within(frozen.evidence, -1e3, 1e3),
        "the calibrator's tables are out of range",
    )
