"""The oldest Apache Kafka that the manual claims. It needs ZooKeeper, and has no topic ids."""

import re
from contextlib import contextmanager
from unittest.mock import patch

from streamnb.local import jars
from tests.harness.brokers import BRISK
from tests.harness.processes import Process, eventually, free_address
from tests.harness.witness import Witness

OLDEST = "2.5.1"


@contextmanager
def old_broker(folder, properties):
    """Yields the address."""
    pom = folder / "pom.xml"
    version = r"(kafka_2\.13</artifactId>\s*<version>)[^<]+"
    pom.write_text(re.sub(version, rf"\g<1>{OLDEST}", jars.POM.read_text()))
    with patch.object(jars, "POM", pom):
        java = [*jars.java_command(), "-Xmx512m", "-XX:+UseSerialGC"]
    keeper, address = free_address(), free_address()
    host, port = keeper.split(":")
    files = {
        "keeper": {
            "clientPortAddress": host,
            "clientPort": port,
            "dataDir": folder / "keeper-data",
            "admin.enableServer": "false",
        },
        "broker": {
            "zookeeper.connect": keeper,
            "listeners": f"PLAINTEXT://{address}",
            "log.dirs": folder / "broker-data",
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            **BRISK,
            **properties,
        },
    }
    for name, settings in files.items():
        (folder / name).write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    main = "org.apache.zookeeper.server.ZooKeeperServerMain"
    with Process(main, folder / "keeper", program=java) as zookeeper:
        zookeeper.wait_for("binding to port")
        with Process("kafka.Kafka", folder / "broker", program=java) as broker:
            broker.wait_for("[KafkaServer id=1001] started")
            # It answers before it knows its controller, and a client would keep that answer.
            eventually(lambda: Witness(address).admin.list_topics(timeout=30).controller_id >= 0)
            yield address
