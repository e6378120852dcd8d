"""Finding snapshots without reading all of the model topic, and the model and job to start from."""

import logging
import sys
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from streamnb import past
from streamnb.container import NewerFormat
from streamnb.errors import ModelFileError, SettingsError
from streamnb.events.mapping import FieldMap
from streamnb.model.engine import Engine
from streamnb.service.input.slices import Log, rows_keyed, scan_kept
from streamnb.service.versions import snapshots
from streamnb.service.versions.snapshots import Manifest, Past, Snapshot, Unreadable
from streamnb.settings import Settings
from streamnb.transport.ports import Cluster, Reader
from streamnb.transport.records import Partition

UPLOAD_KEY = b"model/"  # On the control topic, followed by the id of a file that is sent.
_READINGS = "features", "time_formats"  # The options that say how each field is read.
log = logging.getLogger(__name__)


class ModelTopic(Log):
    """It passes over versions that cannot be read, of which `damaged` is the highest so far."""

    def __init__(self, cluster: Cluster, name: str, reader: Reader | None = None) -> None:
        super().__init__(cluster, Partition(name, 0), reader)
        self.damaged = 0

    def newest(
        self, *, after: int = 0, before: int = sys.maxsize, with_model: bool = True
    ) -> Snapshot | None:
        """The last committed snapshot between two offsets, found backwards from the tail."""
        while True:
            try:
                for tail in self.tails(after, before):
                    snapshot = snapshots.last_snapshot(tail, with_model=with_model)
                    if snapshot and (snapshot.model or not with_model):
                        return snapshot
                if snapshot is None:
                    return None
                raise Unreadable(snapshot.manifest.version, snapshot.offset, "a chunk is missing")
            except Unreadable as error:
                before = self._pass_over(error)

    def load(self, after: int = 0) -> tuple[Snapshot, Engine] | None:
        """The newest version whose model opens."""
        before = sys.maxsize
        while snapshot := self.newest(after=after, before=before):
            try:
                return snapshot, Engine.from_bytes(snapshot.model)
            except NewerFormat:
                raise
            except ModelFileError as error:
                version = snapshot.manifest.version
                before = self._pass_over(Unreadable(version, snapshot.offset, error))
        return None

    def kept(self, newest: Snapshot | None, number: int, *, with_model: bool = True) -> Snapshot:
        """One of the versions that `newest` remembers."""
        for it in (each for each in newest.versions() if each.version == number) if newest else ():
            pieces = self.scan(max(it.offset - it.chunks, 0), it.offset + 1)
            found = snapshots.last_snapshot(pieces, with_model=with_model)
            if found and found.manifest.version == number and (found.model or not with_model):
                return found
            raise SettingsError(f"version {number} is no longer on the model topic")
        hint = "`streamnb model list` shows those that are"
        raise SettingsError(f"version {number} is not kept; {hint}")

    def _pass_over(self, error: Unreadable) -> int:
        if error.version > self.damaged:
            log.error("on topic %r, %s; using the version before", self.partition.topic, error)
        self.damaged = max(self.damaged, error.version)
        return error.offset


def newest_manifest(cluster: Cluster, topic: str) -> Manifest | None:
    with closing(ModelTopic(cluster, topic)) as versions:
        newest = versions.newest(with_model=False) if cluster.existing(topic) else None
    return newest and newest.manifest


def starting_model(cluster: Cluster, settings: Settings) -> tuple[Snapshot | None, Engine]:
    """The newest version if there is one, and the model that a learner would go on from."""
    with closing(ModelTopic(cluster, name := settings.topics.model)) as topic:
        if found := cluster.existing(name) and topic.load():
            return found[0], agreeing(found[1], settings, found[0].manifest)
    return None, first_model(cluster, settings)


def first_model(cluster: Cluster, settings: Settings) -> Engine:
    """That of `--model`, or an empty one. A challenger's reads the fields as its champion does."""
    if settings.model or not settings.champion:
        return seed(settings) or Engine(settings.options)
    own, (_, other) = settings.options, starting_model(cluster, Settings(name=settings.champion))
    readings = {
        name: (getattr(other.options, name) or {}) | (getattr(own, name) or {}) or None
        for name in _READINGS
    }
    engine, job = Engine(replace(own, **readings)), settings.own_job or settings
    # The champion also passes over what it works out or maps for this challenger.
    dropped = other.vocabulary.dropped - {*(own.features or ()), *job.mapping.paths}
    engine.drop([name for name in dropped if not (job.history and job.history.keys_of(name))])
    return engine


