"""The .snb format: a container whose body is one Zstandard frame of MessagePack, a `Document`.

Each part of the state lists its own `arrays`, cut to what is in use, so that equal states give
equal files. They are stored as little-endian bytes, and their shapes follow from the names and
counts. A checksum shows only that a file is as it was written, and kernels check no bounds. So a
part's `restore` must show that every index is in bounds, and that the arithmetic stays finite.
"""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from streamnb.container import Container
from streamnb.errors import ModelFileError, Refused
from streamnb.model.densities.registry import FAMILIES
from streamnb.model.input import values
from streamnb.model.input.feature import Feature
from streamnb.model.input.vocabulary import Vocabulary
from streamnb.model.limits import MAX_CLASSES, MAX_FEATURES, MAX_MODEL_BYTES
from streamnb.model.options import Options
from streamnb.model.replacements import Tally

Arrays = dict[str, NDArray[Any]]
# One range for every element, or one for each named field.
Ranges = tuple[float, float] | Mapping[str, tuple[float, float]]

_Fields = TypeVar("_Fields", bound=NamedTuple)

CONTAINER = Container(b"STREAMNB", 3, "model", first_checked=3)


class Stored:
    """Annotates a named tuple's field with its array's type, axes and range.

    An axis is a length, or a name for one. Making, saving and checking follow from this.
    """

    def __init__(self, dtype: Any, *axes: int | str, within: Ranges | None = None) -> None:
        self.dtype, self.axes, self.within = dtype, axes, within

    def shape(self, sizes: Mapping[str, int]) -> list[int]:
        return [sizes.get(axis, 0) if isinstance(axis, str) else axis for axis in self.axes]


def floats(*names: str) -> np.dtype[Any]:
    """The type of a record with these fields."""
    return np.dtype([(name, "<f8") for name in names])


def _declared(kind: type[Any]) -> dict[str, Stored]:
    return {name: hint.__metadata__[0] for name, hint in kind.__annotations__.items()}


def blank(kind: type[_Fields], **sizes: int) -> _Fields:
    """Arrays of zeros. An axis that is not given is empty."""
    return kind._make(np.zeros(each.shape(sizes), each.dtype) for each in _declared(kind).values())


def named(prefix: str, fields: NamedTuple) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in fields._asdict().items()}


class ArrayReader:
    def __init__(self, arrays: dict[str, memoryview]) -> None:
        self.unread = arrays

    def take(
        self, name: str, dtype: Any, *shape: int, within: Ranges | None = None
    ) -> NDArray[Any]:
        """The array `name`. Without a shape it may have any length."""
        try:
            flat = np.frombuffer(bytearray(self.unread.pop(name)), dtype)
            require(min(shape, default=0) >= 0, f"the array {name} has no possible size")
            array = flat.reshape(shape or -1)
        except (KeyError, ValueError):
            raise damaged(f"the array {name} is missing or has the wrong size") from None
        require_within(name, array, within or {})
        return array

    def read(self, kind: type[_Fields], prefix: str, **sizes: int) -> _Fields:
        """What `named` gave. An axis that is not given is as long as the first array along it."""
        arrays = []
        for name, each in _declared(kind).items():
            is_open = isinstance(axis := each.axes[0], str) and axis not in sizes
            shape = () if is_open else each.shape(sizes)
            arrays.append(self.take(f"{prefix}.{name}", each.dtype, *shape, within=each.within))
            sizes |= {str(axis): len(arrays[-1])}
        return kind._make(arrays)


def damaged(fault: str) -> ModelFileError:
    return ModelFileError(f"the model is damaged: {fault}; restore a copy, or train it again")


def require(condition: object, fault: str) -> None:
    if not condition:
        raise damaged(fault)


def require_within(name: str, array: NDArray[Any], ranges: Ranges) -> None:
    """NaN is within no range."""
    if isinstance(ranges, Mapping):
        for field, bounds in ranges.items():
            require_within(f"{name}.{field}", array[field], bounds)
    elif array.size:
        require(ranges[0] <= array.min() and array.max() <= ranges[1], f"{name} is out of range")


def grown(array: NDArray[Any], *shape: int, fill: int = 0) -> NDArray[Any]:
    """`array`, or a roomier copy if its first axes are shorter than `shape`.

    The room beyond what is in use never shows in a result or a saved model.
    """
    axes = list(zip(array.shape, shape, strict=False))
    if all(have >= need for have, need in axes):
        return array
    sizes = [have if have >= need else max(need, have + have // 2) for have, need in axes]
    roomier = np.zeros((*sizes, *array.shape[len(shape) :]), array.dtype)
    if fill:
        roomier.fill(fill)
    roomier[tuple(map(slice, array.shape))] = array
    return roomier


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
    shelved: list[str] = []
    replacements: list[tuple[tuple[str, str], Tally]] = []

    def put(self, arrays: Arrays) -> None:
        self.arrays |= {name: memoryview(array.tobytes()) for name, array in arrays.items()}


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
