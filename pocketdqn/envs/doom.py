"""ViZDoom scenarios behind the Gymnasium API."""

import dataclasses
from typing import Any

import numpy as np

from pocketdqn.config.games import SCENARIOS
from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.doom_engine import TICS_PER_SECOND, DoomEngine
from pocketdqn.envs.family import TRANSPARENT_INDEX, RecordedEnv


class DoomEnv(RecordedEnv):
    """Nothing flickers in Doom, so both screens of an observation are the latest."""

    def __init__(self, game: str, seed: int, config: EnvConfig) -> None:
        self._engine = DoomEngine(SCENARIOS[game], "GRAY8", "160X120")
        super().__init__(seed, config, (120, 160), self._engine.button_names)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        self._start_episode(seed)
        self.replay_seed = int(self.rng.integers(2**31))
        self._engine.start_episode(self.replay_seed)
        self.screens[:] = self._engine.game.get_state().screen_buffer
        return self.screens.copy(), {}

    def step(self, action: int) -> tuple:
        game = self._engine.game
        tic_count = self._sample_frame_skip()
        reward = self._engine.apply_action(action, tic_count)
        self.action_history += bytes([action] * tic_count)
        self.episode_return = round(game.get_total_reward(), 6)
        done = game.is_episode_finished()
        if not done:  # a finished episode has no screen
            self.screens[:] = game.get_state().screen_buffer
        truncated = done and game.is_episode_timeout_reached() and not game.is_player_dead()
        return self._finish_step(reward, done and not truncated, truncated, {})

    def close(self) -> None:
        self._engine.close()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._engine.start_episode(self.replay_seed)
        for action in self.action_history:
            self._engine.apply_action(action)


class DoomRenderer:
    frames_per_second = TICS_PER_SECOND

    def __init__(self, game: str, replay_seed: int, resolution: str) -> None:
        self._engine = DoomEngine(SCENARIOS[game], "DOOM_256_COLORS8", resolution)
        self._engine.start_episode(replay_seed)
        self._screen = self._engine.game.get_state().screen_buffer
        self.palette = self._engine.read_palette()
        distances = np.abs(self.palette[:TRANSPARENT_INDEX].astype(int) - self.palette[TRANSPARENT_INDEX]).sum(axis=1)
        self._substitute_index = np.uint8(distances.argmin())

    def apply_action(self, action: int) -> None:
        self._engine.apply_action(action)
        if state := self._engine.game.get_state():  # a finished episode has no screen
            self._screen = state.screen_buffer

    def render_screen(self) -> np.ndarray:
        return np.where(self._screen == TRANSPARENT_INDEX, self._substitute_index, self._screen)

    def close(self) -> None:
        self._engine.close()


@dataclasses.dataclass
class DoomFamily:
    game: str
    is_deterministic = False
    bytes_per_env = 20_000_000
    max_concurrent_episodes = 4  # an engine is slow to start
    typical_episode_length = 20
    frames_per_gif_image = 2

    def make_env(self, seed: int, config: EnvConfig, randomize_start: bool = False) -> DoomEnv:
        return DoomEnv(self.game, seed, config)

    def make_renderer(self, env: Any, randomize_start: bool = False, large: bool = False) -> DoomRenderer:
        return DoomRenderer(self.game, env.replay_seed, "320X240" if large else "160X120")

    def describe_replay(self, replay_seed: int) -> None:
        return None
