"""How kernels are compiled: without the GIL, and cached on disk wherever that is possible.

Numba's cache does not notice a change in another file, so a kernel calls only kernels of its own
file and reads only that file's constants.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Flags = NDArray[np.bool_]
# An array with a structured dtype, and one element of it.
Records = NDArray[Any]
Record = Any

_F = TypeVar("_F", bound=Callable[..., Any])


def kernel(function: _F, **options: Any) -> _F:
    """Compile `function` on its first call. `options` go to `numba.njit`."""
    compiled = numba.njit(
        function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options
    )
    with suppress(RuntimeError):  # No folder is writable, so each start compiles afresh.
        compiled.enable_caching()
    return cast(_F, compiled)


def loop(function: _F) -> _F:
    """A kernel that allocates nothing, and so need not count references to its arrays.

    The counting is atomic, and can cost more than a short loop's own work.
    """
    return kernel(function, _nrt=False)


def helper(function: _F, **options: Any) -> _F:
    """A `loop` that only kernels call. It is cached with them, and needs no Python entry point."""
    compiled = numba.njit(
        function,
        error_model="numpy",
        no_cfunc_wrapper=True,
        no_cpython_wrapper=True,
        _nrt=False,
        **options,
    )
    return cast(_F, compiled)


def inlined(function: _F) -> _F:
    """A `helper` so short that passing its arrays would cost more than its work."""
    return helper(function, forceinline=True)


def vectorised(function: _F) -> _F:
    """A `helper` whose sums may be reordered to use vector instructions. NaN keeps its meaning."""
    return helper(function, fastmath={"reassoc", "contract", "nsz"})
