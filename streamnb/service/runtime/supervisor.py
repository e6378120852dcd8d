"""Runs loops, each on its own thread, with the one path of recovery.

A loop whose step is interrupted has dropped its uncommitted work, and its next step starts again
from what is committed. It keeps its place in the group, or each recovery would set off a rebalance.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from threading import Event, Thread
from typing import Self

from streamnb.errors import ServiceError
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.topics import Watched
from streamnb.transport.ports import Interrupted, Missing, Offsets, Reader, Topic, Unavailable

_MOST_FAILURES, _FORGIVEN_SECONDS = 10, 60.0
_FIRST_PAUSE, _LONGEST_PAUSE, _MISSING_PAUSE = 0.05, 1.0, 0.2
log = logging.getLogger(__name__)


class Loop(ABC):
    name: str

    def __init__(self, context: Context) -> None:
        self.context, self.committed, self.resources = context, Offsets(), ExitStack()

    @abstractmethod
    def step(self) -> float | None:
        """Do a bounded amount of work. Returns the seconds to rest before the next step.

        None means that it is held up, as by a rebalance, so the step is no sign of health.
        """

    def finish(self) -> None:  # noqa: B027
        """Commit what is done."""

    def close(self) -> None:
        self.resources.close()
        self.context.cluster.close()


class Follower(Loop):
    """Keeps up with a state `topic`, as a task does that never leaves RESTORING.

    It joins no group and writes nothing. What it has read outlasts any error.
    """

    topic: str
    _watch: Watched | None = None

    @abstractmethod
    def open(self, topic: Topic, reader: Reader) -> None:
        """Start on the topic as it is now."""

    @abstractmethod
    def follow(self) -> float:
        """Read on. Returns the seconds to rest."""

    def step(self) -> float:
        try:
            if self._watch is None:
                self._watch = Watched(self.context.cluster, self.context.clock, [self.topic])
                reader = self.resources.enter_context(closing(self.context.cluster.reader()))
                self.open(self._watch.topics[self.topic], reader)
            self._watch.check_now_and_then()
            return self.follow()
        except Interrupted as error:
            was_open, self._watch = self._watch is not None, None
            self.resources.close()
            # It stays healthy without its topic, since a restart would lose what it has read.
            if was_open or not isinstance(error, Missing):
                raise
            return _MISSING_PAUSE


class Service:
    """A context manager. The first loop to fail stops them all, and leaving raises its error."""

    def __init__(self, loops: Sequence[Loop], metrics: Metrics) -> None:
        self.stopping, self._metrics, self._errors = Event(), metrics, list[Exception]()
        self._threads = [Thread(None, self._run, it.name, [it], daemon=True) for it in loops]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _run(self, loop: Loop) -> None:
        try:
            self._supervise(loop)
            with suppress(Interrupted):  # What was not committed is left to the next owner.
                loop.finish()
        except Exception as error:
            self._errors.append(error)
        finally:
            self.stopping.set()
            loop.close()

    def _supervise(self, loop: Loop) -> None:
        progress, now = self._metrics.progress, self._metrics.clock.monotonic
        failures, rest, pause, progress[loop.name] = _Failures(), 0.0, _FIRST_PAUSE, now()
        while not self.stopping.wait(rest):
            try:
                if (wanted := loop.step()) is not None:
                    progress[loop.name] = now()
                rest, pause = wanted or 0.0, _FIRST_PAUSE
            except Interrupted as error:
                self._metrics.interruptions.labels(loop.name).inc()
                failures.note(loop, error, now())
                rest, pause = pause, min(2 * pause, _LONGEST_PAUSE)


class _Failures:
    """Tells bad luck from a failure that will repeat for ever."""

    _place, _count, _counted_at, _said, _said_at = "", 0, 0.0, "", 0.0

    def note(self, loop: Loop, error: Interrupted, now: float) -> None:
        place = ", ".join(f"{partition}:{at}" for partition, at in sorted(loop.committed.items()))
        if not isinstance(error, Unavailable):
            is_again = place == self._place and now - self._counted_at < _FORGIVEN_SECONDS
            self._place, self._count, self._counted_at = place, self._count * is_again + 1, now
            if self._count >= _MOST_FAILURES:
                how = f"{self._count} times in a row at {place or 'the start'}"
                raise ServiceError(f"the {loop.name} failed {how}: {error}")
        if str(error) != self._said or now - self._said_at > _FORGIVEN_SECONDS:
            self._said, self._said_at = str(error), now
            log.warning("%s: %s; starting again from what is committed", loop.name, error)
