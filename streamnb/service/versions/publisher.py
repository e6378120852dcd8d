"""Writes versions to the model topic: when, under which number, and which old ones they retire."""

import logging
import time

from streamnb.model.engine import Engine
from streamnb.model.health import Monitor
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.transaction import Committer
from streamnb.service.versions import retention, snapshots
from streamnb.service.versions.snapshots import Manifest, Progress, Snapshot
from streamnb.transport.outgoing import OVERHEAD
from streamnb.transport.ports import Assignment
from streamnb.transport.records import Partition

_CHUNK_BYTES = 512 * 1024
_KEY_BYTES = 64

log = logging.getLogger(__name__)


class Publisher:
    """`newest` is the last committed snapshot, whose offset is -1 if its topic has since gone."""

    def __init__(self, context: Context, committer: Committer, newest: Snapshot | None) -> None:
        self.newest, self._monitor = newest, Monitor()
        self._committer, self._settings = committer, context.settings
        self._partition = Partition(context.settings.topics.model, 0)
        size_limit = context.cluster.size_limit(self._partition.topic)
        self._chunk_size = min(_CHUNK_BYTES, size_limit - OVERHEAD - _KEY_BYTES)
        self._due = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def publish(
        self, engine: Engine, progress: Progress, note: str, assignment: Assignment
    ) -> Snapshot:
        """Add a new version to the open transaction, and commit that."""
        model, now, newest = engine.to_bytes(), time.time(), self.newest
        past = newest.versions() if newest and newest.offset >= 0 else []
        kept = retention.thinned(past, now)
        manifest = Manifest(
            version=newest.manifest.version + 1 if newest else 1,
            created=now,
            note=note,
            events=engine.events,
            class_counts=engine.class_counts,
            progress=progress,
            history=tuple(kept),
            health=tuple(finding.cut_short() for finding in engine.health()),
        )
        manifest, records = snapshots.encode(
            manifest, model, [old for old in past if old not in kept], self._chunk_size
        )
        self._committer.open.outputs.append((self._partition, records))
        written = self._committer.commit(assignment)
        self.newest = Snapshot(manifest, written[self._partition], model)
        pause = max(self._settings.publish_interval, len(model) / self._settings.publish_budget)
        self._due = time.monotonic() + pause
        for finding in self._monitor.news(manifest.health):
            log.warning("learner: %s", finding.message)
        return self.newest
