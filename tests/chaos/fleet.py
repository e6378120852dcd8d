"""The processes of a fault run."""

import os
import time
from contextlib import ExitStack

from tests.chaos.forks import Forked
from tests.chaos.tripwire import POINTS

_STARTED = (": active", ": standing by", "scorer: assigned")


class Fleet(ExitStack):
    def __init__(self, arguments, environment):
        """`arguments` are those of each role."""
        super().__init__()
        self.members = {role: [] for role in arguments}
        self.failed_starts, self.removed = [], []
        self._arguments, self._environment = arguments, os.environ | environment

    def start(self, role, *flags):
        arguments = *self._arguments[role], *flags
        process = Forked(*arguments, env=self._environment)
        self.members[role].append(self.enter_context(process))

    def started(self, role):
        """The members that are past start-up. None may have ended by itself since then."""
        for process in [each for each in self.members[role] if not each.is_running()]:
            said = process.log.strip()
            assert said.startswith("streamnb: "), f"a {role} ended by itself:\n{said}"
            self.failed_starts.append(said)  # As it should while Kafka cannot be reached.
            self.remove(role, process)
            self.start(role)
        return [each for each in self.members[role] if any(map(each.log.count, _STARTED))]

    def active(self, role):
        """The same, without any whose last word is that it stands by."""
        return [
            each
            for each in self.started(role)
            if each.log.rfind("standing by") <= each.log.rfind(f"{role}: active")
        ]

    def remove(self, role, process):
        self.members[role].remove(process)
        self.removed.append((role, process))
        process.kill()

    def logs(self, *, of_removed=False):
        members = [(role, it) for role, each in self.members.items() for it in each]
        return "\n".join(
            f"--- {role}\n{it.log}" for role, it in self.removed * of_removed + members
        )


def freeze_in_commit(processes, point, seconds=30):
    """The first of them to reach that point of a commit, frozen there. Others may follow it."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for process in processes():
            process.popen.send_signal(POINTS[point])
            time.sleep(0.3)
            if process.is_frozen():
                return process
    raise TimeoutError(f"nothing was committed for {seconds} s")
