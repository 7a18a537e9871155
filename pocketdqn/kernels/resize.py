"""Downsample a greyscale image by area interpolation."""

import functools

import numpy as np

from pocketdqn.kernels import Array, kernel


def resize_area(image: Array, size: int) -> Array:
    """Resize a uint8 `image` from (height, width) to (size, size)."""
    height, width = image.shape
    return _resample(np.ascontiguousarray(image), *_compute_filter(height, size), *_compute_filter(width, size))


@functools.cache
def _compute_filter(input_size: int, size: int) -> tuple[Array, Array]:
    """Return the input indices and weights of each of an axis's `size` output pixels, both of shape (support, size)."""
    edges = np.arange(size + 1) * input_size  # in units of 1 / size input pixels
    support = (-(-edges[1:] // size) - edges[:-1] // size).max()
    indices = edges[:-1] // size + np.arange(support)[:, None]
    overlaps = np.minimum(edges[1:], (indices + 1) * size) - np.maximum(edges[:-1], indices * size)
    return indices.clip(max=input_size - 1).astype(np.uint32), (overlaps.clip(0) / input_size).astype(np.float32)


@kernel
def _resample(image: Array, rows: Array, row_weights: Array, columns: Array, column_weights: Array) -> Array:
    result = np.empty((rows.shape[1], columns.shape[1]), np.uint8)
    row = np.empty(image.shape[1], np.float32)  # resampled vertically only
    previous_row = np.full(image.shape[1], -1, np.float32)
    output_row = np.empty(columns.shape[1], np.float32)
    for y in range(len(result)):
        row[:] = 0
        for k in range(len(rows)):
            input_row = image[rows[k, y]]
            weight = row_weights[k, y]
            for x in range(len(row)):
                row[x] += weight * np.float32(input_row[x])
        difference_count = 0
        for x in range(len(row)):
            difference_count += abs(row[x] - previous_row[x]) > 1e-4
        if difference_count:  # most rows of an Atari screen equal the previous one, and reuse output_row
            output_row[:] = 0.5  # makes the truncation below round to the nearest integer
            for k in range(len(columns)):
                for x in range(len(output_row)):
                    output_row[x] += column_weights[k, x] * row[columns[k, x]]
            row, previous_row = previous_row, row
        for x in range(len(output_row)):
            result[y, x] = np.int32(output_row[x])
    return result
