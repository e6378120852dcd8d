"""`streamnb score`: posteriors for a file of events, in the shape that the service writes."""

import sys
from pathlib import Path

import click
import numpy as np

from streamnb.cli import flags, screen
from streamnb.cli.reading import progress_bar, request_for
from streamnb.errors import SettingsError
from streamnb.files.options import FileOptions
from streamnb.settings import Settings

# Posteriors written at a time, which bounds memory when there are many classes.
_AT_ONCE = 2**18


@click.command()
@flags.events_file
@click.option(
    "-m", "--model", required=True, type=flags.INPUT_FILE, is_eager=True, help="The model file."
)
@click.option("--history", type=flags.INPUT_FILE, help="The keys' past.  [default: MODEL.snbh]")
@click.option("--save-history", type=flags.OUTPUT_FILE, help="Save the past, with these events.")
@flags.with_file_options
@flags.with_settings("explain", "novelty", "exact", "past")
def score(
    file: str,
    model: Path,
    history: Path | None,
    save_history: Path | None,
    file_options: FileOptions,
    settings: Settings,
) -> None:
    """Write a posterior for each event of FILE, or of standard input if it is -, as JSON Lines."""
    from streamnb import past
    from streamnb.evaluation.replay import Replay
    from streamnb.events.posteriors import PosteriorWriter
    from streamnb.files.reader import read_events
    from streamnb.model.engine import Engine
    from streamnb.model.health import ENOUGH, Absences, Monitor, about_missing, usual_presence
    from streamnb.model.input.values import shown

    if history and not settings.past:
        raise SettingsError("give either --history or --no-past, not both")
    engine = Engine.load(model)
    settings, tracker = settings.under(engine.job, engine.features), None
    if settings.history and settings.past and any(map(settings.history.keys_of, engine.features)):
        tracker = past.load(history or past.beside(model), engine, settings.history)
    replay, past_ends = Replay(settings, tracker=tracker), tracker and tracker.latest
    if replay.tracker is None and (history or save_history):
        raise SettingsError("this model has no [history] table, so there is no past to keep")
    for name, asked in settings.model_options.items():
        if asked != (stored := getattr(engine.options, name)):
            unused = f"the setting {name} is not used, since the model file has {shown(stored)}"
            screen.warn(f"{unused}; give it to `streamnb train`")
    predictor = engine.predictor(exact=settings.exact)
    writer = PosteriorWriter(
        predictor, 0, settings.explain, engine.novelty() if settings.novelty else None
    )
    step = _AT_ONCE // len(predictor.classes)
    verb = None if sys.stdout.isatty() else "Scoring"
    families = {feature.name: feature.family for feature in predictor.schema}
    known = {name: families[name] for name in engine.features}
    if tracker is not None:  # It may have chosen fields that the model has since dropped.
        known = dict.fromkeys(tracker.spec.key_fields, "categorical") | known
        known = dict.fromkeys(tracker.spec.value_fields, "auto") | known
    request, monitor = request_for(file_options, settings, labelled=False, known=known), Monitor()
    usual = usual_presence(engine, filter(settings.needs_a_past, engine.features))
    absences = Absences(ENOUGH)
    with progress_bar(verb) as progress:
        chunks = read_events(file, request, progress)
        # A pipe may never end, so its events are taken in the order in which they come.
        for chunk in replay.to_score(chunks) if Path(file).is_file() else replay.extended(chunks):
            rows, refusals = predictor.encode(chunk.features)
            screen.warn_of(monitor.after_scoring(predictor, rows))
            good = min(refusals, default=len(chunk))
            lacking = dict(zip(predictor.features, np.isnan(rows[:good]).sum(axis=0), strict=True))
            if absences.count(usual, lacking, good):
                screen.warn_of(monitor.news(about_missing(absences.lost)))
            for start in range(0, good, step):
                part = slice(start, min(start + step, good))
                fields = chunk.fields[part] or None
                sys.stdout.buffer.write(writer.write(chunk.ids[part], rows[part], fields).text.data)
            sys.stdout.buffer.flush()
            chunk.raise_first(refusals)
    if past_ends and 1e3 * replay.sorter.highest <= past_ends:
        screen.warn(
            "these events are no later than the end of the keys' past, so their history has seen "
            "their future; for the file that was trained on, give --no-past"
        )
    for message in tracker.findings(ENOUGH) if tracker else ():
        screen.warn(message)
    if save_history and replay.tracker is not None:
        past.save(replay.tracker, save_history)
