"""POST /score, with the probes and metrics beside it, on aiohttp.

Requests are scored on the server's one thread: handing one to a pool takes longer than scoring it.
"""

import asyncio
import hmac
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import msgspec
import numpy as np
from aiohttp import web

from streamnb.errors import NotReady, Refused, ServiceError
from streamnb.events.documents import MAX_RECORD_BYTES, parse_json
from streamnb.service.runtime import probes
from streamnb.service.runtime.counts import Counts
from streamnb.service.runtime.metrics import Metrics
from streamnb.service.serving.responder import ROLE, Answer, RefusedAt, Responder

MAX_EVENTS = 1000
_COUNTED_AT_ONCE = 256  # Counting a request on its own would cost as much as scoring it.
_DRAIN_SECONDS = 5
_JSON = "application/json"
_STATUS = {
    "bad_json": HTTPStatus.BAD_REQUEST,
    "unauthorized": HTTPStatus.UNAUTHORIZED,
    "too_large": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "too_many_events": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "no_model": HTTPStatus.SERVICE_UNAVAILABLE,
}
_HEADERS = {"unauthorized": {"WWW-Authenticate": "Bearer"}, "no_model": {"Retry-After": "1"}}


class Endpoints:
    def __init__(self, responder: Responder, metrics: Metrics, token: str | None) -> None:
        self._responder, self._metrics = responder, metrics
        self._token = token and token.encode()
        self._counts = Counts()
        self._uncounted: list[Answer] = []  # All of one version.
        self._uncounted_events = 0

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_RECORD_BYTES)
        application.router.add_post("/score", self.score)
        for path in ("/metrics", "/healthz", "/readyz"):
            application.router.add_get(path, self.probe)
        return application

    async def score(self, request: web.Request) -> web.Response:
        if self._token and not self._is_authorised(request.headers.get("Authorization", "")):
            return self._error("unauthorized", "send the header 'Authorization: Bearer TOKEN'")
        try:
            document = parse_json(await request.read())
            if not isinstance(document, list):
                answer = self._responder.one(document)
            elif len(document) <= MAX_EVENTS:
                answer = self._responder.many(document)
            else:
                message = f"a list may have at most {MAX_EVENTS} events, got {len(document)}"
                return self._error("too_many_events", message)
        except web.HTTPRequestEntityTooLarge:
            return self._error("too_large", f"a body may have at most {MAX_RECORD_BYTES} bytes")
        except (web.RequestPayloadError, ConnectionError):
            return self._error("bad_json", "the body is cut short, or not encoded as it says")
        except RefusedAt as refusal:
            return self._error(refusal.reason, refusal.message, index=refusal.index)
        except Refused as refusal:
            return self._error(refusal.reason, refusal.message)
        except NotReady as error:
            return self._error("no_model", str(error))
        self._note(answer)
        headers = {"Content-Type": _JSON, "Streamnb-Model-Age": str(int(answer.served.age()))}
        return web.Response(body=msgspec.json.encode(answer.posteriors) + b"\n", headers=headers)

    async def probe(self, request: web.Request) -> web.Response:
        # A restart while Kafka is away would only lose the model, so an answer is health enough.
        if request.path == "/healthz":
            return web.Response(text="ok\n")
        self._count()
        status, content_type, body = probes.answer(request.path, self._metrics)
        return web.Response(status=status, body=body, headers={"Content-Type": content_type})

    def _is_authorised(self, header: str) -> bool:
        scheme, _, token = header.encode(errors="replace").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token, self._token or b"")

    def _error(self, reason: str, message: str, **more: int) -> web.Response:
        self._counts.count("refused", reason=reason)
        return web.Response(
            status=_STATUS.get(reason, HTTPStatus.UNPROCESSABLE_ENTITY),
            body=msgspec.json.encode({"reason": reason, "message": message, **more}) + b"\n",
            content_type=_JSON,
            headers=_HEADERS.get(reason),
        )

    def _note(self, answer: Answer) -> None:
        is_new = self._uncounted and self._uncounted[0].served is not answer.served
        if is_new or self._uncounted_events >= _COUNTED_AT_ONCE:
            self._count()
        self._uncounted.append(answer)
        self._uncounted_events += len(answer.rows) or 1

    def _count(self) -> None:
        if answers := self._uncounted:
            rows = np.concatenate([answer.rows for answer in answers])
            predictions = np.concatenate([answer.predictions for answer in answers])
            self._counts.count("scored", len(rows))
            untimed = np.empty(0, np.int64)
            self._counts.count_scored(answers[0].served.predictor, rows, predictions, untimed)
        self._metrics.committed(ROLE, self._counts)
        self._counts, self._uncounted, self._uncounted_events = Counts(), [], 0


@contextmanager
def listening(address: str, application: web.Application) -> Iterator[None]:
    """Serves on a thread of its own. Leaving lets the requests under way finish."""
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=_DRAIN_SECONDS)
    host, port = probes.host_and_port(address)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as tasks:
        tasks.run(runner.setup())
        try:
            tasks.run(web.TCPSite(runner, host, port).start())
        except OSError as error:
            raise ServiceError(f"cannot serve HTTP on {address}: {error.strerror}") from None
        loop = tasks.get_loop()
        thread = threading.Thread(target=loop.run_forever, name="http", daemon=True)
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            tasks.run(runner.cleanup())
