"""Counts and moments, which every density needs, and the normals that follow from them.

One wild value would own a variance for ever, so with smoothing a value counts as no further than
FENCE standard deviations from its cell's mean. The first values have nothing to be judged by.
Each cell therefore keeps its lowest and highest value out of the running moments, and they are
added, clipped by all that is known by then, only when a density is fitted.

Forgetting is lazy: a cell fades when it is next touched, by as much as its age demands.
"""

import math

import numpy as np

from streamnb.jit import Record, Structured, helper, inlined, loop
from streamnb.model.densities.density import CellSummaries, SparseRows
from streamnb.model.file.storage import floats, require, require_within
from streamnb.model.limits import COUNT, MAX_MAGNITUDE, VALUE

FENCE = 20.0
# The events it takes before a standard deviation is fit to judge by.
QUORUM = 10.0
# A cell stops fading at this many events, or forgetting would starve a rare class.
RESERVE = 100.0
# The pooled variance counts as this much of an event in each class's own.
LEAN = 0.1
# A zero variance becomes this share of the pooled one.
RELATIVE_FLOOR = 1e-9
TINY = 1e-290

TALLY = floats("total", "recent", "seen", "time")
# As in a tally, `recent` is the weight that would be left if there were no reserve.
MOMENTS = floats(
    "count", "mean", "m2", "low", "low_weight", "high", "high_weight", "seen", "time", "recent"
)
# `events` is `count` in units of an event's weight; `variance` is `observed` after smoothing.
NORMAL = floats("count", "events", "mean", "observed", "variance", "pooled")
# A feature is `informative` once it has varied, and two classes have it.
SPREAD = floats("mean", "variance", "low", "high", "seen", "informative")


def check(name: str, records: Structured) -> None:
    """Raise unless each `count`, `mean` and `m2` could have come from acceptable values."""
    require_within(name, records, {"count": COUNT, "mean": VALUE, "m2": (0.0, math.inf)})
    widest = records["count"] * 16 * MAX_MAGNITUDE**2
    require((records["m2"] <= widest + 1e-50).all(), "a variance is out of range")


@loop
def update(
    tallies: Structured, cells: Structured, batch: SparseRows, decay: float, guarded: bool
) -> None:
    """Learn `batch`, and fill in its `fades` for the densities. `decay` is per event, in nats."""
    reserve = min(RESERVE, 0.1 / decay) if guarded else 0.0
    for row in range(len(batch.classes)):
        now, tally = batch.clock + row + 1.0, tallies[batch.classes[row]]
        if decay > 0.0:
            tally.recent *= math.exp(decay * (tally.time - now))
        tally.total += batch.weights[row]
        tally.recent += batch.weights[row]
        tally.seen, tally.time = tally.seen + 1.0, now
        for entry in range(np.uint64(batch.starts[row]), np.uint64(batch.starts[row + 1])):
            cell = cells[np.uint64(batch.cells[entry])]
            value, weight = batch.values[entry], batch.weights[row]
            total = cell.count + cell.low_weight + cell.high_weight
            fade = math.exp(decay * (cell.time - now)) if decay > 0.0 else 1.0
            if decay > 0.0 and total > reserve * weight:
                factor = max(fade, reserve * weight / total, 1e-30)
                batch.fades[entry] = factor
                cell.count *= factor
                cell.m2 *= factor
                cell.low_weight *= factor
                cell.high_weight *= factor
            cell.time, cell.seen, cell.recent = now, cell.seen + 1.0, fade * cell.recent + weight
            if cell.seen == 1.0:
                cell.low, cell.high, cell.low_weight = value, value, weight
                continue
            if value < cell.low:
                cell.low, value = value, cell.low
                cell.low_weight, weight = weight, cell.low_weight
            if value > cell.high or cell.seen == 2.0:
                cell.high, value = value, cell.high
                cell.high_weight, weight = weight, cell.high_weight
            if weight == 0.0:
                continue
            count, delta = cell.count, value - cell.mean
            wild = delta * delta * count > FENCE * FENCE * cell.m2
            if wild and guarded and cell.seen > QUORUM and cell.m2 > 0.0:
                delta = math.copysign(FENCE * math.sqrt(cell.m2 / count), delta)
            cell.count, cell.mean, cell.m2 = joined(count, cell.mean, cell.m2, weight, delta, 0.0)


