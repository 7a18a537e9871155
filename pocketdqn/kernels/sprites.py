"""Per-pixel statistics and sprite detection on pairs of grey screens."""

import numpy as np

from pocketdqn.kernels import kernel

MIN_SPRITE_PIXELS = 6


@kernel
def count_levels(screens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For (steps, height, width) screens, count per (y, x, level) the steps that show it and the runs of them."""
    step_count, height, width = screens.shape
    occupancy = np.zeros((height, width, 256), np.int32)
    run_counts = np.zeros((height, width, 256), np.int32)
    for y in range(height):
        for step in range(step_count):
            for x in range(width):
                level = screens[step, y, x]
                occupancy[y, x, level] += 1
                if step == 0 or screens[step - 1, y, x] != level:
                    run_counts[y, x, level] += 1
    return occupancy, run_counts


@kernel
def locate_sprite(screens: np.ndarray, level: int, mask: np.ndarray) -> np.ndarray:
    """Return the (y, x) quartiles, shaped (3, 2), of the masked pixels at `level`; NaN if there are too few.

    The later of the two `screens` is used, unless the sprite flickers off in it.
    """
    height, width = mask.shape
    target = np.uint8(level)
    quartiles = np.full((3, 2), np.nan)
    for index in (1, 0):
        row_counts = np.zeros(height, np.int32)
        column_counts = np.zeros(width, np.int32)
        for y in range(height):
            total = np.int32(0)
            for x in range(width):
                hit = np.int32((screens[index, y, x] == target) & mask[y, x])
                column_counts[x] += hit
                total += hit
            row_counts[y] = total
        pixel_count = row_counts.sum()
        if pixel_count >= MIN_SPRITE_PIXELS:
            for quartile in range(3):
                rank = (quartile + 1) * pixel_count / 4
                quartiles[quartile, 0] = (np.cumsum(row_counts) < rank).sum()
                quartiles[quartile, 1] = (np.cumsum(column_counts) < rank).sum()
            break
    return quartiles


@kernel
def merge_screens(screens: np.ndarray, static: np.ndarray, faded: np.ndarray) -> np.ndarray:
    """Per pixel, return the later screen's level that differs from `static`, or else `faded`, on both screens."""
    merged = np.empty_like(screens)
    for y in range(static.shape[0]):
        for x in range(static.shape[1]):
            previous, latest, static_level, faded_level = screens[0, y, x], screens[1, y, x], static[y, x], faded[y, x]
            level = previous if latest == static_level else latest
            merged[0, y, x] = merged[1, y, x] = faded_level if level == static_level else level
    return merged
