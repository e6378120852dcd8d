"""The model's options: one declaration for the library, the flags, the TOML file and `.snb`."""

from collections.abc import Callable, Iterable, Mapping
from math import inf
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args

import msgspec
import numpy as np
from msgspec import Meta, Struct

from streamnb.errors import Refused, SettingsError
from streamnb.model.densities.registry import FAMILIES
from streamnb.model.input import values
from streamnb.model.input.time_spellings import checked_format
from streamnb.model.limits import MAX_CLASSES, MAX_COMPONENTS, MAX_MAGNITUDE, MAX_RESERVOIR

if TYPE_CHECKING:
    Density = str
    Family = str
else:
    Density = Literal[tuple(name for name, family in FAMILIES.items() if family.numeric)]
    Family = Literal[tuple(FAMILIES)]
Kernel = Literal["gaussian", "epanechnikov", "box"]


class _Rule(NamedTuple):
    """What an option may be, beyond its type."""

    expected: str
    allows: Callable[[float], bool] = lambda x: abs(x) <= MAX_MAGNITUDE  # Each number in it.
    longest: float = inf

    def holds(self, value: object) -> bool:
        if isinstance(value, dict | tuple):
            parts = value.values() if isinstance(value, dict) else value
            return len(value) <= self.longest and all(map(self.holds, parts))
        return not isinstance(value, int | float) or self.allows(value)


def about(text: str, **constraints: Any) -> Meta:
    return Meta(description=text, **constraints)


def _one_of(choices: object, lead: str = "") -> _Rule:
    return _Rule(f"{lead}one of {', '.join(get_args(choices))}")


def _whole(least: int, most: int) -> _Rule:
    return _Rule(f"a whole number from {least} to {most}", lambda n: least <= n <= most)


def _is_positive(number: float) -> bool:
    return 1 / MAX_MAGNITUDE <= number <= MAX_MAGNITUDE


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A new option is a field here, and a parameter of `NaiveBayes`."""

    density: Annotated[
        Density, about("The family of densities for numeric features."), _one_of(Density)
    ] = "auto"
    kernel: Annotated[Kernel, about("The KDE's kernel."), _one_of(Kernel)] = "gaussian"
    bandwidth: Annotated[
        Literal["silverman", "scott"] | float,
        about("The KDE's bandwidth: silverman, scott or a number."),
        _Rule("silverman, scott or a number above 0", _is_positive),
    ] = "silverman"
    components: Annotated[int, about("Most normals in a mixture."), _whole(1, MAX_COMPONENTS)] = 6
    reservoir: Annotated[int, about("Most points in a KDE."), _whole(1, MAX_RESERVOIR)] = 512
    smoothing: Annotated[
        float,
        about("How strongly thin estimates are protected; 0 is the textbook."),
        _Rule("a number from 0 to 1e6", lambda strength: 0 <= strength <= 1e6),
    ] = 1.0
    calibrate: Annotated[
        bool, about("Learn how far to trust each feature."), _Rule("true or false")
    ] = True
    interactions: Annotated[
        bool, about("Learn how features act together; needs --calibrate."), _Rule("true or false")
    ] = True
    half_life: Annotated[
        float | None,
        about("Labelled events after which old ones count half."),
        _Rule("a number of events above 0, or none", _is_positive),
    ] = None
    seed: Annotated[int, about("Seeds the reservoirs."), _whole(0, 2**63 - 1)] = 0
    features: Annotated[
        dict[str, Family] | None,
        about("A family per feature, as amount=kde,country=categorical."),
        _one_of(Family, "a mapping from feature name to "),
    ] = None
    classes: Annotated[
        tuple[str, ...] | None,
        about("The only labels to accept, as a,b,c."),
        _Rule(f"a list of at most {MAX_CLASSES} labels", longest=MAX_CLASSES),
    ] = None
    priors: Annotated[
        dict[str, float] | None,
        about("Fixed class priors, as a=0.9,b=0.1."),
        _Rule("a mapping from each class to a number above 0", lambda p: 0 < p < inf, MAX_CLASSES),
    ] = None
    costs: Annotated[
        dict[str, dict[str, float]] | None,
        about('costs[actual][predicted] as JSON, such as {"a": {"b": 5}}.'),
        _Rule("a mapping from actual class to predicted class to a finite number"),
    ] = None
    threshold: Annotated[
        dict[str, float] | None,
        about("Predict a class exactly when its posterior reaches this, as fraud=0.02."),
        _Rule("a mapping from one class to a probability above 0", lambda p: 0 < p <= 1, 1),
    ] = None
    time_formats: Annotated[
        dict[str, str] | None,
        about("How a feature's times are written, as when=%d/%m/%Y."),
        _Rule("a mapping from feature name to a strptime format, seconds, days or spreadsheet"),
    ] = None
    budget: Annotated[
        dict[str, float] | None,
        about("Keep the threshold at which this share of events are a class, as fraud=0.5%."),
        _Rule("a mapping from one class to a share between 0 and 1", lambda p: 0 < p < 1, 1),
    ] = None

    def __post_init__(self) -> None:
        """Check every option, and give each one spelling, so that equal options save alike."""
        for name, (kind, _, rule) in _DECLARED.items():
            given = getattr(self, name)
            try:
                value = msgspec.convert(_plain(name, given), kind)
                if not rule.holds(value):
                    raise ValueError
            except Refused as refusal:
                raise SettingsError(f"option {name}: {refusal}") from None
            except (ValueError, TypeError, msgspec.ValidationError):
                raise SettingsError(
                    f"option {name} must be {rule.expected}, got {values.shown(given)}"
                ) from None
            msgspec.structs.force_setattr(self, name, value)
        if self.threshold and self.budget:
            raise SettingsError("option budget sets the threshold, so give only one of the two")
        declared = set(self.declared_classes)
        if self.priors and set(self.priors) != declared:
            raise SettingsError(
                f"option priors must name exactly the classes {values.shown(sorted(declared))}, "
                f"got {values.shown(sorted(self.priors))}"
            )
        for option, names in self.named_classes.items():
            if declared and not names <= declared:
                raise SettingsError(
                    f"option {option} names {values.shown(sorted(names - declared))}, "
                    f"but the classes are {values.shown(sorted(declared))}"
                )
        for name, time_format in (self.time_formats or {}).items():  # Each of these is a time.
            checked_format(time_format)
            features = {name: "time"} | (self.features or {})
            if features[name] != "time":
                raise SettingsError(
                    f"option time_formats names {values.shown(name)}, "
                    f"but option features makes it {features[name]}"
                )
            msgspec.structs.force_setattr(self, "features", dict(sorted(features.items())))

    @property
    def declared_classes(self) -> tuple[str, ...]:
        """The only labels that may be learned; empty when any may."""
        return self.classes or tuple(self.priors or ())

    @property
    def named_classes(self) -> dict[str, set[str]]:
        """By option that decides predictions, the classes that it names."""
        costed = {name for actual, row in (self.costs or {}).items() for name in (actual, *row)}
        alerts = "budget" if self.budget else "threshold"
        return {"costs": costed, alerts: set(self.budget or self.threshold or ())}


_DECLARED = {field.name: get_args(field.type) for field in msgspec.structs.fields(Options)}


def _plain(name: str, value: Any) -> object:
    """`value` in built-in types, with labels in their one spelling and mappings sorted."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        key = values.feature_name if name in ("features", "time_formats") else values.label
        plain = {key(k): _plain(name, v) for k, v in value.items()}
        if len(plain) < len(value):
            raise ValueError
        return dict(sorted(plain.items()))
    if name == "classes" and isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return sorted({values.label(label) for label in value})
    return value
