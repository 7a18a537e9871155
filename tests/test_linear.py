"""The linear agents, on problems with known solutions and on Atari games."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_run, inject_step_callbacks, interrupt, load_weights, make_config, read_json
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pocketdqn.config.groups import Config, EnvConfig
from pocketdqn.envs.atari import AtariEnv
from pocketdqn.kernels.traces import apply_and_decay_traces
from pocketdqn.linear.algorithm import LinearAlgorithm
from pocketdqn.linear.features import Axis, RadialBasisFunctions, TileCoding, make_features
from pocketdqn.linear.model import Transition, softmax
from pocketdqn.linear.reinforce import Reinforce
from pocketdqn.linear.sarsa import Sarsa
from pocketdqn.linear.tracking import Tracker
from preprocessing import wrap_rewards

AXES = [Axis(-4, 4, 2), Axis(0, 9, 4)]
POINTS = st.tuples(st.floats(-6, 6), st.floats(-2, 12))
BREAKOUT_TILES = ["--game", "Breakout", "--agent", "tiles"]


class OneHotFeatures:
    def __init__(self, size):
        self.size = size

    def __call__(self, states):
        return np.eye(self.size, dtype=np.float32)[states[:, 0].astype(int)]


class ConstantFeatures:
    size = 1

    def __call__(self, states):
        return np.ones((len(states), 1), np.float32)


def train_on_toy_env(agent, compute_features, reset, step, round_count):
    """`reset()` returns initial states, and `step(states, actions)` returns (next_states, rewards, terminals)."""
    states = reset()
    for round_index in range(round_count):
        features = compute_features(states)
        actions = agent.act(features)
        next_states, rewards, terminals = step(states, actions)
        transition = Transition(states, features, actions, rewards.astype(np.float32), terminals, terminals)
        agent.learn(transition, anneal_factor=1 - round_index / round_count)
        states = np.where(terminals[:, None], reset(), next_states)


@given(POINTS, POINTS)
def test_tile_coding_overlap_counts_shared_cells(first_point, second_point):
    points = np.array([first_point, second_point])
    features = TileCoding(AXES, tiling_count=4)(points)
    shared_count = 0
    for tiling in range(4):
        offset = np.array([tiling, 3 * tiling % 4]) / 4
        cells = np.floor((points.clip([-4, 0], [4, 9]) - [-4, 0]) / [2, 4] + offset)
        shared_count += np.array_equal(*cells)
    assert features.sum(axis=1).tolist() == [4, 4]
    assert features[0] @ features[1] == shared_count


@given(POINTS)
def test_radial_basis_functions_are_normalized_gaussians(point):
    centers = np.array(list(itertools.product([-4, -2, 0, 2, 4], [-1.5, 2.5, 6.5, 10.5])))
    distances = (np.clip(point, [-4, 0], [4, 9]) - centers) / (RadialBasisFunctions.SIGMA * np.array([2, 4]))
    gaussians = np.exp(-(distances**2).sum(axis=1) / 2)
    np.testing.assert_allclose(RadialBasisFunctions(AXES)(np.array([point]))[0], gaussians / gaussians.sum(), atol=1e-6)


@pytest.mark.parametrize("agent", ["tiles", "rbf"])
def test_features_depend_on_speeds_only_with_velocity(agent):
    states = np.float32([[5, 40, 2, 2, 0], [5, 40, -2, -2, 4]])
    assert np.array_equal(*make_features(make_config(agent=agent, velocity=False))(states))
    assert not np.allclose(*make_features(make_config(agent=agent))(states))


@given(st.integers(0, 999), st.integers(1, 60))
def test_trace_kernel_matches_numpy(seed, feature_count):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(2, feature_count)).astype(np.float32)
    scales = rng.normal(size=3).astype(np.float32)
    traces = (rng.random((3, 2, feature_count)) * (rng.random((3, 2, feature_count)) < 0.1)).astype(np.float32)
    expected_weights = weights + np.tensordot(scales, traces, axes=1)
    expected_traces = 0.7 * traces
    apply_and_decay_traces(weights, scales, traces, 0.7)
    np.testing.assert_allclose(weights, expected_weights, atol=2e-6)
    np.testing.assert_allclose(traces, expected_traces, atol=2e-6)


@pytest.mark.parametrize("trace_decay", [0, 0.8])
def test_sarsa_converges_on_random_walk(trace_decay):
    """Five states, a random policy and a reward of 1 for the right exit: state i has the value (i + 1) / 6."""

    def step(states, actions):
        states = states + 2 * actions[:, None] - 1
        return states, states[:, 0] == 5, (states[:, 0] < 0) | (states[:, 0] == 5)

    features = OneHotFeatures(5)
    agent = Sarsa(make_config(agent="tiles", epsilon=1, gamma=1, alpha=0.02, trace_decay=trace_decay), features, 2)
    train_on_toy_env(agent, features, lambda: np.full((16, 1), 2), step, round_count=4000)
    np.testing.assert_allclose(agent.model.weights, np.array([range(5), range(2, 7)]) / 6, atol=0.04)


def test_eligibility_trace_decays_and_resets_at_episode_end():
    features = OneHotFeatures(7)
    agent = Sarsa(make_config(agent="tiles", envs=1, gamma=0.5, trace_decay=0.5, alpha=1), features, 1)
    # A life loss after state 0, a truncation after state 2, and a reward after state 5.
    trajectory = [(0, 1, 0), (0, 0, 0), (9, 0, 1), (0, 0, 0), (0, 0, 0), (16, 0, 0), (0, 0, 0)]
    for state, (reward, terminal, episode_end) in enumerate(trajectory):
        states = np.array([[state]])
        flags = np.array([[terminal], [episode_end]], bool)
        agent.learn(Transition(states, features(states), np.array([0]), np.float32([reward]), *flags), 1)
    assert agent.model.weights.tolist() == [[0, 0, 0, 1, 4, 16, 0]]


@pytest.mark.parametrize(
    ("features", "alpha"), [(TileCoding([Axis(-1, 1, 0.4)], 8), 0.005), (RadialBasisFunctions([Axis(-1, 1, 0.2)]), 0.1)]
)
def test_sarsa_approximates_smooth_reward(features, alpha):
    def step(states, actions):
        return states, np.sin(2 * states[:, 0]) * (2 * actions - 1), np.ones(16, bool)

    rng = np.random.default_rng(0)
    agent = Sarsa(make_config(agent="tiles", epsilon=0.5, alpha=alpha), features, 2)
    train_on_toy_env(agent, features, lambda: rng.uniform(-1, 1, (16, 1)), step, round_count=1500)
    states = np.linspace(-0.9, 0.9, 20)[:, None]
    np.testing.assert_allclose(agent.model(features(states)), np.sin(2 * states) * [-1, 1], atol=0.07)


@pytest.mark.parametrize("baseline", [False, True])
def test_reinforce_solves_short_corridor(baseline):
    """Sutton and Barto's example 13.1: the states are aliased, and the optimal P(right) is 2 - sqrt(2)."""

    def step(states, actions):
        states = np.maximum(0, states + np.where(states == 1, -1, 1) * (2 * actions[:, None] - 1))
        return states, -np.ones(16), states[:, 0] == 3

    config = make_config(agent="reinforce", gamma=1, alpha=1e-4, baseline=baseline, baseline_alpha=1e-3)
    agent = Reinforce(config, ConstantFeatures(), 2)
    agent.model.weights[0] = 2  # the initial P(right) is 0.12
    train_on_toy_env(agent, ConstantFeatures(), lambda: np.zeros((16, 1), int), step, round_count=6000)
    assert softmax(agent.model.weights[:, 0])[1] == pytest.approx(2 - np.sqrt(2), abs=0.05)
    if baseline:
        assert agent.baseline[0] < -5
    else:
        assert agent.baseline[0] == 0


