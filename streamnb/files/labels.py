"""A file's labels. Those that are probably not meant as classes of their own get a warning."""

import unicodedata
from collections.abc import Iterator

from streamnb.events.mapping import FieldMap, Mapper
from streamnb.files.names import listed
from streamnb.model.input import values
from streamnb.model.limits import MAX_CLASSES


class Labels:
    def __init__(self, mapping: FieldMap) -> None:
        self._alias = Mapper(mapping).alias
        self._seen: dict[str, None] = {}

    def read(self, cell: object, respelled: object) -> str:
        """An alias may be for the cell as it was written, or as the file's rules spell it."""
        aliased = self._alias(cell)
        label = values.label(self._alias(respelled) if aliased is cell else aliased)
        if len(self._seen) < MAX_CLASSES:
            self._seen[label] = None
        return label

    def doubts(self) -> Iterator[str]:
        alike: dict[str, list[str]] = {}
        for label in self._seen:
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            alike.setdefault(" ".join(plain.split()), []).append(label)
            if values.is_missing(label) or label == "NA":
                yield f"the label {label!r} is read as a class, not as missing"
        for labels in alike.values():
            if len(labels) > 1:
                yield f"{listed(labels)} are different classes; [mapping.aliases] can merge them"
