"""`streamnb train` and `streamnb evaluate`, which both replay a file of labelled events."""

from collections import Counter
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from streamnb.atomic import replacing
from streamnb.cli import flags, screen
from streamnb.cli.reading import LabelledFile
from streamnb.configuration import share
from streamnb.errors import InputError, SettingsError
from streamnb.files.names import find

_MODEL = [name for name in flags.MODEL if name != "budget"]  # Its own flag takes a bare share too.
_COUNT: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N", "show_default": True}


@click.command()
@flags.events_file
@flags.model_output
@flags.time
@flags.label_time
@flags.with_file_options
@flags.with_settings("label_delay", *flags.LATE_LABELS, *flags.MODEL)
def train(output: Path, **reading: Any) -> None:
    """Learn a model from a CSV, TSV, JSON Lines or Parquet file.

    The model carries its job. With a [history] table, the keys' past is saved beside it.
    """
    from streamnb import past
    from streamnb.model.engine import Engine

    labelled = LabelledFile(**reading)
    engine, tracker, rows = Engine(labelled.settings.options), labelled.replay.tracker, 0
    engine.job = labelled.settings.stored()  # Its order of labels bears on late features.
    if tracker is not None:
        past.require_replaceable(output)
    for _, chunk, _ in labelled.steps("Learning"):
        chunk.teach(engine)
        rows += len(chunk) - sum(map(bool, chunk.replaces))
    schema = engine.predictor(exact=True).schema
    kinds = Counter({"numeric": 0, "categorical": 0})
    kinds.update("numeric" if feature.is_numeric else feature.family for feature in schema)
    *first, last = (f"{count:,} {kind}" for kind, count in kinds.items())
    origin = "" if tracker is None else past.save_trained(tracker, output)
    settings, order = labelled.settings, chunk.origin.order
    if settings.history and not settings.history.time_format:  # Later events may not show it.
        settings = replace(settings, history=replace(settings.history, time_format=order))
    engine.carry(settings.stored(), origin)
    # On a topic the mapping would let these through: it names them, or spells them otherwise.
    engine.drop(chunk.origin.ignored - ({*settings.mapping.ignore} - {*settings.mapping.paths}))
    engine.save(output)
    screen.warn_of(engine.health())
    screen.say(
        f"Learned {rows:,} events of {len(engine.classes):,} classes, with "
        f"{', '.join(first)} and {last} features, into {output}"
    )
    if tracker is not None:
        screen.say(f"Saved the past of {len(tracker):,} keys in {past.beside(output)}")


@click.command()
@flags.events_file
@click.option("--block", default=32, help="Events to predict before learning them.", **_COUNT)
@click.option("--limit", help="Read only N events.", **_COUNT)
@click.option("--compare", is_flag=True, help="Run every density family side by side.")
@click.option("--holdout", metavar="SHARE", help="Score only the file's end, such as 40%.")
@flags.positive
@click.option("--budget", metavar="[CLASS=]SHARE", help="Keep alerts to this share, such as 0.5%.")
@flags.as_json
@click.option("--report", type=flags.OUTPUT_FILE, help="Write an HTML page with plots.")
@click.option("--predictions", type=flags.OUTPUT_FILE, help="Write each scored event's posterior.")
@flags.time
@flags.label_time
@flags.with_file_options
@flags.with_settings("label_delay", *flags.LATE_LABELS, *_MODEL)
def evaluate(
    block: int,
    compare: bool,
    holdout: str | None,
    positive: str | None,
    budget: str | None,
    as_json: bool,
    report: Path | None,
    predictions: Path | None,
    **reading: Any,
) -> None:
    """Test, then train, on a labelled file: accuracy, calibration and thresholds."""
    from streamnb.evaluation import figures
    from streamnb.evaluation.prequential import Evaluation
    from streamnb.events.posteriors import PosteriorWriter

    labelled = LabelledFile(**reading)
    if report:
        if not (find_spec("matplotlib") and find_spec("jinja2")):
            raise SettingsError("--report needs matplotlib and Jinja; install streamnb[report]")
        from streamnb.evaluation.report import Sample, render

        sample = Sample()
    if holdout is not None:
        block = max(round((1 - share(holdout)) * labelled.tallies[0].total()), 1)
    options = labelled.settings.options
    if budget:
        name, _, amount = budget.rpartition("=")
        allowed, name = share(amount), name or _class_of_alerts(labelled, positive)
        options = replace(options, threshold=None, budget={name: allowed})
    if positive and options.budget and not find(positive, options.budget):
        raise SettingsError("--positive and the budget must name the same class")
    evaluation = Evaluation(
        options,
        block,
        compare=compare,
        holdout=bool(holdout),
        positive=next(iter(options.budget or ()), positive),
        labels_came=labelled.replay.labels_came,
        history=labelled.settings.history,
    )
    for trial in (evaluation.model, *evaluation.rivals.values()):
        trial.engine.job = labelled.settings.stored()  # It bears on late features and findings.
    with replacing(predictions) if predictions else nullcontext() as lines:
        for step in labelled.steps("Evaluating"):
            for predictor, events in evaluation.feed(step):
                if lines:
                    rows, _ = predictor.encode(events.features)
                    writer = PosteriorWriter(predictor, 0)
                    lines.write(writer.write(events.ids, rows, events.fields or None).text.data)
            if report and step.events:
                sample.add(step.events)
        if not evaluation.model.scores.rows:
            advice = "a larger --holdout" if holdout else "a smaller --block"
            raise InputError(
                f"{labelled.file}: none of its {evaluation.rows} events has a known label and "
                f"some weight, and comes after the first block of {block} and the first label, so "
                f"there is nothing to score; give {advice}"
            )
        evaluation.model.scores.positive()  # Raises if it never came.
    screen.warn_of(evaluation.model.engine.health())
    if as_json:
        screen.say_json(evaluation.figures(), indent=2)
    else:
        ranked = figures.positive(evaluation)
        for line in filter(None, (figures.method(evaluation), ranked)):
            screen.say(line)
        thresholds = [figures.thresholds(evaluation.thresholds())] if ranked else []
        for table in figures.models(evaluation), *thresholds, figures.classes(evaluation):
            click.echo()
            screen.say_table(table, right=range(1, 6))
        for line in filter(None, (figures.budget(evaluation), figures.caveat(evaluation))):
            click.echo()
            screen.say(line)
    if report:
        name = "standard input" if labelled.file == "-" else Path(labelled.file).name
        report.write_text(render(name, evaluation, sample), "utf-8")


def _class_of_alerts(labelled: LabelledFile, positive: str | None) -> str:
    """A model must know it before it learns, and only the whole file shows which class is rare."""
    from streamnb.evaluation.ranking import ranked_by_weight

    if positive:
        names = labelled.tallies[0] if Path(labelled.file).is_file() else ()
        return find(positive, names) or positive
    for name in ranked_by_weight(*labelled.tallies):
        return name
    raise SettingsError("no class is rare, so --budget needs --positive CLASS")
