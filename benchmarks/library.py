"""The library's speed beside scikit-learn and River: `python -m benchmarks.library`.

Every figure is a ratio of two timings from this run. The two sides take turns, on one thread, and
each is credited with its best turn, so that a busy moment of the machine favours neither.
"""

import argparse
import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from lightgbm import LGBMClassifier
from river.naive_bayes import GaussianNB as RiverGaussianNB
from scipy.special import softmax
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KernelDensity
from threadpoolctl import threadpool_limits

from benchmarks.generated import Array, interacting, workload
from streamnb import NaiveBayes

EVENTS = 200_000
BATCH = 10_000
SUPPORT = 512


class Timed(NamedTuple):
    run: Callable[[], object]
    events: int


class Comparison(NamedTuple):
    measure: str
    beside: str
    ours: Timed
    peer: Timed


def as_events(X: Array) -> list[dict[str, float]]:
    return [{f"x{column}": value for column, value in enumerate(row)} for row in X.tolist()]


def learned(X: Array, y: Array, **options: Any) -> NaiveBayes:
    model = NaiveBayes(**options)
    for start in range(0, len(y), BATCH):
        model.learn_many(X[start : start + BATCH], y[start : start + BATCH])
    return model


def in_batches(predict: Callable[[Array], object], X: Array) -> Timed:
    return Timed(lambda: [predict(X[at : at + BATCH]) for at in range(0, len(X), BATCH)], len(X))


def one_by_one(predict: Callable[[Any], object], events: list[dict[str, float]]) -> Timed:
    def run() -> None:
        for event in events:
            predict(event)

    return Timed(run, len(events))


def sklearn_learned(X: Array, y: Array) -> GaussianNB:
    model = GaussianNB()
    for start in range(0, len(y), BATCH):
        classes = np.unique(y[:BATCH]) if start == 0 else None
        model.partial_fit(X[start : start + BATCH], y[start : start + BATCH], classes)
    return model


def river_learned(events: list[dict[str, float]], labels: list[int]) -> RiverGaussianNB:
    """It predicts first because a calibrated streamnb model also scores what it learns."""
    model = RiverGaussianNB()
    for event, label in zip(events, labels, strict=True):
        model.predict_proba_one(event)
        model.learn_one(event, label)
    return model


def kernel_density_bayes(X: Array, y: Array) -> Callable[[Array], Array]:
    """Allowed a relative error of 1e-4 in each density, which is about what the tables have."""
    log_prior = np.log(np.bincount(y) / len(y))
    densities = [
        [
            KernelDensity(bandwidth=1.06 * column.std() * SUPPORT**-0.2, rtol=1e-4).fit(
                column[:, None]
            )
            for column in X[y == label][:SUPPORT].T
        ]
        for label in range(len(log_prior))
    ]

    def predict(rows: Array) -> Array:
        sums = [
            sum(density.score_samples(rows[:, [j]]) for j, density in enumerate(of_class))
            for of_class in densities
        ]
        return np.asarray(softmax(np.transpose(sums) + log_prior, axis=1))

    return predict


def comparisons() -> Iterator[Comparison]:
    X, y = workload(EVENTS)
    events, labels = as_events(X[:10_000]), y[:10_000].tolist()
    compiled = learned(X, y).compile()
    many = in_batches(compiled.predict_proba_many, X)
    name = "Compiled `predict_proba_many`"
    peer = in_batches(sklearn_learned(X, y).predict_proba, X)
    yield Comparison(name, "scikit-learn GaussianNB", many, peer)
    peer = in_batches(kernel_density_bayes(X, y), X[:1000])
    yield Comparison(name, "naive Bayes from scikit-learn KernelDensity", many, peer)
    yield Comparison(
        "Compiled `predict_proba_one`",
        "River GaussianNB",
        one_by_one(compiled.predict_proba_one, events),
        one_by_one(river_learned(events, labels).predict_proba_one, events),
    )
    yield Comparison(
        "`learn_many`, Gaussian, uncalibrated",
        "scikit-learn `partial_fit`",
        Timed(partial(learned, X, y, density="gaussian", calibrate=False), EVENTS),
        Timed(partial(sklearn_learned, X, y), EVENTS),
    )
    yield Comparison(
        "`learn_many`, default",
        "River GaussianNB, predict then learn",
        Timed(partial(learned, X, y), EVENTS),
        Timed(partial(river_learned, events, labels), len(events)),
    )


