"""Deduplicate the convolution windows of a batch, so that each layer computes every unique window once.

Each unique square cell of pixels gets an id. A window is then a list of ids, one per tap (kernel offset), and each
unique list gets an id for the next layer. Hash collisions are resolved by comparing the full contents.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pocketdqn.kernels import Array, kernel, specialize_kernel, unsigned
from pocketdqn.kernels.simd import are_identical, load, store

WORD_PIXELS = 4  # pixels are compared as uint32 words
HASH_MULTIPLIERS = np.random.default_rng(0).integers(2**64, size=64, dtype=np.uint64)


class Window(NamedTuple):
    """A convolution's kernel size and strides."""

    rows: int
    columns: int
    down: int  # vertical stride
    across: int  # horizontal stride

    def get_cell_size(self) -> int:
        """Return the side of the cells that tile a first layer's windows: one word if possible."""
        size = math.gcd(*self)
        return size if size % WORD_PIXELS else WORD_PIXELS


class Taps(NamedTuple):
    """One layer's input indices: tap t of window w reads input `inputs[t, slots[t, w]]`."""

    inputs: Array  # (taps, windows); row t starts with its counts[t] unique inputs, and the rest is uninitialized
    counts: Array  # (taps,)
    slots: Array  # (taps, windows)


class Plan(NamedTuple):
    cells: Array  # (unique cells, pixels per cell)
    layers: list[Taps]
    grids: list[Array]  # per convolution, the (batch, height, width) ids of its windows


