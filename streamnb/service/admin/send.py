"""Writing events in the native shape, for `send` and `demo`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from streamnb.events.documents import MAX_RECORD_BYTES
from streamnb.files.chunk import Chunk
from streamnb.history.keys import spelling
from streamnb.model.engine import Engine
from streamnb.model.options import Options
from streamnb.service.input.native import NATIVE_HEADERS, NativeEvent, encode_event
from streamnb.service.runtime.topics import prepare_topics, require_partition_by
from streamnb.settings import Settings
from streamnb.transport.outgoing import Outgoing, partition_for
from streamnb.transport.ports import Cluster
from streamnb.transport.records import Partition

_EVENTS_PER_PARTITION = 500


def check_chunks(chunks: Iterable[Chunk], options: Options) -> None:
    """Raise at the first row that is too large, or that the plainest model would refuse."""
    features, formats = options.features, options.time_formats
    plain = Options(density="gaussian", calibrate=False, features=features, time_formats=formats)
    engine = Engine(plain)
    for chunk in chunks:
        _encoded(chunk)
        refused = engine.learn(chunk.features, ["any"] * len(chunk)).items()
        chunk.raise_first({row: why for row, why in refused if why.reason != "no_features"})


def _encoded(chunk: Chunk) -> list[bytes]:
    nothing = [None] * len(chunk)
    parts = chunk.ids, chunk.rows(), chunk.labels or nothing, chunk.weights or nothing
    values = [
        encode_event(NativeEvent(id=id_, features=features, label=label, weight=weight))
        for id_, features, label, weight in zip(*parts, strict=True)
    ]
    for line, value in zip(chunk.lines, values, strict=True):
        if len(value) > MAX_RECORD_BYTES:
            cause = f"an event may have at most {MAX_RECORD_BYTES} bytes, got {len(value)}"
            raise chunk.origin.error(line, cause)
    return values


class Sender:
    """All goes to one partition, to keep its order, but for events that have no history."""

    def __init__(self, cluster: Cluster, settings: Settings, purpose: str) -> None:
        if purpose != "labelled":
            require_partition_by(cluster, settings, "send")
        prepare_topics(cluster, settings, purpose)
        self.topic: str = getattr(settings.topics, purpose)
        self.sent, self._settings, self._purpose = 0, settings, purpose
        self._all = cluster.topics(self.topic)[self.topic].partitions
        is_spread = purpose == "events" and settings.history is None
        self._in_turn = cycle(self._all if is_spread else self._all[:1])
        self._writer = cluster.writer(None)

    def send_chunk(self, chunk: Chunk) -> None:
        """What belongs on this topic of a file's rows, under the keys of `partition_by`."""
        if self._purpose == "labelled":
            return self.send(_encoded(chunk))
        if self._purpose == "labels":
            # The joiner gives the default label by itself. Sent, it would shut out the real one.
            if (rules := self._settings.label_rules).label_order != "arrival":
                chunk = chunk.only(np.array([it != rules.default_label for it in chunk.labels]))
            pairs = zip(chunk.ids, chunk.labels, strict=True)
            values = [encode_event({"id": id_, "label": label}) for id_, label in pairs]
        else:
            values = _encoded(replace(chunk, labels=()))
        if (field := self._settings.partition_by) is None:
            return self.send(values)
        is_id = field == self._settings.mapping.id and field not in chunk.features.columns
        keys = chunk.ids if is_id else [row.get(field) for row in chunk.rows()]
        return self.send(values, [spelling(field, key).encode() for key in keys])

    def send(self, values: Sequence[bytes], keys: Sequence[bytes] = ()) -> None:
        """Returns once the broker has them. With `keys`, each goes to its key's partition."""
        rows: defaultdict[Partition, list[int]] = defaultdict(list)
        for row, key in enumerate(keys):
            rows[self._all[partition_for(key, len(self._all))]].append(row)
        for start in () if keys else range(0, len(values), _EVENTS_PER_PARTITION):
            rows[next(self._in_turn)] += range(len(values))[start : start + _EVENTS_PER_PARTITION]
        for partition, some in rows.items():
            own = [values[n] for n in some], [keys[n] or None for n in some] if keys else None
            self._writer.send(partition, Outgoing.of(*own, [NATIVE_HEADERS] * len(some)))
        self._writer.commit({}, None)
        self.sent += len(values)

    def close(self) -> None:
        self._writer.close()
