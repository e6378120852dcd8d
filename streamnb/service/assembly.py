"""From settings to the loops that `run` starts."""

from collections.abc import Callable

from streamnb.events.avro import AvroParser, parse_without_registry
from streamnb.events.documents import Parse
from streamnb.events.mapping import FieldMap, Mapper
from streamnb.service.input.reading import EventReader
from streamnb.service.input.registry import SchemaRegistry
from streamnb.service.learner.learner import Learner
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.supervisor import Loop
from streamnb.service.scorer.scorer import Scorer
from streamnb.service.versions.model_watcher import ModelWatcher
from streamnb.settings import Registry, Settings
from streamnb.transport.ports import Cluster


def event_reader(settings: Settings, mapping: FieldMap | None = None) -> EventReader:
    parse: Parse = parse_without_registry
    if settings.registry != Registry():
        parse = AvroParser(SchemaRegistry(settings.registry).find).parse
    return EventReader(Mapper(mapping or settings.mapping), parse)


def loops_for(settings: Settings, connect: Callable[[], Cluster], metrics: Metrics) -> list[Loop]:
    """Each loop has its own connection; learner and scorer meet only on the model topic."""
    loops: list[Loop] = []
    if settings.role != "scorer":
        loops.append(Learner(connect(), settings, event_reader(settings), metrics))
    if settings.role != "learner":
        watcher = ModelWatcher(connect(), settings, event_reader(settings), metrics)
        loops += [watcher, Scorer(connect(), settings, watcher, metrics)]
    return loops
