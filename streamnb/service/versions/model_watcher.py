"""Hands on each new model that is fit to serve, from a thread of its own."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from streamnb.errors import SettingsError
from streamnb.model.engine import Engine
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.topics import Watched
from streamnb.service.versions.model_topic import ModelTopic, restored, seed
from streamnb.service.versions.snapshots import Snapshot, unfit_because
from streamnb.transport.ports import Missing, Offsets
from streamnb.transport.records import Partition

_SHORTEST_REST, _LONGEST_REST = 0.2, 2.0
_REST_PER_WORK = 9  # So building tables takes at most a tenth of a core.
_REMINDER_SECONDS = 10.0
log = logging.getLogger(__name__)


class ModelWatcher:
    """A `Loop`. It calls `serve` with a model and its version, and may pass over versions."""

    name = "follower"  # Its label in the metrics.

    def __init__(
        self, context: Context, serve: Callable[[Engine, int], None], role: str = "scorer"
    ) -> None:
        self.committed: Offsets = {}
        self.created = 0.0  # When the version last handed on was published.
        self._cluster, self._settings, _, self._metrics = context
        self._hand_on, self._role, self._is_serving = serve, role, False
        self._source: tuple[Watched, ModelTopic] | None = None
        self._read_to = 0
        self.waiting_for = f"a learner to publish a model on {self._settings.topics.model!r}"
        self._reminder_at = time.monotonic() + 1

    def step(self) -> float:
        started, name = time.monotonic(), self._settings.topics.model
        # A restart for failing its probe would leave a scorer with no model, so it stays healthy.
        if self._source is None:
            with suppress(Missing):
                self._source = Watched(self._cluster, name), ModelTopic(self._cluster, name)
        if self._source is not None:
            self._look(*self._source)
        if not self._is_serving and time.monotonic() > self._reminder_at:
            self._reminder_at = time.monotonic() + _REMINDER_SECONDS
            log.info("%s: waiting for %s", self._role, self.waiting_for)
        rest = _REST_PER_WORK * (time.monotonic() - started) if self._is_serving else 0
        return min(max(rest, _SHORTEST_REST), _LONGEST_REST)

    def reset(self) -> None:
        if self._source is not None:
            self._source[1].close()
        self._source, self._read_to = None, 0

    def finish(self) -> None:
        """It writes nothing."""

    def close(self) -> None:
        self.reset()
        self._cluster.close()

    def _look(self, watched: Watched, topic: ModelTopic) -> None:
        watched.check_now_and_then()
        end = topic.end()
        if end < self._read_to:  # It was made again, on a broker that has no topic ids to say so.
            self._read_to = 0
        if end != self._read_to and (snapshot := topic.newest(after=self._read_to)):
            self._consider(snapshot)
            end = max(end, snapshot.offset + 1)
        elif not self._is_serving and not self.committed and self._settings.role == "scorer":
            self._consider_file()
        self._read_to = end

    def _consider(self, snapshot: Snapshot) -> None:
        manifest = snapshot.manifest
        self.committed = {Partition(self._settings.topics.model, 0): snapshot.offset}
        if reason := manifest.unfit_because(self._settings.min_labels):
            self.waiting_for = f"a model that is fit to serve: {reason}"
        elif not manifest.progress.caught_up:
            self.waiting_for = f"the learner to read its backlog; it has {manifest.events} events"
        else:
            self._serve(restored(snapshot, self._settings), manifest.version, manifest.created)

    def _consider_file(self) -> None:
        if (engine := seed(self._settings)) is not None:
            if reason := unfit_because(
                engine.class_counts, engine.events, self._settings.min_labels
            ):
                raise SettingsError(f"{self._settings.model} is not fit to serve: {reason}")
            self._serve(engine, 0, time.time())

    def _serve(self, engine: Engine, version: int, created: float) -> None:
        self.created = created
        self._hand_on(engine, version)
        if not self._is_serving:
            log.info("%s: serving version %d", self._role, version)
        self._is_serving = True
        self._metrics.set_model(self._role, version, created)
        self._metrics.ready(self._role)
