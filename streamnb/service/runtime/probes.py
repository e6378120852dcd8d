"""The read-only endpoints: /metrics, /healthz and /readyz."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from streamnb.errors import ServiceError, SettingsError
from streamnb.service.runtime.metrics import Metrics


@contextmanager
def serving(address: str | None, metrics: Metrics) -> Iterator[None]:
    if address is None:
        yield
        return
    host, port = host_and_port(address)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, content_type, body = answer(self.path.partition("?")[0], metrics)
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes would fill the log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise ServiceError(f"cannot serve HTTP on {address}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def host_and_port(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise SettingsError(f"http must be HOST:PORT, as in 127.0.0.1:9090, got {address!r}")
    return host.strip("[]"), int(port)


def answer(path: str, metrics: Metrics) -> tuple[HTTPStatus, str, bytes]:
    if path == "/metrics":
        return HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(metrics.registry)
    status, text = HTTPStatus.OK, "ok"
    if path not in ("/healthz", "/readyz"):
        status, text = HTTPStatus.NOT_FOUND, "try /metrics, /healthz or /readyz"
    elif path == "/healthz" and (stalled := metrics.stalled()):
        status, text = HTTPStatus.SERVICE_UNAVAILABLE, f"stalled: {', '.join(stalled)}"
    elif path == "/readyz" and (unready := metrics.unready()):
        status, text = HTTPStatus.SERVICE_UNAVAILABLE, f"not ready: {', '.join(unready)}"
    return status, "text/plain; charset=utf-8", f"{text}\n".encode()
