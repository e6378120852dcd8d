"""The labelled events that a rollback left out.

The real label of a provisional one in a gap may come much later. It is left out too, or the model
would know those events by their real labels alone. The two records have the same place.
"""

import math
from typing import NamedTuple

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
