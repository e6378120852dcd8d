"""How fast one joiner takes a backlog of nested events and labels, and in how much memory."""

from collections.abc import Iterator
from functools import partial

from benchmarks.service.arena import Arena, Backlog, Drained
from benchmarks.service.rows import Row, faster, in_turns
from benchmarks.service.throughput import COMMIT_SECONDS, USUAL
from benchmarks.service.workload import Workload
from tests.harness.processes import PATIENCE

_NESTED = Workload(nested=True)
_EVENTS = 400_000


def joiner(arena: Arena, rounds: int) -> Iterator[Row]:
    def join(events: int, labelled_every: int):
        backlog = arena.backlog(_NESTED, events)
        numbers = range(0, events, labelled_every)
        labels = arena.topic(b'{"id":"e%d","label":"c%d"}' % (n, n % 3) for n in numbers)
        return partial(_join, arena, backlog, Backlog(labels, len(numbers)))

    peer = arena.peer("quix_river", COMMIT_SECONDS)
    found = in_turns(
        rounds,
        some=join(_EVENTS, 10),
        all=join(_EVENTS, 1),
        many=join(10 * _EVENTS, 10),
        peer=partial(arena.drain, peer, arena.backlog(USUAL, _EVENTS)),
    )
    for which, measure in (("some", "a label for one event in ten"), ("all", "a label for each")):
        yield faster(f"Joiner, {measure}", found[which], "Quix Streams with River", found["peer"])
    few, many = found["some"], found["many"]
    yield Row(
        "Joiner, ten times the pending events",
        f"{many.per_second:,.0f}/s, {many.megabytes:.0f} MB",
        f"{_EVENTS:,} events: {few.megabytes:.0f} MB",
        f"{many.megabytes / few.megabytes:.2f}x the memory",
    )


def _join(arena: Arena, events: Backlog, labels: Backlog) -> Drained:
    """The rate counts events alone, although the time includes their labels."""
    flags = ("--labels-topic", labels.topic, "-c", arena.config(_NESTED))
    flags += ("--state-dir", arena.folder / "pending")

    def start(source: str, name: str):
        return arena.streamnb(name, "join", "--events-topic", source, *flags)

    with arena.running(start, events.topic) as (name, process):
        records = events.records + labels.records
        rate, megabytes = arena.watch(process, f"{name}.joiner", records, 5 * PATIENCE)
    for file in (arena.folder / "pending").iterdir():
        file.unlink()
    return Drained(rate * events.records / records, megabytes)
