"""How fast one joiner takes a backlog of nested events and labels, and in how much memory."""

import hashlib
import random
import uuid
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.service.arena import Arena, Backlog, Drained
from benchmarks.service.rows import Row, faster, in_turns
from benchmarks.service.throughput import COMMIT_SECONDS, USUAL
from benchmarks.service.workload import Workload
from tests.harness.processes import PATIENCE, STREAMNB

_NESTED = Workload(nested=True)
_EVENTS = 400_000


def joiner(arena: Arena, rounds: int) -> Iterator[Row]:
    found = in_turns(
        rounds,
        some=prepared(arena, _EVENTS, labelled_every=10),
        all=prepared(arena, _EVENTS, labelled_every=1),
        shuffled=prepared(arena, _EVENTS, labelled_every=1, shuffled=True),
        peer=partial(
            arena.drain, arena.peer("quix_river", COMMIT_SECONDS), arena.backlog(USUAL, _EVENTS)
        ),
    )
    measures = {
        "some": "a label for one event in ten",
        "all": "a label for each",
        "shuffled": "a label for each, in random order",
    }
    for which, measure in measures.items():
        yield faster(f"Joiner, {measure}", found[which], "Quix Streams with River", found["peer"])


def joiner_growth(arena: Arena, rounds: int) -> Iterator[Row]:
    few, many = in_turns(
        rounds, few=prepared(arena, _EVENTS, 10), many=prepared(arena, 10 * _EVENTS, 10)
    ).values()
    yield Row(
        "Joiner, ten times the pending events",
        f"{many.per_second:,.0f}/s, {many.megabytes:.0f} MB",
        f"{_EVENTS:,} events: {few.per_second:,.0f}/s, {few.megabytes:.0f} MB",
        f"{many.megabytes / few.megabytes:.2f}x the memory",
    )


def prepared(
    arena: Arena, count: int, labelled_every: int, shuffled: bool = False
) -> Callable[..., Drained]:
    """Ids are UUIDs, since rising ones would flatter the index."""

    def id_(number: int) -> bytes:
        return str(uuid.UUID(bytes=hashlib.md5(b"%d" % number).digest())).encode()

    events = arena.topic(
        value.replace(b'"e%d"' % n, b'"%s"' % id_(n))
        for n, value in enumerate(_NESTED.values(count))
    )
    numbers = [*range(0, count, labelled_every)]
    if shuffled:
        random.Random(0).shuffle(numbers)
    labels = arena.topic(b'{"id":"%s","label":"c%d"}' % (id_(n), n % 3) for n in numbers)
    return partial(_join, arena, Backlog(events, count), Backlog(labels, len(numbers)))


def _join(
    arena: Arena, events: Backlog, labels: Backlog, program: tuple[str, ...] = STREAMNB
) -> Drained:
    """The rate counts events alone, although the time includes their labels."""
    flags = ("--labels-topic", labels.topic, "-c", arena.config(_NESTED))
    flags += ("--state-dir", arena.folder / "pending")

    def start(source: str, name: str):
        return arena.streamnb(name, "join", "--events-topic", source, *flags, program=program)

    with arena.running(start, events.topic) as (name, process):
        records = events.records + labels.records
        rate, megabytes = arena.watch(process, f"{name}.joiner", records, 5 * PATIENCE)
    for file in (arena.folder / "pending").iterdir():
        file.unlink()
    return Drained(rate * events.records / records, megabytes)
