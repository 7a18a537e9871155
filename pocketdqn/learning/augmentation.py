"""Random shifts of sampled states (Kostrikov et al. 2021, DrQ)."""

from typing import Any

import numpy as np

from pocketdqn.config.groups import Config
from pocketdqn.envs.wrappers import OVERLAY_ROWS


def shift_batch(batch: Any, config: Config) -> Any:
    """Return a TransitionBatch with shifted states. Its indices seed the shifts, so any thread may call this."""
    rng = np.random.default_rng([config.seed, *batch.indices.step_indices, *batch.indices.env_indices])
    has_overlay = config.observation.show_action or config.observation.follow == "auto"
    arguments = config.replay.random_shift, OVERLAY_ROWS if has_overlay else 0, rng
    states = shift_randomly(batch.states, *arguments)
    return batch._replace(states=states, next_states=shift_randomly(batch.next_states, *arguments))


def shift_randomly(states: np.ndarray, max_pixels: int, fixed_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Pad each state with its edge pixels, and crop it at a random offset. The top `fixed_rows` do not move."""
    moving = states[:, :, fixed_rows:]
    padded = np.pad(moving, [(0, 0), (0, 0), (max_pixels, max_pixels), (max_pixels, max_pixels)], mode="edge")
    crops = np.lib.stride_tricks.sliding_window_view(padded, moving.shape[2:], axis=(2, 3))
    rows, columns = rng.integers(2 * max_pixels + 1, size=(2, len(states)))
    return np.concatenate([states[:, :, :fixed_rows], crops[np.arange(len(states)), :, rows, columns]], axis=2)
