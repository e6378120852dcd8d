"""A line of the results, and the rule that contestants take turns."""

import sys
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from benchmarks.service.arena import Drained


class Row(NamedTuple):
    measure: str
    ours: str
    beside: str = ""
    result: str = ""
    target: str = ""

    def __str__(self) -> str:
        return f"| {' | '.join(self)} |"


def in_turns(rounds: int, **runs: Callable[[], Drained]) -> dict[str, Drained]:
    """Each one's median, so that a busy moment of the machine favours none."""
    results: dict[str, list[Drained]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            results[name].append(run())
            print(f"{name}: {results[name][-1].per_second:,.0f}/s", file=sys.stderr)
    return {name: Drained(*map(median, zip(*each, strict=True))) for name, each in results.items()}


def faster(measure: str, ours: Drained, peer: str, theirs: Drained, target: str) -> Row:
    return Row(
        measure,
        f"{ours.per_second:,.0f}/s",
        f"{peer}: {theirs.per_second:,.0f}/s",
        f"{ours.per_second / theirs.per_second:.2f}x",
        target,
    )
