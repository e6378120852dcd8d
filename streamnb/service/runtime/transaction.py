"""What a role commits at once, and the one place that commits it.

On a backlog, work is done faster than a slow link or a throttled broker can take its output.
Bounded by time alone, the same transaction would then time out again and again. So after every
recovery transactions start small, and they grow only while their commits are quick.
"""

import time
from collections.abc import Mapping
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
    """Plain data: filling one does no I/O. A role lowers `room` by the records that it takes on."""

    room: int
    dead: DeadLetters
    outputs: list[tuple[Partition, Outgoing]] = field(default_factory=list)
    offsets: Offsets = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)

    def is_full(self) -> bool:
        return self.room <= 0 or self.dead.is_full()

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
        dead = context.settings.topics.dead
        self._dead_topic, self._dead_limit = topics[dead], context.cluster.size_limit(dead)
        self._size = _FIRST_SIZE
        self.committed: Offsets = {}
        self.open = self._begin()

    def send_outputs(self) -> None:
        """Write the outputs so far, to travel during more work. The broker's timeout starts now."""
        for partition, records in self.open.outputs:
            self._writer.send(partition, records)
        self.open.outputs.clear()

    def commit(self, assignment: Assignment) -> Offsets:
        """Returns the last offset that was written to each partition."""
        transaction = self.open
        self._topics.check()
        transaction.outputs += transaction.dead.outputs()
        self.send_outputs()
        started = time.monotonic()
        written = self._writer.commit(transaction.offsets, assignment)
        elapsed = time.monotonic() - started
        if elapsed > _SLOW_SECONDS:
            self._size = max(self._size // 2, _FIRST_SIZE)
        elif transaction.room <= 0:
            self._size *= 4 if elapsed < _QUICK_SECONDS else 2
        self.committed.update(transaction.offsets)
        self._metrics.committed(self._role, transaction.counts)
        self.open = self._begin()
        return written

    def _begin(self) -> Transaction:
        return Transaction(self._size, DeadLetters(self._dead_topic, self._dead_limit))
