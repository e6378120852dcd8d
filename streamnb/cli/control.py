"""`streamnb model` and `streamnb learning`: the versions of a running service, and its learner."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from streamnb.cli import flags, screen
from streamnb.cli.connection import remote
from streamnb.configuration import load_settings
from streamnb.durations import seconds
from streamnb.errors import SettingsError
from streamnb.settings import Settings

_LONGEST_NOTE = 200  # Every manifest repeats the notes of the versions that are kept.
_WAIT = "Seconds to wait for the learner's answer."
_JOB = "A TOML file whose mapping, history and rules for labels are laid over the model's."
_wait = click.option("--wait", type=click.FloatRange(0), default=30, show_default=True, help=_WAIT)
_kafka = flags.with_settings(*flags.KAFKA)


def _resume_from(what: str, last: str) -> flags.Decorator:
    text = (
        f"{what} from this time on: ISO 8601 (UTC unless it says), 15m for that long ago, {last}."
    )
    text += " By default learning goes on from where it is."
    return click.option("--resume-from", metavar="TIME", help=text)


@click.group()
def model() -> None:
    """List, change, replace and roll back the live model."""


@click.group()
def learning() -> None:
    """Pause and resume the learner. Scoring goes on."""


@model.command("list")
@_kafka
@flags.as_json
def list_versions(settings: Settings, as_json: bool) -> None:
    """List the versions that are kept, oldest first."""
    with remote(settings) as service:
        newest = service.snapshot()
    feed, versions = newest.manifest.progress.feed, list[dict[str, Any]]()
    before, mix = dict[str, float](), dict[str, float]()
    for it in newest.versions():
        # Each class's share of the labels that a version added, or of all after a rollback.
        new = {name: count - before.get(name, 0.0) for name, count in it.classes.items()}
        new = it.classes if sum(new.values()) < 0 else {k: max(n, 0.0) for k, n in new.items()}
        if total := sum(new.values()):
            mix = {name: count / total for name, count in new.items()}
        before, created = it.classes, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(it.created))
        figures = {
            key: getattr(it, key) for key in ("events", "accuracy", "log_loss", "prior_log_loss")
        }
        rest = {"labels": mix, "note": it.note, "last_good": it.version == feed.last_good()}
        versions.append({"version": it.version, "created": created, **figures, **rest})
    if as_json:
        screen.say_json(versions)
        return
    for each in versions:
        for key, how in (("accuracy", ".1%"), ("log_loss", ".3f"), ("prior_log_loss", ".3f")):
            each[key] = "-" if each[key] is None else format(each[key], how)
        each["labels"] = ", ".join(f"{name} {it:.1%}" for name, it in each["labels"].items()) or "-"
        mark = "the last good version: labels stopped after it" if each.pop("last_good") else ""
        each["note"] = "; ".join(filter(None, [each["note"], mark]))
    screen.say_table([list(versions[0]), *(list(each.values()) for each in versions)])


@model.command()
@_kafka
@flags.model_output
@click.option("--version", type=int, help="By default the newest.")
def export(settings: Settings, output: Path, version: int | None) -> None:
    """Save a published version as a model file."""
    from streamnb.model.engine import Engine

    with remote(settings) as service:
        snapshot = service.snapshot(version, with_model=True)
    Engine.from_bytes(snapshot.model).save(output)
    screen.say(f"saved version {snapshot.manifest.version} to {output}")
    if (snapshot.manifest.job or {}).get("history"):
        screen.warn("the keys' past stays on its topic, so `score` needs --history or --no-past")


@model.command()
@_kafka
@click.argument("version", type=int)
@_resume_from("Learn again", "now, or version for all that came after it")
@click.option("--dry-run", is_flag=True, help="Only say what would be left out.")
@_wait
def rollback(
    settings: Settings, version: int, resume_from: str | None, dry_run: bool, wait: float
) -> None:
    """Publish an old version's statistics as a new version."""
    moment = 0 if resume_from == "version" else milliseconds(resume_from)
    with remote(settings) as service:
        consequence = service.foresee_rollback(version, moment)
    if dry_run:
        screen.say(f"a rollback to version {version} {consequence}")
        return
    _ask(
        settings,
        "rollback",
        wait,
        version=version,
        resume_from=moment,
        note=f"rollback to {version}",
    )


