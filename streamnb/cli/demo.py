"""`streamnb broker` and `streamnb demo`, which run a private Kafka."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from streamnb.cli import flags, screen
from streamnb.cli.connection import connect
from streamnb.cli.process import interrupt_on_signals, start_logging
from streamnb.cli.reading import request_for
from streamnb.files.options import FileOptions
from streamnb.local.broker import Broker
from streamnb.local.jars import NoBroker
from streamnb.local.sensors import Example, pump_readings
from streamnb.settings import Settings
from streamnb.terminal import printable

if TYPE_CHECKING:
    from streamnb.transport.ports import Cluster

_READINGS = 200_000
_PAYMENTS, _FEWEST_PAYMENTS, _MOST_PAYMENTS = 100_000, 500, 2_000_000
_PORT, _FOLDER = click.IntRange(0, 65535), click.Path(file_okay=False, path_type=Path)


@click.command()
@click.option("--port", type=_PORT, default=9092, show_default=True, help="0 for any free one.")
@click.option("--dir", "folder", type=_FOLDER, help="Keep the data here, and do not delete it.")
def broker(port: int, folder: Path | None) -> None:
    """Run a private Apache Kafka on loopback, until stopped."""
    interrupt_on_signals()
    start_logging()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        folder = folder or Path(stack.enter_context(TemporaryDirectory(prefix="streamnb-")))
        node = stack.enter_context(Broker(folder, port))
        click.echo(f"ready {node.address}")
        while node.is_running():
            time.sleep(0.2)
        raise node.failure("stopped")


@click.command()
@click.option("--data", type=flags.EVENTS_FILE, help="A labelled file, and not made-up readings.")
@click.option("--payments", is_flag=True, help="Simulated payments, with and without history.")
@click.option("--limit", type=click.IntRange(1), help="Stop after this many events.")
@click.option("--no-broker", is_flag=True, help="Run the same logic in process, without Kafka.")
@flags.with_file_options
@flags.with_settings(*flags.MODEL)
def demo(
    data: str | None,
    payments: bool,
    limit: int | None,
    no_broker: bool,
    file_options: FileOptions,
    settings: Settings,
) -> None:
    """Start a private Kafka, a learner and a scorer, and stream events through them."""
    from streamnb.local.demos import Stage, play_labelled, play_payments

    interrupt_on_signals()
    start_logging(level=logging.WARNING)
    logging.getLogger("streamnb.local").setLevel(logging.INFO)
    count = limit or (_PAYMENTS if payments else _READINGS)
    if payments and (data or not _FEWEST_PAYMENTS <= count <= _MOST_PAYMENTS):
        raise click.UsageError(
            f"--payments makes its own data: from {_FEWEST_PAYMENTS} to {_MOST_PAYMENTS:,} "
            "payments, which --limit sets"
        )
    feed = islice(_examples(data, file_options, settings), limit) if data else pump_readings(count)
    feed = chain([*islice(feed, 1)], feed)  # A bad file is refused before Kafka starts.
    with ExitStack() as stack:
        reach, route = _cluster(stack, no_broker)
        stage = Stage(reach, settings.model_options, stack)
        lines = (
            play_payments(stage, route, count) if payments else play_labelled(stage, route, feed)
        )
    for line in lines:
        screen.say(line)


def _examples(file: str, options: FileOptions, settings: Settings) -> Iterator[Example]:
    from streamnb.files.reader import read_events

    for chunk in read_events(file, request_for(options, replace(settings, history=None))):
        weights = chunk.weights or [None] * len(chunk)
        yield from zip(chunk.rows(), chunk.labels, weights, strict=True)


def _cluster(stack: ExitStack, no_broker: bool) -> tuple[Callable[[], "Cluster"], str]:
    """A way to connect, and its name for the summary."""
    from streamnb.transport.memory import MemoryCluster

    if not no_broker:
        try:
            node = Broker(Path(stack.enter_context(TemporaryDirectory(prefix="streamnb-"))))
            click.echo(f"Starting Apache Kafka on {node.address}", err=True)
            stack.enter_context(node)
            stack.callback(node.kill)  # Its data is about to go, so it need not stop in order.
            return lambda: connect(Settings(bootstrap=node.address)), "through Kafka"
        except NoBroker as error:
            click.echo(f"Running without Kafka: {printable(error)}", err=True)
    cluster = MemoryCluster()
    return lambda: cluster, "in process"
