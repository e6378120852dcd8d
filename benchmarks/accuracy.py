"""Test-then-train accuracy beside LightGBM and River: `python -m benchmarks.accuracy DATA_FOLDER`.

Each model reads the first 20,000 rows of each set in file order. It predicts a block of 32 and then
learns it; the first block is only learned. Every model keeps its default settings for all sets.
docs/accuracy.md names the sets and says what the folder must hold.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from river import datasets as river_datasets
from river import forest, linear_model, naive_bayes, preprocessing, tree
from sklearn import datasets

import streamnb
from benchmarks import generated
from streamnb.evaluation.scores import Scores

ROWS = 20_000
BLOCK = 32
SUITE = (
    *("electricity", "weather", "occupancy", "outdoor", "keystroke", "gas_drift", "shuttle"),
    *("letter", "pendigits", "spambase", "page_blocks", "htru2", "dry_bean"),
)
MIXED = ("flights", "taxi", "churn", "lending", "diamonds", "adult", "nursery")
SHAPES = {
    "checkerboard": partial(generated.checkerboard, ROWS),
    "rings": partial(generated.rings, ROWS),
    "crescents": partial(generated.crescents, ROWS),
    "checkerboard among noise": partial(generated.checkerboard, ROWS, noise=8),
}
# These come with scikit-learn, whose sets are shuffled here, and with River.
UNSEEN = {
    "iris": datasets.load_iris,
    "wine": datasets.load_wine,
    "breast_cancer": datasets.load_breast_cancer,
    "digits": datasets.load_digits,
    "bananas": river_datasets.Bananas,
    "phishing": river_datasets.Phishing,
    "image_segments": river_datasets.ImageSegments,
}
SUITES = {"numeric": SUITE, "mixed": MIXED, "shapes": tuple(SHAPES), "unseen": tuple(UNSEEN)}


class Ours:
    def __init__(self, **options: object) -> None:
        self._model = streamnb.NaiveBayes(**options)

    def predict(self, X: pd.DataFrame) -> tuple[list[str], np.ndarray]:
        return self._model.classes, self._model.predict_proba_many(X)

    def learn(self, X: pd.DataFrame, labels: list[str]) -> None:
        self._model.learn_many(X, labels)


class Trees:
    """LightGBM, trained again on all history each time that history has grown by a quarter."""

    def __init__(self) -> None:
        self._frames: list[pd.DataFrame] = []
        self._labels: list[str] = []
        self._trained_on = 0

    def predict(self, X: pd.DataFrame) -> tuple[list[str], np.ndarray]:
        if len(self._classes) == 1:
            return self._classes, np.ones((len(X), 1))
        return self._classes, self._model.predict_proba(self._coded(X))

    def learn(self, X: pd.DataFrame, labels: list[str]) -> None:
        self._frames.append(X)
        self._labels += labels
        if len(self._labels) >= 1.25 * self._trained_on:
            history, self._trained_on = pd.concat(self._frames), len(self._labels)
            texts = history.select_dtypes(exclude=["number", "bool"])
            self._categories = {name: pd.Index(texts[name].dropna().unique()) for name in texts}
            self._classes = sorted(set(self._labels))
            self._model = LGBMClassifier(reg_lambda=1, n_jobs=1, verbose=-1)
            columns = [history.columns.get_loc(name) for name in texts]
            self._model.fit(self._coded(history), self._labels, categorical_feature=columns)

    def _coded(self, X: pd.DataFrame) -> np.ndarray:
        codes = {name: known.get_indexer(X[name]) for name, known in self._categories.items()}
        return X.assign(**codes).to_numpy(float)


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


MODELS: dict[str, Callable[[], Ours | Trees | Peer]] = {
    "river-nb": lambda: Peer(naive_bayes.GaussianNB()),
    "softmax": lambda: Peer(preprocessing.StandardScaler() | linear_model.SoftmaxRegression()),
    "tree": lambda: Peer(tree.HoeffdingTreeClassifier()),
    "forest": lambda: Peer(forest.ARFClassifier(seed=0)),
    "lightgbm": Trees,
    "streamnb": Ours,
    "separate": partial(Ours, interactions=False),
    "gaussian": partial(Ours, density="gaussian"),
    "mixture": partial(Ours, density="mixture"),
    "kde": partial(Ours, density="kde"),
    "uncalibrated": partial(Ours, calibrate=False),
}
USUAL = ("lightgbm", "streamnb")


def load(folder: Path, name: str, rows: int | None = None) -> tuple[pd.DataFrame, list[str]]:
    if name in SHAPES:
        X, y = SHAPES[name]()
        return pd.DataFrame(X[:rows]), y[:rows].astype(str).tolist()
    if name in UNSEEN:
        source = UNSEEN[name]()
        if isinstance(source, dict):
            order = np.random.default_rng(0).permutation(len(source.target))
            return pd.DataFrame(source.data[order]), source.target[order].astype(str).tolist()
        events, labels = zip(*source, strict=True)
        return pd.DataFrame(events), [str(label).lower() for label in labels]
    frame = pd.read_csv(folder / f"{name}.csv.gz", nrows=rows, dtype={"label": str})
    return frame.drop(columns="label"), frame["label"].tolist()


def test_then_train(model: Ours | Trees | Peer, X: pd.DataFrame, labels: list[str]) -> Scores:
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
    with warnings.catch_warnings(action="ignore"):
        scores = test_then_train(MODELS[model](), *load(folder, name, rows))
    return 100 * scores.accuracy, scores.log_loss, scores.ece


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NAME.csv.gz for each set")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=USUAL)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    arguments = parser.parse_args()
    for suite in arguments.suites:
        print_row(suite, *arguments.models)
        print("|---|" + "--:|" * len(arguments.models))
        results = []
        for name in SUITES[suite]:
            results.append(
                [measure(each, arguments.folder, name, ROWS) for each in arguments.models]
            )
            print_row(name, *(f"{accuracy:.1f} / {loss:.2f}" for accuracy, loss, _ in results[-1]))
        means = np.mean(results, axis=0)
        print_row("**Mean**", *(f"{mean[0]:.2f} / {mean[1]:.3f}" for mean in means))
        print_row("**Mean ECE**", *(f"{mean[2]:.3f}" for mean in means))
        print()


if __name__ == "__main__":
    main()
