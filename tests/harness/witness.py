"""An independent view of a cluster, through confluent-kafka, reading only committed data."""

import json
import logging
import time
import uuid
from contextlib import closing

from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

from tests.harness.processes import PATIENCE, eventually


class Witness:
    def __init__(self, bootstrap, **config):
        self.config = {"bootstrap.servers": bootstrap, "logger": logging.getLogger("rdkafka")}
        self.config |= config
        self.reconnect()
        self._producer = self.producer()

    def reconnect(self):
        """After a failover, since the admin client can go on waiting for the broker it knew."""
        self.admin = AdminClient(self.config)

    def producer(self, **config):
        return Producer(self.config | {"enable.idempotence": True} | config)

    def consumer(self, **config):
        usual = {
            "group.id": f"witness-{uuid.uuid4()}",
            "isolation.level": "read_committed",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "check.crcs": True,
            "fetch.wait.max.ms": 50,
            "fetch.queue.backoff.ms": 10,
        }
        return Consumer(self.config | usual | config)

    def create(self, topic, partitions=1, **config):
        config = {name.replace("_", "."): str(value) for name, value in config.items()}
        self.admin.create_topics([NewTopic(topic, partitions, config=config)])[topic].result()
        eventually(lambda: self.partitions(topic) == partitions, f"topic {topic}")

    def configure(self, topic, **config):
        entries = [
            ConfigEntry(name.replace("_", "."), value, incremental_operation=AlterConfigOpType.SET)
            for name, value in config.items()
        ]
        resource = ConfigResource("topic", topic, incremental_configs=entries)
        self.admin.incremental_alter_configs([resource])[resource].result()

    def delete(self, topic):
        self.admin.delete_topics([topic])[topic].result()
        eventually(lambda: not self.partitions(topic), f"topic {topic} to go")

    def grow(self, topic, partitions):
        self.admin.create_partitions([NewPartitions(topic, partitions)])[topic].result()

    def truncate(self, topic, partition, offset):
        for done in self.admin.delete_records([TopicPartition(topic, partition, offset)]).values():
            done.result()

    def partitions(self, topic):
        return len(self.admin.list_topics(topic, timeout=30).topics[topic].partitions)

    def is_in_sync(self):
        topics = self.admin.list_topics(timeout=30).topics.values()
        return all(len(p.isrs) == len(p.replicas) for t in topics for p in t.partitions.values())

    def is_settled(self, topic):
        """Whether no transaction is open on it."""
        wanted = {
            TopicPartition(topic, n): OffsetSpec.latest() for n in range(self.partitions(topic))
        }
        ends = [
            {
                at: end.result().offset
                for at, end in self.admin.list_offsets(wanted, isolation_level=level).items()
            }
            for level in IsolationLevel
        ]
        return ends[0] == ends[1]

    def send(self, topic, values, producer=None, **options):
        """Bytes and None go as they are, and anything else as JSON."""
        producer = self._producer if producer is None else producer
        failures = []
        for value in values:
            encoded = value if value is None or isinstance(value, bytes) else json.dumps(value)
            while len(producer) > 50_000:
                producer.poll(0.05)
            producer.produce(
                topic, encoded, on_delivery=lambda error, _: failures.append(error), **options
            )
        assert producer.flush(PATIENCE) == 0
        assert not any(failures), next(filter(None, failures))

    def read(self, topic, at_least=0, seconds=PATIENCE):
        """All of a topic's messages, as soon as there are `at_least` that many."""
        return list(self.stream(topic, at_least, seconds))

    def read_json(self, topic, at_least=0, seconds=PATIENCE):
        return [json.loads(message.value()) for message in self.stream(topic, at_least, seconds)]

    def stream(self, topic, at_least=0, seconds=PATIENCE):
        partitions = eventually(lambda: self.partitions(topic), f"topic {topic}", seconds)
        with closing(self.consumer(**{"enable.partition.eof": True})) as consumer:
            consumer.assign([TopicPartition(topic, number, -2) for number in range(partitions)])
            at_end, count, deadline = set(), 0, time.monotonic() + seconds
            while len(at_end) < partitions or count < at_least:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{topic} has {count} messages, expected {at_least}")
                for message in consumer.consume(10_000, 0.05):
                    if message.error() is None:
                        at_end.discard(message.partition())
                        count += 1
                        yield message
                    elif message.error().code() == KafkaError._PARTITION_EOF:
                        at_end.add(message.partition())
                    elif message.error().fatal():
                        raise KafkaException(message.error())


def headers(message):
    return {name: value and value.decode() for name, value in message.headers() or ()}
