"""`streamnb run`, `streamnb join` and `streamnb serve`: the long-running services."""

import logging
import sys
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec

import click
from msgspec.structs import replace

from streamnb.cli.connection import connect
from streamnb.cli.flags import KAFKA, LATE_LABELS, MODEL, with_settings
from streamnb.cli.process import interrupt_on_signals, start_logging, tune_memory
from streamnb.errors import SettingsError
from streamnb.settings import Settings

_RECOVERY = ("on_lost_offsets", "on_lost_state", "on_new_topic_id")
_ROLES = ("state_dir", "partitions", "partition_by", "model", "past", "start_from", *_RECOVERY)
_SCORING = ("min_labels", "explain", "novelty", "exact")
_RUN = ("role", "guarantee", "commit_interval", "publish_interval", "publish_budget")
_PROCESS = ("http", "log_format")
log = logging.getLogger(__name__)


@click.command()
@with_settings(*KAFKA, *_RUN, *_SCORING, *LATE_LABELS, *_ROLES, *_PROCESS, *MODEL)
def run(settings: Settings) -> None:
    """Learn from NAME.labelled, and score NAME.events into NAME.posteriors."""
    until_stopped(settings)


@click.command()
@with_settings(*KAFKA, *LATE_LABELS, *_ROLES, *_PROCESS)
def join(settings: Settings) -> None:
    """Join NAME.events with their late NAME.labels into NAME.labelled."""
    until_stopped(replace(settings, role="joiner"))


@click.command()
@with_settings(*KAFKA, *_SCORING, *_PROCESS)
def serve(settings: Settings) -> None:
    """Answer POST /score on --http, from the newest model on NAME.model.

    With STREAMNB_HTTP_TOKEN set, a request must carry that as its bearer token.
    """
    if settings.http is None:
        raise SettingsError("serve needs an address; pass --http HOST:PORT")
    if find_spec("aiohttp") is None:
        raise SettingsError("serve needs aiohttp; run `pip install 'streamnb[serve]'`")
    until_stopped(settings, is_server=True)


def until_stopped(settings: Settings, *, is_server: bool = False) -> None:
    """Run the settings' roles, or the server, until a signal or a failure."""
    interrupt_on_signals()
    start_logging(settings.log_format)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        from streamnb.service.assembly import loops_for
        from streamnb.service.runtime.metrics import Metrics, serving
        from streamnb.service.runtime.supervisor import Service

        metrics, patiently = Metrics(), partial(connect, settings, wait=True)
        if is_server:
            from streamnb.service.serving.responder import Responder
            from streamnb.service.serving.server import Endpoints, listening

            responder, token = Responder(settings, metrics), settings.http_token
            application = Endpoints(responder, metrics, token).application()
            stack.enter_context(listening(str(settings.http), application))
            callers = "holders of the token" if token else "anyone"
            log.info("server: listening on %s, and scoring for %s", settings.http, callers)
        elif settings.http is not None:
            stack.enter_context(serving(settings.http, metrics))
        loops = responder.loops(patiently) if is_server else loops_for(settings, patiently, metrics)
        tune_memory()
        # The threads that talk to Kafka and the disk need the GIL often and briefly. By default
        # each would wait 5 ms for it every time.
        sys.setswitchinterval(0.0003)
        service = stack.enter_context(Service(loops, metrics))
        # In short waits, since a signal on another thread does not end a long one.
        while not service.stopping.wait(0.2):
            pass
