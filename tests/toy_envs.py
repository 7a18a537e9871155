"""Small Gymnasium environments. Worker processes import this module, so it does without torch."""

import gymnasium as gym
import numpy as np


class CatchEnv(gym.Env):
    """Move a paddle under a falling ball, for a reward of 1 or -1. The screen is 32 x 24, in RGB."""

    observation_space = gym.spaces.Box(0, 255, (32, 24, 3), np.uint8)
    action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball_row = 0
        self.ball_column = int(self.np_random.integers(3))
        self.paddle_column = 1
        return self.draw_screen(), {}

    def step(self, action):
        assert action in self.action_space
        self.paddle_column = min(2, max(0, self.paddle_column + action))
        self.ball_row += 1
        terminated = self.ball_row == 3
        reward = 0
        if terminated:
            reward = 1 if self.ball_column == self.paddle_column else -1
        return self.draw_screen(), reward, terminated, False, {}

    def draw_screen(self):
        cells = np.zeros((4, 3, 3), np.uint8)
        cells[3, self.paddle_column] = (0, 255, 0)
        cells[self.ball_row, self.ball_column] = (255, 0, 0)
        return cells.repeat(8, axis=0).repeat(8, axis=1)


class SampleEnv(gym.Env):
    """Observes samples of any space for `length` steps, and cannot render."""

    def __init__(self, observation_space, action_space=None, length=7, uses_seed=True):
        self.observation_space = observation_space
        self.action_space = action_space or gym.spaces.Discrete(2)
        self.length = length
        self.uses_seed = uses_seed

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed if self.uses_seed else None)
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.step_count += 1
        return self.observation_space.sample(), 0.5, self.step_count == self.length, False, {}


def make_vector_env():
    return SampleEnv(gym.spaces.Box(-1, 1, (3,)))


def make_unseeded_env():
    return SampleEnv(gym.spaces.Box(-1, 1, (3,)), length=1000, uses_seed=False)


def make_text_env():
    return SampleEnv(gym.spaces.Text(5))


def make_stacked_env():
    return SampleEnv(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8))


def make_dict_image_env():
    return SampleEnv(gym.spaces.Dict(image=gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)))


def make_multi_action_env():
    return SampleEnv(gym.spaces.Discrete(2), gym.spaces.MultiDiscrete([2, 2]))


def make_string():
    return "CartPole-v1"


gym.register("ToyCatch-v0", CatchEnv)
