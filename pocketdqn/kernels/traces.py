"""Sarsa's weight update and trace decay, fused into one pass that skips all-zero cache lines."""

from pocketdqn.kernels import Array, kernel
from pocketdqn.kernels.simd import CACHE_LINE, get_nonzero_mask, load, store, zero_where_less

FLUSH_THRESHOLD = 1e-6  # smaller traces are set to 0


@kernel
def apply_and_decay_traces(weights: Array, scales: Array, traces: Array, decay: float) -> None:
    """weights += scales @ traces, then traces *= decay. `traces` is non-negative, of shape (envs, *weights.shape)."""
    flat_weights = weights.reshape(-1)
    tail_start = weights.size // CACHE_LINE * CACHE_LINE
    for env_index, scale in enumerate(scales):
        trace = traces[env_index].reshape(-1)
        for index in range(0, tail_start, CACHE_LINE):
            vector = load(trace, index, CACHE_LINE)
            if get_nonzero_mask(vector):
                store(flat_weights, index, load(flat_weights, index, CACHE_LINE) + scale * vector)
                store(trace, index, zero_where_less(decay * vector, vector, FLUSH_THRESHOLD))
        flat_weights[tail_start:] += scale * trace[tail_start:]
        trace[tail_start:] *= decay
