"""The joiner's loop. Labelled events, dead letters and the join state commit together."""

import logging
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from streamnb.errors import ServiceError
from streamnb.events.labels import LabelMapper
from streamnb.service.input.dead_letters import DeadLetters
from streamnb.service.input.reading import NATIVE_HEADERS, EventReader
from streamnb.service.input.slices import resume_points
from streamnb.service.join import checkpoints
from streamnb.service.join.arrivals import Arrivals
from streamnb.service.join.checkpoints import Checkpoint
from streamnb.service.join.matching import Matcher
from streamnb.service.join.merge import Merge
from streamnb.service.join.pending import Pending
from streamnb.service.join.rebuild import Rebuilder
from streamnb.service.join.rows import Row
from streamnb.service.join.windows import Windows, windows_for
from streamnb.service.runtime.counts import Counts
from streamnb.service.runtime.election import Elected
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.topics import Watched, prepare_topics, require_state_topic
from streamnb.service.runtime.transaction_size import TransactionSize
from streamnb.service.versions.snapshots import Position
from streamnb.settings import Settings
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Assignment, Cluster, Offsets

_COMMIT_SECONDS = 0.5
_IDLE_SECONDS = 0.1
log = logging.getLogger(__name__)


class Joiner(Elected):
    def __init__(
        self, cluster: Cluster, settings: Settings, reader: EventReader, metrics: Metrics
    ) -> None:
        prepare_topics(cluster, settings, "joiner")
        require_state_topic(cluster, settings.topics.join)
        rules, labels = windows_for(cluster, settings), LabelMapper(settings.mapping)
        self._disk = ExitStack()
        folder = settings.state_dir or self._disk.enter_context(
            tempfile.TemporaryDirectory(prefix="streamnb-")
        )
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._path = Path(folder, f"{settings.name}.pending-1.sqlite")
        with self._disk_errors():
            pending = self._disk.enter_context(closing(Pending(self._path)))

        def begin(resources: ExitStack) -> _Joining:
            pending.roll_back()
            return _Joining(cluster, settings, reader, labels, rules, pending, metrics, resources)

        member = cluster.member(settings.group("joiner"), settings.topics.join)
        super().__init__("joiner", cluster, member, begin, metrics)

    def step(self) -> float:
        with self._disk_errors():
            return super().step()

    def close(self) -> None:
        super().close()
        self._disk.close()

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise ServiceError(
                f"cannot use {self._path}: {error}; each joiner needs a --state-dir of its own, "
                "and the file may be deleted, since it is rebuilt from Kafka"
            ) from None


