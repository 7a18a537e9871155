"""REINFORCE with a linear softmax policy and an optional baseline: Sutton and Barto, sections 13.3 and 13.4."""

from typing import ClassVar

import numpy as np

from pocketdqn.config.groups import Config
from pocketdqn.linear.features import Features
from pocketdqn.linear.model import LinearModel, Transition, softmax
from pocketdqn.storage.state import Stateful

BATCH_SIZE = 16  # consecutive steps of an episode per update


class Reinforce(Stateful):
    """pi(a | s) is proportional to exp(theta_a . x(s)), and the baseline is v(s) = w . x(s)."""

    STATE_KEYS: ClassVar = {"random": "rng", "linear": "model", "baseline": "baseline", "episodes": "trajectories"}

    def __init__(self, config: Config, features: Features, num_actions: int) -> None:
        self.config = config
        self._compute_features = features
        self.rng = np.random.default_rng([config.seed, 2])
        self.model = LinearModel(features.size, num_actions)
        self.baseline = np.zeros(features.size, np.float32)  # stays 0 with --no-baseline
        self.trajectories: list[list[list[float]]] = [[] for _ in range(config.env.envs)]  # rows of (A, R, *S)

    def act(self, features: np.ndarray) -> np.ndarray:
        """Sample one action per environment from pi, with the Gumbel-max trick."""
        logits = self.model(features)
        return (logits + self.rng.gumbel(size=logits.shape)).argmax(axis=1)

    def learn(self, step: Transition, anneal_factor: float) -> list[dict[str, float]]:
        """Store `step`, and update on each trajectory that it completes. Return the metrics of each update."""
        rows = np.column_stack([step.actions, step.rewards, step.states]).tolist()
        metrics = []
        for trajectory, row, is_done in zip(self.trajectories, rows, step.terminals | step.episode_ends, strict=True):
            trajectory.append(row)
            if is_done:
                table = np.array(trajectory, np.float32)
                returns = self.compute_returns(table[:, 1])
                for start in range(0, len(trajectory), BATCH_SIZE):
                    batch = slice(start, start + BATCH_SIZE)
                    features = self._compute_features(table[batch, 2:])
                    metrics.append(self.update(features, table[batch, 0].astype(int), returns[batch], anneal_factor))
                trajectory.clear()
        return metrics

    def compute_returns(self, rewards: np.ndarray) -> np.ndarray:
        returns = rewards.copy()
        for t in reversed(range(len(returns) - 1)):
            returns[t] += self.config.reward.gamma * returns[t + 1]  # G_t = R_t+1 + gamma G_t+1
        return returns

    def update(self, features: np.ndarray, actions: np.ndarray, returns: np.ndarray, anneal_factor: float) -> dict:
        # delta = G - v(S);  w = w + alpha_w delta x(S);  theta = theta + alpha delta grad ln pi(A | S)
        advantages = returns - features @ self.baseline
        if self.config.linear.baseline:
            self.baseline += self.config.linear.baseline_alpha * advantages @ features
        step_size = self.config.linear.alpha * anneal_factor
        self.model.weights += step_size * self.compute_gradient(features, actions, advantages)
        return {"loss": float(np.mean(advantages**2) / 2), "mean_q": float(returns.mean())}

    def compute_gradient(self, features: np.ndarray, actions: np.ndarray, advantages: np.ndarray) -> np.ndarray:
        """Return the sum of delta grad ln pi(A | S). The gradient for theta_a is x(S) ([a = A] - pi(a | S))."""
        probabilities = softmax(self.model(features))
        one_hot_actions = np.eye(probabilities.shape[1], dtype=np.float32)[actions]
        return (advantages[:, None] * (one_hot_actions - probabilities)).T @ features
