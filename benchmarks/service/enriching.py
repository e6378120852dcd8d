"""How fast one enricher drains a backlog of payments, and how soon it takes over many keys."""

import os
import time
from collections.abc import Iterable, Iterator
from functools import partial

import msgspec

from benchmarks.service.arena import Arena, Backlog, Contestant
from benchmarks.service.rows import Row, faster, in_turns
from benchmarks.service.throughput import COMMIT_SECONDS, USUAL
from streamnb.local.payments import HISTORY, simulate
from tests.harness.processes import PATIENCE

EVENTS, CARDS = 1_000_000, 5_000_000
_START = 1_767_225_600


def enricher(arena: Arena, rounds: int) -> Iterator[Row]:
    backlog = _keyed(arena, simulate(EVENTS, _START).events)
    rates = in_turns(
        rounds,
        ours=partial(arena.drain, _enricher(arena), backlog, "enricher"),
        scorer=partial(
            arena.drain, arena.scorer("--model", arena.model(USUAL)), arena.backlog(USUAL, EVENTS)
        ),
        quix=partial(arena.drain, arena.peer("quix_history", COMMIT_SECONDS), backlog),
    )
    for peer, title in (("scorer", "one scorer"), ("quix", "Quix Streams, with the same state")):
        yield faster("The enricher, four features", rates["ours"], title, rates[peer])


def many_keys(arena: Arena, rounds: int) -> Iterator[Row]:
    """Each card pays once, so it is a key of both `by`. The time runs from the leader's exit."""
    payments = (
        {"time": _START + n // 10, "card": f"card-{n:016}", "country": "DE", "amount": 5}
        for n in range(CARDS)
    )
    backlog, start = _keyed(arena, payments), _enricher(arena)
    with arena.running(start, backlog.topic) as (name, process):
        rate, megabytes = arena.watch(process, f"{name}.enricher", CARDS, 10 * PATIENCE)
        with start(backlog.topic, name) as successor:
            successor.wait_for("enricher: standing by")
            process.stop()
            stopped = time.monotonic()
            successor.wait_for(f"enricher: active, with {2 * CARDS} keys")
            seconds = time.monotonic() - stopped
    yield Row(f"The enricher, {CARDS:,} new cards", f"{rate:,.0f}/s, {megabytes:.0f} MB")
    yield Row(f"A standby takes over their {2 * CARDS:,} keys", f"{seconds:.1f} s")


def _enricher(arena: Arena) -> Contestant:
    environment = os.environ | {"STREAMNB_HISTORY": msgspec.json.encode(HISTORY).decode()}
    return lambda source, name: arena.streamnb(
        name, "run", "--role", "enricher", "--events-topic", source, env=environment
    )


def _keyed(arena: Arena, payments: Iterable[dict]) -> Backlog:
    topic, client, count = arena.topic(), arena.kafka.producer(**{"linger.ms": 50}), 0
    for count, payment in enumerate(payments, 1):
        while len(client) > 90_000:
            client.poll(0.01)
        value = msgspec.json.encode({"id": f"p{count}", "features": payment})
        client.produce(topic, value, payment["card"])
    assert client.flush(10 * PATIENCE) == 0
    os.sync()
    return Backlog(topic, count)
