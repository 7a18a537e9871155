"""Print the steps per second of Stable-Baselines3's DQN after its warm-up, with the matched settings of speed.py.

python benchmarks/peer.py GAME NUM_ENVS SECONDS [subprocesses] [cuda] [quantile]
"""

import importlib
import sys
import time

import ale_py
import gymnasium as gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

WARMUP_STEPS = 1_000
UNTIMED_STEPS = 100  # after the warm-up, before the measurement starts


class TimingCallback(BaseCallback):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        self.speed = 0.0
        self.start_time: float | None = None
        self.start_step = 0

    def _on_rollout_start(self) -> None:
        now = time.perf_counter()
        step = self.model.num_timesteps
        if self.start_time is None:
            if step >= WARMUP_STEPS + UNTIMED_STEPS:
                self.start_time = now
                self.start_step = step
        elif now - self.start_time >= self.seconds:
            self.speed = (step - self.start_step) / (now - self.start_time)

    def _on_step(self) -> bool:
        return not self.speed


def make_peer_envs(game: str, num_envs: int, use_subprocesses: bool = False) -> VecFrameStack:
    gym.register_envs(ale_py)
    env_class = SubprocVecEnv if use_subprocesses else DummyVecEnv
    return VecFrameStack(make_atari_env(f"ale_py:{game}NoFrameskip-v4", num_envs, seed=0, vec_env_cls=env_class), 4)


def measure_peer_speed(game: str, num_envs: int, seconds: float, options: list[str]) -> float:
    envs = make_peer_envs(game, num_envs, "subprocesses" in options)
    algorithm = importlib.import_module("sb3_contrib").QRDQN if "quantile" in options else DQN
    optimizer_options = {"alpha": 0.95, "eps": 0.01, "centered": True}
    model = algorithm(
        "CnnPolicy",
        envs,
        learning_rate=2.5e-4,
        buffer_size=250_000,
        learning_starts=WARMUP_STEPS,
        batch_size=32,
        train_freq=max(1, 4 // num_envs),  # in vector steps; with gradient_steps, one update per 4 steps
        gradient_steps=max(1, num_envs // 4),
        target_update_interval=10_000,
        exploration_fraction=0.5,
        exploration_final_eps=0.1,
        policy_kwargs={"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": optimizer_options},
        device="cuda" if "cuda" in options else "cpu",
        seed=0,
    )
    callback = TimingCallback(seconds)
    model.learn(1_000_000, callback=callback)
    envs.close()
    return callback.speed


if __name__ == "__main__":
    game, num_envs, seconds, *options = sys.argv[1:]
    print(measure_peer_speed(game, int(num_envs), float(seconds), options))
