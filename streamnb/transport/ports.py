"""What the service needs from Kafka. `cluster.py` provides it for real and `memory.py` in process.

Any call may raise `Interrupted`, after which the caller drops its uncommitted work and starts again
from what is committed, or any other `ServiceError`, which ends the process.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Literal, NamedTuple, Protocol

from streamnb.errors import ServiceError
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.records import Partition, Records

NO_ID = "name:"
UNTOLD = "untold"  # A topic's cleanup policy, where the broker has no call that tells it.
Offsets = dict[Partition, int]
Operation = Literal["READ", "WRITE", "DESCRIBE_CONFIGS"]


class Interrupted(ServiceError):
    """Work failed in a way that starting again may cure. It counts against a limit."""


class Unavailable(Interrupted):
    """Something is down or moving, which is no fault of the work. It is waited out."""


class Missing(Unavailable):
    """A topic is not there."""


class TopicNeed(NamedTuple):
    """What a role does with a topic, and how to make the topic if it is missing."""

    operations: tuple[Operation, ...]
    partitions: int = 1
    config: Mapping[str, str] = {}


class Topic(NamedTuple):
    """`id` changes when a topic is made again. If the broker has none, it is NO_ID and the name."""

    id: str
    partitions: tuple[Partition, ...]
    origin: str = ""  # If it is known to be a copy with the same offsets: the first one's id.

    @classmethod
    def of(cls, id_: str, name: str, partitions: int) -> "Topic":
        return cls(id_, tuple(Partition(name, number) for number in range(partitions)))

    def beside(self, source: Partition) -> Partition:
        """Where output from `source` goes, so that it keeps its order."""
        return self.partitions[source.number % len(self.partitions)]

    def of_task(self, number: int, tasks: int) -> "Topic":
        """The partitions of one of so many tasks: all if it is alone, and otherwise its own."""
        own = self.partitions[number : number + 1]
        return self if tasks == 1 else self._replace(partitions=own)


class Assignment(NamedTuple):
    """A member's partitions. The broker refuses offsets sent with an old `generation`.

    `commit` stores the group's offsets outside any transaction.
    """

    partitions: frozenset[Partition]
    generation: object
    commit: Callable[[Offsets], None]


class Reader(Protocol):
    """Reads committed records."""

    def seek(self, positions: Offsets) -> None:
        """Read just these partitions, from these offsets."""

    def hold(self, partitions: Collection[Partition]) -> None:
        """Fetch nothing from these partitions for now, and resume all the others."""

    def poll(self, timeout: float) -> list[Records]: ...

    def ends(self) -> Offsets:
        """Each partition's end when it was last fetched, open transactions included."""

    def close(self) -> None: ...


class Member(Protocol):
    """A place in a consumer group. It fetches nothing."""

    def assignment(self) -> Assignment | None:
        """Take part in any rebalance, for up to a second. None while it lasts."""

    def must_rejoin(self) -> bool:
        """Whether the next call of `assignment` will start a new generation."""

    def committed(self, partitions: Collection[Partition]) -> Offsets:
        """The group's offsets, once no transaction is pending on them."""

    def close(self) -> None: ...


class Writer(Protocol):
    """Writes in one transaction after another. Never use one again after an error."""

    def send(self, partition: Partition, records: Outgoing) -> None: ...

    def flush(self, waits: bool = False) -> None:
        """Start writing all that was sent, and perhaps wait until the broker has it."""

    def commit(self, offsets: Offsets, assignment: Assignment | None, note: str = "") -> Offsets:
        """Commit what was sent, and the group's offsets with a `note` beside each.

        Returns the last offsets written.
        """

    def was_throttled(self) -> bool:
        """Whether a quota has held it back since the last call."""

    def close(self) -> None:
        """Abandon whatever is not committed."""


class Cluster(Protocol):
    def prepare(self, needs: Mapping[str, TopicNeed]) -> None:
        """Make the topics that are missing, and check the permissions."""

    def grow(self, topic: str, partitions: int) -> None:
        """Add partitions, up to that many."""

    def existing(self, *names: str) -> dict[str, Topic]:
        """Those of the topics that exist and may be seen."""

    def topics(self, *names: str) -> dict[str, Topic]: ...

    def config(self, topic: str) -> Mapping[str, str]:
        """A topic's settings; empty without the permission to see them."""

    def size_limit(self, topic: str) -> int:
        """The largest batch to write to a topic, in bytes."""

    def starts(self, partitions: Collection[Partition]) -> Offsets: ...

    def ends(self, partitions: Collection[Partition]) -> Offsets:
        """The offsets up to which every transaction is decided."""

    def offsets_at(self, partitions: Collection[Partition], milliseconds: int) -> Offsets:
        """The first offsets with a timestamp this late, or else the ends."""

    def group_offsets(self, group: str) -> Offsets: ...

    def group_notes(self, group: str) -> set[str]:
        """The notes that were committed with the group's offsets."""

    def reader(self) -> Reader: ...

    def member(self, group: str, topic: str) -> Member: ...

    def writer(self, transactional_id: str | None, seconds: float | None = None) -> Writer:
        """Fences the last writer of the same id. Without an id, what is sent is final at once.

        `seconds` is how long a transaction may last, unless the user has set that.
        """

    def close(self) -> None: ...
