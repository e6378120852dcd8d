"""What a role commits at once, and the one place that commits it.

On a backlog, work is done faster than a slow link or a throttled broker can take its output.
Bounded by time alone, the same transaction would then time out again and again. So after every
recovery transactions start small, and they grow only while their commits are quick.
"""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from streamnb.errors import Refused
from streamnb.service.input.dead_letters import DeadLetters, Original, originals
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.counts import Counts
from streamnb.service.runtime.topics import Watched
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Assignment, Offsets, Writer
from streamnb.transport.records import Partition, Records

_FIRST_SIZE = 256
_QUICK_SECONDS, _SLOW_SECONDS = 0.1, 0.5


@dataclass
class Transaction:
    """Plain data: filling one does no I/O. A role adds the records that it reads to `taken`."""

    size: int
    dead: DeadLetters
    outputs: list[tuple[Partition, Outgoing]] = field(default_factory=list)
    offsets: Offsets = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    taken: int = 0

    def is_full(self) -> bool:
        return self.taken >= self.size or self.dead.is_full()

    def refuse(self, original: Original, refusal: Refused) -> None:
        self.dead.add(original, refusal)
        self.counts.count("dead_lettered", reason=refusal.reason)
        if refusal.reason not in self.counts.examples:
            where = f"{original.partition}:{original.offset}"
            self.counts.examples[refusal.reason] = f"{where}: {refusal}"

    def refuse_rows(self, records: Records, refusals: Mapping[int, Refused]) -> None:
        rows = sorted(refusals)
        for row, original in zip(rows, originals(records, rows) if rows else (), strict=True):
            self.refuse(original, refusals[row])


class Committer:
    """A role fills `open`, and commits it. After an error, drop the committer and its writer."""

    def __init__(self, role: str, context: Context, topics: Watched, writer: Writer) -> None:
        self._role, self._metrics = role, context.metrics
        self._topics, self._writer = topics, writer
        self._cluster, self._dead = context.cluster, context.settings.topics.dead
        self._dead_limit = context.cluster.size_limit(self._dead)
        self._size = _FIRST_SIZE
        self.committed: Offsets = {}
        self.open = self._begin()

    def send_outputs(self) -> None:
        """Write the outputs so far, to travel during more work. The broker's timeout starts now."""
        self._send(self.open)

    def commit(self, assignment: Assignment) -> Offsets:
        """Returns the last offset that was written to each partition."""
        self._topics.check()
        written = self._write(self.open, assignment)
        self.open = self._begin()
        return written

    def _begin(self) -> Transaction:
        return Transaction(self._size, DeadLetters(self._dead_limit))

    def _send(self, transaction: Transaction) -> None:
        for partition, records in transaction.outputs:
            self._writer.send(partition, records)
        transaction.outputs.clear()

    def _write(self, transaction: Transaction, assignment: Assignment) -> Offsets:
        started = time.monotonic()
        if transaction.dead:  # Until a letter is due, work goes on even without their topic.
            (topic,) = self._cluster.topics(self._dead).values()
            transaction.outputs += transaction.dead.outputs(topic)
        self._send(transaction)
        written = self._writer.commit(transaction.offsets, assignment)
        elapsed = time.monotonic() - started
        if elapsed > _SLOW_SECONDS:
            self._size = max(transaction.size // 2, _FIRST_SIZE)
        elif transaction.taken >= transaction.size:
            self._size = transaction.size * (4 if elapsed < _QUICK_SECONDS else 2)
        self.committed.update(transaction.offsets)
        self._metrics.committed(self._role, transaction.counts)
        return written


class BackgroundCommitter(Committer):
    """Commits on a thread, while the role fills the next transaction.

    One commit runs at a time, and while it does the writer and the cluster are the thread's alone.
    If it fails, the next call raises its error, so nothing that was built on it is ever written.
    """

    def __init__(self, role: str, context: Context, topics: Watched, writer: Writer) -> None:
        super().__init__(role, context, topics, writer)
        self._thread = ThreadPoolExecutor(1, f"{role}-commit")
        self._running: Future[None] | None = None

    def is_busy(self) -> bool:
        if self._running is not None and self._running.done():
            self.wait()
        return self._running is not None

    def wait(self) -> None:
        if self._running is not None:
            self._running.result()
        self._running = None

    def send_outputs(self) -> None:
        if not self.is_busy():
            super().send_outputs()

    def start_commit(self, assignment: Assignment) -> None:
        self.wait()
        self._running = self._thread.submit(self._run, self.open, assignment)
        self.open = self._begin()

    def close(self) -> None:
        """Returns once the thread has let go of the writer."""
        self._thread.shutdown()

    def _run(self, transaction: Transaction, assignment: Assignment) -> None:
        self._send(transaction)
        self._writer.flush()  # So that the records travel during the check.
        self._topics.check()
        self._write(transaction, assignment)
