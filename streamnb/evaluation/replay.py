"""A file as the service would have met it: events in time order, and each label when it came.

Events get their history from the enricher's `Tracker`, and labels are timed by the joiner's
`LabelRules`. With late labels each row is sorted twice, once as an event and once as a label, so
those that wait for their label take no memory. Times are in milliseconds.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from streamnb.durations import seconds
from streamnb.errors import InputError, SettingsError
from streamnb.evaluation.delays import Delays
from streamnb.files.chunk import Chunk
from streamnb.files.names import find, listed
from streamnb.files.sorting import Identity, Sorter
from streamnb.history.rates import Labels, arrived_by
from streamnb.history.tracker import Readings, Tracker
from streamnb.jit import Flags, Floats, Ints
from streamnb.job import is_sampled
from streamnb.model.input import times
from streamnb.model.input.encoding import Refusals
from streamnb.model.input.values import shown
from streamnb.settings import Settings

LABEL_TIME = "label time"  # The column in which the reader hands on the labels' times.
_ENOUGH_TO_REPEAT = 100  # Fewer events than this may well have no key twice.
_DATE_AND_HOUR = re.compile(r"20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])(\.0)?")


class Step(NamedTuple):
    """A stretch of the stream. `events` have their true labels, or "" if unknown."""

    events: Chunk
    labels: Chunk  # Those to learn.
    known: Ints  # For each event, how many of `labels` came before it.


class _Sent(NamedTuple):
    """A chunk as the joiner labels it, the `rows` that it passes on, and `at` what times."""

    labelled: Chunk
    rows: Flags
    at: Floats
    is_provisional: bool = False


class Replay:
    """One pass over one file. `time` is the column of the events' times, if no history names it.

    The columns in `hidden` are read for their times alone. `tracker` may hold the keys' past.
    """

    def __init__(
        self,
        settings: Settings,
        time: str | None = None,
        hidden: Iterable[str] = (),
        tracker: Tracker | None = None,
    ) -> None:
        history, delay, column = settings.history, settings.label_delay, settings.mapping.label_time
        if history:
            history.require_time()
        self.settings, self.rules = settings, settings.label_rules
        self.tracker = Tracker(history) if history and tracker is None else tracker
        self.time = (history and history.time) or time
        self.delay = None if delay is None else 1000 * seconds(delay, "label_delay")
        self.is_late = delay is not None or column is not None
        when = f"at {shown(column)}" if delay is None else f"after {delay}"
        self.labels_came = when if self.is_late else "at once"
        self.sorter = Sorter()
        self.too_late = 0  # Labels that came after their window.
        self.unsettled = 0  # Events whose real label may have been still to come.
        self._delays, self._end = Delays(), -np.inf
        clocks = settings.clocks().difference(settings.options.features or ())
        self._hidden = {LABEL_TIME, *hidden, *clocks}
        self._counted = 0

    def in_order(self, chunks: Iterable[Chunk], **how: Any) -> Iterator[Chunk]:
        """By time, or as they are if nothing depends on time."""
        if self.time is None and not self.is_late:
            return iter(chunks)
        return self.sorter.sort(((it, self._event_times(it)) for it in chunks), **how)

    def extended(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Events with their history. It raises at a refused one, after the events before it."""
        for chunk in chunks:
            if self.tracker is None:
                yield chunk
                continue
            readings, refusals = self._read(self.tracker, chunk)
            if good := chunk[: min(refusals, default=len(chunk))]:
                features = self.tracker.features(readings.take(slice(len(good))))
                yield replace(good, features=self.tracker.extended(good.features, features))
            chunk.raise_first(refusals)

    def to_score(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Events in the file's order, each with the history that it has in time order."""
        if self.tracker is None or self.time is None:
            yield from self.extended(chunks)
            return
        ordered = self.in_order(chunks)
        first = list(islice(ordered, 1))  # By then the sorter has seen every row.
        events = self.extended(chain(first, ordered))
        if not self.sorter.is_ascending:
            events = Sorter().sort((chunk, np.array(chunk.lines, float)) for chunk in events)
        yield from events

    def each_once(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """The labelled events in order. Where a service would have a joiner, without repeats."""
        is_joined = self.is_late or (self.tracker is not None and self.time)
        # Frauds that were exported in a block would come last among their equals, and be told so.
        return self.in_order(chunks, mixes=True, identify=self._identities if is_joined else None)

    def steps(self, chunks: Iterable[Chunk]) -> Iterator[Step]:
        has_rates = self.tracker is not None and self.tracker.rates
        if self.is_late and (self.rules.default_label or has_rates):
            chunks = self._measured(chunks)
        chunks = self.each_once(chunks)
        if self.is_late:
            for chunk in Sorter().sort(self._timeline(chunks)):
                is_label = np.array([id_ is None for id_ in chunk.ids or [None] * len(chunk)])
                is_event = ~is_label
                yield Step(chunk.only(is_event), chunk.only(is_label), is_label.cumsum()[is_event])
        else:
            for events in map(self._with_history, chunks):
                yield Step(events, events, np.arange(len(events)))
        if self.tracker and (findings := self.tracker.findings(_ENOUGH_TO_REPEAT)):
            raise InputError(f"[history] does not fit the file: {'; and '.join(findings)}")

    def _measured(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """The same chunks. After the last, it knows the file's end and its labels' delays."""
        for chunk in chunks:
            arrivals = self._label_times(chunk, happened := self._event_times(chunk))
            is_real, last = self.rules.meet(happened, arrivals), happened.max() + (self.delay or 0)
            self._end = arrivals[is_real].max(initial=max(self._end, last))
            if self.rules.default_label:
                self._delays.add(chunk, happened, arrivals, is_real)
            yield chunk
        self._delays.fit(self._end, is_whole=self.delay is not None)

    def _identities(self, chunk: Chunk, happened: Floats) -> Iterable[Identity]:
        """Rows of one time, id and features are one event, whose first real label counts."""
        if not chunk.origin.has_ids:
            return ()
        arrivals = self._label_times(chunk, happened) if self.is_late else happened
        is_real = [label != self.rules.default_label for label in chunk.labels]
        rows = (sorted(row.items()) for row in chunk.without(self._hidden).rows())
        digests = map(hash, map(repr, zip(chunk.ids, rows, strict=True)))
        return zip(digests, np.where(is_real, arrivals, np.inf).tolist(), strict=True)

    def _timeline(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, Floats]]:
        """Each event at its own time, and again, without its id, whenever it is learned."""
        for chunk in chunks:
            happened = self._event_times(chunk)
            arrivals = self._label_times(chunk, happened)
            turns, is_settled = self._delays.draw(happened)
            is_settled |= ~np.isnan(arrivals)
            self.unsettled += int((~is_settled).sum())
            self.too_late += int((~self.rules.meet(happened, arrivals) & ~np.isnan(arrivals)).sum())
            joined = partial(self._joined, chunk, happened, arrivals)
            # The model goes by all of the file's delays. Rates must not hang on a later label.
            waits = np.isin([*map(str, chunk.labels)], self._delays.prompt)
            sent = counted = [*joined(is_settled, turns, waits)]
            if self.rules.is_provisional and self.tracker is not None and self.tracker.rates:
                own = self._delays.schedule
                waits = own.are_prompt(chunk.labels, arrivals)
                counted = [*joined(np.ones_like(waits), own.turns(chunk.ids, happened), waits)]
            events = self._with_history(chunk, happened, counted)
            known = np.where(is_settled, np.array(chunk.labels, object), "").tolist()
            yield replace(events, labels=known), happened
            for labelled, rows, at, _ in sent:
                labelled = replace(labelled, features=events.features, ids=(), fields=())
                # An event never sees a label of its own instant.
                yield labelled.only(rows), np.nextafter(at[rows], np.inf)

    def _joined(
        self,
        chunk: Chunk,
        happened: Floats,
        arrivals: Floats,
        is_settled: Flags,
        turns: Floats,
        waits: Flags,
    ) -> Iterator[_Sent]:
        """What the joiner would pass on: any provisional labels, and then the final ones.

        The former go at their events' `turns`, and so does a real label that `waits`.
        """
        rules, default = self.rules, self.rules.default_label
        is_real, share = rules.meet(happened, arrivals), rules.default_sample
        due = np.where(is_real & (not rules.holds_labels), arrivals, rules.closes(happened))
        may_default = np.array([bool(default) and is_sampled(str(it), share) for it in chunk.ids])
        heavier = ((own := chunk.amounts) / share).tolist()
        if rules.is_provisional:
            # A real label that comes before its event's turn has nothing to replace.
            is_sent = may_default & np.where(is_real, turns < due, is_settled)
            first = replace(chunk, labels=[default] * len(chunk), weights=heavier)
            yield _Sent(first, is_sent, turns, is_provisional=True)
            due = np.where(waits, np.maximum(due, turns), due)
            replaces = [(default, it) if is_sent[at] else None for at, it in enumerate(heavier)]
            yield _Sent(replace(chunk, replaces=replaces), is_real, due)
        else:
            labels = np.where(is_real, np.array(chunk.labels, object), np.array(default)).tolist()
            final = replace(chunk, labels=labels, weights=np.where(is_real, own, heavier).tolist())
            yield _Sent(final, is_real | (may_default & is_settled), due)

    def _with_history(
        self, chunk: Chunk, happened: Floats | None = None, sent: Iterable[_Sent] = ()
    ) -> Chunk:
        """The events as the model sees them. Rates count each label at once, or when `sent`."""
        if (tracker := self.tracker) is None:
            return chunk.without(self._hidden)
        readings, refusals = self._read(tracker, chunk)
        chunk.raise_first(refusals)
        clock = readings.times  # In microseconds.
        if tracker.spec.time is None:  # The replay's own time, or else the rows' order.
            order = self._counted + np.arange(len(chunk), dtype=float)
            clock = order if happened is None else np.rint(1e3 * happened)
            self._counted += len(chunk)
        if tracker.rates and happened is None:
            tracker.tell(Labels.read(readings.keys, chunk.labels, clock, chunk.weights or None)[0])
        for labelled, passed, at, is_provisional in sent if tracker.rates else ():
            rows = passed & (at <= self._end)  # Any later would be in a saved past too soon.
            own, keys, arrivals = labelled.only(rows), readings.keys[rows], np.rint(1e3 * at[rows])
            if own.replaces:
                labels, weights = zip(*(it or ("", 0) for it in own.replaces), strict=True)
                tracker.tell(Labels.read(keys, labels, clock[rows], weights)[0].withdrawn(arrivals))
            # A provisional label fades from its event's time, so that it can be taken back exactly.
            dates = clock[rows] if is_provisional else arrivals
            told, _ = Labels.read(keys, own.labels, dates, own.weights or None)
            tracker.tell(told.arriving(arrivals))
        features = tracker.extended(chunk.features, tracker.features(readings, clock=clock))
        return replace(chunk, features=features).without(self._hidden)

    def _read(self, tracker: Tracker, chunk: Chunk) -> tuple[Readings, Refusals]:
        tracker.admit(chunk.without(self._hidden).features)
        return tracker.read(chunk.features, ids=chunk.ids if chunk.origin.has_ids else None)

    def _label_times(self, chunk: Chunk, happened: Floats) -> Floats:
        """When each real label came. A default one has NaN."""
        default = self.rules.default_label
        if default and (near := find(default, {*map(str, chunk.labels)}) or default) != default:
            cause = f"the label {shown(near)} and the default label {shown(default)}"
            raise chunk.origin.error(None, f"{cause} would be two classes; spell them alike")
        is_real = np.array([label != default for label in chunk.labels])
        arrivals = np.where(is_real, happened + (self.delay or 0), np.nan)
        if self.delay is None:
            name = self.settings.mapping.label_time
            arrivals[is_real] = self._times(chunk.only(is_real), LABEL_TIME, name)
            arrivals = arrived_by(arrivals, happened, self.rules.window)
        for row in np.flatnonzero(arrivals < happened)[:1].tolist():
            early = f"{(happened[row] - arrivals[row]) / 1000:g} seconds before its event's"
            cause = f"the label's time is {early}; check the two columns' zones"
            raise chunk.origin.error(chunk.lines[row], cause)
        return arrivals

    def _event_times(self, chunk: Chunk) -> Floats:
        columns, declared = chunk.features.columns, self.settings.options.features or {}
        if self.time is None:
            # Only a time in text counts, since any number could be a time.
            names = [it for it in columns if it != LABEL_TIME and times.is_time(columns[it][0])]
            names = names or [it for it, own in declared.items() if own == "time"]
            self.time = find("time", columns) or (names[0] if len(names) == 1 else None)
        if self.time is None or not (name := find(self.time, columns)):
            wanted = "of the events' times" if self.time is None else shown(self.time)
            raise SettingsError(
                f"{chunk.origin.name} has no one column {wanted} among {listed(columns)}; name "
                "it with --time, or as time under [history]"
            )
        return self._times(chunk, name, name)

    def _times(self, chunk: Chunk, column: str, name: str | None) -> Floats:
        """Labels' times are written as the events' are, unless they have a format of their own."""
        formats, history = self.settings.options.time_formats or {}, self.settings.history
        usual = (history and history.time_format) or formats.get(self.time or "")
        time_format = formats.get(name or column, usual)
        cells = chunk.features.columns.get(column, [None] * len(chunk))
        have_hours = len(cells) and all(map(_DATE_AND_HOUR.fullmatch, map(str, cells)))
        if have_hours and time_format is None:
            doubt = f"the times {shown(name)} look like dates with hours, but pass for seconds"
            advice = "give %Y%m%d%H or seconds in time_formats, or as the history's time_format"
            raise chunk.origin.error(chunk.lines[0], f"{doubt} since 1970; {advice}")
        found, refusals = times.read(name or column, cells, time_format)
        chunk.raise_first(refusals)
        for row in np.flatnonzero(np.isnan(found.instants))[:1].tolist():
            cause = f"the time {shown(name)} is missing; give it"
            if column == LABEL_TIME:
                cause += f", or --default-label {chunk.labels[row]} if no such label is ever sent"
            raise chunk.origin.error(chunk.lines[row], cause)
        return np.rint(1e6 * found.instants) / 1e3
