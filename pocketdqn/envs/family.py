"""What differs between Atari, Doom and other Gymnasium environments, as protocols."""

from typing import Any, ClassVar, Protocol

import gymnasium as gym
import numpy as np

from pocketdqn.config.groups import EnvConfig
from pocketdqn.storage.state import Stateful

TRANSPARENT_INDEX = 255  # a palette index that no renderer uses


class RecordedEnv(Stateful, gym.Env):
    """An environment whose episode can be replayed from `replay_seed` and `action_history`.

    An observation is a step's last two grey screens. At an episode's end, `info["episode"]` has its raw return `r`
    and length `l`, as Gymnasium's RecordEpisodeStatistics would add.
    """

    STATE_KEYS: ClassVar = {
        "game_seed": "replay_seed",
        "random": "rng",
        "screens": "screens",
        "moves": "action_history",
        "score": "episode_return",
        "length": "episode_length",
    }
    is_restored = True  # False if load_state_dict could not bring back the episode

    def __init__(self, seed: int, config: EnvConfig, screen_shape: tuple[int, ...], action_names: list[str]) -> None:
        self.config = config
        self.replay_seed = seed
        self.rng = np.random.default_rng(seed)
        self.screens = np.zeros((2, *screen_shape), np.uint8)
        self.action_history = bytearray()  # one entry per emulator frame
        self.episode_return: float = 0
        self.episode_length = 0
        self.action_space = gym.spaces.Discrete(len(action_names))
        self.observation_space = gym.spaces.Box(0, 255, self.screens.shape, np.uint8)
        self._action_names = action_names

    @property
    def action_names(self) -> list[str]:
        return self._action_names

    def _start_episode(self, seed: int | None) -> None:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.action_history = bytearray()
        self.episode_return = 0
        self.episode_length = 0

    def _sample_frame_skip(self) -> int:
        spread = self.config.frame_skip_spread
        return self.config.frame_skip - (int(self.rng.integers(spread + 1)) if spread else 0)

    def _finish_step(self, reward: float, terminated: bool, truncated: bool, info: dict[str, Any]) -> tuple:
        self.episode_length += 1
        if terminated or truncated:
            info["episode"] = {"r": self.episode_return, "l": self.episode_length}
        return self.screens.copy(), float(reward), terminated, truncated, info


class Renderer(Protocol):
    """Replays a RecordedEnv's `action_history` in color."""

    palette: np.ndarray  # (256, 3); entries may be filled in as their colors appear
    frames_per_second: int

    def apply_action(self, action: int) -> None: ...

    def render_screen(self) -> np.ndarray:
        """Return the current screen as indices into `palette`."""

    def close(self) -> None: ...


class EnvFamily(Protocol):
    """The environments of one game."""

    is_deterministic: bool  # if so, evaluation adds no-op starts and sticky actions, and never reuses an environment
    bytes_per_env: int
    max_concurrent_episodes: int  # per evaluation worker
    typical_episode_length: int  # in steps, for time estimates
    frames_per_gif_image: int

    def make_env(self, seed: int, config: EnvConfig, randomize_start: bool = False) -> RecordedEnv:
        """`randomize_start` derives the emulator's power-on state from `seed`."""

    def make_renderer(self, env: Any, randomize_start: bool = False, large: bool = False) -> Renderer | None:
        """Return a renderer for `env`'s current episode, if it has one. `large` requests a higher resolution."""

    def describe_replay(self, replay_seed: int) -> dict[str, Any] | None:
        """Return what a stock emulator needs to replay an episode, or None if it cannot."""
