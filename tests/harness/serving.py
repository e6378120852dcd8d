"""The real HTTP server on a thread, and a client for it."""

import json
from contextlib import contextmanager
from typing import Any, NamedTuple

import urllib3

from streamnb.service.serving.server import Endpoints, listening
from tests.harness.processes import free_address


class Reply(NamedTuple):
    status: int
    body: Any
    headers: Any


def post(address, body, **headers):
    """Bytes go as they are, and anything else as JSON."""
    body = body if isinstance(body, bytes) else json.dumps(body)
    reply = urllib3.request("POST", f"http://{address}/score", body=body, headers=headers)
    return Reply(reply.status, reply.json(), reply.headers)


@contextmanager
def http_server(responder, metrics, token=None):
    """Yields HOST:PORT."""
    address = free_address()
    with listening(address, Endpoints(responder, metrics, token).application()):
        yield address
