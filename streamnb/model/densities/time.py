"""The time of day and the day of the week, on the clock in which a time is written.

A time stands for its seconds since Monday 00:00. Each cell counts the quarter-hours and the days.
A class's day is smoothed around the clock, more widely the fewer events it has, and compared with
that of all classes smoothed just as widely. So a difference in width is never taken for evidence.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from streamnb.jit import Flags, Floats, Ints, Structured, loop
from streamnb.model.densities.density import SIMPLE, SMOOTH, Density, SparseRows
from streamnb.model.file.storage import require, require_within
from streamnb.model.limits import COUNT, MIN_WEIGHT
from streamnb.model.options import Options

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
DAY, WEEK = 86_400.0, 604_800.0
# A record holds the weight nearest to each of these marks around the clock, and then each day's.
MARKS = 96
STEP = DAY / MARKS
# The kernel's deviation for one event, as a share of the day. It shrinks as a KDE's does.
WIDTH = 1 / 6
# Both in events, at smoothing 1: how far a class leans on all classes, and a floor under each.
LEAN = 7.0
FLOOR = 1.0
# Provisional labels trail the events, so in the first week today has few, and chance rules.
# Until every day has its share, each class therefore gets up to this much more, spread evenly.
UNFILLED = 0.25


class Time(Density):
    channels: ClassVar = {"time of day": SMOOTH, "day of week": SIMPLE}
    stored_as = "clocks"
    period = DAY

    @staticmethod
    def record(options: Options) -> np.dtype[Any]:
        return np.dtype(("<f8", MARKS + len(DAYS)))

    @staticmethod
    def update(records: Structured, batch: SparseRows, wanted: Flags, adaptive: bool) -> None:
        _update(records, batch, wanted)

    @staticmethod
    def check(records: Structured) -> None:
        require_within("clocks", records, COUNT)
        totals = np.add.reduceat(records, [0, MARKS], axis=1)
        require((totals >= MIN_WEIGHT / 2).all(), "a clock is empty")

    def fit(self, records: Structured, previous: Self | None) -> None:
        cells, wanted, smoothing = self.cells, self.wanted, self.options.smoothing
        cells.spreads["low"][wanted], cells.spreads["high"][wanted] = 0.0, WEEK
        # By row: each cell's counts, and its density over the pooled one.
        index = cells.cell_of[wanted]
        numbers, (features, _) = index[index >= 0], np.nonzero(index >= 0)
        self.rows = np.zeros(len(records), np.int64)
        self.rows[numbers] = np.arange(len(numbers))
        self.counts = own = records[numbers]
        pooled = np.zeros((len(index), own.shape[1]))
        np.add.at(pooled, features, own)

        events = np.maximum(cells.normals["events"][numbers], 1.0)[:, None]
        both = np.stack([own, pooled[features]])
        totals = both[..., MARKS:].sum(axis=2, keepdims=True)
        shares = both / totals
        # A normal wrapped around the clock damps each harmonic by a normal of its frequency.
        damping = np.exp(-2 * (np.pi * WIDTH * events**-0.2 * np.arange(MARKS // 2 + 1)) ** 2)
        shares[..., :MARKS] = np.fft.irfft(np.fft.rfft(shares[..., :MARKS]) * damping)
        lean = smoothing * LEAN / (events + smoothing * LEAN)
        floor = smoothing * FLOOR * totals[0] / (events * totals[1]) + 1e-9
        if cells.is_provisional:
            lacking = 1.0 - 7 * shares[1, :, MARKS:].min(axis=1, keepdims=True)
            floor = floor + UNFILLED * lacking * (np.arange(MARKS + 7) >= MARKS)
        mine, usual = np.maximum(shares, 0.0) + floor / np.repeat([MARKS, 7], [MARKS, 7])
        self.ratios = lean + (1.0 - lean) * mine / usual

    def log_density(self, features: Ints, values: Floats, out: Floats) -> None:
        points, labels = np.nonzero((cells := self.cells.cell_of[features]) >= 0)
        rows, seconds, ratios = self.rows[cells[points, labels]], values[points], self.ratios
        marks, days = (seconds / STEP).astype(int), (seconds / DAY).astype(int)
        before, after = ratios[rows, marks % MARKS], ratios[rows, (marks + 1) % MARKS]
        out[SMOOTH, points, labels] = np.log(before + (seconds / STEP - marks) * (after - before))
        out[SIMPLE, points, labels] = np.log(ratios[rows, MARKS + days % 7])

    def knots(self, feature: int, cells: Ints) -> Floats:
        return np.arange(0.0, WEEK, STEP)

    def profile(self, cell: int) -> tuple[Floats, Floats]:
        """The cell's shares of the 24 hours from midnight, and of the 7 days from Monday."""
        counts = self.counts[self.rows[cell]]
        clock, days = (part / part.sum() for part in np.split(counts, [MARKS]))
        return clock.reshape(24, -1).sum(axis=1), days  # By the nearest mark, so 08:55 is at 9.

    def frequent(self, cell: int, spellings: Mapping[float, str]) -> dict[str, float]:
        hours, days = self.profile(cell)
        busiest = {f"{h:02}:00-{h + 1:02}:00": hours[h] for h in np.argsort(-hours)[:3]}
        busiest |= {DAYS[day]: days[day] for day in np.argsort(-days)[:2]}
        return {name: float(share) for name, share in busiest.items() if share > 0}


@loop
def _update(records: Floats, batch: SparseRows, wanted: Flags) -> None:
    for row in range(len(batch.classes)):
        for entry in range(batch.starts[row], batch.starts[row + 1]):
            if wanted[batch.features[entry]]:
                counts, value = records[batch.cells[entry]], batch.values[entry]
                if batch.fades[entry] < 1.0:
                    for place in range(len(counts)):
                        faded = counts[place] * batch.fades[entry]
                        counts[place] = faded if faded > 1e-100 else 0.0
                counts[int(value / STEP + 0.5) % MARKS] += batch.weights[row]
                counts[MARKS + int(value / DAY) % 7] += batch.weights[row]
