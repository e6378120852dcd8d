"""The joiner's loop. Labelled events, dead letters and the join state commit together."""

import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from streamnb.errors import ServiceError
from streamnb.service.input.merge import Merge
from streamnb.service.join import checkpoints
from streamnb.service.join.arrivals import Arrivals
from streamnb.service.join.checkpoints import Checkpoint
from streamnb.service.join.late_labels import LateLabels
from streamnb.service.join.matching import Matcher
from streamnb.service.join.pending import Pending
from streamnb.service.join.rebuild import Rebuilder
from streamnb.service.join.rows import HELD, LABEL, Row
from streamnb.service.join.windows import Windows, windows_for
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.election import Elected, Term
from streamnb.service.runtime.moving import carried_over
from streamnb.service.runtime.topics import Position
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Assignment

_COMMIT_SECONDS = 0.5
_IDLE_SECONDS = 0.1
log = logging.getLogger(__name__)


class Joiner(Elected):
    def __init__(self, context: Context) -> None:
        settings = context.settings
        super().__init__("joiner", context, settings.topics.join)
        self._rules = windows_for(context.cluster, settings)
        self._disk = ExitStack()
        folder = settings.state_dir
        if folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, f"{settings.name}.pending-1.sqlite").unlink(missing_ok=True)  # Of 0.1.0.
        self._path = Path(folder, f"{settings.name}.pending-2.sqlite") if folder else None
        with self._disk_errors():
            self._pending = self._disk.enter_context(closing(Pending(self._path)))

    def begin(self, resources: ExitStack) -> Term:
        self._pending.roll_back()
        return _Joining(self.context, resources, self._rules, self._pending)

    def step(self) -> float | None:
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
                f"cannot use {self._path or 'a temporary file'}: {error}; each joiner needs a "
                "--state-dir of its own, and the file may be deleted, since it is rebuilt "
                "from Kafka"
            ) from None


class _Joining(Term):
    """Brings the disk up to the last checkpoint, and goes on from there."""

    def __init__(
        self, context: Context, resources: ExitStack, rules: Windows, pending: Pending
    ) -> None:
        super().__init__("joiner", context, resources)
        cluster, settings, reader, metrics = context
        names, source = settings.topics, self.open_reader()
        self._events, self._labels = self.topics[names.events], self.topics[names.labels]
        last = checkpoints.newest(cluster, source, names.join)
        topics = {"events": self._events, "labels": self._labels}
        self._checkpoint = start = carried_over(context, last, names.join, topics, {})
        stored = start.events.within(self._events) | start.labels.within(self._labels)
        # What is skipped must be committed, or the next start would stop at it again.
        self._has_skipped = start != last
        if start == Checkpoint() and (stored := cluster.group_offsets(settings.group("joiner"))):
            self._lost(f"the join state is gone from topic {names.join!r}")
        inputs = self._events.partitions + self._labels.partitions
        points = context.resume_points(inputs, stored)
        self.committer.committed.update(points)
        self._has_skipped |= not stored.items() <= points.items()
        self._arrivals = Arrivals(reader)
        self._late = LateLabels(reader, settings.mapping, cluster.size_limit(names.join))
        self._disk = Rebuilder(cluster, settings, self.topics, pending)
        self._commit_at = 0.0
        self._is_joining = False

        def work() -> Iterator[None]:
            for unread in self._disk.catch_up(source, self._arrivals, start):
                metrics.set_lag("joiner", unread)
                yield
            self._matcher = Matcher(rules, pending, start.horizon, reader, self.committer.open)
            lost = start.waiting_events - self._matcher.waiting_events
            if lost > 0 and settings.history and not start.is_enriched:
                log.warning("joiner: the enricher has no copy of %d pending events", lost)
                self._has_skipped = True
            elif lost > 0:
                self._lost(f"{lost} pending events are no longer on topic {names.events!r}")
            self._merge = Merge(cluster, source, points, start.clock, rules.grace, lambda it: it)
            self._is_joining = True
            self._report()
            log.info("joiner: active, with %d pending events", self._matcher.waiting_events)
            while True:
                self._advance()
                yield

        self._work = work()

    def step(self, assignment: Assignment) -> None:
        next(self._work)
        if time.monotonic() >= self._commit_at or self.committer.open.is_full():
            self.finish(assignment)

    def finish(self, assignment: Assignment) -> None:
        if not self._is_joining:
            return
        has_advanced = self._merge.positions != self.committer.committed
        has_changed = self._matcher.changes or self.committer.open.counts.outcomes
        if has_advanced or has_changed or self._has_skipped:
            self._commit(assignment)
        self._report()

    def _advance(self) -> None:
        matcher, transaction = self._matcher, self.committer.open
        # New records wait while rows are overdue, or the overdue could pile up without end.
        if matcher.sweep(self._merge.clock):
            pieces, order = self._merge.take(_IDLE_SECONDS)
            rows: list[Row | None] = []
            for records in pieces:
                if records.partition.topic == self.settings.topics.events:
                    rows += self._arrivals.events(records, transaction.counts)
                else:
                    rows += self._late.rows(records, transaction)
            matcher.match([*filter(None, map(rows.__getitem__, order.tolist()))], self._merge.clock)
        if labelled := matcher.labelled:
            # To one partition, so that the learner gets them in time order.
            target = self.topics[self.settings.topics.labelled].partitions[0]
            lines, headers = zip(*labelled, strict=True)
            transaction.outputs.append((target, Outgoing.of(lines, None, headers)))
            transaction.taken += len(labelled)
            self.committer.send_outputs()
            matcher.labelled = []

    def _commit(self, assignment: Assignment) -> None:
        matcher, transaction = self._matcher, self.committer.open
        transaction.offsets = offsets = dict(self._merge.positions)
        outcomes = Counter(self._checkpoint.outcomes)
        for (outcome, reason), count in transaction.counts.outcomes.items():
            outcomes[f"{outcome}:{reason}" if reason else outcome] += count
        self._checkpoint = Checkpoint(
            events=Position.of(self._events, offsets),
            labels=Position.of(self._labels, offsets),
            clock=self._merge.clock,
            horizon=matcher.horizon,
            waiting_events=matcher.waiting_events,
            waiting_labels=matcher.kinds[LABEL],
            held=matcher.kinds[HELD],
            outcomes=dict(outcomes),
            is_enriched=self.settings.history is not None,
        )
        (state,) = self.topics[self.settings.topics.join].partitions
        transaction.outputs.append((state, checkpoints.encode(matcher.changes, self._checkpoint)))
        written = self.committer.commit(assignment)
        self._disk.commit(written[state] + 1, self._checkpoint.events)
        matcher.changes, matcher.transaction = {}, self.committer.open
        self._commit_at, self._has_skipped = time.monotonic() + _COMMIT_SECONDS, False

    def _report(self) -> None:
        self.metrics.set_lag("joiner", self._merge.lag())
        self.metrics.join_pending.labels("event").set(self._matcher.waiting_events)
        self.metrics.join_pending.labels("label").set(self._matcher.kinds[LABEL])
        self.metrics.join_pending.labels("held").set(self._matcher.kinds[HELD])

    def _lost(self, what: str) -> None:
        if self.settings.on_lost_offsets != "skip":
            raise ServiceError(f"{what}; to go on regardless, set --on-lost-offsets skip")
        log.warning("joiner: %s; going on regardless", what)
        self._has_skipped = True
