"""Commands to the learner, as records on the control topic, and what each one does."""

import logging
import uuid
from contextlib import closing
from typing import Any, Literal

import msgspec
from msgspec.structs import asdict, replace

from streamnb.errors import ModelFileError, SettingsError
from streamnb.events.mapping import FieldMap, Mapper
from streamnb.job import Job, LabelRules, combined
from streamnb.model.engine import Engine
from streamnb.model.input.values import shown
from streamnb.model.state import DECISIONS
from streamnb.past import require_times
from streamnb.service.learner.store import LearnerInput, ModelStore
from streamnb.service.runtime.topics import Position, require_partition_by, require_window
from streamnb.service.versions.gaps import Gap, lacking_in
from streamnb.service.versions.model_topic import ModelTopic, uploaded
from streamnb.service.versions.quality import Quality
from streamnb.service.versions.snapshots import Manifest, Past, unfit_because
from streamnb.service.versions.starting import require_default_class
from streamnb.settings import Settings
from streamnb.transport.outgoing import Outgoing
from streamnb.transport.ports import Cluster, Offsets, Topic

_SHARED = "time", "time_format", "expire", "max_keys"  # By all of a history's features.
log = logging.getLogger(__name__)


class Command(msgspec.Struct, frozen=True, omit_defaults=True):
    """Each `action` reads only its own fields."""

    action: Literal["pause", "resume", "set", "rollback", "import", "promote"]
    id: str = ""
    note: str | None = None  # What `model list` shows beside the version that it makes.
    model_topic_id: str = ""  # So that a model begun afresh does not obey the last one's commands.
    # For set: `job` has parts to lay over the model's, `unlearned` what it adds for a challenger.
    options: dict[str, Any] = {}
    drop: tuple[str, ...] = ()
    job: dict[str, Any] | None = None
    unlearned: tuple[str, ...] = ()
    asked: tuple[str, ...] = ()  # The keys of `job` that its file had.
    version: int = 0  # For rollback.
    resume_from: int | None = None  # For rollback and import, in milliseconds since 1970.
    # For import and promote, whose model is on the topic ahead of them, between these offsets.
    start: int = 0
    end: int = 0
    purge: bool = False
    has_past: bool = False  # Whether a history file was sent too, under the id and "h".
    labelled: Position = Position()  # How far a promoted model has learned.
    left_out: tuple[Gap, ...] = ()  # As in its `Progress`.


def send(cluster: Cluster, topic: str, records: Outgoing) -> int:
    """Write to a control topic. Returns the last record's offset."""
    with closing(cluster.writer(None)) as writer:
        writer.send(control := cluster.topics(topic)[topic].partitions[0], records)
        return writer.commit({}, None)[control]


def carry_out(command: Command, store: ModelStore, feed: LearnerInput) -> str:
    """Returns the reply. A command that is refused raises, and changes nothing."""
    before, action = asdict(store.engine.options), command.action
    message = f"published version {store.version + 1}: {command.note or action}"
    if action in ("pause", "resume"):
        store.note(paused=action == "pause")
        message = "learning is paused" if action == "pause" else "learning has resumed"
    elif action == "set" and (command.job or command.drop):
        _adopt(store, _with_new_job(store, command))
    elif action == "set":
        store.engine.change(**command.options)
    elif action == "rollback":
        message = _roll_back(command, store, feed)
    else:
        feed.seek(_replace_model(command, store, feed.positions))
    changed = {name for name, it in before.items() if getattr(store.engine.options, name) != it}
    store.note(commanded=tuple(sorted(changed.union(store.progress.commanded))))
    store.publish_for(action, command.note)
    lost = [it for it in DECISIONS if before[it] and not getattr(store.engine.options, it)]
    if lost and action != "set":
        message += f"; it has lost its {' or '.join(lost)}"
    return message


def _adopt(store: ModelStore, engine: Engine) -> None:
    new = store.settings.under(engine.job, engine.features)
    require_default_class(engine, store.settings, new)
    if new.label_rules.closes(0) > store.settings.label_rules.closes(0):
        require_window(store.share.cluster, new)  # Or no joiner would start again.
    if _keys(new) - _keys(store.settings):  # Or an enricher might not.
        require_partition_by(store.share.cluster, new, "its learner")
    store.adopt(engine)


def _keys(job: Job) -> set[tuple[str, ...]]:
    return {it.key for it in job.history.expanded().features.values()} if job.history else set()


