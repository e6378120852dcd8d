"""`streamnb status`."""

from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from streamnb.cli import flags, screen
from streamnb.cli.connection import connect
from streamnb.settings import Settings

if TYPE_CHECKING:
    from streamnb.service.admin.status import Status


@click.command()
@flags.with_settings(*flags.KAFKA)
@flags.as_json
def status(settings: Settings, as_json: bool) -> None:
    """Show the model's version, age and recent quality, and each role's lag."""
    from streamnb.evaluation.figures import thresholds
    from streamnb.service.admin.status import read_status

    with closing(connect(settings)) as cluster:
        found = read_status(cluster, settings)
    if as_json:
        screen.say_json(found)
        return
    screen.say_table(_rows(found))
    if found.model and found.model.thresholds:
        click.echo()
        screen.say_table(thresholds(found.model.thresholds), right=(1, 2, 3))


def _rows(status: "Status") -> Iterator[tuple[str, str]]:
    from streamnb.evaluation.figures import in_a_line
    from streamnb.model.health import about_missing

    yield "name", status.name
    if model := status.model:
        age = timedelta(seconds=round(model.age_seconds))
        yield "model", f"version {model.version}, {age} old, from {model.events:,} labelled events"
        yield "learning", "PAUSED" if model.paused else "on"
        yield "classes", screen.ranked(model.classes)
        if model.positive:
            yield "rare class", model.positive
        for title, it in (("recent quality", model.quality), ("the prior's", model.prior_quality)):
            yield title, in_a_line(it) if it else "not measured yet"
        for name, threshold in (model.threshold or {}).items():
            yield "threshold", f"{name}={threshold:.4g}"
        if model.labels_stopped:
            yield "warning", model.labels_stopped
        for name in model.fading:
            yield "warning", f"class {name!r} gets far fewer labels than an older version expects"
        for finding in (*about_missing(status.missing_features), *model.health):
            yield "warning", finding.message
    else:
        yield "model", "none published yet" if "learner" in status.lag else "a topic is missing"
    for role, lag in status.lag.items():
        tasks = status.tasks.get(role, 1)
        yield f"{role} lag", f"{lag:,} offsets" + (f", over {tasks} tasks" if tasks > 1 else "")
    if status.dead_letters is not None:
        yield "dead letters", f"{status.dead_letters:,} offsets"
    else:
        yield "dead letters", "their topic is missing; a role will stall at its next letter"
    if status.history:
        yield "history", f"{status.history.keys:,} keys"
    if join := status.join:
        yield "join pending", f"{join.pending_events:,} events, {join.pending_labels:,} labels"
        if join.held:
            yield "join held", f"{join.held:,} labelled events, until their turns or windows"
        yield "join outcomes", screen.ranked(join.outcomes) or "none yet"
