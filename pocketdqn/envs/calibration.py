"""Measure a game's static background, input gain and controlled sprite from the pixels and actions of random play."""

import contextlib
import functools

import numpy as np

from pocketdqn.config.calibration import Calibration
from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.registry import get_env_family
from pocketdqn.envs.wrappers import STATIC_FREQUENCY
from pocketdqn.kernels.sprites import count_levels, locate_sprite

MAX_HOLD_STEPS = 6  # a held action moves the player further than independent random ones
MAX_EPISODE_STEPS = 600
TARGET_RMS = 100  # of the moving pixels' distance from the background, after the gain
MAX_GAIN = 16
MAX_DWELL_STEPS = 40  # rows whose pixels keep a level for longer hold scores, life counters or bricks
MAX_SPRITE_EXTENT = 36  # interquartile, in pixels
MIN_CONTROL = 0.2  # the R^2 from which an axis counts as controlled


@functools.cache
def calibrate_game(game: str, step_count: int, config: EnvConfig) -> Calibration:
    """Play `step_count` random steps. The seed is fixed, so every run of a game gets the same result."""
    rng = np.random.default_rng(0)
    with contextlib.closing(get_env_family(game).make_env(0, config)) as env:
        held_actions = rng.integers(len(env.action_names), size=step_count)
        actions = held_actions.repeat(rng.integers(1, MAX_HOLD_STEPS + 1, step_count))[:step_count]
        screens = np.empty((step_count, *env.screens.shape), np.uint8)
        env.reset()
        for step, action in enumerate(actions):
            screens[step], _, terminated, truncated, _ = env.step(action)
            if terminated or truncated or env.episode_length >= MAX_EPISODE_STEPS:
                env.reset()
    return analyze_screens(screens, actions)


def analyze_screens(screens: np.ndarray, actions: np.ndarray) -> Calibration:
    """`screens` is (steps, 2, height, width): the last two screens after each of `actions`."""
    occupancy, run_counts = count_levels(screens[:, 1])
    is_static = occupancy >= STATIC_FREQUENCY * len(screens)
    modes = occupancy.argmax(axis=2)
    background = int(np.median(modes))
    static_screen = np.where(is_static.any(axis=2), modes, background).astype(np.uint8)
    moving = np.where(is_static, 0, occupancy)
    mean_square = moving.sum(axis=(0, 1)) @ (np.arange(256) - background) ** 2 / screens[:, 1].size
    gain = round(float(min(MAX_GAIN, TARGET_RMS / np.sqrt(mean_square + 1e-9))), 1)

    best = Calibration(static_screen, gain, 0, np.zeros(modes.shape, bool), [0.0, 0.0], [0.0, 0.0], [False, False])
    best_score = 0.0
    for level in np.flatnonzero(moving.sum(axis=(0, 1)) > len(screens)).tolist():
        mask = ~is_static[:, :, level]
        dwell_steps = moving[:, :, level].sum(axis=1) / np.maximum((run_counts[:, :, level] * mask).sum(axis=1), 1)
        mask &= (dwell_steps < MAX_DWELL_STEPS)[:, None]
        lower, positions, upper = np.stack([locate_sprite(pair, level, mask) for pair in screens], axis=1)
        visible = ~np.isnan(positions[:, 0])
        if visible.mean() < 0.5 or np.mean((upper - lower)[visible].max(axis=1) <= MAX_SPRITE_EXTENT) < 0.6:
            continue
        control = measure_control(positions, actions)
        if (score := control.max() * visible.mean()) > best_score:
            best_score = score
            center = np.percentile(positions[visible], [2, 98], axis=0).mean(axis=0).tolist()
            axes = (control >= max(MIN_CONTROL, control.max() / 2)).tolist()  # a weaker axis tends to be a tool
            best = Calibration(static_screen, gain, level, mask, center, control.tolist(), axes)
    return best


def measure_control(positions: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return, per axis, the adjusted R^2 of the direction of motion on the last two actions. NaN marks a gap."""
    directions = np.sign(np.diff(positions, axis=0))
    valid = ~np.isnan(directions[:, 0])
    one_hot = np.eye(actions.max() + 1)[actions]
    predictors = np.hstack([one_hot[1:], one_hot[:-1]])[valid]
    degrees_of_freedom = len(predictors) - predictors.shape[1]
    if degrees_of_freedom < 100:
        return np.zeros(2)
    residuals = directions[valid] - predictors @ np.linalg.lstsq(predictors, directions[valid])[0]
    variances = directions[valid].var(axis=0)
    unexplained = residuals.var(axis=0) / (variances + 1e-9) * len(predictors) / degrees_of_freedom
    return np.where(variances > 0.02, 1 - unexplained, 0)
