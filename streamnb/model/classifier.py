"""The public classes: thin, forgiving about containers, and strict about values."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamnb.errors import HealthWarning, NotReady, Refused
from streamnb.jit import Floats
from streamnb.model.engine import Engine
from streamnb.model.health import Finding, Monitor
from streamnb.model.input import frames, values
from streamnb.model.input.columns import Columns
from streamnb.model.input.encoding import raise_first
from streamnb.model.options import Density, Family, Kernel, Options
from streamnb.model.scoring.exact import Predictor
from streamnb.model.scoring.novelty import Novelty
from streamnb.model.summary import contributions, log_density

VALUES_AT_ONCE = 2**18


class _Classifier:
    """The ways to predict, which a model and its compiled copy share.

    An event with no value for any known feature is refused, or with `allow_empty` gets the bias.
    """

    __slots__ = ()
    _predictor: Callable[[], Predictor]
    _novelty: Callable[[], Novelty]
    _monitor: Monitor
    _job: dict[str, Any] | None  # The job that the model learned under.

    def _row(self, x: Mapping[str, object], allow_empty: bool = False) -> Floats:
        self._require_history(event := frames.event(x))
        return self._predictor().encode_one(event, allow_empty)

    def _require_history(self, names: Iterable[str]) -> None:
        """Refuse a raw event, whose posterior would be wrong without any sign of it."""
        if history := self._job and self._job.get("history"):
            named, keys = history["features"], history["keys"]
            if not any(it in named or any(values.is_of_key(it, k) for k in keys) for it in names):
                raise Refused(
                    "no_features",
                    "this model reads each key's history, and the event has none; pass it through "
                    "`History.load` of the .snbh file beside the model first",
                )

    def _posteriors(self, rows: Floats, depth: int = 4) -> Floats:
        _warn(self._monitor.after_scoring(predictor := self._predictor(), rows), depth)
        return predictor.posteriors(rows)

    def predict_proba_one(
        self, x: Mapping[str, object], *, allow_empty: bool = False
    ) -> dict[str, float]:
        """The posterior of each class for one event."""
        posteriors = self._posteriors(self._row(x, allow_empty))
        return dict(zip(self._predictor().classes, posteriors[0].tolist(), strict=True))

    def predict_one(self, x: Mapping[str, object], *, allow_empty: bool = False) -> str:
        """The most probable class, unless `costs` or `threshold` decide otherwise."""
        predictor, posteriors = self._predictor(), self._posteriors(self._row(x, allow_empty))
        return predictor.classes[int(predictor.decide(posteriors)[0])]

    def predict_proba_many(self, X: Any, *, allow_empty: bool = False) -> Floats:
        """Posteriors by row of a 2-D array or data frame; the columns follow `classes`."""
        return self._by_row(X, partial(self._posteriors, depth=5), allow_empty)

    def predict_many(self, X: Any, *, allow_empty: bool = False) -> NDArray[np.str_]:
        """`predict_one` for each row of a 2-D array or data frame."""
        predictor = self._predictor()
        posteriors = self.predict_proba_many(X, allow_empty=allow_empty)
        return np.array(predictor.classes)[predictor.decide(posteriors)]

    def explain_one(self, x: Mapping[str, object]) -> dict[str, Any]:
        """Why the most probable `class` beats the runner-up, `versus`.

        `bias` and the values of `features`, largest first, add up to the log-odds between the two.
        """
        return self._predictor().explain(self._row(x))[0]

    def density(self, feature: str, values: Any, *, log: bool = False) -> Floats:
        """p(x | c), or its `log`, by value and class; the columns follow `classes`.

        For a category it is a probability. A missing value gets NaN.
        """
        out = log_density(self._predictor(), feature, frames.column("values", values))
        return out if log else np.exp(out)

    def novelty_one(self, x: Mapping[str, object]) -> float:
        """The share of recent labelled events that fitted some class better than this one does.

        About one ordinary event in a hundred gets more than 0.99.
        """
        return float(self._measure_novelty(self._row(x))[0])

    def novelty_many(self, X: Any) -> Floats:
        """`novelty_one` for each row of a 2-D array or data frame."""
        return self._by_row(X, self._measure_novelty, False)

    def _measure_novelty(self, rows: Floats) -> Floats:
        if np.isnan(novelty := self._novelty()(rows)).any():
            raise NotReady("the model holds no recent event to compare with; let it learn some")
        return novelty

    def _by_row(self, X: Any, measure: Callable[[Floats], Floats], allow_empty: bool) -> Floats:
        predictor, events, parts = self._predictor(), frames.events(X), []
        if len(events):
            self._require_history(events.columns if isinstance(events, Columns) else events[0])
        if isinstance(events, Columns) and not events.columns.keys() >= {*predictor.features}:
            _warn(self._monitor.about_columns(predictor, events.columns), 4)
        # A row is as wide as the model, however few values it has, so a few are encoded at a time.
        step = VALUES_AT_ONCE // len(predictor.features)
        for start in range(0, max(len(events), 1), step):
            rows, refusals = predictor.encode(events[start : start + step])
            raise_first(refusals, allow_empty, start)
            parts.append(measure(rows))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class NaiveBayes(_Classifier):
    """A naive Bayes classifier that learns one event at a time, in bounded memory.

    >>> model = NaiveBayes()
    >>> model.learn_many([[0], [1], [2], [4], [5], [6]], ["a", "a", "a", "b", "b", "b"])
    >>> model.predict_one({"x0": 1.5})
    'a'

    Args:
        density: p(x | c) of a numeric feature; `auto` weighs the other three.
        kernel: The kernel of `kde`.
        bandwidth: A rule for the kernel's width, or the width itself.
        components: The most normals in a `mixture`.
        reservoir: The most support points of a `kde`, for each class and feature.
        smoothing: The strength of the protections against thin data and wild values.
        calibrate: Whether to learn how far to trust each feature. With this off and
            `smoothing=0`, the model is the textbook classifier.
        interactions: Whether to add terms over several features. Off without `calibrate`.
        half_life: The labelled events after which an event counts half. None never forgets.
        seed: Decides which events are sampled.
        features: A family for each named feature, `categorical` among them.
        classes: The only labels to accept.
        priors: Fixed class probabilities, in place of the observed frequencies.
        costs: `costs[actual][predicted]`; the prediction then minimises expected cost.
        threshold: `{class: P}`; that class is predicted exactly when its posterior reaches P.
        time_formats: For each named feature, how its times are written: a `strptime` format,
            `seconds`, `days` or `spreadsheet`.
        budget: `{class: share}`; the model keeps the `threshold` at which that class is predicted
            for this share of events.
    """

    def __init__(
        self,
        density: Density = "auto",
        *,
        kernel: Kernel = "gaussian",
        bandwidth: Literal["silverman", "scott"] | float = "silverman",
        components: int = 6,
        reservoir: int = 512,
        smoothing: float = 1.0,
        calibrate: bool = True,
        half_life: float | None = None,
        seed: int = 0,
        features: Mapping[str, Family] | None = None,
        classes: Iterable[object] | None = None,
        priors: Mapping[Any, float] | None = None,
        costs: Mapping[Any, Mapping[Any, float]] | None = None,
        # Later options go last, since River's adapter takes them by position too.
        interactions: bool = True,
        threshold: Mapping[Any, float] | None = None,
        time_formats: Mapping[str, str] | None = None,
        budget: Mapping[Any, float] | None = None,
    ) -> None:
        given = locals()
        self._wrap(Engine(Options(**{name: given[name] for name in Options.__struct_fields__})))

    @property
    def classes(self) -> list[str]:
        """The class names, sorted."""
        return list(self._engine.classes)

    @property
    def class_counts(self) -> dict[str, float]:
        """The weight learned for each class, never decayed."""
        return self._engine.class_counts

    @property
    def threshold(self) -> dict[str, float] | None:
        """The option `threshold`, or the one that keeps to `budget` at present."""
        return self._engine.threshold()

    @staticmethod
    def class_name(label: object) -> str:
        """The name in `classes` of the class that `label` stands for: "1" for 1, 1.0 or " 1"."""
        return values.label(label)

    def learn_one(
        self, x: Mapping[str, object], y: object, weight: float = 1.0, *, replaces: object = None
    ) -> None:
        """Learn that the event `x` has the label `y`. A refused event changes nothing.

        If it was learned before with a provisional label, name that one in `replaces`.
        """
        self._engine.learn_one(frames.event(x), y, weight, replaces)
        _warn(self._monitor.after_learning(self._engine))

    def learn_many(
        self,
        X: Any,
        y: Any,
        weights: Any = None,
        *,
        allow_empty: bool = False,
        replaces: Any = None,
    ) -> None:
        """Learn the rows of a data frame, or of a 2-D array whose columns are x0, x1, ...

        If any row is refused, none is learned. `allow_empty` passes over rows with no value.
        """
        events = frames.events(X)
        labels = frames.column("y", y, len(events))
        amounts = None if weights is None else frames.column("weights", weights, len(events))
        replaced = None if replaces is None else frames.column("replaces", replaces, len(events))
        self._engine.learn_all(events, labels, amounts, replaced, allow_empty=allow_empty)
        _warn(self._monitor.after_learning(self._engine))

    def contributions(self) -> dict[str, float]:
        """How far each feature moves the log-odds of a typical prediction, largest first."""
        moved = contributions(self._engine, self._predictor())
        return dict(sorted(moved.items(), key=lambda pair: -pair[1]))

    def health(self) -> list[Finding]:
        """What looks wrong with the learned events. Each has a `reason`, `names` and `message`."""
        return self._engine.health()

    def compile(self) -> "CompiledNaiveBayes":
        """An immutable copy that scores from lookup tables, equally fast for every density."""
        return CompiledNaiveBayes(self._engine.predictor(exact=False), self._novelty(), self._job)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .snb file, atomically."""
        self._engine.save(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a .snb file. The model goes on learning exactly as the saved one would have."""
        model = cls.__new__(cls)
        model._wrap(Engine.load(path))
        return model

    def _predictor(self) -> Predictor:
        return self._engine.predictor(exact=True)

    def _novelty(self) -> Novelty:
        return self._engine.novelty()

    def _wrap(self, engine: Engine) -> None:
        self._engine, self._job, self._monitor = engine, engine.job, Monitor()

    def __getstate__(self) -> bytes:
        return self._engine.to_bytes()

    def __setstate__(self, state: bytes) -> None:
        self._wrap(Engine.from_bytes(state))

    def __repr__(self) -> str:
        options, defaults = map(msgspec.structs.asdict, (self._engine.options, Options()))
        changed = (f"{name}={it!r}" for name, it in options.items() if it != defaults[name])
        return f"NaiveBayes({', '.join(changed)})"


class CompiledNaiveBayes(_Classifier):
    """What `NaiveBayes.compile` returns. It never changes, and any thread may use it."""

    __slots__ = ("_job", "_monitor", "_recent", "_tables")

    def __init__(self, _tables: Predictor, _recent: Novelty, _job: dict[str, Any] | None) -> None:
        self._tables, self._recent, self._job, self._monitor = _tables, _recent, _job, Monitor()

    @property
    def classes(self) -> list[str]:
        """The class names, sorted."""
        return list(self._tables.classes)

    def _predictor(self) -> Predictor:
        return self._tables

    def _novelty(self) -> Novelty:
        return self._recent


def _warn(findings: list[Finding], depth: int = 3) -> None:
    for finding in findings:
        warnings.warn(finding.message, HealthWarning, stacklevel=depth)
