"""The classes and features that a model knows, and the limits on admitting more.

Both are numbered in order of arrival, features of one event by name, so a number never depends on
batch boundaries or key order. Nothing is ever removed.
"""

import copy
import re
from collections.abc import Mapping
from typing import NoReturn, Self

from msgspec import json

from streamnb.errors import Refused
from streamnb.model.input import values
from streamnb.model.input.encoding import Feature, Spellings
from streamnb.model.limits import MAX_CLASS_BYTES, MAX_CLASSES, MAX_FEATURES, MAX_PAIRS
from streamnb.model.options import Family, Options


class Vocabulary:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._declared = options.features or {}
        self.classes = {name: number for number, name in enumerate(options.declared_classes)}
        self.features: list[Feature] = []
        self.numbers: dict[str, int] = {}
        # A pair's size is mostly its mixture, which holds two spare components.
        self.max_pairs = MAX_PAIRS * 8 // max(8, options.components + 2)

    def add_feature(self, name: str, family: Family) -> None:
        self.numbers[name] = len(self.features)
        self.features.append(Feature(name, family, name in self._declared))

    def redeclare(self, options: Options) -> None:
        """Follow changed options, which name no new class unless nothing is learned yet."""
        self._options, self._declared = options, options.features or {}
        for name in options.declared_classes:
            self.classes.setdefault(name, len(self.classes))
        for name in self._declared.keys() & self.numbers.keys():
            self.features[self.numbers[name]] = Feature(name, self._declared[name], True)

    def copy(self) -> Self:
        """One to try a batch on, which may yet be refused."""
        twin = copy.copy(self)
        twin.classes, twin.numbers = dict(self.classes), dict(self.numbers)
        twin.features = list(self.features)
        return twin

    def is_new(self, name: str, value: object) -> bool:
        """Whether this value would introduce a feature."""
        if name in self.numbers:
            return False
        if isinstance(value, str) and self._declared.get(name) == "categorical":
            return bool(value.strip())
        return not values.is_missing(value)

    def admit(
        self, event: Mapping[str, object], label: str, weight: float, spellings: Spellings
    ) -> tuple[list[int], list[float]]:
        """The event's features, ascending, and their codes. Unless refused, its names are added."""
        numbers, new = self.numbers, []
        if label not in self.classes or not event.keys() <= numbers.keys():
            names = [name for name, value in event.items() if self.is_new(name, value)]
            self._check_room(label, names)
            ordered = sorted(map(values.feature_name, names), key=_natural_order)
            new = [self._new_feature(name, event[name]) for name in ordered]
        known = sorted([numbers[name] for name in event if name in numbers])
        features = [*map(self.features.__getitem__, known), *new]
        codes = [feature.code(event[feature.name], spellings) for feature in features]
        if weight == 0:
            return [], []
        if all(code != code for code in codes):
            raise nothing_to_learn()
        self.classes.setdefault(label, len(self.classes))
        for feature in new:
            known.append(len(self.features))
            self.add_feature(feature.name, feature.family)
        return known, codes

    def _new_feature(self, name: str, value: object) -> Feature:
        found: Family = self._options.density if values.is_numeric(value) else "categorical"
        return Feature(name, self._declared.get(name, found), name in self._declared)

    def _check_room(self, label: str, names: list[str]) -> None:
        classes = len(self.classes) + (label not in self.classes)
        features = len(self.features) + len(names)
        if label not in self.classes and self._options.declared_classes:
            raise Refused(
                "unknown_class",
                f"the label must be one of the declared classes "
                f"{values.shown(list(self.classes))}, got {values.shown(label)}",
            )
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
