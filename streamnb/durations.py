"""Lengths of time, as settings spell them."""

import re

from streamnb.errors import SettingsError

Duration = str | float

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def seconds(duration: Duration, setting: str) -> float:
    """A duration in seconds.

    >>> seconds("90m", "window"), seconds(2.5, "window")
    (5400.0, 2.5)
    """
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(ms|[smhdw])?", str(duration))
    if not match:
        raise SettingsError(
            f"{setting} must be a duration such as 90s, 15m, 12h or 30d, got {duration!r}"
        )
    return float(match[1]) * _UNIT_SECONDS[match[2] or "s"]
