"""`streamnb evaluate`: how well a model would have done on a file, event by event."""

import logging
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import click

from streamnb.cli import screen
from streamnb.cli.configuration import MODEL, with_settings
from streamnb.cli.file_options import EVENTS_FILE, OUTPUT_FILE, check_output, with_file_options
from streamnb.cli.reading import read_file
from streamnb.errors import InputError, SettingsError
from streamnb.files.options import FileOptions
from streamnb.settings import Settings


def _share(_context: object, _flag: object, given: str | None) -> float | None:
    if given is None:
        return None
    with suppress(ValueError):
        share = float(given[:-1] + "e-2" if given.endswith("%") else given)
        if 0 < share < 1:
            return share
    raise click.BadParameter(f"give a share such as 0.5% or 0.005, below 100%; got {given!r}")


@click.command()
@click.argument("file", type=EVENTS_FILE)
@click.option(
    "--block",
    type=click.IntRange(min=1),
    default=32,
    show_default=True,
    metavar="N",
    help="Events to predict before learning them.",
)
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Read only N events.")
@click.option("--compare", is_flag=True, help="Run every density family side by side.")
@click.option(
    "--holdout",
    metavar="SHARE",
    callback=_share,
    help="Score only the end of the file, such as 40%, with the model of all before it.",
)
@screen.positive
@click.option(
    "--budget",
    metavar="SHARE",
    callback=_share,
    help="Find the threshold at which this share of events, such as 0.5%, are alerts.",
)
@screen.as_json
@click.option("--report", type=OUTPUT_FILE, metavar="FILE.html", help="Write a page with plots.")
@with_file_options
@with_settings(*MODEL)
def evaluate(
    file: str,
    block: int,
    limit: int | None,
    compare: bool,
    holdout: float | None,
    positive: str | None,
    budget: float | None,
    as_json: bool,
    report: Path | None,
    file_options: FileOptions,
    settings: Settings,
) -> None:
    """Test, then train, on a labelled file: accuracy, calibration and thresholds."""
    from streamnb.evaluation import figures
    from streamnb.evaluation.prequential import Evaluation
    from streamnb.evaluation.sample import Sample

    if report:
        check_output(report, "--report", made_from=file)
        if not (find_spec("matplotlib") and find_spec("jinja2")):
            raise SettingsError("--report needs matplotlib and Jinja; install streamnb[report]")
    if holdout:
        block = max(round((1 - holdout) * _count(file, file_options, settings, limit)), 1)
    evaluation = Evaluation(
        settings.options,
        block,
        compare=compare,
        holdout=bool(holdout),
        positive=positive,
        budget=budget,
    )
    sample = Sample()
    for chunk in read_file("Evaluating", file, file_options, settings, limit=limit):
        evaluation.feed(chunk)
        if report:
            sample.add(chunk)
    if not evaluation.model.scores.rows:
        raise InputError(
            f"{file}: nothing is left to score after the first block of {block}, as there are "
            f"only {evaluation.rows} events; give a "
            + ("larger --holdout" if holdout else "smaller --block")
        )
    if not evaluation.model.scores.positive() and budget:
        raise SettingsError("no class is rare, so --budget needs --positive CLASS")

    screen.warn(evaluation.model.engine.health())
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
        from streamnb.evaluation.report import render

        name = "standard input" if file == "-" else Path(file).name
        report.write_text(render(name, evaluation, sample), "utf-8")


def _count(file: str, options: FileOptions, settings: Settings, limit: int | None) -> int:
    if file == "-" or not Path(file).is_file():
        raise SettingsError("--holdout reads the events twice, so it needs a file and not a pipe")
    logging.disable(logging.WARNING)  # The second reading gives the same warnings.
    try:
        return sum(map(len, read_file("Counting", file, options, settings, limit=limit)))
    finally:
        logging.disable(logging.NOTSET)
