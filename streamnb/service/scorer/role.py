"""The scorer's role. It has no store: the group's offsets are its only place in the stream.

So a task lasts for one generation of the group, and a partition's new owner never overlaps with its
old one.

Kafka drops a group's offsets a week after its last member left. The posteriors still show that a
partition was scored. Events that are younger than the last posterior were not, and if the event
just before them is that posterior's own, all the earlier ones were.
"""

import logging
import uuid
from collections.abc import Collection
from contextlib import closing, suppress

from streamnb.errors import ServiceError
from streamnb.service.input.native import place_id
from streamnb.service.input.reading import member_of
from streamnb.service.input.slices import Log, SlicedReader
from streamnb.service.runtime.context import Context, Share
from streamnb.service.runtime.counts import Counts
from streamnb.service.runtime.metrics import Gauges
from streamnb.service.runtime.task import Cadence, Feed, Opening, Role, Store, Task, made_up
from streamnb.service.runtime.transaction import Transaction
from streamnb.service.scorer.scoring import Scoring
from streamnb.service.versions.served import ModelWatcher, Served
from streamnb.settings import Settings
from streamnb.transport.ports import Member, Offsets, Topic, Unavailable, Writer
from streamnb.transport.records import Partition, Records

_SLICE_SECONDS, _BACKLOG_STRETCH = 0.05, 5
log = logging.getLogger(__name__)


class Scorer(Role):
    """It joins the group only once `watcher` has a model to serve."""

    name, purpose, has_state = "scorer", "events", False
    watcher: ModelWatcher
    _served: Served | None = None  # The last version of the job that it runs under.

    def set_up(self) -> None:
        context, settings = self.context, self.context.settings
        self._latest, id_ = context.latest_events(), f"{settings.group('scorer')}.{uuid.uuid4()}"
        self._id = id_ if settings.guarantee == "exactly-once" else None
        with suppress(Unavailable):  # Only to hear now if the group or the id is denied.
            context.offsets_of("scorer")
            context.cluster.writer(self._id).close()

    def newest_job(self) -> Settings:
        return (self.watcher.served or self.context).settings

    def transactional_id(self, number: int) -> str | None:
        return self._id

    def is_ready(self) -> bool:
        if (served := self.watcher.served) and served.settings is self.context.settings:
            self._served = served
        return self._served is not None and self._served.settings is self.context.settings

    def warm_up(self) -> None:
        assert self._served is not None
        scratch, self.scoring = (Scoring(self._served, self.events.event_reader) for _ in range(2))
        scratch.score(made_up(self._served.features), 0, Counts())

    def open(self, share: Share, member: Member, writer: Writer) -> Opening:
        store, events = Store(member.committed(share.partitions)), share.topics["events"]
        new = [each for each in share.partitions if each not in store.offsets]
        if new and not self.events.has_begun():
            return
        starts, places = self.events.bounds(share.partitions)
        for partition, offset in self._latest.within(events).items():
            # An enricher that started a little later has no copies from there.
            places[partition] = max(offset, places.get(partition, 0) * bool(share.settings.history))
        places |= recovered_offsets(share, new, events, share.topics["posteriors"]) | store.offsets
        points = share.resume_points(share.partitions, places, starts)
        log.info("scorer: assigned %s", ", ".join(map(str, points)) or "no partition")
        feed = SlicedReader(share.keep(self.events.open()), points, share.clock, _SLICE_SECONDS)
        yield _ScorerTask(self, share, store, feed)


class _ScorerTask(Task):
    def __init__(self, role: Scorer, share: Share, store: Store, feed: Feed) -> None:
        self._watcher, self._scoring, self._share = role.watcher, role.scoring, share
        self._size_limit = share.cluster.size_limit(share.names.posteriors)
        self.store, self.feed, interval = store, feed, share.settings.commit_interval
        self.cadence = Cadence(interval, _BACKLOG_STRETCH * interval)

    def process(self, batch: Records, transaction: Transaction) -> None:
        """The newest version may have come during the fetch. One of another job has to wait."""
        if (served := self._watcher.served) and served.settings is self._share.settings:
            self._scoring.switch_to(served)
        posteriors, refusals = self._scoring.score(batch, self._size_limit, transaction.counts)
        target = self._share.topics["posteriors"].beside(batch.partition)
        transaction.outputs.append((target, posteriors))
        transaction.refuse_rows(batch, refusals)

    def on_time(self, transaction: Transaction) -> bool:
        transaction.note = self._scoring.note
        return True

    def gauges(self) -> Gauges:
        yield "missing_features", len(self._scoring.absences.lost)


def recovered_offsets(
    context: Context, partitions: Collection[Partition], events: Topic, posteriors: Topic
) -> Offsets:
    """For those of `partitions`, which have no offset, that were scored before."""
    cluster, settings = context.cluster, context.settings
    is_latest = settings.start_from == "latest"
    # At least once, output comes before its offsets; and a repeat is allowed.
    if not partitions or not (is_latest or settings.guarantee == "exactly-once"):
        return {}
    is_shared = len(posteriors.partitions) < len(events.partitions)
    if is_shared and context.offsets_of("scorer"):
        return {}  # The posteriors may be another partition's.
    ends, found = cluster.ends(posteriors.partitions), {}
    if not any(ends.values()) or (is_latest and settings.on_lost_state == "restart"):
        return {}
    if is_latest and (lasts := context.last_outputs(posteriors.partitions)):
        # It has run, so a partition with no posterior has had no event that was due one till then.
        found = cluster.offsets_at(partitions, min(int(last.timestamps[0]) for last in lasts))
    # One scorer's commit would hide the doubt about another's partition, so each judges them all.
    try:
        for each in events.partitions if is_shared else partitions:
            if ends[posteriors.beside(each)]:
                with closing(Log(cluster, each)) as own:
                    found[each] = _place(context, own, Log(cluster, posteriors.beside(each)))
    finally:
        if is_shared and context.offsets_of("scorer"):  # Its posteriors may have misled us.
            raise Unavailable("another scorer has just gone on from no offsets")
    return {each: at for each, at in found.items() if each in partitions}


def _place(context: Context, events: Log, posteriors: Log) -> int:
    settings, partition = context.settings, events.partition
    start, offset, lack = events.start(), events.end(), f"the group has no offset for {partition}"
    first, oldest = next(filter(len, events.scan(start, offset)), None), posteriors.start()
    if first is None or posteriors.offset_at(first.timestamps[0]) == posteriors.end() > oldest:
        return start  # So a remade topic needs no right to read the posteriors.
    if (lasts := context.last_outputs([posteriors.partition])) == [] and not oldest:
        return start
    for last in lasts or ():
        if (offset := events.offset_at(last.timestamps[0] + 1)) == start:
            return start
        record = events.last(before=offset)
        if record and (event := context.reader.read(record).events.get(0)):
            own = place_id(partition, record.offsets[0]) if event.id is None else event.id
            if member_of(last, "id") == own:
                log.warning("scorer: %s; it was scored to %d", lack, offset)
                return offset
    doubt = f"{lack}, and offsets before {offset} may have been scored"
    if settings.on_lost_offsets != "skip":
        afresh = ", or --on-lost-state restart" if settings.start_from == "latest" else ""
        raise ServiceError(
            f"{doubt}; to go on without them, start one scorer with --on-lost-offsets skip"
            f"{afresh}, or set the offsets of group {settings.group('scorer')!r} with Kafka's tools"
        )
    log.warning("scorer: %s; going on without them", doubt)
    return offset