@given(st.integers(0, 999))
def test_policy_gradient_matches_finite_differences(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(6, 4))
    actions = rng.integers(3, size=6)
    advantages = rng.normal(size=6)
    agent = Reinforce(make_config(agent="reinforce"), OneHotFeatures(4), 3)
    agent.model.weights = rng.normal(size=(3, 4))

    def compute_objective(perturbation):
        exponentials = np.exp(features @ (agent.model.weights + perturbation).T)
        return advantages @ np.log(exponentials[np.arange(6), actions] / exponentials.sum(axis=1))

    perturbations = 1e-6 * np.eye(12).reshape(12, 3, 4)
    expected = [(compute_objective(delta) - compute_objective(-delta)) / 2e-6 for delta in perturbations]
    np.testing.assert_allclose(agent.compute_gradient(features, actions, advantages).ravel(), expected, atol=1e-6)


def test_reinforce_samples_from_softmax_policy():
    agent = Reinforce(make_config(agent="reinforce"), ConstantFeatures(), 3)
    agent.model.weights[:, 0] = np.log([0.1, 0.3, 0.6])
    assert np.bincount(agent.act(np.ones((20_000, 1)))) / 20_000 == pytest.approx([0.1, 0.3, 0.6], abs=0.01)


def test_reinforce_discounts_returns():
    agent = Reinforce(make_config(agent="reinforce", gamma=0.5), ConstantFeatures(), 3)
    assert agent.compute_returns(np.float32([1, 0, 8])).tolist() == [3, 4, 8]


def test_penalties_change_rewards_but_not_episode_return():
    config = make_config(agent="tiles", life_penalty=5, step_penalty=0.25)
    env = wrap_rewards(Tracker(AtariEnv("Breakout", 0, EnvConfig()), "Breakout"), config.reward)
    env.reset()
    rng = np.random.default_rng(3)
    rewards = []
    terminated = False
    while not terminated:
        _, reward, terminated, _, info = env.step(rng.integers(4))
        rewards.append(reward)
    assert set(rewards) == {-5.25, -0.25, 1}
    assert rewards.count(-5.25) == 5
    assert rewards.count(1) == info["episode"]["r"]


