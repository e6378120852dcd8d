"""A line of the results, and the rule that contestants take turns."""

import sys
from collections.abc import Callable, Collection
from statistics import median
from typing import NamedTuple

from benchmarks.service.arena import Drained


class Row(NamedTuple):
    measure: str
    ours: str
    beside: str = ""
    result: str = ""

    def __str__(self) -> str:
        return f"| {' | '.join(self)} |"


class Turns:
    """One contestant's result in each round, and their medians."""

    def __init__(self, results: list[Drained]) -> None:
        self.rates = [each.per_second for each in results]
        self.per_second = median(self.rates)
        self.megabytes = median(each.megabytes for each in results)


def in_turns(rounds: int, **runs: Callable[[], Drained]) -> dict[str, Turns]:
    """Every one runs once in each round, so that a busy spell of the machine favours none."""
    results: dict[str, list[Drained]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            results[name].append(run())
            print(f"{name}: {results[name][-1].per_second:,.0f}/s", file=sys.stderr)
    return {name: Turns(each) for name, each in results.items()}


def ratio(above: Turns, below: Turns, scale: float = 1) -> str:
    return spread([scale * a / b for a, b in zip(above.rates, below.rates, strict=True)])


def spread(ratios: Collection[float]) -> str:
    """The median and the range of the ratios within each round."""
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def faster(measure: str, ours: Turns, peer: str, theirs: Turns) -> Row:
    beside = f"{peer}: {theirs.per_second:,.0f}/s"
    return Row(measure, f"{ours.per_second:,.0f}/s", beside, ratio(ours, theirs))
