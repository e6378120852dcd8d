"""One active process per name, with the others standing by.

The group only chooses: whoever holds the state topic's single partition leads. Safety comes from
the term, which fences the previous writer before it reads the state. A leader that is fenced asks
the group again before it starts another term, so two never duel.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from streamnb.service.runtime.metrics import Metrics
from streamnb.transport.ports import Assignment, Cluster, Member, Offsets

log = logging.getLogger(__name__)


class Term(Protocol):
    """One unbroken spell as the leader."""

    committed: Offsets

    def step(self, assignment: Assignment) -> float: ...

    def finish(self, assignment: Assignment) -> None: ...


class Elected:
    """A `Loop`. `begin` starts a term, and puts what must be closed after it on the stack."""

    def __init__(
        self,
        name: str,
        cluster: Cluster,
        member: Member,
        begin: Callable[[ExitStack], Term],
        metrics: Metrics,
    ) -> None:
        self.name = name
        self.committed: Offsets = {}
        self._cluster = cluster
        self._member = member
        self._begin = begin
        self._metrics = metrics
        self._term: Term | None = None
        self._resources = ExitStack()
        self._has_stood_by = False
        metrics.set_active(name, False)

    def step(self) -> float:
        assignment = self._member.assignment()
        if assignment is None:
            return 0.0
        self._metrics.ready(self.name)
        if not assignment.partitions:
            if not self._has_stood_by:
                self.reset()
                self.get_ready()
                log.info("%s: standing by while another is active", self.name)
            self._has_stood_by = True
            return 0.1
        if self._term is None:
            self._term = self._begin(self._resources)
            self._has_stood_by = False
            self._metrics.set_active(self.name, True)
            rest = 0.0  # That may have taken long, so look at the group again first.
        else:
            rest = self._term.step(assignment)
        self.committed = self._term.committed
        return rest

    def get_ready(self) -> None:
        """What a standby can do now to take over sooner."""

    def reset(self) -> None:
        self._term = None
        self._resources.close()
        self._metrics.set_active(self.name, False)

    def finish(self) -> None:
        if (
            self._term is not None
            and (assignment := self._member.assignment())
            and assignment.partitions
        ):
            self._term.finish(assignment)

    def close(self) -> None:
        self.reset()
        self._member.close()
        self._cluster.close()
