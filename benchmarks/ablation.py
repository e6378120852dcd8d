"""What each term and remedy earns: `python -m benchmarks.ablation DATA_FOLDER`.

Each is turned off in turn, or all `--together`, in a process of its own. The model then takes the
accuracy suites, cut short, and the trial of `robustness` that the mechanism is there for.
"""

import argparse
import math
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks import robustness
from benchmarks.accuracy import MIXED, SUITE, measure, print_row
from benchmarks.robustness import Row, Source
from streamnb.model.densities.statistics import Statistics
from streamnb.model.weights import calibration, feature_weights
from streamnb.model.weights.stack import Stack

ROWS = 5000


class Mechanism(NamedTuple):
    changes: dict[str, object]  # By name under streamnb.model.
    trial: Callable[[Source], Iterator[Row]] | None = None
    only: tuple[str, ...] = ()  # The trial's sets and families.


def among_noise(source: Source) -> Iterator[Row]:
    name = "checkerboard among noise"
    yield name, f"{measure('streamnb', Path(), name, 10_000)[0]:.1f}%"


def _silent(*arguments: object) -> None:
    """Stands in for a term's evidence."""


def _served(of_latest: float, serve=Stack.served):
    def served(stack, classes):
        weights, biases = serve(stack, classes)
        weights[1] = of_latest * weights[0]
        return weights, biases

    return served


def _not_adaptive(statistics, options, start=Statistics.__init__) -> None:
    start(statistics, options)
    statistics.adaptive = False


def _without_optimism(*arguments, freeze=feature_weights.freeze):
    tables = freeze(*arguments)
    return tables._replace(optimism=0 * tables.optimism)


def _never_early(state, patience, labels, shortest, clock) -> int:
    return len(labels)


MECHANISMS = {
    "covariance": Mechanism({"joint.densities.Covariance.add_evidence": _silent}, among_noise),
    "joint mixture": Mechanism({"joint.densities.Mixture.add_evidence": _silent}, among_noise),
    "group tables": Mechanism({"joint.groups.Groups.add_evidence": _silent}, among_noise),
    "pair screening": Mechanism({"joint.space.SCREENED": 0}, among_noise),
    "new space": Mechanism(
        {"joint.terms.MOVED": math.inf}, robustness.drift, ("pendigits", "auto")
    ),
    "mean weights": Mechanism({"weights.stack.Stack.served": _served(1.0)}, robustness.steadiness),
    "latest weights": Mechanism({"weights.stack.Stack.served": _served(0.0)}),
    "pace": Mechanism({"weights.calibration.DRIFTING": calibration.STEADY}),
    "garrote": Mechanism(
        {"weights.stack.CHANCE": 1e-9, "weights.stack.OWN_CHANCE": 1e-9}, robustness.steadiness
    ),
    "reserved slots": Mechanism({"samples.RESERVED": 0}, robustness.steadiness),
    "replay": Mechanism({"weights.descent.REPLAYS": 0}, robustness.order, ("weather",)),
    "bursts": Mechanism({"weights.descent.BURST_LENGTH": 2**62}, robustness.order, ("weather",)),
    "capped steps": Mechanism({"weights.descent.MOST_SQUARES": 1e300}, robustness.old_age),
    "slope": Mechanism({"weights.descent.OWN_RATES": np.array([0.1, 0.1, 0.1, 0.0])}),
    "fading weights": Mechanism(
        {"weights.feature_weights.CONTRADICTED": -99.0}, robustness.drift, ("weather", "auto")
    ),
    "early refresh": Mechanism(
        {"weights.feature_weights._admit": _never_early}, robustness.late_class, ("pendigits",)
    ),
    "optimism": Mechanism(
        {"weights.feature_weights.freeze": _without_optimism},
        robustness.rare_positives,
        ("weather", "spambase"),
    ),
    "slower steps": Mechanism(
        {"weights.feature_weights.imbalance": lambda prior: 1.0},
        robustness.rare_positives,
        ("weather", "spambase"),
    ),
    "rare doubt": Mechanism(
        {"densities.statistics.RARE_DOUBT": 1e-9},
        robustness.rare_positives,
        ("weather", "spambase"),
    ),
    "maturity": Mechanism(
        {"densities.statistics.MATURITY": 1e-9, "densities.late.LATE": 10**18},
        robustness.noise_feature,
        ("spambase",),
    ),
    "fences": Mechanism({"densities.moments.FENCE": 1e30}, robustness.outlier, ("weather",)),
    "class reserve": Mechanism({"densities.moments.RESERVE": 1e-9}, robustness.starved_class),
    "spikes and tails": Mechanism(
        {"densities.statistics.Statistics.__init__": _not_adaptive}, robustness.awkward_shapes
    ),
}


def _suite(folder: Path) -> str:
    means = np.mean([measure("streamnb", folder, name, ROWS) for name in (*SUITE, *MIXED)], axis=0)
    return f"{means[0]:.2f} / {means[1]:.4f}"


def _trial(folder: Path, seeds: int, trial: Callable | None, only: tuple[str, ...]) -> str:
    with warnings.catch_warnings(action="ignore"):
        return (
            "; ".join(figure for _, figure in trial(Source(folder, seeds, only))) if trial else ""
        )


def _without(names: list[str], folder: Path, seeds: int) -> list[str]:
    """The suites' figures, and then each trial's."""
    mechanisms = [MECHANISMS[name] for name in names]
    for mechanism in mechanisms:
        for target, value in mechanism.changes.items():
            patch(f"streamnb.model.{target}", value).start()
    return [_suite(folder), *(_trial(folder, seeds, each.trial, each.only) for each in mechanisms)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NAME.csv.gz for each set")
    parser.add_argument("--only", nargs="+", choices=MECHANISMS, default=list(MECHANISMS))
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--together", action="store_true")
    arguments = parser.parse_args()
    whole = cache(partial(_trial, arguments.folder, arguments.seeds))
    print("| Without | Suites | Trial | With it | Without it |\n|---|--:|---|--:|--:|")
    print_row("nothing", _suite(arguments.folder), "", "", "")
    for names in [arguments.only] if arguments.together else [[name] for name in arguments.only]:
        with multiprocessing.get_context("spawn").Pool(1) as process:
            suite, *trials = process.apply(_without, (names, arguments.folder, arguments.seeds))
        for name, figures in zip(names, trials, strict=True):
            _, trial, only = MECHANISMS[name]
            print_row(name, suite, trial.__name__ if trial else "", whole(trial, only), figures)


if __name__ == "__main__":
    main()
