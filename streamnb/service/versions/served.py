"""Following the model topic: for the newest job, and for each model that is fit to serve."""

import logging
import time
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from streamnb.errors import ServiceError, SettingsError
from streamnb.events.posteriors import PosteriorWriter
from streamnb.model.engine import Engine
from streamnb.model.health import usual_presence
from streamnb.model.scoring.exact import Predictor
from streamnb.model.scoring.novelty import Novelty
from streamnb.service.clock import Timer
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.metrics import Gauges
from streamnb.service.runtime.supervisor import Follower
from streamnb.service.versions.model_topic import ModelTopic
from streamnb.service.versions.snapshots import Manifest, Past, Progress, unfit_because
from streamnb.service.versions.starting import agreeing, seed
from streamnb.settings import Settings
from streamnb.transport.ports import Interrupted, Reader, Topic

_JOB_REST, _DENIED_REST, _SHORTEST_REST, _LONGEST_REST = 0.5, 30.0, 0.2, 2.0
_REST_PER_WORK = 9  # So building tables takes at most a tenth of a core.
_REMINDER_SECONDS = 10.0
log = logging.getLogger(__name__)


class Served:
    """An unchanging predictor and its writer, built ahead so that no event waits for them."""

    def __init__(self, engine: Engine, version: int, created: float, settings: Settings) -> None:
        self.version, self.created, self.settings = version, created, settings
        self.presence = usual_presence(engine, filter(settings.needs_a_past, engine.features))
        whole = engine.predictor(exact=settings.exact)
        novelty = engine.novelty() if settings.novelty else None
        self.predictor, self.features = whole, whole.features
        self.writer = PosteriorWriter(whole, version, settings.explain, novelty)
        self.view = lru_cache(4)(partial(_view, whole, version, settings.explain, novelty))
        if novelty:  # Its first call measures the recent events.
            novelty(np.zeros((1, len(whole.features))))

    def age(self) -> float:
        return max(time.time() - self.created, 0.0)


def _view(
    whole: Predictor, version: int, explain: int, novelty: Novelty | None, names: tuple[str, ...]
) -> tuple[Predictor, PosteriorWriter, set[str]]:
    """The model for some of its features, and the names of the others."""
    present = set(names)
    predictor = whole.narrowed(np.flatnonzero([name in present for name in whole.features]))
    measure = (lambda rows: novelty(predictor.widened(rows))) if novelty else None
    writer = PosteriorWriter(predictor, version, explain, measure)
    return predictor, writer, set(whole.features).difference(predictor.features)


class JobWatcher(Follower):
    """Keeps `settings` and `past` up to date. `settings` is a new object when either changes."""

    name = "follower"  # Its label in the metrics.
    progress: Progress | None = None  # That of the newest version, once one has been read.

    def __init__(self, context: Context, past: Past | None = None) -> None:
        super().__init__(context)
        self.topic, self.settings, self.past = context.names.model, context.settings, past

    def step(self) -> float:
        """An enricher or a joiner may be denied the topic, or be unable to run its job."""
        try:
            return super().step()
        except (ServiceError, SettingsError) as error:
            if isinstance(error, Interrupted):
                raise
            log.warning("the model's job cannot be followed, so this one stays: %s", error)
            return _DENIED_REST

    def open(self, topic: Topic, reader: Reader) -> None:
        self._source, self._read_to = ModelTopic(self.context.cluster, self.topic, reader), 0

    def follow(self) -> float:
        if (end := self._source.end()) != self._read_to:
            # An end that goes back is of a new topic, on a broker that has no topic ids to say so.
            self._read_to = max(end, self._read(after=self._read_to * (self._read_to < end)))
        return _JOB_REST

    def _read(self, after: int) -> int:
        """Take in the newest version. May return an offset up to which all is then read."""
        if snapshot := self._source.newest(after=after, with_model=False):
            self._note(snapshot.manifest)
        return 0

    def _note(self, manifest: Manifest) -> None:
        self.progress = manifest.progress
        settings = self.settings.under(manifest.job, manifest.features)
        if (settings.stored(), manifest.progress.past) != (self.settings.stored(), self.past):
            self.past = manifest.progress.past  # First, so that whoever sees the settings has it.
            self.settings = settings


class ModelWatcher(JobWatcher):
    """It may pass over versions. Each becomes `served` once `prepare` has returned True for it."""

    prepare: Callable[[Served], bool] | None = None
    _next: Served | None = None

    def __init__(self, context: Context, role: str, past: Past | None = None) -> None:
        super().__init__(context, past)
        self.served: Served | None = None
        self.waiting_for = f"a learner to publish a model on {self.topic!r}"
        self._role, self._reminder = role, Timer(context.clock, _REMINDER_SECONDS)
        context.metrics.sources.append(self._gauges)

    def step(self) -> float:
        rest = Follower.step(self)
        if self.served is None and self._reminder.fires():
            log.info("%s: waiting for %s", self._role, self.waiting_for)
        if self._next and self._reminder.fires():
            log.warning("%s: version %d waits for its history", self._role, self._next.version)
        return rest

    def follow(self) -> float:
        settings, started = self.context.settings, self.context.clock.monotonic()
        super().follow()
        self._take_up()
        is_alone = settings.role == "scorer" and not (self.served or self.committed)
        if is_alone and (engine := seed(settings)):
            if reason := unfit_because(engine, settings.min_labels):
                raise SettingsError(f"{settings.model} is not fit to serve: {reason}")
            self._serve(engine, 0, self.context.clock.now())
        rest = _REST_PER_WORK * (self.context.clock.monotonic() - started) if self.served else 0
        return min(max(rest, _SHORTEST_REST), _LONGEST_REST)

    def _read(self, after: int) -> int:
        if not (found := self._source.load(after)):
            return 0
        ((manifest, offset, _), engine), settings = found, self.context.settings
        self.committed = {self._source.partition: offset}
        if self.served and manifest.version < self.served.version:
            if self._reminder.fires():
                message = "%s: keeping version %d, since the topic has gone back to version %d"
                log.error(message, self._role, self.served.version, manifest.version)
            return offset + 1
        self._note(manifest)
        if reason := unfit_because(manifest, settings.min_labels):
            self.waiting_for = f"a model that is fit to serve: {reason}"
        elif not manifest.progress.caught_up:
            self.waiting_for = f"the learner to read its backlog; it has {manifest.events} events"
        else:
            self._serve(agreeing(engine, settings, manifest), manifest.version, manifest.created)
        return offset + 1

    def _serve(self, engine: Engine, version: int, created: float) -> None:
        self._next = Served(engine, version, created, self.settings)
        self._take_up()

    def _take_up(self) -> None:
        if (served := self._next) and (self.prepare is None or self.prepare(served)):
            if self.served is None:
                log.info("%s: serving version %d", self._role, served.version)
            self.served, self._next, self.context.metrics.ready[self._role] = served, None, True

    def _gauges(self) -> Gauges:
        if served := self.served:
            yield "model_version", served.version, self._role
            yield "model_age_seconds", served.age(), self._role
