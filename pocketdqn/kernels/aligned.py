"""Cache-line-aligned float32 arrays, so that no SIMD load spans two lines. numba and numpy do not guarantee this."""

import numpy as np

from pocketdqn.kernels import Array, kernel
from pocketdqn.kernels.simd import CACHE_LINE


@kernel
def allocate_empty(size: int) -> Array:
    buffer = np.empty(size + CACHE_LINE, np.float32)
    padding = -(np.intp(buffer.ctypes.data) // 4) % CACHE_LINE
    return buffer[padding : padding + size]


@kernel
def allocate_zeros(shape: tuple[int, ...]) -> Array:
    size = 1
    for length in shape:
        size *= length
    buffer = allocate_empty(size)
    buffer[:] = 0
    return buffer.reshape(shape)
