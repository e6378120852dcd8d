"""streamnb as a scikit-learn classifier. Needs the `sklearn` extra."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from streamnb._jit import Floats
from streamnb.model.classifier import NaiveBayes
from streamnb.model.input import frames, values
from streamnb.model.input.columns import Columns
from streamnb.model.options import Density, Family, Kernel

__all__ = ["StreamNBClassifier"]


class StreamNBClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """`streamnb.NaiveBayes` for pipelines and searches, with the same parameters.

    X may have missing values and text. A row with no usable value is passed over when fitting and
    gets the prior when predicting, as scikit-learn has no way to refuse one row of many.

    >>> StreamNBClassifier().fit([[0], [1], [5], [6]], [0, 0, 1, 1]).predict([[5.5]])
    array([1])

    Attributes:
        classes_: The labels, sorted, in their own type.
        model_: The fitted `NaiveBayes`. `model_.save(path)` writes a file that the service can use.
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
    ) -> None:
        self.density = density
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.components = components
        self.reservoir = reservoir
        self.smoothing = smoothing
        self.calibrate = calibrate
        self.half_life = half_life
        self.seed = seed
        self.features = features
        self.classes = classes
        self.priors = priors
        self.costs = costs

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the rows in order, starting afresh."""
        return self._learn(X, y, sample_weight, None, afresh=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Go on learning. `classes` is optional, since a class may turn up at any time."""
        return self._learn(X, y, sample_weight, classes, afresh=not hasattr(self, "model_"))

    def predict_proba(self, X: Any) -> Floats:
        """Posteriors by row; the columns follow `classes_`."""
        posteriors, columns = self._posteriors(X)
        every = np.zeros((len(posteriors), len(self.classes_)))
        every[:, columns] = posteriors
        return every

    def predict_log_proba(self, X: Any) -> Floats:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> NDArray[Any]:
        """The most probable class, or with `costs` the one of least expected cost."""
        posteriors, columns = self._posteriors(X)
        return np.asarray(self.classes_[columns][self.model_._predictor().decide(posteriors)])

    def _learn(self, X: Any, y: Any, weights: Any, classes: Any, *, afresh: bool) -> Self:
        model = NaiveBayes(**self.get_params()) if afresh else self.model_
        X, y = validate_data(self, _unmixed(X), y, reset=afresh, **_ANY_VALUES)
        check_classification_targets(y)
        declared = model._engine.options.declared_classes
        if declared and classes is None:
            classes = self.classes if self.classes else list(self.priors or ())
        known = [each for each in (classes, None if afresh else self.classes_) if each is not None]
        labels = unique_labels(y, *known)
        names = set(map(values.label, labels))
        if len(names) < len(labels) or not names >= set(declared):
            raise ValueError(f"each class must have one spelling in y, got {values.shown(labels)}")

        weights = np.ones(len(y)) if weights is None else weights
        weights = np.array(frames.column("sample_weight", weights, len(y)), np.float64)
        kept = np.flatnonzero([not all(map(values.is_missing, row)) for row in X])
        X, y, weights = X[kept], y[kept], weights[kept]
        if afresh and not weights.any():
            raise ValueError("there is nothing to learn: every row is empty or has zero weight")
        for row, refusal in model._engine.learn_all(self._events(X), y, weights).items():
            raise ValueError(f"row {kept[row]}: {refusal}")
        self.model_: NaiveBayes = model
        self.classes_: NDArray[Any] = labels
        return self

    def _posteriors(self, X: Any) -> tuple[Floats, list[int]]:
        """In the model's order of classes, with the place of each in `classes_`."""
        check_is_fitted(self, "model_")
        X = validate_data(self, _unmixed(X), reset=False, **_ANY_VALUES)
        predictor = self.model_._predictor()
        rows, refusals = predictor.encode(self._events(X))
        for row, refusal in sorted(refusals.items()):
            if refusal.reason != "no_features":
                raise ValueError(f"row {row}: {refusal}")
        places = {values.label(label): place for place, label in enumerate(self.classes_)}
        return predictor.posteriors(rows), [places[name] for name in predictor.classes]

    def _events(self, X: NDArray[Any]) -> Columns:
        names = getattr(self, "feature_names_in_", [f"x{place}" for place in range(X.shape[1])])
        return Columns(dict(zip(names, X.T, strict=True)), len(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags


_ANY_VALUES = {"dtype": None, "ensure_all_finite": False}


def _unmixed(X: Any) -> Any:
    """Left to itself, NumPy would give the booleans, numbers and text of a table one type."""
    if isinstance(X, list):
        return np.array(X, object)
    if hasattr(X, "iloc") and hasattr(X, "columns") and any(t.kind not in "fiu" for t in X.dtypes):
        return X.astype(object)
    return X