@inlined
def joined(
    count: float, mean: float, m2: float, other_count: float, delta: float, other_m2: float
) -> tuple[float, float, float]:
    """The moments of two samples together, of which the other's mean is higher by `delta`.

    Welford (1962), and Chan, Golub and LeVeque (1979): a raw sum of squares would cancel when the
    mean is far larger than the spread.
    """
    step = delta * (other_count / (count + other_count + 1e-300))  # Both may be empty.
    return count + other_count, mean + step, m2 + other_m2 + count * delta * step


@loop
def fit(cells: Structured, unit: float, out: CellSummaries) -> None:
    """Fill in the normals and spreads, and pass over empty cells. One event weighs `unit`."""
    normals, smoothing = out.normals, out.smoothing
    for feature, row in enumerate(out.cell_of):
        spread = out.spreads[feature]
        count = mean = m2 = seen = 0.0
        for label, number in enumerate(row):
            if number >= 0:
                cell = cells[number]
                row[label] = number if cell.seen else -1  # Its feature has started afresh.
                count, mean, m2 = joined(count, mean, m2, cell.count, cell.mean - mean, cell.m2)
                seen += max(cell.seen - 2.0, 0.0)
        # The feature's variance without any cell's extremes; 0 if too little remains.
        core = m2 / count if smoothing > 0.0 and seen >= QUORUM and count > 0.0 else 0.0
        count = mean = m2 = within = classes = 0.0
        low, high = math.inf, -math.inf
        for number in row:
            if number >= 0:
                cell, normal = cells[number], normals[number]
                n, centre, own, reach = cell.count, cell.mean, cell.m2, math.inf
                if core > 0.0 and n > 0.0:
                    reach = FENCE * math.sqrt(max(core, own / n))
                least, most = max(cell.low, centre - reach), min(cell.high, centre + reach)
                n, centre, own = joined(n, centre, own, cell.low_weight, least - centre, 0.0)
                n, centre, own = joined(n, centre, own, cell.high_weight, most - centre, 0.0)
                normal.count, normal.mean, normal.observed = n, centre, own / n
                count, mean, m2 = joined(count, mean, m2, n, centre - mean, own)
                within += own
                low, high = min(low, cell.low), max(high, cell.high)
                spread.seen, classes = spread.seen + cell.seen, classes + 1.0
        spread.informative = low < high and classes > 1.0
        # A constant has no spread, so its size is the only clue to its unit.
        variance = m2 / count if low < high else 1e-6 * (mean * mean if mean else 1.0)
        spread.variance = max(variance, TINY)
        # One far class must not blur the others.
        pooled = min(spread.variance, 100.0 * within / count) if within > 0.0 else spread.variance
        spread.mean = spread.low = spread.high = mean
        for number in row:
            if number >= 0:
                normal = normals[number]
                normal.events, normal.pooled = normal.count / unit, pooled
                lean = LEAN * smoothing / (normal.events + LEAN * smoothing)
                variance = normal.observed + lean * (pooled - normal.observed)
                normal.variance = max(variance if variance > 0.0 else RELATIVE_FLOOR * pooled, TINY)
                reach = FENCE * math.sqrt(max(normal.variance, pooled))
                spread.low = min(spread.low, normal.mean - reach)
                spread.high = max(spread.high, normal.mean + reach)


@helper
def with_tails(log_density: float, normal: Record, value: float, smoothing: float) -> float:
    """Mix in `smoothing` events' worth of Student's t with 3 degrees of freedom.

    It is centred on the class, so that far from all data the nearest class still wins.
    """
    if not smoothing:
        return log_density
    share = smoothing / (min(normal.events, 1000.0) + 1.0 + smoothing)
    width = 1.0 + (value - normal.mean) ** 2 / normal.variance
    tail = 2.0 / (math.pi * math.sqrt(normal.variance) * width * width)
    return math.log((1.0 - share) * math.exp(log_density) + share * tail)
