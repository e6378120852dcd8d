"""Where the id, label and weight are in a user's own late label."""

from functools import lru_cache

from streamnb.errors import Refused
from streamnb.events.documents import Parse, check_unicode, parse_json
from streamnb.events.ids import id_text
from streamnb.events.mapping import FieldMap, Mapper, checked_id, find, key_id, parse_path
from streamnb.model.input import values


class LabelMapper:
    def __init__(self, mapping: FieldMap) -> None:
        fields = mapping.labels
        self._id = None if fields.id_from_key else parse_path(fields.id)
        self._label, self._weight = parse_path(fields.label), parse_path(fields.weight)
        self._constant = fields.constant
        self._alias = Mapper(mapping).alias
        self._known_name = lru_cache(maxsize=256, typed=True)(self._name)

    def label(
        self, document: object, key: bytes | None, parse: Parse = parse_json
    ) -> tuple[str, str, float | None]:
        """The event's id, the class and the weight, if there is one."""
        if not isinstance(document, dict):
            raise Refused("bad_shape", f"a label must be an object, got {values.shown(document)}")
        id_ = key_id(key, parse) if self._id is None else checked_id(find(document, self._id))
        label = find(document, self._label) if self._constant is None else self._constant
        name = self._known_name(label) if isinstance(label, str | int) else self._name(label)
        weight = find(document, self._weight)
        check_unicode(document, id_)
        return id_text(id_), name, None if weight is None else values.weight(weight)

    def _name(self, label: object) -> str:
        return values.label(self._alias(label))


NATIVE_LABELS = LabelMapper(FieldMap())
