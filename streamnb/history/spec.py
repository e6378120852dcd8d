"""The `[history]` table: one declaration for the library, the TOML file and what is stored."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr, replace

from streamnb.durations import Duration, seconds
from streamnb.errors import Refused, SettingsError
from streamnb.model.input import values
from streamnb.model.input.time_spellings import checked_format
from streamnb.model.limits import MAX_NAME_LENGTH

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
Kind = Literal["count", "sum", "mean", "deviation", "since_last", "rate"]
Label = Name | int | bool
DEFAULT_EXPIRE, DEFAULT_MAX_KEYS = "90d", 10_000_000
# These bound the features that `keys` stands for.
MOST = {"keys": 8, "rates_of": 6, "numbers": 4, "categories": 2}


class Statistic(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One feature. Each part gets one spelling, so that equal statistics compare equal."""

    statistic: Kind
    by: Name | Annotated[tuple[Name, ...], Meta(min_length=1)]
    of: Label | None = None
    half_life: Duration | None = None
    log: bool = False
    over: Name | None = None  # Of a count: another count, of which it is given as the log share.

    def __post_init__(self) -> None:
        kind = self.statistic
        if kind in ("count", "since_last"):
            if self.of is not None or self.log:
                raise SettingsError(f"{kind} is not of a field, so it takes neither of nor log")
        elif kind == "rate":
            if self.of is None or self.log:
                raise SettingsError('rate needs its class, as in of = "fraud", and takes no log')
            force_setattr(self, "of", _class_name(self.of))
        elif not isinstance(self.of, str):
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

    @property
    def field(self) -> str | None:
        """The field whose values it reads."""
        return None if self.of is None or self.statistic == "rate" else str(self.of)


class HistorySpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """See `History` for what each key means."""

    features: Annotated[dict[Name, Statistic], Meta(max_length=256)] = {}
    time: Name | None = None
    time_format: str | None = None
    expire: Duration = seconds(DEFAULT_EXPIRE, "expire")  # As it is kept, so that it compares.
    max_keys: Annotated[int, Meta(ge=1, le=10**9)] = DEFAULT_MAX_KEYS
    drop: tuple[Name, ...] = ()
    keys: tuple[Name, ...] = ()
    rates_of: tuple[Label, ...] = ()
    numbers: tuple[Name, ...] | None = None
    categories: tuple[Name, ...] | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "expire", _positive(self.expire, "expire"))
        force_setattr(self, "rates_of", tuple(map(_class_name, self.rates_of)))
        if self.time_format is not None:
            checked_format(self.time_format)
        if not self.features and not self.keys:
            raise SettingsError('there are no features; name some keys, as in keys = ["card"]')
        for name, most in MOST.items():
            if len(given := getattr(self, name) or ()) > most:
                raise SettingsError(
                    f"{name} may have at most {most} entries, since each adds features, and has "
                    f"{len(given)}; keep those that matter most, and write others under features"
                )
            if given and not self.keys:
                raise SettingsError(f'{name} applies to keys; name some, as in keys = ["card"]')
        for name in self.features.keys() & {*self.fields, *self.drop}:
            raise SettingsError(
                f"history feature {name!r} has the name of a field that is read or dropped; "
                "give it a name of its own"
            )
        if not self.keys:
            self._check_shares()
        elif self.features:
            self.expanded(categories=("CATEGORY",))  # As it may be once events have come.

    def _check_shares(self) -> None:
        counts = {name: it for name, it in self.features.items() if it.statistic == "count"}
        for name, each in self.features.items():
            if each.over and not (name in counts and counts.get(each.over, each).over is None):
                raise SettingsError(
                    f"history feature {name!r} is over {each.over!r}; both must be counts, and "
                    "the second over nothing"
                )

    def expanded(
        self, numbers: tuple[str, ...] = (), categories: tuple[str, ...] = ()
    ) -> "HistorySpec":
        """The same history with `keys` written out as features. Named features come last.

        `numbers` and `categories` were found in the events, and count unless the table has its own.

        >>> spec = HistorySpec(keys=("card",), rates_of=("fraud",)).expanded(("amount",), ("city",))
        >>> print(*spec.features)  # doctest: +NORMALIZE_WHITESPACE
        card.gap card.count_1h card.count_30d card.fraud_rate_2h card.fraud_rate_1d
        card.fraud_rate card.amount_deviation card.city_share
        """
        features: dict[str, Statistic] = {}
        others = (categories if self.categories is None else self.categories) + self.keys
        found = [it for it in numbers if it not in self.keys]
        for place, key in enumerate(self.keys):
            own = {"gap": Statistic(statistic="since_last", by=key)}
            for life in ("1h", "30d"):
                own[f"count_{life}"] = Statistic(statistic="count", by=key, half_life=life)
            for name in self.rates_of:
                for ending, fading in (("_2h", "2h"), ("_1d", "1d"), ("", None)):
                    own[f"{name}_rate{ending}"] = Statistic(
                        statistic="rate", of=name, by=key, half_life=fading
                    )
            for name in found if self.numbers is None else self.numbers:
                own[f"{name}_deviation"] = Statistic(
                    statistic="deviation", of=name, by=key, log=True
                )
            for name in others:
                if name not in self.keys[: place + 1]:
                    # A busy key's counts keep rising, so a model would meet only new values.
                    own[f"{name}_share"] = Statistic(
                        statistic="count", by=(key, name), half_life="30d", over=f"{key}.count_30d"
                    )
            features |= {f"{key}.{name}": each for name, each in own.items()}
        features |= self.features
        return replace(self, features=features, keys=(), rates_of=(), numbers=None, categories=None)

    def keys_of(self, feature: str) -> set[str]:
        """The keys that the feature of this name is by, or that it is. Most features have none."""
        if feature in self.features:
            return {*self.features[feature].key}
        named = {field for each in self.features.values() for field in each.key}
        own = {key for key in self.keys if values.is_of_key(feature, key)}
        paired = {key for key in self.keys if own and feature.endswith(f".{key}_share")}
        return own | paired | ({feature} & {*named, *self.keys})

    def made_from(self, field: str) -> set[str]:
        """The names that `keys` gives to the features of a number or a category."""
        names = {f"{key}.{field}_{kind}" for key in self.keys for kind in ("deviation", "share")}
        return names - self.features.keys()

    @property
    def has_rates(self) -> bool:
        return bool(self.rates_of) or any(it.statistic == "rate" for it in self.features.values())

    @property
    def key_fields(self) -> list[str]:
        named = {field for each in self.features.values() for field in each.key}
        return sorted({*named, *self.keys, *(self.categories or ())})

    @property
    def value_fields(self) -> list[str]:
        named = {each.field for each in self.features.values() if each.field}
        return sorted({*named, *(self.numbers or ())})

    @property
    def fields(self) -> list[str]:
        """Every field that is read."""
        return sorted({*self.key_fields, *self.value_fields, *filter(None, [self.time])})

    def require_time(self) -> None:
        """Away from a topic, no record's timestamp can stand in for the time."""
        for name, each in self.expanded().features.items():
            if self.time is None and (each.half_life or each.statistic == "since_last"):
                raise SettingsError(
                    f"history feature {name!r} needs each event's time; name the field that holds "
                    'it, as in time = "time"'
                )


def _class_name(label: Label) -> str:
    try:
        return values.label(label)
    except Refused as refusal:
        raise SettingsError(f"the class of a rate: {refusal}") from None


def _positive(duration: Duration, setting: str) -> float:
    length = seconds(duration, setting)
    if length < 0.001:
        raise SettingsError(f"{setting} must be at least 1ms, got {duration!r}")
    return length
