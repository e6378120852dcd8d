"""`streamnb send`: a file of events to a topic."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click

from streamnb.cli import screen
from streamnb.cli.configuration import KAFKA, with_settings
from streamnb.cli.connection import connect
from streamnb.cli.file_options import EVENTS_FILE, with_file_options
from streamnb.cli.reading import read_file
from streamnb.errors import StreamNBError
from streamnb.files.options import FileOptions
from streamnb.settings import Settings


@click.command()
@click.argument("file", type=EVENTS_FILE)
@with_file_options
@with_settings(*KAFKA, "partitions", "features")
def send(file: str, file_options: FileOptions, settings: Settings) -> None:
    """Send a file to NAME.labelled if --label is given, and otherwise to NAME.events."""
    from streamnb.service.admin.send import Sender, encode_chunk

    labelled = file_options.label is not None

    def batches(verb: str) -> Iterator[list[bytes]]:
        return map(encode_chunk, read_file(verb, file, file_options, settings, labelled=labelled))

    with closing(connect(settings)) as cluster:
        if Path(file).is_file():
            # Or mending a bad row and sending again would have the rows above it learned twice.
            for _ in batches("Checking"):
                pass
        with closing(Sender(cluster, settings, labelled=labelled)) as sender:
            try:
                for values in batches("Sending"):
                    sender.send(values)
            except StreamNBError:
                click.echo(f"The first {sender.sent:,} events were sent.", err=True)
                raise
    screen.say(f"Sent {sender.sent:,} events to {sender.topic}")
