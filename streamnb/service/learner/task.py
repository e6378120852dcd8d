"""What the learner does with labelled events, and with the records of the control topic."""

import logging

import msgspec
import numpy as np

from streamnb.errors import ModelFileError, SettingsError
from streamnb.evaluation.ranking import ALERT_RATES
from streamnb.model.engine import Engine
from streamnb.service.clock import Timer
from streamnb.service.input.decoding import LATE_MEMBERS, Decoded, Decoder
from streamnb.service.input.native import EARLY, label_kinds
from streamnb.service.input.reading import EventReader
from streamnb.service.learner import commands
from streamnb.service.learner.quality_check import QualityCheck
from streamnb.service.learner.store import LearnerInput, ModelStore
from streamnb.service.runtime.metrics import Gauges
from streamnb.service.runtime.task import Cadence, Task
from streamnb.service.runtime.transaction import Transaction
from streamnb.service.versions.gaps import lacking_in, left_out
from streamnb.service.versions.model_topic import UPLOAD_KEY, newest_manifest
from streamnb.service.versions.quality import Quality
from streamnb.service.versions.snapshots import Manifest, Reply
from streamnb.transport.records import Records

_REPLIES, _LOOK_SECONDS, _QUIET_SECONDS = 8, 2.0, 60.0
_STRETCH = 2.0  # It learns nothing during a commit, so slow ones must not take all of its time.
log = logging.getLogger(__name__)


class Learning:
    """Tests a model on each batch of labelled events, and then has it learn them."""

    def __init__(self, reader: EventReader) -> None:
        self.decode, self.check = Decoder(reader, members=LATE_MEMBERS).decode, QualityCheck()

    def learn(
        self, engine: Engine, version: int, quality: Quality, decoded: Decoded, to: Transaction
    ) -> Quality:
        features, labels = decoded.features(), decoded.labels()
        columns = decoded.weights(), decoded.replaces(), decoded.member("provisional")
        tested = self.check.test(quality, engine, version, features, labels, *columns)
        refused = engine.learn(features, labels, *columns[:2])
        refusals = {int(decoded.rows[index]): refusal for index, refusal in refused.items()}
        to.refuse_rows(decoded.records, decoded.refusals | refusals)
        to.counts.count("learned", len(decoded.rows) - len(refused))
        to.counts.count("skipped", len(decoded.nulls))
        return tested


