"""Several partitions as one stream in time order, whatever the order in which they are fetched.

Without this, a backlog of one topic would run the clock ahead and expire what the other still has
to match. A record's turn is the latest timestamp so far in its partition, so each partition keeps
its own order. Nothing is handed over while a partition with unread committed records might have an
earlier turn; one that is read to its end holds nothing up.

A stray time from the past cannot move a turn. One from the future would hold up its partition while
the others go on, so a time counts only if it is not ahead of the present, and if most of the
records after it do not go back to where the partition was.
"""

from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from streamnb.jit import Ints, kernel
from streamnb.service.clock import Timer
from streamnb.service.input.slices import lag_behind
from streamnb.service.runtime.context import Share
from streamnb.transport.ports import Offsets, Reader
from streamnb.transport.records import Partition, Records

_RECORDS_AT_ONCE = 8192
_LOOKAHEAD = 128  # Records that have a vote on whether the time before them is believed.
_ENDS_SECONDS = 1.0
SECONDS = 10**9, 10**10  # As milliseconds these are days of 1970, and as seconds 2001 to 2286.


class Piece(Protocol):
    """`Records`, or what a role has made of them, perhaps with times of its own."""

    @property
    def timestamps(self) -> Ints: ...

    @property
    def next_offset(self) -> int: ...

    def __len__(self) -> int: ...

    def cut(self, rows: int) -> tuple[Self, Self | None]: ...


_Piece = TypeVar("_Piece", bound=Piece)


class Merged(NamedTuple, Generic[_Piece]):
    """`order` has the pieces' records, counted through from the first to the last, by turn."""

    pieces: list[_Piece]
    order: Ints
    time: int  # The last turn, in milliseconds, but never a future one.


class Merge(Generic[_Piece]):
    """A `Feed`. `prepare` sees each fetch first.

    In milliseconds, times may be `slack` out of order, and `most_ahead` of the present.
    """

    slack = most_ahead = 0

    def __init__(
        self, share: Share, reader: Reader, positions: Offsets, prepare: Callable[[Records], _Piece]
    ) -> None:
        reader.seek(positions)
        reader.hold(())
        self.positions, self._reader, self._prepare = dict(positions), reader, prepare
        self._cluster, self._clock = share.cluster, share.clock
        # The cluster's ends, and the reader's when those were last asked for.
        self._ends, self._seen = Offsets(), Offsets()
        self._ends_timer = Timer(share.clock, _ENDS_SECONDS)
        self._queues: dict[Partition, deque[_Piece]] = {each: deque() for each in positions}
        self._turns = dict.fromkeys(positions, 0)

    def give(self, handle: Callable[[Merged[_Piece]], None], timeout: float, most: int) -> int:
        self._fetch(0 if self._ready() else timeout)
        if not (heads := self._ready()):
            return 0
        now = int(1000 * self._clock.now())
        most = max(min(most, _RECORDS_AT_ONCE) // len(heads), 256)
        turns = [self._turns_of(each, min(count, most), now) for each, count in heads.items()]
        # Equal turns go in the order of the partitions, so that no result hangs on a fetch's size.
        last, last_rank = min((int(each[-1]), rank) for rank, each in enumerate(turns))
        counts = [
            int(each.searchsorted(last, "right" if rank <= last_rank else "left"))
            for rank, each in enumerate(turns)
        ]
        turns = [each[:count] for each, count in zip(turns, counts, strict=True)]
        pieces = [self._pop(p, each) for p, each in zip(heads, turns, strict=True) if len(each)]
        handle(Merged(pieces, np.argsort(np.concatenate(turns), kind="stable"), min(last, now)))
        return sum(counts)

    def lag(self) -> Offsets:
        return lag_behind(self._reader.ends(), self.positions)

    def is_read(self) -> bool:
        """Whether every committed record has been handed over. It asks the cluster."""
        return not any(lag_behind(self._cluster.ends(self.positions), self.positions).values())

    def _ready(self) -> dict[Partition, int]:
        """How many records of each partition may go now; none, if any has yet to be fetched."""
        queues = self._queues.items()
        fetched = {p: queue[-1].next_offset if queue else self.positions[p] for p, queue in queues}
        # The reader's ends are fresher, but include open transactions, which must hold nothing up.
        seen = self._reader.ends()
        if self._ends_timer.fires() or any(
            self._ends[each] <= fetched[each] < end != self._seen.get(each)
            for each, end in seen.items()
        ):
            self._ends, self._seen = self._cluster.ends(self.positions), seen
        ready = {}
        for partition, queue in self._queues.items():
            has_more = fetched[partition] < self._ends[partition]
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

    def _turns_of(self, partition: Partition, most: int, now: int) -> Ints:
        """The turns at the front of the first piece in the queue."""
        queue = self._queues[partition]
        count = min(most, len(queue[0]))
        times = np.concatenate([piece.timestamps[: count + _LOOKAHEAD] for piece in queue])
        return _turns(times, count, self._turns[partition], self.slack, now + self.most_ahead)

    def _pop(self, partition: Partition, turns: Ints) -> _Piece:
        queue = self._queues[partition]
        records, rest = queue.popleft().cut(len(turns))
        if rest is not None:
            queue.appendleft(rest)
        self.positions[partition] = records.next_offset
        self._pass_markers(partition)
        # The very last record had no vote against it, so its time must not bind later ones.
        self._turns[partition] = int(turns[-1]) if queue else 0
        return records

    def _pass_markers(self, partition: Partition) -> None:
        queue = self._queues[partition]
        while queue and not len(queue[0]):
            self.positions[partition] = queue.popleft().next_offset


def in_milliseconds(timestamps: Ints) -> Ints:
    """Mend the timestamps that a producer gave in seconds."""
    is_odd = (SECONDS[0] <= timestamps) & (timestamps < SECONDS[1])
    return np.where(is_odd, 1000 * timestamps, timestamps)


def _length(queue: deque[_Piece]) -> int:
    return sum(map(len, queue))


@kernel
def _turns(times: Ints, count: int, turn: int, slack: int, latest: int) -> Ints:
    turns = np.empty(count, np.int64)
    for row in range(count):
        time, votes = times[row], 0
        if turn + slack < time <= latest:
            voters = times[row + 1 : row + 1 + _LOOKAHEAD]
            for at in range(len(voters)):  # Without a branch, so that it uses vector instructions.
                votes += 2 * (voters[at] >= time - slack) - (voters[at] >= turn - slack)
        if turn < time <= latest and votes >= 0:
            turn = time
        turns[row] = turn
    return turns
