"""Reaching Kafka from a command, with the client imported only when it is needed."""

from typing import TYPE_CHECKING

from streamnb.settings import Settings

if TYPE_CHECKING:
    from streamnb.transport.ports import Cluster


def connect(settings: Settings) -> "Cluster":
    from streamnb.transport.cluster import KafkaCluster

    return KafkaCluster(settings.bootstrap, settings.kafka)