def seed(settings: Settings) -> Engine | None:
    """The model of `--model`, which applies only while the model topic is empty."""
    return None if settings.model is None else agreeing(Engine.load(Path(settings.model)), settings)


def agreeing(engine: Engine, settings: Settings, manifest: Manifest | None = None) -> Engine:
    """`engine`, unless a model option was asked for that it was not made with."""
    source = "the stored model" if manifest else settings.model
    commanded = manifest.progress.commanded if manifest else ()
    for name, (value, stored) in unheeded(engine, settings).items():
        if name not in commanded:
            raise SettingsError(
                f"setting {name} is {value!r}, but {source} was made with {stored!r}; "
                "drop the setting, or learn a new model under another --name"
            )
    return engine


def unheeded(engine: Engine, settings: Settings) -> dict[str, tuple[Any, Any]]:
    """The model options that were asked for and that `engine` lacks, each with its own value."""
    found = {}
    for name, value in settings.model_options.items():
        stored = getattr(engine.options, name)
        is_part = name in _READINGS and (value or {}).items() <= (stored or {}).items()
        if value != stored and not is_part:
            found[name] = value, stored
    return found


def with_job(cluster: Cluster, settings: Settings) -> tuple[Settings, Past | None]:
    """The settings under the job of the stored model or of `--model`, and its keys' past."""
    if manifest := newest_manifest(cluster, settings.topics.model):
        return _under(cluster, settings, manifest.job, manifest.features), manifest.progress.past
    if settings.model is None:
        return _under(cluster, settings, None), None
    engine = Engine.load(Path(settings.model))
    settings = _under(cluster, settings, engine.job, engine.features)
    found = past_of_seed(settings, engine)
    if found and settings.history and settings.roles & {"learner", "enricher"}:
        past.load(past.beside(str(settings.model)), engine, settings.history)  # Refuse it early.
    return settings, found


def past_of_seed(settings: Settings, engine: Engine) -> Past | None:
    model = settings.model
    is_wanted = model and settings.past and settings.history and past.is_expected(model, engine)
    return Past(engine.origin or "seed") if is_wanted else None


def uploaded(cluster: Cluster, topic: str, id_: str, start: int, end: int) -> bytes:
    """What is left of a file that was sent in chunks between two offsets."""
    control, key = Partition(topic, 0), UPLOAD_KEY + id_.encode()
    found = scan_kept(cluster, {control: start}, {control: min(end, Log(cluster, control).end())})
    return b"".join(value or b"" for it in found for value in it.only(rows_keyed(it, key)).values())


def _under(
    cluster: Cluster, settings: Settings, job: dict[str, Any] | None, learned: Collection[str] = ()
) -> Settings:
    """A challenger also takes its champion's job, if either has a history or it maps no feature."""
    own = settings.under(job, learned)
    name = settings.champion or _implied_champion(cluster, settings)
    if name in (None, settings.name) or not (manifest := newest_manifest(cluster, f"{name}.model")):
        return own
    theirs = Settings().under(manifest.job)
    is_mapped = own.mapping.paths or own.mapping.features != FieldMap().features
    if is_mapped and not (settings.history or theirs.history or own.inherited):
        return replace(own, champion=name)
    shared = replace(settings, champion=name).under(manifest.job, manifest.features)
    shared = replace(shared, given=None, own_job=shared.given, inherited=theirs.mapping)
    return shared.under(job, learned)


def _implied_champion(cluster: Cluster, settings: Settings) -> str | None:
    """The name whose labels these settings read, unless they have other events or histories."""
    name, is_shared, rest = settings.topics.labelled.rpartition(".labelled")
    # An enricher that is asked for by itself keeps a history of its own.
    if rest or not (is_shared and settings.events_topic) or settings.role == "enricher":
        return None
    if settings.history_topic not in (None, f"{name}.history"):
        return None
    if settings.events_topic == f"{name}.events" or not cluster.existing(f"{name}.events"):
        return name
    scored = {it.topic for it in cluster.group_offsets(f"{name}.scorer")}
    return name if settings.events_topic in scored else None
