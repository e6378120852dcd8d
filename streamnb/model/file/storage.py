"""The .snb format.

    8 bytes   MAGIC
    4 bytes   the format's version, little-endian
    4 bytes   CRC-32 of the rest
    the rest  one Zstandard frame of MessagePack: a `Document`

Arrays are little-endian bytes, cut to what is in use, so equal states give equal files. Their
shapes are not stored: they follow from the names and counts, and must fit. Kernels check no
bounds, so `integrity` vouches for every index before a loaded state is used.
"""

import struct
import zlib
from typing import Any

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from streamnb.errors import ModelFileError
from streamnb.model.densities import reservoir
from streamnb.model.densities.statistics import Statistics
from streamnb.model.file import integrity
from streamnb.model.file.integrity import require
from streamnb.model.limits import MAX_CLASSES, MAX_MODEL_BYTES, MAX_SUPPORT
from streamnb.model.options import Family, Options
from streamnb.model.state import State
from streamnb.model.weights.calibration import Calibration
from streamnb.model.weights.descent import CHANNELS, Frozen, ReplayBuffer, Weights

MAGIC = b"STREAMNB"
VERSION = 1
_HEADER = struct.Struct("<8sII")

Arrays = dict[str, NDArray[Any]]


class Document(msgspec.Struct, forbid_unknown_fields=True):
    options: Options
    events: int
    classes: list[str]
    features: list[tuple[str, Family]]
    spellings: list[tuple[float, str]]
    arrays: dict[str, memoryview]


