"""The scorer: events in, posteriors out.

Posteriors, dead letters and offsets commit together. Work belongs to the generation of the group in
which it began: when the generation changes, what is uncommitted is dropped, and the scorer starts
again from the group's offsets. So a partition's new owner never overlaps with its old one.
"""

import logging
import time
import uuid
from contextlib import suppress

from streamnb.service.input.dead_letters import DeadLetters
from streamnb.service.input.slices import SlicedReader, resume_points
from streamnb.service.runtime.counts import Counts
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.topics import Watched, prepare_topics
from streamnb.service.runtime.transaction_size import TransactionSize
from streamnb.service.versions.model_watcher import ModelWatcher
from streamnb.service.versions.snapshots import Position
from streamnb.settings import Settings
from streamnb.transport.ports import Assignment, Cluster, Member, Offsets, Unavailable, Writer
from streamnb.transport.records import Records

_SLICE_SECONDS = 0.05
_IDLE_SECONDS = 0.1
# With this many events waiting, nobody gains from frequent commits.
_BACKLOG, _BACKLOG_STRETCH = 20_000, 5
log = logging.getLogger(__name__)


class Scorer:
    """A `Loop`. It joins the group only once the watcher has a model to serve."""

    name = "scorer"

    def __init__(
        self, cluster: Cluster, settings: Settings, watcher: ModelWatcher, metrics: Metrics
    ) -> None:
        prepare_topics(cluster, settings, "scorer")
        self.committed: Offsets = {}
        self._cluster, self._settings, self._watcher, self._metrics = (
            cluster,
            settings,
            watcher,
            metrics,
        )
        self._start = Position()
        if settings.start_from == "latest":  # As of now, so a partition added later is read whole.
            (events,) = cluster.topics(settings.topics.events).values()
            self._start = Position.of(events, cluster.ends(events.partitions))
        is_transactional = settings.guarantee == "exactly-once"
        self._id = f"{settings.group('scorer')}.{uuid.uuid4()}" if is_transactional else None
        self._writer: Writer | None = None
        with suppress(Unavailable):  # Only to hear now if the group or the id is denied.
            cluster.group_offsets(settings.group("scorer"))
            self._writer = cluster.writer(self._id)
        self._member: Member | None = None
        self._generation: _Generation | None = None
        metrics.expect_ready(self.name)

    def step(self) -> float:
        if self._watcher.scoring is None:
            return _IDLE_SECONDS
        if self._member is None:
            self._member = self._cluster.member(
                self._settings.group("scorer"), self._settings.topics.events
            )
        if self._member.must_rejoin():
            self.finish()  # The old generation may still commit, which saves doing it all again.
        assignment = self._member.assignment()
        if self._generation is not None and assignment != self._generation.assignment:
            self._end_generation()
        if assignment is None:
            return 0.0
        if self._generation is None:
            # A new writer settles the last one's transaction, so it must come before the offsets.
            self._writer = self._writer or self._cluster.writer(self._id)
            self._generation = _Generation(
                self._cluster,
                self._settings,
                self._member,
                assignment,
                self._writer,
                self._start,
                self._metrics,
            )
            self.committed = self._generation.committed
        self._generation.step(self._watcher)
        return 0.0

    def reset(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = self._generation = None
        self._metrics.set_lag(self.name, {})

    def finish(self) -> None:
        if self._generation is not None:
            self._generation.commit()

    def close(self) -> None:
        self.reset()
        if self._member is not None:
            self._member.close()
        self._cluster.close()

    def _end_generation(self) -> None:
        if self._generation is not None and self._generation.has_work():
            self.reset()
        self._generation = None


class _Generation:
    """The work of one generation of the group."""

    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        member: Member,
        assignment: Assignment,
        writer: Writer,
        start: Position,
        metrics: Metrics,
    ) -> None:
        self.assignment = assignment
        self._settings, self._member, self._writer, self._metrics = (
            settings,
            member,
            writer,
            metrics,
        )
        names = settings.topics
        self._topics = Watched(cluster, names.events, names.posteriors, names.dead)
        self._size_limit = cluster.size_limit(names.posteriors)
        self._dead = DeadLetters(self._topics[names.dead], cluster.size_limit(names.dead))
        self.committed = stored = member.committed(assignment.partitions)
        stored = start.within(self._topics[names.events]) | stored
        skip_lost = settings.on_lost_offsets == "skip"
        points = resume_points(cluster, assignment.partitions, stored, skip_lost=skip_lost)
        self._input = SlicedReader(member, points, _SLICE_SECONDS)
        self._counts = Counts()
        self._size = TransactionSize()
        self._last_commit = 0.0
        self._has_just_committed = False
        self._interval = settings.commit_interval
        log.info("scorer: assigned %s", ", ".join(map(str, sorted(points))) or "no partition")

    def has_work(self) -> bool:
        return self._input.positions != self.committed

    def step(self, watcher: ModelWatcher) -> None:
        def score(records: Records) -> None:
            assert watcher.scoring is not None
            posteriors, refusals = watcher.scoring.score(records, self._size_limit, self._counts)
            target = self._topics[self._settings.topics.posteriors].beside(records.partition)
            self._writer.send(target, posteriors)
            self._dead.add_rows(records, refusals, self._counts)

        self._topics.check_now_and_then()
        self._input.fetch(max(self._until_commit(), 0) if self.has_work() else _IDLE_SECONDS)
        if not self._member.holds(self.assignment):
            return
        self._size.left -= self._input.process(score, self._size.left)
        lag = self._input.lag()
        stretch = _BACKLOG_STRETCH if sum(lag.values()) > _BACKLOG else 1
        self._interval = self._settings.commit_interval * stretch
        # The first step after a commit gets what was fetched before it. Without a second step, the
        # events that came during a slow commit would miss the next one too.
        is_due = self._until_commit() <= 0 and not self._has_just_committed
        self._has_just_committed = False
        if is_due or self._size.left <= 0 or self._dead.is_full():
            self.commit()
            self._metrics.set_lag("scorer", lag)

    def commit(self) -> None:
        if not self.has_work():
            return
        started, positions = time.monotonic(), self._input.positions
        offsets = {p: at for p, at in positions.items() if at != self.committed.get(p)}
        self._topics.check()
        self._dead.send(self._writer)
        with self._size.committing():
            self._writer.commit(offsets, self.assignment)
        self.committed.update(offsets)
        self._metrics.committed("scorer", self._counts)
        self._counts, self._last_commit, self._has_just_committed = Counts(), started, True

    def _until_commit(self) -> float:
        """Counted from the last commit, so an event that comes after a lull does not wait."""
        return self._last_commit + self._interval - time.monotonic()
