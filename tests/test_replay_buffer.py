from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import make_config
from hypothesis import given
from hypothesis import strategies as st

from pocketdqn.envs.vector import StepResult
from pocketdqn.kernels.sum_tree import SumTree
from pocketdqn.learning.storage import CompressedFrameStorage, compress_frame
from replay_buffer import SampleIndices, build_replay_buffer, get_leaf_indices

GAMMA = 0.5
OBSERVATION_SHAPE = (4, 2, 2)


class Step(NamedTuple):
    state: np.ndarray
    action: int
    reward: int
    terminal: bool
    episode_end: bool

    @property
    def is_truncated(self):
        return self.episode_end and not self.terminal


def make_replay(num_envs=2, capacity_per_env=20, n_step=3, **flags):
    flags |= {"envs": num_envs, "replay_size": num_envs * capacity_per_env, "n_step": n_step}
    config = make_config(batch_size=1, gamma=GAMMA, **flags)
    return build_replay_buffer(config, Box(0, 255, OBSERVATION_SHAPE, np.uint8))


def fill_replay(replay, round_count=50, seed=0):
    """Add random steps to `replay`, and return the same data as one list of Steps per environment."""
    rng = np.random.default_rng(seed)
    num_envs = replay.storage.num_envs
    trajectories = [[] for _ in range(num_envs)]
    states = np.zeros((num_envs, *OBSERVATION_SHAPE), np.uint8)
    episode_ends = np.ones(num_envs, bool)
    for _ in range(round_count):
        frames = rng.integers(256, size=(num_envs, 1, 2, 2), dtype=np.uint8)
        states = np.where(episode_ends[:, None, None, None], frames, np.concatenate([states[:, 1:], frames], axis=1))
        actions = rng.integers(6, size=num_envs)
        rewards = rng.integers(-1, 2, num_envs)
        terminals, episode_ends = rng.random((2, num_envs)) < 0.15  # life losses, terminations and truncations
        replay.add(states, actions, StepResult(rewards, terminals, episode_ends, []))
        for trajectory, *fields in zip(trajectories, states, actions, rewards, terminals, episode_ends, strict=True):
            trajectory.append(Step(*fields))
    return trajectories


def add_zero_step(replay):
    replay.add(np.zeros((2, *OBSERVATION_SHAPE), np.uint8), [0, 0], StepResult(*np.zeros((3, 2)), []))


def sample_indices(replay, sample_count, progress_fraction=0):
    object.__setattr__(
        replay.sampler.config, "batch_size", sample_count
    )  # bypasses validation: it may exceed replay_size
    return replay.sampler.sample(replay.storage, progress_fraction)


def list_valid_indices(trajectories):
    """Return the (step, env) pairs that can be sampled, for the defaults of `make_replay` and `fill_replay`."""
    return {(step, env) for step in range(33, 47) for env in (0, 1) if not trajectories[env][step].is_truncated}


def compute_reference_transition(trajectory, start, n_step):
    """Return the n-step return, the discount and the next state (None after a terminal)."""
    assert not trajectory[start].is_truncated
    n_step_return = 0.0
    for step_count, step in enumerate(trajectory[start : start + n_step + 1]):
        if step_count == n_step or step.is_truncated:
            return n_step_return, GAMMA**step_count, step.state
        n_step_return += GAMMA**step_count * step.reward
        if step.terminal:
            return n_step_return, 0, None
    pytest.fail(f"step {start} has fewer than {n_step} successors")


@pytest.mark.parametrize(("prioritized", "recency"), [(False, 1), (False, 10), (True, 3)])
@given(st.integers(0, 9999), st.integers(1, 3), st.integers(12, 30), st.integers(1, 5), st.integers(15, 90))
def test_transitions_match_reference(prioritized, recency, seed, num_envs, capacity_per_env, n_step, round_count):
    replay = make_replay(num_envs, capacity_per_env, n_step, prioritized=prioritized, recency=recency)
    trajectories = fill_replay(replay, round_count, seed)
    indices = sample_indices(replay, 40)
    batch = replay.get_transitions(indices)
    assert indices.step_indices.min() >= round_count - capacity_per_env + 3
    for row, (step, env) in enumerate(zip(indices.step_indices, indices.env_indices, strict=True)):
        n_step_return, discount, next_state = compute_reference_transition(trajectories[env], step, n_step)
        assert np.array_equal(batch.states[row], trajectories[env][step].state)
        assert batch.actions[row] == trajectories[env][step].action
        assert batch.returns[row] == pytest.approx(n_step_return)
        assert batch.discounts[row] == pytest.approx(discount)
        if next_state is not None:
            assert np.array_equal(batch.next_states[row], next_state)


