"""A real broker: the one named by STREAMNB_TEST_BOOTSTRAP, a container, or else a local one."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from streamnb.local.broker import Broker

# Compaction, retention and transaction timeouts are acted on within a test's patience.
BRISK = {
    "log.cleaner.backoff.ms": 200,
    "log.retention.check.interval.ms": 1000,
    "group.min.session.timeout.ms": 1000,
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