def _roll_back(command: Command, store: ModelStore, feed: LearnerInput) -> str:
    cluster, labelled = store.share.cluster, store.labelled
    with closing(ModelTopic(cluster, store.share.names.model)) as topic:
        old, _, model = topic.kept(store.newest, command.version)
        kept = store.newest.versions() if store.newest else ()
        later = {it.version for it in kept} & {old.version + 1}
        following = [topic.kept(store.newest, it, with_model=False).manifest for it in later]
    _require_fit(old, f"version {old.version}", store.settings.min_labels)
    engine, was = Engine.from_bytes(model), old.progress
    if old.kinds is None:  # No version of format 1 has a job.
        engine.carry(store.engine.job)
    job, live = Job.of(engine.job), Job.of(store.engine.job)
    if job.label_rules.window < live.label_rules.window:  # Waiting events would be closed.
        job = replace(job, window=live.window)
    # Unless it is aimed at a change of mapping, it is for bad labels, whose cause may be mended.
    if all(Job.of(it.job).mapping == job.mapping for it in following):
        job = job.reading_as(live.mapping, engine.features)
    # The learner's file may hold the change that is being undone.
    if is_redone := old.kinds is not None and any(it.job != old.job for it in following):
        redone = Job.of(store.settings.under(job.stored(), engine.features).stored())
        is_redone = replace(redone, outdates=job.outdates) != job
    if is_redone or job != Job.of(engine.job):
        outdates = store.settings.job_digest() if is_redone else live.outdates
        engine.carry(replace(job, outdates=outdates).stored())
    offsets, outcome = plan_rollback(cluster, labelled, old, feed.positions, command.resume_from)
    starts = cluster.starts(labelled.partitions) | was.labelled.within(labelled)
    start, end = Position.of(labelled, starts), Position.of(labelled, offsets)
    gaps = (*was.left_out, *[Gap(start, end)] * (start != end))
    learned = store.engine.features
    _adopt(store, engine)
    # Waiting events still have these. Those whose labels come late would be known by them.
    gone = live.features_beyond(store.settings, learned) - {*engine.features}
    engine.drop(gone, shelved=gone)
    store.note(quality=was.quality, feed=was.feed, left_out=gaps)
    feed.seek(offsets)
    return f"rolled back to version {command.version}; this {outcome}"


def plan_rollback(
    cluster: Cluster, labelled: Topic, old: Manifest, current: Offsets, resume_from: int | None
) -> tuple[Offsets, str]:
    """Where learning goes on after a rollback from offsets `current` to version `old`.

    The command line and the learner agree because both work it out here.
    """
    _require_fit(old, f"version {old.version}", 0)  # Only the learner knows `min_labels`.
    partitions = labelled.partitions
    starts, ends = cluster.starts(partitions), cluster.ends(partitions)
    learned = starts | old.progress.labelled.within(labelled)
    if resume_from is not None and not old.progress.labelled.is_of(labelled):
        # The topic may be a copy, whose offsets that version never knew.
        resume_from = max(resume_from, int(1000 * old.created) + 1)
    chosen = current if resume_from is None else cluster.offsets_at(partitions, resume_from)
    # Never before the old version's own offsets, or events would be learned twice.
    offsets = {each: max(learned[each], chosen.get(each, starts[each])) for each in partitions}
    message = f"leaves out {_ranges(learned, offsets) or 'no labelled offsets'}"
    if ahead := _ranges(offsets, ends):
        message += f"; still to be learned: {ahead}"
    return offsets, message


def _replace_model(command: Command, store: ModelStore, offsets: Offsets) -> Offsets:
    """Import or promote. Returns where learning goes on, which is `offsets` by default."""
    cluster, names, labelled = store.share.cluster, store.share.names, store.labelled
    model = uploaded(cluster, names.control, command.id, command.start, command.end)
    try:
        engine = Engine.from_bytes(model)
    except ModelFileError as error:
        loss = f"the model is no longer whole on {names.control!r} ({error})"
        raise SettingsError(f"{loss}; send it again") from None
    _require_fit(engine, "that model", store.settings.min_labels)
    if command.has_past:
        require_times(Job.of(engine.job).history, store.settings.history)
    _inherit(engine, store.engine, is_import=command.action == "import")
    gaps = store.progress.left_out
    if command.action == "promote":  # It goes on from its own offsets, to learn each label once.
        if not (offsets := command.labelled.within(labelled)):
            raise SettingsError(
                f"that model does not learn from {names.labelled!r}, so its offsets mean nothing "
                "here; use `model export` and `model import`"
            )
        starts = cluster.starts(labelled.partitions)
        if lost := _ranges(starts | offsets, starts):
            raise SettingsError(f"that model has yet to learn {lost}, which have been deleted")
        for gap in (own := lacking_in(command.left_out, store.progress.left_out)):
            if bad := learned_of(gap, store, offsets):
                raise SettingsError(
                    f"that model has learned {bad}, which were rolled back here; first roll it "
                    "back to before them with --resume-from version, and it will pass over them"
                )
        gaps = (*command.left_out, *own)
    elif command.resume_from is not None:
        start = Position.of(labelled, offsets)
        offsets = cluster.offsets_at(labelled.partitions, command.resume_from)
        gaps = tuple(gap for gap in gaps if learned_of(gap, store, offsets))  # Not those ahead.
        if command.purge and _ranges(start.within(labelled), offsets):  # The file lacks those.
            gaps += (Gap(start, Position.of(labelled, offsets)),)
    _adopt(store, engine)
    store.note(left_out=gaps)
    past = Past(f"{command.id}h", command.start, command.end)
    store.note(quality=Quality(), past=past if command.has_past else store.progress.past)
    store.purge = command.purge
    return offsets


