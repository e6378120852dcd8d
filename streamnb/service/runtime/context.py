"""What a role works with, and where a task goes on when its topics are not as it left them.

Missing state is never empty state: a task whose store is empty stops if there is a sign that it has
run before.

An input topic with a new id was either made again, and must be read from its start, or mirrored or
restored, and would then be counted twice. It passes for made again only if all of its records are
younger than the state, and the role's other topics are not all new as well. Otherwise a person must
say which it is.
"""

import logging
from collections.abc import Collection
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from copy import copy
from typing import Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from streamnb.errors import ServiceError
from streamnb.events.mapping import Mapper
from streamnb.service.input.registry import event_reader
from streamnb.service.input.slices import Log
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.topics import Position, Watched, needs_of
from streamnb.settings import RoleName, Settings
from streamnb.transport.ports import NO_ID, Cluster, Interrupted, Offsets, Reader, Topic
from streamnb.transport.records import Partition, Records

_State = TypeVar("_State", bound=Struct)
_MOST_COMMITS_AT_ONCE = 64
log = logging.getLogger(__name__)


class Context:
    """Each loop has a `cluster` and a `reader` of its own, since it has its own thread."""

    def __init__(
        self, cluster: Cluster, settings: Settings, metrics: Metrics | None = None
    ) -> None:
        self.cluster, self.settings, self.names = cluster, settings, settings.topics
        self.reader, self.metrics = event_reader(settings), metrics or Metrics()
        self.clock = self.metrics.clock
        self.background: Executor = ThreadPoolExecutor(_MOST_COMMITS_AT_ONCE, "commit")

    def under(self, settings: Settings) -> Self:
        """The same connections, for another job."""
        other = copy(self)
        other.settings, other.reader = settings, self.reader.with_mapper(Mapper(settings.mapping))
        return other

    def offsets_of(self, role: RoleName) -> Offsets:
        return self.cluster.group_offsets(self.settings.group(role))

    def partitions_of(self, name: str) -> tuple[Partition, ...]:
        """None, if there is no such topic."""
        return self.cluster.existing(name).get(name, Topic("", ())).partitions

    def latest_events(self) -> Position:
        """Where `start_from = latest` begins. A partition that is added later is read whole."""
        name = self.names.events
        events = self.settings.start_from == "latest" and self.cluster.existing(name).get(name)
        return Position.of(events, self.cluster.ends(events.partitions)) if events else Position()

    def was_deleted(self, role: RoleName, topic: Topic) -> bool:
        """Whether a topic with no id, which `role` has read, was deleted: its offsets go too."""
        return topic.id.startswith(NO_ID) and not self.offsets_of(role).keys() & topic.partitions

    def last_outputs(self, partitions: Collection[Partition]) -> list[Records] | None:
        """Each partition's last record, as a sign of an earlier run. None if that is denied."""
        if not partitions or not any(self.cluster.ends(partitions).values()):
            return []
        try:
            with closing(self.cluster.reader()) as reader:
                return [*filter(None, (Log(self.cluster, it, reader).last() for it in partitions))]
        except ServiceError as error:
            if isinstance(error, Interrupted):
                raise
            return None


class EventSource:
    """The events topic, and what decodes it. Another source gives events under the same offsets."""

    def __init__(self, context: Context) -> None:
        self.context, self.event_reader = context, context.reader

    def bounds(self, partitions: Collection[Partition]) -> tuple[Offsets, Offsets]:
        """The first offsets that can be read, and those of the kept events that it ever had."""
        starts = self.context.cluster.starts(partitions)
        return starts, dict(starts)

    def has_begun(self) -> bool:
        """Whether it is settled where its events begin, so that a new reader may take a place."""
        return True

    def open(self) -> Reader:
        """It reads any other topic as it is."""
        return self.context.cluster.reader()


