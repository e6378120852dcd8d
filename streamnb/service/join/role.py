"""The joiner's role: where each task's rows are, and where in its two inputs it goes on."""

import logging
from collections import defaultdict
from pathlib import Path

from streamnb.errors import ServiceError
from streamnb.events.documents import MAX_RECORD_BYTES
from streamnb.service.input.native import DEFAULT_LABEL, REAL_LABEL
from streamnb.service.input.slices import Log
from streamnb.service.join import rows
from streamnb.service.join.matching import Joining
from streamnb.service.join.pending import Pending
from streamnb.service.join.rows import JoinCheckpoint
from streamnb.service.join.store import JoinStore
from streamnb.service.runtime.changelog import PartitionedRole
from streamnb.service.runtime.context import Share
from streamnb.service.runtime.merge import Merge
from streamnb.service.runtime.task import Opening
from streamnb.service.runtime.topics import Position, kept_for, require_window
from streamnb.settings import Settings
from streamnb.transport.outgoing import OVERHEAD, Outgoing
from streamnb.transport.records import Records

_HEADER_BYTES = 64
log = logging.getLogger(__name__)


class Joiner(PartitionedRole):
    name, purpose, kind, inputs = "joiner", "join", JoinCheckpoint, ("events", "labels")

    def set_up(self) -> None:
        # A model from a file has learned the events so far. With a history, they get no copies.
        is_trained = self.context.settings.model and not self.context.settings.history
        self._latest = self.context.latest_events() if is_trained else Position()
        self._disks: dict[int, Pending] = {}  # They outlast their tasks, to spare a rebuild.
        if not self.context.settings.partition_by:
            self._disk(0)  # So that a standby hears now if it cannot have its file.

    def prepare(self, settings: Settings) -> None:
        """Check the window against what the topics keep."""
        super().prepare(settings)
        cluster, names = self.context.cluster, settings.topics
        kept = require_window(cluster, settings)
        source = names.enriched if settings.history else names.events
        is_compacted = "compact" in cluster.config(source).get("cleanup.policy", "")
        if is_compacted and not settings.mapping.id_from_key:
            log.warning("joiner: %r is compacted, so each event needs a key of its own", source)
        if settings.default_label is not None and kept_for(cluster, names.labels) < kept:
            both = names.labels, source
            cost = "on a first start old events whose labels are gone get the default label"
            log.warning("joiner: %r keeps records for less long than %r, so %s", *both, cost)

    def restore(self, share: Share, changelog: Log, last: JoinCheckpoint | None) -> Opening:
        cluster, rules = share.cluster, share.settings.label_rules
        start = share.carried_over(last or self._beginning(share), [*self.inputs])
        if not (last or self.events.has_begun()):
            return
        store = JoinStore(share, start, self._disk(share.number), self.events)
        store.is_urgent = store.checkpoint != last
        yield from store.restore(changelog)
        inputs, starts = store.events.partitions, self.events.bounds(store.events.partitions)[0]
        points = share.resume_points(inputs + store.labels.partitions, store.offsets, starts)
        if (lost := start.waiting_events - store.waiting_events) > 0:
            source = share.names.enriched if share.settings.history else share.names.events
            what = f"{lost} pending events are no longer on topic {source!r}"
            what += ", or do not fit a changed mapping or [registry]"
            if share.settings.history and not start.is_enriched:
                what = f"the enricher has no copy of {lost} pending events"
            elif share.settings.on_lost_offsets != "skip":
                raise ServiceError(f"{what}; to go on regardless, set --on-lost-offsets skip")
            log.warning("joiner: %s; going on regardless", what)
            store.is_urgent = True
        room = cluster.size_limit(share.names.labelled) - OVERHEAD - _HEADER_BYTES
        if rules.holds_labels or rules.is_provisional:
            room = min(room, cluster.size_limit(self.topic) - rows.ROOM_FOR_THE_REST)
        log.info("joiner: active%s, with %d pending events", share.title, store.waiting_events)
        feed = Merge(share, store.reader, points, store.arrivals.in_milliseconds)
        feed.slack = feed.most_ahead = rules.grace
        yield Joining(store, feed, min(room, MAX_RECORD_BYTES))

    def inherited(self, records: Records) -> Outgoing:
        """A pair that is held for its turn goes to other tasks only as joined: task 0 has it."""
        changes = rows.changes_in(records)
        for id_, row in changes.items():
            if row and row[2] == rows.HELD:
                changes[id_] = rows.as_joined(row, row[1])
        return rows.encode_changes(changes)

    def _disk(self, number: int) -> Pending:
        if number not in self._disks:
            folder, task = self.context.settings.state_dir, f".{number}" if number else ""
            file = f"{self.context.settings.name}.pending-2{task}.sqlite"
            self._disks[number] = Pending(Path(folder, file) if folder else None)
            self.resources.callback(self._disks[number].close)
        return self._disks[number]

    def _beginning(self, share: Share) -> JoinCheckpoint:
        """A first checkpoint. A task that lost its last one skips what its group has read."""
        events, labels = share.own("events"), share.own("labels")
        offsets, labelled = share.offsets_of("joiner"), share.names.labelled
        lasts = [] if offsets else share.last_outputs(share.topics["labelled"].partitions) or []
        has_joined = any({REAL_LABEL, DEFAULT_LABEL} & {*last.headers(0)} for last in lasts)
        if offsets.keys() & (events.partitions + labels.partitions):
            sign, cost = "its group has offsets", "go on from those, without the events that waited"
        # On a first start, another task may have joined something since the group was asked.
        elif has_joined and not share.offsets_of("joiner"):
            sign, cost = f"{labelled!r} has joined events", "join all that is kept again"
        else:
            latest = self._latest.within(share.topics["events"])
            first = Position.of(events, defaultdict(int, latest)) if latest else Position()
            is_late = any((latest or self.events.bounds(events.partitions)[0]).values())
            now = round(1000 * share.clock.now())
            return JoinCheckpoint(events=first, first=first, began=is_late * now)
        share.lost_state(sign, cost)
        starts = self.events.bounds(events.partitions)[0] | share.cluster.starts(labels.partitions)
        first, last = (Position.of(topic, starts | offsets) for topic in (events, labels))
        return JoinCheckpoint(events=first, first=first, labels=last)
