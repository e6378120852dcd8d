"""The .snb format: a container whose body is one Zstandard frame of MessagePack, a `Document`.

Each part of the state lists its own arrays, which are stored as little-endian bytes. Their shapes
are not stored: they follow from the names and counts, and must fit.
"""

import io
from typing import Any

import msgspec
import zstandard

from streamnb.container import Container
from streamnb.errors import Refused
from streamnb.model.densities.registry import FAMILIES
from streamnb.model.file.arrays import damaged, require
from streamnb.model.input import values
from streamnb.model.input.feature import Feature
from streamnb.model.input.vocabulary import Vocabulary
from streamnb.model.limits import MAX_CLASSES, MAX_FEATURES, MAX_MODEL_BYTES
from streamnb.model.options import Options
from streamnb.model.replacements import Tally

CONTAINER = Container(b"STREAMNB", 3, "model", first_checked=3)


class Document(msgspec.Struct, forbid_unknown_fields=True):
    """A field that an older format lacks has a default, which `migrations` may replace."""

    options: Options
    events: int
    classes: list[str]
    features: list[Feature]
    spellings: list[tuple[float, str]]
    arrays: dict[str, memoryview]
    adaptive: bool = False  # Whether the densities allow for spikes and long tails.
    job: dict[str, Any] | None = None
    origin: str = ""
    dropped: list[str] = []
    replacements: list[tuple[tuple[str, str], Tally]] = []


def seal(document: Document) -> bytes:
    body = zstandard.compress(msgspec.msgpack.encode(document), level=1)
    return b"".join(CONTAINER.seal([body]))


def unseal(data: bytes) -> tuple[Document, int]:
    """The document as it was written, and the version of its format."""
    version = CONTAINER.open(file := io.BytesIO(data))
    body = memoryview(data)[file.tell() :]
    try:
        require(0 <= zstandard.frame_content_size(body) <= MAX_MODEL_BYTES, "it is too large")
        return msgspec.msgpack.decode(zstandard.decompress(body), type=Document), version
    except (zstandard.ZstdError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(ascii(str(error))) from None


def check_names(document: Document, empty: Vocabulary) -> None:
    classes, names = document.classes, [feature.name for feature in document.features]
    fits = len(classes) <= MAX_CLASSES and len(names) <= MAX_FEATURES
    require(fits and len(classes) * len(names) <= empty.max_pairs, "it has too many names")
    try:
        spelled = [*map(values.label, classes), *map(values.feature_name, names)]
    except Refused:
        spelled = None
    require(spelled == classes + names, "a name breaks the value rules")
    require(len({*classes}) == len(classes) and len({*names}) == len(names), "a name is repeated")
    require(not empty.classes or empty.classes.keys() == {*classes}, "a class is not declared")
    declared = document.options.features or {}
    for name, family, _, evidence, *_ in document.features:
        undeclared = family == document.options.density or not FAMILIES[family].numeric
        fits = family == declared[name] and evidence is None if name in declared else undeclared
        require(fits, "a feature's family contradicts the options")
