"""From settings to the loops that `run` and `join` start."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from streamnb.events.framed import FramedParser, parse_without_registry
from streamnb.events.mapping import FieldMap, Mapper
from streamnb.service.enrich.enricher import Enricher
from streamnb.service.enrich.view import downstream
from streamnb.service.input.reading import EventReader
from streamnb.service.input.registry import SchemaRegistry
from streamnb.service.join.joiner import Joiner
from streamnb.service.learner.learner import Learner
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.supervisor import Loop
from streamnb.service.scorer.scorer import Scorer
from streamnb.service.versions.model_watcher import ModelWatcher
from streamnb.settings import Registry, Role, Settings
from streamnb.transport.ports import Cluster, Unavailable

_Role = TypeVar("_Role")
_PAUSE_SECONDS = 1.0
log = logging.getLogger(__name__)


def event_reader(settings: Settings, mapping: FieldMap | None = None) -> EventReader:
    mapper = Mapper(mapping or settings.mapping)
    if settings.registry == Registry():
        return EventReader(mapper, parse_without_registry)
    parser = FramedParser(SchemaRegistry(settings.registry).find)
    return EventReader(mapper, parser.parse, parser.as_json)


def loops_for(
    settings: Settings, connect: Callable[[], Cluster], metrics: Metrics, role: Role | None = None
) -> list[Loop]:
    """The loops of `role`, or else of `settings.role`. They meet only on topics."""

    def context() -> Context:
        return Context(connect(), settings, event_reader(settings), metrics)

    def after_enricher() -> Context:
        cluster, own = downstream(connect(), settings)
        return Context(cluster, own, event_reader(own), metrics)

    chosen = role or settings.role
    loops: list[Loop] = [_started(Joiner, after_enricher())] if chosen == "joiner" else []
    if chosen == "enricher" or (chosen == "both" and settings.history):
        loops.append(_started(Enricher, context()))
    if chosen in ("learner", "both"):
        loops.append(_started(Learner, context()))
    if chosen in ("scorer", "both"):
        scorer = _started(Scorer, after_enricher())
        loops += [ModelWatcher(context(), scorer.serve), scorer]
    return loops


def _started(role: Callable[[Context], _Role], context: Context) -> _Role:
    """The cluster has answered once, so its address is right, and a failover is waited out."""
    while True:
        try:
            return role(context)
        except Unavailable as error:
            log.warning("%s; trying again", error)
            time.sleep(_PAUSE_SECONDS)
