"""The .snb format.

    8 bytes   MAGIC
    4 bytes   the format's version, little-endian
    4 bytes   CRC-32 of the rest
    the rest  one Zstandard frame of MessagePack: a `Document`

Each part of the state lists its own arrays, which are stored as little-endian bytes. Their shapes
are not stored: they follow from the names and counts, and must fit.
"""

import struct
import zlib

import msgspec
import zstandard

from streamnb.errors import ModelFileError, Refused
from streamnb.model.densities.registry import FAMILIES
from streamnb.model.file.arrays import Reader, damaged, require
from streamnb.model.input import values
from streamnb.model.input.feature import Feature
from streamnb.model.input.vocabulary import Vocabulary
from streamnb.model.limits import MAX_CLASSES, MAX_FEATURES, MAX_MODEL_BYTES
from streamnb.model.options import Options
from streamnb.model.state import State

MAGIC = b"STREAMNB"
VERSION = 2
_HEADER = struct.Struct("<8sII")


class Document(msgspec.Struct, forbid_unknown_fields=True):
    options: Options
    events: int
    classes: list[str]
    features: list[Feature]
    spellings: list[tuple[float, str]]
    arrays: dict[str, memoryview]
    adaptive: bool = False  # Format 1 makes no allowance for spikes and long tails.


def dump(state: State) -> bytes:
    vocabulary, statistics = state.vocabulary, state.statistics
    arrays = {name: array for part in state.parts for name, array in part.arrays().items()}
    return seal(
        Document(
            statistics.options,
            statistics.events,
            list(vocabulary.classes),
            vocabulary.features,
            list(state.spellings_in_use().items()),
            {name: memoryview(array.tobytes()) for name, array in arrays.items()},
            adaptive=statistics.adaptive,
        )
    )


def seal(document: Document) -> bytes:
    body = zstandard.compress(msgspec.msgpack.encode(document), level=1)
    return _HEADER.pack(MAGIC, VERSION, zlib.crc32(body)) + body


def unseal(data: bytes) -> Document:
    if len(data) < _HEADER.size or bytes(data[: len(MAGIC)]) != MAGIC:
        raise ModelFileError("this is not a streamnb model; `streamnb train` makes one")
    _, version, checksum = _HEADER.unpack_from(data)
    if version > VERSION:
        raise ModelFileError(
            f"this model has format version {version}, and this streamnb reads up to version "
            f"{VERSION}; upgrade streamnb"
        )
    body = memoryview(data)[_HEADER.size :]
    require(version > 0 and zlib.crc32(body) == checksum, "its checksum does not match")
    try:
        require(0 <= zstandard.frame_content_size(body) <= MAX_MODEL_BYTES, "it is too large")
        document = msgspec.msgpack.decode(zstandard.decompress(body), type=Document)
    except (zstandard.ZstdError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(ascii(str(error))) from None
    return _from_format_1(document) if version == 1 else document


def _from_format_1(document: Document) -> Document:
    """Turn off what format 1 lacks, so that the model gives the posteriors that it gave."""
    document.options = msgspec.structs.replace(document.options, interactions=False)
    return document


def parse(data: bytes) -> State:
    document = unseal(data)
    state = State(document.options)
    vocabulary, statistics = state.vocabulary, state.statistics
    _check_names(document, vocabulary)
    vocabulary.classes = {name: number for number, name in enumerate(document.classes)}
    for feature in document.features:
        vocabulary.put(feature._replace(declared=feature.name in (document.options.features or ())))
    state.spellings = dict(document.spellings)
    statistics.events = document.events
    statistics.adaptive &= document.adaptive
    statistics.admit(vocabulary.features, len(vocabulary.classes))
    for part in state.parts:
        part.restore(Reader(document.arrays, _HEADER.unpack_from(data)[1]))
    require(not document.arrays, "it has arrays that belong to no model")
    if _HEADER.unpack_from(data)[1] == 1:
        _keep_spellings(state)
    return state


def _keep_spellings(state: State) -> None:
    """In format 1, "True", 1 and "null" were each a category of its own, and true no number."""
    statistics = state.statistics
    for feature, cells in zip(list(state.vocabulary.features), statistics.index, strict=True):
        cells = cells[cells >= 0]
        if feature.family == "categorical":
            codes = statistics.reservoir.sample(cells).values.tolist()
            held = {state.spellings.get(code, "") for code in codes}
            aliases = {}
            for text in sorted(held - {""}):
                if (usual := values.category("", text, declared=feature.declared)) != text:
                    aliases[text] = text
                    if usual and usual not in held:
                        aliases.setdefault(usual, text)
            state.vocabulary.put(feature._replace(aliases=aliases or None))
        else:
            ends = {*statistics.moments["low"][cells], *statistics.moments["high"][cells]}
            state.vocabulary.put(feature._replace(binary=ends <= {0.0, 1.0}, counts_time=True))


def _check_names(document: Document, empty: Vocabulary) -> None:
    classes, names = document.classes, [feature.name for feature in document.features]
    require(
        len(classes) <= MAX_CLASSES
        and len(names) <= MAX_FEATURES
        and len(classes) * len(names) <= empty.max_pairs,
        "it has more classes or features than a model may",
    )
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