class _Joining:
    """One term: fence the previous joiner, bring the disk up to its checkpoint, and go on."""

    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        reader: EventReader,
        labels: LabelMapper,
        rules: Windows,
        pending: Pending,
        metrics: Metrics,
        resources: ExitStack,
    ) -> None:
        self._settings, self._metrics = settings, metrics
        names = settings.topics
        topics = Watched(
            cluster, names.events, names.labels, names.join, names.labelled, names.dead
        )
        self._topics, self._events, self._labels = (
            topics,
            topics[names.events],
            topics[names.labels],
        )
        self._writer = resources.enter_context(closing(cluster.writer(settings.group("joiner"))))
        source = resources.enter_context(closing(cluster.reader()))
        self._checkpoint = start = checkpoints.newest(cluster, source, names.join) or Checkpoint()
        stored = start.events.within(self._events) | start.labels.within(self._labels)
        # What is skipped must be committed, or the next start would stop at it again.
        self._has_skipped = False
        if start == Checkpoint() and (stored := cluster.group_offsets(settings.group("joiner"))):
            self._lost(f"the join state is gone from topic {names.join!r}")
        self.committed: Offsets = resume_points(
            cluster,
            self._events.partitions + self._labels.partitions,
            stored,
            skip_lost=settings.on_lost_offsets == "skip",
        )
        self._has_skipped |= not stored.items() <= self.committed.items()
        self._dead = DeadLetters(topics[names.dead], cluster.size_limit(names.dead))
        self._arrivals = Arrivals(reader, labels, cluster.size_limit(names.join))
        self._disk = Rebuilder(cluster, settings, topics, pending)
        self._size = TransactionSize()
        self._commit_at = 0.0
        self._is_joining = False

        def work() -> Iterator[None]:
            for unread in self._disk.catch_up(source, self._arrivals, start):
                metrics.set_lag("joiner", unread)
                yield
            self._matcher = Matcher(rules, pending, start.horizon, reader, self._dead)
            if (lost := start.waiting_events - self._matcher.waiting_events) > 0:
                self._lost(f"{lost} pending events are no longer on topic {names.events!r}")
            self._merge = Merge(cluster, source, self.committed, start.clock, rules.grace)
            self._is_joining = True
            self._report()
            log.info("joiner: active, with %d pending events", self._matcher.waiting_events)
            while True:
                self._advance()
                yield

        self._work = work()

    def step(self, assignment: Assignment) -> float:
        self._topics.check_now_and_then()
        next(self._work)
        if time.monotonic() >= self._commit_at or self._size.left <= 0 or self._dead.is_full():
            self.finish(assignment)
        return 0.0

    def finish(self, assignment: Assignment) -> None:
        if not self._is_joining:
            return
        matcher, offsets = self._matcher, dict(self._merge.positions)
        if (
            offsets != self.committed
            or matcher.changes
            or matcher.counts.outcomes
            or self._has_skipped
        ):
            self._commit(offsets, assignment)
        self._report()

    def _advance(self) -> None:
        matcher = self._matcher
        # New records wait while rows are overdue, or the overdue could pile up without end.
        if matcher.sweep(self._merge.clock):
            pieces, order = self._merge.take(_IDLE_SECONDS)
            rows: list[Row | None] = []
            for records in pieces:
                if records.partition.topic == self._settings.topics.events:
                    rows += self._arrivals.events(records, matcher.counts)
                else:
                    rows += self._arrivals.labels(records, self._dead, matcher.counts)
            matcher.match([*filter(None, map(rows.__getitem__, order.tolist()))], self._merge.clock)
        if labelled := matcher.labelled:
            # To one partition, so that the learner gets them in time order.
            target = self._topics[self._settings.topics.labelled].partitions[0]
            self._writer.send(target, Outgoing.of(labelled, None, [NATIVE_HEADERS] * len(labelled)))
            self._size.left -= len(labelled)
            matcher.labelled = []

    def _commit(self, offsets: Offsets, assignment: Assignment) -> None:
        matcher, outcomes = self._matcher, Counter(self._checkpoint.outcomes)
        for (outcome, reason), count in matcher.counts.outcomes.items():
            outcomes[f"{outcome}:{reason}" if reason else outcome] += count
        self._checkpoint = Checkpoint(
            events=Position.of(self._events, offsets),
            labels=Position.of(self._labels, offsets),
            clock=self._merge.clock,
            horizon=matcher.horizon,
            waiting_events=matcher.waiting_events,
            waiting_labels=matcher.waiting_labels,
            outcomes=dict(outcomes),
        )
        (state,) = self._topics[self._settings.topics.join].partitions
        self._topics.check()
        self._dead.send(self._writer)
        self._writer.send(state, checkpoints.encode(matcher.changes, self._checkpoint))
        with self._size.committing():
            written = self._writer.commit(offsets, assignment)
        self._disk.commit(written[state] + 1, self._checkpoint.events)
        self._metrics.committed("joiner", matcher.counts)
        self.committed, matcher.changes, matcher.counts = offsets, {}, Counts()
        self._commit_at, self._has_skipped = time.monotonic() + _COMMIT_SECONDS, False

    def _report(self) -> None:
        self._metrics.set_lag("joiner", self._merge.lag())
        self._metrics.join_pending.labels("event").set(self._matcher.waiting_events)
        self._metrics.join_pending.labels("label").set(self._matcher.waiting_labels)

    def _lost(self, what: str) -> None:
        if self._settings.on_lost_offsets != "skip":
            raise ServiceError(f"{what}; to go on regardless, set --on-lost-offsets skip")
        log.warning("joiner: %s; going on regardless", what)
        self._has_skipped = True
