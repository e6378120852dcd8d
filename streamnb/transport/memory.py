"""Kafka's guarantees without Kafka, for running the real service logic in one process.

It keeps what the service relies on: encoded batches, a marker after each transaction, atomic
offsets, and fencing by id and by generation. A group deals its partitions to its members in turn.
"""

import bisect
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from streamnb.transport import ports
from streamnb.transport.outgoing import BatchBuilder, Outgoing
from streamnb.transport.ports import Assignment, Offsets, Topic, TopicNeed
from streamnb.transport.records import Extent, Partition, Records, split

SIZE_LIMIT = 1_000_000


@dataclass
class Log:
    """One partition."""

    batches: list[tuple[Extent, bytes]] = field(default_factory=list)
    end: int = 0

    def append(self, records: Outgoing, milliseconds: int) -> None:
        builder = BatchBuilder(SIZE_LIMIT)
        for batch in builder.add(records) + builder.flush():
            first = batch.first_time if batch.latest_time else milliseconds
            extent = Extent(batch.size, batch.records, self.end, first, False)
            self.batches.append((extent, batch.room[: batch.size].tobytes()))
            self.end += batch.records

    def read(self, partition: Partition, offset: int) -> Records:
        """The rest of the batch that holds `offset`, or else the next."""
        index = bisect.bisect(self.batches, offset, key=lambda b: b[0].base_offset + b[0].records)
        batches = self.batches[index : index + 1]
        end = next((extent.base_offset + extent.records for extent, _ in batches), self.end)
        return split(partition, batches, offset, end)


def as_records(outgoing: Outgoing) -> Records:
    """What a reader would get if `outgoing` were all of a partition."""
    (log := Log()).append(outgoing, 0)
    return split(Partition("memory", 0), log.batches, 0, log.end)


class MemoryCluster:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.logs: dict[Partition, Log] = {}
        self.offsets: defaultdict[str, Offsets] = defaultdict(dict)
        self.notes: dict[str, set[str]] = {}
        self.members: defaultdict[str, list[_Member]] = defaultdict(list)
        self.generations: Counter[str] = Counter()
        self.epochs: Counter[str | None] = Counter()
        self.described: dict[str, tuple[Topic, Mapping[str, str]]] = {}

    def now(self) -> int:
        """The timestamp that written records get."""
        return int(time.time() * 1000)

    def prepare(self, needs: Mapping[str, TopicNeed]) -> None:
        with self.changed:
            for name in needs.keys() - self.described.keys():
                topic = Topic.of(uuid.uuid4().hex, name, needs[name].partitions)
                self.described[name] = topic, needs[name].config
                self.logs.update({partition: Log() for partition in topic.partitions})

    def grow(self, topic: str, partitions: int) -> None:
        old, config = self.described[topic]
        grown = Topic.of(old.id, topic, partitions)
        self.logs.update({each: Log() for each in grown.partitions if each not in self.logs})
        self.described[topic] = grown, config

    def existing(self, *names: str) -> dict[str, Topic]:
        return self.topics(*self.described.keys() & names)

    def topics(self, *names: str) -> dict[str, Topic]:
        for name in set(names) - self.described.keys():
            raise ports.Missing(f"topic {name!r} is not there")
        return {name: self.described[name][0] for name in names}

    def config(self, topic: str) -> Mapping[str, str]:
        return self.described[topic][1]

    def size_limit(self, topic: str) -> int:
        return SIZE_LIMIT

    def starts(self, partitions: Collection[Partition]) -> Offsets:
        return dict.fromkeys(partitions, 0)

    def ends(self, partitions: Collection[Partition]) -> Offsets:
        with self.changed:
            return {partition: self.logs[partition].end for partition in partitions}

    def offsets_at(self, partitions: Collection[Partition], milliseconds: int) -> Offsets:
        found = self.ends(partitions)
        for each, end in found.items():
            records = split(each, [*self.logs[each].batches], 0, end)
            found[each] = int(records.offsets[records.timestamps >= milliseconds].min(initial=end))
        return found

    def group_offsets(self, group: str) -> Offsets:
        with self.changed:
            return dict(self.offsets[group])

    def group_notes(self, group: str) -> set[str]:
        return self.notes.get(group, set())

    def reader(self) -> ports.Reader:
        return _Reader(self)

    def member(self, group: str, topic: str) -> ports.Member:
        return _Member(self, group, topic)

    def writer(self, transactional_id: str | None, seconds: float | None = None) -> ports.Writer:
        self.epochs[transactional_id] += 1
        return _Writer(self, transactional_id, self.epochs[transactional_id])

    def close(self) -> None:
        """Each loop closes its cluster, while this one is shared; so it stays open."""


