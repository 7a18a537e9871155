"""Gymnasium wrappers for the agent's observations (the papers' phi) and for the rewards that it learns from."""

from typing import ClassVar, SupportsFloat

import gymnasium as gym
import numpy as np

from pocketdqn.config.groups import Config, ObservationConfig, RewardConfig
from pocketdqn.envs.wrappers import wrap_frames, wrap_screens
from pocketdqn.kernels.resize import resize_area
from pocketdqn.storage.state import Stateful

FRAME_SIZE = 84  # pixels along each side of a frame
STACK_SIZE = 4  # frames per state; a single frame shows no motion


def wrap_env(env: gym.Env, config: Config) -> gym.Env:
    """Define the agent's observations and actions, in training and evaluation."""
    if len(env.observation_space.shape or ()) == 1:  # a vector goes to the network as it is
        return env
    env = wrap_screens(env, config)  # extensions
    env = WarpFrame(env, config.observation)
    env = wrap_frames(env, config)  # extensions
    return FrameStack(env)


def wrap_rewards(env: gym.Env, config: RewardConfig) -> gym.Env:
    """Define the learning signal, in training only. Logged episode returns stay raw."""
    if config.clip_rewards:
        env = ClipReward(env)
    if config.life_ends_return:
        env = TerminalOnLifeLoss(env)
    return ShapeReward(env, config)  # extension


class WarpFrame(gym.ObservationWrapper):
    """Turns a step's last two grey screens into one 84x84 frame."""

    def __init__(self, env: gym.Env, config: ObservationConfig) -> None:
        super().__init__(env)
        self.config = config
        self.observation_space = gym.spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE), np.uint8)

    def observation(self, screens: np.ndarray) -> np.ndarray:
        previous, latest = screens[:, self.config.crop_top : -self.config.crop_bottom or None]
        # The console draws some sprites only on every other screen, so keep the brighter pixel.
        return resize_area(np.maximum(previous, latest) if self.config.max_of_two else latest, FRAME_SIZE)


class FrameStack(Stateful, gym.Wrapper):
    """Stacks the last four frames, oldest first. After a reset, the first frame fills the stack.

    The replay stores only each state's newest frame and rebuilds the stack by the same rule. So change a frame's
    content in WarpFrame, and how frames are combined in the network.
    """

    STATE_KEYS: ClassVar = {"state": "stacked_frames"}

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.stacked_frames = np.zeros((STACK_SIZE, FRAME_SIZE, FRAME_SIZE), np.uint8)
        self.observation_space = gym.spaces.Box(0, 255, self.stacked_frames.shape, np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        frame, info = self.env.reset(seed=seed, options=options)
        self.stacked_frames = np.stack([frame] * STACK_SIZE)
        return self.stacked_frames, info

    def step(self, action: int) -> tuple:
        frame, reward, terminated, truncated, info = self.env.step(action)
        self.stacked_frames = np.concatenate([self.stacked_frames[1:], frame[None]])
        return self.stacked_frames, reward, terminated, truncated, info


class ClipReward(gym.RewardWrapper):
    """Keeps only the reward's sign, so that one learning rate suits every game."""

    def reward(self, reward: SupportsFloat) -> float:
        return np.sign(float(reward))


class TerminalOnLifeLoss(gym.Wrapper):
    """Ends the return at a lost life, through `info["terminal"]`. The episode and its frame stack continue."""

    def step(self, action: int) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info["terminal"] = terminated or info.get("life_lost", False)
        return observation, reward, terminated, truncated, info


# Extensions that are not in the papers.


class ShapeReward(gym.Wrapper):
    """Scales the reward and subtracts penalties. With the default settings it changes nothing."""

    def __init__(self, env: gym.Env, config: RewardConfig) -> None:
        super().__init__(env)
        self.config = config

    def step(self, action: int) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        shaped_reward = float(reward)
        if shaped_reward < 0:
            shaped_reward *= self.config.negative_scale
        shaped_reward *= self.config.reward_scale
        if info.get("life_lost"):
            shaped_reward -= self.config.life_penalty
        if reward == 0:
            shaped_reward -= self.config.step_penalty
        return observation, shaped_reward, terminated, truncated, info
