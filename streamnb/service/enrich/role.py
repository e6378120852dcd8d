"""The enricher's role: where each task's history is, and where among the events it goes on."""

import io
import logging

from msgspec.structs import astuple, replace

from streamnb import past
from streamnb.errors import ModelFileError, ServiceError, SettingsError
from streamnb.history.tracker import Tracker
from streamnb.model.engine import Engine
from streamnb.service.enrich.beginning import first_uncounted
from streamnb.service.enrich.checkpoints import HistoryCheckpoint, Replica, encode_changes
from streamnb.service.enrich.copies import Copier
from streamnb.service.enrich.labels import LabelFeed
from streamnb.service.enrich.task import Enriching, HistoryStore
from streamnb.service.input.slices import Log, lag_behind
from streamnb.service.runtime.changelog import PartitionedRole
from streamnb.service.runtime.context import Share
from streamnb.service.runtime.task import Opening, made_up
from streamnb.service.runtime.topics import Position
from streamnb.service.versions.model_topic import uploaded
from streamnb.settings import Settings
from streamnb.transport.ports import Interrupted, Offsets, Topic, Unavailable

log = logging.getLogger(__name__)


class Enricher(PartitionedRole):
    name, purpose, kind, inputs = "enricher", "history", HistoryCheckpoint, ("events",)
    transaction_seconds = 60.0  # A lowered `max_keys` can make for millions of tombstones at once.

    def set_up(self) -> None:
        self._latest = self.context.latest_events()  # Before a scorer here takes its own.

    def prepare(self, settings: Settings) -> None:
        if settings.history is None:
            raise SettingsError("the enricher needs a [history] table, in the model's job or by -c")
        super().prepare(settings)
        self._spec, self._past = settings.history, self.watcher.past
        for reason in ("expired", "evicted"):  # So that the first rise can be seen as one.
            self.context.metrics.dropped_keys.labels(reason)

    def warm_up(self) -> None:
        tracker = Tracker(self._spec)
        copier = Copier(tracker, self.context.reader, 2**20, self.context.settings.partition_by)
        arrived = copier.read(made_up(self._spec.fields))
        copier.write(arrived, tracker.features(arrived.readings))
        encode_changes(tracker.tables[0])

    def restore(self, share: Share, changelog: Log, last: HistoryCheckpoint | None) -> Opening:
        cluster, names, enriched = share.cluster, share.names, share.own("enriched")
        own = share.offsets_of("enricher")
        has_offsets = bool(own.keys() & share.own("events").partitions)
        if last is None and (has_offsets or any(cluster.ends(enriched.partitions).values())):
            sign = "its group has offsets" if has_offsets else f"{names.enriched!r} has copies"
            share.lost_state(sign, f"build it again from what {names.events!r} still holds")
        replica = Replica(start := last or HistoryCheckpoint(), self._spec)
        for records in changelog.scan(changelog.start(), end := changelog.end()):
            replica.apply(records)
            yield {records.partition: max(end - records.next_offset, 0)}
        replica.compact()
        tracker, events, scored = replica.tracker, self._events(share), share.offsets_of("scorer")
        rated = {"labelled": share.topics["labelled"]} if tracker.rates else {}
        others = {"first": events, "copied": events, "enriched": enriched} | rated
        start = share.carried_over(start, ["events", *rated], **others)
        stored = start.events.within(events)
        trained = self._trained(share, tracker, is_new=last is None)
        since = first_uncounted(share, trained) if trained and self._spec.time else None
        uncounted = cluster.offsets_at(events.partitions, since) if since else {}
        wanted = stored if last or has_offsets else self._first_points(share, scored, uncounted)
        points = Position.of(events, resumed := share.resume_points(events.partitions, wanted))
        is_behind = any(lag_behind(uncounted, resumed).values())
        if not (stored and start.enriched.within(enriched)):  # Any older copies are not its own.
            begin = Position.of(enriched, cluster.ends(enriched.partitions))
            start = replace(start, first=points, copied=points, enriched=begin)
        log.info("enricher: active%s, with %d keys", share.title, len(tracker))
        if start.history.tables and tracker.afresh and not trained:
            kept = [name for name in tracker.spec.features if name not in tracker.afresh] or "none"
            message = "%s: the [history] table is new: %s start afresh, and %s keep their past"
            log.warning(message, self.name, [*tracker.afresh], kept)
        has_rates = trained and any(map(len, trained.rates)) and not is_behind
        if since and has_rates and not start.labelled.within(labelled := share.topics["labelled"]):
            later = cluster.offsets_at(labelled.partitions, since)
            start = replace(start, labelled=Position.of(labelled, later))
        labels = LabelFeed(tracker, share, start) if rated else None
        told = labels.stored() if labels else {"labelled": Position(), "counted": (Position(), ())}
        start = replace(start, history=tracker.state, events=points, **told)
        store = HistoryStore(share, start, replica, events)
        # Scorers wait for its checkpoint, and without topic ids for its offsets.
        store.labels, store.is_urgent = labels, store.checkpoint != last or not has_offsets
        if self._past and self._past.id != tracker.origin:
            (tracker if trained is None else trained).origin = self._past.id
            store.past, store.is_urgent = trained, True
        if trained and is_behind:
            tracker.align(trained)
        else:
            store.adopt_past()
        # Scorers with no [history] table have dead-lettered what is bad, and so has a lost task.
        refused = {it: max(scored.get(it, 0), own.get(it, 0)) for it in store.offsets}
        yield Enriching(store, refused, self.watcher)

    def _trained(self, share: Share, tracker: Tracker, *, is_new: bool) -> Tracker | None:
        """The model's past, if it is due. Without it, a new history needs leave to start empty."""
        wanted, settings = self._past, share.settings
        if not wanted or wanted.id == tracker.origin:
            return None
        try:
            # A server could not tell a key's own row from another task's copy.
            if share.tasks > 1 and len(tracker) and not self._spec.time:
                raise SettingsError("with partition_by, [history] needs a time for that")
            if wanted.end:
                content = uploaded(share.cluster, share.names.control, *astuple(wanted))
                return past.read(io.BytesIO(content), self._spec)
            if (model := settings.model) and settings.past:
                return past.load(past.beside(model), Engine.load(model), self._spec)
            raise ModelFileError("it is beside the model file, so give --model")
        except (ModelFileError, SettingsError) as error:
            message = f"the keys' past of the model cannot be read: {error}"
            if is_new and settings.past and settings.on_lost_state == "stop":
                raise SettingsError(f"{message}; --no-past starts every key afresh") from None
            log.warning("enricher: %s; going on without it", message)
            return None

    def _events(self, share: Share) -> Topic:
        """The task's partitions of events, each of which needs one for its copies."""
        count, room = (len(share.topics[it].partitions) for it in ("events", "enriched"))
        if room >= count:
            return share.own("events")
        try:
            share.cluster.grow(share.names.enriched, count)
            raise Unavailable(f"topic {share.names.enriched!r} now has {count} partitions")
        except ServiceError as error:
            if isinstance(error, Interrupted) or share.tasks > 1:
                raise
            log.error("enricher: %s; the events of the new partitions wait till then", error)
        return Topic(share.topics["events"].id, share.topics["events"].partitions[:room])

    def _first_points(self, share: Share, scored: Offsets, uncounted: Offsets) -> Offsets:
        """Where a new enricher begins. Empty means at the oldest event, to give keys their past."""
        if not (wanted := self._latest.within(share.topics["events"]) or uncounted):
            return {}
        if share.offsets_of("joiner"):
            log.info("enricher: reading every event, since the joiner's pending ones need copies")
            return {}
        starts = share.cluster.starts(wanted)
        points = {it: max(at, starts[it]) for it, at in wanted.items()}
        points = {it: min(at, scored.get(it, at)) for it, at in points.items()}
        log.info("enricher: passing over %d offsets", sum(lag_behind(points, starts).values()))
        return points
