"""Sarsa(lambda) with linear action values and accumulating traces: Sutton and Barto, section 12.7."""

from typing import ClassVar

import numpy as np

from pocketdqn.config.groups import Config
from pocketdqn.kernels.traces import apply_and_decay_traces
from pocketdqn.linear.features import Features
from pocketdqn.linear.model import LinearModel, Transition
from pocketdqn.storage.state import Stateful


class Sarsa(Stateful):
    """q(s, a) = w_a . x(s). All environments share the weights, and each has its own eligibility trace."""

    STATE_KEYS: ClassVar = {"random": "rng", "linear": "model", "traces": "traces", "last": "previous_step"}

    def __init__(self, config: Config, features: Features, num_actions: int) -> None:
        self.config = config
        self.rng = np.random.default_rng([config.seed, 2])
        self.model = LinearModel(features.size, num_actions)
        self.traces = np.zeros((config.env.envs, num_actions, features.size), np.float32)
        self.previous_step: list[np.ndarray] = []  # the fields of the Transition whose S' and A' are pending

    def act(self, features: np.ndarray) -> np.ndarray:
        """Return, per environment, a random action with probability epsilon and otherwise argmax_a q(s, a)."""
        q_values = self.model(features)
        is_greedy = q_values == q_values.max(axis=1, keepdims=True)
        is_exploring = self.rng.random((len(q_values), 1)) < self.config.linear.epsilon
        return (self.rng.random(q_values.shape) * (is_greedy | is_exploring)).argmax(axis=1)  # random tie-breaking

    def learn(self, step: Transition, anneal_factor: float) -> list[dict[str, float]]:
        """Update on the previous step, whose S' and A' are in `step`. Return the metrics of each update."""
        previous = Transition(*self.previous_step) if self.previous_step else None
        self.previous_step = list(step)
        if previous is None:
            return []
        # delta = R + gamma q(S', A') - q(S, A)
        gamma = self.config.reward.gamma
        env_indices = np.arange(len(step.actions))
        q_values = self.model(previous.features)[env_indices, previous.actions]
        next_q_values = self.model(step.features)[env_indices, step.actions]
        td_errors = previous.rewards + gamma * next_q_values * ~previous.terminals - q_values
        td_errors[previous.episode_ends & ~previous.terminals] = 0  # after a truncation, S' is in the next episode

        # z = z + grad q(S, A);  w = w + alpha delta z;  z = gamma lambda z
        self.traces[env_indices, previous.actions] += previous.features
        scales = self.config.linear.alpha * anneal_factor * td_errors
        apply_and_decay_traces(self.model.weights, scales, self.traces, gamma * self.config.linear.trace_decay)
        self.traces[previous.terminals | previous.episode_ends] = 0
        return [{"loss": float(np.mean(td_errors**2) / 2), "mean_q": float(q_values.mean())}]
