"""The labelled events that a rollback left out."""

from typing import NamedTuple

import numpy as np

from streamnb.jit import Flags
from streamnb.service.runtime.topics import Position
from streamnb.transport.ports import Topic
from streamnb.transport.records import Partition, Records


class Gap(NamedTuple):
    start: Position
    end: Position

    def offsets(self, labelled: Topic, partition: Partition) -> range:
        return range(*(each.within(labelled).get(partition, 0) for each in self))


Gaps = tuple[Gap, ...]


def lacking_in(own: Gaps, others: Gaps) -> Gaps:
    return tuple(gap for gap in others if gap not in own)


def left_out(gaps: Gaps, labelled: Topic, records: Records) -> Flags:
    is_out = np.zeros(len(records), bool)
    for span in (gap.offsets(labelled, records.partition) for gap in gaps):
        is_out |= (span.start <= records.offsets) & (records.offsets < span.stop)
    return is_out
