"""The enriched copies as a source of events, for scorers and the joiner.

Each copy carries the offset and the timestamp of its event in headers, and lies in the partition of
the same number. So a role keeps one place in the stream, in the events topic's offsets, whether it
reads events or their copies. That is why a [history] table can come or go with no event scored or
learned twice, even while some scorers have it and others do not.
"""

import logging
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamnb.events.mapping import FieldMap, Mapper, escaped
from streamnb.jit import Bytes, Ints
from streamnb.service.clock import Timer
from streamnb.service.enrich.checkpoints import HistoryCheckpoint
from streamnb.service.input.slices import Log
from streamnb.service.runtime.changelog import Changelog
from streamnb.service.runtime.context import Context, EventSource
from streamnb.transport.outgoing import Headers
from streamnb.transport.ports import Offsets, Reader
from streamnb.transport.records import OFFSET, TIMESTAMP, Partition, Records

SOURCE_HEADER, TIME_HEADER = b"streamnb.source", b"streamnb.time"
_DIGITS = 16  # Hexadecimal.
_LOOK_SECONDS, _FIRST_STRIDE = 0.5, 1024
log = logging.getLogger(__name__)


def events_for(context: Context) -> EventSource:
    return EventSource(context) if context.settings.history is None else _Copies(context)


def replayed_copies(events: Records) -> list[int]:
    """The rows that are a scorer's dead letters, sent again. Those have their features already."""
    return [*events.find_header(SOURCE_HEADER)[:, 1].nonzero()[0].tolist()]


def header_values(numbers: Ints) -> Bytes:
    digits = numbers.astype(">i8").tobytes().hex().encode()
    return np.frombuffer(digits, np.uint8).reshape(-1, _DIGITS)


def _numbers_in(copies: Records, header: bytes, otherwise: Ints | int) -> Ints:
    size = len(Headers.of([(header, bytes(_DIGITS))]).encoded)
    starts, sizes = copies.find_header(header).T
    found, has_it = np.full(len(copies), otherwise), sizes == size
    digits = copies.spans(starts[has_it] + size - _DIGITS, _DIGITS).tobytes()
    with suppress(ValueError):
        found[has_it] = np.frombuffer(bytes.fromhex(digits.decode()), ">i8")
    return found


