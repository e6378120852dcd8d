"""`streamnb init`: a job for a file, with the reason for each choice in a comment."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np
from msgspec.structs import asdict

from streamnb.cli import flags, screen
from streamnb.cli.reading import progress_bar
from streamnb.configuration import load_settings
from streamnb.errors import InputError
from streamnb.events.mapping import FieldMap, escaped
from streamnb.files.names import find, is_label_time, listed
from streamnb.files.options import FileOptions, Request
from streamnb.history.spec import MOST
from streamnb.model.input.time_spellings import ORDERS
from streamnb.settings import Settings
from streamnb.terminal import printable

if TYPE_CHECKING:
    from streamnb.files.chunk import Origin
    from streamnb.files.survey import Verdict

_ROWS = 200_000
_MOST_KEYS = 6  # Each is paired with every other, so more would slow the enricher.
_MOST_VALUES = 500  # A key with more is seen too seldom to be learned as a category.
_DAY, _FEWEST_TO_TELL = 86_400, 20


def _settings(**given: str | None) -> Settings:
    return load_settings(None, {}, given)


@click.command()
@flags.events_file
@click.option("-o", "--output", type=flags.OUTPUT_FILE, help="The TOML file.  [default: stdout]")
@flags.time
@flags.label_time
@flags.gathered("settings", _settings, flags.flags_for(["time_formats", "default_label"]))
@flags.with_file_options
def init(
    file: str,
    output: Path | None,
    time: str | None,
    label_time: str | None,
    settings: Settings,
    file_options: FileOptions,
) -> None:
    """Write a job for a file of labelled events: its time, its keys and its classes."""
    from streamnb.files.survey import ids_among, judge

    formats, default = settings.options.time_formats or {}, settings.label_rules.default_label
    nested = FieldMap(named={label_time: label_time} if label_time and "." in label_time else {})
    request = Request(**asdict(file_options), mapping=nested, default_label=default, limit=_ROWS)
    columns, labels, origin = _first_rows(file, request)
    has_ids = origin.has_ids and "id" not in columns
    for given in filter(None, (time, label_time, *formats)):
        if not find(given, columns):
            raise InputError(f"{file} has no column {given!r} among {listed(columns)}")
    time, label_time = (name and find(name, columns) for name in (time, label_time))
    formats = {find(name, columns) or name: it for name, it in formats.items()}
    named = [it for it in (time, label_time, *formats) if it]
    verdicts = {it: judge(it, cells, it in named, formats.get(it)) for it, cells in columns.items()}
    for name in (it for it in named if verdicts[it].role != "time"):
        raise InputError(
            f"{file}: the column {name!r} does not hold times that can be read; give its "
            f"format, as in --time-formats '{name}=%d/%m/%Y' or '{name}=spreadsheet'"
        )
    label = file_options.label or "label"
    of_labels = [it for it in columns if it == label_time or is_label_time(it, label)]
    clocks = {it: own for it, own in verdicts.items() if own.role == "time" and it not in of_labels}
    if not (time := time or min(clocks, key=lambda it: _doubts(it, clocks), default=None)):
        raise InputError(
            f"{file} has no column of times among {listed(columns)}, and a key's history needs "
            "one; name it with --time, or run evaluate and train without a job"
        )
    others = [it for it in columns if it not in (time, label_time)]
    later = [it for it in others if it in of_labels or _is_later(verdicts[it], verdicts[time])]
    if telling := [it for it in others if it not in later and _is_telling(columns[it], labels)]:
        screen.warn(f"the job ignores {listed(telling)}, as it seems to come with the label")
    kept = {it: verdicts[it] for it in verdicts if it not in later + telling}
    kept |= ids_among({it: kept[it] for it in kept if it != label_time}, columns)
    job = _Draft(kept, labels, time, label_time, has_ids)
    if (label_time or "id" in columns) and not (has_ids or job.id):
        screen.warn(
            "no column names each event, so no late label can be joined; set id under [mapping]"
        )
    if order := next((it for it in ORDERS if str(columns[time][0]).endswith(f"[{it}]")), None):
        formats = {time: order} | formats  # A topic's events are not read as one column.
    text = "\n".join(job.lines(request, origin, later + telling, formats)) + "\n"
    if later and not label_time:
        screen.warn(
            f"the job ignores {listed(later)}, as later than the events' time {time!r}, and takes "
            "labels to come at once; if that is when they came, name it in --label-time"
        )
    if output is None:
        click.echo(text, nl=False)
        return
    if output.is_file() and output.read_bytes() != text.encode():
        raise InputError(f"{output} has other settings, which would be lost; move it away first")
    output.write_text(text, "utf-8")
    chosen = f"the time {time!r} and the keys {listed(job.keys) or 'none'}"
    screen.say(f"Wrote {output}, with {chosen}. Read it before use.")


def _first_rows(
    file: str, request: Request
) -> tuple[dict[str, list[object]], list[object], "Origin"]:
    """Their cells by column, and their labels."""
    from streamnb.files.reader import read_events

    with progress_bar("Reading") as progress:
        chunks = list(read_events(file, request, progress))
    columns = {
        name: [cell for it in chunks for cell in it.features.columns.get(name, [None] * len(it))]
        for name in dict.fromkeys(name for it in chunks for name in it.features.columns)
    }
    ids = [id_ for chunk in chunks for id_ in chunk.ids]
    if 2 * len(set(ids)) < len(ids):  # The column `id` names a card or a machine.
        columns["id"] = ids
    labels = [label for chunk in chunks for label in chunk.labels]
    return columns, labels, chunks[0].origin


def _doubts(name: str, clocks: dict[str, "Verdict"]) -> tuple[object, ...]:
    """What speaks against a column being the events' own time, the weightiest first."""
    clock, steps = clocks[name], np.diff(clocks[name].instants)
    finer = (it.instants for it in clocks.values() if it.distinct > 2 * clock.distinct)
    briefer = (it for it in clocks.values() if np.ptp(it.instants) <= 1.1 * np.ptp(clock.instants))
    alike = (it for it in briefer if it.distinct > 0.9 * clock.distinct)
    return (
        np.isnan(clock.instants).any(),
        name.lower() not in ("time", "timestamp"),
        not (clock.instants % _DAY).any(),  # It has only dates.
        any(np.ptp(clock.instants) > 2 * np.ptp(it) for it in finer),  # As for days of signing up.
        any(_is_later(clock, it) and not _is_later(it, clock) for it in alike),  # As for updates.
        (steps < 0).any() and (steps > 0).any(),
    )


