"""A real broker: the one named by STREAMNB_TEST_BOOTSTRAP, a container, or else a local one."""

import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from streamnb.local.broker import HOST, Broker, free_ports

# Compaction, retention and transaction timeouts are acted on within a test's patience.
BRISK = {
    "log.cleaner.backoff.ms": 200,
    "log.cleaner.dedupe.buffer.size": 2**21,  # Each of the many passes clears all of it.
    "log.retention.check.interval.ms": 1000,
    "group.min.session.timeout.ms": 1000,
}
# A broker's optimising compiler takes more time than it saves in a test, and starves the others.
LIGHT_JAVA = "-XX:TieredStopAtLevel=1"
EAGER_COMPACTION = {
    "cleanup_policy": "compact",
    "segment_ms": 100,
    "min_cleanable_dirty_ratio": 0.001,
    "delete_retention_ms": 0,
}


@contextmanager
def any_broker():
    """Yields the address. Raises NoBroker if there is no way to get one."""
    if address := os.environ.get("STREAMNB_TEST_BOOTSTRAP"):
        yield address
    elif container := _container():
        with container:
            yield container.get_bootstrap_server()
    else:
        with local_broker(BRISK) as broker:
            yield broker.address


@contextmanager
def local_broker(properties=None, **arguments):
    with (
        tempfile.TemporaryDirectory(prefix="streamnb-") as folder,
        Broker(Path(folder), properties=properties, **arguments) as broker,
    ):
        try:
            yield broker
        finally:
            broker.kill()  # Its data is about to go, so an orderly stop would only be slower.


@contextmanager
def local_cluster(size):
    """Yields brokers 1 to `size`, each also a controller, with every topic on all of them."""
    ports = free_ports(2 * size)
    nodes = list(enumerate(zip(ports[:size], ports[size:], strict=True), 1))
    shared = BRISK | {
        "controller.quorum.voters": ",".join(f"{n}@{HOST}:{port}" for n, (_, port) in nodes),
        "default.replication.factor": size,
        "offsets.topic.num.partitions": 1,
        "offsets.topic.replication.factor": size,
        "transaction.state.log.replication.factor": size,
        "transaction.state.log.num.partitions": 1,
        "min.insync.replicas": size - 1,
        "transaction.state.log.min.isr": size - 1,
        "broker.heartbeat.interval.ms": 500,
        "broker.session.timeout.ms": 4000,
    }
    with tempfile.TemporaryDirectory(prefix="streamnb-") as folder, ExitStack() as stack:
        brokers = []
        for node, (port, controller) in nodes:
            listeners = f"PLAINTEXT://{HOST}:{port},CONTROLLER://{HOST}:{controller}"
            own = {"node.id": node, "listeners": listeners}
            brokers.append(Broker(Path(folder, str(node)), port, shared | own))
            stack.callback(brokers[-1].kill)
            brokers[-1].launch()
        for broker in brokers:
            broker.wait_until_ready()
        yield brokers


def _container():
    from docker.errors import DockerException
    from testcontainers.community.kafka import KafkaContainer

    try:
        container = KafkaContainer("confluentinc/cp-kafka:7.9.0").with_kraft()
    except DockerException:
        return None
    single_node = {
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "group.initial.rebalance.delay.ms": 0,
        "auto.create.topics.enable": "false",
    }
    for name, value in (single_node | BRISK).items():
        container.with_env("KAFKA_" + name.upper().replace(".", "_"), str(value))
    return container
