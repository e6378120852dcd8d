"""A task's partition of a compacted state topic, and the roles that `partition_by` can spread.

One transaction writes the rows that changed, tombstones for those that went, and last a checkpoint,
which says how far the input was read. So the rows and the checkpoint always agree.

A key's partition cannot be worked out from its stored hash, so when one task's state moves to many,
every task gets all the rows. Those of other tasks' keys are never touched again, and expire.
"""

import io
import logging
import zlib
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, Self, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from streamnb.container import Container
from streamnb.errors import ModelFileError, SettingsError
from streamnb.service.input.slices import Log, rows_keyed
from streamnb.service.runtime.context import Share
from streamnb.service.runtime.task import Opening, Role, Store
from streamnb.service.runtime.topics import Position, require_copartitioned
from streamnb.service.runtime.transaction import Transaction
from streamnb.settings import Settings
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Cluster, Member, Offsets, Reader, Unavailable, Writer
from streamnb.transport.records import Partition, Records

_KEY = b"checkpoint"
_T = TypeVar("_T")
_Checkpoint = TypeVar("_Checkpoint", bound="Checkpoint")
log = logging.getLogger(__name__)


class _JsonEnvelope(msgspec.Struct):
    """What releases before 0.3.0 had in place of the container."""

    crc32: int
    content: msgspec.Raw


def seal(container: Container, content: object) -> bytes:
    """A record of stored state: JSON within the checksummed container."""
    return b"".join(container.seal([msgspec.json.encode(content)]))


def unseal(container: Container, value: bytes, kind: type[_T], where: str) -> _T:
    container = container._replace(noun=f"{container.noun} in {where}")
    try:
        if value.startswith(b"{"):
            envelope = msgspec.json.decode(value, type=_JsonEnvelope)
            if zlib.crc32(envelope.content) != envelope.crc32:
                raise msgspec.DecodeError("its checksum does not match")
            return msgspec.json.decode(envelope.content, type=kind)
        container.open(file := io.BytesIO(value))
        return msgspec.json.decode(file.read(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ModelFileError(f"this {container.noun} is damaged: {error}") from None


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """What every checkpoint has. A `Position` in it covers the task's own partitions."""

    CONTAINER: ClassVar[Container]
    tasks: int = 1
    partition_by: str | None = None

    def of_task(self, number: int) -> Self:
        """One task's part of a checkpoint that covers every partition."""
        positions = {name: it for name, it in asdict(self).items() if isinstance(it, Position)}
        return replace(self, **{name: it.of_task(number) for name, it in positions.items()})

    def stamped(self, share: Share) -> Self:
        return replace(self, tasks=share.tasks, partition_by=share.settings.partition_by)

    def record(self) -> Outgoing:
        return Outgoing.of([seal(self.CONTAINER, self)], [_KEY])


class Changelog(Log, Generic[_Checkpoint]):
    def __init__(
        self, cluster: Cluster, reader: Reader, partition: Partition, kind: type[_Checkpoint]
    ) -> None:
        super().__init__(cluster, partition, reader)
        self._kind = kind

    def checkpoint(self, among: Records | None = None) -> _Checkpoint | None:
        """The last that was committed, or the last `among` some of its records."""
        found = among.only(rows_keyed(among, _KEY)) if among is not None else self.last(_KEY)
        value, kind = found.values()[-1] if found else None, self._kind
        return unseal(kind.CONTAINER, value, kind, str(self.partition)) if value else None


class LoggedStore(Store, Generic[_Checkpoint]):
    """A store with a changelog, which goes on from the checkpoint `start`."""

    def __init__(self, share: Share, start: _Checkpoint, offsets: Offsets) -> None:
        super().__init__(offsets)
        self.share, self.checkpoint = share, start.stamped(share)

    def write(self, transaction: Transaction, rows: Iterable[Outgoing], **changes: Any) -> None:
        self.checkpoint, transaction.has_changelog = replace(self.checkpoint, **changes), True
        for records in (*rows, self.checkpoint.record()):
            transaction.outputs.append((self.share.partitions[0], records))


class PartitionedRole(Role):
    """Task n reads partition n of each of `inputs`. Without `partition_by`, one task reads all."""

    kind: type[Checkpoint]
    inputs: tuple[str, ...]  # Purposes.

    def prepare(self, settings: Settings) -> None:
        """With `partition_by`, a single task's state topic gets a partition for each task."""
        super().prepare(settings)
        if settings.partition_by:
            topics = self.context.cluster.topics(self.topic, events := settings.topics.events)
            if len(topics[self.topic].partitions) == 1 < (count := len(topics[events].partitions)):
                require_copartitioned(self.context.cluster, settings)
                self.context.cluster.grow(self.topic, count)

    @abstractmethod
    def restore(self, share: Share, changelog: Log, last: Any) -> Opening:
        """`open`, from the task's `last` checkpoint, if it has one."""

    def inherited(self, records: Records) -> Outgoing:
        """What each task but the first gets of the single task's rows."""
        return Outgoing.of(records.values(), records.keys())

    def open(self, share: Share, member: Member, writer: Writer) -> Opening:
        reader, partitions = share.keep(), share.topics[self.purpose].partitions
        logs = [Changelog(share.cluster, reader, each, self.kind) for each in partitions]
        if share.number >= len(logs):  # The group has heard of a new partition before this broker.
            raise Unavailable(f"partition {share.number} of topic {self.topic!r} is not there yet")
        own = logs[share.number].checkpoint()
        self._check(first := own or logs[0].checkpoint(), share.tasks)
        if share.settings.partition_by is None or first is None or first.partition_by is not None:
            yield from self.restore(share, logs[share.number], own)
        elif share.number == 0:  # It gives the others their state, while they wait.
            # The checkpoints go last, in one transaction, so an unfinished copy is made again.
            for records in logs[0].scan(logs[0].start(), end := logs[0].end()):
                if rows := records.without(rows_keyed(records, _KEY)):
                    for other in partitions[1:]:
                        writer.send(other, self.inherited(rows))
                    writer.commit({}, None)
                yield {partitions[0]: max(end - records.next_offset, 0)}
            for each in partitions:
                writer.send(each, first.of_task(each.number).stamped(share).record())
            writer.commit({}, None)
            log.warning("%s: its state is now spread over %d tasks", self.name, share.tasks)

    def _check(self, stored: Checkpoint | None, tasks: int) -> None:
        key, was = self.context.settings.partition_by, stored and stored.partition_by
        if not (was or key) and tasks > 1:
            raise SettingsError(f"without partition_by, topic {self.topic!r} must have 1 partition")
        if was and was != key:
            raise SettingsError(
                f"topic {self.topic!r} has {tasks} partitions and holds state for partition_by = "
                f"{was!r}, but the setting is {key!r}; put it back, or use another --name"
            )
        names = [getattr(self.context.names, purpose) for purpose in self.inputs] if key else []
        counts = {n: len(it.partitions) for n, it in self.context.cluster.topics(*names).items()}
        expected = stored.tasks if stored and was else tasks
        for name, count in (counts | {self.topic: tasks}).items():
            if count != expected:
                raise SettingsError(
                    f"with partition_by, topic {name!r} must have {expected} partitions, as the "
                    f"{self.name} has tasks, and it has {count}. Keys move when that number "
                    "changes, so more partitions take new topics and another --name"
                )
