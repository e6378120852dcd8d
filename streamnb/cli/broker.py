"""`streamnb broker`."""

import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from streamnb.cli.process import interrupt_on_signals, start_logging
from streamnb.local.broker import Broker


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=9092,
    show_default=True,
    help="0 for any free one.",
)
@click.option(
    "--dir",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the data here; by default it goes when the broker stops.",
)
def broker(port: int, folder: Path | None) -> None:
    """Run a private Apache Kafka on loopback, until stopped."""
    interrupt_on_signals()
    start_logging()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        folder = folder or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="streamnb-"))
        )
        node = stack.enter_context(Broker(folder, port))
        click.echo(f"ready {node.address}")
        while node.is_running():
            time.sleep(0.2)
        raise node.failure("stopped")
