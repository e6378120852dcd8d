"""`streamnb send`: a file of events to a topic."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import click
from msgspec.structs import replace

from streamnb.cli import flags, screen
from streamnb.cli.connection import remote
from streamnb.cli.reading import progress_bar, request_for
from streamnb.errors import StreamNBError
from streamnb.files.options import FileOptions
from streamnb.settings import Settings


@click.command()
@flags.events_file
@flags.with_file_options
@flags.with_settings(*flags.KAFKA, "partitions", "partition_by", "features")
def send(file: str, file_options: FileOptions, settings: Settings) -> None:
    """Send a file to NAME.labelled if --label is given, and otherwise to NAME.events.

    With a [history] table, --label sends the events to NAME.events and the labels to NAME.labels.
    """
    from streamnb.evaluation.replay import Replay
    from streamnb.files.chunk import Chunk
    from streamnb.files.reader import read_events
    from streamnb.service.admin.send import Sender, check_chunks

    def chunks(verb: str, *, extend: bool) -> Iterator[Chunk]:
        with progress_bar(verb) as progress:
            found = read_events(file, request, progress)
            if settings.history and settings.history.time and Path(file).is_file():
                replay = Replay(settings)
                found = replay.extended(found) if extend else replay.in_order(found)
            yield from found

    with remote(settings, under_job=True) as service, ExitStack() as stack:
        cluster, settings, names = service.cluster, service.settings, service.names
        request = request_for(file_options, settings, labelled=file_options.label is not None)
        is_apart = request.labelled and settings.history is not None
        # An event that is known only by its row's number would pass for another file's in a join.
        joined = cluster.existing(names.join) and service.partitions_of(names.events)
        may_clash = joined and any(cluster.ends(joined).values())
        if is_apart or (may_clash and not request.labelled):
            request = replace(request, id_prefix=f"{uuid.uuid4().hex[:8]}-")
        if is_apart and settings.history and settings.mapping.id in settings.history.key_fields:
            request = replace(request, mapping=replace(request.mapping, id="\0"))  # It is no id.
        if Path(file).is_file():
            # Or mending a bad row and sending again would have the rows above it learned twice.
            check_chunks(chunks("Checking", extend=True), settings.options)
        purpose = "labelled" if request.labelled and not is_apart else "events"
        events = stack.enter_context(closing(Sender(cluster, settings, purpose)))
        labels = is_apart and stack.enter_context(closing(Sender(cluster, settings, "labels")))
        try:
            for chunk in chunks("Sending", extend=False):
                events.send_chunk(chunk)
                if labels:
                    labels.send_chunk(chunk)
        except StreamNBError:
            click.echo(f"The first {events.sent:,} events were sent.", err=True)
            raise
    screen.say(f"Sent {events.sent:,} events to {events.topic}")
    if labels:
        screen.say(f"Sent their labels to {labels.topic}; `streamnb join` pairs them up")
    if labels and settings.label_order == "event":
        held = f"the joiner holds them for {settings.window}, unless it has --label-order arrival"
        screen.warn(f"with label_order = event {held}")
