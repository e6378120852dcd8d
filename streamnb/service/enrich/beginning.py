"""Where the events from a certain time on begin. The broker finds records only by timestamp.

An event's own time may be hours from its timestamp, since a local time with no zone is read as UTC.
The promptest event, around that time or among the newest, shows the zone. A backlog or a stray time
can then only make it begin too early, so that no event is lost.
"""

import math

import numpy as np

from streamnb.history.kernels import LAST
from streamnb.history.spec import HistorySpec
from streamnb.history.tracker import Tracker
from streamnb.service.enrich.copies import Copier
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


def offsets_from(share: Share, spec: HistorySpec, time: int) -> Offsets:
    """`time` is in milliseconds. Empty if it is yet to come, or if the timestamps cannot tell."""
    cluster, copier = share.cluster, Copier(Tracker(spec), share.reader, 2**20)
    ends, leads = cluster.ends(share.topics["events"].partitions), []
    near = {it: min(at + _SAMPLE, ends[it]) for it, at in cluster.offsets_at(ends, time).items()}
    for stops in (near, ends):
        starts = {it: at - _SAMPLE for it, at in stops.items()}
        for records in filter(len, scan_kept(cluster, starts, stops)):
            if records.timestamps.min() < SECONDS[1]:  # The broker's index is of milliseconds.
                return {}
            leads += (copier.read(records).timestamps - records.timestamps).tolist()
    lead = max((it for it in leads if abs(it) <= _FARTHEST_ZONE), default=0)
    time -= _ZONE_STEP * math.ceil((lead - _CLOCK_ERROR) / _ZONE_STEP)
    return cluster.offsets_at(ends, time) if leads and time < 1000 * share.clock.now() else {}
