"""The labelled events that a rollback left out.

The real label of a provisional one in a gap may come much later. It is left out too, or the model
would know those events by their real labels alone. The two records have the same place.
"""

import math
from typing import NamedTuple

import numpy as np

from streamnb.jit import Flags
from streamnb.service.input.decoding import Decoded
from streamnb.service.input.native import PLACE_BITS
from streamnb.service.runtime.topics import Position
from streamnb.transport.ports import Topic
from streamnb.transport.records import Partition


class Gap(NamedTuple):
    """By events' partition, its provisional labels have the places between `after` and `before`.

    A partition is in `before` once a provisional label has been read beyond the gap.
    """

    start: Position
    end: Position
    after: dict[int, int]
    before: dict[int, int]

    def offsets(self, labelled: Topic, partition: Partition) -> range:
        return range(*(each.within(labelled).get(partition, 0) for each in (self.start, self.end)))

    def closed_by(self, places: list[int]) -> "Gap":
        """With these provisional labels read, which are in no gap."""
        later = (it for it in reversed(places) if it > self.after.get(it >> PLACE_BITS, -1))
        return self._replace(before={it >> PLACE_BITS: it for it in later} | self.before)

    def has(self, place: int) -> bool:
        number = place >> PLACE_BITS
        return self.after.get(number, -1) < place < self.before.get(number, math.inf)


Gaps = tuple[Gap, ...]


def lacking_in(own: Gaps, others: Gaps) -> Gaps:
    return tuple(gap for gap in others if gap[:2] not in [it[:2] for it in own])


def left_out(gaps: Gaps, labelled: Topic, read: Decoded) -> tuple[Flags, Gaps, list[int]]:
    """Which records are left out, the gaps after them, and the other provisional labels' places."""
    offsets, is_out = read.records.offsets, np.zeros(len(read.records), bool)
    for span in (gap.offsets(labelled, read.records.partition) for gap in gaps):
        is_out |= (span.start <= offsets) & (offsets < span.stop)
    if not any((places := read.member("place")).values):
        return is_out, gaps, []
    parts = zip(read.rows.tolist(), places, read.member("provisional"), strict=True)
    placed = [(row, at, is_first) for row, at, is_first in parts if isinstance(at, int)]
    provisional = [at for row, at, is_first in placed if is_first and not is_out[row]]
    for gap in (gaps := tuple(gap.closed_by(provisional) for gap in gaps)):
        is_out[[row for row, at, is_first in placed if not is_first and gap.has(at)]] = True
    return is_out, gaps, provisional
