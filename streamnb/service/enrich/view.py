"""The enriched topic, shown to scorers and the joiner under the events topic's name and offsets.

Each copy carries the offset of its event in a header, and lies in the partition of the same number.
So a role keeps one place in the stream, in the events topic's offsets, whether it reads events or
their copies. That is why a [history] table can come or go with no event scored or learned twice,
even while some scorers have it and others do not: they share out the same partitions in one group.
"""

import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import msgspec
import numpy as np

from streamnb._jit import Bytes, Ints
from streamnb.service.enrich import checkpoints
from streamnb.service.enrich.checkpoints import Checkpoint
from streamnb.service.input.slices import scan
from streamnb.settings import Settings
from streamnb.transport.outgoing import Headers
from streamnb.transport.ports import Cluster, Member, Offsets, Reader, Topic, Unavailable
from streamnb.transport.records import OFFSET, Partition, Records

SOURCE_HEADER = b"streamnb.source"
_DIGITS = 16  # Hexadecimal.
_HEADER_SIZE = len(Headers.of([(SOURCE_HEADER, bytes(_DIGITS))]).encoded)
_LOOK_SECONDS = 0.5
_FIRST_STRIDE = 1024
log = logging.getLogger(__name__)


def source_values(offsets: Ints) -> Bytes:
    digits = offsets.astype(">i8").tobytes().hex().encode()
    return np.frombuffer(digits, np.uint8).reshape(-1, _DIGITS)


def sources(copies: Records) -> Ints:
    """Each copy's offset in the events topic; -1 for a record that the enricher did not write."""
    starts, sizes = copies.find_header(SOURCE_HEADER).T
    found, is_copy = np.full(len(copies), -1), sizes == _HEADER_SIZE
    digits = copies.spans(starts[is_copy] + _HEADER_SIZE - _DIGITS, _DIGITS).tobytes()
    with suppress(ValueError):
        found[is_copy] = np.frombuffer(bytes.fromhex(digits.decode()), ">i8")
    return found


def downstream(cluster: Cluster, settings: Settings) -> tuple[Cluster, Settings]:
    """What a scorer or the joiner works with. Copies have the native shape, with `fields`."""
    if settings.history is None:
        return cluster, settings
    own = settings.mapping
    fields = {name: "fields." + _escaped(name) for name in own.passthrough}
    mapping = type(own)(passthrough=fields, aliases=own.aliases, labels=own.labels)
    return cast(Cluster, _View(cluster, settings)), msgspec.structs.replace(
        settings, mapping=mapping
    )