class LearnerTask(Task):
    store: ModelStore
    feed: LearnerInput

    def __init__(self, store: ModelStore, feed: LearnerInput) -> None:
        self.store, self.feed, self._share, clock = store, feed, store.share, store.share.clock
        self._warning = Timer(clock, _QUIET_SECONDS)
        self._champion: Manifest | None = None
        self._asked: str | None = None  # The id of the command that asked it for features.
        self._follow_job()
        self._follow_champion()

    def process(self, batch: Records, transaction: Transaction) -> None:
        store, metrics = self.store, self._share.metrics
        if batch.partition in store.obeyed:
            store.obeyed[batch.partition] = batch.next_offset
            for key, value in zip(batch.keys(), batch.values(), strict=True):
                if value and not (key or b"").startswith(UPLOAD_KEY):
                    self._obey(value)
            return
        before = store.progress
        if rows := left_out(before.left_out, store.labelled, batch).nonzero()[0].tolist():
            transaction.counts.count("skipped", len(rows), "rolled_back")
            batch = batch.without(rows)
        if self._history and self._warning.is_due():
            self._check_history(batch)
        is_real, is_default = label_kinds(batch)
        feed, rules = before.feed.after(is_real, is_default), store.settings.label_rules
        if not feed.expected and (feed.silence or feed.span) and len(batch):
            counts, window = store.engine.class_counts, rules.window * (not rules.holds_labels)
            reals = sum(it for name, it in counts.items() if name != rules.default_label)
            feed = feed.at(int(batch.timestamps[-1]), window, reals, sum(counts.values()))
        if feed.is_dead() and not before.feed.is_dead():
            log.warning("learner: %s", feed.warning())
        self._learning.check.spell, quality = feed.spell() * rules.is_provisional, before.quality
        are_early = batch.find_header(EARLY[0])[:, 1] > 0
        learning, model = self._learning, (store.engine, store.version)
        for run in np.split(np.arange(len(batch)), np.flatnonzero(np.diff(are_early)) + 1):
            if store.engine.calibration:
                store.engine.calibration.is_early = bool(are_early[run].any())
            quality = learning.learn(*model, quality, learning.decode(batch.only(run)), transaction)
        if feed.due and rules.is_provisional and quality.prior.loss > 0:  # Real labels lag behind.
            allowed = max(quality.tolerance, quality.model.loss / quality.prior.loss)
            quality = msgspec.structs.replace(quality, tolerance=allowed)
        store.note(feed=feed, quality=quality)
        # Alarms count by the batch. The model adapts, so they may be over by the next version.
        metrics.worse_than_prior.inc(quality.is_worse_than_prior())
        is_tested = not (rules.is_provisional and is_default.all())  # Or the sum could not fall.
        metrics.surprises.inc(is_tested and quality.is_surprised())
        metrics.shortfalls.inc(bool(quality.short_classes()))

    def on_time(self, transaction: Transaction) -> bool:
        store, settings = self.store, self._share.settings
        self._follow_champion()
        # Dead letters go out only with a version, and even those wait for the budget.
        affordable = len(store.newest.model) / settings.publish_budget if store.newest else 0
        interval = max(affordable, settings.publish_interval)
        self.cadence = Cadence(interval, interval, affordable, _STRETCH)
        if not store.progress.caught_up and self.feed.labelled.reached(self.feed.backlog):
            store.note(caught_up=True)
            if store.engine.events:
                store.publish_for("caught_up", "")
        return True

    def gauges(self) -> Gauges:
        if (newest := self.store.newest) is None:
            return
        manifest, progress = newest.manifest, newest.manifest.progress
        yield "model_version", manifest.version, "learner"
        yield "model_age_seconds", self._share.clock.now() - manifest.created, "learner"
        yield "model_bytes", manifest.size, "learner"
        yield "learning_paused", progress.paused, "learner"
        yield "labels_stopped", progress.feed.is_dead(), "learner"
        yield "excess_log_loss", progress.quality.excess_loss(), "learner"
        for predictor, figures in progress.quality.figures().items():
            for name, value in figures.items():
                yield "calibration_error" if name == "ece" else name, value, predictor
        for rate in ALERT_RATES:
            for row in progress.quality.thresholds(rate):
                for name in ("threshold", "precision", "recall"):
                    yield name, getattr(row, name), f"{rate:g}"

    def _follow_job(self) -> None:
        history = self.store.settings.history
        self._reader = self._share.under(self.store.settings).reader
        self._learning = Learning(self._reader)
        self._look = Timer(self._share.clock, _LOOK_SECONDS)  # It is due before more is learned.
        self._history = list(history.expanded().features if history else ())

    def _follow_champion(self) -> None:
        """Note its rollbacks that come in time, and ask again for features that one took away."""
        store, cluster, before = self.store, self._share.cluster, self._champion
        if store.settings.champion and self._look.fires():
            self._champion = now = newest_manifest(cluster, f"{store.settings.champion}.model")
            if now and not (before and before.job == now.job):
                self._asked = commands.ask_champion(cluster, store.settings, now)
            if now is None:
                return
            store.labelled = now.progress.labelled.knowing(store.labelled)  # For its older gaps.
            for reply in now.progress.replies:
                if reply.id == self._asked and not reply.done:
                    log.error("learner: its champion will not add its features: %s", reply.message)
                    self._asked = None
            for gap in lacking_in(store.progress.left_out, now.progress.left_out):
                if not commands.learned_of(gap, store, self.feed.positions):
                    store.note(left_out=(*store.progress.left_out, gap))

    def _check_history(self, records: Records) -> None:
        """Warn of events that did not come by way of the enricher, which writes every name."""
        name, names = msgspec.json.encode(self._history[0]), self._share.names
        rows = [row for row, value in enumerate(records.values()) if value and name not in value]
        for row, event in self._reader.read(records, rows[:16]).events.items():
            if event.features.keys().isdisjoint(self._history) and self._warning.fires():
                log.warning(
                    f"learner: {records.partition}:{records.offsets[row]} has none of the history "
                    f"features {self._history}, so the model cannot learn them from it; send "
                    f"events to {names.events!r} and their labels to {names.labels!r}, and run the "
                    "joiner (`streamnb join`)"
                )

    def _obey(self, value: bytes) -> None:
        store, engine = self.store, self.store.engine
        try:
            command = msgspec.json.decode(value, type=commands.Command)
            if command.model_topic_id not in ("", self._share.topics["model"].id):
                return
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            log.warning("learner: ignoring a record on the control topic: %s", error)
            return
        try:
            reply = Reply(command.id, True, commands.carry_out(command, store, self.feed))
        except (SettingsError, ModelFileError) as error:
            reply = Reply(command.id, False, str(error))
            store.publish_for("refusal", "")
        log.log(logging.INFO if reply.done else logging.WARNING, "learner: %s", reply.message)
        store.note(replies=(*store.progress.replies, reply)[-_REPLIES:])
        if store.engine is not engine:
            self._follow_job()
