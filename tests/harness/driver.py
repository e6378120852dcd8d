"""The real loops on an in-memory cluster, a step at a time, with a fault at any call of Kafka."""

import json
import os
from concurrent.futures import Future
from contextlib import suppress
from unittest.mock import patch

import msgspec

from streamnb.service.admin.status import read_status
from streamnb.service.assembly import loops_for
from streamnb.service.clock import Clock
from streamnb.service.input.slices import scan
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.topics import prepare_topics
from streamnb.settings import Settings
from streamnb.transport.memory import MemoryCluster
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Interrupted, TopicNeed
from streamnb.transport.records import Partition
from tests.harness.commands import invoke

_MOST_ROUNDS = 2000


class Crash(BaseException):
    """The process dies here."""


FAULTS = [(error, when) for error in (Crash, Interrupted) for when in ("before", "after")]


class Tapped:
    """The cluster, or a client of it, with each call counted."""

    def __init__(self, target, driver):
        self._target, self._driver = target, driver

    def __getattr__(self, name):
        method = getattr(self._target, name)

        def call(*arguments):
            error, when = self._driver.next_fault()
            if when == "before":
                raise error("injected")
            result = method(0) if name == "poll" else method(*arguments)
            if when == "after":
                raise error("injected")
            is_client = name in ("reader", "member", "writer")
            return Tapped(result, self._driver) if is_client else result

        return method if name in ("close", "was_throttled", "must_rejoin") else call


class StepClock(Clock):
    """Timers move only when it is told to."""

    seconds = 0.0

    def monotonic(self):
        return self.seconds


class FastClock(Clock):
    """It runs as the real one does, and can be put forward."""

    ahead = 0.0

    def monotonic(self):
        return super().monotonic() + self.ahead


class _Deferred(Future):
    """A commit in the background, without a thread: it happens when waited for, or told to."""

    def __init__(self, *call):
        super().__init__()
        self._call = call

    def happen(self):
        if not self.done():
            try:
                self.set_result(self._call[0](*self._call[1:]))
            except Interrupted as error:
                self.set_exception(error)

    def result(self):
        self.happen()
        return super().result()

    def exception(self, timeout=None):
        if timeout != 0:
            self.happen()
        return super().exception(0)


class _Background:
    def __init__(self):
        self.commits = []

    def submit(self, *call):
        self.commits.append(_Deferred(*call))
        return self.commits[-1]

    def catch_up(self):
        while self.commits:
            self.commits.pop().happen()


class Driver:
    """`faults` maps the number of a call to one of FAULTS.

    A commit takes until the end of the step, or with `commit_steps` up to that many steps.
    """

    def __init__(
        self,
        faults=None,
        *,
        joins=False,
        commit_steps=1,
        step_seconds=0.5,
        cluster=None,
        **settings,
    ):
        usual = {"publish_interval": 0, "commit_interval": 0, "exact": True, "partitions": 2}
        usual |= {"publish_budget": 10**12} | ({"role": "joiner"} if joins else {})
        self.settings = msgspec.convert(usual | settings, Settings)
        self.cluster, self.calls, self.metrics = cluster or MemoryCluster(), 0, Metrics(StepClock())
        self.faults, self._loops, self._step_seconds = faults or {}, [], step_seconds
        self._background, self._commit_steps, self._steps = _Background(), commit_steps, 0
        if not self.settings.partition_by:
            self.cluster.prepare({self.settings.topics.labels: TopicNeed((), 3)})
        for use in (
            {"joiner"} if joins else {"learner", "scorer"} | self.settings.roles & {"joiner"}
        ):
            prepare_topics(self.cluster, self.settings, use)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.crash()

    def next_fault(self):
        self.calls += 1
        return self.faults.get(self.calls, (None, None))

    def send(self, purpose, values, partition=0, at=None, keys=None):
        if at is not None:
            self.cluster.now = lambda: at
        encoded = [
            v if v is None or isinstance(v, bytes) else json.dumps(v).encode() for v in values
        ]
        target = Partition(getattr(self.settings.topics, purpose), partition)
        self.cluster.writer(None).send(target, Outgoing.of(encoded, keys))

    def read(self, purpose):
        """As (value, headers), one partition after another."""
        (topic,) = self.cluster.topics(getattr(self.settings.topics, purpose)).values()
        return [
            (value, {name.decode(): it.decode() for name, it in piece.headers(row)})
            for each in topic.partitions
            for piece in scan(self.cluster.reader(), {each: 0}, self.cluster.ends([each]))
            for row, value in enumerate(piece.values())
        ]

    def read_json(self, purpose):
        return [json.loads(value) for value, _ in self.read(purpose)]

    def command(self, *arguments):
        """Runs `streamnb ...` on this cluster and name. The loops step while it waits."""
        with (
            patch("streamnb.transport.cluster.KafkaCluster", lambda *_: self.cluster),
            patch("time.sleep", lambda _: self.step()),
        ):
            return invoke(*arguments, "--name", self.settings.name)

    def status(self):
        return read_status(self.cluster, self.settings)

    def settle(self, roles=None):
        """Step until these roles have committed all of their input, and a little longer."""
        own = self.settings.roles
        quiet, roles = 0, roles or (own if "joiner" in own else ["learner", "scorer"])
        for _ in range(_MOST_ROUNDS):
            written = self._written()
            is_done = self.step() and self._written() == written and not self._is_restoring()
            is_done = is_done and not any(map(self.status().lag.get, roles))
            quiet = quiet + 1 if is_done else 0
            if quiet > 2:
                return
        raise TimeoutError(f"it does not settle: {self.status()}")

    def start(self):
        """As a process does before its first step."""
        if not self._loops:
            cluster = Tapped(self.cluster, self)
            self._loops = loops_for(self.settings, lambda: cluster, self.metrics)
            for loop in self._loops:
                loop.context.background = self._background

    def step(self):
        """One step of each loop. Returns whether all went well."""
        self.metrics.clock.seconds += self._step_seconds
        try:
            self.start()
            outcomes = [self._step(loop) for loop in self._loops]
            self._steps += 1
            if self._steps % self._commit_steps == 0:
                self._background.catch_up()
            return all(outcomes)
        except (Crash, Interrupted):  # An interruption while starting ends the process too.
            self.crash()
            return False

    def crash(self):
        for commit in self._background.commits:
            commit.cancel()
        for loop in self._loops:
            with suppress(Crash):
                loop.close()  # It commits nothing, and only frees the disk and its place.
        self._loops = []

    def _written(self):
        return sum(log.end for log in self.cluster.logs.values())

    def _is_restoring(self):
        gauges = [each for source in self.metrics.sources for each in source()]
        return any(it[0] == "tasks" and it[1] and it[3] == "restoring" for it in gauges)

    def _step(self, loop):
        try:
            loop.step()
        except Interrupted:
            return False
        return True


def sweep(calls, phase=0):
    """The calls at which to try a fault: each third, or under `make chaos` every one."""
    stride = 1 if os.environ.get("STREAMNB_TEST_EVERY_CALL") else 3
    return range(1 + phase % stride, calls + 1, stride)
