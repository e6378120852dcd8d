"""Runs a role's tasks as its consumer group shares them out.

The group only chooses who runs a task. Safety comes from the task's writer, which fences the last
one of its transactional id before the state is read, and from the group's generation, without which
no offset commits. A task that fails is closed, and made again from what is committed once the group
has been asked again, so two processes never duel for it.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Literal

from streamnb.errors import SettingsError
from streamnb.service.clock import Timer
from streamnb.service.runtime.context import Share
from streamnb.service.runtime.metrics import Gauges
from streamnb.service.runtime.supervisor import Loop
from streamnb.service.runtime.task import Role, Task
from streamnb.service.runtime.transaction import Committer
from streamnb.settings import Settings
from streamnb.transport.ports import Assignment, Interrupted, Member, Missing, Offsets
from streamnb.transport.records import Partition

_IDLE_SECONDS, _BUSY_SECONDS, _RETRY_SECONDS = 0.1, 0.003, 0.5
_LOOK_SECONDS, _REMINDER_SECONDS = 1.0, 60.0
_MOST_OVERDUE_SECONDS = 0.25  # Of work behind a slow commit, since its output waits in memory.
_BACKLOG = 20_000  # Records.
State = Literal["created", "restoring", "running", "closed"]
log = logging.getLogger(__name__)


class Runner(Loop):
    """A process to which the group gives no task stands by."""

    def __init__(self, role: Role) -> None:
        super().__init__(role.context)
        self.name, self.role, clock = role.name, role, role.context.clock
        # By their partitions and, for a role without state, the group's generation.
        self._tasks: dict[tuple[tuple[Partition, ...], object], _Lifecycle] = {}
        self._member: Member | None = None
        self._assignment: Assignment | None = None
        self._is_warm, self._is_standing_by, self._fault = False, False, ""
        self._look, self._reminder = Timer(clock, _LOOK_SECONDS), Timer(clock, _REMINDER_SECONDS)
        self._begin(role.context.settings)
        self.context.metrics.sources.append(self._gauges)
        self.resources.enter_context(role.resources)
        self.resources.callback(self._leave)

    def step(self) -> float | None:
        role = self.role
        if (job := role.newest_job()) is not self._job:
            self._change_job(job)
        if not role.is_ready():
            self._leave()
            return _IDLE_SECONDS
        if not self._is_warm:
            role.warm_up()
            self._is_warm = True
        self._member = self._member or self.context.cluster.member(job.group(role.name), role.topic)
        if self._member.must_rejoin():
            self.finish()  # The old generation may still commit, which saves doing it all again.
        self._assignment = assignment = self._member.assignment()
        if assignment is None:
            return None
        self.context.metrics.ready[self.name] = True
        self._take_up(self._member, assignment)
        # A task waits for input only while no other has any, and then they share the wait.
        is_idle, share = not any(it.is_active for it in self._tasks.values()), len(self._tasks)
        self._for_each(lambda it: it.step(assignment, 1 / share if is_idle or it.is_active else 0))
        return _IDLE_SECONDS if all(it.state == "created" for it in self._tasks.values()) else 0.0

    def finish(self) -> None:
        if self._assignment is not None:
            self._for_each(_Lifecycle.finish)

    def _begin(self, job: Settings) -> None:
        self._job, self._is_warm = job, False
        if self.name in job.roles:
            self.context.metrics.ready.setdefault(self.name, False)

    def _change_job(self, job: Settings) -> None:
        """Close the tasks, so that they are made again. The process stays in its group."""
        try:
            self.role.adopt(job)
        except SettingsError as error:
            log.error("%s: keeping the old job, since the new cannot run: %s", self.name, error)
            self._job = job
            return
        with suppress(Interrupted):
            self.finish()
        self._keep_only([])
        self._begin(job)
        if self.name in job.roles:
            log.info("%s: following the model's new job", self.name)

    def _leave(self) -> None:
        self._keep_only([])
        if self._member is not None:
            self._member.close()
        self._member = None

    def _take_up(self, member: Member, assignment: Assignment) -> None:
        """Make the tasks those of `assignment`."""
        own, generation = tuple(sorted(assignment.partitions)), assignment.generation
        wanted = [((it,), None) for it in own] if self.role.has_state else [(own, generation)]
        self._keep_only(wanted)
        new = [id_ for id_ in wanted if id_ not in self._tasks]
        if new and (not self._fault or self._look.fires()) and self._has_its_topic():
            self._tasks |= {id_: _Lifecycle(self, member, id_[0]) for id_ in new}
            self._is_standing_by = False
        if not wanted and self._look.fires() and self._has_its_topic():
            if not self._is_standing_by:
                log.info("%s: standing by while another is active", self.name)
            self._is_standing_by = True
            self.role.stand_by()

    def _has_its_topic(self) -> bool:
        """Check the state topic. A fault ends no process, which may hold the state's only copy."""
        try:
            self.role.check_topic()
            self._fault = ""
        except (Missing, SettingsError) as error:
            if self._reminder.fires() or str(error) != self._fault:
                log.error("%s: %s; mend that before you stop this process", self.name, error)
            self._fault = str(error)
        return not self._fault

    def _for_each(self, action: Callable[["_Lifecycle"], None]) -> None:
        for id_, task in list(self._tasks.items()):
            try:
                action(task)
            except BaseException:
                self._tasks.pop(id_).close()
                raise

    def _keep_only(self, ids: Sequence[object]) -> None:
        for id_ in self._tasks.keys() - ids:
            self._tasks.pop(id_).close()

    def _gauges(self) -> Gauges:
        tasks = list(self._tasks.values())
        if self.name in self.role.context.settings.roles:
            if self.role.has_state:  # A scorer is never a standby.
                yield "active", any(it.state != "created" for it in tasks), self.name
            for state in ("restoring", "running"):
                yield "tasks", sum(it.state == state for it in tasks), self.name, state
        for each in tasks:
            for (topic, number), lag in each.lag.items():
                yield "lag_records", lag, self.name, topic, str(number)
            yield from each.task.gauges() if each.state == "running" else ()


