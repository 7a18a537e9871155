"""The forward and backward pass of relu(convolution), over a plan's unique windows.

Each unique (input, tap) product is computed once, by one small matrix product per tap. `features` has the shape
(inputs, depth), and `weights` (depth, taps, outputs).
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from pocketdqn.kernels import Array, kernel, simd, specialize_kernel, unsigned
from pocketdqn.kernels.aligned import allocate_zeros
from pocketdqn.kernels.simd import add_to, load, store
from pocketdqn.kernels.windows import Taps

type Gradients = tuple[Array, Array, Array]  # of the weights, the bias and the previous layer's pre-activations

BLOCK_WINDOWS = 96  # at a time, where repeats are not shared
MAX_UNIQUE_FRACTION = 0.55  # of the products; above it, sharing the others costs more than computing them
TILE_ROWS = 6
TILE_WIDTH = simd.REGISTER_FLOATS // 8  # a tile's accumulators take three quarters of the registers


def forward(features: Array, taps: Taps, weights: Array, bias: Array, relu: bool) -> Array:
    """Return the activations, of shape (windows, outputs)."""
    return _build_forward_kernel(math.gcd(len(bias), TILE_WIDTH))(features, *taps, weights, bias, relu)


def backward(features: Array, taps: Taps, weights: Array, gradient: Array, propagate: bool) -> Gradients:
    """Backpropagate `gradient`, that of this layer's pre-activations. The input gradient is 0 unless `propagate`."""
    run_kernel = _build_backward_kernel(math.gcd(gradient.shape[1], TILE_WIDTH), math.gcd(len(weights), TILE_WIDTH))
    return run_kernel(features, *taps, weights, gradient, propagate)


@kernel
def apply_bias(result: Array, bias: Array, relu: bool, width: int) -> None:
    """Add `bias` to each row in place, and apply any ReLU. `width` must be a constant."""
    for output in range(0, len(bias), width):
        for index in range(output, result.size, len(bias)):
            total = load(result, index, width) + load(bias, output, width)
            store(result, index, simd.zero_where_less(total, total, 0) if relu else total)


@kernel
def sum_rows(rows: Array, width: int) -> Array:
    """Return rows.sum(axis=0). `width` must be a constant."""
    total = allocate_zeros((rows.shape[1],))
    for column in range(0, len(total), width):
        for index in range(column, rows.size, len(total)):
            add_to(total, column, load(rows, index, width))
    return total


@kernel
def _add_product(
    result: Array, targets: Array, left: Array, rows: Array, terms: Array, right: Array, width: int
) -> None:
    """result[targets[i]] += sum_g sum_k left[rows[g, i] + terms[k]] * right[g, k]. `width` must be a constant."""
    column_count = right.shape[-1]
    last = rows.shape[1] - 1
    for column in range(0, column_count, width):
        for i in range(0, last + 1, TILE_ROWS):
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = simd.zeros(width)
            for g in range(len(rows)):
                row0, row1, row2 = rows[g, i], rows[g, min(i + 1, last)], rows[g, min(i + 2, last)]
                row3, row4, row5 = rows[g, min(i + 3, last)], rows[g, min(i + 4, last)], rows[g, min(i + 5, last)]
                for k in range(len(terms)):
                    term = terms[k]
                    vector = load(right, (g * len(terms) + k) * column_count + column, width)
                    sum0 = sum0 + left[row0 + term] * vector
                    sum1 = sum1 + left[row1 + term] * vector
                    sum2 = sum2 + left[row2 + term] * vector
                    sum3 = sum3 + left[row3 + term] * vector
                    sum4 = sum4 + left[row4 + term] * vector
                    sum5 = sum5 + left[row5 + term] * vector
            add_to(result, np.intp(targets[i]) * column_count + column, sum0)
            if i + 1 <= last:
                add_to(result, np.intp(targets[i + 1]) * column_count + column, sum1)
            if i + 2 <= last:
                add_to(result, np.intp(targets[i + 2]) * column_count + column, sum2)
            if i + 3 <= last:
                add_to(result, np.intp(targets[i + 3]) * column_count + column, sum3)
            if i + 4 <= last:
                add_to(result, np.intp(targets[i + 4]) * column_count + column, sum4)
            if i + 5 <= last:
                add_to(result, np.intp(targets[i + 5]) * column_count + column, sum5)


@kernel
def _scale_indices(indices: Array, stride: int) -> Array:
    """Return indices * stride, as one row."""
    offsets = np.empty((1, len(indices)), unsigned)
    for i in range(len(indices)):
        offsets[0, i] = indices[i] * stride
    return offsets


