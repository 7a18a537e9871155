"""The inner loops, compiled by numba. The tests have a reference implementation of each."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

type Array = np.ndarray
unsigned = np.uintp  # for indices: numba adds a negative-index check to every signed one

SOURCE_FILES = sorted(Path(__file__).parent.glob("[!.]*.py"))
SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, SOURCE_FILES))).hexdigest()[:8]


def kernel(function: Callable[..., Any], sizes: tuple[int, ...] = ()) -> Any:
    """Compile `function` on its first call, without the GIL, and cache the machine code on disk."""
    # numba's cache key has only the name and the function's own file: add the closure's sizes and the inlined files.
    function.__qualname__ = "_".join([function.__name__, *map(str, sizes), SOURCE_DIGEST])
    jit = functools.partial(numba.njit, function, nogil=True, error_model="numpy")
    try:
        return jit(cache=True)
    except RuntimeError:  # no cache directory is writable
        return jit()


def specialize_kernel(*sizes: int) -> Callable[[Callable[..., Any]], Any]:
    """Return the `kernel` decorator for a closure that is compiled once per value of `sizes`."""
    return functools.partial(kernel, sizes=sizes)
