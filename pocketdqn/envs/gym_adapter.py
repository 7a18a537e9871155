"""Any Gymnasium environment with discrete actions, with the observations that the preprocessing expects."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Collection
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.family import RecordedEnv
from pocketdqn.envs.palette import Quantizer
from pocketdqn.errors import InputError
from pocketdqn.system.console import quiet_pygame

log = logging.getLogger(__name__)
MAX_EPISODE_STEPS = 27_000  # for an environment without a time limit
MAX_ACTIONS = 256
MIN_IMAGE_SIDE = 8
MAX_GRID_SIZE = 4_096  # elements in a multidimensional Box that is flattened; a larger one is an unsupported image
FLAT_SPACES = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)


def is_image_space(space: gym.Space) -> bool:
    """Recognize grey and RGB boxes with channels first or last, from 0 to 1 or 255, and (H, W, 4) RGBA to 255."""
    if not isinstance(space, gym.spaces.Box) or len(space.shape) not in (2, 3) or space.low.min() != 0:
        return False
    sides = [length for length in space.shape if length >= MIN_IMAGE_SIDE]
    is_rgba = space.shape[2:] == (4,) and space.high.max() == 255  # otherwise 4 channels are frames or feature planes
    has_channels = len(space.shape) == 2 or space.shape[0] in (1, 3) or space.shape[2] in (1, 3) or is_rgba
    return len(sides) == 2 and has_channels and space.high.max() in (1, 255)


def _is_flat_space(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return all(map(_is_flat_space, space.values() if isinstance(space, gym.spaces.Dict) else space))
    if isinstance(space, gym.spaces.Box) and len(space.shape) > 1:
        return math.prod(space.shape) <= MAX_GRID_SIZE
    return isinstance(space, FLAT_SPACES)


def _convert_image(pixels: Any, space: Any) -> Image.Image:
    pixels = np.asarray(pixels)
    if pixels.ndim == 3 and pixels.shape[2] >= MIN_IMAGE_SIDE:
        pixels = pixels.transpose(1, 2, 0)
    if space.high.max() == 1:
        pixels = pixels * 255.0
    if pixels.dtype != np.uint8:
        pixels = pixels.round().clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8).squeeze())


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


class GymEnv(RecordedEnv):
    """Images become two copies of a grey screen, and other observations one float32 vector.

    Each episode gets its own seed, so a checkpoint is restored by replaying the episode's actions.
    """

    def __init__(self, game: str, env: Any, seed: int, config: EnvConfig) -> None:
        self._env = env
        self._is_image = is_image_space(env.observation_space)
        if not isinstance(env.action_space, gym.spaces.Discrete) or env.action_space.n > MAX_ACTIONS:
            space = " ".join(str(env.action_space).split())
            raise InputError(f"{game} has the action space {space}; DQN needs Discrete(n), n <= {MAX_ACTIONS}.")
        if not self._is_image and not _is_flat_space(env.observation_space):
            raise InputError(
                f"{game} has a {type(env.observation_space).__name__} observation space; wrap it to return either "
                "numeric vectors, or one unstacked image from 0 to 1 or 255."
            )
        self._first_action = int(env.action_space.start)
        names = [str(self._first_action + index) for index in range(env.action_space.n)]
        if self._is_image:
            blank = np.zeros(env.observation_space.shape)
            super().__init__(seed, config, _convert_image(blank, env.observation_space).size[::-1], names)
        else:
            super().__init__(seed, config, (1, 1), names)
            flat_space: Any = gym.spaces.flatten_space(env.observation_space)
            with np.errstate(over="ignore"):  # a bound beyond float32 becomes infinite
                bounds = np.array([flat_space.low, flat_space.high]).astype(np.float32)
            self.observation_space = gym.spaces.Box(*bounds, dtype=np.float32)
            self.screens = np.zeros(flat_space.shape, np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        self._start_episode(seed)
        self.replay_seed = int(self.rng.integers(2**31))
        self._store_observation(self._env.reset(seed=self.replay_seed)[0])
        return self.screens.copy(), {}

    def step(self, action: int) -> tuple:
        total_reward = 0.0
        for _ in range(self._sample_frame_skip()):
            observation, reward, terminated, truncated, _ = self._env.step(self._first_action + int(action))
            self.action_history.append(action)
            total_reward += float(reward)
            if terminated or truncated:
                break
        self._store_observation(observation)
        self.episode_return += total_reward
        truncated = not terminated and (truncated or self.episode_length + 1 >= MAX_EPISODE_STEPS)
        return self._finish_step(total_reward, bool(terminated), bool(truncated), {})

    def render_rgb(self) -> np.ndarray | None:
        """Return the environment's own rendering, or else its image observation, if it has either."""
        if "rgb_array" in (self._env.render_mode, *self._env.metadata.get("render_modes", ())):
            self._env.unwrapped.render_mode = "rgb_array"
            try:
                if (pixels := self._env.render()) is not None:
                    return np.asarray(Image.fromarray(np.asarray(pixels, np.uint8)).convert("RGB"))
            except (gym.error.DependencyNotInstalled, ImportError) as error:
                _warn_once(f"The environment cannot render: {error}")
        return np.asarray(self._image.convert("RGB")) if self._is_image else None

    def close(self) -> None:
        self._env.close()

    def list_transient_attributes(self) -> Collection[str]:
        return ("is_restored",)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        expected = self.screens.copy()
        observation = self._env.reset(seed=self.replay_seed)[0]
        for action in self.action_history:
            observation, _, terminated, truncated, _ = self._env.step(self._first_action + action)
            if terminated or truncated:
                self.is_restored = False
                return
        self._store_observation(observation)
        self.is_restored = np.array_equal(self.screens, expected)

    def _store_observation(self, observation: Any) -> None:
        if self._is_image:
            self._image = _convert_image(observation, self._env.observation_space)
            self.screens[:] = np.asarray(self._image.convert("L"))
        else:
            self.screens[:] = np.asarray(gym.spaces.flatten(self._env.observation_space, observation))


