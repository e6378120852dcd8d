"""What `streamnb status` shows. The fields are the keys of its JSON, so they are public."""

import time
from collections import Counter
from contextlib import closing
from typing import Any

from msgspec import Struct, json, structs

from streamnb.evaluation.ranking import ALERT_RATES, Threshold
from streamnb.model.health import Finding
from streamnb.service.admin.control import not_found
from streamnb.service.admin.replay import count_left
from streamnb.service.enrich.checkpoints import HistoryCheckpoint
from streamnb.service.input.slices import lag_behind
from streamnb.service.join.rows import JoinCheckpoint
from streamnb.service.runtime.changelog import Changelog, Checkpoint
from streamnb.service.versions.model_topic import newest_manifest
from streamnb.service.versions.snapshots import Manifest
from streamnb.settings import Settings
from streamnb.transport.ports import Cluster, Offsets, Topic


class ModelStatus(Struct):
    version: int
    age_seconds: float
    events: int
    classes: dict[str, float]
    paused: bool
    quality: dict[str, float] | None
    prior_quality: dict[str, float] | None
    positive: str | None  # The rare class that the quality's ranking and the thresholds are for.
    thresholds: list[Threshold]
    fading: list[str]  # Rare classes that get fewer labels than an older version expects.
    health: tuple[Finding, ...]
    threshold: dict[str, float] | None  # The option, or the one that keeps to the budget.
    labels_stopped: str | None  # The warning, if only default labels come any more.


class JoinStatus(Struct):
    pending_events: int
    pending_labels: int
    outcomes: dict[str, int]
    held: int  # Joined, and waiting for their turns or for their windows to close.


class HistoryStatus(Struct):
    keys: int


class Status(Struct):
    name: str
    model: ModelStatus | None
    lag: dict[str, int]  # By role, in offsets.
    dead_letters: int | None  # Not yet replayed. New ones count in offsets, markers included.
    join: JoinStatus | None
    history: HistoryStatus | None = None
    tasks: dict[str, int] = {}  # Of each role that `partition_by` can spread.
    missing_features: list[str] = []  # Those that scored events have stopped bringing.


def read_status(cluster: Cluster, settings: Settings) -> Status:
    names, status = settings.topics, Status(settings.name, None, {}, None, None)
    topics = cluster.existing(*set(structs.astuple(names)) - {names.control, names.posteriors})
    has_history = names.history in topics and names.enriched in topics
    if not (has_history or names.model in topics or names.join in topics):
        raise not_found(names.model)

    def lag(topic: Topic, read: Offsets) -> int:
        positions = cluster.starts(topic.partitions) | read
        return sum(lag_behind(cluster.ends(topic.partitions), positions).values())

    def checkpoints(role: str, name: str, kind: type[Checkpoint], *inputs: str) -> list[Any]:
        """The last of each task that has one. It notes the role's tasks and its lag."""
        with closing(cluster.reader()) as reader:
            logs = [Changelog(cluster, reader, each, kind) for each in topics[name].partitions]
            lasts = {n: last for n, log in enumerate(logs) if (last := log.checkpoint())}
        status.tasks[role], status.lag[role] = len(logs), 0
        for purpose in inputs:
            if topic := topics.get(getattr(names, purpose)):
                read: Offsets = {}
                for n, last in lasts.items():
                    read |= getattr(last, purpose).within(topic.of_task(n, last.tasks))
                status.lag[role] += lag(topic, read)
        return list(lasts.values())

    manifest = newest_manifest(cluster, names.model)
    status.model = _model_status(manifest) if manifest else None
    if names.model in topics and (labelled := topics.get(names.labelled)):
        learned = manifest.progress.labelled.within(labelled) if manifest else {}
        status.lag["learner"] = lag(labelled, learned)
    if events := topics.get(names.events):
        status.lag["scorer"] = lag(events, cluster.group_offsets(settings.group("scorer")))
        notes = [it for it in cluster.group_notes(settings.group("scorer")) if it.startswith("[")]
        status.missing_features = sorted({name for it in notes for name in json.decode(it)})
    if dead := topics.get(names.dead):
        status.dead_letters = count_left(cluster, dead)
    if names.join in topics:
        joins = checkpoints("joiner", names.join, JoinCheckpoint, "events", "labels")
        outcomes = sum((Counter(each.outcomes) for each in joins), Counter[str]())
        counts = [(it.waiting_events, it.waiting_labels, it.held) for it in joins]
        waiting, labels, held = map(sum, zip((0, 0, 0), *counts, strict=True))
        status.join = JoinStatus(waiting, labels, dict(outcomes), held)
    # The topics outlast a history whose last key has been dropped.
    is_dropped = manifest and manifest.job and not manifest.job["history"]
    if has_history and events and not is_dropped:
        histories = checkpoints("enricher", names.history, HistoryCheckpoint, "events")
        status.history = HistoryStatus(sum(each.keys for each in histories))
    return status


def _model_status(manifest: Manifest) -> ModelStatus:
    quality = manifest.progress.quality
    return ModelStatus(
        version=manifest.version,
        age_seconds=max(time.time() - manifest.created, 0.0),
        events=manifest.events,
        classes=manifest.class_counts,
        paused=manifest.progress.paused,
        quality=quality.figures().get("model"),
        prior_quality=quality.figures().get("prior"),
        positive=quality.ranking.positive if quality.ranking else None,
        thresholds=quality.thresholds(*ALERT_RATES),
        fading=quality.short_classes(),
        health=manifest.health,
        threshold=manifest.threshold,
        labels_stopped=feed.warning() if (feed := manifest.progress.feed).is_dead() else None,
    )
