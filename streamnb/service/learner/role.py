"""The learner's role: one task, whose store is the newest version on the model topic.

Nothing but a committed version outlives a task, so each event is learned once.
"""

import logging
from contextlib import closing

from streamnb.model.engine import Engine
from streamnb.service.input.reading import member_of
from streamnb.service.learner.store import LearnerInput, ModelStore
from streamnb.service.learner.task import LearnerTask, Learning
from streamnb.service.runtime.context import Share
from streamnb.service.runtime.task import Opening, Role, made_up
from streamnb.service.runtime.transaction import Transaction
from streamnb.service.versions import starting
from streamnb.service.versions.model_topic import ModelTopic
from streamnb.service.versions.quality import Quality
from streamnb.service.versions.snapshots import Snapshot
from streamnb.transport.ports import Member, Writer

log = logging.getLogger(__name__)


class Learner(Role):
    name, purpose = "learner", "model"
    # A version goes in one transaction, however large. A successor ends it without this wait.
    transaction_seconds = 60.0
    _store: ModelStore | None = None  # The last, in case its topic is deleted.

    def set_up(self) -> None:
        """Check the settings against the stored model, so that a bad standby fails early."""
        stored, engine = starting.starting_model(self.context.cluster, self.context.settings)
        self._has_seen_model, self._options = stored is not None, engine.options

    def stand_by(self) -> None:
        if not self._has_seen_model and ModelTopic(self.context.cluster, self.topic).end():
            self.set_up()

    def warm_up(self) -> None:
        learning, engine = Learning(self.context.reader), Engine(self._options)
        decoded = learning.decode(made_up(classes=self._options.declared_classes))
        for _ in range(2):  # The second batch is tested as well.
            learning.learn(engine, 0, Quality(), decoded, Transaction())

    def open(self, share: Share, member: Member, writer: Writer) -> Opening:
        store = self._store = self._restored(share)
        before, was_empty = store.progress, store.has_no_labels()
        store.progress = share.carried_over(before, ["labelled"], control=store.control)
        learned, store.labelled = store.progress.labelled, share.topics["labelled"]
        is_new = any(learned.offsets) and not learned.is_of(store.labelled)
        # A new topic that is empty may be about to get a copy, so its first records decide.
        store.is_waiting = is_new and was_empty and share.settings.on_new_topic_id == "stop"
        if store.progress != before and not is_new:
            store.publish_for("moved")
        feed = LearnerInput(store)
        store.offsets = dict(feed.positions)
        if not learned.within(store.labelled).items() <= feed.positions.items():
            store.publish_for("skipped", "skipped lost offsets")
        for name in starting.unheeded(store.engine, share.settings):
            log.warning("learner: ignoring setting %s, which a command has changed", name)
        log.info("learner: active, from version %d", store.version)
        yield LearnerTask(store, feed)

    def _restored(self, share: Share) -> ModelStore:
        settings, notes = share.settings, share.cluster.group_notes(share.settings.group("learner"))
        version = max((int(note) for note in notes if note.isdecimal()), default=0)
        with closing(ModelTopic(share.cluster, self.topic)) as topic:
            stored = topic.load()
        if found := stored or self._remembered(version):
            manifest, job = found[0].manifest, found[1].job
            if settings.model:
                log.info("learner: a model is stored, so only `model import` would use the file")
            engine = starting.agreeing(found[1], settings, manifest)
            version = max(version, topic.damaged, manifest.version)
            store = ModelStore(share, engine, found[0], version)
            if not stored and engine.events:
                store.publish_for("restored")
            elif stored and engine.job != job:
                store.publish_for("set", "job")
            return store
        lost = self._lost_version(share, max(version, topic.damaged))
        engine = starting.first_model(share.cluster, settings)
        past = starting.past_of_seed(settings, engine)  # Before the store gives it a job.
        store = ModelStore(share, engine, None, lost or 0)
        store.note(past=past)
        if lost is not None or engine.events:
            store.publish_for("seed" if lost is None else "restarted")
        return store

    def _remembered(self, version: int) -> tuple[Snapshot, Engine] | None:
        """What this process last published, if no other has published since."""
        newest, sent = (self._store.newest, self._store.sent) if self._store else (None, None)
        last = sent if sent and sent.manifest.version == version else newest
        if last is None or last.manifest.version < version:
            return None
        return last._replace(offset=-1), Engine.from_bytes(last.model)

    def _lost_version(self, share: Share, noted: int) -> int | None:
        """The highest version that a learner may have published, if there is a sign of one."""
        lasts = share.last_outputs(share.partitions_of(share.names.posteriors)) or ()
        versions = [member_of(last, "model") for last in lasts]
        served = max((each for each in versions if isinstance(each, int)), default=0)
        if not ((offsets := share.offsets_of("learner")) or served or noted):
            return None
        sign = "its group has offsets" if offsets else f"version {served or noted} was published"
        share.lost_state(sign, f"learn a new model from what {share.names.labelled!r} still holds")
        # Without a note, the offsets bound it: a version takes at least one labelled event.
        return max(served, noted or sum(offsets.values()))