def dump(state: State) -> bytes:
    vocabulary, statistics, calibration = state.parts()
    features, classes = len(vocabulary.features), len(vocabulary.classes)
    arrays = _statistics_arrays(statistics, features, classes)
    if calibration and statistics.events:
        arrays |= _calibration_arrays(calibration, statistics, features, classes)
    return seal(
        Document(
            statistics.options,
            statistics.events,
            list(vocabulary.classes),
            [(feature.name, feature.family) for feature in vocabulary.features],
            list(state.spellings_in_use().items()),
            {name: memoryview(array.tobytes()) for name, array in arrays.items()},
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
        return msgspec.msgpack.decode(zstandard.decompress(body), type=Document)
    except (zstandard.ZstdError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise integrity.damaged(ascii(str(error))) from None


def parse(data: bytes) -> State:
    document = unseal(data)
    state = State(document.options)
    vocabulary, statistics, calibration = state.parts()
    integrity.check_names(vocabulary, document.options, document.classes, document.features)
    vocabulary.classes = {name: number for number, name in enumerate(document.classes)}
    for name, family in document.features:
        vocabulary.add_feature(name, family)
    state.spellings = dict(document.spellings)
    statistics.events = document.events
    statistics.admit(vocabulary.features, len(vocabulary.classes))

    reader = _Reader(document.arrays)
    _read_statistics(reader, statistics)
    integrity.check_statistics(statistics)
    if calibration and statistics.events:
        _read_calibration(reader, calibration, statistics)
        integrity.check_calibration(calibration, statistics)
    require(not document.arrays, "it has arrays that belong to no model")
    return state


class _Reader:
    def __init__(self, arrays: dict[str, memoryview]) -> None:
        self._arrays = arrays

    def take(self, name: str, like: NDArray[Any], *shape: int) -> NDArray[Any]:
        """The array `name`, of the type of `like`. Without a shape it may have any length."""
        try:
            flat = np.frombuffer(bytearray(self._arrays.pop(name)), like.dtype)
            require(min(shape, default=0) >= 0, f"the array {name} has no possible size")
            return flat.reshape(shape or -1)
        except (KeyError, ValueError):
            raise integrity.damaged(f"the array {name} is missing or has the wrong size") from None


def _statistics_arrays(statistics: Statistics, features: int, classes: int) -> Arrays:
    cells = statistics.cells
    blocks = statistics.blocks[:cells].copy()
    sample = (
        reservoir.sample(blocks, statistics.pool, stored=True) if blocks["size"].any() else None
    )
    blocks["start"] = 0
    index = statistics.index[:features, :classes].ravel()
    pairs = np.empty(cells, np.int64)
    pairs[index[index >= 0]] = np.flatnonzero(index >= 0)
    return {
        "tallies": statistics.tallies[:classes],
        "pairs": pairs,
        "moments": statistics.moments[:cells],
        "components": statistics.components[:cells],
        "blocks": blocks,
        "support": sample.values if sample else np.zeros(0),
        "support_weights": sample.weights if sample else np.zeros(0),
    }


def _read_statistics(reader: _Reader, statistics: Statistics) -> None:
    index = statistics.index
    statistics.tallies = reader.take("tallies", statistics.tallies, index.shape[1])
    pairs = reader.take("pairs", index)
    require(integrity.within(pairs, 0, index.size - 1), "a cell has no feature or class")
    statistics.cells = cells = len(pairs)
    index.ravel()[pairs] = np.arange(cells)
    require((index >= 0).sum() == cells, "two cells have the same feature and class")
    statistics.moments = reader.take("moments", statistics.moments, cells)
    slots = statistics.components.shape[1]
    statistics.components = reader.take("components", statistics.components, cells, slots)

    statistics.blocks = blocks = reader.take("blocks", statistics.blocks, cells)
    integrity.check_blocks(blocks, statistics.families.support[pairs // max(index.shape[1], 1)])
    sizes, granted = blocks["size"], int(blocks["capacity"].sum())
    blocks["start"] = np.cumsum(blocks["capacity"]) - blocks["capacity"]
    values = reader.take("support", statistics.pool.values, sizes.sum())
    weights = reader.take("support_weights", statistics.pool.weights, sizes.sum())
    integrity.check_support(sizes, values, weights)
    places = np.arange(len(values)) + np.repeat(blocks["start"] - (np.cumsum(sizes) - sizes), sizes)
    marks = np.array([granted, MAX_SUPPORT - granted])
    statistics.pool = pool = reservoir.Pool(np.zeros(granted), np.zeros(granted), marks)
    pool.values[places], pool.weights[places] = values, weights


def _calibration_arrays(
    calibration: Calibration, statistics: Statistics, features: int, classes: int
) -> Arrays:
    weights, memory = calibration.weights, calibration.memory
    rows = min(statistics.events, calibration.slots)
    filled = np.arange(memory.values.shape[1]) < memory.lengths[:rows, None]
    return {
        "progress": calibration.progress,
        "weights.shared": weights.shared[:features],
        "weights.own": weights.own[: statistics.cells],
        "weights.bias": weights.bias[:classes],
        "memory.classes": memory.classes[:rows],
        "memory.weights": memory.weights[:rows],
        "memory.lengths": memory.lengths[:rows],
        "memory.features": memory.features[:rows][filled],
        "memory.values": memory.values[:rows][filled],
    } | {f"frozen.{name}": array for name, array in calibration.frozen._asdict().items()}


def _read_calibration(reader: _Reader, calibration: Calibration, statistics: Statistics) -> None:
    take = reader.take
    features, classes = statistics.index.shape
    calibration.progress = take("progress", calibration.progress, 1)
    weights, memory, frozen = calibration.weights, calibration.memory, calibration.frozen
    calibration.weights = Weights(
        take("weights.shared", weights.shared, features, CHANNELS),
        take("weights.own", weights.own, statistics.cells, CHANNELS),
        take("weights.bias", weights.bias, classes),
    )

    rows = min(statistics.events, calibration.slots)
    memory.classes[:rows] = take("memory.classes", memory.classes, rows)
    memory.weights[:rows] = take("memory.weights", memory.weights, rows)
    memory.lengths[:rows] = lengths = take("memory.lengths", memory.lengths, rows)
    require(integrity.within(lengths, 1, features), "a remembered event has too many features")
    filled = np.arange(lengths.max()) < lengths[:, None]
    calibration.memory = memory = ReplayBuffer(
        *memory[:3], np.zeros(filled.shape, np.int16), np.zeros(filled.shape)
    )
    memory.features[filled] = take("memory.features", memory.features, lengths.sum())
    memory.values[filled] = take("memory.values", memory.values, lengths.sum())

    active = take("frozen.classes", frozen.classes)
    categorical = take("frozen.categorical", frozen.categorical)
    knots = take("frozen.knots", frozen.knots)
    calibration.frozen = Frozen(
        active,
        take("frozen.log_prior", frozen.log_prior, len(active)),
        take("frozen.optimism", frozen.optimism, len(active), CHANNELS),
        take("frozen.patience", frozen.patience, MAX_CLASSES),
        take("frozen.starts", frozen.starts, len(categorical) + 1),
        categorical,
        take("frozen.initial", frozen.initial, len(categorical), CHANNELS),
        take("frozen.cells", frozen.cells, len(categorical), len(active)),
        knots,
        take("frozen.evidence", frozen.evidence, len(knots), len(active), CHANNELS),
    )
