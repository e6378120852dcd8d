"""streamnb as a River classifier. Needs the `river` extra."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from river import base

from streamnb._jit import Floats
from streamnb.model.classifier import NaiveBayes
from streamnb.model.input import values
from streamnb.model.options import Density, Family, Kernel, Options

__all__ = ["StreamNBClassifier"]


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

    def __init__(
        self,
        density: Density = "auto",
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
        given = locals()
        parameters = {name: given[name] for name in Options.__struct_fields__}
        vars(self).update(parameters)  # River reads them back to clone and to print.
        self.model = NaiveBayes(**parameters)
        self._labels: dict[str, Any] = {values.label(y): y for y in classes or priors or ()}

    @property
    def _multiclass(self) -> bool:
        return True

    def learn_one(self, x: dict[Any, Any], y: Any, w: float = 1.0) -> None:
        """Learn that `x` has the label `y`, with the weight `w`."""
        for refusal in self.model._engine.learn([_named(x)], [y], [w]).values():
            if refusal.reason != "no_features":
                raise refusal
        self._labels.setdefault(values.label(y), y)

    def predict_proba_one(self, x: dict[Any, Any], **kwargs: Any) -> dict[Any, float]:
        """The posterior of each label."""
        if not self.model._engine.events:
            return {}
        labels = (self._labels[name] for name in self.model.classes)
        return dict(zip(labels, self._posteriors(x)[0].tolist(), strict=True))

    def predict_one(self, x: dict[Any, Any], **kwargs: Any) -> Any:
        """The most probable label, or with `costs` the one of least expected cost."""
        if not self.model._engine.events:
            return None
        [choice] = self.model._predictor().decide(self._posteriors(x))
        return self._labels[self.model.classes[choice]]

    def _posteriors(self, x: dict[Any, Any]) -> Floats:
        predictor = self.model._predictor()
        rows, refusals = predictor.encode([_named(x)])
        if refusals and refusals[0].reason != "no_features":
            raise refusals[0]
        return predictor.posteriors(rows)


def _named(x: dict[Any, Any]) -> dict[str, Any]:
    """River allows any key. Column numbers get the names that an array's columns have."""
    return {f"x{key}" if isinstance(key, int) else str(key): value for key, value in x.items()}
