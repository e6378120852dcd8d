"""Scoring on request: in process beside River, and over HTTP beside a server that does no work.

Run as a module, it is that server.
"""

import selectors
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import cycle

import numpy as np
from aiohttp import web

from benchmarks.library import best_seconds, one_by_one, river_learned
from benchmarks.service.arena import Arena
from benchmarks.service.rows import Row, spread
from benchmarks.service.workload import Workload
from streamnb import LiveModel
from streamnb.cli.process import tune_memory
from streamnb.service.serving.server import listening
from tests.harness.processes import Process, eventually, free_address, http_get

_CONNECTIONS, _SECONDS = 8, 4
_CONSTANT = b'{"id":"e1","prediction":"c0","posteriors":{"c0":0.5,"c1":0.25,"c2":0.25},"model":1}\n'


def live_model(arena: Arena, rounds: int) -> Iterator[Row]:
    features, labels = map(list, zip(*Workload().examples(5000), strict=True))
    events = [{"id": f"e{number}", "features": each} for number, each in enumerate(features)]
    peer = one_by_one(river_learned(features, labels).predict_proba_one, features)
    with LiveModel(arena.kafka.config["bootstrap.servers"], _published(arena)) as live:
        turns = np.array(
            [best_seconds(1, one_by_one(live.score, events), peer) for _ in range(rounds)]
        )
    ours, theirs = 1e6 * np.median(turns, axis=0)
    beside = f"River `predict_proba_one`: {theirs:.1f} µs"
    yield Row("`LiveModel.score`", f"{ours:.1f} µs", beside, spread(turns[:, 1] / turns[:, 0]))


def serve(arena: Arena, rounds: int) -> Iterator[Row]:
    ours, theirs = free_address(), free_address()
    with (
        arena.streamnb(_published(arena), "serve", "--http", ours),
        Process(theirs, program=(sys.executable, "-m", __name__)),
    ):
        eventually(lambda: http_get(ours, "/readyz")[0] == 200 and http_get(theirs, "/")[0])
        turns = np.array([[_load(each) for each in (ours, theirs)] for _ in range(rounds)])
    cells = [
        f"{rate:,.0f}/s, p50 {p50:.2f} ms, p99 {p99:.2f} ms"
        for rate, p50, p99 in np.median(turns, axis=0)
    ]
    ratios = spread(turns[:, 0, 0] / turns[:, 1, 0])
    yield Row(f"`serve`, {_CONNECTIONS} connections", cells[0], f"a constant: {cells[1]}", ratios)


def _published(arena: Arena) -> str:
    """A name whose model topic holds the usual model."""
    name = f"run-{uuid.uuid4().hex[:8]}"
    with arena.streamnb(name, "run", "--role", "learner", "--model", arena.model(Workload())):
        arena.kafka.read(f"{name}.model", at_least=2)
    return name


def _load(address: str) -> tuple[float, float, float]:
    """Requests a second, and p50 and p99 in ms. Each connection asks again when it is answered.

    An HTTP client would cost more than either server, and so hide the difference between them.
    """
    head = b"POST /score HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n"
    requests = cycle([head % len(value) + value for value in Workload().values(5000)])
    host, port = address.split(":")
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        replies, sent, delays, started = {}, {}, [], time.perf_counter()

        def ask(connection: socket.socket) -> None:
            replies[connection], sent[connection] = b"", time.perf_counter()
            connection.sendall(next(requests))

        for _ in range(_CONNECTIONS):
            connection = stack.enter_context(socket.create_connection((host, int(port))))
            selector.register(connection, selectors.EVENT_READ, connection)
            ask(connection)
        while (elapsed := time.perf_counter() - started) < _SECONDS:
            for key, _ in selector.select(1):
                replies[key.data] = reply = replies[key.data] + key.data.recv(4096)
                if reply.endswith(b"}\n"):
                    assert reply.startswith(b"HTTP/1.1 200"), reply
                    delays.append(time.perf_counter() - sent[key.data])
                    ask(key.data)
    return len(delays) / elapsed, *1000 * np.percentile(delays, (50, 99))


async def _constant(request: web.Request) -> web.Response:
    await request.read()
    return web.Response(body=_CONSTANT, headers={"Content-Type": "application/json"})


if __name__ == "__main__":
    application = web.Application()
    application.router.add_post("/score", _constant)
    tune_memory()
    with listening(sys.argv[1], application):
        threading.Event().wait()
