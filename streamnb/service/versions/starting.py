"""The model and the job that a process starts from: stored, given by `--model`, or a champion's."""

from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from streamnb import past
from streamnb.errors import SettingsError
from streamnb.events.mapping import FieldMap
from streamnb.job import Job
from streamnb.model.engine import Engine
from streamnb.model.input.values import shown
from streamnb.service.versions.model_topic import ModelTopic, newest_manifest
from streamnb.service.versions.snapshots import Manifest, Past, Snapshot
from streamnb.settings import Settings
from streamnb.transport.ports import Cluster, Missing

_READINGS = "features", "time_formats"  # The options that say how each field is read.


def starting_model(cluster: Cluster, settings: Settings) -> tuple[Snapshot | None, Engine]:
    """The newest version if there is one, and the model that a learner would go on from."""
    with closing(ModelTopic(cluster, name := settings.topics.model)) as topic:
        if found := _is_there(cluster, name) and topic.load():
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
    dropped = {name for name in dropped if not (job.history and job.history.keys_of(name))}
    rolled_back = other.shelved - Job.of(other.job).features_beyond(Job(), other.features)
    engine.drop(dropped - rolled_back, other.shelved)
    return engine


def seed(settings: Settings) -> Engine | None:
    """The model of `--model`, which applies only while the model topic is empty."""
    return None if settings.model is None else agreeing(Engine.load(Path(settings.model)), settings)


def require_default_class(engine: Engine, old: Job, new: Job) -> None:
    """A default label under a new name would take the usual events away from their own class."""
    default, classes = new.label_rules.default_label, engine.classes
    if new.default_label != old.default_label and classes[1:] and default not in (None, *classes):
        raise SettingsError(
            f"default_label is {shown(default)}, but the model's classes are {shown([*classes])}; "
            "name one of those, or first teach it an event of the new class"
        )


def agreeing(engine: Engine, settings: Settings, manifest: Manifest | None = None) -> Engine:
    """`engine`, unless a model option was asked for that it was not made with."""
    source = "the stored model" if manifest else settings.model
    commanded = manifest.progress.commanded if manifest else ()
    if engine.job or not manifest:  # A version of format 1 does not say what its default label was.
        require_default_class(
            engine, Job.of(engine.job), settings.under(engine.job, engine.features)
        )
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
        if settings.stored() is None:  # It has no job, and a topic that is hidden may have one.
            _is_there(cluster, settings.topics.model)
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


def _is_there(cluster: Cluster, topic: str) -> bool:
    """Raises if access is denied, since a topic that may not be seen is not an absent one."""
    with suppress(Missing):
        return bool(cluster.topics(topic))
    return False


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
