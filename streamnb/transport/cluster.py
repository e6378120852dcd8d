"""A real Kafka cluster: its topics and offsets, and the clients that read and write them."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from kafka import KafkaAdminClient, TopicPartition, errors
from kafka.admin import ConfigResource, OffsetSpec

from streamnb.errors import ServiceError, SettingsError
from streamnb.transport import kafka_internals
from streamnb.transport.client import TOO_OLD, ClientSettings, translated
from streamnb.transport.consumer import KafkaMember, KafkaReader
from streamnb.transport.ports import NO_ID, UNTOLD, Missing, Offsets, Topic, TopicNeed, Unavailable
from streamnb.transport.producer import KafkaWriter
from streamnb.transport.records import Partition

_USUAL_SIZE_LIMIT = 1_000_000
_TXN_OFFSET_COMMIT, _DESCRIBE_CONFIGS = 28, 32  # The requests' keys in Kafka's protocol.
log = logging.getLogger(__name__)


class KafkaCluster:
    """`patience` is the seconds for which to wait for a broker to be there at all."""

    def __init__(
        self, bootstrap: str | None, overrides: Mapping[str, object], patience: float = 0
    ) -> None:
        if not bootstrap:
            raise SettingsError("no broker is set; pass -b HOST:PORT or set STREAMNB_BOOTSTRAP")
        self._settings = ClientSettings(bootstrap, overrides)
        self.admin = self._settings.open_patiently(KafkaAdminClient, patience)
        versions = kafka_internals.newest_versions(self.admin)
        # To an older broker the library sends a transaction's offsets without their generation.
        if versions.get(_TXN_OFFSET_COMMIT, 0) < 3:
            self.admin.close()
            raise ServiceError(f"{TOO_OLD} (transactions that check a group's generation)")
        self._size_limits: dict[str, int] = {}
        self._describes_configs = _DESCRIBE_CONFIGS in versions
        if not self._describes_configs:
            log.warning("this broker cannot say if a topic is compacted; see that state topics are")

    def prepare(self, needs: Mapping[str, TopicNeed]) -> None:
        for name, topic in self._describe(needs).items():
            if errors.for_code(topic["error_code"]) is errors.UnknownTopicOrPartitionError:
                self._create(name, needs[name])
        for name, topic in self._describe(needs).items():
            allowed = topic.get("authorized_operations")
            # A broker that does not say will refuse the operation itself.
            if allowed and (denied := set(needs[name].operations) - set(allowed)):
                raise _denied(name, " and ".join(sorted(denied)))

    def grow(self, topic: str, partitions: int) -> None:
        grow = partial(self.admin.create_partitions, {topic: partitions}, raise_errors=False)
        (answer,) = self._ask(grow).results
        error = errors.for_code(answer.error_code)
        if issubclass(error, errors.RetriableError):
            raise Unavailable(f"topic {topic!r} cannot be given partitions yet ({error.__name__})")
        if error not in (errors.NoError, errors.InvalidPartitionsError):  # The last: it has them.
            raise ServiceError(
                f"topic {topic!r} needs {partitions} partitions, and they cannot be added "
                f"({error.__name__}); add them, or permit Alter on it"
            )
        self._until(lambda: len(self._describe([topic])[topic]["partitions"]) >= partitions)

    def existing(self, *names: str) -> dict[str, Topic]:
        found = self._ask(lambda: self.admin.describe_topics(list(names)))
        return {topic["name"]: _topic(topic) for topic in found if not topic["error_code"]}

    def topics(self, *names: str) -> dict[str, Topic]:
        topics = {}
        for name, topic in self._describe(names).items():
            if topic["error_code"]:
                cause = errors.for_code(topic["error_code"]).__name__
                raise Missing(f"topic {name!r} is not there ({cause})")
            topics[name] = _topic(topic)
        return topics

    def config(self, topic: str) -> Mapping[str, str]:
        if not self._describes_configs:
            return {"cleanup.policy": UNTOLD}
        resources = [ConfigResource("TOPIC", topic)]
        found = self._ask(lambda: self.admin.describe_configs(resources, config_filter="all"))
        return {name: entry["value"] for name, entry in found["topic"][topic].items()}

    def size_limit(self, topic: str) -> int:
        if topic not in self._size_limits:
            stated = int(self.config(topic).get("max.message.bytes", _USUAL_SIZE_LIMIT))
            self._size_limits[topic] = min(stated, _USUAL_SIZE_LIMIT, self._settings.request_size)
        return self._size_limits[topic]

    def starts(self, partitions: Collection[Partition]) -> Offsets:
        return self._offsets(partitions, OffsetSpec.EARLIEST)

    def ends(self, partitions: Collection[Partition]) -> Offsets:
        return self._offsets(partitions, OffsetSpec.LATEST)

    def offsets_at(self, partitions: Collection[Partition], milliseconds: int) -> Offsets:
        ends = self.ends(partitions)  # First, or records written in between would be passed over.
        found = self._offsets(partitions, max(milliseconds, 0))
        return {each: offset if offset >= 0 else ends[each] for each, offset in found.items()}

    def group_offsets(self, group: str) -> Offsets:
        found = self._ask(lambda: kafka_internals.group_offsets(self.admin, group))
        return {Partition(*tp): each.offset for tp, each in found.items() if each.offset >= 0}

    def group_notes(self, group: str) -> set[str]:
        found = self._ask(lambda: kafka_internals.group_offsets(self.admin, group))
        return {each.metadata for each in found.values() if each.metadata}

    def reader(self) -> KafkaReader:
        return KafkaReader(self._settings)

    def member(self, group: str, topic: str) -> KafkaMember:
        return KafkaMember(self._settings, group, topic, lambda: self.group_offsets(group))

    def writer(self, transactional_id: str | None, seconds: float | None = None) -> KafkaWriter:
        self._size_limits.clear()  # A limit that was lowered is one reason for a new writer.
        return KafkaWriter(self._settings, self.size_limit, transactional_id, seconds)

    def close(self) -> None:
        self.admin.close()

    def _describe(self, names: Collection[str]) -> dict[str, Any]:
        found = self._ask(lambda: self.admin.describe_topics(list(names)))
        topics = {topic["name"]: topic for topic in found}
        for name, topic in topics.items():
            if errors.for_code(topic["error_code"]) is errors.TopicAuthorizationFailedError:
                raise _denied(name, "DESCRIBE")
        return topics

    def _create(self, name: str, need: TopicNeed) -> None:
        """Managed clusters fix some settings. Only the cleanup policy is one that safety needs."""
        config = dict(need.config)
        essential = {key: value for key, value in config.items() if key == "cleanup.policy"}

        def refusal(config: dict[str, str], *, validate_only: bool = False) -> str | None:
            layout = {name: {"num_partitions": need.partitions, "configs": config}}
            create = partial(self.admin.create_topics, layout, None, validate_only, False)
            (answer,) = self._ask(create)["topics"]
            error = errors.for_code(answer["error_code"])
            if error in (errors.NoError, errors.TopicAlreadyExistsError):
                return None
            if issubclass(error, errors.RetriableError):
                raise Unavailable(f"topic {name!r} cannot be made yet ({error.__name__})")
            return ": ".join(filter(None, (error.__name__, answer.get("error_message"))))

        reason = refusal(config)
        if reason and config != essential and not refusal(essential, validate_only=True):
            for key in sorted(config.keys() - essential.keys()):
                if why := refusal(essential | {key: config[key]}, validate_only=True):
                    log.warning("making topic %r without %s, which is refused (%s)", name, key, why)
                    del config[key]
            reason = refusal(config)
        if reason:
            raise ServiceError(
                f"topic {name!r} does not exist and cannot be made ({reason}); make it beforehand"
            )
        self._until(lambda: not self._describe([name])[name]["error_code"])

    def _until(self, is_seen: Callable[[], bool]) -> None:
        """Wait for a change to reach the brokers' metadata."""
        deadline = time.monotonic() + self._settings.patience
        while not is_seen() and time.monotonic() < deadline:
            time.sleep(0.02)

    def _offsets(self, partitions: Collection[Partition], which: int) -> Offsets:
        wanted = {TopicPartition(*partition): which for partition in partitions}
        found = self._ask(lambda: self.admin.list_partition_offsets(wanted, "read_committed"))
        return {Partition(*tp): each.offset for tp, each in found.items()}

    def _ask(self, question: Callable[[], Any]) -> Any:
        """The admin client does not ask again while a leader or a coordinator is being chosen."""
        deadline = time.monotonic() + self._settings.patience / 2
        while True:
            try:
                with translated():
                    return question()
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)


def _topic(described: Any) -> Topic:
    name, partitions = described["name"], described["partitions"]
    return Topic.of(str(described.get("topic_id") or NO_ID + name), name, len(partitions))


def _denied(topic: str, operation: str) -> ServiceError:
    return ServiceError(f"Kafka denied access: {operation} on topic {topic!r} is not permitted")
