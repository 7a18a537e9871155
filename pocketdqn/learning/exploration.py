"""Temporally extended epsilon-greedy exploration, after Dabney et al. 2021."""

from typing import ClassVar

import numpy as np

from pocketdqn.storage.state import Stateful


class ActionRepeater(Stateful):
    """Holds each choice, a random action or the greedy policy, for a log-uniform 1 to `max_steps` steps.

    Both kinds of choice are held equally long, so epsilon remains the fraction of random steps.
    """

    STATE_KEYS: ClassVar = {"held_actions": "held_actions", "is_greedy": "is_greedy", "steps_left": "steps_left"}

    def __init__(self, num_envs: int, max_steps: int) -> None:
        self._max_steps = max_steps
        self.held_actions = np.zeros(num_envs, np.int64)
        self.is_greedy = np.zeros(num_envs, bool)
        self.steps_left = np.zeros(num_envs, np.int64)

    def hold_choices(
        self, random_actions: np.ndarray, is_greedy: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return both arrays, with the earlier choice in each environment that still holds one."""
        is_new = self.steps_left == 0
        self.held_actions[is_new] = random_actions[is_new]
        self.is_greedy[is_new] = is_greedy[is_new]
        self.steps_left[is_new] = (self._max_steps + 1) ** rng.random(is_new.sum())
        self.steps_left -= 1
        return self.held_actions.copy(), self.is_greedy.copy()
