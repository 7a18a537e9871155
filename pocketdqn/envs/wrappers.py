"""Wrappers that the papers do not have. Each uses only the screen and the agent's own actions."""

import functools
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from pocketdqn.config.calibration import Calibration
from pocketdqn.config.groups import Config, EnvConfig
from pocketdqn.envs.atari import FIRE, AtariEnv
from pocketdqn.errors import InputError
from pocketdqn.kernels.sprites import locate_sprite, merge_screens
from pocketdqn.storage.state import Stateful

OVERLAY_ROWS = 4
OFFSET_ZERO = 128
STATIC_FREQUENCY = 0.9  # a pixel is static if it has one grey level in this fraction of the screens


def wrap_screens(env: gym.Env, config: Config) -> gym.Env:
    """Apply the enabled wrappers that come before WarpFrame."""
    observation = config.observation
    if observation.actions != "all":
        env = ActionSubset(env, observation.actions)
    if config.calibration:
        return MergeScreens(env, config.calibration.static_screen, observation.fade_scenery, observation.max_of_two)
    if observation.fade_scenery:
        return AttenuateBackground(env, config.game, observation.fade_scenery)
    return env


def wrap_frames(env: gym.Env, config: Config) -> gym.Env:
    """Apply the enabled wrappers that come after WarpFrame."""
    observation = config.observation
    if observation.follow == "auto" and config.calibration and any(config.calibration.controlled_axes):
        env = SpriteOffsetOverlay(env, config.calibration, observation.crop_top + observation.crop_bottom)
    if observation.show_action:
        env = LastActionOverlay(env, observation.background or 0)
    return env


class ActionSubset(gym.ActionWrapper):
    """Restricts the agent to the comma-separated `names`."""

    def __init__(self, env: gym.Env, names: str) -> None:
        super().__init__(env)
        available = env.get_wrapper_attr("action_names")
        self._names = names.split(",")
        if missing := [name for name in self._names if name not in available]:
            raise InputError(f"--actions: this game has no {missing[0]}; use all, or some of {','.join(available)}.")
        self._indices = [available.index(name) for name in self._names]
        self.action_space = gym.spaces.Discrete(len(self._indices))

    @property
    def action_names(self) -> list[str]:
        return self._names

    def action(self, action: int) -> int:
        return self._indices[action]


class AttenuateBackground(gym.ObservationWrapper):
    """Moves each pixel that has its static grey level towards the median level, by `fraction`."""

    def __init__(self, env: gym.Env, game: str, fraction: float) -> None:
        super().__init__(env)
        self._background = estimate_background(game)
        self._delta = _fade_to_median(self._background, fraction) - self._background  # modulo 256

    def observation(self, screens: np.ndarray) -> np.ndarray:
        return screens + (screens == self._background) * self._delta


@functools.cache
def estimate_background(game: str) -> np.ndarray:
    """Return each static pixel's grey level in a fixed stretch of random play, and the median level elsewhere.

    Stored models depend on the exact result, hence the frozen RandomState and FIRE in every game.
    """
    env = AtariEnv(game, 0, EnvConfig())
    env.serve_action = FIRE
    rng = np.random.RandomState(0)
    screens = []
    for noop_count in range(1, 6):
        env.reset(options={"noops": noop_count})
        for action in rng.randint(len(env.action_set), size=9):
            screens.append([env.step(action)[0][-1] for _ in range(4)][-1])
    median = np.median(screens, axis=0)
    is_static = np.equal(screens, median).mean(axis=0) >= STATIC_FREQUENCY
    return np.where(is_static, median, np.median(median)).astype(np.uint8)


class MergeScreens(gym.ObservationWrapper):
    """Keeps the pixels of either screen that differ from `static_screen`, and fades the others by `fraction`.

    Unlike the papers' maximum, this keeps flickering sprites that are darker than the background.
    """

    def __init__(self, env: gym.Env, static_screen: np.ndarray, fraction: float, use_both: bool) -> None:
        super().__init__(env)
        self._use_both = use_both
        self._static = static_screen
        self._faded = _fade_to_median(static_screen, fraction)

    def observation(self, screens: np.ndarray) -> np.ndarray:
        return merge_screens(screens if self._use_both else screens[[1, 1]], self._static, self._faded)


def _fade_to_median(screen: np.ndarray, fraction: float) -> np.ndarray:
    return (screen + fraction * (np.median(screen) - screen)).round().astype(np.uint8)


class SpriteOffsetOverlay(Stateful, gym.ObservationWrapper):
    """Writes OFFSET_ZERO plus the player's (y, x) offset, in frame pixels, to the last two pixels of the top row.

    The replay stores only frames, so this is how `Recenter` gets the offset. A hidden sprite keeps its last one.
    """

    STATE_KEYS: ClassVar = {"offset": "offset"}

    def __init__(self, env: gym.Env, calibration: Calibration, cropped_rows: int) -> None:
        super().__init__(env)
        self.calibration = calibration
        self.offset = np.zeros(2)
        screen_shape = np.subtract(calibration.static_screen.shape, (cropped_rows, 0))
        self._scale = np.array(env.observation_space.shape) / screen_shape * calibration.controlled_axes

    def observation(self, frame: np.ndarray) -> np.ndarray:
        screens = self.env.unwrapped.screens  # type: ignore[attr-defined]
        position = locate_sprite(screens, self.calibration.sprite_level, self.calibration.sprite_mask)[1]
        if not np.isnan(position[0]):
            self.offset = np.rint((position - self.calibration.sprite_center) * self._scale)
        frame[0, -2:] = OFFSET_ZERO + self.offset
        return frame


class LastActionOverlay(gym.Wrapper):
    """Draws the last action, one-hot, in each frame's top left corner.

    A paddle makes half of its move in the step after the action, so the screen alone does not determine its position.
    """

    def __init__(self, env: gym.Env, background: int) -> None:
        super().__init__(env)
        self._background = background

    def step(self, action: int) -> tuple:
        frame, *outcome = self.env.step(action)
        frame[:OVERLAY_ROWS, : self.action_space.n] = self._background  # type: ignore[attr-defined]
        frame[:OVERLAY_ROWS, action] = 255
        return frame, *outcome


class StickySchedule(Stateful, gym.Wrapper):
    """Switches a RecordedEnv to `late_config` after `delay_steps` steps."""

    STATE_KEYS: ClassVar = {"steps_left": "steps_left"}

    def __init__(self, env: Any, late_config: EnvConfig, delay_steps: int) -> None:
        super().__init__(env)
        self.late_config = late_config
        self.steps_left = delay_steps

    def step(self, action: int) -> tuple:
        self.steps_left -= 1
        if self.steps_left < 0:
            self.env.unwrapped.config = self.late_config  # type: ignore[attr-defined]
        return self.env.step(action)
