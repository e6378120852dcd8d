"""Compiled tables beside exact scoring: `python -m benchmarks.tables DATA_FOLDER`.

A model learns the first half of a set, and both forms then score every row, so half the rows are
new to it. A row's error is the largest difference among its posteriors.
"""

import argparse
import sys
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.accuracy import MIXED, SUITE, load, print_row
from streamnb import NaiveBayes

SETS = (*SUITE, *MIXED)
FAMILIES = {
    "auto": {"density": "auto"},
    "gaussian": {"density": "gaussian"},
    "mixture": {"density": "mixture"},
    "kde": {"density": "kde"},
    "kde-epanechnikov": {"density": "kde", "kernel": "epanechnikov"},
    "kde-box": {"density": "kde", "kernel": "box"},
}
MODES = {
    "calibrated": {},
    "uncalibrated": {"calibrate": False},
    "textbook": {"calibrate": False, "smoothing": 0},
}


def errors(folder: Path, name: str, family: str, mode: str) -> np.ndarray:
    X, labels = load(folder, name)
    model = NaiveBayes(**FAMILIES[family], **MODES[mode])
    model.learn_many(X.iloc[: len(X) // 2], labels[: len(X) // 2])
    found = np.abs(model.compile().predict_proba_many(X) - model.predict_proba_many(X)).max(axis=1)
    print(family, mode, name, f"{(found <= 1e-3).mean():.3%} {found.max():.1e}", file=sys.stderr)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NAME.csv.gz for each set")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    arguments = parser.parse_args()
    print("| Mode | Family | Rows | Within 1e-3, on the worst set | Largest error | On |")
    print("|---|---|--:|--:|--:|---|")
    for mode, family in product(arguments.modes, arguments.families):
        found = {name: errors(arguments.folder, name, family, mode) for name in arguments.sets}
        close = min((each <= 1e-3).mean() for each in found.values())
        worst = max(found, key=lambda name: found[name].max())
        rows = sum(map(len, found.values()))
        print_row(mode, family, f"{rows:,}", f"{close:.3%}", f"{found[worst].max():.1e}", worst)


if __name__ == "__main__":
    main()
