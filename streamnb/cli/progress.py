"""A progress bar on stderr, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(verb: str, *, shown: bool = True) -> Iterator[Callable[[int, float | None], None]]:
    """Gives a function to call with the events done, and their share of the whole if known."""
    if not (shown and sys.stderr.isatty()):
        yield lambda _events, _fraction: None
        return

    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn(verb),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[events]:,} events"),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(verb, total=None, events=0)

        def advance(events: int, fraction: float | None) -> None:
            total = None if fraction is None else 1.0
            bar.update(task, total=total, completed=fraction, events=events)

        yield advance
