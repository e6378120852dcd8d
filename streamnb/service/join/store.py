"""The joiner's store. Label rows are on its changelog, and pending events on their own topic.

The rows on disk are a cache of both. A bookmark says how far they go, so a restart reads on from
there, and an empty disk reads one window of events.
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from streamnb.events.mapping import FieldMap
from streamnb.service.input.slices import Log, lag_behind, scan
from streamnb.service.join import rows
from streamnb.service.join.arrivals import Arrivals
from streamnb.service.join.pending import Pending
from streamnb.service.join.rows import BAD_EVENT, EVENT, FOUND, HELD, LABEL, JoinCheckpoint, Row
from streamnb.service.join.turns import Turns
from streamnb.service.runtime.changelog import LoggedStore
from streamnb.service.runtime.context import EventSource, Share
from streamnb.service.runtime.topics import Position
from streamnb.service.runtime.transaction import Transaction
from streamnb.transport.ports import Offsets
from streamnb.transport.records import Records

log = logging.getLogger(__name__)


class _Bookmark(Struct):
    """How far the rows on disk go. They are of use only if `source` is still the same."""

    source: tuple[str, str, str, int]
    state_offset: int = 0
    events: Position = Position()


class JoinStore(LoggedStore[JoinCheckpoint]):
    """The task keeps `horizon`, `clock` and `began` current. `kinds` counts rows by kind."""

    def __init__(
        self, share: Share, start: JoinCheckpoint, pending: Pending, source: EventSource
    ) -> None:
        self.events, self.labels = share.own("events"), share.own("labels")
        offsets = start.events.within(self.events) | start.labels.within(self.labels)
        super().__init__(share, start, offsets)
        self.pending, self._source, self.reader = pending, source, share.keep(source.open())
        self.horizon, self.clock, self.began = start.horizon, start.clock, start.began
        self.kinds = Counter[int]()
        self._changes: dict[str, Row | None] = {}  # Of label rows.
        self.arrivals = Arrivals(source.event_reader, share.settings)
        self.turns = Turns(start, share.settings.label_rules)

    @property
    def waiting_events(self) -> int:
        return self.kinds[EVENT] + self.kinds[BAD_EVENT] + self.kinds[FOUND]

    def note(self, gone: Collection[Row], come: Collection[Row] = ()) -> None:
        """Account for a change to the rows on disk."""
        self.kinds.subtract(Counter([row[2] for row in gone]))
        self.kinds.update([row[2] for row in come])
        self._changes |= {row[0]: None for row in gone if row[2] >= LABEL}
        self._changes |= {row[0]: row for row in come if row[2] >= LABEL}

    def restore(self, changelog: Log) -> Iterator[Offsets]:
        """First the label rows, and then the events that may still be pending."""
        goal, pending, end = self.checkpoint, self.pending, changelog.end()
        mark = self._mark = self._open_disk(end)
        for records in changelog.scan(max(mark.state_offset, changelog.start()), end):
            changes = rows.changes_in(records, ids_are_keys=self.share.settings.mapping.id_from_key)
            for id_, row in changes.items() if goal.tasks > 1 else ():
                # The move to partitions has copied other tasks' waiting labels to this one.
                self._changes.pop(id_, None)
                label = rows.unpack_label(row[3]) if row and row[2] == LABEL else None
                if label and label.original.partition.number != self.share.number:
                    self._changes[id_] = changes[id_] = None
            pending.get(changes)
            pending.put([*filter(None, changes.values())])
            pending.remove(id_ for id_, row in changes.items() if row is None)
            self._save(records.next_offset, mark.events)
            yield {records.partition: max(end - records.next_offset, 0)}
        read, rules = goal.events.within(self.events), self.share.settings.label_rules
        # The broker's index of times cannot find events whose timestamps are in seconds.
        since = 0 if goal.last_in_seconds >= goal.horizon[0] else goal.horizon[0]
        bounds = [self.share.cluster.offsets_at(read, since), self._source.bounds(read)[0]]
        bounds += goal.first.within(self.events), mark.events.within(self.events)
        done = {p: min(max(it.get(p, 0) for it in bounds), at) for p, at in read.items()}
        any_marks = "SELECT 1 FROM rows WHERE kind = ? LIMIT 1"
        has_marks = done != read and pending.run(any_marks, rows.MARK)
        for records in scan(self.reader, dict(done), read):
            events = self.arrivals.rows(records, Transaction())
            found = [*(self._as_marked(records, events) if has_marks else filter(None, events))]
            latest, later = pending.get(row[0] for row in found), {}
            for id_, time, kind, body in found:
                old = latest.get(id_)
                is_due = old and (old[2], kind) == (LABEL, EVENT) and rules.meet(time, old[1])
                if old and is_due and time > rows.unpack_label(old[3]).met:
                    later[f"\0{time} {id_}"] = f"\0{id_}", time, FOUND, body
                elif old is None or (time > old[1] and old[2] != HELD):
                    latest[id_] = later[id_] = id_, time, kind, body
            pending.put(later.values())
            done[records.partition] = min(records.next_offset, read[records.partition])
            self._save(mark.state_offset, Position(self.events.id, tuple(done.values())))
            yield lag_behind(read, done)
        pending.remove_through(*goal.horizon)
        if rules.is_provisional:
            pending.index_turns()
        self._save(end, goal.events)
        self.kinds = Counter(dict(pending.run("SELECT kind, count(*) FROM rows GROUP BY 1")))

    def has_changes(self) -> bool:
        return bool(self._changes) or self.turns.sent != self.checkpoint.provisional

    def write_changes(self, transaction: Transaction) -> None:
        outcomes = Counter(self.checkpoint.outcomes)
        for (outcome, reason), count in transaction.counts.outcomes.items():
            outcomes[f"{outcome}:{reason}" if reason else outcome] += count
        changes, self._changes = rows.encode_changes(self._changes), {}
        self.write(
            transaction,
            [changes],
            events=Position.of(self.events, transaction.offsets),
            labels=Position.of(self.labels, transaction.offsets),
            clock=self.clock,
            began=self.began,
            horizon=self.horizon,
            provisional=self.turns.sent,
            lags=self.turns.lags,
            last_in_seconds=max(self.checkpoint.last_in_seconds, self.arrivals.last_in_seconds),
            waiting_events=self.waiting_events,
            waiting_labels=self.kinds[LABEL],
            held=self.kinds[HELD],
            outcomes=dict(outcomes),
            is_enriched=self.share.settings.history is not None,
        )

    def committed(self, written: Offsets) -> None:
        """Only now does the disk commit, so that it is never ahead of Kafka."""
        self._save(written[self.share.partitions[0]] + 1, self.checkpoint.events)

    def _as_marked(self, records: Records, events: list[Row | None]) -> Iterator[Row]:
        """Events as they were first taken. A mended mapping or registry may now read more."""
        pairs = zip(events, rows.unread(records), strict=True)
        marks = [(it, rows.passed_over(it)[0], unread[0]) for it, unread in pairs if it]
        known = self.pending.get(id_ for _, *ids in marks for id_ in ids)
        for event, passed_over, unread in marks:
            mark = known.get(passed_over)
            if mark is None or (mark[3] == rows.DELETION and rows.has_values(event)):
                yield rows.once_unread(event) if event[2] == EVENT and unread in known else event

    def _save(self, state_offset: int, events: Position) -> None:
        self._mark.state_offset, self._mark.events = state_offset, events
        self.pending.commit(json.encode(self._mark))

    def _open_disk(self, end: int) -> _Bookmark:
        share, settings = self.share, self.share.settings
        # Pending events are stored as the mapping has read them.
        mapping = replace(settings.mapping, labels=FieldMap().labels, aliases={}, passthrough={})
        read_by = "the enricher" if settings.history else repr(mapping)
        read_by += " and a registry" * bool(settings.registry.url and not settings.history)
        source = self.events.id, share.topics["join"].id, read_by, share.tasks
        self.pending.roll_back()
        for (content,) in self.pending.run("SELECT content FROM bookmark"):
            with suppress(DecodeError):
                mark = json.decode(content, type=_Bookmark)
                if mark.source == source and mark.state_offset <= end:
                    return mark
        log.info("joiner: building the pending events on disk from Kafka")
        self.pending.run("DELETE FROM rows")
        return _Bookmark(source)
