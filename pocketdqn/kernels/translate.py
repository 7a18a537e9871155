"""Locate the player in a batch of states, and translate the states. Frames are flattened so that loops vectorize."""

import numpy as np

from pocketdqn.kernels import Array, kernel, unsigned


@kernel
def find_player_offsets(states: Array, player_grey: int) -> Array:
    """Return the (y, x) offset of the player's centroid from the center of each newest frame, or 0 without a player.

    A pixel is the player's if it and both horizontal neighbors equal `player_grey`, which excludes a ball.
    """
    batch_size, _, height, width = states.shape
    rows, columns = _compute_coordinates(height, width)
    offsets = np.zeros((batch_size, 2), np.int64)
    grey = np.uint8(player_grey)
    for b in range(batch_size):
        frame = states[b, -1].ravel()
        pixel_count = row_sum = column_sum = np.int32(0)
        for n in range(len(frame) - 2):
            index = unsigned(n + 1)
            is_run = (frame[unsigned(n)] == grey) & (frame[index] == grey) & (frame[unsigned(n + 2)] == grey)
            is_player = np.int16(is_run & (columns[index] > 0) & (columns[index] < np.int16(width - 1)))
            pixel_count = np.int32(pixel_count + is_player)
            row_sum = np.int32(row_sum + is_player * rows[index])
            column_sum = np.int32(column_sum + is_player * columns[index])
        if pixel_count:
            offsets[b, 0] = (row_sum + pixel_count // 2) // pixel_count - height // 2
            offsets[b, 1] = (column_sum + pixel_count // 2) // pixel_count - width // 2
    return offsets


@kernel
def translate(states: Array, offsets: Array, fixed_rows: int, fill: int) -> Array:
    """Return result[y, x] = state[y + dy, x + dx], or `fill` if out of range. The top `fixed_rows` are only copied."""
    batch_size, stack_size, height, width = states.shape
    columns = _compute_coordinates(height, width)[1]
    result = np.empty_like(states)
    for b in range(batch_size):
        dy, dx = offsets[b]
        shift = dy * width + dx
        start = min(height * width, fixed_rows * width + max(0, -shift))
        stop = max(start, height * width - max(0, shift))
        for frame in range(stack_size):
            source = states[b, frame].ravel()
            target = result[b, frame].ravel()
            for n in range(fixed_rows * width):
                target[unsigned(n)] = source[unsigned(n)]
            target[fixed_rows * width : start] = target[stop:] = np.uint8(fill)
            for n in range(stop - start):
                index = unsigned(start + n)
                pixel = source[unsigned(start + shift + n)]
                in_range = (columns[index] >= np.int16(-dx)) & (columns[index] < np.int16(width - dx))
                target[index] = pixel if in_range else np.uint8(fill)
    return result


@kernel
def _compute_coordinates(height: int, width: int) -> tuple[Array, Array]:
    """Return the row and the column of each pixel of a flattened frame."""
    coordinates = np.empty((2, height, width), np.int16)
    for y in range(height):
        coordinates[0, y] = y
        for x in range(width):
            coordinates[1, y, x] = x
    return coordinates[0].ravel(), coordinates[1].ravel()
