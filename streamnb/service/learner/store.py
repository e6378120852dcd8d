"""The learner's store, which goes to the model topic as one version, and its two inputs."""

import logging
import sys
from collections.abc import Callable

from msgspec.structs import replace

from streamnb.errors import ModelFileError, ServiceError
from streamnb.job import Job
from streamnb.model.engine import Engine
from streamnb.model.health import Monitor
from streamnb.service.input.slices import SlicedReader, lag_behind
from streamnb.service.runtime.context import Share
from streamnb.service.runtime.task import Store
from streamnb.service.runtime.topics import Position
from streamnb.service.runtime.transaction import Transaction
from streamnb.service.versions import snapshots
from streamnb.service.versions.model_topic import newest_manifest
from streamnb.service.versions.snapshots import Kind, Manifest, Progress, Snapshot
from streamnb.transport.ports import Offsets, Unavailable
from streamnb.transport.records import Records

_SLICE_SECONDS = 0.1
# A slice has fixed costs, such as fitting a new version to test it. Cutting cannot shorten those.
_LEAST_SLICE = 32
log = logging.getLogger(__name__)


class ModelStore(Store):
    """`newest` is the last committed snapshot, whose offset is -1 if its topic has since gone.

    `version` is the highest number that any version has had, and `sent` the snapshot that is being
    committed. While `is_waiting`, the stored labelled offsets are not the new topic's.
    """

    sent: Snapshot | None = None
    is_waiting = purge = False

    def __init__(self, share: Share, engine: Engine, newest: Snapshot | None, version: int) -> None:
        self.share, self.settings = share, share.settings
        self.newest, self.version = newest, version
        self.progress = newest.manifest.progress if newest else Progress()
        self.labelled, self.control = share.topics["labelled"], share.topics["control"]
        self.obeyed, self._monitor, self._reasons = Offsets(), Monitor(), list[tuple[Kind, str]]()
        self.adopt(engine)

    def adopt(self, engine: Engine) -> None:
        """Go on with `engine`: lay the settings over its job, and have it carry the outcome."""
        self.settings, self.engine = self.settings.under(engine.job, engine.features), engine
        if engine.events:  # A new challenger has yet to take its champion's job.
            added = self.settings.features_beyond(Job.of(engine.job), engine.features)
            engine.vocabulary.undrop(added & engine.shelved)
        engine.drop(self._unfit(engine))
        engine.carry(self.settings.stored(), origin="")  # From now on its keys' past is on a topic.

    def _unfit(self, engine: Engine) -> set[str]:
        """What a new key would add that misleads: its clock, and its use of a dropped field."""
        history, dropped = self.settings.history, engine.vocabulary.dropped
        if history is None:
            return set()
        by_command = dropped - {*engine.shelved, *history.drop}
        fields = (it for it in by_command if not history.keys_of(it))
        known = {*engine.features, *(engine.options.features or ()), *dropped}
        unfit = self.settings.clocks().union(*map(history.made_from, fields)) - known
        if unfit and (name := self.settings.champion):
            champion = newest_manifest(self.share.cluster, f"{name}.model")
            unfit.difference_update(champion.features if champion else ())
        return unfit

    def note(self, **changes: object) -> None:
        self.progress = replace(self.progress, **changes)

    def publish_for(self, kind: Kind, note: str | None = None) -> None:
        """Have a version published at once. People see its `note`, which by default is its kind."""
        self._reasons.append((kind, kind if note is None else note))
        self.is_urgent = True

    def has_no_labels(self) -> bool:
        cluster, partitions = self.share.cluster, self.labelled.partitions
        return cluster.starts(partitions) == cluster.ends(partitions)

    def write_changes(self, transaction: Transaction) -> None:
        share, engine, model = self.share, self.engine, self.engine.to_bytes()
        try:
            Engine.from_bytes(model)
        except ModelFileError as error:
            raise ServiceError(
                f"the learner has made a model that cannot be read back ({error}), so it stops and "
                f"version {self.version} stays in use; `streamnb model rollback` with "
                "--resume-from passes over the labels that it was learning"
            ) from None
        feed, now = self.progress.feed.published(self.version + 1), share.clock.now()
        self.note(control=Position.of(self.control, self.obeyed), feed=feed)
        if not self.is_waiting:
            self.note(labelled=Position.of(self.labelled, transaction.offsets))
        past = self.newest.versions() if self.newest and self.newest.offset >= 0 else []
        kept = [] if self.purge else snapshots.thinned(past, now, feed.good, feed.before_outage)
        chunks = snapshots.chunks_of(model, share.cluster.size_limit(share.names.model))
        manifest = Manifest(
            version=self.version + 1,
            created=now,
            kinds=tuple(kind for kind, _ in self._reasons),
            note=", ".join(note for _, note in self._reasons if note),
            events=engine.events,
            class_counts=engine.class_counts,
            progress=self.progress,
            history=tuple(kept),
            size=len(model),
            chunks=len(chunks),
            health=tuple(finding.cut_short() for finding in engine.health()),
            job=engine.job,
            features=tuple(engine.features),
            threshold=engine.threshold(),
        )
        records = snapshots.encode(manifest, chunks, [old for old in past if old not in kept])
        transaction.outputs.append((share.partitions[0], records))
        # The group's offsets show lag to tools, and outlive the model topic as a sign of this run.
        transaction.offsets |= self.obeyed
        transaction.note = str(manifest.version)
        self.sent, self._reasons, self.purge = Snapshot(manifest, -1, model), [], False

    def committed(self, written: Offsets) -> None:
        assert self.sent is not None
        self.newest, self.sent = self.sent._replace(offset=written[self.share.partitions[0]]), None
        self.version = self.newest.manifest.version
        for finding in self._monitor.news(self.newest.manifest.health):
            log.warning("learner: %s", finding.message)


