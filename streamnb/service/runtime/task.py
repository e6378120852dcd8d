"""What a role provides, for the runner to run.

    Task    the role's own logic: it fills a transaction, and knows nothing of recovery
    Store   the task's state, which says what to add to its changelog
    Feed    the task's input
    Role    makes those three from what is committed, for one `Share` of the work

After an error or a change of job, the runner throws all three away and has the role make them
again. So none of them ever has to undo anything.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from streamnb.service.input.native import NATIVE_HEADERS, encode_event
from streamnb.service.runtime.context import Context, EventSource, Share
from streamnb.service.runtime.metrics import Gauges
from streamnb.service.runtime.topics import prepare_topics, require_state_topic
from streamnb.service.runtime.transaction import Transaction
from streamnb.settings import RoleName, Settings
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Member, Offsets, Writer
from streamnb.transport.records import Records


class Cadence(NamedTuple):
    """Seconds from one commit to the next."""

    usual: float
    on_backlog: float  # Nobody gains from frequent commits then.
    shortest: float = 0.0  # Even for a transaction that is full.
    stretch: float = 0.0  # While it is behind, at least this many times what the last commit took.


class Feed(Protocol):
    positions: Offsets  # The next offsets to hand over.

    def give(self, handle: Callable[[Any], None], timeout: float, most: int) -> int:
        """Hand over about `most` records at most, waiting `timeout` for any. Returns how many."""

    def lag(self) -> Offsets: ...


class Store:
    """On its own it holds only `offsets`: the input's, as committed when the store was opened."""

    is_urgent = False  # Whether it has a change to commit without waiting for its turn.

    def __init__(self, offsets: Offsets) -> None:
        self.offsets = offsets

    def has_changes(self) -> bool:
        """Whether it has changed in a way that neither offsets nor counts show."""
        return False

    def write_changes(self, transaction: Transaction) -> None:
        """Add what has changed, and a checkpoint that holds `transaction.offsets`."""

    def committed(self, written: Offsets) -> None:
        """The changes are in Kafka. `written` has each partition's last offset."""


class Task(ABC):
    store: Store
    feed: Feed
    cadence: Cadence

    @abstractmethod
    def process(self, batch: Any, transaction: Transaction) -> None: ...

    @abstractmethod
    def on_time(self, transaction: Transaction) -> bool:
        """Do what has fallen due. Returns False if new input should wait for the next call."""

    @abstractmethod
    def gauges(self) -> Gauges:
        """Its own metrics. A scrape calls this from another thread."""


# While a store is rebuilt, the offsets that are still unread after each piece, and then the task.
Opening = Iterator[Offsets | Task]


class Role(ABC):
    """The role's group shares out the partitions of `topic`. It runs under `watcher.settings`.

    For a role that `has_state` that is its state topic, and each partition is a task. Otherwise all
    the partitions that a process is given make one task, which lasts for one generation.
    """

    name: RoleName
    purpose: str  # Of `topic`, as `Settings.topics` has it.
    has_state = True
    transaction_seconds: float | None = None  # For a role whose transactions can be long.

    def __init__(
        self, context: Context, watcher: Any, events_for: Callable[[Context], EventSource]
    ) -> None:
        self.context, self.watcher, self._events_for = context, watcher, events_for
        self.topic: str = getattr(context.names, self.purpose)
        self.resources = ExitStack()  # Closed when the process ends, after its tasks.
        self.adopt(context.settings)
        self.set_up()

    def set_up(self) -> None:  # noqa: B027
        """Called once, when the role's topics exist."""

    def newest_job(self) -> Settings:
        """The settings to run under. They stay the same object until the model's job changes."""
        settings: Settings = self.watcher.settings
        return settings

    def adopt(self, settings: Settings) -> None:
        """Make later tasks under these settings, unless `prepare` refuses them."""
        if self.name in settings.roles:
            self.prepare(settings)
        self.context = self.context.under(settings)
        self.events = self._events_for(self.context)

    def prepare(self, settings: Settings) -> None:
        """Make the topics that a job needs. Raises if the role cannot run it."""
        prepare_topics(self.context.cluster, settings, self.name)
        self.check_topic()

    def check_topic(self) -> None:
        """Raises if the role has a state topic that is missing or could lose its state."""
        if self.has_state:
            require_state_topic(self.context.cluster, self.topic, is_single=self.name == "learner")

    def transactional_id(self, number: int) -> str | None:
        return self.context.settings.group(self.name) + (f".{number}" if number else "")

    def is_ready(self) -> bool:
        """Whether to be in the group. A job without a history has no use for an enricher."""
        return self.name in self.context.settings.roles

    def warm_up(self) -> None:  # noqa: B027
        """Compile every kernel, before a group and a transaction would have to wait for that."""

    def stand_by(self) -> None:  # noqa: B027
        """Called about once a second while the process has no task."""

    @abstractmethod
    def open(self, share: Share, member: Member, writer: Writer) -> Opening:
        """Restore a task. If it ends without giving one, it is called again a little later."""


def made_up(fields: Sequence[str] = (), classes: Sequence[str] = ()) -> Records:
    """Events for `warm_up`, with two numbers, a category, a number for `fields`, and a label.

    The label follows the two numbers together, so that the joint terms come into use.
    """
    values, classes = [b"malformed"], classes or "ab"
    for n in range(200):
        x, y = n * 0.618 % 1 - 0.5, n * 0.414 % 1 - 0.5
        features = {"x": x, "y": y, "text": "abc"[n % 3]} | dict.fromkeys(fields, 10**9 + n)
        label = classes[(x * y > 0) % len(classes)]
        values.append(encode_event({"id": n, "features": features, "label": label}))
    return as_records(Outgoing.of(values, None, [NATIVE_HEADERS] * len(values)))