class GymRenderer:
    """Renders the running environment itself, since a second copy might not replay its actions exactly."""

    def __init__(self, env: GymEnv, first_image: np.ndarray) -> None:
        self._env = env
        self._quantizer = Quantizer(Image.fromarray(first_image))
        self.palette = self._quantizer.palette
        self.frames_per_second = min(50, env._env.metadata.get("render_fps") or 15)  # a GIF cannot run faster

    def apply_action(self, action: int) -> None:
        """The environment has already taken the action."""

    def render_screen(self) -> np.ndarray:
        return self._quantizer(Image.fromarray(self._env.render_rgb()))  # type: ignore[arg-type]

    def close(self) -> None:
        """The environment belongs to its episode."""


@dataclasses.dataclass
class GymFamily:
    game: str
    factory: Callable[[], Any]  # it is pickled for the workers, which therefore need no registration
    is_deterministic = False
    bytes_per_env = 2_000_000
    max_concurrent_episodes = 32
    typical_episode_length = 300
    frames_per_gif_image = 1

    def make_env(self, seed: int, config: EnvConfig, randomize_start: bool = False) -> GymEnv:
        quiet_pygame()  # many environments render with it
        try:
            env = self.factory()
        except (gym.error.Error, ImportError) as error:
            raise InputError(f"Cannot create {self.game}: {' '.join(str(error).split())}") from None
        if not isinstance(env, gym.Env):
            raise InputError(f"{self.game} returned a {type(env).__name__}; expected a gymnasium.Env.")
        return GymEnv(self.game, env, seed, config)

    def has_vector_observations(self) -> bool:
        """Create the environment, which raises InputError if it is unsupported."""
        with self.make_env(0, EnvConfig()) as env, self.make_env(1, EnvConfig()) as other_env:
            if env._env.unwrapped is other_env._env.unwrapped:
                raise InputError(f"{self.game} returns the same environment twice; create a new one in each call.")
        return env.screens.ndim == 1

    def make_renderer(self, env: Any, randomize_start: bool = False, large: bool = False) -> GymRenderer | None:
        first_image = env.render_rgb()
        return None if first_image is None else GymRenderer(env, first_image)

    def describe_replay(self, replay_seed: int) -> None:
        return None
