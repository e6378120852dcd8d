"""Posteriors for events that a caller holds, from the newest model and history, with no I/O.

An event takes the scorer's own steps (mapping, value rules, posterior writer), so the answer is the
message that the posteriors topic would carry.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from streamnb.errors import NotReady
from streamnb.events.mapping import Event
from streamnb.history.spec import HistorySpec
from streamnb.history.tracker import Tracker
from streamnb.service.enrich.checkpoints import HistoryCheckpoint, Replica
from streamnb.service.input.registry import event_reader
from streamnb.service.input.slices import scan
from streamnb.service.runtime.changelog import Changelog
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.supervisor import Follower, Loop
from streamnb.service.versions.served import ModelWatcher, Served
from streamnb.service.versions.starting import with_job
from streamnb.settings import Settings
from streamnb.transport.ports import Cluster, Interrupted, Reader, Topic
from streamnb.transport.records import Partition, Records

ROLE = "server"
_IDLE_SECONDS = 0.1


class HistoryWatcher(Follower):
    """Follows every task's history under `spec`. The last one serves until the next is whole.

    Any thread may set `spec` and `extend`.
    """

    name = "history"

    def __init__(self, context: Context, spec: HistorySpec | None = None) -> None:
        super().__init__(context)
        self.topic, self.spec, self._read_as = context.names.history, spec, spec
        self.trackers, self._replicas = list[Tracker](), dict[Partition, Replica]()
        self.backlog: Iterator[Records] | None = None  # While it restores.

    def step(self) -> float:
        return super().step() if self.spec else _IDLE_SECONDS

    def extend(self, features: Mapping[str, object], id_: object = None) -> Mapping[str, object]:
        """What the enricher would make of an event that came now, or made of it if it has come."""
        if not (trackers := self.trackers):
            raise NotReady(f"there is no history yet: waiting for topic {self.topic!r}")

        def last_seen(tracker: Tracker) -> list[float]:
            return [*np.fmax(tracker.last_times(tracker.read_keys([features])[0])[0], -np.inf)]

        # Only producers know a key's partition. Its task is the one that has seen it last.
        own = max(trackers, key=last_seen) if trackers[1:] else trackers[0]
        return own.extend_one(features, int(1000 * self.context.clock.now()), count=False, id=id_)

    def open(self, topic: Topic, reader: Reader) -> None:
        cluster, self._reader, self._replicas = self.context.cluster, reader, {}
        partitions = topic.partitions
        self._logs = {it: Changelog(cluster, reader, it, HistoryCheckpoint) for it in partitions}

    def follow(self) -> float:
        cluster, spec = self.context.cluster, self.spec
        if not self._replicas or spec != self._read_as:
            self._replicas, self.backlog, self._ends = {}, None, cluster.ends(self._logs)
            lasts = {each: last for each, log in self._logs.items() if (last := log.checkpoint())}
            if spec is None or len(lasts) < len(self._logs):  # A task has none yet, or has lost it.
                return _IDLE_SECONDS
            self._replicas, self._read_as = {it: Replica(lasts[it], spec) for it in lasts}, spec
            self.backlog = scan(self._reader, cluster.starts(self._ends), self._ends)
        if self.backlog is None:
            for each in self._reader.poll(_IDLE_SECONDS):
                (replica := self._replicas[each.partition]).apply(each)
                later = self._logs[each.partition].checkpoint(among=each)
                if later and not replica.follow(later):
                    self._replicas = {}
                    break
        elif (records := next(self.backlog, None)) is not None:
            self._replicas[records.partition].apply(records)
        else:
            for replica in self._replicas.values():
                replica.compact()
                replica.tracker.features(replica.tracker.read([{}])[0], count=False)  # Compiles.
            self.trackers = [replica.tracker for replica in self._replicas.values()]
            self.context.metrics.ready[self.name], self.backlog = True, None
            self._reader.seek(self._ends)
            self._reader.hold(())
        return 0.0


class Responder:
    """Any number of threads may score while the loops run on others."""

    _watcher: ModelWatcher | None = None

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.reader, self._settings, self._metrics = event_reader(settings), settings, metrics
        metrics.ready.setdefault(ROLE, False)

    def loops(self, connect: Callable[[], Cluster]) -> list[Loop]:
        """What keeps it up to date. They join no group and write nothing."""
        cluster, settings = connect(), self._settings
        with suppress(Interrupted):  # Then the first version will bring its job.
            settings, _ = with_job(cluster, settings)
        self.history = HistoryWatcher(Context(connect(), settings, self._metrics))
        self._watcher = ModelWatcher(Context(cluster, settings, self._metrics), ROLE)
        self._watcher.prepare = self._prepare
        return [self._watcher, self.history]

    @property
    def served(self) -> Served | None:
        return self._watcher.served if self._watcher else None

    def current(self) -> Served:
        if (served := self.served) is None:
            cause = self._watcher.waiting_for if self._watcher else "a connection to Kafka"
            raise NotReady(f"there is no model yet: waiting for {cause}")
        return served

    def event(self, document: object, key: bytes | None = None) -> Event:
        """Mapped, and with its keys' history. Call it only once there is a `current` model."""
        event = self.reader.mapper.event(document, key, self.reader.parse)
        if self._settings.history is not None:
            event.features = self.history.extend(event.features, event.id)
        return event

    def _prepare(self, served: Served) -> bool:
        self.history.spec = served.settings.history
        if served.settings.history and not self.history.trackers:
            if self.served and not self._settings.history:  # That one answers in the meantime.
                return False
            self._metrics.ready.setdefault(self.history.name, False)
        if served.settings is not self._settings:
            self.reader, self._settings = event_reader(served.settings), served.settings
        if self.served is None:  # Compile now, rather than in a request.
            nothing = np.zeros((1, len(served.features)))
            served.writer.messages([Event(None, {}, None, None, None)], nothing)
        return True
