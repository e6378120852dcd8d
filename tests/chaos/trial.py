"""One fault run: start everything, inject the faults, let it drain, audit."""

import json
import math
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from streamnb.service.admin.status import read_status
from streamnb.settings import Settings
from streamnb.transport.cluster import KafkaCluster
from streamnb.transport.ports import Interrupted
from streamnb.transport.records import Partition
from tests.chaos.audit import VersionWatch, audit, audit_history, audit_labels, net_labels
from tests.chaos.fleet import Fleet
from tests.chaos.load import DEFAULT_LABEL, HISTORY, Load
from tests.harness.brokers import EAGER_COMPACTION
from tests.harness.commands import invoke
from tests.harness.processes import eventually

SESSION_SECONDS = 3  # Shorter than the default, so that more faults fit in the time.
COMPACTED = EAGER_COMPACTION | {"segment_ms": 2000}
_SLOW_SECONDS = 60
_QUICK = (
    *("-X", f"session_timeout_ms={SESSION_SECONDS * 1000}"),
    *("-X", f"transaction_timeout_ms={SESSION_SECONDS * 2000}"),
    *("-X", "metadata_max_age_ms=1000"),
    *("-X", "fetch_max_wait_ms=250"),  # Or idle fetches would take most of the brokers' time.
)


