"""What the enricher does with events: it counts them in time order, and writes their copies."""

import logging

import numpy as np
from msgspec.structs import replace

from streamnb.history.tracker import ENOUGH_TO_JUDGE, Readings, Tracker
from streamnb.service.clock import Timer
from streamnb.service.enrich.beginning import counted_by, end_of
from streamnb.service.enrich.checkpoints import HistoryCheckpoint, Replica, encode_changes
from streamnb.service.enrich.copies import Arrived, Copier
from streamnb.service.enrich.labels import LabelFeed
from streamnb.service.runtime.changelog import LoggedStore
from streamnb.service.runtime.context import Share
from streamnb.service.runtime.merge import Merge, Merged, in_milliseconds
from streamnb.service.runtime.metrics import Gauges
from streamnb.service.runtime.task import Cadence, Task
from streamnb.service.runtime.topics import Position
from streamnb.service.runtime.transaction import Transaction
from streamnb.service.versions.served import JobWatcher
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Offsets, Topic

_BACKLOG_SECONDS = 2.0  # Longer transactions write each changed key less often.
_MOST_AHEAD = 86_400_000  # Milliseconds. A local time that is read as UTC may be this far off.
_ENOUGH_TO_MISS_A_KEY, _ORPHANS_AT_ONCE = 100, 50_000
_LULL_SECONDS = 0.25  # Without events for this long, labels no longer wait for the next one.
log = logging.getLogger(__name__)


class HistoryStore(LoggedStore[HistoryCheckpoint]):
    """The task keeps `copied`, which is the checkpoint's by partition. Only rates have `labels`."""

    labels: LabelFeed | None = None
    # A model's past waits while events that it has counted are read, or they would count twice.
    past: Tracker | None = None

    def __init__(
        self, share: Share, start: HistoryCheckpoint, replica: Replica, events: Topic
    ) -> None:
        super().__init__(share, start, start.events.within(events))
        self.tracker, self._orphans, self._events = replica.tracker, replica.orphans, events
        self.copied = dict.fromkeys(events.partitions, 0) | start.copied.within(events)
        for table in self.tracker.stores:
            table.take_changes()

    def adopt_past(self) -> None:
        if (past := self.past) is not None:
            log.info("enricher: going on from the past of %d keys", len(past))
            self.tracker.adopt(past, 1e6 * self.share.clock.now())
            self.past, self.is_urgent = None, True

    def has_changes(self) -> bool:
        return bool(self._orphans) or replace(self.checkpoint, **self._told()) != self.checkpoint

    def write_changes(self, transaction: Transaction) -> None:
        state, keys, orphans = self.tracker.state, len(self.tracker), 0
        rows = [*map(encode_changes, self.tracker.stores)]
        while self._orphans and orphans < _ORPHANS_AT_ONCE:
            rows.append(self._orphans.pop())
            orphans += len(rows[-1].table)
        places = {"events": transaction.offsets, "copied": self.copied}
        read = {field: Position.of(self._events, offsets) for field, offsets in places.items()}
        self.write(transaction, rows, history=state, keys=keys, **read, **self._told())

    def committed(self, written: Offsets) -> None:
        for table in self.tracker.tables:
            for reason in list(table.dropped):
                self.share.metrics.dropped_keys.labels(reason).inc(table.dropped.pop(reason))

    def _told(self) -> dict[str, object]:
        return self.labels.stored() if self.labels else {}


