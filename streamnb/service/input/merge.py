"""Several partitions as one stream in time order, whatever the order in which they are fetched.

Without this, a backlog of one topic would run the clock ahead and expire what the other still has
to match. A record's turn is the latest timestamp so far in its partition, so each partition keeps
its own order. Nothing is handed over while a partition with unread records might have an earlier
turn; one that is read to its end holds nothing up.

A timestamp from the future, or from well after a record that is behind it, comes from a broken
clock. It does not count for the turn, or it would hold up its partition while the windows close.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from streamnb._jit import Ints
from streamnb.service.input.slices import lag_behind
from streamnb.transport.ports import Cluster, Offsets, Reader
from streamnb.transport.records import Partition, Records

_RECORDS_AT_ONCE = 8192
_LOOKAHEAD = 64  # Records to have seen behind one before its timestamp is believed.
_ENDS_SECONDS = 1.0


class Piece(Protocol):
    """`Records`, or what a role has made of them, perhaps with times of its own."""

    @property
    def timestamps(self) -> Ints: ...

    @property
    def next_offset(self) -> int: ...

    def __len__(self) -> int: ...

    def cut(self, rows: int) -> tuple[Self, Self | None]: ...


_Piece = TypeVar("_Piece", bound=Piece)


class Merge(Generic[_Piece]):
    """`clock` is the latest turn handed over, in milliseconds. `prepare` sees each fetch first."""

    def __init__(
        self,
        cluster: Cluster,
        reader: Reader,
        positions: Offsets,
        clock: int,
        most_ahead: int,
        prepare: Callable[[Records], _Piece],
    ) -> None:
        reader.seek(positions)
        reader.hold(())
        self.positions = dict(positions)  # The next offsets to hand over.
        self.clock = clock
        self._cluster, self._reader, self._prepare = cluster, reader, prepare
        self._ends: Offsets = {}
        self._ends_expire = 0.0
        self._most_ahead = most_ahead
        self._queues: dict[Partition, deque[_Piece]] = {each: deque() for each in positions}
        self._turns = dict.fromkeys(positions, 0)

    def take(self, timeout: float) -> tuple[list[_Piece], Ints]:
        """Pieces, and the order of their records, counted through from the first to the last."""
        self._fetch(0 if self._ready() else timeout)
        heads = self._ready()
        if not heads:
            return [], np.empty(0, np.int64)
        most = max(_RECORDS_AT_ONCE // len(heads), 256)
        turns = [self._turns_of(each, min(count, most)) for each, count in heads.items()]
        # Equal turns go in the order of the partitions, so that no result hangs on a fetch's size.
        last, last_rank = min((int(each[-1]), rank) for rank, each in enumerate(turns))
        counts = [
            int(each.searchsorted(last, "right" if rank <= last_rank else "left"))
            for rank, each in enumerate(turns)
        ]
        turns = [each[:count] for each, count in zip(turns, counts, strict=True)]
        pieces = [self._pop(p, each) for p, each in zip(heads, turns, strict=True) if len(each)]
        self.clock = max(self.clock, min(last, _now()))
        return pieces, np.argsort(np.concatenate(turns), kind="stable")

    def lag(self) -> Offsets:
        return lag_behind(self._reader.ends(), self.positions)

    def _ready(self) -> dict[Partition, int]:
        """How many records of each partition may go now; none, if any has yet to be fetched."""
        if time.monotonic() > self._ends_expire:  # The reader's are old where it was on hold.
            self._ends = self._cluster.ends(self.positions)
            self._ends_expire = time.monotonic() + _ENDS_SECONDS
        seen, ready = self._reader.ends(), {}
        for partition, queue in self._queues.items():
            fetched_to = queue[-1].next_offset if queue else self.positions[partition]
            has_more = fetched_to < max(self._ends[partition], seen.get(partition, 0))
            if (count := _length(queue) - _LOOKAHEAD * has_more) > 0:
                ready[partition] = count
            elif has_more:
                return {}
        return ready

    def _fetch(self, timeout: float) -> None:
        stocked = [each for each, queue in self._queues.items() if _length(queue) > _LOOKAHEAD]
        self._reader.hold(stocked)
        for records in self._reader.poll(timeout) if len(stocked) < len(self._queues) else ():
            self._queues[records.partition].append(self._prepare(records))
            self._pass_markers(records.partition)

    def _turns_of(self, partition: Partition, most: int) -> Ints:
        """The turns at the front of the first piece in the queue."""
        queue = self._queues[partition]
        times = np.concatenate([piece.timestamps for piece in queue])
        count = min(most, len(queue[0]))
        times, earliest_behind = times[:count], times[count - 1 :].min()
        earliest_from_here = np.minimum(np.minimum.accumulate(times[::-1])[::-1], earliest_behind)
        times = np.where(times - self._most_ahead > earliest_from_here, earliest_from_here, times)
        times = np.where(times - self._most_ahead > _now(), 0, times)
        return np.maximum.accumulate(np.maximum(times, self._turns[partition]))

    def _pop(self, partition: Partition, turns: Ints) -> _Piece:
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


def _length(queue: deque[_Piece]) -> int:
    return sum(map(len, queue))


def _now() -> int:
    return int(time.time() * 1000)
