"""`streamnb serve`: posteriors on request."""

import logging
from contextlib import suppress
from importlib.util import find_spec

import click

from streamnb.cli.configuration import KAFKA, with_settings
from streamnb.cli.connection import connect
from streamnb.cli.process import interrupt_on_signals, start_logging, tune_memory, wait_for
from streamnb.errors import SettingsError
from streamnb.settings import Settings

log = logging.getLogger(__name__)


@click.command()
@with_settings(*KAFKA, "http", "min_labels", "explain", "novelty", "exact", "log_format")
def serve(settings: Settings) -> None:
    """Answer POST /score on --http, from the newest model on NAME.model.

    With STREAMNB_HTTP_TOKEN set, a request must carry that as its bearer token.
    """
    if settings.http is None:
        raise SettingsError("serve needs an address; pass --http HOST:PORT")
    if find_spec("aiohttp") is None:
        raise SettingsError("serve needs aiohttp; run `pip install 'streamnb[serve]'`")
    _serve(settings, settings.http)


def _serve(settings: Settings, address: str) -> None:
    interrupt_on_signals()
    start_logging(settings.log_format)
    with suppress(KeyboardInterrupt):
        from streamnb.service.runtime.metrics import Metrics
        from streamnb.service.runtime.supervisor import Service
        from streamnb.service.serving.responder import Responder
        from streamnb.service.serving.server import Endpoints, listening

        metrics = Metrics()
        responder = Responder(settings, metrics)
        with listening(address, Endpoints(responder, metrics, settings.http_token).application()):
            callers = "holders of the token" if settings.http_token else "anyone"
            log.info("server: listening on %s, and scoring for %s", address, callers)
            service = Service(responder.loops(lambda: connect(settings, wait=True)), metrics)
            tune_memory()
            with service:
                wait_for(service.stopping)
