"""The classes and features that a model knows, and the limits on admitting more.

Both are numbered in order of arrival, features of one event by name, so a number never depends on
batch boundaries or key order. Once there is no room, a new feature takes the number of one that has
hardly been seen, so that a flood of junk names cannot shut out a real one.
"""

import copy
import heapq
import math
import re
from collections.abc import Iterator, Mapping
from typing import NoReturn, Self

from msgspec import json

from streamnb.errors import Refused
from streamnb.model.input import type_rules, values
from streamnb.model.input.feature import Feature, Spellings
from streamnb.model.limits import MAX_CLASS_BYTES, MAX_CLASSES, MAX_FEATURES, MAX_PAIRS
from streamnb.model.options import Options

# A feature with no more values than this may be replaced. That is slow, so one event replaces only
# a few features, and some events must pass before the next may.
FEW_VALUES, MOST_REPLACED, EVENTS_BETWEEN = 8, 16, 64
# A weight this many times the mean is a mistake, such as a time in the wrong field.
WILD = 1e6
# If a weight is that far below the mean of this few events, the mistake was among those.
FIRST_EVENTS = 16
DROPPED = "(dropped) "  # Starts the name of what is left of a feature that was dropped.


class Vocabulary:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._declared = options.features or {}
        self.classes = {name: number for number, name in enumerate(options.declared_classes)}
        self.features: list[Feature] = []
        self.numbers: dict[str, int] = {}
        self.settled: set[str] = set()  # Names whose reading no value can change.
        self.dropped: set[str] = set()  # Names that are never learned. They count as settled.
        self.events, self.weight = 0, 0.0  # What has been learned.
        self.counts: dict[str, int] = {}  # The values learned, by feature of unsettled type.
        self._replaced_at = -EVENTS_BETWEEN
        # A pair's size is mostly its mixture, which holds two spare components.
        self.max_pairs = MAX_PAIRS * 8 // max(8, options.components + 2)

    def put(self, feature: Feature) -> None:
        """Add `feature`, or replace the one of its name."""
        number = self.numbers.setdefault(feature.name, len(self.features))
        self.features[number : number + 1] = [feature]
        (self.settled.add if feature.is_settled else self.settled.discard)(feature.name)
        if feature.evidence is None:
            self.counts.pop(feature.name, None)
        else:
            self.counts.setdefault(feature.name, 0)
        if feature.since:
            self._replaced_at = max(self._replaced_at, feature.since)

    def count(self, events: int, weight: float, by_feature: Mapping[str, int]) -> None:
        """Count learned events, their weight, and the values of each feature among them."""
        self.events, self.weight = self.events + events, self.weight + weight
        for name in by_feature.keys() & self.counts.keys():
            self.counts[name] = learned = self.counts[name] + by_feature[name]
            if learned >= type_rules.VALUES_TO_SETTLE:
                self.put(type_rules.after_learning(self.features[self.numbers[name]], learned))

    def safe_weight(self, rows: int) -> float:
        """The heaviest weight that `admit` surely passes among the next `rows` events."""
        if self.events < FIRST_EVENTS:
            return 0.0 if self.weight > WILD else WILD
        return WILD * max(self.weight / (self.events + rows), 1.0)

    def label(self, value: object) -> str:
        """The class that `value` names, if the options allow it."""
        name = values.label(value)
        if name not in self.classes and self._options.declared_classes:
            raise Refused(
                "unknown_class",
                f"the label must be one of the declared classes "
                f"{values.shown(list(self.classes))}, got {values.shown(name)}",
            )
        return name

    def redeclare(self, options: Options, restarted: list[str]) -> None:
        """Follow changed options, which name no new class unless nothing is learned yet."""
        self._options, self._declared = options, options.features or {}
        self.undrop({*self._declared})
        for name in options.declared_classes:
            self.classes.setdefault(name, len(self.classes))
        for name in restarted:
            old = self.features[self.numbers[name]]
            self.put(self._new_feature(name)._replace(aliases=old.aliases, since=old.since))

    def drop(self, name: str) -> int | None:
        """Never learn this feature. If it has a number, that now belongs to a blank feature."""
        self.dropped.add(name)
        self.settled.add(name)
        if (number := self.numbers.pop(name, None)) is not None:
            self.counts.pop(name, None)
            self.numbers[blank := f"{DROPPED}{number}"] = number
            self.put(Feature(blank, "categorical"))
        return number

    def undrop(self, names: set[str]) -> None:
        self.settled -= self.dropped & names
        self.dropped -= names

    def copy(self) -> Self:
        """A copy to try a batch on, which may yet be refused."""
        twin = copy.copy(self)
        vars(twin).update({k: it.copy() for k, it in vars(self).items() if hasattr(it, "copy")})
        return twin

    def is_news(self, name: str, value: object) -> bool:
        """Whether this value would introduce a feature, or bear on how one is read."""
        if name in self.settled:
            return False
        if name in self.numbers:
            return type_rules.is_news(self.features[self.numbers[name]], value)
        if (family := self._declared.get(name)) is None:
            return not values.is_missing(value)
        if family == "categorical" and isinstance(value, str):
            return bool(value.strip())
        return not values.is_placeholder(value)

    def admit(
        self, event: Mapping[str, object], label: str, weight: float, spellings: Spellings
    ) -> tuple[list[int], list[float], list[int]]:
        """Encode and count the event, and note its news. A refused event changes nothing.

        Returns its features in order, their codes, and the features that must start afresh.
        """
        self._check_weight(weight)
        numbers = sorted([self.numbers[name] for name in event if name in self.numbers])
        features = [self.features[number] for number in numbers]
        has_news = label not in self.classes or not event.keys() <= self.settled
        if has_news:
            by_number = dict(zip(numbers, features, strict=True)) | self._newcomers(event, label)
            numbers = sorted(by_number)
            features = [self._after(by_number[n], event[by_number[n].name]) for n in numbers]
        codes = [feature.code(event[feature.name], spellings) for feature in features]
        if weight == 0:
            return [], [], []
        if all(map(math.isnan, codes)):
            # Passing over a word among numbers must not cost the whole event.
            words = (n for n, it in enumerate(features) if type_rules.is_evidence(event[it.name]))
            if (place := next((n for n in words if features[n].evidence), None)) is None:
                raise nothing_to_learn()
            features[place] = feature = features[place]._replace(family="categorical")
            codes[place] = feature.code(event[feature.name], spellings)
        retyped, counts = [], {}
        if has_news:
            retyped = [n for n, it in zip(numbers, features, strict=True) if self._keep(n, it)]
            counts = {it.name: 1 for it, code in zip(features, codes, strict=True) if code == code}
            self.classes.setdefault(label, len(self.classes))
        self.count(1, weight, counts)
        return numbers, codes, retyped

    def _check_weight(self, weight: float) -> None:
        """Refuse the next event if it would drown all the others, or shows that they drown it."""
        mean, own = max(self.weight / max(self.events, 1), 1.0), max(weight, 1.0)
        is_drowned = self.events < FIRST_EVENTS and weight > 0 and mean > WILD * own
        if is_drowned or (self.events and own > WILD * mean):
            raise Refused(
                "bad_weight",
                f"the weight must be within a million times the mean so far, {mean:g}, got "
                f"{weight:g}; check that neither is a time or an id in the wrong field",
            )

    def _keep(self, number: int, feature: Feature) -> bool:
        """Put the feature at `number`; returns whether another name or family was there."""
        old = self.features[number] if number < len(self.features) else feature
        if is_retyped := (old.name, old.family) != (feature.name, feature.family):
            del self.numbers[old.name]
            self.counts.pop(old.name, None)
            self.numbers[feature.name] = number
            if feature.evidence:
                feature = feature._replace(forgotten=sum(feature.evidence.values()) - 1)
        if feature is not old or number == len(self.features):
            self.put(feature)
        return is_retyped

    def _new_feature(self, name: str) -> Feature:
        if family := self._declared.get(name):
            time_format = (self._options.time_formats or {}).get(name)
            return Feature(name, family, declared=True, time_format=time_format, offsets=())
        # Categories take any value, a placeholder such as NA too.
        return Feature(name, "categorical", evidence={}, binary=True, offsets=())

    def _after(self, feature: Feature, value: object) -> Feature:
        if feature.is_settled or not type_rules.is_news(feature, value):
            return feature
        if feature.evidence is not None:
            learned = self.counts.get(feature.name, 0)
            feature = type_rules.weighed(feature, value, self._options.density, learned)
        return feature.after_time(value) if feature.family == "time" else feature

    def _newcomers(self, event: Mapping[str, object], label: str) -> dict[int, Feature]:
        """The new features by number. While a full model may replace none, it learns without."""
        names = [n for n in event if n not in self.numbers and self.is_news(n, event[n])]
        names = sorted(map(values.feature_name, names), key=_natural_order)
        known = len(self.features)
        free = min(MAX_FEATURES, self.max_pairs // max(len(self.classes), 1)) - known
        is_flood = len(names) > MAX_FEATURES // 4
        if len(names) <= free or is_flood or not any(self._rare(event)):
            self._check_room(label, names)
            return dict(enumerate(map(self._new_feature, names), known))
        is_due = self.events >= self._replaced_at + EVENTS_BETWEEN
        self._check_room(label, names[:free])
        if not is_due and not free and self.numbers.keys().isdisjoint(event):
            _full("no_features", f"{known} features", names[0], "a value")
        wanted = min(len(names) - free, MOST_REPLACED) * is_due
        numbers = [number for *_, number in heapq.nsmallest(wanted, self._rare(event))]
        new = dict(enumerate(map(self._new_feature, names[:free]), known))
        for number, name in zip(numbers, names[free:], strict=False):
            new[number] = self._new_feature(name)._replace(since=self.events)
        return new

    def _rare(self, event: Mapping[str, object]) -> Iterator[tuple[int, int, int]]:
        """The features that `event` may replace: each one's values, age and number."""
        for name, count in self.counts.items():
            if count <= FEW_VALUES and name not in event:
                yield count, self.features[self.numbers[name]].since, self.numbers[name]

    def _check_room(self, label: str, names: list[str]) -> None:
        classes = len(self.classes) + (label not in self.classes)
        features = len(self.features) + len(names)
        if classes > MAX_CLASSES:
            _full("too_many_classes", f"{MAX_CLASSES} classes", label, "an id or a measurement")
        if label not in self.classes and len(json.encode([*self.classes, label])) > MAX_CLASS_BYTES:
            _full("too_many_classes", f"{MAX_CLASS_BYTES} bytes of class names", label, "free text")
        if features > MAX_FEATURES:
            _full("too_many_features", f"{MAX_FEATURES} features", names[0], "a value")
        if classes * features > self.max_pairs:
            limit = f"{self.max_pairs} pairs of feature and class"
            _full("model_too_large", limit, names[0] if names else label, "an id")


def nothing_to_learn() -> Refused:
    return Refused("no_features", "every feature is missing; an event needs at least one value")


def _natural_order(name: str) -> tuple[str, str]:
    """x2 comes before x10, so that an array's columns are in the model's order and need no copy."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(8), name), name


def _full(reason: str, limit: str, name: str, mistake: str) -> NoReturn:
    raise Refused(
        reason,
        f"a model holds at most {limit}, so there is no room for {values.shown(name)}; "
        f"check that this is not {mistake} sent as a name",
    )
