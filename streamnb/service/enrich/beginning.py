"""Where the events from a certain time on begin. The broker finds records only by timestamp.

An event's own time may be hours from its timestamp, since a local time with no zone is read as UTC.
The promptest events show that zone. A doubt is settled for beginning early, so that none is lost.
"""

import math

import numpy as np

from streamnb.history.spec import HistorySpec
from streamnb.history.tracker import Tracker
from streamnb.service.enrich.copies import Copier
from streamnb.service.input.slices import scan_kept
from streamnb.service.runtime.context import Share
from streamnb.service.runtime.merge import SECONDS
from streamnb.transport.ports import Offsets

_SAMPLE, _PROMPTEST = 200, 0.9  # Records of each partition, and a quantile.
_ZONE_STEP, _FARTHEST_ZONE, _CLOCK_ERROR = 900_000, 14 * 3_600_000, 60_000


def offsets_from(share: Share, spec: HistorySpec, time: int) -> Offsets:
    """`time` is in milliseconds. Empty if it is yet to come, or if the timestamps cannot tell."""
    cluster, copier = share.cluster, Copier(Tracker(spec), share.reader, 2**20)
    ends, leads = cluster.ends(share.topics["events"].partitions), []
    stops = {it: min(at + _SAMPLE, ends[it]) for it, at in cluster.offsets_at(ends, time).items()}
    sample = scan_kept(cluster, {it: at - _SAMPLE for it, at in stops.items()}, stops)
    for records in filter(len, sample):
        if records.timestamps.min() < SECONDS[1]:  # The broker's index is of milliseconds.
            return {}
        own = copier.read(records).timestamps
        leads += (own - records.timestamps)[own >= 0].tolist()
    if not leads:
        return {}
    zone = _ZONE_STEP * math.ceil((np.quantile(leads, _PROMPTEST) - _CLOCK_ERROR) / _ZONE_STEP)
    time -= zone if abs(zone) <= _FARTHEST_ZONE else 0
    return cluster.offsets_at(ends, time) if time < 1000 * share.clock.now() else {}
