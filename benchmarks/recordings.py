"""Record and play back actions. Row i of a recording holds consecutive sticky episodes of the seed i."""

import common  # noqa: F401 (adds the project to sys.path)
import gymnasium as gym
import numpy as np

from pocketdqn.config.groups import Config, EnvConfig
from pocketdqn.config.resolve import resolve_config
from pocketdqn.envs.atari import AtariEnv
from pocketdqn.evaluation.policy import Policy
from preprocessing import wrap_env

STICKY_CONFIG = EnvConfig(sticky=0.25)
MIN_PLAYBACK_STEPS = 600  # remaining after the random offset


def get_default_config(game: str, recipe: str = "fast") -> Config:
    """Return the recipe's settings, without those that depend on the network's size."""
    return resolve_config({"game": game, "network": "original", "recipe": recipe}, {}, lambda network: 0)


def step_with_reset(env: gym.Env, action: int) -> np.ndarray:
    """Return the next observation, which is a new episode's first if this step ends the episode."""
    observation, _, terminated, truncated, _ = env.step(action)
    if terminated or truncated:
        return env.reset()[0]
    return observation


def record_actions(policy: Policy, num_envs: int, step_count: int) -> np.ndarray:
    """Return the policy's actions, of shape (num_envs, step_count), as indices into the unwrapped action set."""
    spec = policy.env_spec
    envs = [spec.wrap_env(AtariEnv(spec.game, seed, STICKY_CONFIG)) for seed in range(num_envs)]
    observations = [env.reset()[0] for env in envs]
    actions = []
    for _ in range(step_count):
        actions.append(policy.act(np.stack(observations)))
        observations = [step_with_reset(env, action) for env, action in zip(envs, actions[-1], strict=True)]
    unwrapped_indices = [envs[0].unwrapped.action_names.index(name) for name in policy.action_names]
    return np.array(unwrapped_indices, np.uint8)[np.array(actions).T]


class ActionPlayback(gym.Wrapper):
    """Replaces the agent's actions with `actions`. The first reset plays those before `start_index`."""

    def __init__(self, env: gym.Env, actions: np.ndarray, start_index: int) -> None:
        super().__init__(env)
        self.actions = actions
        self.start_index = start_index
        self.index = 0

    def reset(self, **options: object) -> tuple:
        observation, info = self.env.reset()
        while self.index < self.start_index:
            observation = step_with_reset(self.env, self.pop_action())
        return observation, info

    def step(self, action: int) -> tuple:
        return self.env.step(self.pop_action())

    def pop_action(self) -> int:
        action = int(self.actions[self.index % len(self.actions)])
        self.index += 1
        return action % self.action_space.n


def wrap_playback_env(recordings: np.ndarray, env: gym.Env, config: Config) -> gym.Env:
    """Replace `env` with one that plays back a random row of `recordings`, and apply `wrap_env`."""
    rng = env.unwrapped.rng
    seed = int(rng.integers(len(recordings)))
    start_index = int(rng.integers(recordings.shape[1] - MIN_PLAYBACK_STEPS))
    return wrap_env(ActionPlayback(AtariEnv(config.game, seed, STICKY_CONFIG), recordings[seed], start_index), config)
