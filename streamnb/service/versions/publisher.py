"""Writes versions to the model topic: when, under which number, and which old ones they retire."""

import logging
import time

from streamnb.model.engine import Engine
from streamnb.model.health import Monitor
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.transaction import Committer
from streamnb.service.versions import retention, snapshots
from streamnb.service.versions.snapshots import Manifest, Progress, Snapshot
from streamnb.transport.ports import Assignment
from streamnb.transport.records import Partition

log = logging.getLogger(__name__)


class Publisher:
    """`newest` is the last committed snapshot, whose offset is -1 if its topic has since gone."""

    def __init__(self, context: Context, committer: Committer, newest: Snapshot | None) -> None:
        self.newest, self._monitor = newest, Monitor()
        self._committer, self._settings = committer, context.settings
        self._partition = Partition(context.settings.topics.model, 0)
        self._size_limit = context.cluster.size_limit(self._partition.topic)
        self._due = self._affordable = 0.0

    def next_version(self) -> int:
        return self.newest.manifest.version + 1 if self.newest else 1

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def is_within_budget(self) -> bool:
        return time.monotonic() >= self._affordable

    def publish(
        self, engine: Engine, progress: Progress, note: str, assignment: Assignment, *, purge: bool
    ) -> Snapshot:
        """Add a new version to the open transaction, and commit that."""
        model, now, newest = engine.to_bytes(), time.time(), self.newest
        past = newest.versions() if newest and newest.offset >= 0 else []
        kept = [] if purge else retention.thinned(past, now)
        manifest = Manifest(
            version=self.next_version(),
            created=now,
            note=note,
            events=engine.events,
            class_counts=engine.class_counts,
            progress=progress,
            history=tuple(kept),
            health=tuple(finding.cut_short() for finding in engine.health()),
        )
        manifest, records = snapshots.encode(
            manifest,
            model,
            [old for old in past if old not in kept],
            snapshots.chunk_size(self._size_limit),
        )
        self._committer.open.outputs.append((self._partition, records))
        written = self._committer.commit(assignment)
        self.newest = Snapshot(manifest, written[self._partition], model)
        for finding in self._monitor.news(manifest.health):
            log.warning("learner: %s", finding.message)
        self._affordable = time.monotonic() + len(model) / self._settings.publish_budget
        self._due = max(self._affordable, time.monotonic() + self._settings.publish_interval)
        return self.newest
