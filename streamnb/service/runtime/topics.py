"""The topics that each role needs, and noticing when they change under it."""

import time
from typing import Literal

from msgspec import Struct

from streamnb.errors import SettingsError
from streamnb.settings import Role, Settings
from streamnb.transport.ports import (
    NO_ID,
    Cluster,
    Offsets,
    Operation,
    Topic,
    TopicNeed,
    Unavailable,
)

_CHECK_SECONDS = 2.0
# Compaction skips the active segment, so only small segments keep these topics bounded.
_COMPACTED = {
    "cleanup.policy": "compact",
    "segment.bytes": str(64 * 1024 * 1024),
    "segment.ms": str(600_000),
    "min.cleanable.dirty.ratio": "0.2",
}

Use = Role | Literal["send_labels", "send_labelled", "send_events"]
_READ: tuple[Operation, ...] = ("READ",)
_WRITE: tuple[Operation, ...] = ("WRITE",)
_OWN: tuple[Operation, ...] = ("READ", "WRITE", "DESCRIBE_CONFIGS")
_OPERATIONS: dict[Use, dict[str, tuple[Operation, ...]]] = {
    "learner": {"labelled": _READ, "control": _READ, "model": _OWN, "dead": _WRITE},
    "scorer": {"events": _READ, "model": _READ, "posteriors": _WRITE, "dead": _WRITE},
    "joiner": {
        "events": ("READ", "DESCRIBE_CONFIGS"),
        "labels": _READ,
        "join": _OWN,
        "labelled": _WRITE,
        "dead": _WRITE,
    },
    "enricher": {
        "events": ("READ", "DESCRIBE_CONFIGS"),
        "enriched": _WRITE,
        "history": _OWN,
        "dead": _WRITE,
    },
    "send_labels": {"labels": _WRITE},
    "send_labelled": {"labelled": _WRITE},
    "send_events": {"events": _WRITE},
}
_WITH_HISTORY: dict[Use, dict[str, tuple[Operation, ...]]] = {
    "scorer": {"enriched": _READ, "history": _READ},
    "joiner": {"enriched": ("READ", "DESCRIBE_CONFIGS"), "history": _READ},
}


def needs_of(settings: Settings, use: Use) -> dict[str, TopicNeed]:
    uses = _OPERATIONS[use] | (_WITH_HISTORY.get(use, {}) if settings.history else {})
    return {
        getattr(settings.topics, purpose): TopicNeed(
            operations,
            settings.partitions if purpose in ("events", "posteriors") else 1,
            _COMPACTED if purpose in ("model", "join", "history") else {},
        )
        for purpose, operations in uses.items()
    }


def prepare_topics(cluster: Cluster, settings: Settings, use: Use) -> None:
    needs, names = needs_of(settings, use), settings.topics
    enriched = needs.pop(names.enriched, None) if settings.history else None
    cluster.prepare(needs)
    if enriched:  # A copy lies in its event's partition, and is kept as long.
        partitions = len(cluster.topics(names.events)[names.events].partitions)
        kept = {
            name: it for name, it in cluster.config(names.events).items() if name == "retention.ms"
        }
        cluster.prepare({names.enriched: TopicNeed(enriched.operations, partitions, kept)})


def prepare_state_topic(cluster: Cluster, name: str) -> None:
    cluster.prepare({name: TopicNeed(_OWN, 1, _COMPACTED)})
    require_state_topic(cluster, name)


def require_state_topic(cluster: Cluster, name: str) -> None:
    partitions = len(cluster.topics(name)[name].partitions)
    policy = cluster.config(name).get("cleanup.policy")
    if policy is None:
        raise Unavailable(f"the settings of topic {name!r} cannot be read yet")
    if partitions != 1 or policy != "compact":
        raise SettingsError(
            f"topic {name!r} must have 1 partition and cleanup.policy=compact, or retention would "
            f"delete the state that it holds; it has {partitions} and {policy}"
        )


class Position(Struct, frozen=True):
    """The next offset of each partition of one incarnation of a topic, as stored state has it."""

    topic_id: str = ""
    offsets: tuple[int, ...] = ()

    @classmethod
    def of(cls, topic: Topic, offsets: Offsets) -> "Position":
        return cls(topic.id, tuple(offsets[partition] for partition in topic.partitions))

    def is_of(self, topic: Topic) -> bool:
        """An upgrade gives ids to topics that had none. For those, 0.1.0 stored the text None."""
        is_upgraded = self.topic_id.startswith(NO_ID) and not topic.id.startswith(NO_ID)
        return self.topic_id in (topic.id, "", "None") or is_upgraded

    def within(self, topic: Topic) -> Offsets:
        """Empty if the topic has since been deleted and made again."""
        return dict(zip(topic.partitions, self.offsets, strict=False)) if self.is_of(topic) else {}


class Watched:
    """Topics as they were when the work began.

    Fetches and writes go by name, so a topic that is deleted and made again would be read from the
    old offsets without any error. Only its id tells.
    """

    def __init__(self, cluster: Cluster, *names: str) -> None:
        self._cluster = cluster
        self._topics = cluster.topics(*names)
        self._checked = time.monotonic()

    def __getitem__(self, name: str) -> Topic:
        return self._topics[name]

    def check(self) -> None:
        for name, topic in self._cluster.topics(*self._topics).items():
            if topic.id != self._topics[name].id:
                raise Unavailable(f"topic {name!r} was deleted and made again")
            if len(topic.partitions) > len(self._topics[name].partitions):
                raise Unavailable(f"topic {name!r} now has {len(topic.partitions)} partitions")
        self._checked = time.monotonic()

    def check_now_and_then(self) -> None:
        """An idle poll succeeds even with every broker down, so this is also the sign of life."""
        if time.monotonic() - self._checked > _CHECK_SECONDS:
            self.check()
