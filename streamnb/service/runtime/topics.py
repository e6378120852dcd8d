"""The topics that each role needs, places in them, and noticing when they change under it."""

import math

from msgspec import Struct

from streamnb.errors import SettingsError
from streamnb.service.clock import Clock, Timer
from streamnb.settings import Settings
from streamnb.transport import ports
from streamnb.transport.ports import NO_ID, Cluster, Offsets, Topic, TopicNeed, Unavailable

_CHECK_SECONDS = 2.0
# Compaction skips the active segment, so only small segments keep these topics bounded.
_COMPACTED = {
    "cleanup.policy": "compact",
    "segment.bytes": str(64 * 1024 * 1024),
    "segment.ms": str(600_000),
    "min.cleanable.dirty.ratio": "0.2",
}
STATE = TopicNeed(("READ", "WRITE", "DESCRIBE_CONFIGS"), 1, _COMPACTED)
_READ, _WRITE = TopicNeed(("READ",)), TopicNeed(("WRITE",))
_EXAMINE = TopicNeed(("READ", "DESCRIBE_CONFIGS"))
_NEEDS = {
    "learner": {"labelled": _READ, "control": _READ, "model": STATE},
    "scorer": {"events": _READ, "model": _READ, "posteriors": _WRITE},
    "joiner": {"events": _EXAMINE, "labels": _READ, "join": STATE, "labelled": _WRITE},
    "enricher": {"events": _EXAMINE, "enriched": _WRITE, "history": STATE},
}


def needs_of(settings: Settings, use: str) -> dict[str, TopicNeed]:
    """By purpose, the topics of `use`: a role, or the purpose of a topic that is only sent to."""
    needs = _NEEDS[use] | {"dead": _WRITE} if use in _NEEDS else {use: _WRITE}
    if settings.history and use in ("scorer", "joiner"):
        needs |= {"enriched": needs["events"], "history": _READ}
    if settings.history and settings.history.has_rates and use == "enricher":
        needs["labelled"] = _READ
    return needs


def prepare_topics(cluster: Cluster, settings: Settings, use: str) -> None:
    """Make the topics that are missing, some with as many partitions as the events have."""
    needs, names = needs_of(settings, use), settings.topics

    def prepare(purposes: set[str], count: int) -> None:
        wanted = {}
        for purpose in sorted(purposes):
            config = _COMPACTED if purpose in ("model", "join", "history") else {}
            if purpose == "enriched" and (kept := retention(cluster, names.events)) is not None:
                config = {"retention.ms": str(kept)}
            partitions = count if purpose in ("events", "posteriors", *alike) else 1
            wanted[getattr(names, purpose)] = TopicNeed(needs[purpose][0], partitions, config)
        cluster.prepare(wanted)

    spread = ["labels", "join", "history"] if settings.partition_by else []
    alike = needs.keys() & ["enriched", *spread]
    prepare(needs.keys() - alike, settings.partitions)
    if alike:
        events = cluster.existing(names.events).get(names.events)
        prepare(alike, len(events.partitions) if events else settings.partitions)


def retention(cluster: Cluster, topic: str) -> int | None:
    """In milliseconds, and -1 for ever. None if it may not be seen, or the topic only compacts."""
    config = cluster.config(topic)
    return int(config["retention.ms"]) if "delete" in config.get("cleanup.policy", "") else None


def kept_for(cluster: Cluster, topic: str) -> float:
    """`retention`, but infinite where no limit is known."""
    return math.inf if (kept := retention(cluster, topic)) is None or kept < 0 else kept


def require_window(cluster: Cluster, settings: Settings) -> float:
    """Raise unless pending events can be read back. Returns for how long they are kept."""
    names, needed = settings.topics, settings.label_rules.closes(0)
    # With a history the copies are read back, from a place that is found among the events.
    sources = cluster.existing(names.events, *[names.enriched] * bool(settings.history))
    kept, topic = min(((kept_for(cluster, it), it) for it in sources), default=(math.inf, ""))
    if kept < needed:
        raise SettingsError(
            f"window {settings.window} and grace {settings.grace} need retention.ms of at least "
            f"{needed} on topic {topic!r}, which has {kept}; pending events are read back from "
            "there, so raise it or shorten the window"
        )
    return kept