class Trial(ExitStack):
    def __init__(
        self,
        kafka,
        name,
        *,
        seed,
        rate,
        brokers=(),
        replicas=2,
        flags=(),
        environment=None,
        history=False,
        challenger=False,
        tasks=1,
    ):
        super().__init__()
        self.kafka, self.name, self.brokers, self.replicas = kafka, name, brokers, replicas
        self.random = random.Random(seed)
        self._bootstrap = kafka.config["bootstrap.servers"]
        common, self.history = ("-b", self._bootstrap, "--name", name, *_QUICK), history
        self.tasks = tasks
        common += ("--partition-by", "card") if tasks > 1 else ()
        self._arguments = {
            role: ("run", "--role", role, *common, "--publish-interval", 0.2, *flags)
            for role in ("learner", "scorer", "enricher")[: 2 + history]
        }
        # Another name, which learns the same labelled topic and can be promoted.
        self.challenger = f"{name}-new" if challenger else None
        self.deleted_letters, self.replayed, self._scored = [], set(), 0
        self._environment, self._load = environment or {}, (seed, rate, history)
        if history:
            self._environment["STREAMNB_HISTORY"] = json.dumps(HISTORY)
            # Apart from the learner's topic, whose order the audit must know. Pending events go
            # with their topic when that is made again.
            joined = ("--labelled-topic", f"{name}.joined", "--on-lost-offsets", "skip")
            self._arguments["joiner"] = (
                "join",
                *common,
                "--window",
                "30s",
                "--grace",
                "10s",
                "--default-label",
                DEFAULT_LABEL,
                *joined,
            )
            self._arguments["enricher"] += joined[:2]

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind, *rest):
        if kind is not None:
            print(self.fleet.logs(), self.challengers.logs(), sep="\n", file=sys.stderr)
        return super().__exit__(kind, *rest)

    def _start(self):
        for topic, partitions in (("events", max(3, self.tasks)), ("labelled", 1), ("dead", 1)):
            self.kafka.create(f"{self.name}.{topic}", partitions)
        # Small batches, so that a transaction has many in the queue.
        self.kafka.create(f"{self.name}.posteriors", max(3, self.tasks), max_message_bytes=4096)
        self.kafka.create(f"{self.name}.model", **COMPACTED)
        if self.history:
            self.kafka.create(f"{self.name}.labels", self.tasks)
            self.kafka.create(f"{self.name}.history", self.tasks, **COMPACTED)
        self._cluster = self.enter_context(closing(KafkaCluster(self._bootstrap, {})))
        self.watch = VersionWatch(self.kafka, f"{self.name}.model")
        self.versions = self.watch.versions
        self.watch.start()
        self.callback(self.watch.stop)
        self.fleet = self.enter_context(Fleet(self._arguments, self._environment))
        other = ("--name", self.challenger, "--publish-interval", 2)
        other += ("--labelled-topic", f"{self.name}.labelled", "-b", self._bootstrap, *_QUICK)
        arguments = {"learner": ("run", "--role", "learner", *other)}
        self.challengers = self.enter_context(Fleet(arguments, self._environment))
        if self.challenger:
            self.kafka.create(f"{self.challenger}.model", **COMPACTED)
            self.challengers.start("learner")
        # A third name learns what the joiner writes, provisional labels and their replacements.
        late = ("--name", f"{self.name}-late", "--labelled-topic", f"{self.name}.joined")
        late += ("--publish-interval", 1, "-b", self._bootstrap, *_QUICK)
        self.late = self.enter_context(Fleet({"learner": ("run", "--role", "learner", *late)}, {}))
        if self.history:
            self.late.start("learner")
        self.load = self.enter_context(Load(self.kafka, self.name, *self._load))
        self.replenish()

    def inject(self, fault):
        started = time.monotonic()
        fault(self)
        for process in self.late.started("learner") if self.random.random() < 0.2 else ():
            self.late.remove("learner", process)
            self.late.start("learner")
        self.replenish()
        if time.monotonic() - started > _SLOW_SECONDS:
            print(f"that was slow:\n{self.fleet.logs()}", file=sys.stderr)
        time.sleep(self.random.uniform(0, 0.5))

    def storm(self, by_role):
        """Each role suffers its own faults, one after another, while the others suffer theirs."""

        def suffer(role):
            for fault in by_role[role]:
                fault(self)
                self.replenish(role)
                time.sleep(self.random.uniform(0, 0.5))

        with ThreadPoolExecutor(len(by_role)) as pool:
            running = {role: pool.submit(suffer, role) for role in by_role}
            while wait(running.values(), 0.5).not_done:
                for role in (role for role, it in running.items() if it.done()):
                    self._awake(self.fleet.members[role])
        for each in running.values():
            each.result()

    def replenish(self, *roles):
        """Until each of these roles, or of all, has its replicas, and one of them is at work."""
        for role in roles or self.fleet.members:
            while len(self.fleet.members[role]) < self.replicas:
                self.fleet.start(role)
        for role in roles or self.fleet.members:
            eventually(lambda role=role: self._awake(self.fleet.started(role)), f"a {role}")

    def drain(self, *, turns=False):
        """Call it with the load stopped. It waits as long as the lag keeps falling.

        With `turns`, no event is left waiting for its provisional label.
        """
        if turns:
            self.load.end_turns()
        self.load.flush()
        lag = math.inf

        def has_fallen():
            nonlocal lag
            before, lag = lag, min(lag, self._lag())
            return lag < before

        while lag:
            eventually(has_fallen, "the topics to be read to their ends", seconds=200)

    def settle(self, *purposes):
        """A transaction that a killed process left open hides all later ones until it times out."""
        topics = [f"{self.name}.{purpose}" for purpose in purposes]
        eventually(lambda: all(map(self.kafka.is_settled, topics)), "open transactions to end")

    def command(self, *arguments):
        """In this process, which spares a start-up. Returns what it printed."""
        code, said, error = invoke(*arguments, "-b", self._bootstrap, "--name", self.name)
        assert code == 0, error
        return said

    def learned(self, name):
        """The number of events in that name's newest version."""
        status = self._status(name)
        return status.model.events if status and status.model else 0

    def scored(self, partition):
        """The scorers' committed offset in that partition of the events."""
        self.wake()
        with suppress(Interrupted):
            offsets = self._cluster.group_offsets(f"{self.name}.scorer")
            self._scored = offsets.get(Partition(f"{self.name}.events", partition), 0)
        return self._scored

    def wake(self):
        for role in self.fleet.members:
            self._awake(self.fleet.started(role))
        self.challengers.started("learner")

    def verdict(self):
        with self.load.lock, tempfile.TemporaryDirectory() as folder:
            self.drain()
            # A label from a backlog counts only once an event is later than its arrival.
            self.load.burst(1)
            self.drain(turns=True)
            self.settle("posteriors", "dead")
            seen = self.versions, self.deleted_letters
            violations = audit(self.kafka, self.name, self.load, *seen, Path(folder))
            violations += audit_history(self.kafka, self.name, self.load)
            return violations + self._labels_verdict() if self.history else violations

    def _labels_verdict(self):
        """The rates and the third name have no lag in `status`, so they get a while to catch up."""
        labels, deadline = net_labels(self.kafka, self.name), time.monotonic() + _SLOW_SECONDS
        while True:
            self.wake()
            self.late.started("learner")
            with suppress(Interrupted):
                found = audit_labels(self._cluster, self.name, labels)
                if not found or time.monotonic() > deadline:
                    return found
            time.sleep(1)

    def _lag(self):
        statuses = map(self._status, filter(None, (self.name, self.challenger)))
        return sum(sum(status.lag.values()) if status else math.inf for status in statuses)

    def _status(self, name):
        self.wake()
        settings = Settings(name=name, labelled_topic=f"{self.name}.labelled")
        with suppress(Interrupted):
            return read_status(self._cluster, settings)

    def _awake(self, processes):
        """Thaws any that a tripwire has caught since it was last looked at."""
        for process in processes:
            if process.is_frozen():
                process.thaw()
        return processes
