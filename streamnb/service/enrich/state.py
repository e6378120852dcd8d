"""A history as the history topic has it: for an enricher that takes over, and for `LiveModel`."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing

import numpy as np

from streamnb._jit import Records as Structured
from streamnb.errors import ModelFileError, NotReady
from streamnb.history.spec import HistorySpec
from streamnb.history.tracker import HistoryState, Tracker
from streamnb.service.enrich import checkpoints
from streamnb.service.input.slices import lag_behind, scan
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.runtime.topics import Watched
from streamnb.transport.ports import Cluster, Interrupted, Offsets, Reader
from streamnb.transport.records import Partition, Records

_IDLE_SECONDS = 0.1


class Replica:
    """The tables of one checkpoint, as `spec` would have them, and the records applied to them.

    `orphans` has the keys of rows whose table is no more.
    """

    def __init__(self, cluster: Cluster, reader: Reader, topic: str, spec: HistorySpec) -> None:
        self._cluster, self._reader, self._partition = cluster, reader, Partition(topic, 0)
        self.ends = cluster.ends([self._partition])
        self.checkpoint = checkpoints.newest(cluster, reader, topic)
        self.tracker = Tracker(spec, self.checkpoint.history)
        self.orphans: list[Structured] = []
        self._layouts = _layouts(self.checkpoint.history)
        self._tables = {table.number: table for table in self.tracker.tables}
        self._tombstones = 0

    def restore(self) -> Iterator[Offsets]:
        """It may take a while, so after each piece it yields what is unread."""
        for records in scan(self._reader, self._cluster.starts(self.ends), self.ends):
            self.apply(records)
            yield lag_behind(self.ends, {self._partition: records.next_offset})
        self._compact()

    def apply(self, records: Records) -> None:
        try:
            with self.tracker.lock:
                for rows in checkpoints.rows_in(records):
                    self._apply(rows)
        except ValueError as error:
            where = f"{records.partition} before offset {records.next_offset}"
            raise ModelFileError(f"the history in {where} is damaged: {error}") from None
        if self._tombstones > len(self.tracker) // 4:
            self._compact()

    def follow(self, records: Records) -> bool:
        """Apply later records. Returns False if the enricher's statistics have changed."""
        self.apply(records)
        if (checkpoint := checkpoints.last_in(records)) is None:
            return True
        with self.tracker.lock:
            for state in checkpoint.history.tables:
                if state.number in self._layouts and state.number in self._tables:
                    self._tables[state.number].follow(state)
        return _layouts(checkpoint.history) == self._layouts

    def _apply(self, rows: checkpoints.Rows) -> None:
        table = self._tables.get(rows.table) if rows.table in self._layouts else None
        if table is None:
            if rows.stored is not None:
                self.orphans.append(keys := np.empty(len(rows.ids), checkpoints.ROW_KEY))
                keys["table"], keys["id"] = rows.table, rows.ids
        elif rows.stored is None:
            table.put(rows.ids, table.no_past(len(rows.ids)))
            self._tombstones += len(rows.ids)
        elif rows.layout < self._layouts[rows.table]:
            table.put(rows.ids, table.widened(rows.stored, rows.layout))

    def _compact(self) -> None:
        with self.tracker.lock:
            for table in self.tracker.tables:
                table.compact()
        self._tombstones = 0


class HistoryWatcher:
    """A `Loop` that keeps up with the enricher, and writes nothing. Any thread may `extend`."""

    name = "history"

    def __init__(self, cluster: Cluster, topic: str, spec: HistorySpec, metrics: Metrics) -> None:
        metrics.expect_ready(self.name)
        self.committed: Offsets = {}
        self._metrics = metrics
        self._cluster, self._topic, self._spec = cluster, topic, spec
        self._tracker: Tracker | None = None
        self._resources = ExitStack()
        self._work = self._follow()

    def extend(self, features: Mapping[str, object]) -> Mapping[str, object]:
        """What the enricher would make of an event that came now, which is not counted."""
        if self._tracker is None:
            raise NotReady(f"there is no history yet: reading topic {self._topic!r}")
        return self._tracker.extend_one(features, int(1000 * time.time()), count=False)

    @property
    def is_ready(self) -> bool:
        return self._tracker is not None

    def step(self) -> float:
        try:
            next(self._work)
        except Interrupted:  # Not every caller resets a loop, and the generator is now spent.
            self.reset()
            raise
        return 0.0

    def reset(self) -> None:
        self._resources.close()
        self._work = self._follow()

    def finish(self) -> None:
        """It writes nothing."""

    def close(self) -> None:
        self._resources.close()
        self._cluster.close()

    def _follow(self) -> Iterator[None]:
        """The last history serves until the next one is whole."""
        watched = Watched(self._cluster, self._topic)
        reader = self._resources.enter_context(closing(self._cluster.reader()))
        while True:
            replica = Replica(self._cluster, reader, self._topic, self._spec)
            for _ in replica.restore():
                yield
            replica.tracker.extend_one({self._spec.time or "": 0}, count=False)  # Compiles.
            self._tracker = replica.tracker
            self._metrics.ready(self.name)
            reader.seek(replica.ends)
            reader.hold(())
            while all([*map(replica.follow, reader.poll(_IDLE_SECONDS))]):
                replica.orphans.clear()
                watched.check_now_and_then()
                yield


def _layouts(state: HistoryState) -> dict[int, int]:
    """How many layouts each table has had."""
    return {table.number: len(table.layouts) for table in state.tables}
