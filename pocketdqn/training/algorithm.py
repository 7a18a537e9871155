"""What the commands need from a learning algorithm."""

from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple, Protocol

import numpy as np

from pocketdqn.config.groups import Config
from pocketdqn.envs.registry import ObservationWrapper
from pocketdqn.envs.vector import SubprocessVectorEnv
from pocketdqn.evaluation.policy import Policy
from pocketdqn.training.state import TrainingState


class EnvProbe(NamedTuple):
    """Measurements from a short stretch of random play."""

    observations: np.ndarray
    observation_space: Any
    num_actions: int
    step_seconds: float


class Algorithm(Protocol):
    wrap_env: ObservationWrapper  # runs in worker processes, so its module should not import torch
    train: Callable[[Config, SubprocessVectorEnv, TrainingState], None]
    policy_plots: Mapping[str, Callable[[IO[bytes], Any], None]]  # by file name; each takes the trained policy
    learner_cores: int  # the cores to keep free of environment workers

    def resolve_config(self, config: Config, probe: EnvProbe) -> Config:
        """Fill in the measured settings, and raise InputError for those that cannot work."""
        return config

    def estimate_memory(self, config: Config, probe: EnvProbe, free_bytes: float) -> tuple[float, str]:
        """Return the learner's bytes, and a hint on how to fit them in `free_bytes`."""

    def count_transition_rounds(self, config: Config, probe: EnvProbe) -> int:
        """Return the number of rounds before the first transition can be learned from."""
        return 1

    def warm_up(self, config: Config, probe: EnvProbe) -> int:
        """Compile any kernels, and return the number of threads that torch should use."""
        return 1

    def measure_seconds(self, config: Config, probe: EnvProbe) -> tuple[float, float]:
        """Return the approximate time to select one action and to make one update, if not negligible."""
        return 0.0, 0.0

    def load_policy(self, config: Config, weights: Any) -> Policy: ...
