"""What a hard stream costs the model: `python -m benchmarks.robustness DATA_FOLDER`.

Each trial trains on one part of the data and scores another. A cost is in points of held-out
accuracy, beside the same model spared the hardship. Unless a row says otherwise, the model is the
default one, and the figure is a mean over seeds with the worst seed in brackets.
"""

import argparse
import copy
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks.accuracy import load, print_row
from benchmarks.generated import workload
from benchmarks.library import learned
from streamnb import NaiveBayes

STABLE = 100_000
RARE = 0.003
REAL = ("htru2", "weather", "spambase")
FAMILIES = ("gaussian", "mixture", "kde")

Data = tuple[np.ndarray, np.ndarray]
Row = tuple[str, str]  # The trial and its figure.


class Source:
    """Seeded splits of the real sets, and of generated events with two modes per feature."""

    def __init__(self, folder: Path, seeds: int, only: Collection[str] = ()) -> None:
        self.seeds, self._only = range(seeds), only
        self.read = cache(partial(self._numbers, folder))

    def among(self, *names: str) -> list[str]:
        """Those of these sets or families that are wanted."""
        return [name for name in names if name in self._only] or list(names)

    @staticmethod
    def _numbers(folder: Path, name: str) -> Data:
        if name == "generated":
            return workload(2 * STABLE)
        X, labels = load(folder, name)
        return X.to_numpy(float), np.unique(labels, return_inverse=True)[1]

    def split(self, name: str, seed: int, most: int | None = None) -> tuple[Data, Data]:
        """At most `most` shuffled rows of 70% to learn, and up to 20,000 others to score."""
        X, y = self.read(name)
        train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) * 7 // 10])
        return (X[train[:most]], y[train[:most]]), (X[test[:20_000]], y[test[:20_000]])


def accuracy(model: NaiveBayes, X: np.ndarray, y: np.ndarray) -> float:
    return 100 * float((model.compile().predict_many(X) == y.astype(str)).mean())


def log_loss(model: NaiveBayes, X: np.ndarray, y: np.ndarray) -> float:
    return float(-np.log(model.compile().predict_proba_many(X)[np.arange(len(y)), y]).mean())


def drawn(data: Data, count: int, seed: int) -> Data:
    """A stream of any length. Rows repeat only if there are too few."""
    rows = np.random.default_rng(seed).choice(len(data[1]), count, replace=count > len(data[1]))
    return data[0][rows], data[1][rows]


def costs(points: list[float]) -> str:
    return f"{np.mean(points):.2f} ({max(points):.2f})"


def drift(source: Source) -> Iterator[Row]:
    """Every class takes the place of the next, or every feature moves by three deviations."""
    for name, density in product(
        source.among("generated", "weather", "pendigits"), source.among("auto", *FAMILIES)
    ):
        events = 5000 if density == "auto" else 10_000
        lost: dict[str, list[float]] = {"labels rotate": [], "features shift": []}
        for seed in source.seeds:
            train, test = source.split(name, seed)
            stable = learned(*drawn(train, STABLE, seed), density=density, half_life=1000)
            before = accuracy(stable, *test)
            (X, y), classes = drawn(train, events, seed + 1000), train[1].max() + 1
            step = 3 * np.subtract(*np.percentile(X, [84, 16], axis=0)) / 2
            for kind, shift, turn in (("labels rotate", 0, 1), ("features shift", step, 0)):
                model = copy.deepcopy(stable)
                model.learn_many(X + shift, (y + turn) % classes)
                after = accuracy(model, test[0] + shift, (test[1] + turn) % classes)
                lost[kind].append(before - after)
        for kind, points in lost.items():
            yield f"Drift, {kind}: {name}, `{density}`, {events:,} later", costs(points)


def late_class(source: Source) -> Iterator[Row]:
    """Each seed holds back another class, which then arrives at its natural rate."""
    for name, half_life in product(source.among("pendigits", "dry_bean"), (None, 1000)):
        late, always = [], []
        for seed in source.seeds:
            (X, y), test = source.split(name, seed)
            label = seed % (y.max() + 1)
            own = test[0][test[1] == label], test[1][test[1] == label]
            others = drawn((X[y != label], y[y != label]), STABLE, seed)
            model = learned(*others, half_life=half_life)
            stop = np.flatnonzero(y == label)[100]
            model.learn_many(X[:stop], y[:stop])
            late.append(accuracy(model, *own))
            always.append(accuracy(learned(X, y, half_life=half_life), *own))
        trial = f"Late class, recall after 100 of its events: {name}, `half_life={half_life}`"
        yield trial, f"{np.mean(late):.1f}% ({min(late):.1f}%); {np.mean(always):.1f}% if early"


