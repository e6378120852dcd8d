"""A job: the mapping, the `[history]` table and the rules for late labels.

A model carries the job that it learned under, and every command takes it from there. A job in the
settings is laid over the model's. It may add to it, but may not give a feature another meaning.
"""

from collections.abc import Collection, Iterator, Mapping
from hashlib import blake2b
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import asdict, force_setattr, replace

from streamnb.durations import Duration, seconds
from streamnb.errors import ModelFileError, Refused, SettingsError
from streamnb.events.mapping import FLAT, FieldMap, LabelMap, Mapper, escaped, parse_path
from streamnb.history.spec import HistorySpec
from streamnb.model.input import values
from streamnb.model.input.values import shown

_Table = TypeVar("_Table", FieldMap, LabelMap, HistorySpec)
_TITLES = {FieldMap: "mapping", LabelMap: "mapping.labels", HistorySpec: "history"}
LabelOrder = Literal["arrival", "event", "provisional"]


class LabelRules(NamedTuple):
    """When a late label counts, for the joiner and for the replay of a file alike.

    Times are in milliseconds, and may be numbers or arrays of them.
    """

    window: int
    grace: int
    default_label: str | None
    label_order: LabelOrder
    default_sample: float = 1.0

    @property
    def holds_labels(self) -> bool:
        """Whether a labelled event waits until its window closes."""
        return self.label_order == "event"

    @property
    def is_provisional(self) -> bool:
        """Whether an event gets the default label early, which its real label may replace."""
        return self.label_order == "provisional" and self.default_label is not None

    def meet(self, event_time: Any, label_time: Any) -> Any:
        """Whether the two are close enough to be joined."""
        return abs(label_time - event_time) <= self.window

    def closes(self, event_time: Any) -> Any:
        """When the event stops waiting for a label, and gets the default one."""
        return event_time + self.window + self.grace


def is_sampled(id_: str, share: float) -> bool:
    """Whether this event's default label is passed on, with `1 / share` of its weight."""
    if share == 1:
        return True
    return int.from_bytes(blake2b(id_.encode(), digest_size=4).digest()) < share * 2**32


