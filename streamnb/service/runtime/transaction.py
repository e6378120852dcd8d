"""What a task commits at once, dead letters included, and the one place that commits it.

On a backlog, work is done faster than a slow link or a throttled broker can take its output.
Bounded by time alone, the same transaction would then time out again and again. So after every
recovery transactions start small, and they grow only while their commits are quick.
"""

import logging
import math
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from streamnb.errors import Refused
from streamnb.service.clock import Timer
from streamnb.service.runtime.context import Share
from streamnb.service.runtime.counts import Counts
from streamnb.transport.outgoing import OVERHEAD, Headers, Outgoing
from streamnb.transport.ports import Assignment, Offsets, Writer
from streamnb.transport.records import HEADER_COUNT, Header, Partition, Records

# A letter's headers: why its record was refused, where that was, and its size if it was cut.
NOTES = [b"streamnb." + each for each in b"reason message topic partition offset cut".split()]
_LONGEST, MOST_HELD_BYTES = 1000, 8 * 1024 * 1024  # Of a message in characters, and of letters.
# A quota allows a burst of ten seconds' worth, and then holds the writer back for what it overshot.
# At this growth the transaction that overshoots is at most half of that burst.
_FIRST_SIZE, _GROWTH = 256, 1.5
_SLOW_SECONDS, _THROTTLED_SECONDS = 0.5, 60.0
_THROTTLED = "%s: the broker's quota throttles it; going at that rate"
log = logging.getLogger(__name__)


class Original(NamedTuple):
    """A record as it came."""

    partition: Partition
    offset: int
    key: bytes | None
    value: bytes | None
    headers: list[Header]


def originals(records: Records) -> list[Original]:
    counts = records.table[:, HEADER_COUNT].tolist()
    headers = [records.headers(row) if count else [] for row, count in enumerate(counts)]
    parts = records.offsets.tolist(), records.keys(), records.values(), headers
    return [*map(Original, [records.partition] * len(records), *parts)]


class Transaction:
    """Plain data: filling one does no I/O. It is full once it has `taken` `size` records.

    It holds dead letters until the commit, since the first write starts a transaction's clock.
    """

    has_changelog = False

    def __init__(self, size: int = _FIRST_SIZE, letter_limit: int = 2**20) -> None:
        self.size, self.taken, self.counts = size, 0, Counts()
        self.offsets, self.note = Offsets(), ""  # The note is stored with the group's offsets.
        self.outputs: list[tuple[Partition, Outgoing]] = []
        self.letters: dict[Partition, list[tuple[bytes | None, bytes | None, Headers]]] = {}
        self._room, self._letter_bytes = letter_limit - OVERHEAD, 0

    def is_full(self) -> bool:
        return self.taken >= self.size or self._letter_bytes > MOST_HELD_BYTES

    def refuse(self, original: Original, refusal: Refused) -> None:
        """Dead-letter a record: whole if it fits, and with the reason in its headers."""
        partition, offset, key, value, own = original
        notes = refusal.reason, refusal.message[:_LONGEST], *partition, offset, len(value or b"")
        texts = [str(each).encode(errors="backslashreplace") for each in notes]
        added: list[Header] = list(zip(NOTES, texts, strict=True))
        headers, room = Headers.of(own + added[:-1]), self._room
        if len(key or b"") + len(value or b"") + len(headers.encoded) > room:
            headers = Headers.of(own + added)
            if len(key or b"") + len(headers.encoded) > room // 2:
                key, headers = key and key[: room // 8], Headers.of(added)
            value = value and value[: max(room - len(key or b"") - len(headers.encoded), 0)]
        self.letters.setdefault(partition, []).append((value, key, headers))
        self._letter_bytes += len(value or b"") + len(key or b"") + len(headers.encoded)
        self.counts.count("dead_lettered", reason=refusal.reason)
        self.counts.examples.setdefault(refusal.reason, f"{partition}:{offset}: {refusal.discreet}")

    def refuse_rows(self, records: Records, refusals: Mapping[int, Refused]) -> None:
        if rows := sorted(refusals):
            for row, original in zip(rows, originals(records.only(rows)), strict=True):
                self.refuse(original, refusals[row])


class Committer:
    """Commits on a thread, while `open` may be filled. After an error, drop it and its writer.

    One commit runs at a time, and the writer is then the thread's alone. If it fails, `wait` raises
    its error, so nothing that was built on it is ever written.
    """

    def __init__(self, share: Share, writer: Writer) -> None:
        self._share, self._writer, self._size = share, writer, _FIRST_SIZE
        self._letter_limit = share.cluster.size_limit(share.names.dead)
        self._throttled = share.metrics.throttled.labels(share.role)
        self._running: Future[Offsets] | None = None
        self._grows_from, self._warning = -math.inf, Timer(share.clock, _THROTTLED_SECONDS)
        self.open = Transaction(self._size, self._letter_limit)

    def is_busy(self, patience: float = 0) -> bool:
        """Whether a commit is still under way after so many seconds."""
        with suppress(TimeoutError):
            if self._running is not None:
                self._running.exception(patience)
            return False
        return True

    def send_outputs(self) -> None:
        """Write the outputs so far, to travel during more work. The broker's timeout starts now."""
        while self._running is None and self.open.outputs:
            self._writer.send(*self.open.outputs.pop(0))

    def start(self, assignment: Assignment) -> None:
        """Begin to commit `open`, and open the next. The last one must have been waited for."""
        self._running = self._share.background.submit(self._commit, self.open, assignment)
        self.open = Transaction(self._size, self._letter_limit)

    def wait(self) -> Offsets | None:
        """The last offset that the commit wrote to each partition; None if none was under way."""
        running, self._running = self._running, None
        written = running.result() if running else None
        self.open.size = self._size
        return written

    def close(self) -> None:
        """Returns once the thread has let go of the writer."""
        if self._running is not None and not self._running.cancel():
            self._running.exception()

    def _commit(self, transaction: Transaction, assignment: Assignment) -> Offsets:
        share, writer, started = self._share, self._writer, self._share.clock.monotonic()
        if transaction.letters:  # Until a letter is due, work goes on even without their topic.
            (dead,) = share.cluster.topics(share.names.dead).values()
            for source, letters in transaction.letters.items():
                letter_records = Outgoing.of(*zip(*letters, strict=True))
                transaction.outputs.append((dead.beside(source), letter_records))
        for output in transaction.outputs:
            writer.send(*output)
        # Other records travel during the check. A changelog's could be retried into a topic that
        # is made again just after it, where they would pass for the whole state.
        writer.flush(transaction.has_changelog)
        share.watch.check()
        try:
            written = writer.commit(transaction.offsets, assignment, transaction.note)
        finally:
            if writer.was_throttled():  # Then transactions do not grow for a while.
                self._throttled.inc()
                self._grows_from = share.clock.monotonic() + _THROTTLED_SECONDS
                if self._warning.fires():
                    log.warning(_THROTTLED, share.role)
        share.watch.with_offsets |= {partition.topic for partition in transaction.offsets}
        if share.clock.monotonic() - started > _SLOW_SECONDS:
            self._size = max(transaction.size // 2, _FIRST_SIZE)
        elif transaction.taken >= transaction.size and started >= self._grows_from:
            self._size = round(transaction.size * _GROWTH)
        share.metrics.committed(share.role, transaction.counts)
        return written