def outlier(source: Source) -> Iterator[Row]:
    """The first seed spoils the very first event, when nothing is known to judge it by."""
    for name in source.among("generated", *REAL):
        lost: dict[str, list[float]] = {"one feature": [], "every feature": []}
        for seed in source.seeds:
            (X, y), test = source.split(name, seed, 10_000)
            clean, random = accuracy(learned(X, y), *test), np.random.default_rng(seed)
            row = random.integers(len(y)) if seed else 0
            for kind, columns in zip(lost, (random.integers(X.shape[1]), slice(None)), strict=True):
                X[row, columns] = 1e9
                lost[kind].append(clean - accuracy(learned(X, y), *test))
        for kind, points in lost.items():
            yield f"Outlier of 1e9 in {kind}: {name}", costs(points)


def noise_feature(source: Source) -> Iterator[Row]:
    for name in source.among("generated", *REAL):
        points = []
        for seed in source.seeds:
            (X, y), test = source.split(name, seed, 10_000)
            random = np.random.default_rng(seed)
            model = learned(X[:-5], y[:-5])
            before = accuracy(model, *test)
            model.learn_many(np.c_[X[-5:], random.normal(size=5)], y[-5:])
            noisy = np.c_[test[0], random.normal(size=len(test[1]))]
            points.append(before - accuracy(model, noisy, test[1]))
        yield f"Noise feature with five labels: {name}", costs(points)


def order(source: Source) -> Iterator[Row]:
    """The same rows, with all or 300 of one class moved to the end."""
    for name, (kind, run) in product(
        source.among(*REAL), (("Sorted by class", None), ("Burst of 300", 300))
    ):
        lost: dict[str, list[float]] = {"rare": [], "common": []}
        for seed in source.seeds:
            (X, y), test = source.split(name, seed)
            shuffled = accuracy(learned(X, y), *test)
            for points, label in zip(lost.values(), np.argsort(np.bincount(y)), strict=True):
                last = np.flatnonzero(y == label)[:run]
                rows = np.r_[np.setdiff1d(np.arange(len(y)), last), last]
                points.append(shuffled - accuracy(learned(X[rows], y[rows]), *test))
        for label, points in lost.items():
            yield f"{kind}, {label} class last: {name}", costs(points)


def rare_positives(source: Source) -> Iterator[Row]:
    """Positives are thinned to 0.2% for learning. For scoring they are weighted down to it."""
    share = 0.002
    prior = -share * np.log(share) - (1 - share) * np.log1p(-share)
    for name in source.among("generated", *REAL):
        ratios = []
        for seed in source.seeds:
            (X, y), test = source.split(name, seed, 50_000)
            rare = np.bincount(y).argmin()
            positives, negatives = np.flatnonzero(y == rare), np.flatnonzero(y != rare)
            kept = positives[: round(len(negatives) * share / (1 - share))]
            rows = np.random.default_rng(seed).permutation(np.r_[kept, negatives])
            model = learned(X[rows], (y[rows] == rare).astype(int))
            truth = (test[1] == rare).astype(int)
            losses = [log_loss(model, test[0][truth == c], truth[truth == c]) for c in (0, 1)]
            ratios.append(np.dot(losses, [1 - share, share]) / prior)
        yield f"0.2% positives, log loss over the prior's: {name}", costs(ratios)


def old_age(source: Source) -> Iterator[Row]:
    """Half the features turn to noise. Nothing is forgotten, so only the weights can notice."""
    events, later = 3_000_000, 20_000
    X, y = workload(events + 2 * later)
    model = learned(X[:events], y[:events])
    X, y = X[events:], y[events:]
    X[:, ::2] = np.random.default_rng(0).permutation(X[:, ::2])
    test = X[later:], y[later:]
    before = log_loss(model, *test)
    model.learn_many(X[:later], y[:later])
    fresh = log_loss(learned(X[:later], y[:later]), *test)
    trial = f"Features fail after {events:,} events: log loss then, and {later:,} later"
    yield trial, f"{before:.3f}, {log_loss(model, *test):.3f}; {fresh:.3f} if new"