def learned_of(gap: Gap, store: ModelStore, offsets: Offsets) -> str:
    """In words, the part of a gap that is still on the topic and comes before `offsets`."""
    spans = {each: gap.offsets(store.labelled, each) for each in offsets}
    kept = store.share.cluster.starts(offsets)
    starts = {it: max(at, spans[it].start) for it, at in kept.items()}
    return _ranges(starts, {it: min(at, spans[it].stop) for it, at in offsets.items()})


def _with_new_job(store: ModelStore, command: Command) -> Engine:
    """A copy of the live model, after `model set` with --job or --drop."""
    engine, given = Engine.from_bytes((live := store.engine).to_bytes()), Job.of(command.job)
    job = whole = Job(**combined(live.job or {}, given, command.asked, live.features))
    if command.unlearned:
        _require_unharmed(store.settings, job, live.features)
    else:  # What it names may be in the job already, for a challenger alone.
        added = job.features_beyond(store.settings, live.features) | {*given.mapping.paths}
        engine.vocabulary.undrop((added | given.features_beyond(Job(), ())) & live.shelved)
        engine.vocabulary.undrop(_named_again(given, job, live))
        job = replace(job, outdates=store.settings.job_digest())
    names, known = set(command.drop), set(live.features)
    if history := job.history:
        # A field that gives the label away, or may not be used, does so through `keys` too.
        made = {it: history.made_from(it) & known for it in names}
        known |= {*history.features, *history.keys, *(it for it in names if made[it])}
        gone = names & set(history.keys)
        names = names.union(*made.values())
        names |= {name for name in live.features if history.keys_of(name) & gone}
        features = {name: it for name, it in history.features.items() if name not in names}
        keys = tuple(key for key in history.keys if key not in gone)
        rest = history if keys else history.expanded()  # That clears what only applies to keys.
        kept = replace(rest, features=features, keys=keys) if keys or features else None
        job = replace(job, history=kept, withheld=job.withheld if kept else history.drop)
    if (unknown := names - known) or (live.events and names >= set(live.features)):
        why = f"has no {shown(sorted(unknown))}" if unknown else "would have no feature left"
        raise SettingsError(f"the model {why}; its features are {shown(live.features)}")
    engine.carry(job.stored())
    engine.drop(names | job.features_beyond(whole, known))  # Or a former key returns as a field.
    engine.drop({*command.unlearned} - {*live.features}, shelved=command.unlearned)
    engine.change(**command.options)
    return engine


def _named_again(given: Job, job: Job, live: Engine) -> set[str]:
    """The statistics that are `given`, and all in `job` of a given key that was dropped whole."""
    if not (given.history and (history := job.history)):
        return set()
    made = job.features_beyond(Job(), live.features) - {*job.mapping.paths, *history.features}
    dropped, learned = made & live.vocabulary.dropped, made & {*live.features}
    keys = {key for key in given.history.keys if any(it.startswith(f"{key}.") for it in dropped)}
    keys -= {key for key in keys if any(it.startswith(f"{key}.") for it in learned)}
    return {*given.history.features, *(it for it in dropped if history.keys_of(it) & keys)}


