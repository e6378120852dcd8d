"""How kernels are compiled: without the GIL, and cached on disk wherever that is possible.

A kernel may call helpers and read constants of any file. Numba's own cache would not notice a
change in another file, so here an entry is named by all that the kernel's code refers to.
"""

import hashlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Flags = NDArray[np.bool_]
Reals = NDArray[Any]  # In single or double precision.
# An array with a structured dtype, and one element of it.
Structured = NDArray[Any]
Record = Any

_F = TypeVar("_F", bound=Callable[..., Any])
_OPTIONS: dict[Any, object] = {}  # By function: how it is compiled.


class _Cache(FunctionCache):  # type: ignore[misc]
    is_first = True

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba calls this before it compiles, by when every name that the kernel uses exists."""
        function = self._py_func
        setting = sys.implementation.cache_tag, numba.config.BOUNDSCHECK
        # Each signature has its own file, since processes that add to one at once can mix them up.
        key = self._index_key(signature, context.codegen())
        parts = repr([*setting, key, *_ingredients(function, set())])
        name = f"{function.__name__}-{hashlib.sha256(parts.encode()).hexdigest()[:20]}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, source_stamp=None)
        found = None
        # Numba's own method would first import all of its compiler, a fifth of a command's start.
        rtsys.initialize(context)
        # An ImportError means that the entry names a file from which its code has since moved.
        with suppress(ImportError), self._guard_against_spurious_io_errors():
            found = self._load_overload(signature, context)
        if _Cache.is_first and found is None:
            logging.getLogger("streamnb.kernels").info(
                "compiling for this processor, which is done once"
            )
        _Cache.is_first = False
        return found

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return repr([*map(_described, signature)]), codegen.magic_tuple()


def _described(kind: Any) -> object:
    """A type's name, and those of a named tuple's fields, whose order the name does not show."""
    if isinstance(kind, numba.types.BaseNamedTuple):
        return kind.instance_class, kind.fields, [*map(_described, kind.types)]
    return str(kind)


def _ingredients(value: Any, seen: set[Any], scope: Any = None) -> Iterator[object]:
    """All that decides the machine code of `value`: bytecode, options, callees and constants."""
    if isinstance(value, CodeType):
        yield value.co_code, value.co_names
        for constant in value.co_consts:
            yield from _ingredients(constant, seen, scope)
        named = [scope[name] for name in value.co_names if name in scope]
        ours = [m for m in named if isinstance(m, ModuleType) and "streamnb" in m.__name__]
        named += [vars(module).get(name) for module in ours for name in value.co_names]
        for each in named:
            yield from _ingredients(each, seen)
    elif isinstance(value, FunctionType):
        if value not in seen and value in _OPTIONS:
            seen.add(value)
            yield value.__defaults__, _OPTIONS[value]
            yield from _ingredients(value.__code__, seen, value.__globals__)
            for cell in value.__closure__ or ():
                yield from _ingredients(cell.cell_contents, seen)
        elif value not in _OPTIONS:  # An intrinsic, which any code of its file may help to build.
            yield hashlib.sha256(Path(value.__code__.co_filename).read_bytes()).digest()
    elif hasattr(value, "__wrapped__"):  # A kernel, a helper or an intrinsic.
        yield from _ingredients(value.__wrapped__, seen)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, type | ModuleType):
        yield value.__name__, getattr(value, "_fields", None)
    else:
        yield value


def _compiled(function: Any, **options: Any) -> Any:
    _OPTIONS[function] = [(k, sorted(v) if isinstance(v, set) else v) for k, v in options.items()]
    return numba.njit(function, error_model="numpy", no_cfunc_wrapper=True, **options)


def kernel(function: _F, **options: Any) -> _F:
    """Compile `function` on its first call. `options` go to `numba.njit`."""
    compiled = _compiled(function, nogil=True, **options)
    with suppress(RuntimeError):  # No folder is writable, so each start compiles afresh.
        compiled._cache = _Cache(function)
    return cast(_F, compiled)


def loop(function: _F) -> _F:
    """A kernel that allocates nothing, and so need not count references to its arrays.

    The counting is atomic, and can cost more than a short loop's own work.
    """
    return kernel(function, _nrt=False)


def monomorphic(function: _F) -> _F:
    """A `loop` whose arguments always have the same types, which only the first call looks at.

    Looking takes longer than the work on one event. Where bounds are checked, so is each call.
    """
    compiled: Any = loop(function)
    entry = None

    def call(*arguments: Any) -> Any:
        nonlocal entry
        if entry and not numba.config.BOUNDSCHECK:
            return entry(*arguments)
        result = compiled(*arguments)
        first, *others = compiled.signatures
        if others:
            raise TypeError(f"{function.__name__} was called with {first} and then with {others}")
        entry = compiled.get_overload(first)
        return result

    return cast(_F, call)


def helper(function: _F, **options: Any) -> _F:
    """A `loop` that only kernels call. It is cached with them, and needs no Python entry point."""
    return cast(_F, _compiled(function, no_cpython_wrapper=True, _nrt=False, **options))


def inlined(function: _F) -> _F:
    """A `helper` so short that passing its arrays would cost more than its work."""
    return helper(function, forceinline=True)


def vectorised(function: _F) -> _F:
    """A `helper` whose sums may be reordered to use vector instructions. NaN keeps its meaning."""
    return helper(function, fastmath={"reassoc", "contract", "nsz"})