def starved_class(source: Source) -> Iterator[Row]:
    """A class of 0.3% has three events in a half-life."""
    precisions = []
    for seed in source.seeds:
        X, y = rare_stream(np.random.default_rng(seed), 130_000, burst=1, shift=1.5)
        model = learned(X[:30_000], y[:30_000], half_life=1000).compile()
        precisions.append(
            average_precision_score(y[30_000:], model.predict_proba_many(X[30_000:])[:, 1])
        )
    yield "A rare class with `half_life=1000`: average precision", f"{np.mean(precisions):.3f}"


def rare_stream(random: np.random.Generator, events: int, burst: int, shift: float = 0.7) -> Data:
    y = np.repeat(random.random(events // burst) < RARE, burst).astype(int)
    return random.normal(size=(len(y), 3)) + shift * y[:, None], y


def steadiness(source: Source) -> Iterator[Row]:
    """Nothing drifts. The same 5,000 events are scored every 1,000 labels after the 80,000th."""
    for kind, burst in (("singly", 1), ("in bursts of four", 4)):
        ratios, swings = [], []
        for seed in source.seeds:
            random = np.random.default_rng(seed)
            X, y = rare_stream(random, STABLE, burst)
            queries = random.normal(size=(5000, 3)) + 0.7 * (np.arange(5000) < 5000 * RARE)[:, None]
            model, versions = learned(X[:80_000], y[:80_000]), []
            for rows in np.split(np.arange(80_000, STABLE), 20):
                model.learn_many(X[rows], y[rows])
                versions.append(model.compile().predict_proba_many(queries)[:, 1])
            ratios += list(np.mean(versions, axis=1) / RARE)
            alerts = (versions > np.quantile(versions, 0.98)).sum(axis=1)
            swings.append(alerts.max() / max(alerts.min(), 1))
        yield (
            f"Rare class, {kind}: mean posterior over its rate",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
        )
        yield f"Rare class, {kind}: most alerts over fewest", costs(swings)


def awkward_shapes(source: Source) -> Iterator[Row]:
    """One feature and two equal classes; half of 20,000 events are learned."""
    random = np.random.default_rng(0)
    y, chance = random.integers(2, size=20_000), random.random(20_000)
    shapes = {
        "A spike at 0 and a long tail": (chance > 0.9 - 0.6 * y) * random.lognormal(3, 2, len(y)),
        "A sentinel of -9999 in 5%": np.where(chance < 0.05, -9999, random.normal(2 * y)),
    }
    for (shape, x), density in product(shapes.items(), source.among("auto", *FAMILIES[1:])):
        model = learned(x[:10_000, None], y[:10_000], density=density)
        yield f"{shape}: `{density}`", f"{accuracy(model, x[10_000:, None], y[10_000:]):.1f}%"


def novelty(source: Source) -> Iterator[Row]:
    """Half of the first 6,000 rows are learned, without each of the first four classes in turn."""
    for name in source.among("pendigits", "letter", "dry_bean", "keystroke"):
        X, y = (each[:6000] for each in source.read(name))
        ours, forest, flagged = [], [], []
        for label in range(4):
            train, test = np.split(np.random.default_rng(label).permutation(len(y)), 2)
            train, is_new = train[y[train] != label], y[test] == label
            scores = learned(X[train], y[train]).novelty_many(X[test])
            peer = -IsolationForest(random_state=0).fit(X[train]).score_samples(X[test])
            ours.append(roc_auc_score(is_new, scores))
            forest.append(roc_auc_score(is_new, peer))
            flagged.append((scores[~is_new] > 0.99).mean())
        figures = f"{np.mean(ours):.3f}, {np.mean(forest):.3f}, {np.mean(flagged):.1%}"
        yield f"Novelty's AUC, IsolationForest's, and ordinary events over 0.99: {name}", figures


TRIALS: dict[str, Callable[[Source], Iterator[Row]]] = {
    trial.__name__: trial
    for trial in (
        drift,
        late_class,
        outlier,
        noise_feature,
        order,
        rare_positives,
        old_age,
        starved_class,
        steadiness,
        awkward_shapes,
        novelty,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NAME.csv.gz for each set")
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    source = Source(arguments.folder, arguments.seeds)
    print("| Trial | Mean (worst) |\n|---|--:|")
    for name in arguments.trials:
        for row in TRIALS[name](source):
            print_row(*row)


if __name__ == "__main__":
    main()