def require_copartitioned(cluster: Cluster, settings: Settings) -> None:
    """Raise unless a name that has a joiner can move to `partition_by`."""
    events, labels, join = settings.topics.events, settings.topics.labels, settings.topics.join
    counts = {name: len(it.partitions) for name, it in cluster.existing(events, labels).items()}
    if settings.partition_by and len({*counts.values()}) > 1 and cluster.existing(join):
        raise SettingsError(
            f"with partition_by, topic {labels!r} must have {counts[events]} partitions, as "
            f"{events!r} has; add to the one with fewer, and let the joiner catch up first"
        )


def require_partition_by(cluster: Cluster, settings: Settings, who: str) -> None:
    """Raise if the name's state is spread over partitions, and `who` does not know by what."""
    states = cluster.existing(settings.topics.history, settings.topics.join).values()
    if not settings.partition_by and any(it.partitions[1:] for it in states):
        raise SettingsError(f"this name runs with partition_by, so give {who} --partition-by too")


def require_state_topic(cluster: Cluster, name: str, *, is_single: bool) -> None:
    partitions = len(cluster.topics(name)[name].partitions)
    if (policy := cluster.config(name).get("cleanup.policy")) is None:
        raise Unavailable(f"the settings of topic {name!r} cannot be read yet")
    if (is_single and partitions > 1) or policy not in ("compact", ports.UNTOLD):
        raise SettingsError(
            f"topic {name!r} must have {'1 partition and ' * is_single}cleanup.policy=compact, or "
            f"retention would delete the state that it holds; it has {partitions} and {policy}"
        )


class Position(Struct, frozen=True):
    """The next offset of each partition of one incarnation of a topic, as stored state has it."""

    topic_id: str = ""
    offsets: tuple[int, ...] = ()
    origin: str = ""  # The topic's.

    @classmethod
    def of(cls, topic: Topic, offsets: Offsets) -> "Position":
        return cls(
            topic.id, tuple(offsets[partition] for partition in topic.partitions), topic.origin
        )

    def is_of(self, topic: Topic) -> bool:
        """Whether it is of `topic`, which may have had no id then: 0.1.0 stored that as "None"."""
        is_upgraded = self.topic_id.startswith(NO_ID) and not topic.id.startswith(NO_ID)
        is_moved = topic.origin == (self.origin or self.topic_id)
        return self.topic_id in (topic.id, "", "None") or is_upgraded or is_moved

    def knowing(self, topic: Topic) -> Topic:
        """`topic` with its origin, by which positions from before a move are still of it."""
        first = self.origin or self.topic_id
        return topic._replace(origin=first) if self.is_of(topic) and first != topic.id else topic

    def of_task(self, number: int) -> "Position":
        return Position(self.topic_id, self.offsets[number : number + 1], self.origin)

    def within(self, topic: Topic) -> Offsets:
        """Empty if the topic has since been deleted and made again."""
        return dict(zip(topic.partitions, self.offsets, strict=False)) if self.is_of(topic) else {}


class Watched:
    """Notices when `topics` are no longer as they were when the work began.

    Fetches and writes go by name, so a topic that is deleted and made again would be read from the
    old offsets without any error. Its id tells. Where topics have none, `group`'s offsets do, since
    Kafka deletes them with their topic: `with_offsets` has the names that should have some.
    """

    def __init__(self, cluster: Cluster, clock: Clock, names: list[str], group: str = "") -> None:
        self._cluster, self._group, self._timer = cluster, group, Timer(clock, _CHECK_SECONDS)
        self.topics, self.with_offsets = cluster.topics(*names), set[str]()
        self._check_offsets()

    def check(self) -> None:
        for name, topic in self._cluster.topics(*self.topics).items():
            if topic.id != self.topics[name].id:
                raise Unavailable(f"topic {name!r} was deleted and made again")
            if len(topic.partitions) > len(self.topics[name].partitions):
                raise Unavailable(f"topic {name!r} now has {len(topic.partitions)} partitions")
        self._check_offsets()

    def check_now_and_then(self) -> None:
        """`check` on a timer. It also notices an outage, which an idle poll does not."""
        if self._timer.fires():
            self.check()

    def _check_offsets(self) -> None:
        if self._group and any(topic.id.startswith(NO_ID) for topic in self.topics.values()):
            found = {partition.topic for partition in self._cluster.group_offsets(self._group)}
            for name in self.with_offsets - found:
                raise Unavailable(f"topic {name!r} was deleted and made again")
            self.with_offsets = found
        self._timer.restart()
