"""streamnb as a River classifier. Needs the `river` extra."""

from functools import wraps
from inspect import signature
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from river import base

from streamnb import NaiveBayes, NotReady, Refused
from streamnb.model.input.frames import as_frame, column_name

__all__ = ["StreamNBClassifier"]

_DEFAULTS = {name: each.default for name, each in signature(NaiveBayes).parameters.items()}


class StreamNBClassifier(base.Classifier):
    """`streamnb.NaiveBayes` for River's pipelines and evaluation, with the same parameters.

    Labels come back in the type they were given in. As is usual in River, an untrained model
    predicts nothing, and an event with no usable feature is passed over or gets the prior.

    >>> model = StreamNBClassifier()
    >>> for x, y in [(0, False), (1, False), (5, True), (6, True)]:
    ...     model.learn_one({"x": x}, y)
    >>> model.predict_one({"x": 5.5})
    True

    Attributes:
        model: The `NaiveBayes` inside. `model.save(path)` writes a file that the service can use.
    """

    # For one that was pickled without them.
    interactions, threshold, time_formats, budget = False, None, None, None

    # River finds the parameters by the signature, which this borrows.
    @wraps(NaiveBayes.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = dict(**dict(zip(list(_DEFAULTS)[: len(args)], args, strict=True)), **kwargs)
        self.__dict__.update(_DEFAULTS | given)  # River reads them back to clone and to print.
        self.model = NaiveBayes(**given)
        classes = given.get("classes")
        declared = [*(() if classes is None else classes)] or given.get("priors") or ()
        self._labels: dict[str, Any] = {NaiveBayes.class_name(y): y for y in declared}

    @property
    def _multiclass(self) -> bool:
        return True

    def learn_one(self, x: dict[Any, Any], y: Any, w: float = 1.0) -> None:
        """Learn that `x` has the label `y`, with the weight `w`."""
        try:
            self.model.learn_one(_named(x), y, w)
        except Refused as refusal:
            if refusal.reason != "no_features":
                raise
        self._labels.setdefault(NaiveBayes.class_name(y), y)

    def predict_proba_one(self, x: dict[Any, Any], **kwargs: Any) -> dict[Any, float]:
        """The posterior of each label."""
        try:
            posteriors = self.model.predict_proba_one(_named(x), allow_empty=True)
        except NotReady:
            return {}
        return {self._labels[name]: posterior for name, posterior in posteriors.items()}

    def predict_one(self, x: dict[Any, Any], **kwargs: Any) -> Any:
        """The most probable label, or with `costs` the one of least expected cost."""
        try:
            return self._labels[self.model.predict_one(_named(x), allow_empty=True)]
        except NotReady:
            return None

    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        """Learn the rows of a pandas, Polars or Arrow frame."""
        self.model.learn_many(X, y, w, allow_empty=True)
        labels = np.asarray(y, object).ravel().tolist()
        for _, label in dict.fromkeys(zip(map(type, labels), labels, strict=True)):
            self._labels.setdefault(NaiveBayes.class_name(label), label)

    def predict_proba_many(self, X: Any) -> Any:
        """A frame of X's kind, with a column of posteriors for each label."""
        try:
            posteriors = self.model.predict_proba_many(X, allow_empty=True)
        except NotReady:
            return _frame_like(X, {})
        labels = map(self._labels.__getitem__, self.model.classes)
        return _frame_like(X, dict(zip(labels, posteriors.T, strict=True)))

    def predict_many(self, X: Any) -> Any:
        """A series of X's kind, with `predict_one` for each row."""
        try:
            labels = [self._labels[name] for name in self.model.predict_many(X, allow_empty=True)]
        except NotReady:
            labels = [None] * len(X)
        return _frame_like(X, {"prediction": labels})["prediction"]


def _frame_like(X: Any, columns: dict[Any, Any]) -> Any:
    if (frame := as_frame(X)) is None:
        raise Refused("bad_shape", f"X must be a data frame, got {type(X).__name__}")
    if (index := nw.maybe_get_index(frame)) is not None:
        return nw.get_native_namespace(frame).DataFrame(columns, index=index)
    # Only pandas lets a column's name be other than text.
    named = {str(name): column for name, column in columns.items()}
    return nw.from_dict(named, backend=frame.implementation).to_native()


def _named(x: dict[Any, Any]) -> dict[str, Any]:
    """River allows any key. Column numbers get the names that an array's columns have."""
    return {str(column_name(key)): value for key, value in x.items()}
