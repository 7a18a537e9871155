"""Training environments that step in worker processes while the caller learns."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from pocketdqn.storage.state import StateError, get_state, require_keys, set_state
from pocketdqn.system.worker import SPAWN, Worker


class StepResult(NamedTuple):
    """The outcome of one step. The arrays have one entry per environment."""

    rewards: np.ndarray
    terminals: np.ndarray  # no later reward is part of this step's return
    episode_ends: np.ndarray  # the episode was terminated or truncated, and the environment has been reset
    episode_statistics: list[tuple[float, int]]  # the raw return and the length of each episode that ended


class SubprocessVectorEnv:
    """Runs `make_env(seed)` for each seed, so results do not depend on `num_workers`. Ended episodes reset at once.

    An environment needs discrete actions and `info["episode"]` at the end of an episode. It may override
    `terminated` for learning with `info["terminal"]`.
    """

    def __init__(
        self,
        make_env: Callable[[int], gym.Env],
        seeds: list[int],
        num_workers: int,
        space: Any,
        num_actions: int,
        defer: Callable[..., Callable[[], StepResult]] = functools.partial,
    ) -> None:
        """`space` is the observation space. `defer` queues a step behind prefetched batches, which need its core."""
        self._defer = defer
        self.observation_space = space
        self.restarted_indices: list[int] = []  # the environments whose episodes load_state_dict had to restart
        self.num_actions = num_actions
        dtype = np.dtype((space.dtype, space.shape))
        memory = SPAWN.RawArray("B", len(seeds) * dtype.itemsize)  # anonymous, so it cannot outlive its processes
        self._observations = np.frombuffer(memory, dtype)
        self._shards = np.array_split(np.arange(len(seeds)), min(num_workers, len(seeds)))
        self._workers = [
            Worker(functools.partial(_EnvShard, make_env, {int(index): seeds[index] for index in shard}, dtype), memory)
            for shard in self._shards
        ]
        self._call_async("reset")

    def get_observations(self) -> np.ndarray:
        self._call_wait()
        return self._observations.copy()

    def step_async(self, actions: np.ndarray) -> None:
        self._get_step_result = self._defer(self._step, actions)

    def step_wait(self) -> StepResult:
        return self._get_step_result()

    def _step(self, actions: np.ndarray) -> StepResult:
        self._call_async("step", actions.tolist())
        rewards, terminals, statistics = zip(*self._call_wait(), strict=True)
        episode_ends = np.array([entry is not None for entry in statistics])
        ended = [entry for entry in statistics if entry]
        return StepResult(np.array(rewards, np.float32), np.array(terminals), episode_ends, ended)

    def state_dict(self) -> dict[str, Any]:
        observations = self.get_observations()
        self._call_async("get_states")
        return {"states": observations, "games": self._call_wait()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_keys(type(self).__name__, state, ["states", "games"])
        self._call_wait()
        self._call_async("set_states", state["games"])
        outcomes = self._call_wait()
        for outcome in outcomes:
            if isinstance(outcome, StateError):
                raise outcome
        is_restored = np.array(outcomes)
        self._observations[is_restored] = state["states"][is_restored]
        self.restarted_indices = np.flatnonzero(~is_restored).tolist()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _call_async(self, method: str, *per_env_arguments: list[Any]) -> None:
        for worker, shard in zip(self._workers, self._shards, strict=True):
            worker.call_async(method, *(values[shard[0] : shard[-1] + 1] for values in per_env_arguments))
        self._is_pending = True

    def _call_wait(self) -> list[Any]:
        results = [result for worker in self._workers if self._is_pending for result in worker.call_wait()]
        self._is_pending = False
        return results


class _EnvShard:
    """One worker's environments, which write their observations to shared memory."""

    def __init__(self, make_env: Callable[[int], gym.Env], seeds: dict[int, int], dtype: np.dtype, memory: Any) -> None:
        self.observations = np.frombuffer(memory, dtype)
        self.envs = {index: make_env(seed) for index, seed in seeds.items()}

    def reset(self) -> list[None]:
        for index, env in self.envs.items():
            self.observations[index] = env.reset()[0]
        return []

    def step(self, actions: list[int]) -> list[tuple]:
        results = []
        for (index, env), action in zip(self.envs.items(), actions, strict=True):
            observation, reward, terminated, truncated, info = env.step(action)
            statistics = (info["episode"]["r"], info["episode"]["l"]) if terminated or truncated else None
            self.observations[index] = env.reset()[0] if statistics else observation
            results.append((float(reward), bool(info.get("terminal", terminated)), statistics))
        return results

    def get_states(self) -> list[Any]:
        return [get_state(env) for env in self.envs.values()]

    def set_states(self, states: list[Any]) -> list[bool | StateError]:
        """Return whether each episode was restored or had to be restarted, or a mismatch for the parent to raise."""
        outcomes: list[bool | StateError] = []
        for (index, env), state in zip(self.envs.items(), states, strict=True):
            try:
                set_state(env, state)
            except StateError as error:
                return [error]
            outcomes.append(getattr(env.unwrapped, "is_restored", True))
            if not outcomes[-1]:
                self.observations[index] = env.reset()[0]
        return outcomes