@pytest.mark.parametrize("agent", ["tiles", "rbf", "reinforce"])
def test_linear_resume_is_exact_with_different_worker_count(run_cli, agent, monkeypatch):
    flags = ["--game", "Breakout", "--agent", agent, "--envs", 2, "--steps", 1400, "--evaluation-games", 0]
    flags += ["--frame-skip-spread", 2, "--alpha", 0.001]  # a low alpha keeps the episodes short
    run_cli(*flags, "--out", "reference")
    monkeypatch.setattr("pocketdqn.training.preflight.MIN_ENVS_PER_WORKER", 1)
    monkeypatch.setattr("pocketdqn.training.preflight.get_cpu_count", lambda: 2)
    with inject_step_callbacks({700: interrupt}):
        run_cli(*flags, "--out", "interrupted", status=130)
    run_cli("resume", "interrupted")
    assert_same_run("interrupted", "reference")


def test_tiles_learn_breakout(run_cli):
    run_cli(*BREAKOUT_TILES, "--steps", "32k", "--lambda", 0.7, "--evaluation-games", 0, "--out", "run")
    policy = LinearAlgorithm().load_policy(Config.from_flat(read_json("run/config.json")), load_weights("run"))
    env = Tracker(AtariEnv("Breakout", 0, EnvConfig(sticky=0.25)), "Breakout")
    observation, _ = env.reset()
    for _ in range(1000):  # a random policy scores about 1 in a whole episode
        observation, *_ = env.step(policy.act(observation[None])[0])
    assert env.unwrapped.episode_return > 10


@pytest.mark.renders
def test_linear_run_directory_is_complete(run_cli):
    flags = ["--game", "Breakout", "--agent", "Tiles", "--envs", 2, "--steps", 800, "--lambda", 0.7]
    training_output = run_cli(*flags, "--evaluation-games", 1).out
    run_directory = Path("results/breakout-tiles-fast-seed0")
    config = read_json(run_directory, "config.json")
    assert (config["agent"], config["network"], config["trace_decay"]) == ("tiles", None, 0.7)
    for name in ("rewards.png", "loss.png", "policy.png", "evaluation.gif"):
        assert np.asarray(Image.open(run_directory / name)).std() > 5, name
    assert run_cli("evaluate", run_directory).out.splitlines()[-4:] == training_output.splitlines()[-5:-1]


def test_linear_run_extends_without_refill(run_cli):
    run_cli(*BREAKOUT_TILES, "--envs", 2, "--steps", 200, "--evaluation-games", 0, "--out", "run")
    num_updates = read_json("run/summary.json")["updates"]
    assert "Refilling" not in run_cli("resume", "run", "--steps", 240).out
    assert read_json("run/summary.json")["updates"] == num_updates + 20


@pytest.mark.renders
def test_linear_classic_recipe_trains_on_pong_with_episode_budget(run_cli):
    run_cli("--recipe", "linear-classic", "--episodes", 1, "--envs", 1, "--evaluation-games", 0, "--out", "run")
    config = read_json("run/config.json")
    expected = {"agent": "tiles", "alpha": 1e-4, "gamma": 1, "trace_decay": 0.9, "epsilon": 0.4, "life_penalty": 0}
    expected |= {"frame_skip": 4, "frame_skip_spread": 2}
    assert {name: config[name] for name in expected} == expected
    assert len(Path("run/episodes.csv").read_text().splitlines()) == 2
    assert np.asarray(Image.open("run/policy.png")).std() > 5


def test_default_alpha_scales_inversely_with_tilings():
    default = make_config(agent="tiles").linear
    assert make_config(agent="tiles", tilings=4 * default.tilings).linear.alpha == default.alpha / 4


def test_explicit_alpha_is_not_scaled():
    assert make_config(agent="tiles", tilings=32, alpha=0.5).linear.alpha == 0.5


def test_linear_divergence_exits_1(run_cli):
    assert "lower --alpha" in run_cli(*BREAKOUT_TILES, "--envs", 2, "--steps", 3000, "--alpha", 100, status=1).err


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--agent tiles --game Boxing", "only Breakout and Pong"),
        ("--agent rbf --game DoomBasic", "only Breakout and Pong"),
        ("--agent tiles --network dueling", "only for --agent dqn"),
        ("--agent tiles --learning-rate 0.1", "tiles takes --alpha"),
        ("--prioritized --alpha 0.6", "only for --agent tiles"),
        ("--agent reinforce --lambda 0.5", "tiles or rbf"),
        ("--agent tiles --recipe classic", "linear-classic"),
        ("--agent dqn --recipe linear-classic", "not for --agent dqn"),
        ("--agent tiles --device cuda", "CPU"),
        ("--agent tiles --tilings 256 --offset-width 0.5 --distance-width 0.5 --speed-width 0.05", "wider tiles"),
    ],
)
def test_invalid_linear_config_exits_2(run_cli, arguments, expected_message):
    assert expected_message in run_cli(*arguments.split(), status=2).err
    assert not os.listdir()
