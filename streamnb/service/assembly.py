"""From settings to the loops that `run` starts."""

from collections.abc import Callable

from streamnb.events.avro import AvroParser, parse_without_registry
from streamnb.events.documents import Parse
from streamnb.events.mapping import FieldMap, Mapper
from streamnb.service.follower import Follower
from streamnb.service.learner import Learner
from streamnb.service.metrics import Metrics
from streamnb.service.reading import EventReader
from streamnb.service.registry import SchemaRegistry
from streamnb.service.scorer import Scorer
from streamnb.service.settings import Registry, Settings
from streamnb.service.supervisor import Loop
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
        follower = Follower(connect(), settings, event_reader(settings), metrics)
        loops += [follower, Scorer(connect(), settings, follower, metrics)]
    return loops
