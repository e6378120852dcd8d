"""The running service as an operator's commands see it: through Kafka alone."""

import time
import uuid
from contextlib import closing
from typing import Literal

import msgspec

from streamnb.errors import ServiceError, SettingsError
from streamnb.service.learner.commands import Command, plan_rollback, require_fit
from streamnb.service.versions.model_topic import ModelTopic, find_version
from streamnb.service.versions.snapshots import Snapshot
from streamnb.settings import Settings
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Cluster


class Remote:
    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._cluster, self._names = cluster, settings.topics
        if not cluster.existing(self._names.model):
            raise ServiceError(
                f"topic {self._names.model!r} cannot be found; "
                "check --name and the permissions, or start `streamnb run`"
            )
        self._topic = ModelTopic(cluster, self._names.model)

    def snapshot(self, version: int | None = None, *, with_model: bool = False) -> Snapshot:
        newest = self._topic.newest(with_model=with_model and version is None)
        if newest is None:
            raise ServiceError(f"no model has been published on {self._names.model!r} yet")
        if version is None:
            return newest
        return self._topic.kept(find_version(newest, version), with_model=with_model)

    def foresee_rollback(self, version: int, resume_from: int | None) -> str:
        old = self.snapshot(version).manifest
        require_fit(old, min_labels=0)  # The learner knows the real setting.
        labelled = self._cluster.topics(self._names.labelled)[self._names.labelled]
        current = self.snapshot().manifest.progress.labelled.within(labelled)
        return plan_rollback(self._cluster, labelled, old, current, resume_from).message

    def command(
        self,
        action: Literal["pause", "resume", "rollback"],
        patience: float,
        version: int = 0,
        resume_from: int | None = None,
    ) -> str:
        """Send a command, and wait until the learner has committed its answer."""
        topics = self._cluster.topics(self._names.control, self._names.model)
        control, model = topics[self._names.control], topics[self._names.model]
        command = Command(uuid.uuid4().hex, action, version, resume_from, model.id)
        read_to = self._topic.end()
        with closing(self._cluster.writer(None)) as writer:
            writer.send(control.partitions[0], Outgoing.of([msgspec.json.encode(command)]))
            writer.commit({}, None)
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            snapshot = self._topic.newest(after=read_to, with_model=False)
            for reply in snapshot.manifest.progress.replies if snapshot else ():
                if reply.id == command.id and not reply.done:
                    raise SettingsError(reply.message)
                if reply.id == command.id:
                    return reply.message
            time.sleep(0.05)
        raise ServiceError(
            f"no learner answered in {patience:g} seconds; the command stays on "
            f"{self._names.control!r}, and the next learner carries it out before it learns"
        )

    def close(self) -> None:
        self._topic.close()
        self._cluster.close()
