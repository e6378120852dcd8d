"""The model's options: one declaration for the library, the flags, the TOML file and `.snb`."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import msgspec
import numpy as np
from msgspec import Meta, Struct

from streamnb.errors import Refused, SettingsError
from streamnb.model.densities.registry import FAMILIES
from streamnb.model.input import values
from streamnb.model.limits import MAX_CLASSES, MAX_COMPONENTS, MAX_MAGNITUDE, MAX_RESERVOIR

if TYPE_CHECKING:
    Density = str
    Family = str
else:
    Density = Literal[tuple(name for name, family in FAMILIES.items() if family.numeric)]
    Family = Literal[tuple(FAMILIES)]
Kernel = Literal["gaussian", "epanechnikov", "box"]
Positive = Annotated[float, Meta(gt=0)]


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """See `NaiveBayes` for what each option means."""

    density: Density = "auto"
    kernel: Kernel = "gaussian"
    bandwidth: Literal["silverman", "scott"] | Positive = "silverman"
    components: Annotated[int, Meta(ge=1)] = 6
    reservoir: Annotated[int, Meta(ge=1)] = 512
    smoothing: Annotated[float, Meta(ge=0)] = 1.0
    calibrate: bool = True
    interactions: bool = True
    half_life: Positive | None = None
    seed: Annotated[int, Meta(ge=0)] = 0
    features: dict[str, Family] | None = None
    classes: tuple[str, ...] | None = None
    priors: dict[str, float] | None = None
    costs: dict[str, dict[str, float]] | None = None
    threshold: dict[str, float] | None = None

    def __post_init__(self) -> None:
        """Check every option, and give each one spelling, so that equal options save alike."""
        for name, kind in _TYPES.items():
            given = getattr(self, name)
            try:
                value = msgspec.convert(_plain(name, given), kind)
                if not _in_range(name, value):
                    raise ValueError
            except Refused as refusal:
                raise SettingsError(f"option {name}: {refusal}") from None
            except (ValueError, TypeError, msgspec.ValidationError):
                raise SettingsError(
                    f"option {name} must be {_EXPECTED[name]}, got {values.shown(given)}"
                ) from None
            msgspec.structs.force_setattr(self, name, value)
        self._check_class_names()

    @property
    def declared_classes(self) -> tuple[str, ...]:
        """The only labels that may be learned; empty when any may."""
        return self.classes or tuple(self.priors or ())

    def _check_class_names(self) -> None:
        declared = set(self.declared_classes)
        if self.priors and set(self.priors) != declared:
            raise SettingsError(
                f"option priors must name exactly the classes {values.shown(sorted(declared))}, "
                f"got {values.shown(sorted(self.priors))}"
            )
        costed = {name for actual, row in (self.costs or {}).items() for name in (actual, *row)}
        for option, names in (("costs", costed), ("threshold", set(self.threshold or ()))):
            if declared and not names <= declared:
                raise SettingsError(
                    f"option {option} names {values.shown(sorted(names - declared))}, "
                    f"but the classes are {values.shown(sorted(declared))}"
                )


def _one_of(choices: object) -> str:
    return "one of " + ", ".join(get_args(choices))


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Options)}
_EXPECTED = {
    "density": _one_of(Density),
    "kernel": _one_of(Kernel),
    "bandwidth": "silverman, scott or a number above 0",
    "components": f"a whole number from 1 to {MAX_COMPONENTS}",
    "reservoir": f"a whole number from 1 to {MAX_RESERVOIR}",
    "smoothing": "a number from 0 to 1e6",
    "calibrate": "true or false",
    "interactions": "true or false",
    "half_life": "a number of events above 0, or none",
    "seed": "a whole number from 0 to 2**63 - 1",
    "features": f"a mapping from feature name to {_one_of(Family)}",
    "classes": f"a list of at most {MAX_CLASSES} labels",
    "priors": "a mapping from each class to a number above 0",
    "costs": "a mapping from actual class to predicted class to a finite number",
    "threshold": "a mapping from one class to a probability above 0",
}


def _plain(name: str, value: Any) -> object:
    """`value` in built-in types, with labels in their one spelling and mappings sorted."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        key = values.feature_name if name == "features" else values.label
        plain = {key(k): _plain(name, v) for k, v in value.items()}
        if len(plain) < len(value):
            raise ValueError
        return dict(sorted(plain.items()))
    if name == "classes" and isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return sorted({values.label(label) for label in value})
    return value


def _in_range(name: str, value: Any) -> bool:
    if value is None or isinstance(value, str):
        return True
    match name:
        case "bandwidth" | "half_life":
            return bool(1 / MAX_MAGNITUDE <= value <= MAX_MAGNITUDE)
        case "components":
            return bool(value <= MAX_COMPONENTS)
        case "reservoir":
            return bool(value <= MAX_RESERVOIR)
        case "smoothing":
            return bool(value <= 1e6)
        case "seed":
            return bool(value < 2**63)
        case "classes":
            return len(value) <= MAX_CLASSES
        case "priors":
            return len(value) <= MAX_CLASSES and all(0 < p < math.inf for p in value.values())
        case "threshold":
            return len(value) <= 1 and all(0 < p <= 1 for p in value.values())
        case "costs":
            return all(
                abs(cost) <= MAX_MAGNITUDE for row in value.values() for cost in row.values()
            )
    return True
