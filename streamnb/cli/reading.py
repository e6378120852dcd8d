"""How every command reads its file of events, with a progress bar if stderr is a terminal."""

import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import asdict, replace

from streamnb.cli import screen
from streamnb.durations import seconds
from streamnb.errors import SettingsError
from streamnb.events.mapping import FLAT, Mapper
from streamnb.files.names import is_label_time
from streamnb.files.options import FileOptions, Request
from streamnb.settings import Settings

if TYPE_CHECKING:
    from streamnb.evaluation.replay import Step
    from streamnb.files.chunk import Chunk
    from streamnb.files.reader import Progress


class LabelledFile:
    """The file of `train` or `evaluate`. `settings` has the job that its flags amount to."""

    def __init__(
        self,
        file: str,
        file_options: FileOptions,
        settings: Settings,
        time: str | None = None,
        label_time: str | None = None,
        limit: int | None = None,
    ) -> None:
        from streamnb.evaluation.replay import LABEL_TIME, Replay

        settings = _with_label_times(settings, label_time)
        mapping, history = settings.mapping, settings.history
        # Where a flag names another column, the job's own label or weight is still no feature.
        pairs = (file_options.label, mapping.label), (file_options.weight, mapping.weight)
        unused = [own for flag, own in pairs if flag and own and own not in (flag, "label")]
        mapping = replace(mapping, ignore=(*mapping.ignore, *unused))
        ignore = tuple(dict.fromkeys([*mapping.ignore, *file_options.ignore]))
        if mapping.features == FLAT:  # A topic's events are like the rows, and have these too.
            ignore += tuple(filter(None, (file_options.label, file_options.weight)))
        for field in set(history.fields if history else ()).intersection(file_options.ignore):
            raise SettingsError(f"[history] reads {field!r}; use its drop instead of --ignore")
        self.file, self.settings = file, replace(settings, mapping=replace(mapping, ignore=ignore))

        # Times are read even from a column that the model is not to see.
        hidden = {time or "time"}.intersection(ignore)
        self._new_replay = partial(Replay, settings, time, hidden)
        self.replay = self._new_replay()
        hidden = hidden if time or self.replay.is_late else set()
        column = mapping.label_time and settings.label_delay is None and mapping.label_time_path
        times = {LABEL_TIME: (column, f"features.{column}")} if column else {}
        request, named = request_for(file_options, settings), mapping.named | times
        self._request = replace(
            request,
            limit=limit or sys.maxsize,
            raw=(*times, *request.raw),
            ignore=tuple(set(file_options.ignore) - hidden),
            mapping=replace(mapping, named=named, ignore=tuple(set(mapping.ignore) - hidden)),
        )

    @cached_property
    def tallies(self) -> tuple[Counter[str], dict[str, float]]:
        """The events and their weight by label, from a reading of their own."""
        if not Path(self.file).is_file():
            raise SettingsError(
                "--holdout, and --budget without a class, read the events twice, so they need a "
                "file and not a pipe"
            )
        counts, weights = Counter[str](), defaultdict[str, float](float)
        logging.disable(logging.WARNING)  # The second reading gives the same warnings.
        try:
            with progress_bar("Counting") as progress:
                for chunk in self._new_replay().each_once(self._chunks(progress)):
                    counts.update(labels := [*map(str, chunk.labels)])
                    for label, amount in zip(labels, chunk.amounts.tolist(), strict=True):
                        weights[label] += amount
            return counts, weights
        finally:
            logging.disable(logging.NOTSET)

    def _chunks(self, progress: "Progress") -> "Iterator[Chunk]":
        from streamnb.files.reader import read_events

        request = self._request
        label = request.label or request.mapping.label
        declared = {*request.families, *request.mapping.paths, self.replay.time}
        for chunk in read_events(self.file, request, progress):
            for name in chunk.features.columns:
                if name not in declared and is_label_time(name, label):
                    raise chunk.origin.error(
                        None,
                        f"column {name!r} seems to say when each label came, which would give the "
                        "label away; name it in --label-time or --ignore, or else in --features",
                    )
            yield chunk

    def steps(self, verb: str) -> "Iterator[Step]":
        replay, done = self.replay, 0
        with progress_bar(verb) as progress:
            for step in replay.steps(self._chunks(progress)):
                yield step
                done += len(step.events)
                if replay.sorter.rows:  # The file has been read, and the bar starts again.
                    progress(done, done / (replay.sorter.rows - replay.sorter.repeated))
        if replay.unsettled > done / 100:
            screen.warn(
                f"the file ends before all real labels have come, so {replay.unsettled:,} recent "
                "events with the default label are taken to be still waiting"
            )
        if repeated := replay.sorter.repeated:
            screen.warn(f"{repeated:,} rows repeat an event, id and all, so are left out")
        if replay.too_late:
            screen.warn(
                f"{replay.too_late:,} labels came over {self.settings.window} after their events, "
                "so the joiner would not pass them on; give a longer --window"
            )


def _with_label_times(settings: Settings, column: str | None) -> Settings:
    delay = settings.label_delay
    if column and delay is not None:
        raise SettingsError("give either --label-time or label_delay, not both")
    if column:
        return replace(settings, mapping=replace(settings.mapping, label_time=column))
    if delay is None or seconds(delay, "label_delay") <= seconds(settings.window, "window"):
        return settings
    if "window" in settings.job_asked:
        raise SettingsError(
            f"with a label_delay of {delay}, no label comes within the window of {settings.window}"
        )
    return replace(settings, window=delay)


def request_for(
    options: FileOptions,
    settings: Settings,
    *,
    labelled: bool = True,
    known: Mapping[str, str] | None = None,
) -> Request:
    """With `known`, a model's families, only those features and the history's fields are read."""
    families, raw = dict((settings.options.features if known is None else known) or {}), []
    families.pop(settings.mapping.label_time or "", None)  # It may be among `time_formats`.
    if history := settings.history:
        raw = [name for name in history.fields if name not in history.value_fields]
        # A misspelt name in `drop` must not leave its column in the model.
        dropped = {*history.drop} - {*history.fields, options.label or settings.mapping.label}
        raw += sorted(filter(Mapper(settings.mapping).feature_path, dropped if labelled else ()))
        families = {name: it for name, it in families.items() if not history.keys_of(name)}
        families = dict.fromkeys(history.value_fields, "auto") | families
    return Request(
        **asdict(options),
        mapping=settings.mapping,
        labelled=labelled,
        classes=settings.options.declared_classes,
        default_label=settings.label_rules.default_label,
        families=families,
        only_known=known is not None,
        raw=tuple(raw),
    )


@contextmanager
def progress_bar(verb: str | None) -> "Iterator[Progress]":
    """Without a `verb` there is no bar."""
    from rich import progress
    from rich.console import Console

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
        yield lambda events, share: bar.update(
            task, total=None if share is None else 1, completed=share, events=events
        )
