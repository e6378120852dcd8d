"""How long a file's labels took, and so how many had yet to come when the file was made.

Under a default label, a young event that has it may only be waiting for its real one. If a share F
of real labels come within that event's age, keeping the same share of default labels puts the two
back in proportion.
"""

import numpy as np

from streamnb.jit import Floats

_DAY = 86_400_000


def arrived_by(arrivals: Floats, happened: Floats) -> Floats:
    """In milliseconds. Beside events with hours, a label's bare date means the end of that day."""
    has_hours = [np.nansum(times % _DAY) > 0 for times in (arrivals, happened)]
    return arrivals + _DAY * (has_hours == [False, True])


def share_come(joined: Floats, end: float) -> tuple[Floats, Floats]:
    """The sorted delays, and F below each and after the last, from events' and labels' times.

    A long delay shows only on old events, which the estimate of Lynden-Bell (1971) allows for.
    """
    delays, ages = np.sort(joined[1] - joined[0]), np.sort(end - joined[0])
    at_risk = np.arange(1, len(delays) + 1) - ages.searchsorted(delays)
    # With one more at risk, no single label can make it 0.
    return delays, np.append(np.cumprod((at_risk / (at_risk + 1.0))[::-1])[::-1], 1.0)