class Enriching(Task):
    """Bad events before the offsets `refused` have letters already."""

    store: HistoryStore
    feed: Merge[Arrived]

    def __init__(self, store: HistoryStore, refused: Offsets, watcher: JobWatcher) -> None:
        share, self.store, self._tracker, self._refused = store.share, store, store.tracker, refused
        cluster, interval = share.cluster, share.settings.commit_interval
        size_limit, self._enriched = cluster.size_limit(share.names.enriched), share.own("enriched")
        self._copier = Copier(store.tracker, share.reader, size_limit, share.settings.partition_by)
        self.feed = Merge(share, share.keep(), store.offsets, self._copier.read)
        self.feed.most_ahead = _MOST_AHEAD
        self.cadence = Cadence(interval, _BACKLOG_SECONDS)
        self._lull, self._watcher = Timer(share.clock, _LULL_SECONDS), watcher
        self._past_end = end_of(store.past) if store.past else 0
        self._unseen_keys, self._events_seen = {it.key for it in self._tracker.tables}, 0

    def process(self, batch: Merged[Arrived], transaction: Transaction) -> None:
        pieces, order = list(map(self._copier.current, batch.pieces)), batch.order
        readings = Readings.joined([piece.readings for piece in pieces])
        features = np.empty((len(order), len(self._tracker.spec.features)))
        clock = (in_order := readings.take(order)).times
        if self.store.labels and len(order):
            timestamps = np.concatenate([piece.records.timestamps for piece in pieces])[order]
            clock = self.store.labels.tell_before(in_order, in_milliseconds(timestamps))
        known = 0
        if (past := self.store.past) is not None:
            self._tracker.align(past)
            end = self._past_end  # A batch's time passes over stray ones.
            known = counted_by(past, in_order, end) if batch.time > end else len(order)
            rows = slice(known)
            features[order[rows]] = self._tracker.features(in_order.take(rows), clock=clock[rows])
        if known < len(order):
            self.store.adopt_past()
            rows = slice(known, None)
            features[order[rows]] = self._tracker.features(in_order.take(rows), clock=clock[rows])
        start = 0
        for piece in pieces:
            copies = self._copier.write(piece, features[start : start + len(piece)])
            self._pass_on(piece, copies, transaction)
            start += len(piece)
        self._warn(readings)
        self._lull.restart()

    def on_time(self, transaction: Transaction) -> bool:
        if self.store.labels and (progress := self._watcher.progress):
            self.store.labels.leave_out(progress.left_out, progress.labelled)
        if self._lull.fires():
            if self.store.past is not None and self.feed.is_read():
                self.store.adopt_past()
            if self.store.labels:
                self.store.labels.tell_in_lull(self.feed.is_read)
        return True

    def gauges(self) -> Gauges:
        yield "history_keys", len(self._tracker), "enricher"

    def _pass_on(self, piece: Arrived, copies: Outgoing, transaction: Transaction) -> None:
        records, refusals = piece.records, {}
        gone = {row: fate for row, fate in piece.fates.items() if not isinstance(fate, bytes)}
        for row, fate in gone.items():
            if fate is not None and records.offsets[row] >= self._refused.get(piece.partition, 0):
                refusals[row] = fate
            else:
                transaction.counts.count("skipped", reason=fate.reason if fate else "")
        transaction.refuse_rows(records, refusals)
        if len(copies.table):
            transaction.counts.count("enriched", len(copies.table))
            transaction.outputs.append((self._enriched.beside(piece.partition), copies))
            self.store.copied[piece.partition] = int(records.without([*gone]).offsets[-1]) + 1

    def _warn(self, readings: Readings) -> None:
        """Warn of a name or class that never comes, since it is probably misspelt."""
        before, self._events_seen = self._events_seen, self._events_seen + len(readings.keys)
        if self._unseen_keys:
            tables = zip(self._tracker.tables, readings.keys.T, strict=True)
            self._unseen_keys -= {table.key for table, ids in tables if ids.any()}
        while self._unseen_keys and self._events_seen >= _ENOUGH_TO_MISS_A_KEY:
            key = list(self._unseen_keys.pop())
            log.warning("enricher: no event so far has been counted by %s; check [history]", key)
        while self._copier.never_dropped and self._events_seen >= _ENOUGH_TO_MISS_A_KEY:
            name = self._copier.never_dropped.pop()
            log.warning("enricher: no event so far has had %r to drop; check [history]", name)
        if self._events_seen.bit_length() > before.bit_length():  # They have doubled.
            for message in self._tracker.findings(ENOUGH_TO_JUDGE):
                log.warning("enricher: %s", message)