def _inherit(engine: Engine, live: Engine, *, is_import: bool) -> None:
    """Give a model that replaces `live` its job, and its rule for alerts unless it has one."""
    own, other = Job.of(live.job), Job.of(engine.job)
    if is_import and (live.events or own.mapping != FieldMap()):
        _require_left_out(engine, live, own, other)
        # A file's mapping is of the file. The live one is of the topics.
        known = set(live.features) - own.mapping.paths.keys()
        named = {name: paths for name, paths in other.mapping.paths.items() if name not in known}
        other = replace(other, mapping=FieldMap(named={**named}, ignore=other.mapping.ignore))
    elif not is_import:  # A challenger runs no joiner, so it may not have followed these.
        joined = {it: getattr(own.mapping, it) for it in ("id", "id_from_key", "labels")}
        other = replace(other, mapping=replace(other.own_mapping(), **joined))
    # A shorter window would close waiting events for good. A file fills in only what is not set.
    rules = {name: getattr(own, name) for name in (*LabelRules._fields, "outdates")}
    kept = {name: it for name, it in rules.items() if not is_import or it != getattr(Job(), name)}
    kept |= {"label_order": own.label_order} if own.default_label and live.events else {}
    learned = () if is_import else live.features  # After a rollback those may be a former key's.
    job = Job(**combined(live.job or {}, replace(other, inherited=None, **kept), (), learned))
    if is_import and live.events:
        _require_classes(engine, live, job)
    engine.carry(job.stored())
    has = engine.options
    lacking = [] if has.threshold or has.budget or has.costs else ["threshold", "budget", "costs"]
    lacking += ["priors"] if is_import and not has.priors else []
    try:
        engine.change(**{it: value for it in lacking if (value := getattr(live.options, it))})
    except SettingsError as error:
        raise SettingsError(f"{error}; remove that first with `model set`") from None
    engine.drop(live.vocabulary.dropped - {*engine.features} if is_import else (), live.shelved)


def ask_champion(cluster: Cluster, settings: Settings, manifest: Manifest) -> str | None:
    """Have a challenger's champion add its new features. Returns the command's id, if any."""
    history, paths, name = settings.history, settings.mapping.paths, settings.champion
    if not (name and history):
        return None
    theirs = Settings(name=name).under(manifest.job)
    if new := settings.features_beyond(theirs, manifest.features) - {*manifest.features}:
        # What the champion reads stays on its topics. What it does not must not get there now.
        old, own = (Mapper(it.mapping).feature_path for it in (theirs, settings))
        drop = tuple(n for n in history.drop if old(n) != own(n) and n not in manifest.features)
        given = (settings.own_job or settings).history or history  # The rest was the champion's.
        table = replace(history, drop=drop, **{it: getattr(given, it) for it in _SHARED})
        job = {"mapping": FieldMap(named=dict(paths)), "history": table}
        note, unlearned = f"features for {settings.name}", tuple(sorted(new))
        command = Command("set", uuid.uuid4().hex, note, job=job, unlearned=unlearned)
        send(cluster, theirs.topics.control, Outgoing.of([msgspec.json.encode(command)]))
        log.info("learner: has asked %r to add this name's history features", name)
        return command.id
    return None


def _require_fit(model: Manifest | Engine, title: str, min_labels: int) -> None:
    if reason := unfit_because(model, min_labels):
        raise SettingsError(f"scorers would not serve {title}: {reason}")


def _require_unharmed(own: Settings, asked: Job, learned: list[str]) -> None:
    """What a challenger has `asked` for must neither change nor hold up its champion's scores."""
    if own.history is None and own.role == "learner":
        raise SettingsError("its scorers would wait for an enricher; give it a [history] first")
    names = _SHARED if own.history else ()
    changed = [it for it in names if getattr(own.history, it) != getattr(asked.history, it)]
    if changed := changed or sorted(own.features_beyond(asked, learned) & {*learned}):
        raise SettingsError(f"that would change its own {shown(changed)}; use its [history] table")


def _require_left_out(engine: Engine, live: Engine, own: Job, other: Job) -> None:
    """A file trained under an `other` job may hold what the live model's `own` keeps from it."""
    names = live.vocabulary.dropped - {*live.shelved, *(engine.options.features or ())}
    names |= {*own.mapping.ignore} - {*own.mapping.paths}
    names -= {*other.mapping.paths, *live.features}
    names |= {*(own.history.drop if own.history else ())}
    worked_out = {it for it in names if other.history and other.history.keys_of(it) - {it}}
    if back := sorted(names.intersection(engine.features) - worked_out):
        raise SettingsError(
            f"that model has learned {shown(back)}, which the live name ignores or has dropped; "
            "train it with --ignore, or bring back a dropped one with --features, and an ignored "
            "one under named in [mapping]"
        )


def _require_classes(engine: Engine, live: Engine, job: Job) -> None:
    """Labels that the file does not know would be learned as new classes, beside its own."""
    default, aliases = job.label_rules.default_label, job.mapping.aliases
    coming = [default] if default else [aliases.get(it, it) for it in live.class_counts]
    if engine.class_counts.keys().isdisjoint(coming):
        raise SettingsError(
            f"that model's classes are {shown([*engine.class_counts])}, but labels here are "
            f"{shown(coming)}; train it with aliases under [mapping] that give it those"
        )


def _ranges(starts: Offsets, ends: Offsets) -> str:
    ranges = [(it, starts[it], end - 1) for it, end in sorted(ends.items()) if starts[it] < end]
    return ", ".join(f"{partition} offsets {first} to {last}" for partition, first, last in ranges)
