"""From an event's produce call to its committed output, read by another client. And start-up."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from statistics import median

import numpy as np
from confluent_kafka import TopicPartition

from benchmarks.service.arena import Arena, Contestant
from benchmarks.service.rows import Row, spread
from benchmarks.service.workload import PARTITIONS, Workload
from streamnb.settings import Settings
from tests.harness.processes import PATIENCE

_BUSY, _QUIET = 10_000, 10
_SECONDS, _WARM_UP_SECONDS, _WARM_UP_ROUNDS = 20, 3, 3


def latency(arena: Arena, rounds: int) -> Iterator[Row]:
    return _latency(arena, rounds, _BUSY)


def quiet_latency(arena: Arena, rounds: int) -> Iterator[Row]:
    return _latency(arena, rounds, _QUIET)


def _latency(arena: Arena, rounds: int, rate: int) -> Iterator[Row]:
    ours = arena.scorer("--model", arena.model(Workload()))
    theirs = arena.peer("confluent_copy", Settings().commit_interval)
    # Until its JIT compiler has caught up, a new broker triples the delays of whoever goes first.
    for each in (ours, theirs) * _WARM_UP_ROUNDS:
        _delays(arena, each, _BUSY)
    turns = [[_delays(arena, each, rate) for each in (ours, theirs)] for _ in range(rounds)]
    medians, tails = 1000 * np.percentile(turns, (50, 99), axis=2)
    our_median, their_median = np.median(medians, axis=0)
    our_tail, their_tail = np.median(tails, axis=0)
    yield Row(
        f"p99 latency at {rate:,} events/s",
        f"{our_tail:.0f} ms (median {our_median:.0f})",
        f"confluent-kafka, only copying: {their_tail:.0f} ms (median {their_median:.0f})",
        f"{spread(tails[:, 0] / tails[:, 1])} the time",
    )


def start_up(arena: Arena, rounds: int) -> Iterator[Row]:
    source, times = arena.topic(Workload().values(100)), {"cold": [], "warm": []}
    for turn in range(rounds):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(arena.folder / f"kernels-{turn}")}
        scorer = arena.scorer("--model", arena.model(Workload()), env=environment)
        for seconds in times.values():
            with arena.running(scorer, source) as (name, _):
                started = time.monotonic()
                next(arena.kafka.stream(f"{name}.posteriors", at_least=1))
                seconds.append(time.monotonic() - started)
    for cache, seconds in times.items():
        yield Row(f"Start to first posterior, {cache} kernel cache", f"{median(seconds):.1f} s")


def _delays(arena: Arena, contestant: Contestant, rate: int) -> np.ndarray:
    """Events arrive at random, as a Poisson process. An event's key is when it was sent."""
    source, count = arena.topic(Workload().values(PARTITIONS)), rate * (_SECONDS + _WARM_UP_SECONDS)
    values = list(Workload().values(count))
    schedule = np.cumsum(np.random.default_rng(0).exponential(1 / rate, count)).tolist()

    def send() -> None:
        producer, started = arena.kafka.producer(**{"linger.ms": 1}), time.monotonic()
        for number, (value, due) in enumerate(zip(values, schedule, strict=True)):
            if (early := started + due - time.monotonic()) > 0:
                producer.poll(0)
                time.sleep(max(early, 0.001))
            producer.produce(source, value, repr(time.monotonic()), number % PARTITIONS)
        producer.flush(PATIENCE)

    with arena.running(contestant, source) as (name, _), closing(arena.kafka.consumer()) as reader:
        output, delays = f"{name}.posteriors", []
        arena.kafka.read(output, at_least=PARTITIONS)
        reader.assign([TopicPartition(output, number, 0) for number in range(PARTITIONS)])
        sender = threading.Thread(target=send)
        sender.start()
        while len(delays) < count:
            messages = reader.consume(1, PATIENCE) + reader.consume(10_000, 0)
            assert messages, "the output has stopped"
            now = time.monotonic()
            delays += [now - float(each.key()) for each in messages if each.key()]
        sender.join()
    return np.array(delays[rate * _WARM_UP_SECONDS :])
