"""The weights and the transition type that Sarsa and REINFORCE share."""

from typing import Any, NamedTuple

import numpy as np
import torch

from pocketdqn.storage.state import require_keys


class Transition(NamedTuple):
    states: np.ndarray  # S; every field has one entry per environment
    features: np.ndarray  # x(S)
    actions: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray  # no later reward is part of this step's return
    episode_ends: np.ndarray  # the episode was terminated or truncated


class LinearModel:
    """Computes w_a . x(s) per action: Sarsa's action value, or REINFORCE's preference. `model.pt` stores it."""

    def __init__(self, feature_count: int, num_actions: int) -> None:
        self.weights = np.zeros((num_actions, feature_count), np.float32)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights.T

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"weights": torch.from_numpy(self.weights)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_keys("LinearModel", state, ["weights"])
        self.weights = np.asarray(state["weights"], np.float32).reshape(self.weights.shape).copy()


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)