class _View:
    """A `Cluster`."""

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self.cluster, self.names = cluster, settings.topics
        self._probe: Reader | None = None
        self._enriched_id: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cluster, name)

    def topics(self, *names: str) -> dict[str, Topic]:
        """A role checks its topics before each commit, and so checks the enriched one too."""
        if self._enriched_id is None:
            return self.cluster.topics(*names)
        topics = self.cluster.topics(*{*names, self.names.enriched})
        if topics[self.names.enriched].id != self._enriched_id:
            self._enriched_id = None
            raise Unavailable(f"topic {self.names.enriched!r} was deleted and made again")
        return {name: topics[name] for name in names}

    def starts(self, partitions: Collection[Partition]) -> Offsets:
        """An event is as good as deleted once its copy is."""
        starts = self.cluster.starts(partitions)
        viewed = [each for each in partitions if each.topic == self.names.events]
        if viewed and (checkpoint := self.checkpoint()):
            kept = self.cluster.starts(copies := [*map(self.beside, viewed)])
            ends = self.cluster.ends(copies)
            for each, beside in zip(viewed, copies, strict=True):
                first = _at(checkpoint.first.offsets, each)
                if kept[beside] > _at(checkpoint.enriched.offsets, each):
                    found = self._first_copies(beside, kept[beside], ends[beside])
                    first = int(found[1][0]) if found else _at(checkpoint.copied.offsets, each)
                starts[each] = max(starts[each], first)
        return starts

    def reader(self) -> Reader:
        return _Reader(self)

    def member(self, group: str, topic: str) -> Member:
        member = self.cluster.member(group, topic)
        return cast(Member, _Member(self, member)) if topic == self.names.events else member

    def close(self) -> None:
        if self._probe is not None:
            self._probe.close()
        self.cluster.close()

    def beside(self, partition: Partition) -> Partition:
        is_viewed = partition.topic == self.names.events
        return Partition(self.names.enriched, partition.number) if is_viewed else partition

    def checkpoint(self) -> Checkpoint | None:
        """None until the enricher has begun on the topics as they are now."""
        topics = self.cluster.topics(self.names.events, self.names.enriched)
        events, enriched = topics[self.names.events], topics[self.names.enriched]
        self._enriched_id = self._enriched_id or enriched.id
        found = checkpoints.newest(self.cluster, self._open_probe(), self.names.history)
        is_whole = len(found.events.within(events)) == len(events.partitions)
        return found if is_whole and found.enriched.within(enriched) else None

    def locate(self, positions: Offsets, checkpoint: Checkpoint) -> Offsets:
        """Where to read copies from, so as to miss none of the events from `positions` on."""
        copies = [*map(self.beside, positions)]
        starts, ends = self.cluster.starts(copies), self.cluster.ends(copies)
        places = {}
        for beside, (partition, wanted) in zip(copies, positions.items(), strict=True):
            low = max(starts[beside], _at(checkpoint.enriched.offsets, partition))
            is_first = wanted <= _at(checkpoint.first.offsets, partition)
            places[beside] = low if is_first else self._search(beside, wanted, low, ends[beside])
        return places

    def _search(self, partition: Partition, wanted: int, low: int, high: int) -> int:
        """Back from the end in growing strides, as a role is seldom far behind; then by halves."""
        stride = _FIRST_STRIDE
        while high - low > _FIRST_STRIDE:
            middle = max(high - stride, (low + high) // 2)
            found, stride = self._first_copies(partition, middle, high), 8 * stride
            if found is None or found[1][0] > wanted:
                high = middle
            elif found[1][-1] >= wanted:
                return int(found[0][found[1].searchsorted(wanted)])
            else:
                low = int(found[0][-1]) + 1
        return low

    def _first_copies(self, partition: Partition, start: int, end: int) -> tuple[Ints, Ints] | None:
        """The offsets and sources of one fetch."""
        for copies in scan(self._open_probe(), {partition: start}, {partition: end}):
            if (is_copy := (found := sources(copies)) >= 0).any():
                return copies.offsets[is_copy], found[is_copy]
        return None

    def _open_probe(self) -> Reader:
        self._probe = self._probe or self.cluster.reader()
        return self._probe


class _Reader:
    """Partitions of other topics are read as they are."""

    def __init__(self, view: _View) -> None:
        self._view, self._reader = view, view.cluster.reader()
        self._positions: Offsets = {}
        self._held: Collection[Partition] = ()
        self._is_placed = False
        self._ends: Offsets = {}
        self._looked_at, self._looked = 0.0, self._positions

    def seek(self, positions: Offsets) -> None:
        self._positions, self._ends = dict(positions), {}
        self._is_placed, self._looked_at, self._looked = False, 0.0, {}

    def hold(self, partitions: Collection[Partition]) -> None:
        self._held = partitions
        if self._is_placed:
            self._reader.hold([*map(self._view.beside, partitions)])

    def poll(self, timeout: float) -> list[Records]:
        polled = self._look() if time.monotonic() >= self._looked_at + _LOOK_SECONDS else []
        if not self._is_placed:
            time.sleep(timeout)
            return []
        for records in self._reader.poll(0 if polled else timeout):
            is_copies = records.partition.topic == self._view.names.enriched
            polled.append(self._as_events(records) if is_copies else records)
        return polled

    def ends(self) -> Offsets:
        ends = self._reader.ends() if self._is_placed else {}
        others = {each: end for each, end in ends.items() if each in self._positions}
        return others | {each: max(end, self._positions[each]) for each, end in self._ends.items()}

    def close(self) -> None:
        self._reader.close()

    def _look(self) -> list[Records]:
        """Find the place to read from, or pass over markers and events that have no copy."""
        view, self._looked_at = self._view, time.monotonic()
        viewed = {p: at for p, at in self._positions.items() if p.topic == view.names.events}
        self._ends = view.cluster.ends(viewed) if viewed else {}
        stuck = [p for p, at in viewed.items() if self._looked.get(p) == at < self._ends[p]]
        self._looked = viewed
        checkpoint = view.checkpoint() if stuck or (viewed and not self._is_placed) else None
        if not self._is_placed and self._positions and (checkpoint or not viewed):
            others = {p: at for p, at in self._positions.items() if p not in viewed}
            self._reader.seek(others | (view.locate(viewed, checkpoint) if checkpoint else {}))
            self._is_placed = True
            self.hold(self._held)
        passed = []
        for each in stuck if checkpoint else ():
            assert checkpoint is not None
            read_to = _at(checkpoint.events.offsets, each)
            if _at(checkpoint.copied.offsets, each) <= viewed[each] < read_to:
                self._positions[each] = read_to
                passed.append(Records.none(each, read_to))
        return passed

    def _as_events(self, copies: Records) -> Records:
        partition = Partition(self._view.names.events, copies.partition.number)
        found = sources(copies)
        if (found < 0).any() or copies.unreadable:
            log.warning(
                "%s has records that are not the enricher's; they are skipped", copies.partition
            )
        # An enricher that has lost its state copies events again.
        before = np.maximum.accumulate(np.concatenate([[self._positions[partition] - 1], found]))
        is_new = found > before[:-1]
        table = copies.table[is_new]
        table[:, OFFSET] = found[is_new]
        self._positions[partition] = end = int(before[-1]) + 1
        return replace(copies, partition=partition, table=table, next_offset=end, unreadable={})


class _Member(_Reader):
    """It has its place in the group by the events topic, of which it fetches nothing."""

    def __init__(self, view: _View, member: Member) -> None:
        super().__init__(view)
        self._member = member

    def __getattr__(self, name: str) -> Any:
        return getattr(self._member, name)

    def close(self) -> None:
        super().close()
        self._member.close()


def _at(offsets: tuple[int, ...], partition: Partition) -> int:
    return offsets[partition.number] if partition.number < len(offsets) else 0


def _escaped(name: str) -> str:
    return "".join("\\" + character for character in name)
