"""Reaching Kafka from a command, with the client imported only when it is needed."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from streamnb.settings import Settings

if TYPE_CHECKING:
    from streamnb.service.admin.control import Remote
    from streamnb.transport.ports import Cluster

_RESTART_SECONDS = 60


def connect(settings: Settings, *, wait: bool = False) -> "Cluster":
    """A service will `wait` for a broker that is restarting, but not for a wrong address."""
    from streamnb.transport.cluster import KafkaCluster

    return KafkaCluster(settings.bootstrap, settings.kafka, _RESTART_SECONDS * wait)


@contextmanager
def remote(settings: Settings, *, under_job: bool = False) -> "Iterator[Remote]":
    """The running service. With `under_job`, the settings are laid over the job of its model."""
    from streamnb.service.admin.control import Remote
    from streamnb.service.versions.starting import with_job

    with closing(connect(settings)) as cluster, closing(cluster.reader()) as reader:
        yield Remote(cluster, with_job(cluster, settings)[0] if under_job else settings, reader)
