"""Where the id, label, weight and features are in a user's own event.

The native shape is only the default mapping, so there is one way to read an event.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
from msgspec import Struct, field, json
from msgspec.structs import force_setattr

from streamnb.errors import Refused, SettingsError
from streamnb.events.connect import is_envelope
from streamnb.events.documents import Parse, check_unicode, parse_json
from streamnb.model.input import values

Path = tuple[str | int, ...]


class FirstOf(tuple[Any, ...]):
    """Stands where a path does, for several paths of which the first that is present counts."""


Id = str | int | float

FLAT = "."
_SEQUENCES = list, tuple, np.ndarray
_STEP = re.compile(r"((?:\\.|[^.\[\\])+)((?:\[[0-9]+\])*)")


class LabelMap(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[mapping.labels]` table: the shape of the late labels that the joiner reads."""

    id: str = "id"
    id_from_key: bool = False
    label: str = "label"
    constant: str | None = None
    weight: str = "weight"


class FieldMap(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[mapping]` table. `features` is a path per feature, or the path of an object of them.

    `named` adds features to such an object's. A feature's path may be a list of alternatives.
    """

    id: str = "id"
    id_from_key: bool = False
    label: str = "label"
    weight: str | None = None
    label_time: str | None = None
    features: str | dict[str, str | tuple[str, ...]] = "features"
    named: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    aliases: dict[str, str] = field(default_factory=dict)
    passthrough: dict[str, str] = field(default_factory=dict)
    labels: LabelMap = LabelMap()

    def __post_init__(self) -> None:
        for name in (name for name, paths in self.paths.items() if not paths):
            raise SettingsError(f"mapping: feature {values.shown(name)} needs at least one path")
        if self.label_time and self.label_time not in self.ignore:  # It would give the label away.
            force_setattr(self, "ignore", (*self.ignore, self.label_time))

    @property
    def paths(self) -> dict[str, tuple[str, ...]]:
        """The features that are named, each with its paths in the order of trying."""
        listed = self.named if isinstance(self.features, str) else self.features | self.named
        return {name: (it,) if isinstance(it, str) else it for name, it in listed.items()}

    @property
    def label_time_path(self) -> str:
        """A column's name that is no path, such as `known [UTC]`, stands for itself."""
        name = self.label_time or FLAT
        return escaped(name) if _STEP.sub("", name).strip(".") else name

    @property
    def weight_path(self) -> str | None:
        """Outside the native shape, a field called `weight` is more likely a measurement."""
        return self.weight or ("weight" if self.features == "features" else None)


class Event(Struct, gc=False):
    """One event with its parts found. The model applies the value rules to them."""

    id: Id | None
    features: Mapping[str, object]
    label: object
    weight: object
    fields: dict[str, object] | None


@lru_cache(1024)
def parse_path(text: str) -> Path:
    r"""The steps of a dotted path. A backslash makes the next character part of the name.

    >>> parse_path("items[0].price"), parse_path("items.0.price"), parse_path(r"geo\.ip")
    (('items', 0, 'price'), ('items', 0, 'price'), ('geo.ip',))
    """
    if text == FLAT:
        return ()
    steps = list(_STEP.finditer(text))
    if not steps or ".".join(step[0] for step in steps) != text:
        raise SettingsError(
            f"mapping: {text!r} is not a path; write one like 'payment.items[0].price'"
        )
    path: list[str | int] = []
    for name, indexes in (step.groups() for step in steps):
        is_index = re.fullmatch(r"0|[1-9][0-9]*", name)
        path.append(int(name) if is_index else re.sub(r"\\(.)", r"\1", name))
        path.extend(int(index) for index in re.findall(r"[0-9]+", indexes))
    return tuple(path)


def escaped(name: str) -> str:
    """The path of the member `name`, whatever characters it has."""
    return re.sub(r"[.\[\\]", r"\\\g<0>", name)


def find(node: Any, path: Path) -> Any:
    """What is at `path`, or None where the event has nothing there."""
    if isinstance(path, FirstOf):
        found = (find(node, each) for each in path)
        return next((it for it in found if it is not None and not _is_nan(it)), None)
    for step in path:
        if isinstance(node, dict):
            node = node.get(str(step))
        elif isinstance(step, int) and isinstance(node, _SEQUENCES) and step < len(node):
            node = node[step]
        else:
            return None
    return node


class Mapper:
    """A `FieldMap` ready to apply to decoded documents."""

    def __init__(self, fields: FieldMap) -> None:
        self.is_native = fields == FieldMap()
        self.id = None if fields.id_from_key else parse_path(fields.id)
        self.passthrough = {name: parse_path(path) for name, path in fields.passthrough.items()}
        self.label = parse_path(fields.label)
        self.weight = parse_path(fields.weight_path or FLAT) or None
        self._aliases = {values.label(name): alias for name, alias in fields.aliases.items()}
        paths = {name: [*map(parse_path, each)] for name, each in fields.paths.items()}
        self.listed: dict[str, Path] = {
            name: FirstOf(each) if each[1:] else each[0] for name, each in paths.items()
        }
        # The object whose members are features, apart from those that are read as something else.
        self.holder = parse_path(fields.features) if isinstance(fields.features, str) else None
        depth = len(self.holder or ())
        others = fields.id, fields.label, fields.weight_path or FLAT, fields.label_time_path
        self._not_features = frozenset(fields.ignore) | {
            str(path[depth])
            for path in chain(*paths.values(), map(parse_path, others))
            if len(path) > depth and path[:depth] == self.holder
        }

    def feature_path(self, name: str) -> Path | None:
        """Where feature `name` is read from, if this mapping supplies it."""
        if self.holder is None or name in self.listed:
            return self.listed.get(name)
        return None if name in self._not_features else (*self.holder, name)

    def event(self, document: object, key: bytes | None = None, parse: Parse = parse_json) -> Event:
        """`parse` reads a key that was written with a schema."""
        if not isinstance(document, dict):
            raise Refused("bad_shape", f"a record must be an object, got {values.shown(document)}")
        passed = {name: find(document, path) for name, path in self.passthrough.items()}
        weight = find(document, self.weight) if self.weight else None
        event = Event(
            id=key_id(key, parse) if self.id is None else checked_id(find(document, self.id)),
            features=self._features(document),
            label=self.alias(find(document, self.label)),
            weight=None if _is_nan(weight) else weight,
            fields=passed or None,
        )
        check_unicode(document, event)
        return event

    def alias(self, label: object) -> object:
        """The class that `label` stands for. A bad one is kept, since only learning refuses it."""
        if self._aliases and label is not None:
            with suppress(Refused):
                return self._aliases.get(values.label(label), label)
        return label

    def _features(self, document: dict[str, object]) -> Mapping[str, object]:
        listed = {name: find(document, path) for name, path in self.listed.items()}
        if self.holder is None:
            return listed
        features = find(document, self.holder)
        if not isinstance(features, dict):
            raise Refused(
                "bad_shape",
                f"the event must have an object at {'.'.join(map(str, self.holder))!r}, got "
                f"{values.shown(features)} in an event with the keys {values.shown(list(document))}"
                "; for events of another shape, set [mapping]",
            )
        if not self._not_features.isdisjoint(features):
            features = {name: it for name, it in features.items() if name not in self._not_features}
        return features | listed if listed else features


NATIVE = Mapper(FieldMap())


def key_id(key: bytes | None, parse: Parse = parse_json) -> str | None:
    """The id that a record's key spells. A serialised key of one field stands for that field.

    >>> key_id(b"1001"), key_id(b'{"id":1001}'), key_id(b'{"shop": "a", "n": 7}')
    ('1001', '1001', '{"shop":"a","n":7}')
    """
    if not key:
        return None
    try:
        if key[0] == 0:
            return _serialised_id(parse(key))
        if key[0] in b'{"':
            with suppress(Refused):  # It only looked like JSON.
                return _serialised_id(parse_json(key))
        return key.decode()
    except UnicodeDecodeError:
        raise Refused(
            "bad_id", f"the record's key must be UTF-8 text, got {values.shown(key)}"
        ) from None
    except Refused as why:
        raise Refused(
            "bad_id", f"the record's key, {values.shown(key)}, cannot be read: {why}"
        ) from None


def _serialised_id(key: Any) -> str | None:
    key = key["payload"] if is_envelope(key) else key
    while isinstance(key, dict) and len(key) == 1:
        (key,) = key.values()
    if isinstance(key, float) and key.is_integer():
        key = int(key)
    try:
        spelled = json.encode(key).decode()
    except UnicodeEncodeError:
        raise Refused("bad_id", "it has half of a surrogate pair") from None
    return key if key is None or isinstance(key, str) else spelled


def checked_id(value: object) -> Id | None:
    value = int(value) if isinstance(value, np.integer) else value
    if value is None or (isinstance(value, Id) and not isinstance(value, bool)):
        return None if _is_nan(value) else value
    raise Refused("bad_id", f"the id must be text or a number, got {values.shown(value)}")


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and value != value
