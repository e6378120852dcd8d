"""How every command reads its file of events, with a progress bar if stderr is a terminal."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from streamnb.errors import SettingsError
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
    extend: bool = True,
) -> "Iterator[Chunk]":
    """Without a `verb` there is no bar. With `known`, a model's families, only those are read.

    With a [history] table, events have its features unless `extend` is off.
    """
    from rich import progress
    from rich.console import Console

    from streamnb.files.extending import with_history
    from streamnb.files.reader import read_events

    families = dict((settings.options.features if known is None else known) or {})
    raw: list[str] = []
    if history := settings.history:
        for name in set(history.fields).intersection(options.ignore):
            raise SettingsError(f"[history] reads {name!r}; use its drop instead of --ignore")
        raw = [name for name in history.fields if name not in history.value_fields]
        families = {name: it for name, it in families.items() if name not in history.features}
        families |= dict.fromkeys(history.value_fields, "auto")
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
        chunks = read_events(
            file,
            options,
            settings.mapping,
            labelled=labelled,
            progress=lambda events, share: bar.update(
                task, total=None if share is None else 1, completed=share, events=events
            ),
            families=families,
            raw=raw,
            only_known=known is not None,
            limit=limit,
        )
        yield from with_history(chunks, history) if history and extend else chunks
