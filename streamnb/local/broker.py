"""A private Apache Kafka node on loopback, in KRaft mode."""

import os
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from streamnb.local.jars import NoBroker, java_command

HOST = "127.0.0.1"
_CLUSTER_ID = "c3RyZWFtbmItbG9jYWwtMQ"
_START_SECONDS = 90
_JVM = ("-Xms256m", "-Xmx1g", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.showDateTime=true")


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Broker:
    """Use it as a context manager. `properties` override those of a lone plaintext node."""

    def __init__(
        self,
        folder: Path,
        port: int | None = None,
        properties: Mapping[str, object] | None = None,
        format_arguments: Sequence[str] = (),
    ) -> None:
        spare_port, controller_port = free_ports(2)
        self.port = port or spare_port
        self.address = f"{HOST}:{self.port}"
        self.process: subprocess.Popen[bytes] | None = None
        self._java = java_command()
        self._folder = folder.resolve()
        self._log = self._folder / "broker.log"
        self._format_arguments = format_arguments
        self._properties = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{HOST}:{controller_port}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{HOST}:{controller_port}",
            "log.dirs": (self._folder / "data").as_posix(),
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "offsets.topic.num.partitions": 2,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 2,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "log.cleaner.dedupe.buffer.size": 16 * 1024 * 1024,
            **(properties or {}),
        }

    def __enter__(self) -> Self:
        try:
            self.launch()
            self.wait_until_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def launch(self) -> None:
        try:
            socket.create_server((HOST, self.port)).close()
        except OSError as error:
            raise NoBroker(
                f"cannot listen on {self.address}: {os.strerror(error.errno or 0)}"
            ) from None
        self._folder.mkdir(parents=True, exist_ok=True)
        config = self._folder / "server.properties"
        # Java reads this file as Latin-1 with backslash escapes.
        lines = (f"{name}={value}\n" for name, value in self._properties.items())
        config.write_bytes("".join(lines).encode("latin-1", "backslashreplace"))
        with self._log.open("wb") as log:
            if not (self._folder / "data" / "meta.properties").exists():
                tool = ["kafka.tools.StorageTool", "format", "-t", _CLUSTER_ID, "-c", str(config)]
                quick = [*self._java, "-XX:TieredStopAtLevel=1", *tool, *self._format_arguments]
                if subprocess.run(quick, stdout=log, stderr=log).returncode:
                    raise self.failure("could not format its folder")
            self.process = subprocess.Popen(
                [*self._java, *_JVM, "kafka.Kafka", str(config)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C must reach the clients first, so that they can still commit.
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while b"Kafka Server started" not in self._log.read_bytes():
            if not self.is_running():
                raise self.failure("stopped")
            if time.monotonic() > deadline:
                raise self.failure(f"did not start in {_START_SECONDS} seconds")
            time.sleep(0.1)

    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def stop(self) -> None:
        if self.process is not None:
            self.process.terminate()
            try:
                self.process.wait(timeout=20)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def failure(self, what: str) -> NoBroker:
        lines = self._log.read_text(errors="replace").splitlines() or ["it logged nothing"]
        causes = [line for line in lines if "Exception" in line or "ERROR" in line] or lines
        return NoBroker(f"the local broker {what}: {causes[-1].strip()}")