class Job(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    mapping: FieldMap = field(default_factory=FieldMap)
    history: HistorySpec | None = None
    window: Annotated[
        Duration, Meta(description="How long an event waits for its label, as in 30d.")
    ] = "1d"
    grace: Annotated[
        Duration, Meta(description="How far out of time order records may arrive.")
    ] = "1m"
    default_label: Annotated[
        str | None, Meta(description="The label of an event that gets none.")
    ] = None
    default_sample: Annotated[
        float, Meta(description="The share of default labels to pass on.", ge=0.0001, le=1)
    ] = 1.0
    label_order: Annotated[
        LabelOrder,
        Meta(description="With a default label: give it early and replace it, or wait."),
    ] = "provisional"
    # The `job_digest` of the learner's settings when a command changed the job. They count no more.
    outdates: str = ""
    withheld: tuple[str, ...] = ()  # What a former history dropped. The joiner now leaves it out.
    inherited: FieldMap | None = None  # The champion's mapping, when a challenger last took it.

    def __post_init__(self) -> None:
        _ = self.label_rules  # Checks them.
        history, mapping = self.history, self.mapping
        if history and (withheld := [it for it in self.withheld if it not in history.features]):
            history = replace(history, drop=tuple(dict.fromkeys([*history.drop, *withheld])))
            force_setattr(self, "history", history)
        if history and mapping.id in history.fields and mapping.id not in mapping.paths:
            # The id is no feature, so it is mapped as one and then kept from the model.
            paths = dict.fromkeys([*_member_path(mapping, mapping.id), mapping.id])
            mapping = replace(mapping, named=mapping.named | {mapping.id: tuple(paths)})
            force_setattr(self, "mapping", mapping)
            force_setattr(self, "history", replace(history, drop=(*history.drop, mapping.id)))
        mapper = Mapper(mapping)
        for name in history.fields if history else ():
            if mapper.feature_path(name) is None:
                raise SettingsError(
                    f"[history] reads {name!r}, which [mapping] does not give as a feature; map "
                    "it, and keep it from the model with drop under [history]"
                )

    def needs_a_past(self, feature: str) -> bool:
        """Whether the feature of this name is missing for a key's first event."""
        if (history := self.history) and feature in history.features:
            return history.features[feature].statistic not in ("count", "rate")
        is_of_a_key = bool(history and history.keys_of(feature))
        return is_of_a_key and feature.endswith((".gap", "_deviation"))

    def clocks(self) -> set[str]:
        """The features of `keys` that would give away whether a record's label is a late one.

        A new key's slow count rises for months, so older events have lower ones.
        """
        if not self.history or self.default_label is None or self.label_rules.holds_labels:
            return set()
        return {f"{key}.count_30d" for key in self.history.keys} - self.history.features.keys()

    def features_beyond(self, other: "Job", learned: Collection[str]) -> set[str]:
        """The paths and statistics that it has and `other` lacks, given some `learned` features.

        Which fields `keys` will find is not known, so these are all the names that there may be.
        """
        listed, read = self.mapping.paths, Mapper(other.mapping).feature_path
        paths = listed.keys() - other.mapping.paths
        paths = {name for name in paths if read(name) not in [*map(parse_path, listed[name])]}
        if self.history is None:
            return paths
        names = [*learned, *listed, *self.history.fields]
        tables = self.history, other.history or self.history
        fields = tuple(it for it in names if all(each.keys_of(it) <= {it} for each in tables))
        plain = tuple(it for it in fields if it not in paths and it not in self.history.keys)
        theirs = other.history.expanded(plain, plain).features if other.history else {}
        return paths | self.history.expanded(fields, fields).features.keys() - theirs

    def reading_as(self, later: FieldMap, learned: Collection[str]) -> "Job":
        """This job, with ids, labels and its own fields found where a `later` mapping has them."""
        own = self.mapping
        read = {*learned, *own.paths, *(self.history.fields if self.history else ())}
        moved = {n: it for n, it in later.paths.items() if n in read and it != own.paths.get(n)}
        kept = {
            it: getattr(later, it) for it in ("id", "id_from_key", "label", "labels", "aliases")
        }
        if isinstance(own.features, str) and isinstance(later.features, str):
            ignore = *own.ignore, *(it for it in later.ignore if it not in {*read, *own.ignore})
            kept |= {"features": later.features, "weight": later.weight, "ignore": ignore}
        return replace(self, mapping=replace(own, named=own.named | moved, **kept))

    def own_mapping(self) -> FieldMap:
        """The mapping less what it `inherited`, which the champion may have changed since."""
        parts, base = asdict(self.mapping), asdict(self.inherited or FieldMap())
        for name in ("aliases", "passthrough"):
            parts[name] = {key: it for key, it in parts[name].items() if it != base[name].get(key)}
        return FieldMap(**{name: it for name, it in parts.items() if it != base[name]})

    @property
    def label_rules(self) -> LabelRules:
        try:
            given, alias = self.default_label, Mapper(self.mapping).alias
            default = None if given is None else values.label(alias(given))
        except Refused as refusal:
            raise SettingsError(f"setting default_label: {refusal}") from None
        window, grace = seconds(self.window, "window"), seconds(self.grace, "grace")
        spans = round(1000 * window), round(1000 * grace)
        return LabelRules(*spans, default, self.label_order, self.default_sample)

    @staticmethod
    def of(stored: Mapping[str, Any] | None) -> "Job":
        try:
            return msgspec.convert(stored or {}, Job)
        except msgspec.ValidationError as error:
            raise ModelFileError(f"the job cannot be read: {error}") from None

    def stored(self) -> dict[str, Any] | None:
        """The job as a model keeps it, in JSON's types. The default job is none at all."""
        parts = {name: getattr(self, name) for name in Job.__struct_fields__}
        if Job(**parts) == Job():
            return None
        return msgspec.json.decode(msgspec.json.encode(parts), type=dict[str, Any])


def combined(
    stored: Mapping[str, Any], given: Job, asked: Collection[str], learned: Collection[str]
) -> dict[str, Any]:
    """The parts of a model's `stored` job with `given` laid over it, or else a `SettingsError`.

    A setting counts as given if it is `asked` for, or is not the default. `learned` are
    the model's features.
    """
    own = Job.of(stored)
    if difference := next(_conflicts(own, given, learned), None):
        raise SettingsError(f"the settings conflict with the model's job: {difference}")
    default = Job()
    parts = {
        name: getattr(given if name in asked or getattr(given, name) != usual else own, name)
        for name, usual in asdict(default).items()
    }
    parts["mapping"] = _combined_mapping(own.mapping, given.mapping, asked)
    if own.history and given.history:
        features = own.history.features | given.history.features
        lists = {
            name: tuple(dict.fromkeys([*getattr(own.history, name), *getattr(given.history, name)]))
            for name in ("drop", "keys", "rates_of", "numbers", "categories")
            if getattr(own.history, name) and getattr(given.history, name)
        }
        parts["history"] = _overlaid(own.history, given.history, asked, features=features, **lists)
    return parts


def _conflicts(own: Job, given: Job, learned: Collection[str]) -> Iterator[str]:
    for name, paths in given.mapping.paths.items():
        before = own.mapping.paths.get(name)
        is_same = any(parse_path(path) in map(parse_path, before or ()) for path in paths)
        # A model of a plain table has the default mapping, which says nothing of topics' shape.
        if not before and name in learned and own.mapping.features != FieldMap().features:
            before = _member_path(own.mapping, name)
            is_same = any(parse_path(path)[-1:] == (name,) for path in paths)
        if before and not is_same:
            yield (
                f"feature {shown(name)} was learned from {shown(before[0])}, and is now read from "
                f"{shown(paths[0])}; if that field was only renamed, list both paths, and "
                "otherwise give the feature a new name"
            )
    statistics = own.history.expanded().features if own.history else {}
    for name, statistic in given.history.expanded().features.items() if given.history else ():
        # A first table may take over features that the user's own stream job had worked out, and a
        # challenger has learned as fields those that its champion added while it ran.
        is_field = name in learned and own.history and not own.history.keys_of(name)
        is_field = is_field and not given.inherited
        if statistics.get(name, None if is_field else statistic) != statistic:
            was = _spelled(statistics[name]) if name in statistics else "a field of the event"
            yield (
                f"history feature {shown(name)} was learned as {was}, and is now "
                f"{_spelled(statistic)}; give the new one a new name"
            )
    times = [job.history.time for job in (own, given) if job.history and job.history.time]
    if len(set(times)) > 1:
        yield (
            f"the history's time was {shown(times[0])}, and is now {shown(times[1])}; if that "
            "field was only renamed, keep its name and list both paths under [mapping]"
        )


def _combined_mapping(own: FieldMap, given: FieldMap, asked: Collection[str]) -> FieldMap:
    """No path is lost, so events of the old shape are read as they were."""
    holders = [it.features for it in (given, own) if isinstance(it.features, str)]
    holder = next((it for it in holders if it != FieldMap().features), None)
    paths: dict[str, str | tuple[str, ...]] = {}
    for name in own.paths | given.paths:
        old, new = own.paths.get(name, ()), given.paths.get(name, ())
        if not new and holder not in (None, own.features):
            old += _member_path(given, name)
        listed = tuple(dict.fromkeys(old if {*new} <= {*old} else new + old))
        paths[name] = listed if listed[1:] else listed[0]
    is_listed = holder is None and len(holders) < 2
    ignore = [name for name in own.ignore if name not in given.paths]
    return _overlaid(
        own,
        given,
        asked,
        labels=_overlaid(own.labels, given.labels, asked),
        features=paths if is_listed else holder or given.features,
        named={} if is_listed else paths,
        ignore=tuple(dict.fromkeys([*ignore, *given.ignore])),
        aliases=own.aliases | given.aliases,
    )


def _overlaid(own: _Table, given: _Table, asked: Collection[str], **settled: Any) -> _Table:
    """`own` with what is `given`, and then with `settled`. An empty default is not given."""
    changes = {
        each.name: value
        for each in msgspec.structs.fields(given)
        if (value := getattr(given, each.name)) not in (each.default, {})
        or (f"{_TITLES[type(own)]}.{each.name}" in asked and value not in ((), {}))
    }
    if isinstance(given, LabelMap):  # A path ends what stood in for it.
        pairs = ("id", "id_from_key"), ("label", "constant")
        changes |= {other: getattr(given, other) for path, other in pairs if path in changes}
    return replace(own, **changes | settled)


def _member_path(mapping: FieldMap, name: str) -> tuple[str, ...]:
    """The path of a feature that is not named, if the mapping takes a whole object of them."""
    if not isinstance(mapping.features, str):
        return ()
    return (escaped(name) if mapping.features == FLAT else f"{mapping.features}.{escaped(name)}",)


def _spelled(statistic: Struct) -> str:
    parts = asdict(statistic)
    return ", ".join(
        f"{key} = {msgspec.json.encode(it).decode()}" for key, it in parts.items() if it
    )
