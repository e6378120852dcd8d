"""Where the events after a trained past begin. The broker finds records only by timestamp.

An event's own time may be hours from its timestamp, since a local time with no zone is read as UTC.
The promptest event, around that time or among the newest, shows the zone. A backlog or a stray time
can then only make it begin too early. The file's own zone is unknown, so the keys' last times must
confirm that the events just before the beginning were counted.
"""

import math

import numpy as np

from streamnb.history.kernels import LAST
from streamnb.history.tracker import Readings, Tracker
from streamnb.jit import Flags
from streamnb.service.enrich.copies import Arrived, Copier
from streamnb.service.input.slices import scan_kept
from streamnb.service.runtime.context import Share
from streamnb.service.runtime.merge import SECONDS
from streamnb.transport.ports import Offsets

_SAMPLE = 200  # Records of each partition.
_FEW_KEYS = 4  # Of so few, all but one may have been quiet for long.
_MOST_STRAYS = 32
_ZONE_STEP, _FARTHEST_ZONE, _CLOCK_ERROR = 900_000, 14 * 3_600_000, 60_000


def end_of(past: Tracker) -> int:
    """In milliseconds. The latest key's clock may be wrong, and so may any that are far ahead."""
    ends = [past.latest or 0]
    for table in (it for it in past.tables if it not in past.rates and len(it) > _FEW_KEYS):
        lasts, few = np.sort(np.nan_to_num(table.rows[:, LAST])), min(len(table) // 4, _MOST_STRAYS)
        edge, earlier = lasts[-1 - few], lasts[-1 - 2 * few]
        ends.append(lasts[lasts <= edge + 4 * (edge - earlier)][-2])
    return int(min(ends) // 1000)


def first_uncounted(share: Share, past: Tracker) -> int | None:
    """A timestamp. None if the past's end is yet to come, or if the timestamps cannot tell."""
    if not past.latest:
        return None
    cluster, copier = share.cluster, Copier(Tracker(past.spec), share.reader, 2**20)
    ends, time = cluster.ends(share.topics["events"].partitions), end_of(past)

    def before(stops: Offsets) -> list[Arrived]:
        starts = {it: at - _SAMPLE for it, at in stops.items()}
        return [*map(copier.read, filter(len, scan_kept(cluster, starts, stops)))]

    near = {it: min(at + _SAMPLE, ends[it]) for it, at in cluster.offsets_at(ends, time).items()}
    sample = before(near) + before(ends)
    # The broker's index is of milliseconds.
    if not sample or min(it.records.timestamps.min() for it in sample) < SECONDS[1]:
        return None
    leads = np.concatenate([it.timestamps - it.records.timestamps for it in sample])
    lead = max(leads[abs(leads) <= _FARTHEST_ZONE].tolist(), default=0)
    time -= _ZONE_STEP * math.ceil((lead - _CLOCK_ERROR) / _ZONE_STEP)
    passed = [_is_new(past, it.readings) for it in before(cluster.offsets_at(ends, time))]
    if passed and np.concatenate(passed).mean() > 0.9:  # The file may be in another zone.
        time -= _FARTHEST_ZONE
    return time if time < 1000 * share.clock.now() else None


def counted_by(past: Tracker, events: Readings, end: int) -> int:
    """How many of the events come before the first that is new to a past that has this `end`."""
    is_new = events.times > 1e3 * end
    if len(past.tables) > len(past.rates):  # Rates do not show which events were counted.
        is_new &= _is_new(past, events)
    return int(np.append(is_new, True).argmax())


def _is_new(past: Tracker, events: Readings) -> Flags:
    """Whether each is later than one of its keys' last, in the steps that the file's times have."""
    lasts = np.nan_to_num(past.tables[0].rows[:_SAMPLE, LAST]).astype(np.int64)
    step = np.gcd.reduce(lasts, initial=86_400 * 10**6)
    is_counted = (events.times[:, None] < past.last_times(events.keys) + step) | (events.keys == 0)
    return np.asarray(~is_counted[:, : len(past.tables) - len(past.rates)].all(axis=1))