@pytest.mark.parametrize("prioritized", [False, True])
def test_sampling_is_initially_uniform_over_valid_steps(prioritized):
    replay = make_replay(prioritized=prioritized)
    trajectories = fill_replay(replay)
    pairs, counts = np.unique(np.stack(sample_indices(replay, 30_000)[:2], axis=1), axis=0, return_counts=True)
    assert set(map(tuple, pairs.tolist())) == list_valid_indices(trajectories)
    assert counts.max() < 1.25 * counts.min()


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("round_count", [15, 43, 50, 57])  # a partly filled ring, then several write positions
@pytest.mark.parametrize("recency", [1, 3])
def test_recency_sampling_matches_power_law_cdf(prioritized, round_count, recency):
    replay = make_replay(prioritized=prioritized, recency=recency)
    for _ in range(round_count):
        add_zero_step(replay)
    valid_steps = replay.storage.get_valid_steps(replay.n_step)
    counts_by_age = np.bincount(valid_steps[-1] - sample_indices(replay, 50_000).step_indices)
    relative_ages = np.arange(1, len(valid_steps) + 1) / len(valid_steps)
    assert counts_by_age.cumsum() / 50_000 == pytest.approx(relative_ages ** (1 / recency), abs=0.01)


def test_recency_sampling_covers_all_valid_steps():
    replay = make_replay(recency=10)
    trajectories = fill_replay(replay)
    assert set(zip(*sample_indices(replay, 30_000)[:2], strict=True)) == list_valid_indices(trajectories)


@given(st.integers(0, 9999), st.integers(1, 70))
def test_sum_tree_matches_cumulative_sum(seed, capacity):
    rng = np.random.default_rng(seed)
    tree = SumTree(capacity)
    priorities = np.zeros(capacity)
    for _ in range(5):
        indices = rng.integers(capacity, size=20)
        tree[indices] = priorities[indices] = np.append(rng.integers(3, size=19), 1)
        quantiles = rng.random(50)
        expected_indices = np.searchsorted(priorities.cumsum(), quantiles * priorities.sum(), side="right")
        expected_fractions = (priorities.cumsum() - priorities) / priorities.sum()
        assert np.array_equal(tree.query(quantiles), expected_indices)
        assert priorities[tree.query(np.array([0.0, 1.0]))].all()
        assert [tree.get_prefix_fraction(index) for index in range(capacity)] == list(expected_fractions)


def make_prioritized_replay():
    """Return a replay with random TD errors, its valid (step, env) pairs, and their expected priorities."""
    replay = make_replay(prioritized=True)
    pairs = np.array(sorted(list_valid_indices(fill_replay(replay)))).T
    td_errors = np.random.default_rng(0).normal(0, 2, pairs.shape[1])
    replay.update_priorities(SampleIndices(*pairs, None), torch.tensor(td_errors))
    return replay, pairs, (np.abs(td_errors) + 1e-3) ** 0.6


@pytest.mark.parametrize(("progress_fraction", "beta"), [(0, 0.4), (0.5, 0.7), (1, 1)])
def test_prioritized_probabilities_and_weights_match_formula(progress_fraction, beta):
    replay, pairs, priorities = make_prioritized_replay()
    indices = sample_indices(replay, 50_000, progress_fraction)
    sampled_pairs, first_rows, counts = np.unique(np.stack(indices[:2]), axis=1, return_index=True, return_counts=True)
    assert np.array_equal(sampled_pairs, pairs)
    assert counts / 50_000 == pytest.approx(priorities / priorities.sum(), abs=1e-4)
    assert indices.importance_weights[first_rows] == pytest.approx((priorities / priorities.min()) ** -beta)


def test_prioritized_sampler_gives_new_step_max_priority():
    replay, _, priorities = make_prioritized_replay()
    add_zero_step(replay)
    new_leaves = get_leaf_indices(replay.storage, 47, np.arange(2))
    assert replay.sampler.priorities[new_leaves].max() == pytest.approx(priorities.max())


def test_transition_bootstraps_after_truncation_but_not_termination():
    replay = make_replay()
    for step in range(10):
        episode_ends = np.array([step == 5] * 2)
        result = StepResult([1, 1], episode_ends & [False, True], episode_ends, [])
        replay.add(np.full((2, *OBSERVATION_SHAPE), step, np.uint8), [0, 0], result)
    batch = replay.get_transitions(SampleIndices(np.array([3, 3]), np.array([0, 1]), np.ones(2)))
    assert batch.returns.tolist() == [1.5, 1.75]
    assert batch.discounts.tolist() == [0.25, 0]
    assert batch.next_states[0, :, 0, 0].tolist() == [2, 3, 4, 5]


def test_frame_storage_round_trips(real_states):
    noise = np.random.default_rng(0).integers(256, size=(12, 84, 84), dtype=np.uint8)
    frames = np.stack([noise, *(states[:, -1] for states in real_states.values())])
    storage = CompressedFrameStorage(4, 12, (84, 84))
    for row, row_frames in enumerate(frames):
        storage.write(row, row_frames)
    assert np.array_equal(storage.read(np.arange(4)[:, None], np.arange(12)), frames)


def test_frame_storage_round_trips_multi_block_frames():
    frames = np.random.default_rng(0).integers(4, size=(2, 300, 300), dtype=np.uint8)
    storage = CompressedFrameStorage(1, 2, (300, 300))
    storage.write(0, frames)
    assert np.array_equal(storage.read(np.array([0, 0]), np.array([1, 0])), frames[::-1])


def test_compress_frame_adds_four_bytes_to_noise():
    noise = np.random.default_rng(0).integers(256, size=(84, 84), dtype=np.uint8)
    assert len(compress_frame(noise)) == 84 * 84 + 4


def test_compress_frame_shrinks_pong_tenfold(real_states):
    assert len(compress_frame(real_states["Pong"][-1, -1])) < 84 * 84 / 10
