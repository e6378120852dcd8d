"""Finding snapshots without reading all of the model topic, and files on the control topic."""

import logging
import sys
from contextlib import closing

from streamnb.container import NewerFormat
from streamnb.errors import ModelFileError, SettingsError
from streamnb.model.engine import Engine
from streamnb.service.input.slices import Log, rows_keyed, scan_kept
from streamnb.service.versions import snapshots
from streamnb.service.versions.snapshots import Manifest, Snapshot, Unreadable
from streamnb.transport.ports import Cluster, Reader
from streamnb.transport.records import Partition

UPLOAD_KEY = b"model/"  # On the control topic, followed by the id of a file that is sent.
log = logging.getLogger(__name__)


class ModelTopic(Log):
    """It passes over versions that cannot be read, of which `damaged` is the highest so far."""

    def __init__(self, cluster: Cluster, name: str, reader: Reader | None = None) -> None:
        super().__init__(cluster, Partition(name, 0), reader)
        self.damaged = 0

    def newest(
        self, *, after: int = 0, before: int = sys.maxsize, with_model: bool = True
    ) -> Snapshot | None:
        """The last committed snapshot between two offsets, found backwards from the tail."""
        while True:
            try:
                for tail in self.tails(after, before):
                    snapshot = snapshots.last_snapshot(tail, with_model=with_model)
                    if snapshot and (snapshot.model or not with_model):
                        return snapshot
                if snapshot is None:
                    return None
                raise Unreadable(snapshot.manifest.version, snapshot.offset, "a chunk is missing")
            except Unreadable as error:
                before = self._pass_over(error)

    def load(self, after: int = 0) -> tuple[Snapshot, Engine] | None:
        """The newest version whose model opens."""
        before = sys.maxsize
        while snapshot := self.newest(after=after, before=before):
            try:
                return snapshot, Engine.from_bytes(snapshot.model)
            except NewerFormat:
                raise
            except ModelFileError as error:
                version = snapshot.manifest.version
                before = self._pass_over(Unreadable(version, snapshot.offset, error))
        return None

    def kept(self, newest: Snapshot | None, number: int, *, with_model: bool = True) -> Snapshot:
        """One of the versions that `newest` remembers."""
        for it in (each for each in newest.versions() if each.version == number) if newest else ():
            pieces = self.scan(max(it.offset - it.chunks, 0), it.offset + 1)
            found = snapshots.last_snapshot(pieces, with_model=with_model)
            if found and found.manifest.version == number and (found.model or not with_model):
                return found
            raise SettingsError(f"version {number} is no longer on the model topic")
        hint = "`streamnb model list` shows those that are"
        raise SettingsError(f"version {number} is not kept; {hint}")

    def _pass_over(self, error: Unreadable) -> int:
        if error.version > self.damaged:
            log.error("on topic %r, %s; using the version before", self.partition.topic, error)
        self.damaged = max(self.damaged, error.version)
        return error.offset


def newest_manifest(cluster: Cluster, topic: str) -> Manifest | None:
    with closing(ModelTopic(cluster, topic)) as versions:
        newest = versions.newest(with_model=False) if cluster.existing(topic) else None
    return newest and newest.manifest


def uploaded(cluster: Cluster, topic: str, id_: str, start: int, end: int) -> bytes:
    """What is left of a file that was sent in chunks between two offsets."""
    control, key = Partition(topic, 0), UPLOAD_KEY + id_.encode()
    found = scan_kept(cluster, {control: start}, {control: min(end, Log(cluster, control).end())})
    return b"".join(value or b"" for it in found for value in it.only(rows_keyed(it, key)).values())
