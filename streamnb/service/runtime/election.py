"""One active process per name, with the others standing by.

The group only chooses: whoever holds the state topic's single partition leads. Safety comes from
the term, which fences the previous writer before it reads the state. A leader that is fenced asks
the group again before it starts another term, so two never duel.
"""

import logging
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, closing

from streamnb.errors import SettingsError
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.topics import Watched, needs_of, prepare_topics, require_state_topic
from streamnb.service.runtime.transaction import Committer
from streamnb.settings import Role
from streamnb.transport.ports import Assignment, Member, Missing, Offsets, Reader

_LOOK_SECONDS, _REMINDER_SECONDS = 1.0, 60.0
log = logging.getLogger(__name__)


class Term(ABC):
    """One unbroken period as the leader. Making one fences the last, so read the state after."""

    timeout_seconds: float | None = None  # For a role whose transactions can be long.

    def __init__(self, role: Role, context: Context, resources: ExitStack) -> None:
        self.cluster, self.settings, self.reader, self.metrics = context
        self.resources = resources  # Closed when the term ends.
        names = needs_of(self.settings, role).keys() - {self.settings.topics.dead}
        self.topics = Watched(self.cluster, *names)
        writer = self.cluster.writer(self.settings.group(role), self.timeout_seconds)
        resources.callback(writer.close)
        self.committer = Committer(role, context, self.topics, writer)

    def open_reader(self) -> Reader:
        return self.resources.enter_context(closing(self.cluster.reader()))

    @abstractmethod
    def step(self, assignment: Assignment) -> None:
        """Do a bounded amount of work, and commit if that is due."""

    @abstractmethod
    def finish(self, assignment: Assignment) -> None:
        """Commit what is done."""


class Elected(ABC):
    """A `Loop` that runs one term after another for as long as it leads."""

    def __init__(self, role: Role, context: Context, state_topic: str) -> None:
        prepare_topics(context.cluster, context.settings, role)
        require_state_topic(context.cluster, state_topic)
        self.name: str = role
        self.context = context
        self.committed: Offsets = {}
        self._group, self._state_topic = context.settings.group(role), state_topic
        self._member: Member | None = None
        self._term: Term | None = None
        self._resources = ExitStack()
        self._has_stood_by = False
        self._look_at, self._fault, self._fault_said_at = 0.0, "", 0.0
        context.metrics.set_active(role, False)

    @abstractmethod
    def begin(self, resources: ExitStack) -> Term: ...

    def warm_up(self) -> None:  # noqa: B027
        """What a standby can do now to take over sooner."""

    def stand_by(self) -> None:  # noqa: B027
        """Called about once a second on a standby."""

    def step(self) -> float | None:
        self._member = self._member or self.context.cluster.member(self._group, self._state_topic)
        assignment = self._member.assignment()
        if assignment is None:
            return None
        self.context.metrics.ready(self.name)
        if not assignment.partitions:
            self._wait_for_turn()
            return 0.1
        if self._term is None:  # This may take long, so look at the group again before a step.
            if not self._has_state_topic():
                return _LOOK_SECONDS
            self._term = self.begin(self._resources)
            self.committed, self._has_stood_by = self._term.committer.committed, False
            self.context.metrics.set_active(self.name, True)
        else:
            self._term.topics.check_now_and_then()
            self._term.step(assignment)
        return 0.0

    def reset(self) -> None:
        self._term = None
        self._resources.close()
        self.context.metrics.set_active(self.name, False)

    def finish(self) -> None:
        assignment = self._term and self._member and self._member.assignment()
        if self._term and assignment and assignment.partitions:
            self._term.finish(assignment)

    def close(self) -> None:
        self.reset()
        if self._member is not None:
            self._member.close()
        self.context.cluster.close()

    def _wait_for_turn(self) -> None:
        if not self._has_stood_by:
            self.reset()
        if time.monotonic() < self._look_at:
            return
        self._look_at = time.monotonic() + _LOOK_SECONDS
        if self._has_state_topic():
            if not self._has_stood_by:
                self.warm_up()
                log.info("%s: standing by while another is active", self.name)
            self._has_stood_by = True
            self.stand_by()

    def _has_state_topic(self) -> bool:
        """Without it the process stays up and healthy, since it may hold the state's only copy."""
        try:
            require_state_topic(self.context.cluster, self._state_topic)
        except (Missing, SettingsError) as error:
            if (
                str(error) != self._fault
                or time.monotonic() > self._fault_said_at + _REMINDER_SECONDS
            ):
                self._fault, self._fault_said_at = str(error), time.monotonic()
                log.error("%s: %s; mend that before you stop this process", self.name, error)
            return False
        return True
