"""POST /score, with the probes and metrics beside it, on aiohttp.

Requests are scored on the server's one thread: handing one to a pool takes longer than scoring it.
A call of the model costs about as much for one event as for several, so the requests that arrive in
one turn of the event loop are scored together. None waits for a later one.
"""

import asyncio
import hmac
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import msgspec
import numpy as np
from aiohttp import http, web

from streamnb.errors import NotReady, Refused
from streamnb.events.connect import open_envelope
from streamnb.events.documents import MAX_RECORD_BYTES, parse_json
from streamnb.events.mapping import Event
from streamnb.jit import Floats, Ints
from streamnb.service.runtime.counts import Counts
from streamnb.service.runtime.metrics import Metrics, binding
from streamnb.service.serving.responder import ROLE, Responder
from streamnb.service.versions.served import Served

MAX_EVENTS = 1000
BODY_SECONDS = 10.0  # aiohttp itself would wait for a body, and hold its start, for ever.
_COUNTED_AT_ONCE = 256  # Counting a request on its own would cost as much as scoring it.
_DRAIN_SECONDS = 5
_STATUS = {"bad_json": 400, "unauthorized": 401, "too_slow": 408, "no_model": 503}
_STATUS |= {"too_large": 413, "too_many_events": 413}  # Any other refusal is 422.
_HEADERS = {"unauthorized": {"WWW-Authenticate": "Bearer"}, "no_model": {"Retry-After": "1"}}
# A client's fault is answered and counted. aiohttp would also log a traceback with its bytes.
_CLIENT_FAULTS = http.HttpProcessingError, web.RequestPayloadError
log = logging.getLogger(__name__)
log.addFilter(lambda record: not isinstance((record.exc_info or [0, 0])[1], _CLIENT_FAULTS))


class _Batch:
    """The events of one turn and version. `messages` is None until they are scored."""

    def __init__(self, served: Served) -> None:
        self.served, self.events, self.rows = served, list[Event](), list[Floats]()
        self.messages: list[dict[str, Any]] | None = None


class Endpoints:
    def __init__(self, responder: Responder, metrics: Metrics, token: str | None) -> None:
        self._responder, self._metrics = responder, metrics
        self._token, self._counts, self._uncounted_events = token and token.encode(), Counts(), 0
        self._batch: _Batch | None = None
        self._uncounted: list[tuple[Served, Floats, Ints]] = []  # All of one version.

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_RECORD_BYTES)
        application.router.add_post("/score", self.score)
        for path in ("/metrics", "/healthz", "/readyz"):
            application.router.add_get(path, self.probe)
        return application

    async def score(self, request: web.Request) -> web.Response:
        if self._token and not self._is_authorised(request.headers.get("Authorization", "")):
            return self._error("unauthorized", "send the header 'Authorization: Bearer TOKEN'")
        events, document = list[Event](), None
        try:
            async with nullcontext() if request.content.is_eof() else asyncio.timeout(BODY_SECONDS):
                document = parse_json(await request.read())
            served = self._responder.current()
            if not isinstance(document, list):
                events.append(self._responder.event(document))
                rows = served.predictor.encode_one(events[0].features)
            elif len(document) > MAX_EVENTS:
                message = f"a list may have at most {MAX_EVENTS} events, got {len(document)}"
                return self._error("too_many_events", message)
            else:
                for each in document:
                    open_envelope(each)
                    events.append(self._responder.event(each))
                rows, refusals = served.predictor.encode([event.features for event in events])
                for index, why in sorted(refusals.items()):
                    return self._error(why.reason, why.message, index=index)
        except web.HTTPRequestEntityTooLarge:
            return self._error("too_large", f"a body may have at most {MAX_RECORD_BYTES} bytes")
        except TimeoutError:
            response = self._error("too_slow", f"a body must come within {BODY_SECONDS:g} seconds")
            response.force_close()
            return response
        except (web.RequestPayloadError, ConnectionError):
            return self._error("bad_json", "the body is cut short, or not encoded as it says")
        except Refused as refusal:
            place = {"index": len(events)} if isinstance(document, list) else {}
            return self._error(refusal.reason, refusal.message, **place)
        except NotReady as error:
            return self._error("no_model", str(error))
        messages = await self._scored(served, events, rows)
        body = msgspec.json.encode(messages if isinstance(document, list) else messages[0]) + b"\n"
        headers = {"Content-Type": "application/json", "Streamnb-Model-Age": str(int(served.age()))}
        return web.Response(body=body, headers=headers)

    async def probe(self, request: web.Request) -> web.Response:
        # A restart while Kafka is away would only lose the model, so an answer is health enough.
        if request.path == "/healthz":
            return web.Response(text="ok\n")
        self._count()
        status, content_type, body = self._metrics.answer(request.path)
        return web.Response(status=status, body=body, headers={"Content-Type": content_type})

    async def _scored(self, served: Served, events: list[Event], rows: Floats) -> list[Any]:
        batch = self._batch
        if batch is None or batch.served is not served:
            batch = self._batch = _Batch(served)
        start = len(batch.events)
        batch.events += events
        batch.rows.append(rows)
        await asyncio.sleep(0)  # The other requests of this turn join the batch.
        if batch.messages is None:
            self._batch, rows = None, np.concatenate(batch.rows)
            batch.messages, predictions = served.writer.messages(batch.events, rows)
            is_new = self._uncounted and self._uncounted[0][0] is not served
            if is_new or self._uncounted_events >= _COUNTED_AT_ONCE:
                self._count()
            self._uncounted.append((served, rows, predictions))
            self._uncounted_events += len(rows) or 1
        return batch.messages[start : start + len(events)]

    def _is_authorised(self, header: str) -> bool:
        scheme, _, token = header.encode(errors="replace").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token, self._token or b"")

    def _error(self, reason: str, message: str, **more: int) -> web.Response:
        self._counts.count("refused", reason=reason)
        body = msgspec.json.encode({"reason": reason, "message": message, **more}) + b"\n"
        headers = {"Content-Type": "application/json", **_HEADERS.get(reason, {})}
        return web.Response(status=_STATUS.get(reason, 422), body=body, headers=headers)

    def _count(self) -> None:
        if self._uncounted:
            (served, *_), *parts = zip(*self._uncounted, strict=True)
            rows, predictions = map(np.concatenate, parts)
            self._counts.count("scored", len(rows))
            self._counts.count_scored(served.predictor, rows, predictions, np.empty(0, np.int64))
        self._metrics.committed(ROLE, self._counts)
        self._counts, self._uncounted, self._uncounted_events = Counts(), [], 0


@contextmanager
def listening(address: str, application: web.Application) -> Iterator[None]:
    """Serves on a thread of its own. Leaving lets the requests under way finish."""
    limits: dict[str, Any] = {"lingering_time": BODY_SECONDS, "shutdown_timeout": _DRAIN_SECONDS}
    runner = web.AppRunner(application, access_log=None, logger=log, **limits)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as tasks:
        tasks.run(runner.setup())
        with binding(address) as (host, port):
            tasks.run(web.TCPSite(runner, host, port).start())
        loop = tasks.get_loop()
        thread = threading.Thread(target=loop.run_forever, name="http", daemon=True)
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            tasks.run(runner.cleanup())