def with_joint_terms() -> Iterator[Comparison]:
    X, y = interacting(EVENTS)
    events, labels = as_events(X[:10_000]), y[:10_000].tolist()
    compiled = learned(X, y).compile()
    name = f"with {len(compiled._predictor().joint.terms)} joint terms"
    trees = LGBMClassifier(reg_lambda=1, n_jobs=1, verbose=-1).fit(X[:20_000], y[:20_000])
    yield Comparison(
        f"Compiled `predict_proba_many`, {name}",
        "LightGBM `predict_proba`",
        in_batches(compiled.predict_proba_many, X),
        in_batches(trees.predict_proba, X[:20_000]),
    )
    yield Comparison(
        f"Compiled `predict_proba_one`, {name}",
        "River GaussianNB",
        one_by_one(compiled.predict_proba_one, events),
        one_by_one(river_learned(events, labels).predict_proba_one, events),
    )
    yield Comparison(
        f"`learn_many`, {name}",
        "River GaussianNB, predict then learn",
        Timed(partial(learned, X, y), EVENTS),
        Timed(partial(river_learned, events, labels), len(events)),
    )


def best_seconds(turns: int, *sides: Timed) -> list[float]:
    """Processor time per event of each side. The first turn also warms them up."""
    seconds = np.empty((turns + 1, len(sides)))
    for turn, side in np.ndindex(seconds.shape):
        started = time.process_time()
        sides[side].run()
        seconds[turn, side] = (time.process_time() - started) / sides[side].events
    return list(seconds[1:].min(axis=0))


def retained_bytes(X: Array, y: Array) -> int:
    tracemalloc.start()
    model = learned(X, y)
    gc.collect()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del model
    return size


def print_comparisons(turns: int) -> None:
    print("| Measure | Beside | streamnb, µs/event | Peer, µs/event | Ratio |")
    print("|---|---|--:|--:|--:|")
    for measure, beside, *sides in (*comparisons(), *with_joint_terms()):
        ours, peer = best_seconds(turns, *sides)
        print(
            f"| {measure} | {beside} | {ours * 1e6:.3g} | {peer * 1e6:.3g} | {peer / ours:,.1f}x |",
            flush=True,
        )


def print_scaling(turns: int) -> None:
    events = EVENTS // 2
    print("| Ten times the | Learning time | Compiled scoring time | Memory held |")
    print("|---|--:|--:|--:|")
    base = workload(events)
    larger = {
        "events": workload(10 * events),
        "features": workload(events, features=100),
        "classes": workload(events, classes=30),
    }
    for name, data in larger.items():
        pair = base, data
        learning = best_seconds(min(turns, 2), *(Timed(partial(learned, *d), 1) for d in pair))
        scorers = (in_batches(learned(X, y).compile().predict_proba_many, X) for X, y in pair)
        scoring = best_seconds(turns, *(scorer._replace(events=1) for scorer in scorers))
        memory = [retained_bytes(*d) for d in pair]
        ratios = (f"{large / small:.1f}x" for small, large in (learning, scoring, memory))
        print(f"| {name} | {' | '.join(ratios)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="timed turns for each side")
    parser.add_argument("--no-scaling", action="store_true", help="leave out the slow second table")
    arguments = parser.parse_args()
    with threadpool_limits(1):
        print_comparisons(arguments.turns)
        if not arguments.no_scaling:
            print()
            print_scaling(arguments.turns)


if __name__ == "__main__":
    main()