@dataclass
class _Reader:
    cluster: MemoryCluster
    positions: Offsets = field(default_factory=dict)
    held: Collection[Partition] = ()

    def seek(self, positions: Offsets) -> None:
        self.positions = dict(positions)

    def hold(self, partitions: Collection[Partition]) -> None:
        self.held = partitions

    def poll(self, timeout: float) -> list[Records]:
        with self.cluster.changed:
            behind = self.cluster.changed.wait_for(self._behind, timeout)
            polled = [self.cluster.logs[each].read(each, self.positions[each]) for each in behind]
        self.positions.update({piece.partition: piece.next_offset for piece in polled})
        return polled

    def ends(self) -> Offsets:
        return self.cluster.ends(self.positions)

    def close(self) -> None:
        self.positions = {}

    def _behind(self) -> list[Partition]:
        ends = self.ends()
        return [it for it, at in self.positions.items() if at < ends[it] and it not in self.held]


@dataclass(eq=False)
class _Member:
    cluster: MemoryCluster
    group: str
    topic: str

    def assignment(self) -> Assignment:
        partitions = self.cluster.topics(self.topic)[self.topic].partitions
        if self not in (members := self.cluster.members[self.group]):
            members.append(self)
            self.cluster.generations[self.group] += 1
        own = frozenset(partitions[members.index(self) :: len(members)])
        number = self.cluster.generations[self.group]
        return Assignment(own, (self.group, number, len(partitions)), partial(self._commit, number))

    def must_rejoin(self) -> bool:
        return False

    def committed(self, partitions: Collection[Partition]) -> Offsets:
        offsets = self.cluster.group_offsets(self.group)
        return {partition: offsets[partition] for partition in partitions if partition in offsets}

    def close(self) -> None:
        if self in (members := self.cluster.members[self.group]):
            members.remove(self)
            self.cluster.generations[self.group] += 1

    def _commit(self, generation: int, offsets: Offsets) -> None:
        if generation != self.cluster.generations[self.group]:
            raise ports.Unavailable("the group has moved on to another generation")
        self.cluster.offsets[self.group].update(offsets)


@dataclass
class _Writer:
    cluster: MemoryCluster
    id: str | None
    epoch: int
    pending: list[tuple[Partition, Outgoing]] = field(default_factory=list)
    written: Offsets = field(default_factory=dict)

    def send(self, partition: Partition, records: Outgoing) -> None:
        self.pending += [(partition, records)] if len(records.table) else []
        if self.id is None:
            self._append_pending()

    def flush(self, waits: bool = False) -> None:
        """Nothing here takes time."""

    def commit(self, offsets: Offsets, assignment: Assignment | None, note: str = "") -> Offsets:
        with self.cluster.changed:
            if self.id is not None and self.epoch != self.cluster.epochs[self.id]:
                raise ports.Interrupted(f"a newer writer has fenced {self.id!r}")
            if assignment is not None:
                assignment.commit(offsets)
                self.cluster.notes[cast(tuple[str], assignment.generation)[0]] = {note}
            self._append_pending()
            written, self.written = self.written, {}
            for partition in written if self.id is not None else ():
                self.cluster.logs[partition].end += 1  # The commit marker.
        return written

    def was_throttled(self) -> bool:
        return False

    def close(self) -> None:
        self.pending = []

    def _append_pending(self) -> None:
        with self.cluster.changed:
            for partition, records in self.pending:
                self.cluster.logs[partition].append(records, self.cluster.now())
                self.written[partition] = self.cluster.logs[partition].end - 1
            self.pending = []
            self.cluster.changed.notify_all()
