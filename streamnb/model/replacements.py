"""Labels that replace provisional ones, and the correction for having learned those events twice.

An event that is learned at once with a default label, and again when its real label comes, makes
the default class look as if it also held the others' events. Their part is taken out of its
posterior again (Ktena et al., 2019): with raw posteriors b, it becomes b_default - Σ r_c · b_c,
where r_c is the share of class c's weight that came as replacements.
"""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from streamnb.jit import Floats, Structured
from streamnb.model.limits import MAX_CLASSES

# Noise can take the difference below zero, so the default keeps this share of its raw posterior.
LEAST_KEPT = 0.01
_Amount = Annotated[float, Meta(ge=0, le=1e300)]


class Tally(NamedTuple):
    """As a class's tally: all the weight, the faded weight, the events, and the latest's number."""

    total: _Amount = 0.0
    recent: _Amount = 0.0
    seen: _Amount = 0.0
    time: _Amount = 0.0


class Correction(NamedTuple):
    replaced: list[int]  # The places of the classes that were replaced.
    shares: Floats  # By class and one of those.

    def kept(self, raw: Floats) -> Floats:
        """By row of raw posteriors and replaced class, the factor that corrects it."""
        own = np.maximum(raw[:, self.replaced], 1e-300)
        return np.maximum(1.0 - raw @ self.shares / own, LEAST_KEPT)


class Replacements(dict[tuple[str, str], Tally]):
    """By the real label and the one that it replaced."""

    def add(self, pair: tuple[str, str], weight: float, now: int, decay: float) -> None:
        if pair in self or len(self) < 4 * MAX_CLASSES:
            total, recent, seen, time = self.get(pair, Tally())
            recent *= math.exp(decay * (time - now))
            self[pair] = Tally(total + weight, recent + weight, seen + 1.0, float(now))

    def correction(
        self, classes: Sequence[str], tallies: Structured, decay: float
    ) -> Correction | None:
        """`tallies` are those of `classes`."""
        replaced = sorted({name for _, name in self} & {*classes})
        shares = np.zeros((len(classes), len(replaced)))
        for (label, name), tally in self.items():
            if name in replaced and label in classes:
                whole = tallies[place := classes.index(label)]
                recent = tally.recent * math.exp(decay * min(tally.time - whole["time"], 0.0))
                shares[place, replaced.index(name)] = recent / max(whole["recent"], 1e-300)
        return Correction(list(map(classes.index, replaced)), shares) if replaced else None
