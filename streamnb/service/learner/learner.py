"""The learner: labelled events in, model versions out.

A term begins in this order: fence the previous learner, read the last committed snapshot, go on
from the offsets in it. Nothing but a snapshot outlives a term, so each event is learned once.
"""

import logging
from contextlib import ExitStack, closing

import msgspec
from msgspec.structs import replace

from streamnb.errors import SettingsError
from streamnb.model.engine import Engine
from streamnb.service.input.dead_letters import DeadLetters
from streamnb.service.input.reading import EventReader
from streamnb.service.input.slices import SlicedReader, lag_behind, resume_points
from streamnb.service.learner.commands import Command, plan_rollback, require_fit
from streamnb.service.learner.warm_up import warm_up_learning
from streamnb.service.runtime.counts import Counts
from streamnb.service.runtime.election import Elected
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.topics import Watched, prepare_topics, require_state_topic
from streamnb.service.versions.model_topic import ModelTopic, find_version, restored, seed
from streamnb.service.versions.publisher import Publisher
from streamnb.service.versions.snapshots import Position, Progress, Reply, Snapshot
from streamnb.settings import Settings
from streamnb.transport.ports import Assignment, Cluster, Offsets
from streamnb.transport.records import Records

_SLICE_SECONDS = 0.1
_REPLIES = 8
log = logging.getLogger(__name__)


class Learner(Elected):
    def __init__(
        self, cluster: Cluster, settings: Settings, reader: EventReader, metrics: Metrics
    ) -> None:
        prepare_topics(cluster, settings, "learner")
        require_state_topic(cluster, settings.topics.model)
        with closing(ModelTopic(cluster, settings.topics.model)) as topic:
            # A standby should find out now that it could never take over.
            self._last = topic.newest()
            self._options = _engine_from(self._last, settings).options

        def begin(resources: ExitStack) -> _Learning:
            term = _Learning(cluster, settings, reader, metrics, resources, self._last)
            resources.callback(lambda: setattr(self, "_last", term.publisher.newest))
            return term

        member = cluster.member(settings.group("learner"), settings.topics.model)
        super().__init__("learner", cluster, member, begin, metrics)

    def get_ready(self) -> None:
        warm_up_learning(self._options)


def _engine_from(snapshot: Snapshot | None, settings: Settings) -> Engine:
    if snapshot is not None:
        return restored(snapshot, settings)
    return seed(settings) or Engine(settings.options)


