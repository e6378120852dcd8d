"""Several partitions as one stream in time order, whatever the order in which they are fetched.

Without this, a backlog of one topic would run the clock ahead and expire what the other still has
to match. A record's turn is the latest timestamp so far in its partition, so each partition keeps
its own order. Nothing is handed over while a partition with unread records might have an earlier
turn; one that is read to its end holds nothing up.
"""

import time
from collections import deque
from typing import NamedTuple

import numpy as np

from streamnb._jit import Ints
from streamnb.service.intake import lag_behind
from streamnb.transport.ports import Cluster, Offsets, Reader
from streamnb.transport.records import Partition, Records

_RECORDS_AT_ONCE = 8192
_ENDS_SECONDS = 1.0


class Taken(NamedTuple):
    """`order` sorts the pieces' records, counted through from the first piece to the last."""

    pieces: list[Records]
    order: Ints


class Merge:
    """`clock` is the latest turn handed over, in milliseconds."""

    def __init__(
        self, cluster: Cluster, reader: Reader, positions: Offsets, clock: int, most_ahead: int
    ) -> None:
        reader.seek(positions)
        reader.hold(())
        self.positions = dict(positions)  # The next offsets to hand over.
        self.clock = clock
        self._cluster, self._reader = cluster, reader
        self._ends: Offsets = {}
        self._ends_expire = 0.0
        self._most_ahead = most_ahead
        self._queues: dict[Partition, deque[Records]] = {each: deque() for each in positions}
        self._turns = dict.fromkeys(positions, 0)

    def take(self, timeout: float) -> Taken:
        if self._starved() or not any(self._queues.values()):
            self._fetch(timeout)
        elif not all(self._queues.values()):
            self._fetch(0)
        heads = {each: queue[0] for each, queue in self._queues.items() if queue}
        if not heads or self._starved():
            return Taken([], np.empty(0, np.int64))
        most = max(_RECORDS_AT_ONCE // len(heads), 256)
        turns = [self._turns_of(head)[:most] for head in heads.values()]
        # Equal turns go in the order of the partitions, so that no result hangs on a fetch's size.
        last, last_rank = min((int(each[-1]), rank) for rank, each in enumerate(turns))
        counts = [
            int(each.searchsorted(last, "right" if rank <= last_rank else "left"))
            for rank, each in enumerate(turns)
        ]
        turns = [each[:count] for each, count in zip(turns, counts, strict=True)]
        pieces = [self._pop(p, each) for p, each in zip(heads, turns, strict=True) if len(each)]
        self.clock = max(self.clock, min(last, _now()))
        return Taken(pieces, np.argsort(np.concatenate(turns), kind="stable"))

    def lag(self) -> Offsets:
        return lag_behind(self._reader.ends(), self.positions)

    def _starved(self) -> bool:
        """Whether some partition has records that are not fetched yet, and none that are."""
        if time.monotonic() > self._ends_expire:  # The reader's are old where it was on hold.
            self._ends = self._cluster.ends(self.positions)
            self._ends_expire = time.monotonic() + _ENDS_SECONDS
        seen = self._reader.ends()
        return any(
            not queue
            and self.positions[partition] < max(self._ends[partition], seen.get(partition, 0))
            for partition, queue in self._queues.items()
        )

    def _fetch(self, timeout: float) -> None:
        self._reader.hold([partition for partition, queue in self._queues.items() if queue])
        for records in self._reader.poll(timeout):
            self._queues[records.partition].append(records)
            self._pass_markers(records.partition)

    def _turns_of(self, records: Records) -> Ints:
        """A timestamp from the future is a broken clock, which must not expire everything."""
        times = np.where(records.timestamps > _now() + self._most_ahead, 0, records.timestamps)
        return np.maximum.accumulate(np.maximum(times, self._turns[records.partition]))

    def _pop(self, partition: Partition, turns: Ints) -> Records:
        records, rest = self._queues[partition].popleft().cut(len(turns))
        if rest is not None:
            self._queues[partition].appendleft(rest)
        self.positions[partition], self._turns[partition] = records.next_offset, int(turns[-1])
        self._pass_markers(partition)
        return records

    def _pass_markers(self, partition: Partition) -> None:
        queue = self._queues[partition]
        while queue and not len(queue[0]):
            self.positions[partition] = queue.popleft().next_offset


def _now() -> int:
    return int(time.time() * 1000)
