"""Starts a fault run's processes as forks of one that has imported the package and its kernels.

A start from nothing takes seconds of a processor, and every fault needs one. A fork has made no
connection and holds no state, so to Kafka it is as new as any process.
"""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from tests.chaos import tripwire
from tests.harness.processes import PATIENCE, Process, eventually

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.chaos.preload"])
_REAPING = threading.Lock()  # An exit code can be read only once, and each start reads them all.


class Forked(Process):
    """`streamnb`, with the tripwire."""

    def start(self, arguments, log, env):
        return _Fork(arguments, log, env)

    def is_frozen(self):
        try:
            return psutil.Process(self.popen.pid).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return False


class _Fork:
    """What `Process` uses of `subprocess.Popen`."""

    def __init__(self, arguments, log, environment):
        self._process = _FORKS.Process(target=_run, args=(arguments, log, environment))
        with _REAPING:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _REAPING:
            return self._process.exitcode

    def wait(self, seconds=PATIENCE):
        eventually(lambda: self.poll() is not None, f"process {self.pid} to end", seconds)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):  # It has only just ended.
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, log, environment):
    with Path(log).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["streamnb", *arguments]
    tripwire.main()
