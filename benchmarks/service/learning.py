"""How fast the learner drains a backlog, beside the library learning the same events in arrays."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.generated import interacting
from benchmarks.service.arena import Arena, Backlog, Drained
from benchmarks.service.rows import Row, faster, in_turns
from streamnb import NaiveBayes
from streamnb.settings import Settings
from tests.harness.processes import Process

# Features, classes, and the events in the backlog.
SIZES = ((10, 3, 1_500_000), (200, 40, 300_000))
# Both go on from one model of this many events, since a young model refits more often.
SEED_EVENTS = 10_000
_SECONDS = 15.0


def learner(arena: Arena, rounds: int) -> Iterator[Row]:
    for features, classes, events in SIZES:
        X, y = interacting(SEED_EVENTS + events, features, classes)
        model, seed = NaiveBayes(), arena.folder / "seed.snb"
        model.learn_many(X[:SEED_EVENTS], y[:SEED_EVENTS])
        model.save(seed)
        X, y = X[SEED_EVENTS:].round(7), y[SEED_EVENTS:]
        names = [f"x{n}" for n in range(features)]
        values = (
            msgspec.json.encode({"features": dict(zip(names, x.tolist(), strict=True)), "label": c})
            for x, c in zip(X, y.tolist(), strict=True)
        )
        rates = in_turns(
            rounds,
            ours=partial(_service, arena, seed, Backlog(arena.topic(values), events)),
            library=partial(_library, seed, X, y),
        )
        measure = f"The learner at {features} x {classes}, in {rates['ours'].megabytes:.0f} MB"
        yield faster(measure, rates["ours"], "`learn_many` on arrays", rates["library"])


def _between_versions(seed: Path) -> float:
    """The learner commits only with a version, and is timed from its first commit."""
    return max(Settings().publish_interval, seed.stat().st_size / Settings().publish_budget)


def _service(arena: Arena, seed: Path, backlog: Backlog) -> Drained:
    def start(source: str, name: str) -> Process:
        flags = ("--role", "learner", "--model", seed, "--labelled-topic", source)
        return arena.streamnb(name, "run", *flags)

    with arena.running(start, backlog.topic) as (name, process):
        seconds = max(_SECONDS, 4 * _between_versions(seed))  # The model outgrows its seed.
        return arena.watch(process, f"{name}.learner", backlog.records, seconds)


def _library(seed: Path, X: np.ndarray, y: np.ndarray) -> Drained:
    """It is timed from as late a start as the learner is."""
    model, step, done = NaiveBayes.load(seed), 2**18 // X.shape[1], 0
    for seconds in (_between_versions(seed), _SECONDS):
        began, first = time.perf_counter(), done
        while done < len(X) and time.perf_counter() - began < seconds:
            model.learn_many(X[done : done + step], y[done : done + step])
            done = min(done + step, len(X))
    return Drained((done - first) / (time.perf_counter() - began), 0.0)
