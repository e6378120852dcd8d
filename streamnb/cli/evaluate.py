"""`streamnb evaluate`: how well a model would have done on a file, event by event."""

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
@screen.as_json
@click.option("--report", type=OUTPUT_FILE, metavar="FILE.html", help="Write a page with plots.")
@with_file_options
@with_settings(*MODEL)
def evaluate(
    file: str,
    block: int,
    limit: int | None,
    compare: bool,
    as_json: bool,
    report: Path | None,
    file_options: FileOptions,
    settings: Settings,
) -> None:
    """Test, then train, on a labelled file: accuracy, log loss and calibration."""
    from streamnb.evaluation import figures
    from streamnb.evaluation.prequential import Evaluation
    from streamnb.evaluation.sample import Sample

    if report:
        check_output(report, "--report", made_from=file)
        if not (find_spec("matplotlib") and find_spec("jinja2")):
            raise SettingsError("--report needs matplotlib and Jinja; install streamnb[report]")
    evaluation, sample = Evaluation(settings.options, block, compare=compare), Sample()
    for chunk in read_file("Evaluating", file, file_options, settings, limit=limit):
        evaluation.feed(chunk)
        if report:
            sample.add(chunk)
    if not evaluation.model.scores.rows:
        raise InputError(
            f"{file}: nothing is left to score after the first block of {block}, as there are "
            f"only {evaluation.rows} events; give a smaller --block"
        )

    screen.warn(evaluation.model.engine.health())
    if as_json:
        screen.say_json(evaluation.figures(), indent=2)
    else:
        click.echo(figures.method(evaluation))
        for table in (figures.models(evaluation), figures.classes(evaluation)):
            click.echo()
            screen.say_table(table, right=(1, 2, 3))
        if caveat := figures.caveat(evaluation):
            click.echo(f"\n{caveat}")
    if report:
        from streamnb.evaluation.report import render

        name = "standard input" if file == "-" else Path(file).name
        report.write_text(render(name, evaluation, sample), "utf-8")
