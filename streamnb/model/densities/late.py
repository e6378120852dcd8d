"""How far to trust a feature that joins a model late.

The rarer classes have too few of its values at first, so nearly every value seems to speak against
them. And one side may lag: under provisional labels the real ones may bring it some time after
the default ones, and in the order of arrival the default ones bring it a window later. The model
would learn that an event with the feature is of the other side. So the feature waits until the
ratio of how often the two sides have had it nears 1.

One side may also lack a feature for good. That shows as a ratio which stops rising.
"""

from typing import Literal

import numpy as np

from streamnb.jit import Floats, Structured
from streamnb.model.file.storage import floats

# A feature is late if it comes after this many events, and since then in this share of one side's.
LATE, DENSE = 500, 0.02
# It counts for half once the rarer classes together have this many of its values.
HALF_TRUSTED = 100.0
# While it waits, its trust grows as the ratio goes from the first to the second.
BEHIND, CAUGHT_UP = 0.5, 0.75
# A ratio is rising if it grows by this factor as the feature's age doubles.
RISING = 1.2
# A feature is optional if the side that is ahead has it less often than this.
OPTIONAL = 0.99

# The sides are the commonest class, and the rest.
Side = Literal["common", "rare"]
# By feature, and all 0 until the end of the block in which it comes: each side's events that lacked
# it until then; its age when that last doubled, and its ratio then; whether it has `settled` for
# good; whether it `waits` now; and the most that it may count.
ARRIVAL = floats("common", "rare", "age", "ratio", "settled", "waits", "trust")
EARLY = np.array((0, 0, 1, 0, 1, 0, 1), ARRIVAL)  # So is every feature of an older format.


def are_early(table: Structured) -> bool:
    return bool((table["age"] == EARLY["age"]).all())  # Any other is 0, or at least 2.


def judge(table: Structured, values: Floats, now: Floats, lags: Side | None) -> None:
    """At a block's end, from each side's `values` by feature, and its events until `now`."""
    is_new = (table["age"] == 0) & values.any(axis=0)
    table["common"][is_new], table["rare"][is_new] = now[:, None] - values[:, is_new]
    before = np.array([table["common"], table["rare"]])
    since, lagging = np.maximum(now[:, None] - before, 1.0), int(lags == "rare")
    age, shares = since.sum(axis=0) * values.any(axis=0), values / since
    ratio = shares[lagging] / (ahead := shares[1 - lagging]).clip(1e-9)
    is_early, is_dense = before.sum(axis=0) < LATE, shares.max(axis=0) >= DENSE
    waits = is_dense & ~is_early & (table["settled"] == 0) & (ratio < CAUGHT_UP) & bool(lags)
    is_measured, has_doubled = values[lagging] >= HALF_TRUSTED, age >= 2 * table["age"]
    waits &= ~(has_doubled & is_measured & (ratio < RISING * table["ratio"]))
    # It waits no longer than the model was old, unless a feature that is not optional shows a lag.
    if not (waits & (ahead >= OPTIONAL) & (values[1 - lagging] >= HALF_TRUSTED)).any():
        waits &= since[0] < before[0]
    table["settled"][is_measured & ~waits] = 1.0
    np.copyto(table["age"], age, where=has_doubled)
    np.copyto(table["ratio"], ratio, where=has_doubled)
    trust = np.where(is_dense, values[1] / (values[1] + HALF_TRUSTED), 1.0)
    trust[waits] *= np.interp(ratio[waits], (BEHIND, CAUGHT_UP), (0.0, 1.0))
    table["waits"], table["trust"] = waits, trust
    table[is_early], table[age == 0] = EARLY, 0