class LearnerInput:
    """A `Feed` whose positions are the labelled topic's. The store keeps the control topic's."""

    def __init__(self, store: ModelStore) -> None:
        share, cluster = store.share, store.share.cluster
        self._store, self._share, self._reader = store, share, share.keep()
        self.seek(store.progress.labelled.within(store.labelled))
        self.backlog = cluster.ends(store.labelled.partitions)
        self._waiting = cluster.ends(store.control.partitions)
        obeyed = store.progress.control.within(store.control)
        for each, start in cluster.starts(store.control.partitions).items():
            store.obeyed[each] = min(max(obeyed.get(each, 0), start), self._waiting[each])
        self._commands = SlicedReader(share.keep(), store.obeyed, share.clock, _SLICE_SECONDS)

    def seek(self, offsets: Offsets) -> None:
        share = self._share
        points, clock = share.resume_points(self._store.labelled.partitions, offsets), share.clock
        self.labelled = SlicedReader(self._reader, points, clock, _SLICE_SECONDS, _LEAST_SLICE)
        self.positions = self.labelled.positions

    def give(self, handle: Callable[[Records], None], timeout: float, most: int) -> int:
        """Hand over commands, then events. Returns 0, as events make no transaction larger."""
        store = self._store
        if store.is_waiting and not store.has_no_labels():
            raise Unavailable(f"the new topic {self._share.names.labelled!r} has records now")
        # Commands that were sent while no learner ran come before any learning.
        is_learning = most > 0 and self._commands.reached(self._waiting)
        is_learning &= not (store.progress.paused or store.is_waiting)
        wait = 0 if is_learning else timeout
        # Each command gets a version of its own, so each can be undone.
        while not store.is_urgent and self._commands.give(handle, wait, 1):
            wait = 0
        if is_learning and not store.is_urgent:
            self.labelled.give(handle, timeout, sys.maxsize)
        return 0

    def lag(self) -> Offsets:
        if self._store.progress.paused:  # Nothing is fetched then, so the reader's ends are stale.
            return lag_behind(self._share.cluster.ends(self.positions), self.positions)
        return self.labelled.lag()
