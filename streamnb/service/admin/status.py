"""What `streamnb status` shows. The fields are the keys of its JSON, so they are public."""

import time
from contextlib import closing

from msgspec import Struct

from streamnb.errors import ServiceError
from streamnb.evaluation.ranking import ALERT_RATES, Threshold
from streamnb.model.health import Finding
from streamnb.service.admin.letters import count_left
from streamnb.service.enrich import checkpoints as enrich_checkpoints
from streamnb.service.input.slices import lag_behind
from streamnb.service.join import checkpoints
from streamnb.service.versions.model_topic import ModelTopic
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


class JoinStatus(Struct):
    pending_events: int
    pending_labels: int
    outcomes: dict[str, int]
    held: int  # Joined, and waiting for their windows to close.


class HistoryStatus(Struct):
    keys: int


class Status(Struct):
    name: str
    model: ModelStatus | None
    lag: dict[str, int]  # By role, in offsets.
    dead_letters: int | None  # Not yet replayed. New ones count in offsets, markers included.
    join: JoinStatus | None
    history: HistoryStatus | None = None


def read_status(cluster: Cluster, settings: Settings) -> Status:
    names = settings.topics
    topics = cluster.existing(
        names.model, names.labelled, names.events, names.labels, names.join, names.dead
    )
    has_history = len(found := cluster.existing(names.history, names.enriched)) == 2
    topics |= found if has_history else {}
    if topics.keys().isdisjoint([names.model, names.join, names.history]):
        raise ServiceError(
            f"topic {names.model!r} cannot be found; "
            "check --name and the permissions, or start `streamnb run`"
        )
    status = Status(settings.name, None, {}, None, None)

    def lag(topic: Topic, read: Offsets) -> int:
        positions = cluster.starts(topic.partitions) | read
        return sum(lag_behind(cluster.ends(topic.partitions), positions).values())

    if names.model in topics:
        with closing(ModelTopic(cluster, names.model)) as model_topic:
            newest = model_topic.newest(with_model=False)
        status.model = newest and _model_status(newest.manifest)
        if labelled := topics.get(names.labelled):
            read = newest.manifest.progress.labelled.within(labelled) if newest else {}
            status.lag["learner"] = lag(labelled, read)
    if events := topics.get(names.events):
        status.lag["scorer"] = lag(events, cluster.group_offsets(settings.group("scorer")))
    if dead := topics.get(names.dead):
        status.dead_letters = count_left(cluster, settings, dead)
    if names.join in topics:
        with closing(cluster.reader()) as reader:
            last = checkpoints.newest(cluster, reader, names.join)
        status.join = JoinStatus(last.waiting_events, last.waiting_labels, last.outcomes, last.held)
        inputs = ((events, last.events), (topics.get(names.labels), last.labels))
        status.lag["joiner"] = sum(lag(topic, at.within(topic)) for topic, at in inputs if topic)
    if has_history and events:
        with closing(cluster.reader()) as reader:
            history = enrich_checkpoints.newest(cluster, reader, names.history)
        status.history = HistoryStatus(history.keys)
        status.lag["enricher"] = lag(events, history.events.within(events))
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
    )
