"""How long a kill -9 stops the output, on default settings and under load."""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from confluent_kafka import TopicPartition

from benchmarks.service.arena import Arena
from benchmarks.service.rows import Row
from benchmarks.service.workload import PARTITIONS, Workload
from tests.harness.processes import PATIENCE

_WATCH_SECONDS = 25


def recovery(arena: Arena, rounds: int) -> Iterator[Row]:
    for measure, has_standby in (("with a second process", True), ("restarted at once", False)):
        gaps = [_longest_gaps(arena, has_standby, turn) for turn in range(rounds)]
        for what, seconds in zip(("Scoring", "Learning"), zip(*gaps, strict=True), strict=True):
            spread = f"{min(seconds):.1f} to {max(seconds):.1f} s"
            yield Row(f"{what} resumes after kill -9, {measure}", spread)


def _longest_gaps(arena: Arena, has_standby: bool, turn: int) -> tuple[float, float]:
    """The longest silence of any posteriors partition, and that of the model topic."""
    source, model = arena.topic(), arena.model(Workload())

    def start(source: str, name: str):
        return arena.streamnb(name, "run", "--events-topic", source, "--model", model)

    with ExitStack() as stack:
        name, victim = stack.enter_context(arena.running(start, source))
        victim.wait_for("scorer: assigned")
        if has_standby:
            stack.enter_context(start(source, name)).wait_for("scorer: assigned")
        stopping = threading.Event()
        traffic = threading.Thread(target=_send, args=(arena, source, name, stopping))
        traffic.start()
        stack.callback(traffic.join)
        stack.callback(stopping.set)
        outputs = [(f"{name}.posteriors", n) for n in range(PARTITIONS)] + [(f"{name}.model", 0)]
        reader = stack.enter_context(closing(arena.kafka.consumer()))
        reader.assign([TopicPartition(*each, 0) for each in outputs])
        time.sleep(random.Random(turn).uniform(2, 12))  # The broker looks for timeouts every 10 s.
        reader.consume(1_000_000, 0)

        victim.kill()
        killed = time.monotonic()
        if not has_standby:
            stack.enter_context(start(source, name))
        heard, gaps = dict.fromkeys(outputs, killed), dict.fromkeys(outputs, 0.0)
        while min(heard.values()) < killed + _WATCH_SECONDS:
            assert time.monotonic() < killed + PATIENCE, "the output did not resume"
            for each in {(m.topic(), m.partition()) for m in reader.consume(10_000, 0.05)}:
                gaps[each] = max(gaps[each], time.monotonic() - heard[each])
                heard[each] = time.monotonic()
    *scoring, learning = gaps.values()
    return max(scoring), learning


def _send(arena: Arena, source: str, name: str, stopping: threading.Event) -> None:
    values = list(Workload().values(5))
    labelled = [{"features": x, "label": y} for x, y in Workload().examples(1)]
    while not stopping.is_set():
        for partition in range(PARTITIONS):
            arena.kafka.send(source, values, partition=partition)
        arena.kafka.send(f"{name}.labelled", labelled)
        time.sleep(0.01)