@kernel
def _gather_rows(inputs: Array, slots: Array, start: int, depth: int) -> Array:
    """Return the offset of each tap's input, for a block of windows from `start`."""
    offsets = np.empty((len(slots), min(BLOCK_WINDOWS, slots.shape[1] - start)), unsigned)
    for tap in range(len(slots)):
        for i in range(offsets.shape[1]):
            offsets[tap, i] = inputs[tap, slots[tap, unsigned(start + i)]] * depth
    return offsets


@kernel
def _make_range(length: int) -> Array:
    indices = np.empty(length, np.uint32)
    for i in range(length):
        indices[i] = i
    return indices


@functools.cache
def _build_forward_kernel(width: int) -> Callable[..., Array]:
    @specialize_kernel(width)
    def run_forward(
        features: Array, inputs: Array, counts: Array, slots: Array, weights: Array, bias: Array, relu: bool
    ) -> Array:
        depth, tap_count, output_count = weights.shape
        window_count = slots.shape[1]
        indices = _make_range(max(window_count, depth))
        channels = _scale_indices(indices[:depth], 1)
        result = allocate_zeros((window_count, output_count))
        packed = allocate_zeros((tap_count, depth, output_count))  # contiguous by tap, which avoids conflict misses
        for tap, channel in np.ndindex(tap_count, depth):
            for output in range(0, output_count, width):
                vector = load(weights, (channel * tap_count + tap) * output_count + output, width)
                store(packed, (tap * depth + channel) * output_count + output, vector)
        if counts.sum() > MAX_UNIQUE_FRACTION * slots.size:
            for start in range(0, window_count, BLOCK_WINDOWS):
                rows = _gather_rows(inputs, slots, start, depth)
                _add_product(result, indices[start:], features.reshape(-1), rows, channels[0], packed, width)
        else:
            products = allocate_zeros((counts.max(), output_count))
            for tap, slot_count in enumerate(counts):
                for index in range(0, slot_count * output_count, width):
                    store(products, index, simd.zeros(width))
                rows = _scale_indices(inputs[tap, :slot_count], depth)
                _add_product(products, indices, features.reshape(-1), rows, channels[0], packed[tap : tap + 1], width)
                for output in range(0, output_count, width):
                    for window in range(window_count):
                        product = load(products, slots[tap, window] * output_count + output, width)
                        add_to(result, window * output_count + output, product)
        apply_bias(result, bias, relu, width)
        return result

    return run_forward


@functools.cache
def _build_backward_kernel(width: int, input_width: int) -> Callable[..., Gradients]:
    @specialize_kernel(width, input_width)
    def run_backward(
        features: Array, inputs: Array, counts: Array, slots: Array, weights: Array, gradient: Array, propagate: bool
    ) -> Gradients:
        depth, tap_count, output_count = weights.shape
        window_count = slots.shape[1]
        indices = _make_range(max(window_count, depth, output_count))
        channels = _scale_indices(indices[:depth], 1)
        outputs = _scale_indices(indices[:output_count], 1)
        input_gradient = allocate_zeros(features.shape)
        weight_gradient = allocate_zeros((depth * tap_count, output_count))
        weight_rows = np.empty(depth, np.uint32)
        sums = allocate_zeros((counts.max(), output_count))  # `gradient`, summed by slot
        transposed = allocate_zeros((output_count, depth))
        for tap, slot_count in enumerate(counts):
            for index in range(0, slot_count * output_count, width):
                store(sums, index, simd.zeros(width))
            for output in range(0, output_count, width):
                for window in range(window_count):
                    vector = load(gradient, window * output_count + output, width)
                    add_to(sums, slots[tap, window] * output_count + output, vector)
            for channel in range(depth):
                weight_rows[channel] = channel * tap_count + tap
            rows = _scale_indices(inputs[tap, :slot_count], depth)
            _add_product(weight_gradient, weight_rows, features.reshape(-1), channels, rows[0], sums, width)
            if propagate:
                for channel in range(depth):
                    for output in range(output_count):
                        transposed[output, channel] = weights[channel, tap, output]
                rows = _scale_indices(indices[:slot_count], output_count)
                _add_product(input_gradient, inputs[tap], sums.reshape(-1), rows, outputs[0], transposed, input_width)
        for row in range(len(features) if propagate else 0):  # the previous ReLU's derivative
            for channel in range(depth):
                input_gradient[row, channel] = input_gradient[row, channel] if features[row, channel] != 0 else 0
        return weight_gradient, sum_rows(gradient, width), input_gradient

    return run_backward
