"""The interface of a trained agent, and its implementation for Q-networks."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from pocketdqn.config.groups import Config
from pocketdqn.envs.registry import ObservationWrapper
from pocketdqn.errors import InputError
from pocketdqn.evaluation.episode import EnvSpec


class Policy(Protocol):
    """`act` and `values` take a batch of observations. `env_spec` has the agent's own frame skip and wrappers."""

    config: Config
    env_spec: EnvSpec
    observation_space: Any
    action_names: list[str]

    def __init__(self, config: Config, wrap_env: ObservationWrapper) -> None:
        self.config = config
        env_config = config.env.get_evaluation_config()
        self.env_spec = EnvSpec(config.game, env_config, lambda env: wrap_env(env, config))
        with contextlib.closing(wrap_env(self.env_spec.family.make_env(0, env_config), config)) as env:
            self.observation_space = env.observation_space
            self.action_names = env.get_wrapper_attr("action_names")

    def predict(self, observation: Any) -> int:
        """Return the greedy action for one observation of `run.make_env()`."""
        return int(self.act(self._require_observations([observation]))[0])

    def _require_observations(self, states: Any) -> np.ndarray:
        space = self.observation_space
        try:
            states = np.asarray(states)
        except ValueError:  # a ragged sequence, such as reset()'s (observation, info)
            raise InputError("Expected an array, as in `observation, info = run.make_env().reset()`.") from None
        is_vector = space.dtype == np.float32 and states.dtype.kind == "f"  # any float type has the same meaning
        if states.shape[1:] != space.shape or not (states.dtype == space.dtype or is_vector):
            raise InputError(
                f"Expected {space.dtype} observations of shape {space.shape}, and got {states.dtype} of shape "
                f"{states.shape[1:]}; run.make_env() returns an environment with this agent's preprocessing."
            )
        return np.ascontiguousarray(states, space.dtype)

    def act(self, states: np.ndarray) -> np.ndarray:
        return self.values(states).argmax(axis=1)

    def values(self, states: np.ndarray) -> np.ndarray:
        """Return one number per action: its value, or its probability under a stochastic policy."""


class GreedyQPolicy(Policy):
    def __init__(self, config: Config, wrap_env: ObservationWrapper, build_network: Callable, act: Callable) -> None:
        """`build_network` and `act` are agent.py's build_network and select_greedy_actions."""
        super().__init__(config, wrap_env)
        self._select_greedy_actions = act
        with torch.random.fork_rng(devices=[]):  # an evaluation during training must not change the run
            self.network = build_network(config, self.observation_space, len(self.action_names)).eval()

    def act(self, states: np.ndarray) -> np.ndarray:
        return self._select_greedy_actions(self.network, self._require_observations(states))

    @torch.no_grad()
    def values(self, states: np.ndarray) -> np.ndarray:
        return self.network(torch.from_numpy(self._require_observations(states)).to(self.config.device)).cpu().numpy()

    @torch.no_grad()
    def compute_distribution(self, state: np.ndarray, action: int) -> tuple[np.ndarray, ...]:
        """Return the possible returns of `action` and their probabilities. The network must be distributional."""
        network: Any = self.network
        outputs = network.compute_outputs(torch.from_numpy(state[None]).to(self.config.device))[0, action]
        return tuple(tensor.cpu().numpy() for tensor in network.head.get_distribution(outputs))

    def compute_saliency(self, state: np.ndarray) -> np.ndarray:
        """Return |d max_a Q / d pixel|, summed over the frames."""
        pixels = torch.tensor(state[None], dtype=torch.float32, device=self.config.device, requires_grad=True)
        (gradient,) = torch.autograd.grad(self.network(pixels).max(), pixels)
        return gradient[0].abs().sum(dim=0).cpu().numpy()