class _Progress(NamedTuple):
    """How far the enricher is with one partition. `HistoryCheckpoint` explains the offsets."""

    copies: Log
    enriched: int
    first: int
    copied: int
    events: int

    def locate(self, wanted: int) -> int:
        """Where to read copies from, so as to miss none of the events from `wanted` on.

        It goes back from the end in growing strides, as a role is seldom far behind, then bisects.
        """
        low, high = max(self.copies.start(), self.enriched), self.copies.end()
        stride = _FIRST_STRIDE
        while wanted > self.first and high - low > _FIRST_STRIDE:
            middle = max(high - stride, (low + high) // 2)
            found, stride = self.next_copies(middle, high), 8 * stride
            if found is None or found[1][0] > wanted:
                high = middle
            elif found[1][-1] >= wanted:
                return int(found[0][found[1].searchsorted(wanted)])
            else:
                low = int(found[0][-1]) + 1
        return low

    def next_copies(self, start: int, end: int) -> tuple[Ints, Ints] | None:
        """The offsets of one fetch's copies, and those of their events."""
        for records in self.copies.scan(start, end):
            if (is_copy := (found := _numbers_in(records, SOURCE_HEADER, -1)) >= 0).any():
                return records.offsets[is_copy], found[is_copy]
        return None


def _progress(
    context: Context, probe: Reader, wanted: set[Partition]
) -> dict[Partition, _Progress]:
    """Of those partitions that the enricher has begun on, as the topics are now."""
    cluster, names, found = context.cluster, context.names, {}
    topics = cluster.topics(names.events, names.enriched, names.history)
    tasks = topics[names.history].partitions
    for task in (it for it in tasks if len(tasks) == 1 or (names.events, it.number) in wanted):
        if not (last := Changelog(cluster, probe, task, HistoryCheckpoint).checkpoint()):
            continue
        events = topics[names.events].of_task(task.number, last.tasks)
        begins = last.enriched.within(topics[names.enriched].of_task(task.number, last.tasks))
        places = last.first, last.copied, last.events
        if begins and not context.was_deleted("enricher", events):
            for each in last.events.within(events).keys() & wanted:
                copies = Log(cluster, Partition(names.enriched, each.number), probe)
                offsets = [it.within(events).get(each, 0) for it in places]
                found[each] = _Progress(copies, begins.get(copies.partition, 0), *offsets)
    return found


class _Copies(EventSource):
    def __init__(self, context: Context) -> None:
        # Copies have the native shape, with what is passed through in `fields`.
        fields = {name: f"fields.{escaped(name)}" for name in context.settings.mapping.passthrough}
        self.event_reader = context.reader.with_mapper(Mapper(FieldMap(passthrough=fields)))
        self.context, self._say = context, Timer(context.clock, 60.0)

    def bounds(self, partitions: Collection[Partition]) -> tuple[Offsets, Offsets]:
        """An event can be read for as long as its copy is kept."""
        starts, origins = super().bounds(partitions)
        with closing(self.context.cluster.reader()) as probe:
            for each, progress in _progress(self.context, probe, set(partitions)).items():
                starts[each] = progress.first
                if (start := progress.copies.start()) > progress.enriched:
                    found = progress.next_copies(start, progress.copies.end())
                    starts[each] = int(found[1][0]) if found else progress.copied
                origins[each] = max(progress.first, min(origins[each], starts[each]))
        return starts, origins

    def has_begun(self) -> bool:
        tasks = self.context.partitions_of(self.context.names.history)
        if not (is_settled := all(self.context.cluster.ends(tasks).values())) and self._say.fires():
            log.info("waiting for an enricher to start")
        return is_settled

    def open(self) -> Reader:
        return _CopyReader(self.context)


class _CopyReader:
    """A `Reader` that gives each copy its event's partition, offset and timestamp."""

    def __init__(self, context: Context) -> None:
        self._context, self._names = context, context.names
        self._reader, self._probe = context.cluster.reader(), context.cluster.reader()
        self._held: Collection[Partition] = ()
        self.seek({})

    def seek(self, positions: Offsets) -> None:
        self._positions = {p: at for p, at in positions.items() if p.topic == self._names.events}
        # What is really fetched, and from where. Copies join it once their place is found.
        self._places = {p: at for p, at in positions.items() if p.topic != self._names.events}
        self._looked, self._ends = Offsets(), Offsets()
        self._look_timer = Timer(self._context.clock, _LOOK_SECONDS)
        self._move()

    def hold(self, partitions: Collection[Partition]) -> None:
        self._held = partitions
        self._reader.hold(self._places.keys() & map(self._beside, partitions))

    def poll(self, timeout: float) -> list[Records]:
        polled = self._look() if self._positions and self._look_timer.fires() else []
        for records in self._reader.poll(0 if polled else timeout):
            self._places[records.partition] = records.next_offset
            is_copies = records.partition.topic == self._names.enriched
            polled.append(self._as_events(records) if is_copies else records)
        return polled

    def ends(self) -> Offsets:
        others = {
            p: end for p, end in self._reader.ends().items() if p.topic != self._names.enriched
        }
        return others | {each: max(end, self._positions[each]) for each, end in self._ends.items()}

    def close(self) -> None:
        self._reader.close()
        self._probe.close()

    def _beside(self, partition: Partition) -> Partition:
        is_events = partition.topic == self._names.events
        return Partition(self._names.enriched, partition.number) if is_events else partition

    def _move(self) -> None:
        self._reader.seek(self._places)
        self.hold(self._held)

    def _look(self) -> list[Records]:
        """Find the places to read from, and pass over markers and events that have no copy."""
        positions, self._ends = self._positions, self._context.cluster.ends(self._positions)
        lost = {each for each in positions if self._beside(each) not in self._places}
        stuck = {p for p, at in positions.items() if self._looked.get(p) == at < self._ends[p]}
        self._looked, passed = dict(positions), []
        found = _progress(self._context, self._probe, lost | stuck) if lost or stuck else {}
        for each, progress in found.items():
            if each in lost:
                self._places[progress.copies.partition] = progress.locate(positions[each])
            if progress.copied <= positions[each] < progress.events:
                positions[each] = progress.events
                passed.append(Records.none(each, progress.events))
        if lost & found.keys():
            self._move()
        return passed

    def _as_events(self, copies: Records) -> Records:
        partition = Partition(self._names.events, copies.partition.number)
        found = _numbers_in(copies, SOURCE_HEADER, -1)
        if (found < 0).any() or copies.unreadable:
            log.warning("%s: skipping records that are not the enricher's", copies.partition)
        # An enricher that has lost its state copies events again.
        before = np.maximum.accumulate(np.concatenate([[self._positions[partition] - 1], found]))
        is_new = found > before[:-1]
        table = copies.table[is_new]
        table[:, OFFSET] = found[is_new]
        table[:, TIMESTAMP] = _numbers_in(copies, TIME_HEADER, copies.timestamps)[is_new]
        self._positions[partition] = end = int(before[-1]) + 1
        return replace(copies, partition=partition, table=table, next_offset=end, unreadable={})
