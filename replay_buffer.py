"""The replay memory: storage for the latest steps, a sampler, and n-step returns."""

from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from torch import Tensor

from pocketdqn.config.groups import Config, ReplayConfig
from pocketdqn.envs.vector import StepResult
from pocketdqn.kernels.sum_tree import SumTree
from pocketdqn.learning.prefetch import prefetch
from pocketdqn.learning.storage import RingStorage, get_stack_size
from pocketdqn.storage.state import Stateful


class SampleIndices(NamedTuple):
    step_indices: np.ndarray
    env_indices: np.ndarray
    importance_weights: np.ndarray


class TransitionBatch(NamedTuple):
    indices: SampleIndices
    states: np.ndarray  # (batch, 4, 84, 84) uint8; a tensor if the frames are on a GPU
    actions: np.ndarray
    returns: np.ndarray  # r + gamma r' + ..., over n steps or until the episode ends
    discounts: np.ndarray  # the factor on the next state's value: gamma^n, or 0 after a terminal
    next_states: np.ndarray
    importance_weights: np.ndarray


class ReplayBuffer(Stateful):
    STATE_KEYS: ClassVar = {"storage": "storage", "sampler": "sampler", "n_step": "n_step", "gamma": "gamma"}

    def __init__(self, storage: ReplayStorage, sampler: Sampler, n_step: int, gamma: float) -> None:
        self.storage = storage
        self.sampler = sampler
        self.n_step = n_step
        self.gamma = gamma
        self._initial_gamma = gamma

    def add(self, observations: np.ndarray, actions: np.ndarray, result: StepResult) -> None:
        self.storage.add(observations, actions, result)
        self.sampler.on_add(self.storage)

    def sample_batches[Batch](
        self, batch_count: int, progress_fraction: float, transform: Callable[[TransitionBatch], Batch]
    ) -> Iterator[Batch]:
        """Yield `batch_count` transformed batches, or none if no transition is complete. Other cores load them."""
        config = self.sampler.config
        if not self.storage.get_valid_steps(config.n_step):
            return iter(())
        if config.final_n_step or config.final_gamma:  # extension
            self.n_step, self.gamma = anneal_horizon(config, self._initial_gamma, progress_fraction)
        samples = [self.sampler.sample(self.storage, progress_fraction) for _ in range(batch_count)]
        return prefetch(lambda indices: transform(self.get_transitions(indices)), samples)

    def update_priorities(self, indices: SampleIndices, td_errors: Tensor) -> None:
        self.sampler.update_priorities(self.storage, indices, td_errors)

    def get_transitions(self, indices: SampleIndices) -> TransitionBatch:
        storage = self.storage
        steps, envs, importance_weights = indices
        window = (steps[:, None] + np.arange(self.n_step)) % storage.capacity_per_env, envs[:, None]
        terminals = storage.terminals[window]
        after_terminal = terminals.cumsum(axis=1) > terminals
        from_truncation = (storage.episode_ends[window] & ~terminals).cumsum(axis=1) > 0
        included = ~after_terminal & ~from_truncation  # (batch, n): the steps whose rewards are in the return
        step_counts = included.sum(axis=1)
        returns = (storage.rewards[window] * included) @ self.gamma ** np.arange(self.n_step)
        discounts = np.where((terminals & included).any(axis=1), 0, self.gamma**step_counts)
        return TransitionBatch(
            indices,
            storage.get_stacked_states(steps, envs),
            storage.actions[steps % storage.capacity_per_env, envs].astype(np.int64),
            returns.astype(np.float32),
            discounts.astype(np.float32),
            storage.get_stacked_states(steps + step_counts, envs),
            importance_weights,
        )