def plan(states: Array, convolutions: tuple[Window, ...], has_linear: bool) -> Plan:
    """Return the plan that applies `convolutions`, and then any linear layer, to the uint8 `states`."""
    stack_size = states.shape[1]
    size = convolutions[0].get_cell_size()
    word_count = math.ceil(size / WORD_PIXELS)  # per row of a cell
    grid, stacked_cells = deduplicate_windows(_pack_words(states, size, word_count), size, word_count, size, word_count)
    # A single frame's cells have far more duplicates than stacks of cells do.
    cell_ids, cells = deduplicate_rows(stacked_cells.reshape(-1, size * word_count))
    layers: list[Taps] = []
    grids = []
    for window in convolutions:
        grid, windows = deduplicate_windows(grid, *(window if layers else (length // size for length in window)))
        if not layers:
            windows = cell_ids.reshape(-1, stack_size).take(windows, axis=0).reshape(len(windows), -1)
        layers.append(Taps(*group_by_tap(windows)))
        grids.append(grid[:, 0])
    if has_linear:
        layers.append(Taps(*group_by_tap(grid.reshape(len(grid), -1))))
    pixels = cells.view(np.uint8).reshape(len(cells), size, -1)[:, :, :size]
    return Plan(pixels.reshape(len(cells), -1), layers, grids)


def _pack_words(states: Array, size: int, word_count: int) -> Array:
    """Return `states` as uint32, with each run of `size` pixels padded to `word_count` words."""
    if size != WORD_PIXELS or states.shape[3] % size:
        padded_rows = _pad_runs(states.reshape(-1, states.shape[3]), size, word_count * WORD_PIXELS)
        states = padded_rows.reshape(*states.shape[:3], -1)
    return states.view(np.uint32)


@kernel
def _pad_runs(rows: Array, size: int, padded_size: int) -> Array:
    run_count = rows.shape[1] // size
    result = np.zeros((len(rows), run_count * padded_size), np.uint8)
    for row in range(len(rows)):
        for offset in range(size):
            for run in range(run_count):
                result[row, unsigned(run * padded_size + offset)] = rows[row, unsigned(run * size + offset)]
    return result


def deduplicate_windows(grid: Array, rows: int, columns: int, y_stride: int, x_stride: int) -> tuple[Array, Array]:
    """Return a grid with the id of each window of `grid` (batch, depth, height, width), and the contents by id."""
    batch_size, depth, height, width = grid.shape
    corners, offsets = _compute_offsets(depth, height, width, Window(rows, columns, y_stride, x_stride))
    samples = grid.reshape(batch_size, -1)
    changed = _find_changed_windows(grid.reshape(batch_size, depth, -1), corners.ravel(), rows, columns, width)
    changed_ids, windows = _build_deduplication_kernel(len(offsets))(samples.ravel(), changed[0], offsets)
    return _expand_ids(changed_ids, changed[1], batch_size, corners.size).reshape(-1, 1, *corners.shape), windows


def deduplicate_rows(rows: Array) -> tuple[Array, Array]:
    """Return the id of each row, and the contents by id."""
    size = rows.shape[1]
    starts = np.arange(0, rows.size, size, dtype=np.uint32)
    return _build_deduplication_kernel(size)(rows.ravel(), starts, np.arange(size, dtype=np.uint32))


@functools.cache
def _compute_offsets(depth: int, height: int, width: int, window: Window) -> tuple[Array, Array]:
    """Return the flat index in a sample of each window's top left corner, and of each element of the first window."""
    indices = np.arange(depth * height * width, dtype=np.uint32).reshape(depth, height, width)
    corners = indices[0, : height - window.rows + 1 : window.down, : width - window.columns + 1 : window.across]
    return corners.copy(), indices[:, : window.rows, : window.columns].flatten()


@kernel
def _find_changed_windows(grid: Array, corners: Array, rows: int, columns: int, width: int) -> tuple[Array, Array]:
    """List sample 0's windows and those that differ from them, by corner in the flat `grid` and by flat window index.

    Most windows equal sample 0's at the same position, which is cheaper to test than to hash.
    """
    batch_size, depth, area = grid.shape
    starts = np.empty(batch_size * len(corners), np.uint32)
    indices = np.empty(batch_size * len(corners), np.uint32)
    differs = np.empty(area, np.uint32)  # nonzero where the sample differs from sample 0
    row_differs = np.empty(area, np.uint32)  # the same for each run of `columns` elements
    window_differs = np.empty(area, np.uint32)  # and for each window
    count = unsigned(0)
    for b in range(batch_size):
        for n in range(area):
            differs[n] = row_differs[n] = 0
            window_differs[n] = b == 0
        for channel in range(depth):
            for n in range(area):
                differs[n] |= grid[b, channel, n] ^ grid[0, channel, n]
        for x in range(columns):
            for n in range(area - x):
                row_differs[unsigned(n)] |= differs[unsigned(n + x)]
        for shift in range(0, rows * width, width):
            for n in range(area - shift):
                window_differs[unsigned(n)] |= row_differs[unsigned(n + shift)]
        for position in range(len(corners)):
            starts[count] = b * depth * area + corners[position]
            indices[count] = b * len(corners) + position
            count += unsigned(window_differs[corners[position]] != 0)
    return starts[:count], indices[:count]


@functools.cache
def _build_deduplication_kernel(size: int) -> Callable[..., tuple[Array, Array]]:
    @specialize_kernel(size)
    def deduplicate(values: Array, starts: Array, offsets: Array) -> tuple[Array, Array]:
        """Return the id of each list `values[start + offsets]`, and the lists by id."""
        lists = np.empty(len(starts) * size, np.uint32)
        ids = np.empty(len(starts), np.uint32)  # each list's hash bucket, until it has its id
        hash_bits = int(np.log2(len(starts))) + 2
        for index in range(len(starts)):
            digest = np.uint64(0)
            for n in range(size):
                value = values[starts[index] + offsets[n]]
                lists[unsigned(index * size + n)] = value
                digest += value * HASH_MULTIPLIERS[n % len(HASH_MULTIPLIERS)]
            ids[index] = digest >> np.uint64(64 - hash_bits)
        table = np.zeros(1 << hash_bits, np.uint32)  # a hash table with linear probing: id + 1, or 0 if empty
        unique_count = 0  # the unique lists are moved to the front
        for index in range(len(starts)):
            bucket = unsigned(ids[index])
            contents = load(lists, index * size, size)
            while table[bucket] and not are_identical(contents, load(lists, (table[bucket] - 1) * size, size)):
                bucket = (bucket + unsigned(1)) & unsigned(len(table) - 1)
            if not table[bucket]:
                store(lists, unique_count * size, contents)
                unique_count += 1
                table[bucket] = unique_count
            ids[index] = table[bucket] - 1
        return ids, lists[: unique_count * size].reshape(unique_count, size)

    return deduplicate


@kernel
def _expand_ids(changed_ids: Array, indices: Array, batch_size: int, window_count: int) -> Array:
    ids = np.empty(batch_size * window_count, np.uint32)
    for base in range(0, len(ids), window_count):
        for position in range(window_count):
            ids[unsigned(base + position)] = changed_ids[position]
    for n in range(len(indices)):
        ids[indices[n]] = changed_ids[n]
    return ids


@kernel
def group_by_tap(windows: Array) -> tuple[Array, Array, Array]:
    """Return the fields of `Taps` for an array of input ids with the shape (windows, taps)."""
    window_count, tap_count = windows.shape
    inputs = np.empty((tap_count, window_count), np.uint32)
    slots = np.empty((tap_count, window_count), np.uint32)
    counts = np.empty(tap_count, np.int64)
    last_index = np.full(windows.max() + 1, -1, np.int64)  # per input id, its latest tap * window_count + slot
    for tap in range(tap_count):
        slot_count = 0
        base = tap * window_count
        for window in range(window_count):
            input_id = windows[window, tap]
            is_new = last_index[input_id] < base
            slot = slot_count if is_new else last_index[input_id] - base
            last_index[input_id] = base + slot
            inputs[tap, unsigned(slot)] = input_id
            slots[tap, window] = slot
            slot_count += is_new
        counts[tap] = slot_count
    return inputs, counts, slots