class Share(Context):
    """One task's part of a role's work: the `partitions` that the group gave it.

    It is task `number` of `tasks`. `topics` are by purpose, and a change in one restarts the task.
    """

    def __init__(
        self, context: Context, role: RoleName, partitions: tuple[Partition, ...], stack: ExitStack
    ) -> None:
        vars(self).update(vars(context))
        self.role, self.partitions, self._stack = role, partitions, stack
        spared = ("dead", "model") if role == "scorer" else ("dead",)  # It can work without these.
        purposes = [each for each in needs_of(self.settings, role) if each not in spared]
        names = {purpose: getattr(self.names, purpose) for purpose in purposes}
        self.watch = Watched(self.cluster, self.clock, [*names.values()], self.settings.group(role))
        self.topics = {purpose: self.watch.topics[name] for purpose, name in names.items()}
        self.number, self.tasks = 0, 1
        if role != "scorer":
            self.number = partitions[0].number
            self.tasks = len(self.watch.topics[partitions[0].topic].partitions)
        self.title = f" on partition {self.number}" * (self.tasks > 1)  # For the log.

    def own(self, purpose: str) -> Topic:
        """The task's part of a topic that is partitioned as the role's state is."""
        return self.topics[purpose].of_task(self.number, self.tasks)

    def keep(self, reader: Reader | None = None) -> Reader:
        """`reader`, or a new one, which is closed when the task ends."""
        return self._stack.enter_context(closing(reader or self.cluster.reader()))

    def lost_state(self, sign: str, cost: str) -> None:
        """Stop, unless the user has accepted the `cost` of beginning again."""
        topic = self.partitions[0].topic
        loss = f"the {self.role}'s state is gone from topic {topic!r}, though {sign}"
        if self.settings.on_lost_state != "restart":
            way_out = "restore the topic, or start once with --on-lost-state restart"
            raise ServiceError(f"{loss}; {way_out} to {cost}")
        log.warning("%s; it will %s", loss, cost)

    def resume_points(
        self, partitions: Collection[Partition], stored: Offsets, starts: Offsets | None = None
    ) -> Offsets:
        """The stored offsets if they are still in the log, and its start where none is stored.

        `starts` stands in for the log's, where records are read from somewhere else.
        """
        starts, points = self.cluster.starts(partitions) | (starts or {}), {}
        ends = self.cluster.ends(partitions)
        for each in partitions:
            start, at, end = starts[each], stored.get(each, starts[each]), ends[each]
            points[each] = min(max(at, start), end)
            if not start <= at <= end:
                loss = f"offsets {end} to {at - 1} of {each} were read but are no longer there"
                if at < start:
                    loss = f"offsets {at} to {start - 1} of {each} were deleted before being read"
                if self.settings.on_lost_offsets != "skip":
                    raise ServiceError(f"{loss}; to go on without them, set --on-lost-offsets skip")
                log.warning("%s; going on without them", loss)
        return points

    def carried_over(self, state: _State, inputs: list[str], **others: Topic) -> _State:
        """`state`, with new ids if its topics have moved. It has a `Position` for each topic.

        `topics` then have the origins of the `inputs`. The group has no offsets of the `others`.
        """
        topics = {purpose: self.own(purpose) for purpose in inputs} | others
        stored: dict[str, Position] = {field: getattr(state, field) for field in topics}
        origins = {field: it.origin or it.topic_id for field, it in stored.items()}
        for field in (each for each in inputs if each not in others and any(stored[each].offsets)):
            if self.was_deleted(self.role, topics[field]):
                stored[field] = Position("deleted", stored[field].offsets, origins[field])
        new = {field for field, topic in topics.items() if not stored[field].is_of(topic)}
        for field in (each for each in inputs if each in new and any(stored[each].offsets)):
            name, verdict = getattr(self.names, field), self.settings.on_new_topic_id
            if verdict == "moved":
                log.warning("topic %r has a new id; going on from the same offsets", name)
                for each in new:
                    stored[each] = Position(topics[each].id, stored[each].offsets, origins[each])
                break
            if verdict == "stop" and (new == topics.keys() or not self._is_young(topics[field])):
                raise ServiceError(
                    f"topic {name!r} is not the one that was read before, and may hold records "
                    "that were read already. If it is a copy with the same offsets, set --on-new-"
                    "topic-id moved; if all its records are new, set --on-new-topic-id recreated"
                )
            log.warning("%r is a new topic, so it is read from its start", name)
        self.topics |= {field: stored[field].knowing(self.topics[field]) for field in inputs}
        return replace(state, **stored)

    def _is_young(self, topic: Topic) -> bool:
        """Whether all of its records were written after the state."""
        written = sum(int(last.timestamps[0]) for last in self.last_outputs(self.partitions) or ())
        since = self.cluster.offsets_at(topic.partitions, written)
        return since == self.cluster.starts(topic.partitions)