class _Lifecycle:
    """Moves one task through its states. `_STEPS` has them."""

    def __init__(self, runner: Runner, member: Member, partitions: tuple[Partition, ...]) -> None:
        self.state: State = "created"
        self.lag, self.is_active, self._takes_input = Offsets(), False, False
        self._runner, self._role, self._member = runner, runner.role, member
        self._partitions, self._clock = partitions, runner.context.clock
        self._id = runner.role.transactional_id(partitions[0].number if partitions else 0)
        self._resources, self._retry = ExitStack(), Timer(self._clock, _RETRY_SECONDS)
        self._last_commit, self._commit_seconds = -math.inf, 0.0

    def step(self, assignment: Assignment, patience: float) -> None:
        """`patience` is the task's part of the time that a step may spend waiting."""
        self._assignment, self.is_active = assignment, False
        self.state = _STEPS[self.state](self, patience)

    def finish(self) -> None:
        if self.state == "running":
            self._start_commit()
            self._end_commit()

    def close(self) -> None:
        self.state = "closed"
        self._resources.close()

    def _open(self, patience: float) -> State:
        if not self._retry.fires():
            return "created"
        role, enter = self._role, self._resources.enter_context
        # A new writer settles the last one's transaction, so it must come before any reading.
        writer = enter(closing(role.context.cluster.writer(self._id, role.transaction_seconds)))
        self._share = Share(role.context, role.name, self._partitions, self._resources)
        self._committer = enter(closing(Committer(self._share, writer)))
        self._opening = role.open(self._share, self._member, writer)
        return self._restore(patience)

    def _restore(self, patience: float) -> State:
        """Restore one piece. All may take hours, and the group must hear from us meanwhile."""
        if (found := next(self._opening, None)) is None:
            self._resources.close()
            return "created"
        self.is_active, self.lag = True, {} if isinstance(found, Task) else found
        if not isinstance(found, Task):
            return "restoring"
        self.task, self._handed_over = found, dict(found.store.offsets)
        self._runner.committed.update(self._handed_over)
        self._start_commit()  # A store that opened with changes commits them at once.
        return "running"

    def _work(self, patience: float) -> State:
        task, committer, has_state = self.task, self._committer, self._role.has_state
        # A store must stay as it was written until its commit ends. A task without one works on
        # only if it is behind, since that slows the commit, for which events are waiting.
        waits = has_state or not any(self.lag.values())
        if not (is_busy := committer.is_busy(patience * _IDLE_SECONDS * waits)):
            self._end_commit()
            self._share.watch.check_now_and_then()
        elif has_state:
            return "running"
        transaction = committer.open

        def handle(batch: object) -> None:
            task.process(batch, transaction)
            committer.send_outputs()

        if self._takes_input:
            wait = _IDLE_SECONDS
            if self._has_work():
                wait = min(wait, max(self._until_commit(), _BUSY_SECONDS * is_busy))
            room = 0 if transaction.is_full() else transaction.size - transaction.taken
            taken = task.feed.give(handle, patience * wait, room)
            transaction.taken += taken
            self.is_active = taken > 0
        self._takes_input = task.on_time(transaction)
        self.is_active |= not self._takes_input
        committer.send_outputs()
        self.lag = task.feed.lag()
        is_due = self._until_commit() + _MOST_OVERDUE_SECONDS * committer.is_busy() <= 0
        may_commit = self._clock.monotonic() >= self._last_commit + task.cadence.shortest
        if is_due or task.store.is_urgent or (transaction.is_full() and may_commit):
            self._start_commit()
        return "running"

    def _has_work(self) -> bool:
        store, has_advanced = self.task.store, self.task.feed.positions != self._handed_over
        has_counts = bool(self._committer.open.counts.outcomes)
        return has_advanced or has_counts or store.is_urgent or store.has_changes()

    def _until_commit(self) -> float:
        """Seconds to the next commit. After a lull it is due at once, so no event waits."""
        usual, on_backlog, _, stretch = self.task.cadence
        interval = on_backlog if (lag := sum(self.lag.values())) > _BACKLOG else usual
        interval = max(interval, stretch * self._commit_seconds) if lag else interval
        return self._last_commit + interval - self._clock.monotonic()

    def _start_commit(self) -> None:
        self._end_commit()
        if self._has_work():
            self._handed_over = dict(self.task.feed.positions)
            self._committer.open.offsets = dict(self._handed_over)
            self.task.store.is_urgent = False
            self.task.store.write_changes(self._committer.open)
            self._committer.start(self._assignment)
            self._last_commit = self._clock.monotonic()
            if self._id is None:
                self._end_commit()  # Its offsets go through the member, which has one thread.

    def _end_commit(self) -> None:
        if (written := self._committer.wait()) is not None:
            self._runner.committed.update(self._handed_over)
            self.task.store.committed(written)
            self._commit_seconds = self._clock.monotonic() - self._last_commit


# What a step does in each state; it returns the next. From any state a task is closed when it
# fails, when it goes to another process, and when the process ends.
_STEPS: dict[State, Callable[[_Lifecycle, float], State]] = {
    "created": _Lifecycle._open,  # The group has given the task to this process.
    "restoring": _Lifecycle._restore,  # Its last writer is fenced, and its store is being rebuilt.
    "running": _Lifecycle._work,
}
