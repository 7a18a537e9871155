"""Checks and measurements before a run starts, so that a configuration that cannot work is refused at once."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from pocketdqn.config.groups import DQN, Config
from pocketdqn.envs.calibration import calibrate_game
from pocketdqn.envs.registry import RewardWrapper, get_env_family, make_training_env
from pocketdqn.envs.vector import SubprocessVectorEnv
from pocketdqn.errors import InputError, import_extra
from pocketdqn.evaluation.protocols import count_evaluation_workers
from pocketdqn.learning.prefetch import defer
from pocketdqn.system.compute import get_cpu_count, select_device
from pocketdqn.system.memory import get_memory
from pocketdqn.training.algorithm import Algorithm, EnvProbe

PROBE_STEPS = 200
MIN_ENVS_PER_WORKER = 4  # with fewer, a worker is not worth its memory
MAX_ENVS_PER_WORKER = 64  # ALE takes 0.1 s to load each
WORKER_BYTES = 170_000_000
MAIN_PROCESS_BYTES = 800_000_000 if torch.version.cuda else 500_000_000  # the CUDA build is larger even without a GPU


@dataclasses.dataclass(frozen=True)
class RunPlan:
    algorithm: Algorithm
    config: Config  # with the device and the measured settings filled in
    probe: EnvProbe
    make_env: Callable[[int], gym.Env]
    num_workers: int
    expected_bytes: float

    def start_envs(self) -> contextlib.closing[SubprocessVectorEnv]:
        seeds = np.random.default_rng([self.config.seed, 0]).integers(2**31, size=self.config.env.envs).tolist()
        spaces = self.probe.observation_space, self.probe.num_actions
        return contextlib.closing(SubprocessVectorEnv(self.make_env, seeds, self.num_workers, *spaces, defer))

    def require_updates(self, learning_starts: int, hint: str, replay_start: int) -> None:
        """Refuse a step budget that ends before the first update. The replay is empty at step `replay_start`."""
        config = self.config
        num_envs = config.env.envs
        transition_rounds = self.algorithm.count_transition_rounds(config, self.probe)
        first_round = max(math.ceil((learning_starts - replay_start) / num_envs), transition_rounds)
        period = 1 if config.update.update_every_episodes else config.flatten()["update_every"] or 1
        first_update = ((replay_start + first_round * num_envs) // period + 1) * period
        min_steps = first_update - (first_update - 1 - replay_start) % num_envs
        if (steps := config.budget.steps) and steps < min_steps:
            raise InputError(f"--steps {steps:,} ends before any update; use at least {min_steps:,} steps, or {hint}.")


def resolve_device(config: Config, requested: str) -> Config:
    return config.replace(device=select_device(requested) if config.agent in DQN else "cpu")


def count_workers(num_envs: int, learner_cores: int) -> int:
    """Leave the learner its cores, unless there are so many environments that creating them would take long."""
    free_cores = get_cpu_count() - learner_cores
    if num_envs > MAX_ENVS_PER_WORKER * free_cores:
        free_cores = get_cpu_count()
    return max(1, min(free_cores, num_envs // MIN_ENVS_PER_WORKER))


def plan_run(algorithm: Algorithm, config: Config, wrap_rewards: RewardWrapper) -> RunPlan:
    if config.logging.tensorboard:
        import_extra("tensorboard", "--tensorboard", extra="tensorboard")
    config = resolve_device(config, config.device)
    if config.observation.calibration_steps and config.calibration is None:
        calibration = calibrate_game(
            config.game, config.observation.calibration_steps, config.env.get_evaluation_config()
        )
        config = dataclasses.replace(config, calibration=calibration)
    probe = probe_env(make_training_env(config, algorithm.wrap_env, wrap_rewards, seed=0))
    config = algorithm.resolve_config(config, probe)
    num_workers = count_workers(config.env.envs, algorithm.learner_cores)
    family = get_env_family(config.game)
    env_bytes = config.env.envs * family.bytes_per_env
    peak_workers = max(num_workers, count_evaluation_workers(2 * config.evaluation.evaluation_games))
    process_bytes = MAIN_PROCESS_BYTES + peak_workers * WORKER_BYTES + env_bytes
    total_bytes = get_memory().total
    learner_bytes, hint = algorithm.estimate_memory(config, probe, total_bytes - process_bytes)
    if (expected_bytes := process_bytes + learner_bytes) > total_bytes:
        raise InputError(
            f"This run needs about {expected_bytes / 1e9:,.1f} GB of memory and the machine has "
            f"{total_bytes / 1e9:.1f}; use {hint}."
        )
    make_env = functools.partial(make_training_env, config, algorithm.wrap_env, wrap_rewards, family=family)
    plan = RunPlan(algorithm, config, probe, make_env, num_workers, expected_bytes)
    hint = f"lower --warmup-steps ({config.exploration.warmup_steps:,})"
    plan.require_updates(config.learning_starts, hint, replay_start=config.observation.calibration_steps)
    return plan


def probe_env(env: Any) -> EnvProbe:
    observations = []
    timestamps = []
    with contextlib.closing(env):
        env.reset()
        for action in np.random.default_rng(0).integers(env.action_space.n, size=PROBE_STEPS):
            observation, _, terminated, truncated, _ = env.step(action)
            observations.append(env.reset()[0] if terminated or truncated else observation)
            timestamps.append(time.perf_counter())
    step_seconds = float(np.median(np.diff(timestamps)))
    return EnvProbe(np.stack(observations), env.observation_space, int(env.action_space.n), step_seconds)
