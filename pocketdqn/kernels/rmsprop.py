"""The RMSProp update, fused into one pass over memory."""

import functools
from collections.abc import Callable

import numpy as np

from pocketdqn.kernels import Array, specialize_kernel
from pocketdqn.kernels.simd import CACHE_LINE, get_nonzero_mask, load, prefetch, sqrt, store, zero_where_less

VECTOR_WIDTH = 32
PREFETCH_DISTANCE = 512  # in floats; the hidden layer exceeds the cache
FLUSH_THRESHOLD = np.float32(1e-30)  # smaller averages become 0 before they decay to denormals, which are slow


def rmsprop_step(weights: Array, *arguments: Array | float) -> None:
    """Update flat arrays in place, by the rule of `learning.optimizer.RMSProp`. `arguments` are `apply_rmsprop`'s."""
    _build_kernel(1 if len(weights) % VECTOR_WIDTH else VECTOR_WIDTH)(weights, *arguments)


@functools.cache
def _build_kernel(width: int) -> Callable[..., None]:
    @specialize_kernel(width)
    def apply_rmsprop(
        weights: Array,
        gradients: Array,
        square_avgs: Array,
        grad_avgs: Array,  # empty unless centered
        learning_rate: float,
        decay: float,
        epsilon: float,
        bias_correction: float,
    ) -> None:
        for index in range(0, len(weights), width):
            for line in range(index + PREFETCH_DISTANCE, index + PREFETCH_DISTANCE + width, CACHE_LINE):
                prefetch(gradients, line)
                prefetch(square_avgs, line)
            gradient = load(gradients, index, width)
            square_avg = load(square_avgs, index, width)
            if not get_nonzero_mask(gradient) | get_nonzero_mask(square_avg):  # for example, weights of a dead ReLU
                continue
            square_avg = decay * square_avg + (1 - decay) * gradient * gradient
            store(square_avgs, index, zero_where_less(square_avg, square_avg, FLUSH_THRESHOLD))
            variance = bias_correction * square_avg
            if len(grad_avgs):
                grad_avg = decay * load(grad_avgs, index, width) + (1 - decay) * gradient
                store(grad_avgs, index, zero_where_less(grad_avg, grad_avg * grad_avg, FLUSH_THRESHOLD))
                variance = variance - grad_avg * grad_avg
                variance = zero_where_less(variance, variance, 0)
            if get_nonzero_mask(gradient):  # most of the hidden layer's inputs are 0 in the whole batch
                for line in range(index + PREFETCH_DISTANCE, index + PREFETCH_DISTANCE + width, CACHE_LINE):
                    prefetch(weights, line)
                store(weights, index, load(weights, index, width) - learning_rate * gradient / sqrt(epsilon + variance))

    return apply_rmsprop