@model.command("set")
@_kafka
@flags.gathered(
    "given",
    lambda **given: {name: text for name, text in given.items() if text is not None},
    flags.flags_for(["threshold", "budget", "costs", "priors", "features", "time_formats"]),
)
@click.option("--drop", metavar="NAME", multiple=True, help="Forget a feature or a key for good.")
@click.option("--job", type=flags.INPUT_FILE, help=_JOB)
@_wait
def set_options(
    settings: Settings, wait: float, drop: tuple[str, ...], job: Path | None, given: dict[str, str]
) -> None:
    """Change the live model, as a new version. `none` removes one of the first four options.

    A feature that is named in --features or --time-formats starts afresh.
    """
    # Only flags count, since the file and the variables describe the model as it was begun.
    if not (given or drop or job):
        raise SettingsError("give --threshold, --budget, --drop, --job or another change")
    removed = {name: None for name, text in given.items() if text == "none" and name != "features"}
    options = load_settings(None, {}, given | removed).model_options | removed
    new = load_settings(job, {}, {})
    parts = {name: getattr(new, name) for name in new.job_asked if "." not in name}
    changes = {"options": options, "drop": drop, "job": parts, "asked": new.job_asked}
    said = [*sorted(given.items()), *(("drop", it) for it in drop)]
    said += [("job", job.name)] if job else []
    note = "set " + " ".join(f"{name} {text}" for name, text in said)
    _ask(settings, "set", wait, **changes, note=note[:_LONGEST_NOTE])


@model.command("import")
@flags.with_settings(*flags.KAFKA, "past")
@click.argument("file", type=flags.INPUT_FILE)
@click.option("--purge", is_flag=True, help="Retire every older version. It cannot be undone.")
@_resume_from("Learn the labels", "or now")
@_wait
def import_file(
    settings: Settings, file: Path, purge: bool, resume_from: str | None, wait: float
) -> None:
    """Publish a model file as a new version, with the keys' past that is beside it."""
    from streamnb import past
    from streamnb.model.engine import Engine

    note, moment = f"import {file.name}" + ", purge" * purge, milliseconds(resume_from)
    files = [(engine := Engine.load(file)).to_bytes()]
    history = settings.under(engine.job, engine.features).history
    if history and settings.past and past.is_expected(file, engine):
        past.load(past.beside(file), engine, history)
        files.append(past.beside(file).read_bytes())
    _ask(settings, "import", wait, *files, note=note, purge=purge, resume_from=moment)


@model.command()
@_kafka
@click.argument("other_name")
@_wait
def promote(settings: Settings, other_name: str, wait: float) -> None:
    """Publish another name's model as a new version, and learn on from where that one was."""
    with remote(settings) as service:
        screen.say(service.promote(other_name, wait))


@learning.command()
@_kafka
@_wait
def pause(settings: Settings, wait: float) -> None:
    """Stop learning. Labelled events wait on their topic."""
    _ask(settings, "pause", wait)


@learning.command()
@_kafka
@_wait
def resume(settings: Settings, wait: float) -> None:
    """Go on learning from where it was paused."""
    _ask(settings, "resume", wait)


def milliseconds(moment: str | None) -> int | None:
    """A time as Kafka counts it.

    >>> milliseconds("1970-01-01T00:01"), milliseconds("1970-01-01T01:01+01:00")
    (60000, 60000)
    """
    if moment is None:
        return None
    with suppress(ValueError):
        stated = datetime.fromisoformat(moment)
        return round(1000 * stated.replace(tzinfo=stated.tzinfo or UTC).timestamp())
    with suppress(SettingsError):
        if moment[-1:].isalpha():  # A bare number could as well be a Unix time.
            return round(1000 * (time.time() - (0 if moment == "now" else seconds(moment, ""))))
    expected = "a time such as 2026-03-01T14:30Z, 15m or now"
    raise SettingsError(f"--resume-from must be {expected}, got {moment!r}")


def _ask(settings: Settings, action: str, wait: float, *files: bytes, **fields: Any) -> None:
    with remote(settings) as service:
        screen.say(service.ask(action, wait, *files, **fields))
