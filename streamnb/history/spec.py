"""The `[history]` table: one declaration for the library, the TOML file and what is stored."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from streamnb.durations import Duration, seconds
from streamnb.errors import SettingsError
from streamnb.model.limits import MAX_NAME_LENGTH

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
Kind = Literal["count", "sum", "mean", "deviation", "since_last"]
DEFAULT_EXPIRE, DEFAULT_MAX_KEYS = "90d", 10_000_000


class Statistic(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One feature. Each part gets one spelling, so that equal statistics compare equal."""

    statistic: Kind
    by: Name | Annotated[tuple[Name, ...], Meta(min_length=1)]
    of: Name | None = None
    half_life: Duration | None = None
    log: bool = False

    def __post_init__(self) -> None:
        kind = self.statistic
        if kind in ("count", "since_last"):
            if self.of is not None or self.log:
                raise SettingsError(f"{kind} is not of a field, so it takes neither of nor log")
        elif self.of is None:
            raise SettingsError(f'{kind} needs the field that it is of, as in of = "amount"')
        if self.half_life is not None:
            if kind == "since_last":
                raise SettingsError("since_last does not fade, so it takes no half_life")
            force_setattr(self, "half_life", _positive(self.half_life, "half_life"))
        force_setattr(self, "by", self.key)

    @property
    def key(self) -> tuple[str, ...]:
        """The fields that make its key."""
        return (self.by,) if isinstance(self.by, str) else tuple(sorted(set(self.by)))


class HistorySpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """See `History` for what each key means."""

    features: Annotated[dict[Name, Statistic], Meta(min_length=1, max_length=256)]
    time: Name | None = None
    expire: Duration = DEFAULT_EXPIRE
    max_keys: Annotated[int, Meta(ge=1, le=10**9)] = DEFAULT_MAX_KEYS
    drop: tuple[Name, ...] = ()

    def __post_init__(self) -> None:
        force_setattr(self, "expire", _positive(self.expire, "expire"))
        for name in self.features.keys() & {*self.fields, *self.drop}:
            raise SettingsError(
                f"history feature {name!r} has the name of a field that is read or dropped; "
                "give it a name of its own"
            )

    @property
    def key_fields(self) -> list[str]:
        return sorted({field for each in self.features.values() for field in each.key})

    @property
    def value_fields(self) -> list[str]:
        return sorted({each.of for each in self.features.values() if each.of})

    @property
    def fields(self) -> list[str]:
        """Every field that is read."""
        return sorted({*self.key_fields, *self.value_fields, *filter(None, [self.time])})

    def require_time(self) -> None:
        """Away from a topic, no record's timestamp can stand in for the time."""
        for name, each in self.features.items():
            if self.time is None and (each.half_life or each.statistic == "since_last"):
                raise SettingsError(
                    f"history feature {name!r} needs each event's time; name the field that holds "
                    'it, as in time = "time"'
                )


def _positive(duration: Duration, setting: str) -> float:
    length = seconds(duration, setting)
    if length < 0.001:
        raise SettingsError(f"{setting} must be at least 1ms, got {duration!r}")
    return length
