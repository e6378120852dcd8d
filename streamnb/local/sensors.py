"""A made-up feed from pumps. Each runs at one of three loads, so no reading has a single mode."""

from collections.abc import Iterator

import numpy as np

Example = tuple[dict[str, object], object, object]  # Features, label and weight.

_SENSORS = ("temperature", "vibration", "pressure", "current", "noise")
_CONDITIONS, _SHARES = ("healthy", "worn bearing", "cavitation"), (0.7, 0.2, 0.1)
_AT_LOAD = np.array([[35, 1.0, 2.0, 8, 60], [55, 2.5, 4.0, 15, 72], [75, 4.0, 6.0, 22, 84]])
_SHIFT_BY_CONDITION = np.array([[0, 0, 0, 0, 0], [5, 0.6, 0, 1.2, 2], [0, 0.4, -0.7, -1.5, 4]])
_SPREAD = np.array([2.5, 0.25, 0.3, 1.0, 2.0])
_SHARE_LOST = 0.01
_AT_ONCE = 1000


def pump_readings(count: int) -> Iterator[Example]:
    random = np.random.default_rng(0)
    for start in range(0, count, _AT_ONCE):
        size = min(_AT_ONCE, count - start)
        conditions = random.choice(len(_CONDITIONS), size, p=_SHARES)
        centres = _AT_LOAD[random.integers(len(_AT_LOAD), size=size)]
        readings = random.normal(centres + _SHIFT_BY_CONDITION[conditions], _SPREAD).round(3)
        readings[random.random(readings.shape) < _SHARE_LOST] = np.nan  # Written as null.
        for row, condition in zip(readings.tolist(), conditions.tolist(), strict=True):
            yield dict(zip(_SENSORS, row, strict=True)), _CONDITIONS[condition], None
