"""The time, as a value that is handed to whatever needs it, so that a test can move it."""

import math
import time


class Clock:
    now = staticmethod(time.time)
    monotonic = staticmethod(time.monotonic)


class Timer:
    """Limits how often something is done. It is due at once, unless it is restarted first."""

    def __init__(self, clock: Clock, seconds: float) -> None:
        self._clock, self._seconds, self._due = clock, seconds, -math.inf

    def restart(self) -> None:
        self._due = self._clock.monotonic() + self._seconds

    def is_due(self) -> bool:
        return self._clock.monotonic() >= self._due

    def fires(self) -> bool:
        """Whether it is due. If it is, the next period begins."""
        if is_due := self.is_due():
            self.restart()
        return is_due
