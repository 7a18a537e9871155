"""A policy's evaluation episodes as a standard Gymnasium environment."""

from typing import Any

import gymnasium as gym
import numpy as np

from pocketdqn.errors import InputError
from pocketdqn.evaluation.episode import EvaluationEpisode
from pocketdqn.evaluation.policy import Policy
from pocketdqn.evaluation.protocols import make_episode_spec


class PolicyEnv(gym.Env):
    """Has the policy's observations and actions, and raw rewards.

    `reset(seed=i)` starts episode i of the run's evaluation. Without a seed, it starts the next one, from 0.
    """

    def __init__(self, policy: Policy, sticky: float = 0.0, render_mode: str | None = None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise InputError(f"render_mode is {render_mode!r}; use None, 'rgb_array' or 'human'.")
        self.observation_space = policy.observation_space
        self.action_space = gym.spaces.Discrete(len(policy.action_names))
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 15}
        self._env_spec = policy.env_spec
        self._run_seed = policy.config.seed
        self._sticky = sticky
        self._episode_index = -1
        self._episode: EvaluationEpisode | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        idle_env = None
        if self._episode and not self._env_spec.family.is_deterministic:
            idle_env = self._episode.raw_env  # closing it could quit pygame, and with it HumanRendering's window
            self._episode.close_renderer()
        else:
            self.close()
        self._episode_index = self._episode_index + 1 if seed is None else seed
        spec = make_episode_spec(self._env_spec, self._run_seed, self._episode_index, self._sticky)
        self._episode = EvaluationEpisode(self._env_spec, spec, idle_env)
        return self._episode.observation.copy(), {}

    def step(self, action: Any) -> tuple:
        if self._episode is None or self._episode.done:
            raise gym.error.ResetNeeded("Call reset() before step(), and after each episode's end.")
        if action not in self.action_space:
            raise InputError(f"The action {action!r} is not in {self.action_space}.")
        episode = self._episode
        reward = episode.step(int(action))
        return episode.observation.copy(), reward, episode.done and not episode.truncated, episode.truncated, {}

    def render(self) -> Any:
        return self._episode.render_rgb() if self.render_mode and self._episode else None

    def close(self) -> None:
        if self._episode:
            self._episode.close()
        self._episode = None