def _is_telling(cells: list[object], labels: list[object]) -> bool:
    """Whether it leaves its usual values, such as 0 or none, only where the label does."""
    found = [None if it != it else it for it in cells]
    rare = np.array(labels, object) != Counter(labels).most_common(1)[0][0]
    usual = Counter(compress(found, ~rare))
    # A status has several harmless words, but numbers that vary are a measure, however telling.
    words = (it for it, n in usual.items() if isinstance(it, str) and n > rare.sum() / 20)
    harmless = {usual.most_common(1)[0][0], *words}
    own = np.array([it not in harmless for it in found])
    least = max(0.95 * own.sum(), rare.sum() / 2, _FEWEST_TO_TELL)
    return bool(rare.mean() <= 0.5 and (own & rare).sum() >= least)


def _is_later(column: "Verdict", time: "Verdict") -> bool:
    """Whether a column has times after its events', even as numbers or among words."""
    leads = column.instants - time.instants
    if column.role == "time":
        return bool((leads > 0).any())
    # An id may pass for a time, but not for one soon after its event.
    return bool(2 * ((leads > 0) & (leads < 366 * _DAY)).sum() > np.isfinite(leads).sum())


class _Draft:
    def __init__(
        self,
        verdicts: dict[str, "Verdict"],
        labels: list[object],
        time: str,
        label_time: str | None,
        has_ids: bool,
    ) -> None:
        self._verdicts, self._labels = verdicts, labels
        self._time, self._label_time = time, label_time
        self._candidates = sorted(self._having("key"), key=lambda it: -verdicts[it].distinct)
        self.keys = self._candidates[:_MOST_KEYS]
        ids = [] if has_ids else self._having("id")
        merits = {it: (it.lower().endswith("id"), not verdicts[it].is_code) for it in ids}
        self.id = max(merits, key=merits.__getitem__, default=None)

    def lines(
        self, options: Request, origin: "Origin", later: list[str], formats: dict[str, str]
    ) -> Iterator[str]:
        verdicts, ids = self._verdicts, self._having("id")
        ignored = dict.fromkeys(options.ignore, "was given to --ignore")
        useless = ids + self._having("nothing")
        ignored |= {it: verdicts[it].reason for it in useless if it != self.id}
        ignored |= dict.fromkeys(later, "is known only later, and may give the label away")
        dropped = [it for it in self.keys if verdicts[it].distinct >= _MOST_VALUES]
        families = {
            name: "time" if own.role == "time" else "categorical"
            for name, own in verdicts.items()
            if own.is_code and name not in (*ignored, *dropped, *ids, self._label_time, "id")
        }

        yield from _entry("features", families, "These are numbers that measure nothing.")
        yield from _entry("time_formats", formats, "As the file's dates are.")
        yield from self._late_labels(options.default_label)
        yield "[mapping]"
        yield from _entry("features", origin.holder, "An event on a topic is like a row.")
        yield from _entry("label", options.label and (origin.label or escaped(options.label)))
        yield from _entry("weight", options.weight and escaped(options.weight))
        yield from _entry("id", self.id and escaped(self.id), "Each event has its own.")
        yield from _entry("label_time", self._label_time, "No label is used before this time.")
        yield from _entry("ignore", [*ignored], *(f"{it} {why}." for it, why in ignored.items()))
        if not self.keys:
            yield "# There is no [history], since no column of names or codes repeats."
            return
        rated = dict(Counter(self._labels).most_common()[1 : 1 + MOST["rates_of"]])
        shares = (f"{it} is {n / len(self._labels):.2%} of the labels." for it, n in rated.items())
        categories = self._candidates[_MOST_KEYS:] + self._having("category")
        yield "[history]"
        yield from _entry("time", self._time, "When each event happened.")
        yield from _entry("time_format", formats.get(self._time))
        yield from _entry("keys", self.keys, *(f"{it} {verdicts[it].reason}." for it in self.keys))
        yield from _entry("rates_of", [*rated], *shares)
        for name, found, reason in (
            ("numbers", self._having("number"), "how usual these are for it"),
            ("categories", categories, "its count with these"),
        ):
            yield from (f"# Each key gets {reason}.", f"{name} = {_toml(found[: MOST[name]])}", "")
        yield from _entry("drop", dropped, "With so many values, only their history is learned.")

    def _late_labels(self, default: str | None) -> Iterator[str]:
        yield from _entry("default_label", default, "An event that gets no label has this one.")
        if self._label_time is None:
            return
        from streamnb.history.rates import arrived_by

        came = 1e3 * self._verdicts[self._label_time].instants
        happened = 1e3 * self._verdicts[self._time].instants
        delays = (arrived_by(came, happened) - happened) / 3_600_000
        unsent = set((labels := np.array(self._labels, object))[np.isnan(delays)])
        hours = max(math.ceil(min(np.nanmax(delays), 1.5 * np.nanquantile(delays, 0.99))), 1)
        if not default and len(unsent) == 1:
            yield from _entry("default_label", unsent.pop(), "It has no time, so it is never sent.")
        elif not default:
            if hours <= 24:  # The default window will do.
                return
            if np.ptp([np.median(delays[labels == it]) for it in set(labels)]) > 24:
                yield from _entry("label_order", "event", "One class's labels come much sooner.")
        window = f"{hours}h" if hours < 72 else f"{math.ceil(hours / 24)}d"
        yield from _entry("window", window, "All labels but a few stragglers came within this.")

    def _having(self, role: str) -> list[str]:
        return [name for name, verdict in self._verdicts.items() if verdict.role == role]


def _entry(key: str, value: object, *reasons: str) -> Iterator[str]:
    """A setting under its reasons, or nothing if it is empty."""
    if value:
        yield from (f"# {printable(reason)}" for reason in reasons)
        yield from (f"{key} = {_toml(value)}", "")


def _toml(value: object) -> str:
    """JSON's strings and lists are TOML's too, but for the character DEL."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(it)}" for key, it in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
