"""Where the events begin that a trained past has not counted.

Timestamps cannot tell, since a file's times may be local ones with no zone, and some clocks are
wrong. The keys can: an event is new if it is later than its key's last. So each partition is
bisected by what most of its events say. A doubt makes it begin too early, and loses no event.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from streamnb.history.kernels import LAST
from streamnb.history.tracker import Tracker
from streamnb.jit import Flags, Ints
from streamnb.service.enrich.copies import Copier
from streamnb.service.input.slices import Log
from streamnb.service.runtime.context import Share
from streamnb.transport.ports import Offsets

_SAMPLE = 200  # Offsets.
_FARTHEST_ZONE, _DAY = 14 * 3_600_000, 86_400_000


class _Votes(NamedTuple):
    """An event whose keys the past has never seen is neither counted nor new."""

    offsets: Ints
    is_counted: Flags
    is_new: Flags
    is_last: Flags  # Of one of its keys.


def first_uncounted(share: Share, past: Tracker) -> Offsets:
    found, latest = {}, int(past.latest or 0) // 1000
    for partition in share.topics["events"].partitions:
        with closing(Log(share.cluster, partition)) as log:
            votes, end = partial(_votes, share, past, log), log.offset_at(latest + _FARTHEST_ZONE)
            low = _bisected(votes, log.start(), end)
            offsets, _, is_new, is_last = votes(low, min(low + 2 * _SAMPLE, end))
            counted = offsets[is_last & ~is_new.cumsum().astype(bool)]
            earlier = min(low, log.offset_at(max(latest - _FARTHEST_ZONE, 0)))
            found[partition] = int(counted[-1]) + 1 if len(counted) else earlier
    return found


def _bisected(votes: Callable[[int, int], _Votes], low: int, high: int) -> int:
    while high - low > _SAMPLE:
        own = votes(middle := (low + high) // 2, min(middle + _SAMPLE, high))
        low, high = (middle, high) if own.is_counted.sum() > own.is_new.sum() else (low, middle)
    return low


def _votes(share: Share, past: Tracker, log: Log, start: int, end: int) -> _Votes:
    copier = Copier(Tracker(past.spec), share.reader, 2**20)
    # A file's times may be coarser than the topic's.
    lasts = np.nan_to_num(past.tables[0].rows[:1000, LAST]).astype(np.int64)
    grain = np.gcd.reduce(lasts, initial=1000 * _DAY)
    parts = [_Votes(np.zeros(0, np.int64), *np.zeros((3, 0), np.bool_))]
    for records in filter(len, log.scan(start, end)):
        times, keys, *_ = copier.read(records).readings
        ages = (past.last_times(keys) - times[:, None])[:, : len(past.tables) - len(past.rates)]
        is_new = (ages <= -grain).any(axis=1) | (times >= (past.latest or 0))
        is_counted, is_last = (ages > -grain).any(axis=1), (abs(ages) < grain).any(axis=1)
        parts.append(_Votes(records.offsets, is_counted & ~is_new, is_new, is_last))
    return _Votes(*map(np.concatenate, zip(*parts, strict=True)))
