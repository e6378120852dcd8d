"""How fast one scorer drains a backlog, and how that changes with the backlog's size and shape."""

import threading
from collections.abc import Iterator
from functools import partial

from benchmarks.service.arena import Arena, Backlog, Drained
from benchmarks.service.rows import Row, faster, in_turns, ratio
from benchmarks.service.workload import Workload
from streamnb.settings import Settings
from tests.harness.processes import Process

USUAL = Workload()
EVENTS = 4_000_000
COMMIT_SECONDS = 5 * Settings().commit_interval  # The scorer's cadence on a backlog.


def copying(arena: Arena, rounds: int) -> Iterator[Row]:
    """The one comparison of `peers` that is quick enough to run after every change."""
    backlog = arena.backlog(USUAL, EVENTS)
    separate = arena.model(USUAL, interactions=False)
    ours, quick, peer = in_turns(
        rounds,
        ours=partial(arena.drain, arena.scorer("--model", arena.model(USUAL)), backlog),
        separate=partial(arena.drain, arena.scorer("--model", separate), backlog),
        confluent=partial(arena.drain, arena.peer("confluent_copy", COMMIT_SECONDS), backlog),
    ).values()
    yield faster(f"One scorer, in {ours.megabytes:.0f} MB", ours, "confluent-kafka, copying", peer)
    yield faster("The same without joint terms", quick, "confluent-kafka, copying", peer)


def peers(arena: Arena, rounds: int) -> Iterator[Row]:
    backlog, nested = arena.backlog(USUAL, EVENTS), Workload(nested=True)
    fixed = ("--model", arena.model(USUAL))

    def on_backlog(contestant):
        return partial(arena.drain, contestant, backlog)

    rates = in_turns(
        rounds,
        ours=on_backlog(arena.scorer(*fixed)),
        confluent=on_backlog(arena.peer("confluent_copy", COMMIT_SECONDS)),
        learning=partial(_while_learning, arena, backlog),
        mapped=partial(
            arena.drain,
            arena.scorer(*fixed, "-c", arena.config(nested)),
            arena.backlog(nested, EVENTS),
        ),
        gaussian=on_backlog(arena.scorer("--model", arena.model(USUAL, "gaussian"))),
        kafka_python=on_backlog(arena.peer("kafka_python_copy", COMMIT_SECONDS)),
        quix=on_backlog(arena.peer("quix_river", COMMIT_SECONDS)),
    )
    for measure, ours, title, peer in (
        ("One scorer", "ours", "Quix Streams with River", "quix"),
        ("One scorer", "ours", "confluent-kafka, only copying", "confluent"),
        ("One scorer, Gaussian", "gaussian", "kafka-python, only copying", "kafka_python"),
        ("While the learner publishes every second", "learning", "a fixed model", "ours"),
        ("Nested events, mapped", "mapped", "the native shape", "ours"),
    ):
        yield faster(measure, rates[ours], title, rates[peer])


def unbatched(arena: Arena, rounds: int) -> Iterator[Row]:
    backlog = arena.backlog(USUAL, EVENTS // 10, per_batch=1)
    rates = in_turns(
        rounds,
        ours=partial(arena.drain, arena.scorer("--model", arena.model(USUAL)), backlog),
        peer=partial(arena.drain, arena.peer("kafka_python_copy", COMMIT_SECONDS), backlog),
    )
    peer = "kafka-python, only copying"
    yield faster("Input of one record per batch", rates["ours"], peer, rates["peer"])


def growth(arena: Arena, rounds: int) -> Iterator[Row]:
    def drain(workload: Workload, events: int) -> Drained:
        scorer = arena.scorer("--model", arena.model(workload))
        return arena.drain(scorer, arena.backlog(workload, events))

    few = EVENTS // 10
    found = in_turns(
        rounds,
        base=partial(drain, USUAL, few),
        events=partial(drain, USUAL, EVENTS),
        features=partial(drain, Workload(features=100), few),
        classes=partial(drain, Workload(classes=30), few),
    )
    base = found.pop("base")
    for what, grown in found.items():
        times = ratio(base, grown, scale=10 if what == "events" else 1)
        yield Row(
            f"Ten times the {what}",
            f"{grown.per_second:,.0f}/s, {grown.megabytes:.0f} MB",
            f"{few:,} events: {base.per_second:,.0f}/s, {base.megabytes:.0f} MB",
            f"{times} the time",
        )


def _while_learning(arena: Arena, backlog: Backlog) -> Drained:
    """A learner in its own process gets 100 labelled events a second."""
    stopping, helpers = threading.Event(), []

    def feed(name: str) -> None:
        labelled = [{"features": x, "label": y} for x, y in USUAL.examples(10, seed=2)]
        with arena.streamnb(name, "run", "--role", "learner", "--model", arena.model(USUAL)):
            while not stopping.wait(0.1):
                arena.kafka.send(f"{name}.labelled", labelled)

    def start(source: str, name: str) -> Process:
        arena.kafka.create(f"{name}.labelled")
        helpers.append(threading.Thread(target=feed, args=(name,)))
        helpers[0].start()
        arena.kafka.read(f"{name}.model", at_least=6)  # Three versions, so it is past start-up.
        return arena.scorer()(source, name)

    try:
        return arena.drain(start, backlog)
    finally:
        stopping.set()
        for helper in helpers:
            helper.join()
