"""How the parts of a model's state hand over their arrays, and take them back from a file.

A checksum shows only that a file is as it was written. Kernels check no bounds, so each part must
also show that every index is in bounds, and every number where the arithmetic stays finite.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamnb.errors import ModelFileError
from streamnb.model.limits import MAX_MAGNITUDE, MAX_WEIGHT

Arrays = dict[str, NDArray[Any]]
# One range for every element, or one for each named field.
Ranges = tuple[float, float] | Mapping[str, tuple[float, float]]

MOST_EVENTS = 2**53
VALUE = (-2 * MAX_MAGNITUDE, 2 * MAX_MAGNITUDE)
FENCES = (-1e3 * MAX_MAGNITUDE, 1e3 * MAX_MAGNITUDE)  # Knots may lie far beyond the values.
COUNT = (0.0, MAX_WEIGHT * MOST_EVENTS)
_Fields = TypeVar("_Fields", bound=NamedTuple)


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


class Part(Protocol):
    def arrays(self) -> Arrays:
        """All that it remembers, cut to what is in use, so that equal states give equal files."""

    def restore(self, reader: "ArrayReader") -> None:
        """Take those arrays back and check them. The parts before it are already restored."""

    def forget(self, feature: int) -> None:
        """Drop all that it knows of one feature, whose values are about to change meaning."""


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
