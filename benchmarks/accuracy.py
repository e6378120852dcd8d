"""Test-then-train accuracy beside River: `python -m benchmarks.accuracy DATA_FOLDER`.

Each model reads the first 20,000 rows of each set in file order. It predicts a block of 32 and then
learns it; the first block is only learned. Every model keeps its default settings for all sets.
docs/accuracy.md names the sets and says what the folder must hold.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from river import forest, linear_model, naive_bayes, preprocessing, tree

import streamnb
from streamnb.evaluation.scores import Scores

ROWS = 20_000
BLOCK = 32
SUITE = (
    *("electricity", "weather", "occupancy", "outdoor", "keystroke", "gas_drift", "shuttle"),
    *("letter", "pendigits", "spambase", "page_blocks", "htru2", "dry_bean"),
)
# These have categories and missing values, which not every peer accepts, and are read whole.
MIXED = ("adult", "penguins")


class Ours:
    def __init__(self, **options: object) -> None:
        self._model = streamnb.NaiveBayes(**options)

    def predict(self, X: pd.DataFrame) -> tuple[list[str], np.ndarray]:
        return self._model.classes, self._model.predict_proba_many(X)

    def learn(self, X: pd.DataFrame, labels: list[str]) -> None:
        self._model.learn_many(X, labels)


class Peer:
    def __init__(self, model) -> None:
        self._model = model
        self._classes: set[str] = set()

    def predict(self, X: pd.DataFrame) -> tuple[list[str], np.ndarray]:
        classes = sorted(self._classes)
        answers = [self._model.predict_proba_one(event) for event in X.to_dict("records")]
        return classes, np.array([[each.get(name, 0.0) for name in classes] for each in answers])

    def learn(self, X: pd.DataFrame, labels: list[str]) -> None:
        self._classes.update(labels)
        for event, label in zip(X.to_dict("records"), labels, strict=True):
            self._model.learn_one(event, label)


MODELS: dict[str, Callable[[], Ours | Peer]] = {
    "river-nb": lambda: Peer(naive_bayes.GaussianNB()),
    "softmax": lambda: Peer(preprocessing.StandardScaler() | linear_model.SoftmaxRegression()),
    "tree": lambda: Peer(tree.HoeffdingTreeClassifier()),
    "forest": lambda: Peer(forest.ARFClassifier(seed=0)),
    "streamnb": Ours,
    "gaussian": partial(Ours, density="gaussian"),
    "mixture": partial(Ours, density="mixture"),
    "kde": partial(Ours, density="kde"),
    "uncalibrated": partial(Ours, calibrate=False),
}
USUAL = ("river-nb", "forest", "streamnb")


def load(folder: Path, name: str, rows: int | None = None) -> tuple[pd.DataFrame, list[str]]:
    frame = pd.read_csv(folder / f"{name}.csv.gz", nrows=rows, dtype={"label": str})
    return frame.drop(columns="label"), frame["label"].tolist()


def test_then_train(model: Ours | Peer, X: pd.DataFrame, labels: list[str]) -> Scores:
    scores = Scores()
    for start in range(0, len(labels), BLOCK):
        block, truth = X.iloc[start : start + BLOCK], labels[start : start + BLOCK]
        if start:
            classes, posteriors = model.predict(block)
            scores.add(classes, posteriors, posteriors.argmax(axis=1).tolist(), truth)
        model.learn(block, truth)
    return scores


def measure(model: str, folder: Path, name: str, rows: int | None) -> tuple[float, float, float]:
    """Accuracy in percent, log loss and calibration error."""
    scores = test_then_train(MODELS[model](), *load(folder, name, rows))
    figures = 100 * scores.accuracy, scores.log_loss, scores.ece
    print(model, name, *(f"{figure:.3f}" for figure in figures), file=sys.stderr)
    return figures


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NAME.csv.gz for each set")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=USUAL)
    parser.add_argument("--sets", nargs="+", choices=SUITE, default=SUITE)
    arguments = parser.parse_args()
    folder, sets = arguments.folder, arguments.sets
    for name in (*sets, *MIXED):
        if not (folder / f"{name}.csv.gz").is_file():
            parser.error(f"{folder} has no {name}.csv.gz")

    results = {
        model: np.array([measure(model, folder, name, ROWS) for name in sets])
        for model in arguments.models
    }
    print_row("Set", *results)
    print("|---|" + "--:|" * len(results))
    for row, name in enumerate(sets):
        print_row(name, *(f"{each[row, 0]:.1f} / {each[row, 1]:.2f}" for each in results.values()))
    means = [each.mean(axis=0) for each in results.values()]
    print_row("**mean**", *(f"{mean[0]:.2f} / {mean[1]:.3f}" for mean in means))
    print_row("**mean ECE**", *(f"{mean[2]:.3f}" for mean in means))
    if {"streamnb", "river-nb"} <= results.keys():
        leads = (results["streamnb"] - results["river-nb"])[:, 0]
        print(f"\nLeast lead over river-nb: {leads.min():+.2f} points, on {sets[leads.argmin()]}")
    if "streamnb" in results:
        print()
        for name in MIXED:
            accuracy, loss, _ = measure("streamnb", folder, name, None)
            print(f"{name}, every row: {accuracy:.1f}% / {loss:.2f}")


if __name__ == "__main__":
    main()
