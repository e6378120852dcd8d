"""A streaming naive Bayes classifier."""

from importlib import import_module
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
_MODULES = {
    "CompiledNaiveBayes": "streamnb.model.classifier",
    "History": "streamnb.history.history",
    "LiveModel": "streamnb.service.serving.live",
    "NaiveBayes": "streamnb.model.classifier",
}


def __getattr__(name: str) -> object:
    """Import on first use: Numba takes longer to load than `streamnb --help` should."""
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    if name == "__version__":
        return import_module("importlib.metadata").version("streamnb")
    raise AttributeError(f"module 'streamnb' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
