"""streamnb as a scikit-learn classifier. Needs the `sklearn` extra."""

from functools import wraps
from inspect import signature
from typing import Any, Self

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from streamnb import NaiveBayes
from streamnb.model.input.frames import as_frame, as_series
from streamnb.model.options import Options

__all__ = ["StreamNBClassifier"]

_ANY_VALUES = {"dtype": None, "ensure_all_finite": False, "accept_sparse": "csr"}


class StreamNBClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """`streamnb.NaiveBayes` for pipelines and searches, with the same parameters.

    X may be sparse, or a frame of any types, and may have missing values. A row with no usable
    value is passed over when fitting and gets the prior when predicting, as scikit-learn has no way
    to refuse one row of many.

    >>> StreamNBClassifier().fit([[0], [1], [5], [6]], [0, 0, 1, 1]).predict([[5.5]])
    array([1])

    Attributes:
        classes_: The labels, sorted, in their own type.
        class_prior_: The probability of each class.
        theta_, var_: Under `density="gaussian"`, the means and variances by class and column. A
            column that is no number, or that a class never had, gets NaN.
        feature_importances_: Each column's share of what the features contribute to predictions.
        model_: The fitted `NaiveBayes`. `model_.save(path)` writes a file that the service can use.
    """

    # For one that was pickled without them.
    interactions, threshold, time_formats, budget = False, None, None, None

    # scikit-learn finds the parameters by the signature, which this borrows.
    @wraps(NaiveBayes.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = signature(NaiveBayes).bind(*args, **kwargs)
        given.apply_defaults()
        self.__dict__.update(given.arguments)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the rows in order, starting afresh."""
        return self._learn(X, y, sample_weight, None, afresh=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Go on learning. `classes` is optional, since a class may turn up at any time."""
        return self._learn(X, y, sample_weight, classes, afresh=not hasattr(self, "model_"))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Posteriors by row; the columns follow `classes_`."""
        check_is_fitted(self, "model_")
        posteriors = self.model_.predict_proba_many(self._events(X), allow_empty=True)
        every = np.zeros((len(posteriors), len(self.classes_)))
        every[:, self._places()] = posteriors
        return every

    def predict_log_proba(self, X: Any) -> NDArray[np.float64]:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict_joint_log_proba(self, X: Any) -> NDArray[np.float64]:
        """log p(x, c) by row and class: the log posterior, plus log p(x) as naive Bayes has it."""
        log_posteriors, events = self.predict_log_proba(X), self._events(X)
        with np.errstate(divide="ignore"):
            joint = np.log(self.class_prior_) + np.zeros(log_posteriors.shape)
        columns = events if isinstance(events, dict) else self._by_name(events)
        for feature in self.model_._predictor().schema:
            if feature.family != "time":
                logs = self.model_.density(feature.name, columns[feature.name], log=True)
                joint[:, self._places()] += np.where(np.isnan(logs), 0.0, logs)
        marginal = np.logaddexp.reduce(joint, axis=1, keepdims=True)
        # Where a posterior is too small for a float, its log is lost.
        return np.where(
            log_posteriors > -690, log_posteriors + marginal, np.minimum(joint, marginal - 690)
        )

    def predict(self, X: Any) -> NDArray[Any]:
        """The most probable class, or with `costs` the one of least expected cost."""
        check_is_fitted(self, "model_")
        names = self.model_.predict_many(self._events(X), allow_empty=True)
        return self.classes_[self._places()][np.searchsorted(self.model_.classes, names)]

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        check_is_fitted(self, "model_")
        found = self.model_.contributions()
        amounts = np.array([found.get(name, 0.0) for name in self._names()])
        return np.asarray(amounts / (amounts.sum() or 1.0))

    @property
    def class_prior_(self) -> NDArray[np.float64]:
        check_is_fitted(self, "model_")
        prior = np.zeros(len(self.classes_))
        prior[self._places()] = self.model_._predictor().prior
        return prior

    @property
    def theta_(self) -> NDArray[np.float64]:
        return self._moment("mean")

    @property
    def var_(self) -> NDArray[np.float64]:
        return self._moment("variance")

    def _moment(self, name: str) -> NDArray[np.float64]:
        check_is_fitted(self, "model_")
        if self.density != "gaussian":
            raise AttributeError('theta_ and var_ need density="gaussian"')
        predictor, names = self.model_._predictor(), self._names()
        out = np.full((len(self.classes_), len(names)), np.nan)
        for feature, cells in zip(predictor.schema, predictor.densities.index, strict=True):
            if feature.is_numeric:
                own = np.where(cells >= 0, predictor.densities.normals[name][cells], np.nan)
                out[self._places(), names.index(feature.name)] = own
        return out

    def _learn(self, X: Any, y: Any, weights: Any, classes: Any, *, afresh: bool) -> Self:
        model = NaiveBayes(**self.get_params()) if afresh else self.model_
        given, own = asdict(Options(**self.get_params())), asdict(model._engine.options)
        if changes := {name: it for name, it in given.items() if it != own[name]}:
            if changes.keys() & {"features", "time_formats"}:
                raise ValueError("features and time_formats can change only with a new fit")
            model._engine.change(**changes)  # After `set_params`. It refuses what is fixed.
        events = self._events(X, reset=afresh)
        if (series := as_series(y)) is not None:
            y = series.to_numpy()  # scikit-learn would make floats of pandas' nullable types.
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        if classes is None and afresh and model.classes:
            classes = [*(() if self.classes is None else self.classes)] or list(self.priors)
        known = [each for each in (classes, None if afresh else self.classes_) if each is not None]
        labels = unique_labels(y, *known)
        names = set(map(model.class_name, labels))
        if len(names) < len(labels) or not names >= set(model.classes):
            raise ValueError(f"each class must have one spelling in y, got {labels!r}")
        model.learn_many(events, y, weights, allow_empty=True)
        if not any(model.class_counts.values()):
            raise ValueError("there is nothing to learn: every row is empty or has zero weight")
        self.model_: NaiveBayes = model
        self.classes_: NDArray[Any] = labels
        return self

    def _events(self, X: Any, *, reset: bool = False) -> Any:
        """X under the names that it was fitted with, since scikit-learn goes by position."""
        if (frame := as_frame(X)) is not None:  # As an array it would lose its columns' types.
            validate_data(self, frame.to_native(), reset=reset, skip_check_array=True)
            return dict(zip(self._names(), frame.iter_columns(), strict=True))
        # Left to itself, NumPy would turn the numbers and booleans of a mixed list into text.
        X = np.array(X, object) if isinstance(X, list) else X
        X = validate_data(self, X, reset=reset, **_ANY_VALUES)
        return self._by_name(X) if hasattr(self, "feature_names_in_") else X

    def _by_name(self, X: Any) -> dict[str, Any]:
        return dict(zip(self._names(), (X.toarray() if issparse(X) else X).T, strict=True))

    def _names(self) -> list[str]:
        numbered = (f"x{number}" for number in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", numbered))

    def _places(self) -> list[int]:
        """Where each of the model's classes is in `classes_`."""
        places = {self.model_.class_name(label): at for at, label in enumerate(self.classes_)}
        return [places[name] for name in self.model_.classes]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        return tags