class ReplayStorage(RingStorage):
    """One entry per step and environment: the state's newest frame, the action and its outcome."""

    STATE_KEYS: ClassVar = RingStorage.STATE_KEYS | {"history": "stack_size", "resets": "episode_ends"}

    def __init__(self, capacity: int, num_envs: int, observation_space: Box) -> None:
        super().__init__(capacity, num_envs, observation_space.shape[-2:], observation_space.dtype)
        self.stack_size = get_stack_size(observation_space.shape)
        self._observation_shape = observation_space.shape
        shape = (self.capacity_per_env, num_envs)
        self.actions = np.zeros(shape, np.uint8)
        self.rewards = np.zeros(shape, np.float32)
        self.terminals = np.zeros(shape, bool)  # no later reward is part of this step's return
        self.episode_ends = np.zeros(shape, bool)  # the next entry starts a new episode

    def add(self, observations: np.ndarray, actions: np.ndarray, result: StepResult) -> None:
        row = self.add_count % self.capacity_per_env
        self.frames.write(row, observations[:, -1] if observations.ndim > 2 else observations)  # a vector has no stack
        self.actions[row] = actions
        self.rewards[row] = result.rewards
        self.terminals[row] = result.terminals
        self.episode_ends[row] = result.episode_ends
        self.add_count += 1

    def get_valid_steps(self, n_step: int) -> range:
        """Return the step indices whose earlier frames are still stored and whose next `n_step` steps exist."""
        return range(max(0, self.add_count - self.capacity_per_env) + self.stack_size - 1, self.add_count - n_step)

    def is_truncated(self, steps: np.ndarray | int, envs: np.ndarray) -> np.ndarray:
        """The frame after a time limit is not stored, so the step that reaches the limit must not be sampled."""
        rows = steps % self.capacity_per_env
        return self.episode_ends[rows, envs] & ~self.terminals[rows, envs]

    def get_stacked_states(self, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """Rebuild each state from its last frames, repeating an episode's first frame in place of earlier ones."""
        lags = np.arange(self.stack_size)
        earlier_rows = (steps[:, None] - lags[1:]) % self.capacity_per_env
        in_episode = self.episode_ends[earlier_rows, envs[:, None]].cumsum(axis=1) == 0
        frame_steps = steps[:, None] - np.minimum(lags[::-1], in_episode.sum(axis=1, keepdims=True))
        return self.frames.read(frame_steps % self.capacity_per_env, envs[:, None]).reshape(
            -1, *self._observation_shape
        )


class UniformSampler(Stateful):
    """Mnih et al. 2015: every stored transition is equally likely, with replacement."""

    STATE_KEYS: ClassVar = {"random": "rng"}

    def __init__(self, config: ReplayConfig, rng: np.random.Generator) -> None:
        self.config = config
        self.rng = rng

    def sample(self, storage: ReplayStorage, progress_fraction: float) -> SampleIndices:
        valid_steps = storage.get_valid_steps(self.config.n_step)
        steps, envs = np.empty((2, self.config.batch_size), np.int64)
        pending = np.ones(self.config.batch_size, bool)
        while count := pending.sum():
            if self.config.recency == 1:
                steps[pending] = self.rng.integers(valid_steps.start, valid_steps.stop, count)
            else:
                ages = favor_recent(self.rng.random(count), self.config.recency)
                steps[pending] = valid_steps[-1] - (ages * len(valid_steps)).astype(int)
            envs[pending] = self.rng.integers(storage.num_envs, size=count)
            pending = storage.is_truncated(steps, envs)
        return SampleIndices(steps, envs, np.ones(self.config.batch_size, np.float32))

    def on_add(self, storage: ReplayStorage) -> None:
        """Uniform sampling keeps no index."""

    def update_priorities(self, storage: ReplayStorage, indices: SampleIndices, td_errors: Tensor) -> None:
        """Uniform sampling ignores the TD errors."""


class PrioritizedSampler(Stateful):
    """Schaul et al. 2016: a transition's probability is proportional to |its latest TD error|^alpha."""

    STATE_KEYS: ClassVar = {"random": "rng", "priorities": "priorities", "highest": "max_priority"}
    PRIORITY_EPSILON = 1e-3  # keeps every sampling probability above 0

    def __init__(self, config: ReplayConfig, rng: np.random.Generator, entry_count: int) -> None:
        self.config = config
        self.rng = rng
        self.priorities = SumTree(entry_count)  # 0 for entries that must not be sampled
        self.max_priority = 1.0

    def sample(self, storage: ReplayStorage, progress_fraction: float) -> SampleIndices:
        config = self.config
        oldest_step = storage.get_valid_steps(config.n_step)[0]
        quantiles = (
            np.arange(config.batch_size) + self.rng.random(config.batch_size)
        ) / config.batch_size  # stratified
        if config.recency != 1:  # age is measured in cumulative priority, backwards from the ring's write position
            oldest_quantile = self.priorities.get_prefix_fraction(int(get_leaf_indices(storage, oldest_step, 0)))
            quantiles = (oldest_quantile - favor_recent((oldest_quantile - quantiles) % 1, config.recency)) % 1
        leaves = self.priorities.query(quantiles)
        rows, envs = np.divmod(leaves, storage.num_envs)
        # Weights of probability^-beta correct the sampling bias, fully at the end of training. The largest is 1.
        beta = config.importance_start + (1 - config.importance_start) * progress_fraction
        weights = self.priorities[leaves] ** -beta
        steps = oldest_step + (rows - oldest_step) % storage.capacity_per_env
        return SampleIndices(steps, envs, (weights / weights.max()).astype(np.float32))

    def on_add(self, storage: ReplayStorage) -> None:
        """Remove the step that is no longer valid, and give the newly complete one the maximum priority."""
        if valid_steps := storage.get_valid_steps(self.config.n_step):
            envs = np.arange(storage.num_envs)
            self.priorities[get_leaf_indices(storage, valid_steps[0] - 1, envs)] = 0
            new_priorities = self.max_priority * ~storage.is_truncated(valid_steps[-1], envs)
            self.priorities[get_leaf_indices(storage, valid_steps[-1], envs)] = new_priorities

    def update_priorities(self, storage: ReplayStorage, indices: SampleIndices, td_errors: Tensor) -> None:
        magnitudes = np.nan_to_num(np.abs(td_errors.cpu().numpy()))  # TrainingState reports a divergence later
        priorities = (magnitudes.astype(float) + self.PRIORITY_EPSILON) ** self.config.priority_exponent
        self.priorities[get_leaf_indices(storage, indices.step_indices, indices.env_indices)] = priorities
        self.max_priority = max(self.max_priority, float(priorities.max()))


type Sampler = UniformSampler | PrioritizedSampler


def get_leaf_indices(storage: ReplayStorage, steps: np.ndarray | int, envs: np.ndarray | int) -> np.ndarray:
    return np.asarray(steps % storage.capacity_per_env * storage.num_envs + envs)


def build_replay_buffer(config: Config, observation_space: Box) -> ReplayBuffer:
    storage = ReplayStorage(config.replay.replay_size, config.env.envs, observation_space)
    if config.device == "cuda" and not config.replay.random_shift:  # shifts are applied to arrays
        storage.frames.mirror_to_device(config.device)
    rng = np.random.default_rng([config.seed, 1])
    sampler: Sampler = UniformSampler(config.replay, rng)
    if config.replay.prioritized:
        sampler = PrioritizedSampler(config.replay, rng, storage.actions.size)
    return ReplayBuffer(storage, sampler, config.replay.n_step, config.reward.gamma)


# Extensions that are not in the papers.


def anneal_horizon(config: ReplayConfig, gamma: float, progress_fraction: float) -> tuple[int, float]:
    """Return (n_step, gamma), which move to their final values over the first half of training, as in BBF."""
    fraction = min(1, 2 * progress_fraction)
    n_step = config.n_step * ((config.final_n_step or config.n_step) / config.n_step) ** fraction
    return round(n_step), gamma + fraction * ((config.final_gamma or gamma) - gamma)


def favor_recent(ages: np.ndarray, recency: float) -> np.ndarray:
    """Skew ages in [0, 1) towards 0, so that a new discovery is replayed soon however full the storage is."""
    return ages**recency
