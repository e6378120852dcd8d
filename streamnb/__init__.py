"""A streaming naive Bayes classifier."""

from typing import TYPE_CHECKING

from streamnb.errors import (
    HealthWarning,
    InputError,
    ModelFileError,
    NotReady,
    Refused,
    ServiceError,
    SettingsError,
    StreamNBError,
)

if TYPE_CHECKING:
    from streamnb.history.history import History
    from streamnb.model.classifier import CompiledNaiveBayes, NaiveBayes
    from streamnb.service.serving.live import LiveModel

    __version__: str

__all__ = [
    "CompiledNaiveBayes",
    "HealthWarning",
    "History",
    "InputError",
    "LiveModel",
    "ModelFileError",
    "NaiveBayes",
    "NotReady",
    "Refused",
    "ServiceError",
    "SettingsError",
    "StreamNBError",
    "__version__",
]


def __getattr__(name: str) -> object:
    """Import on first use: Numba takes longer to load than `streamnb --help` should."""
    if name in {"NaiveBayes", "CompiledNaiveBayes"}:
        from streamnb.model import classifier

        return getattr(classifier, name)
    if name == "LiveModel":
        from streamnb.service.serving.live import LiveModel

        return LiveModel
    if name == "History":
        from streamnb.history.history import History

        return History
    if name == "__version__":
        from importlib.metadata import version

        return version("streamnb")
    raise AttributeError(f"module 'streamnb' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
