"""Writing events in the native shape, for `send` and `demo`."""

from collections.abc import Sequence
from itertools import cycle

from streamnb.events.documents import MAX_RECORD_BYTES
from streamnb.files.chunk import Chunk
from streamnb.service.input.native import NativeEvent, encode_event
from streamnb.service.input.reading import NATIVE_HEADERS
from streamnb.service.runtime.topics import prepare_topics
from streamnb.settings import Settings
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Cluster

_EVENTS_PER_PARTITION = 500


def encode_chunk(chunk: Chunk) -> list[bytes]:
    nothing = [None] * len(chunk)
    parts = zip(
        chunk.ids, chunk.rows(), chunk.labels or nothing, chunk.weights or nothing, strict=True
    )
    values = [
        encode_event(NativeEvent(id=id_, features=features, label=label, weight=weight))
        for id_, features, label, weight in parts
    ]
    for line, value in zip(chunk.lines, values, strict=True):
        if len(value) > MAX_RECORD_BYTES:
            raise chunk.origin.error(
                line, f"an event may have at most {MAX_RECORD_BYTES} bytes, got {len(value)}"
            )
    return values


class Sender:
    """Labelled events go to one partition, so that they are learned in order; others to all."""

    def __init__(self, cluster: Cluster, settings: Settings, *, labelled: bool) -> None:
        prepare_topics(cluster, settings, "send_labelled" if labelled else "send_events")
        self.topic = settings.topics.labelled if labelled else settings.topics.events
        self.sent = 0
        partitions = cluster.topics(self.topic)[self.topic].partitions
        self._partitions = cycle(partitions[:1] if labelled else partitions)
        self._writer = cluster.writer(None)

    def send(self, values: Sequence[bytes]) -> None:
        """Returns once the broker has them."""
        for start in range(0, len(values), _EVENTS_PER_PARTITION):
            some = values[start : start + _EVENTS_PER_PARTITION]
            records = Outgoing.of(some, None, [NATIVE_HEADERS] * len(some))
            self._writer.send(next(self._partitions), records)
        self._writer.commit({}, None)
        self.sent += len(values)

    def close(self) -> None:
        self._writer.close()
