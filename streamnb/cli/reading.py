"""How every command reads its file of events, with a progress bar if stderr is a terminal."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from streamnb.files.options import FileOptions
from streamnb.settings import Settings

if TYPE_CHECKING:
    from streamnb.files.chunk import Chunk


def read_file(
    verb: str | None,
    file: str,
    options: FileOptions,
    settings: Settings,
    *,
    labelled: bool = True,
    known: Mapping[str, str] | None = None,
    limit: int | None = None,
) -> "Iterator[Chunk]":
    """Without a `verb` there is no bar. With `known`, a model's families, only those are read."""
    from rich import progress
    from rich.console import Console

    from streamnb.files.reader import read_events

    is_shown = verb and sys.stderr.isatty()
    with progress.Progress(
        *progress.Progress.get_default_columns(),
        progress.TextColumn("{task.fields[events]:,} events"),
        console=Console(stderr=True, quiet=not is_shown),
        transient=True,
        redirect_stdout=False,
        disable=not is_shown,
    ) as bar:
        task = bar.add_task(verb or "", total=None, events=0)
        yield from read_events(
            file,
            options,
            settings.mapping,
            labelled=labelled,
            progress=lambda events, share: bar.update(
                task, total=None if share is None else 1, completed=share, events=events
            ),
            families=settings.options.features if known is None else known,
            only_known=known is not None,
            limit=limit,
        )
