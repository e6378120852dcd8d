"""The model's options: one declaration for the library, the flags, the TOML file and `.snb`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Density = Literal["auto", "gaussian", "mixture", "kde"]
Family = Literal["auto", "gaussian", "mixture", "kde", "categorical"]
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
    half_life: Positive | None = None
    seed: Annotated[int, Meta(ge=0)] = 0
    features: dict[str, Family] | None = None
    classes: tuple[str, ...] | None = None
    priors: dict[str, float] | None = None
    costs: dict[str, dict[str, float]] | None = None
