"""The demo's live view, on stderr: redrawn on a terminal, and elsewhere a line now and then."""

import time
from collections.abc import Iterable

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from streamnb.local.demo_traffic import Scoreboard
from streamnb.terminal import printable

_LINE_SECONDS = 2.0


def watch(boards: Iterable[Scoreboard]) -> None:
    console = Console(stderr=True)
    if console.is_terminal:
        with Live(console=console, refresh_per_second=5) as live:
            for board in boards:
                live.update(Group(_headline(board), _latest(board)))
        return
    due, said = 0.0, None
    for board in boards:
        if time.monotonic() >= due and board.scored != said:
            console.print(_headline(board), soft_wrap=True)
            due, said = time.monotonic() + _LINE_SECONDS, board.scored


def _headline(board: Scoreboard) -> Text:
    if not board.scored:
        return Text("Waiting for the first model; a first run compiles the kernels")
    parts = [f"{board.scored:,} scored"]
    if rate := board.rate():
        parts.append(f"{rate:,.0f} a second")
    if board.ranking is None:
        parts.append(f"accuracy {board.correct / board.scored:.1%}")
    elif precision := board.average_precision():
        parts.append(f"average precision {precision:.2f}")
    return Text(", ".join([*parts, f"model version {board.version}"]), style="bold")


def _latest(board: Scoreboard) -> Table:
    table = Table(
        "event", "prediction", "label", "posteriors", box=None, show_header=bool(board.latest)
    )
    for posterior, truth in board.latest:
        top = sorted(posterior.posteriors.items(), key=lambda item: -item[1])[:3]
        table.add_row(
            str(posterior.id),
            Text(
                printable(posterior.prediction), "green" if posterior.prediction == truth else "red"
            ),
            Text(printable(truth)),
            Text("  ".join(f"{printable(name)} {share:.3f}" for name, share in top), no_wrap=True),
        )
    return table
