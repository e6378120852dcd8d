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

_F = TypeVar("_F", bound=Callable[..., Any])


def kernel(function: _F, **options: Any) -> _F:
    """Compile `function` on its first call. `options` go to `numba.njit`."""
    compiled = numba.njit(function, nogil=True, error_model="numpy", **options)
    with suppress(RuntimeError):  # No folder is writable, so each start compiles afresh.
        compiled.enable_caching()
    return cast(_F, compiled)
