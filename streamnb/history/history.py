"""`History`, the public face of this package."""

import copy
import io
import os
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import narwhals.stable.v2 as nw
import numpy as np

from streamnb.atomic import write_atomically
from streamnb.durations import Duration
from streamnb.errors import HealthWarning, ModelFileError, Refused, SettingsError
from streamnb.history import fields, storage
from streamnb.history.rates import Labels, arrived_by
from streamnb.history.recent import REMEMBERED
from streamnb.history.spec import DEFAULT_EXPIRE, DEFAULT_MAX_KEYS, HistorySpec
from streamnb.history.tracker import ENOUGH_TO_JUDGE, ID, Tracker
from streamnb.jit import Floats
from streamnb.model.input import frames
from streamnb.model.input.columns import Columns, Events
from streamnb.model.input.encoding import raise_first
from streamnb.model.input.values import shown


class History:
    """Adds to each event some statistics of the events before it that had the same key.

    >>> history = History(time="time", drop=["card"], features={
    ...     "recent": {"statistic": "count", "by": "card", "half_life": "1h"},
    ...     "gap": {"statistic": "since_last", "by": "card"},
    ... })
    >>> history.extend_one({"time": "2026-01-01T09:00:00Z", "card": "a"})
    {'time': '2026-01-01T09:00:00Z', 'recent': 0.0, 'gap': None}
    >>> history.extend_one({"time": "2026-01-01T10:00:00Z", "card": "a"})
    {'time': '2026-01-01T10:00:00Z', 'recent': 0.5, 'gap': 3600.0}

    keys: fields such as a card or an airport, each of which gets a fixed set of features.
    rates_of: the classes whose share among its labels each of `keys` gets. See `label_many`.
    numbers, categories: the fields that `keys` are compared with; by default the first that come.
    features: by name, the `statistic` (count, sum, mean, deviation, since_last or rate), the field
        or fields that it is `by`, the field or class that it is `of`, a `half_life`, `log` and
        for a count the other count that it is `over`.
    time: the field that holds each event's time. Without it nothing fades or expires.
    time_format: how that field is written, if it could be read in two ways, as in "%d/%m/%Y".
    expire: how long a key may go unseen before it is dropped.
    max_keys: the most keys of each `by`. Past it, those that have been idle longest are dropped.
    drop: fields to leave out of what is returned.
    """

    def __init__(
        self,
        *,
        keys: Sequence[str] = (),
        rates_of: Sequence[object] = (),
        numbers: Sequence[str] | None = None,
        categories: Sequence[str] | None = None,
        features: Mapping[str, Mapping[str, object]] | None = None,
        time: str | None = None,
        time_format: str | None = None,
        expire: Duration = DEFAULT_EXPIRE,
        max_keys: int = DEFAULT_MAX_KEYS,
        drop: Sequence[str] = (),
    ) -> None:
        given = locals()
        params = {name: given[name] for name in HistorySpec.__struct_fields__}
        self._take(Tracker(_spec(params | {"features": features or {}})), params)

    @property
    def key_count(self) -> int:
        """How many keys are held, of every `by` together."""
        return len(self._tracker)

    def extend_one(self, event: Mapping[str, object], *, count: bool = True) -> dict[str, Any]:
        """A copy of `event` with its features. Unless `count` is off, it joins its keys' past.

        An event that repeats a recent one, with the same field `id`, gets the same features again.
        """
        extended = self._tracker.extend_one(frames.event(event), count=count)
        self._warn(count)
        return extended

    def extend_many(self, frame: Any, *, count: bool = True, by_time: bool = False) -> Any:
        """`extend_one` for each row in turn. If any is refused, none is counted.

        It takes a data frame, a dict of columns or a list of dicts, and returns one of that kind.
        With `by_time` the rows take their turns in time order, as a file's do.
        """
        tracker, named = self._tracker, self._tracker.declared
        events = self._events(frame, [*named.fields, *named.drop])
        readings, refusals = tracker.read(events)
        raise_first(refusals, allow_empty=False)
        if count and tracker.admit(events):
            readings, _ = tracker.read(events)
        turns = np.argsort(readings.times, kind="stable") if by_time else slice(None)
        features, spec = tracker.features(readings.take(turns), count=count), tracker.spec
        features[turns] = features.copy()
        self._warn(count * len(events))
        if isinstance(frame, Mapping):
            kept = {name: cells for name, cells in frame.items() if name not in spec.drop}
            return kept | dict(zip(spec.features, features.T.copy(), strict=True))
        if isinstance(events, Columns):
            return _extended_frame(frames.as_frame(frame), spec, features).to_native()
        return list(map(tracker.extended_one, events, features.tolist()))

    def label_one(self, event: Mapping[str, object], label: object, time: object = None) -> None:
        """`label_many` for one event."""
        self.label_many([event], [label], None if time is None else [time])

    def label_many(self, events: Any, labels: Any, times: Any = None) -> None:
        """Count the `labels` of `events` in their keys' rates. If any is refused, none is counted.

        The events need their keys, so give them as they were before `drop`. A label with one of
        `times` shows only to events after that time. Without them the labels have arrived now.
        """
        told = self._read_labels(events, labels, times)
        self._tracker.tell(told.arriving(-np.inf) if times is None else told)

    def _read_labels(self, events: Any, labels: Any, times: Any, *, is_all: bool = False) -> Labels:
        tracker = self._tracker
        needed = {field for it in tracker.rates for field in it.key}
        events = self._events(events, needed)
        (keys, refusals), happened = tracker.read_keys(events), tracker.read_times(events)[0]
        if times is None:
            now = np.nan if tracker.latest is None else tracker.latest
            arrivals = np.nan_to_num(np.fmax(happened, now))
        elif (field := tracker.spec.time) is None:
            raise SettingsError("labels can have times only if events do; give the history a time")
        else:
            column = frames.column("times", times, len(events))
            arrivals, refused = tracker.read_times(Columns({field: column}, len(events)))
            if is_all:  # Only then can bare dates be told from times.
                arrivals = np.rint(1e3 * arrived_by(arrivals / 1e3, happened / 1e3))
            for row in [*refused, *np.flatnonzero(arrivals < happened).tolist()]:
                fault = "missing or unreadable" if row in refused else "before its event's"
                message = f"a label's time is {fault}: {shown(column[row])}"
                refusals[row] = Refused("bad_time", message)
        told, refused = Labels.read(keys, frames.column("labels", labels, len(events)), arrivals)
        raise_first(refused | refusals, allow_empty=False)
        return told

    def _take(self, tracker: Tracker, params: dict[str, Any] | None = None) -> None:
        self._tracker, self._counted = tracker, 0
        self._params = params or msgspec.to_builtins(tracker.declared)
        self._unlabelled: dict[str, dict[str, Any]] = {}  # River's events, by their text.
        if river := sys.modules.get("river.base"):
            river.Transformer.register(type(self))

    def _events(self, frame: Any, needed: Collection[str]) -> Events:
        """Of a data frame only the columns that may be read, since converting them takes time."""
        if (table := frames.as_frame(frame)) is not None:
            length, read = len(table), (*self._tracker.spec.fields, *needed, ID)
            if not self._tracker.declared.keys:
                table = table.select([it for it in table.columns if it in read])
            events = frames.events(table.to_native()) if table.columns else Columns({}, length)
        elif isinstance(frame, Mapping):
            events = frames.events(frame)
        elif isinstance(frame, Sequence):
            events = [frames.event(event) for event in frame]
        else:
            raise Refused(
                "bad_shape",
                "the events must be a data frame, a dict of columns or a list of dicts, "
                f"got {type(frame).__name__}",
            )
        if len(events) and (absent := [name for name in needed if not fields.has(events, name)]):
            warnings.warn(
                f"the events have no column {min(absent)!r} for the history", stacklevel=3
            )
        return events

    def _warn(self, counted: int) -> None:
        """Warn of useless features each time that the events have doubled."""
        before, self._counted = self._counted, self._counted + counted
        if self._counted.bit_length() > before.bit_length():
            for message in self._tracker.findings(ENOUGH_TO_JUDGE // 2):
                warnings.warn(message, HealthWarning, stacklevel=3)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history so that a crash leaves either the old file or the new one."""
        with self._tracker.lock:
            write_atomically(path, storage.dump(self._tracker))

    @classmethod
    def load(cls, path: str | os.PathLike[str], **changes: Any) -> Self:
        """A saved history, with any `changes` to its arguments. What is unchanged is kept."""
        history = cls.__new__(cls)
        with Path(path).open("rb") as file:
            try:
                document = storage.read_document(file)
                spec = _spec(msgspec.to_builtins(document.spec) | changes)
                history._take(storage.read_tables(file, document, spec))
            except ModelFileError as error:
                raise ModelFileError(f"{path}: {error}") from None
        if afresh := [*history._tracker.afresh]:
            warnings.warn(f"these history features start afresh: {afresh}", stacklevel=2)
        return history

    def __getstate__(self) -> Any:
        with self._tracker.lock:
            data = b"".join(storage.dump(self._tracker))
        return (data, self._unlabelled) if self._unlabelled else data

    def __setstate__(self, state: Any) -> None:
        data, unlabelled = state if isinstance(state, tuple) else (state, {})
        document = storage.read_document(file := io.BytesIO(data))
        self._take(storage.read_tables(file, document, document.spec))
        self._unlabelled |= unlabelled

    def __repr__(self) -> str:
        return f"<History of {list(self._tracker.spec.features)} with {self.key_count} keys>"

    # A step of a scikit-learn or River pipeline. Neither need be installed, so it has no base.

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments that it was made with."""
        return dict(self._params)

    def set_params(self, **params: Any) -> Self:
        """Start afresh with other arguments."""
        vars(self).update(vars(self.clone(params)))
        return self

    def clone(self, new_params: Mapping[str, Any] | None = None, **_: Any) -> Self:
        """One like it with no past."""
        return type(self)(**self._params | dict(new_params or {}))

    def fit_transform(self, X: Any, y: Any = None, label_times: Any = None) -> Any:
        """Start afresh, and extend `X`. A label counts from its time.

        Without `label_times`, each fifth of the rows sees only the labels of those before, since
        `transform` gets none of its own either.
        """
        tracker = self.set_params()._tracker
        if y is not None and tracker.rates:
            if tracker.spec.time is None:
                raise SettingsError("to fit rates, the history needs a time, or labels would leak")
            told = self._read_labels(X, y, label_times, is_all=True)
            if label_times is None and len(times := told.rest["time"]):
                ends = np.quantile(times, np.linspace(0.2, 1, 5), method="higher")
                told = told.arriving(ends[np.searchsorted(ends, times)])
            tracker.tell(told)
        return self.extend_many(X, by_time=True)

    def fit(self, X: Any, y: Any = None, label_times: Any = None) -> Self:
        self.fit_transform(X, y, label_times)
        return self

    def transform(self, X: Any) -> Any:
        """`extend_many` on a copy: the rows see each other, and the next call sees none of them."""
        twin = copy.deepcopy(self)
        if (latest := (tracker := twin._tracker).latest) is not None:
            tracker.declared = tracker.spec  # The next step expects the columns that `fit` gave.
            if (tracker.read_times(self._events(X, ()))[0] < latest).sum() > len(X) / 2:
                message = "the history has seen the future of most of these rows; split by time"
                warnings.warn(message, HealthWarning, stacklevel=2)
        return twin.extend_many(X, by_time=True)

    def set_output(self, *, transform: object = None) -> Self:
        """A pipeline asks this of each step. It returns the kind of table that it is given."""
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags

        return Tags(None, TargetTags(required=False), TransformerTags(), requires_fit=False)

    def transform_one(self, x: Mapping[str, object]) -> dict[str, Any]:
        """`extend_one`. Until it is learned, the same event gets the same features again."""
        if (text := repr(x)) not in self._unlabelled:
            self._unlabelled[text] = self.extend_one(x)
            if len(self._unlabelled) > REMEMBERED:
                del self._unlabelled[next(iter(self._unlabelled))]
        return dict(self._unlabelled[text])

    def learn_one(self, x: Mapping[str, object], y: object) -> None:
        """`label_one`, for an event that River has transformed."""
        self.label_one(x, y)
        self._unlabelled.pop(repr(x), None)

    def __or__(self, other: Any) -> Any:
        from river import base, compose

        base.Transformer.register(type(self))
        return compose.Pipeline(self, other)

    @property
    def _supervised(self) -> bool:
        """River asks once it has decided what kind of step this is."""
        if (river := sys.modules.get("river.base")) and not isinstance(self, river.Transformer):
            raise TypeError("join a History to a River pipeline with |, as in history | model")
        return True

    _get_params = get_params  # River's name.


def _spec(keys: Mapping[str, object]) -> HistorySpec:
    try:
        spec = msgspec.convert(keys, HistorySpec)
    except msgspec.ValidationError as error:
        raise SettingsError(f"history: {error}") from None
    spec.require_time()
    return spec


def _extended_frame(table: Any, spec: HistorySpec, features: Floats) -> Any:
    """NaN stands for missing in pandas, but is a value like any other in Polars and Arrow."""
    backend = table.implementation
    columns = [
        nw.new_series(name, np.array(cells), backend=backend)
        for name, cells in zip(spec.features, features.T, strict=True)
    ]
    if not backend.is_pandas_like():
        columns = [column.fill_nan(None) for column in columns]
    return table.with_columns(columns).drop(spec.drop, strict=False)
