"""One fault run: start everything, inject the faults, let it drain, audit."""

import json
import random
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from streamnb.service.admin.status import read_status
from streamnb.settings import Settings
from streamnb.transport.cluster import KafkaCluster
from streamnb.transport.ports import Interrupted
from tests.chaos.audit import VersionWatch, audit, audit_history
from tests.chaos.fleet import Fleet, is_frozen
from tests.chaos.load import HISTORY, Load
from tests.harness.brokers import EAGER_COMPACTION
from tests.harness.processes import eventually

SESSION_SECONDS = 3  # Shorter than the default, so that more faults fit in the time.
_SLOW_SECONDS = 45
_QUICK = (
    *("-X", f"session_timeout_ms={SESSION_SECONDS * 1000}"),
    *("-X", f"transaction_timeout_ms={SESSION_SECONDS * 2000}"),
    *("-X", "metadata_max_age_ms=1000"),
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
    ):
        super().__init__()
        self.kafka, self.name, self.brokers, self.replicas = kafka, name, brokers, replicas
        self.random = random.Random(seed)
        self._bootstrap = kafka.config["bootstrap.servers"]
        common, self.history = ("-b", self._bootstrap, "--name", name, *_QUICK), history
        self._arguments = {
            role: ("run", "--role", role, *common, "--publish-interval", 0.2, *flags)
            for role in ("learner", "scorer", "enricher")[: 2 + history]
        }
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
                *joined,
            )

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind, *rest):
        if kind is not None:
            print(self.fleet.logs(), file=sys.stderr)
        return super().__exit__(kind, *rest)

    def _start(self):
        for topic, partitions in (("events", 3), ("labelled", 1), ("dead", 1)):
            self.kafka.create(f"{self.name}.{topic}", partitions)
        # Small batches, so that a transaction has many in the queue.
        self.kafka.create(f"{self.name}.posteriors", 3, max_message_bytes=4096)
        self.kafka.create(f"{self.name}.model", **EAGER_COMPACTION | {"segment_ms": 2000})
        if self.history:
            self.kafka.create(f"{self.name}.labels")
            self.kafka.create(f"{self.name}.history", **EAGER_COMPACTION | {"segment_ms": 2000})
        self._cluster = self.enter_context(closing(KafkaCluster(self._bootstrap, {})))
        self.versions = self.enter_context(VersionWatch(self.kafka, f"{self.name}.model")).versions
        self.fleet = self.enter_context(Fleet(self._arguments, self._environment))
        self.load = self.enter_context(Load(self.kafka, self.name, *self._load))
        self.replenish()

    def inject(self, fault):
        started = time.monotonic()
        fault(self)
        self.replenish()
        if time.monotonic() - started > _SLOW_SECONDS:
            print(f"that was slow:\n{self.fleet.logs()}", file=sys.stderr)
        time.sleep(self.random.uniform(0, 0.5))

    def replenish(self):
        """Until each role has its replicas, and one of them is at work."""
        for role, members in self.fleet.members.items():
            while len(members) < self.replicas:
                self.fleet.start(role)
        for role in self.fleet.members:
            eventually(lambda role=role: self._awake(self.fleet.started(role)), f"a {role}")

    def drain(self):
        """Call it with the load stopped."""
        self.load.flush()
        eventually(self._is_drained, "the topics to be read to their ends", seconds=200)

    def verdict(self):
        with self.load.lock, tempfile.TemporaryDirectory() as folder:
            self.drain()
            # A transaction that a killed scorer left open hides all later ones until it times out.
            outputs = [f"{self.name}.{topic}" for topic in ("posteriors", "dead")]
            eventually(lambda: all(map(self.kafka.is_settled, outputs)), "open transactions to end")
            violations = audit(self.kafka, self.name, self.load, self.versions, Path(folder))
            return violations + audit_history(self.kafka, self.name, self.load)

    def _is_drained(self):
        for role in self.fleet.members:
            self._awake(self.fleet.started(role))
        with suppress(Interrupted):
            return not any(read_status(self._cluster, Settings(name=self.name)).lag.values())

    def _awake(self, processes):
        """Thaws any that a tripwire has caught since it was last looked at."""
        for process in filter(is_frozen, processes):
            process.thaw()
        return processes
