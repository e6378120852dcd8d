"""Reading topics: in slices that take a bounded time to process, by range, and from the tail."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing

from streamnb.service.clock import Clock
from streamnb.transport.ports import Cluster, Offsets, Reader, Unavailable
from streamnb.transport.records import KEY_SIZE, Partition, Records

_FIRST_SLICE, _LARGEST_SLICE, _FIRST_TAIL = 64, 16_384, 4
_SCAN_PATIENCE = 30.0


class SlicedReader:
    """A `Feed` that cuts fetches up, since one can hold minutes of work for a large model."""

    def __init__(
        self, reader: Reader, positions: Offsets, clock: Clock, slice_seconds: float, least: int = 1
    ) -> None:
        reader.seek(positions)
        self.positions = dict(positions)  # The next offsets to process.
        self._reader, self._now = reader, clock.monotonic
        self._slice_seconds, self._least = slice_seconds, least
        self._slice = _FIRST_SLICE
        self._queue: deque[Records] = deque()

    def give(self, handle: Callable[[Records], None], timeout: float, most: int) -> int:
        if not self._queue:
            self._queue.extend(self._reader.poll(timeout))
        count, deadline = 0, self._now() + self._slice_seconds
        while self._queue and count < most and (started := self._now()) < deadline:
            records, rest = self._queue.popleft().cut(min(self._slice, most - count))
            if rest is not None:
                self._queue.appendleft(rest)
            if len(records):
                handle(records)
            self.positions[records.partition] = records.next_offset
            count += len(records)
            elapsed = self._now() - started
            if elapsed > self._slice_seconds:
                self._slice = max(self._slice // 2, self._least)
            elif elapsed < self._slice_seconds / 2 and len(records) == self._slice:
                self._slice = min(self._slice * 2, _LARGEST_SLICE)
        return count

    def reached(self, offsets: Offsets) -> bool:
        return all(self.positions[partition] >= offset for partition, offset in offsets.items())

    def lag(self) -> Offsets:
        return lag_behind(self._reader.ends(), self.positions)


def lag_behind(ends: Offsets, positions: Offsets) -> Offsets:
    return {each: max(end - positions[each], 0) for each, end in ends.items() if each in positions}


def scan(reader: Reader, starts: Offsets, ends: Offsets) -> Iterator[Records]:
    """The committed records from `starts` up to `ends`.

    Markers and aborts leave gaps, so only the position tells when the end is reached.
    """
    pending = {partition: start for partition, start in starts.items() if start < ends[partition]}
    if pending:
        reader.seek(pending)
        reader.hold(())
    positions, deadline = dict(pending), time.monotonic() + _SCAN_PATIENCE
    while pending:
        polled = reader.poll(0.1)
        if not polled:  # So that a caller who must not be held up gets its turn.
            yield Records.none(*next(iter(pending.items())))
        for records in polled:
            partition = records.partition
            if partition in pending:
                yield records.cut(int(records.offsets.searchsorted(ends[partition])))[0]
                pending[partition] = records.next_offset
                if records.next_offset >= ends[partition]:
                    del pending[partition]
                    reader.hold(positions.keys() - pending.keys())
            deadline = time.monotonic() + _SCAN_PATIENCE
        if time.monotonic() > deadline:
            raise Unavailable(f"{', '.join(map(str, pending))} sent nothing for a while")


def scan_kept(cluster: Cluster, starts: Offsets, ends: Offsets) -> Iterator[Records]:
    """`scan` what retention has left of these ranges, with a reader of its own."""
    starts = {each: max(at, starts.get(each, 0)) for each, at in cluster.starts(ends).items()}
    with closing(cluster.reader()) as reader:
        yield from scan(reader, starts, ends)


class Log:
    """One partition, read by range or from its end. It opens a reader if it needs one."""

    def __init__(
        self, cluster: Cluster, partition: Partition, reader: Reader | None = None
    ) -> None:
        self.cluster, self.partition, self._reader = cluster, partition, reader

    def start(self) -> int:
        return self.cluster.starts([self.partition])[self.partition]

    def end(self) -> int:
        return self.cluster.ends([self.partition])[self.partition]

    def offset_at(self, milliseconds: int) -> int:
        return self.cluster.offsets_at([self.partition], int(milliseconds))[self.partition]

    def scan(self, start: int, end: int) -> Iterator[Records]:
        self._reader = self._reader or self.cluster.reader()
        return scan(self._reader, {self.partition: start}, {self.partition: end})

    def tails(self, after: int = 0, before: int = sys.maxsize) -> Iterator[Iterator[Records]]:
        """Ever longer scans of its end, the last of which starts at offset `after`."""
        floor, length = max(after, self.start()), _FIRST_TAIL
        while True:
            end = min(self.end(), before)
            yield self.scan(start := max(floor, end - length), end)
            # While the topic grows, compaction may have removed what we were about to read.
            if start == floor and (end == before or end == self.end()):
                return
            length *= 4

    def last(self, key: bytes | None = None, before: int = sys.maxsize) -> Records | None:
        """The last committed record before an offset, or the last that has `key`, on its own."""
        for tail in self.tails(before=before):
            pieces = (each.only(rows_keyed(each, key)) for each in tail) if key else tail
            for records in deque(filter(len, pieces), maxlen=1):
                return records.only([-1])
        return None

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()


def rows_keyed(records: Records, key: bytes) -> list[int]:
    rows = (records.table[:, KEY_SIZE] == len(key)).nonzero()[0]
    return list(rows[[each == key for each in records.only(rows).keys()]])  # noqa: SIM118
