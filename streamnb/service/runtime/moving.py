"""Telling an input topic that was made again from one that was moved, when its id is new.

A topic that was made again must be read from its start. A mirrored or restored one holds the same
records, and reading it from its start would count them all twice. So it passes for made again only
if all of its records are younger than the role's state, and the role's other topics are not all
new as well. Otherwise a person must say which it is.
"""

import logging
from collections.abc import Mapping
from contextlib import closing
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from streamnb.errors import ServiceError
from streamnb.service.input.slices import last_record
from streamnb.service.runtime.context import Context
from streamnb.service.runtime.topics import Position
from streamnb.transport.ports import Cluster, Topic
from streamnb.transport.records import Partition

_State = TypeVar("_State", bound=Struct)
log = logging.getLogger(__name__)


def carried_over(
    context: Context,
    state: _State,
    state_topic: str,
    inputs: Mapping[str, Topic],
    others: Mapping[str, Topic],
) -> _State:
    """`state`, with the new ids if its topics have moved. Their keys name its `Position` fields."""
    topics, verdict = {**inputs, **others}, context.settings.on_new_topic_id
    stored: dict[str, Position] = {field: getattr(state, field) for field in topics}
    new = {field for field, topic in topics.items() if not stored[field].is_of(topic)}
    for field in sorted(new & inputs.keys()):
        topic = topics[field]
        name = topic.partitions[0].topic
        if not any(stored[field].offsets):
            continue
        if verdict == "moved":
            log.warning("topic %r has a new id; going on from the same offsets", name)
            return replace(state, **{f: Position(topics[f].id, stored[f].offsets) for f in new})
        if verdict == "stop" and (
            new == topics.keys() or not _is_younger(context.cluster, topic, state_topic)
        ):
            raise ServiceError(
                f"topic {name!r} has a new id, and may hold records that were read already. If it "
                "is a copy with the same offsets, set --on-new-topic-id moved; if all its records "
                "are new, set --on-new-topic-id recreated"
            )
        log.warning("%r is a new topic, so it is read from its start", name)
    return state


def _is_younger(cluster: Cluster, topic: Topic, state_topic: str) -> bool:
    state = Partition(state_topic, 0)
    with closing(cluster.reader()) as reader:
        last = last_record(cluster, reader, state)
    written = int(last.timestamps[0]) if last else 0
    return cluster.offsets_at(topic.partitions, written) == cluster.starts(topic.partitions)