class _Learning:
    """One term. `remembered` stands in if the model topic has been deleted and made again."""

    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        reader: EventReader,
        metrics: Metrics,
        resources: ExitStack,
        remembered: Snapshot | None,
    ) -> None:
        self._cluster, self._settings, self._reader, self._metrics = (
            cluster,
            settings,
            reader,
            metrics,
        )
        names = settings.topics
        self._topics = Watched(cluster, names.labelled, names.control, names.model, names.dead)
        self._labelled, self._control = self._topics[names.labelled], self._topics[names.control]
        require_state_topic(cluster, names.model)
        self._writer = resources.enter_context(closing(cluster.writer(settings.group("learner"))))
        self._model_topic = resources.enter_context(closing(ModelTopic(cluster, names.model)))
        stored = self._model_topic.newest()
        newest = stored or (remembered and remembered._replace(offset=-1))
        self.publisher = Publisher(self._writer, settings, cluster.size_limit(names.model), newest)
        self._engine = _engine_from(newest, settings)
        self._progress = newest.manifest.progress if newest else Progress()
        self._dead = DeadLetters(self._topics[names.dead], cluster.size_limit(names.dead))
        self._counts = Counts()
        # A note is a reason to publish at once.
        self._notes = (
            [] if stored or not self._engine.events else ["restored" if newest else "seed"]
        )

        if self._progress.labelled.topic_id not in ("", self._labelled.id):
            log.warning("learner: %r is a new topic, so it is read from its start", names.labelled)
        self.committed = self._progress.labelled.within(self._labelled)
        self._events = resources.enter_context(closing(cluster.reader()))
        self._seek(self.committed)
        if not self.committed.items() <= self._input.positions.items():
            self._notes.append("skipped lost offsets")
        self.committed = dict(self._input.positions)
        self._backlog = cluster.ends(self._labelled.partitions)
        commands = self._progress.control.within(self._control)
        self._commands = SlicedReader(
            resources.enter_context(closing(cluster.reader())),
            resume_points(cluster, self._control.partitions, commands, skip_lost=True),
            _SLICE_SECONDS,
        )
        self._waiting_commands = cluster.ends(self._control.partitions)
        if newest is not None:
            metrics.published(newest.manifest)
        log.info("learner: active, from version %d", newest.manifest.version if newest else 0)

    def step(self, assignment: Assignment) -> float:
        self._topics.check_now_and_then()
        # Commands that were sent while no learner ran come before any learning.
        is_learning = not self._progress.paused and self._commands.reached(self._waiting_commands)
        self._commands.fetch(0 if is_learning else _SLICE_SECONDS)
        self._commands.process(self._obey)
        if is_learning and not self._notes:
            self._input.fetch(_SLICE_SECONDS)
            self._input.process(self._learn)
        if not self._progress.caught_up and self._input.reached(self._backlog):
            self._progress = replace(self._progress, caught_up=True)
            self._notes += [""] if self._engine.events else []
        has_advanced = self._input.positions != self.committed
        if self._notes or self._dead.is_full() or (has_advanced and self.publisher.is_due()):
            self._publish(assignment)
        self._report_lag()
        return 0.0

    def finish(self, assignment: Assignment) -> None:
        if self._input.positions != self.committed:
            self._publish(assignment)

    def _seek(self, offsets: Offsets) -> None:
        skip_lost = self._settings.on_lost_offsets == "skip"
        points = resume_points(
            self._cluster, self._labelled.partitions, offsets, skip_lost=skip_lost
        )
        self._input = SlicedReader(self._events, points, _SLICE_SECONDS)

    def _learn(self, records: Records) -> None:
        events, refusals, nulls = self._reader.read(records)
        features = [event.features for event in events.values()]
        labels = [event.label for event in events.values()]
        quality = self._progress.quality.after_testing(self._engine, features, labels)
        self._progress = replace(self._progress, quality=quality)
        self._metrics.tested(quality)
        refused = self._engine.learn(features, labels, [event.weight for event in events.values()])
        rows = list(events)
        refusals.update({rows[index]: refusal for index, refusal in refused.items()})
        self._dead.add_rows(records, refusals, self._counts)
        self._counts.count("learned", len(events) - len(refused))
        self._counts.count("skipped", len(nulls))

    def _publish(self, assignment: Assignment) -> None:
        self._topics.check()
        offsets = dict(self._input.positions)
        self._progress = replace(
            self._progress,
            labelled=Position.of(self._labelled, offsets),
            control=Position.of(self._control, self._commands.positions),
        )
        note = ", ".join(filter(None, self._notes))
        snapshot = self.publisher.publish(
            self._engine, self._progress, note, self._dead, offsets, assignment
        )
        self._metrics.committed("learner", self._counts)
        self._metrics.published(snapshot.manifest)
        self.committed, self._counts, self._notes = offsets, Counts(), []

    def _report_lag(self) -> None:
        if self._progress.paused:  # Nothing is fetched then, so the reader's ends are stale.
            ends = self._cluster.ends(self._labelled.partitions)
            self._metrics.set_lag("learner", lag_behind(ends, self._input.positions))
        else:
            self._metrics.set_lag("learner", self._input.lag())

    def _obey(self, records: Records) -> None:
        for value in filter(None, records.values()):
            try:
                command = msgspec.json.decode(value, type=Command)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                log.warning("learner: ignoring a record on the control topic: %s", error)
                continue
            if command.model_topic_id not in ("", self._topics[self._settings.topics.model].id):
                continue
            try:
                reply = Reply(command.id, True, self._carry_out(command))
            except SettingsError as error:
                reply = Reply(command.id, False, str(error))
                self._notes.append("")
            log.info("learner: %s", reply.message)
            replies = (*self._progress.replies, reply)[-_REPLIES:]
            self._progress = replace(self._progress, replies=replies)

    def _carry_out(self, command: Command) -> str:
        if command.action != "rollback":
            self._progress = replace(self._progress, paused=command.action == "pause")
            self._notes.append(command.action)
            return "learning is paused" if self._progress.paused else "learning has resumed"
        old = self._model_topic.kept(find_version(self.publisher.newest, command.version))
        require_fit(old.manifest, self._settings.min_labels)
        offsets, consequence = plan_rollback(
            self._cluster, self._labelled, old.manifest, self._input.positions, command.resume_from
        )
        self._engine = restored(old, self._settings)
        self._progress = replace(self._progress, quality=old.manifest.progress.quality)
        self._seek(offsets)
        self._notes.append(f"rollback to {command.version}")
        return f"rolled back to version {command.version}; this {consequence}"
