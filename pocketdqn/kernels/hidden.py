"""The forward and backward pass of the hidden layer, as a convolution whose single window covers its whole input.

Each unique (input, tap) product is computed once, and zero channels (most of a ReLU's output) are skipped. `features`
has the shape (inputs, depth), and `weights` (depth, taps, outputs). The weights exceed the cache and are prefetched.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from pocketdqn.kernels import Array, simd, specialize_kernel, unsigned
from pocketdqn.kernels.aligned import allocate_empty, allocate_zeros
from pocketdqn.kernels.convolution import Gradients, apply_bias, sum_rows
from pocketdqn.kernels.simd import CACHE_LINE, MASK_WIDTH, get_nonzero_mask, load, pop_lowest_bit, prefetch, store
from pocketdqn.kernels.windows import Taps

FORWARD_WIDTH = simd.REGISTER_FLOATS // 2
BACKWARD_WIDTH = max(64, simd.REGISTER_FLOATS // 4)
L1_FLOATS = 8192  # a block of packed weights must fit in the L1 cache
BLOCK_SIZE = 32  # inputs per block of the backward pass: one bit each in a uint32 mask, and all within the L1 cache


def forward(features: Array, taps: Taps, weights: Array, bias: Array, relu: bool) -> Array:
    """Return the activations, of shape (windows, outputs)."""
    max_width = FORWARD_WIDTH if len(weights) * FORWARD_WIDTH <= L1_FLOATS else BACKWARD_WIDTH
    run_kernel = _build_forward_kernel(math.gcd(len(bias), max_width), math.gcd(len(weights), MASK_WIDTH))
    return run_kernel(features, *taps, weights, bias, relu)


def backward(features: Array, taps: Taps, weights: Array, gradient: Array, propagate: bool) -> Gradients:
    """Backpropagate `gradient`, that of this layer's pre-activations. The input gradient is 0 unless `propagate`."""
    run_kernel = _build_backward_kernel(math.gcd(gradient.shape[1], BACKWARD_WIDTH))
    return run_kernel(features, *taps, weights, gradient, propagate)


@functools.cache
def _build_forward_kernel(width: int, mask_width: int) -> Callable[..., Array]:
    """The kernel computes `width` outputs per SIMD vector, and tests `mask_width` channels at once for zeros."""

    @specialize_kernel(width, mask_width)
    def run_forward(
        features: Array, inputs: Array, counts: Array, slots: Array, weights: Array, bias: Array, relu: bool
    ) -> Array:
        depth, tap_count, output_count = weights.shape
        window_count = slots.shape[1]
        result = allocate_zeros((window_count, output_count))
        products = allocate_empty(window_count * width)
        packed = allocate_empty(depth * width)  # a contiguous copy of a tap's weights avoids cache conflict misses
        channels = np.empty(depth, np.intp)  # the active channels: nonzero in at least one of the tap's inputs
        for tap, slot_count in enumerate(counts):
            active_count = 0
            for base in range(0, depth, mask_width):
                mask = np.uint64(0)
                for slot in range(slot_count):
                    mask |= get_nonzero_mask(load(features, inputs[tap, slot] * depth + base, mask_width))
                while mask:
                    bit, mask = pop_lowest_bit(mask)
                    channels[active_count] = base + np.intp(bit)
                    active_count += 1
            prefetch_count = -(-active_count // slot_count)  # channels per slot
            for output in range(0, output_count, width):
                for channel in channels[:active_count]:
                    offset = (channel * tap_count + tap) * output_count + output
                    store(packed, channel * width, load(weights, offset, width))
                for slot in range(slot_count):
                    for i in range(slot * prefetch_count, min(active_count, (slot + 1) * prefetch_count)):
                        for line in range(0, width, CACHE_LINE):
                            prefetch(weights, (channels[i] * tap_count + tap) * output_count + output + width + line)
                    row = inputs[tap, slot]
                    total = simd.zeros(width)
                    for base in range(0, depth, mask_width):
                        mask = get_nonzero_mask(load(features, row * depth + base, mask_width))
                        while mask:
                            bit, mask = pop_lowest_bit(mask)
                            column = unsigned(base) + bit
                            total = total + features[row, column] * load(packed, np.intp(column) * width, width)
                    store(products, slot * width, total)
                for window in range(window_count):
                    index = window * output_count + output
                    simd.add_to(result, index, load(products, slots[tap, window] * width, width))
        apply_bias(result, bias, relu, width)
        return result

    return run_forward


@functools.cache
def _build_backward_kernel(width: int) -> Callable[..., Gradients]:
    @specialize_kernel(width)
    def run_backward(
        features: Array, inputs: Array, counts: Array, slots: Array, weights: Array, gradient: Array, propagate: bool
    ) -> Gradients:
        depth, tap_count, output_count = weights.shape
        window_count = slots.shape[1]
        input_gradient = allocate_zeros(features.shape)  # stays 0 for zero inputs, which applies the ReLU's derivative
        weight_gradient = allocate_empty(weights.size).reshape(weights.shape)
        sums = allocate_empty(window_count * output_count)  # `gradient` summed by slot: (outputs / width, slots, width)
        block_features = allocate_zeros((BLOCK_SIZE, depth))
        block_gradient = allocate_zeros((BLOCK_SIZE, depth))
        masks = np.empty(depth, np.uint32)  # per channel, bit i is set if the block's input i is nonzero
        channels = np.empty(depth, np.intp)  # the active channels: those with a nonzero mask
        for tap, slot_count in enumerate(counts):
            for index in range(0, output_count * slot_count, width):
                store(sums, index, simd.zeros(width))
            for window in range(window_count):
                for output in range(0, output_count, width):
                    index = output * slot_count + slots[tap, window] * width
                    simd.add_to(sums, index, load(gradient, window * output_count + output, width))
            for start in range(0, slot_count, BLOCK_SIZE):
                block_length = min(BLOCK_SIZE, slot_count - start)
                masks[:] = 0
                for i in range(block_length):
                    row = inputs[tap, start + i]
                    for channel in range(depth):
                        block_features[i, channel] = features[row, channel]
                        block_gradient[i, channel] = 0
                        masks[channel] |= np.uint32(1 << i) if features[row, channel] != 0 else np.uint32(0)
                active_count = 0
                for channel in range(depth):
                    if masks[channel]:
                        channels[active_count] = channel
                        active_count += 1
                    elif not start:
                        weight_gradient[channel, tap] = 0
                for output in range(0, output_count, width):
                    for channel in channels[:active_count]:
                        index = (channel * tap_count + tap) * output_count + output
                        mask = np.uint64(masks[channel])
                        total = load(weight_gradient, index, width) if start else simd.zeros(width)
                        if not start:
                            for line in range(0, width, CACHE_LINE):
                                prefetch(weight_gradient, index + width + line)
                                prefetch(weights, index + width + line)
                        weight = load(weights, index, width)
                        while mask:
                            bit, mask = pop_lowest_bit(mask)
                            slot_gradient = load(sums, output * slot_count + (start + np.intp(bit)) * width, width)
                            total = total + block_features[bit, unsigned(channel)] * slot_gradient
                            if propagate:
                                block_gradient[bit, unsigned(channel)] += simd.dot(weight, slot_gradient)
                        store(weight_gradient, index, total)
                for i in range(block_length if propagate else 0):
                    row = inputs[tap, start + i]
                    for channel in range(depth):
                        input_gradient[row, channel] += block_gradient[i, channel]
        return weight_gradient, sum_rows(gradient, width), input_gradient

    return run_backward
