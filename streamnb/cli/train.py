"""`streamnb train`: a model file from a file of labelled events."""

from collections import Counter
from pathlib import Path

import click

from streamnb.cli import screen
from streamnb.cli.configuration import MODEL, with_settings
from streamnb.cli.file_options import EVENTS_FILE, OUTPUT_FILE, check_output, with_file_options
from streamnb.cli.reading import read_file
from streamnb.files.options import FileOptions
from streamnb.settings import Settings
from streamnb.terminal import printable


@click.command()
@click.argument("file", type=EVENTS_FILE)
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="MODEL",
    type=OUTPUT_FILE,
    help="The model file to write.",
)
@with_file_options
@with_settings(*MODEL)
def train(file: str, output: Path, file_options: FileOptions, settings: Settings) -> None:
    """Learn a model from a CSV, TSV, JSON Lines or Parquet file."""
    from streamnb.model.engine import Engine

    check_output(output, "--output", made_from=file)
    engine, rows = Engine(settings.options), 0
    for chunk in read_file("Learning", file, file_options, settings):
        chunk.raise_first(engine.learn(chunk.features, chunk.labels, chunk.weights))
        rows += len(chunk)
    schema = engine.predictor(exact=True).schema
    kinds = Counter({"numeric": 0, "categorical": 0})
    kinds.update("numeric" if feature.is_numeric else feature.family for feature in schema)
    *first, last = (f"{count:,} {kind}" for kind, count in kinds.items())
    engine.save(output)
    screen.warn(engine.health())
    click.echo(
        f"Learned {rows:,} events of {len(engine.classes):,} classes, with "
        f"{', '.join(first)} and {last} features, into {printable(output)}"
    )
