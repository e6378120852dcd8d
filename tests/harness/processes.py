"""Real `streamnb` processes, and waiting for things with a deadline."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

STREAMNB = (sys.executable, "-m", "streamnb")
PATIENCE = 120  # Long enough to compile every kernel on a busy machine.


def eventually(check, what="the condition", seconds=PATIENCE):
    """The first truthy result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return result


def streamnb(*arguments, **options):
    """Run a command to its end."""
    command = [*STREAMNB, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


class Process:
    """A command in the background, with all that it prints in one log."""

    def __init__(self, *arguments, **options):
        descriptor, path = tempfile.mkstemp(prefix="streamnb-", suffix=".log")
        self._log = Path(path)
        os.close(descriptor)
        self.popen = self.start([*map(str, arguments)], self._log, **options)

    def start(self, arguments, log, program=STREAMNB, **options):
        with log.open("ab") as file:
            return subprocess.Popen([*program, *arguments], stdout=file, stderr=file, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.unlink(missing_ok=True)

    @property
    def log(self):
        return self._log.read_text()

    def is_running(self):
        return self.popen.poll() is None

    def wait_for(self, text, times=1, seconds=PATIENCE):
        eventually(lambda: self.log.count(text) >= times or not self.is_running(), text, seconds)
        assert self.log.count(text) >= times, f"it ended without saying {text!r}:\n{self.log}"

    def wait(self, seconds=PATIENCE):
        return self.popen.wait(seconds)

    def stop(self):
        """SIGTERM. Returns the exit code."""
        self.popen.terminate()
        return self.wait()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def freeze(self):
        self.popen.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.popen.send_signal(signal.SIGCONT)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def http_get(address, path):
    """The status and the body; status 0 while nothing listens."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{address}{path}", timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except urllib.error.URLError:
        return 0, ""


def samples(address):
    families = text_string_to_metric_families(http_get(address, "/metrics")[1])
    return [sample for family in families for sample in family.samples]


def metric(address, name, **labels):
    """The sum of the matching series, or None if there is none."""
    values = [
        sample.value
        for sample in samples(address)
        if sample.name == f"streamnb_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None
