import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import CNN_NAMES, STATE_SPACE, make_batch, make_config, read_json
from torch import nn

import main
from agent import Agent
from networks import NETWORKS
from pocketdqn import cli
from preprocessing import wrap_env
from replay_buffer import TransitionBatch

# Q(0, 1) = 2 bootstraps from state 2. Q(1, 0) = 0.5 is terminal, with a TD error of -3.5.
BATCH = TransitionBatch(
    indices=None,
    states=np.array([0, 1]),
    actions=np.array([1, 0]),
    returns=np.float32([1, -3]),
    discounts=np.float32([0.75, 0]),
    next_states=np.array([2, 2]),
    importance_weights=np.float32([1, 1]),
)
CONSTANT_LEARNING_RATE = {"learning_rate": 0.1, "ramp_updates": 0}


class TabularNetwork(nn.Module):
    """Looks up Q-values by state index."""

    def __init__(self, *_):
        super().__init__()
        self.q = nn.Parameter(torch.zeros(3, 2))
        self.register_buffer("statistic", torch.zeros(1))

    def forward(self, states):
        return self.q[states.long()]


@pytest.fixture
def make_tabular_agent(monkeypatch):
    monkeypatch.setitem(NETWORKS, "tabular", TabularNetwork)

    def make_agent(**flags):
        agent = Agent(make_config(network="tabular", **flags), STATE_SPACE, num_actions=2)
        agent.online_network.q.data = torch.tensor([[1.0, 2.0], [0.5, 0.0], [3.0, 4.0]])
        agent.target_network.q.data = torch.tensor([[0.0, 0.0], [0.0, 0.0], [2.0, 1.0]])
        return agent

    return make_agent


def run_update(agent, batch=BATCH):
    return agent.update(agent.prepare_batch(batch), anneal_factor=1)


@pytest.mark.parametrize(("double", "td_target"), [(False, 1 + 0.75 * 2), (True, 1 + 0.75 * 1)])
def test_update_matches_manual_calculation(make_tabular_agent, double, td_target):
    agent = make_tabular_agent(double=double, **CONSTANT_LEARNING_RATE)
    metrics, td_errors = run_update(agent)
    td_error = td_target - 2
    assert td_errors.tolist() == [td_error, -3.5]
    assert metrics["loss"].item() == pytest.approx((td_error**2 / 2 + 3.5 - 0.5) / 2)
    assert metrics["mean_q"].item() == 1.25
    assert agent.online_network.q.grad.tolist() == [[0, -td_error / 2], [0.5, 0], [0, 0]]
    assert agent.target_network.q.grad is None
    # The first step of debiased RMSProp is -learning_rate * sign(gradient).
    expected_q_values = [1, 2 + 0.1 * np.sign(td_error), 0.4, 0, 3, 4]
    assert agent.online_network.q.flatten().tolist() == pytest.approx(expected_q_values, abs=1e-5)


def test_update_without_target_network_bootstraps_from_online_network(make_tabular_agent):
    _, td_errors = run_update(make_tabular_agent(target_network=False))
    assert td_errors.tolist() == [1 + 0.75 * 4 - 2, -3.5]


@pytest.mark.parametrize(
    ("flags", "importance_weights", "expected_gradient"),
    [
        ({}, [1, 1], [0.125, 0.5]),
        ({}, [0.5, 0.25], [0.0625, 0.125]),
        ({"loss": "squared"}, [1, 1], [0.125, 1.75]),
        ({"loss": "squared"}, [1, 0.5], [0.125, 0.875]),
        ({"clip_gradient_norm": 0.1}, [1, 1], np.array([1, 4]) * 0.1 / np.sqrt(17)),
        ({"clip_gradient_norm": 10}, [1, 1], [0.125, 0.5]),
    ],
)
def test_gradient_reflects_loss_weights_and_clipping(make_tabular_agent, flags, importance_weights, expected_gradient):
    agent = make_tabular_agent(**flags)
    run_update(agent, BATCH._replace(importance_weights=np.float32(importance_weights)))
    assert agent.online_network.q.grad.flatten()[1:3].tolist() == pytest.approx(expected_gradient, rel=1e-4)


def test_error_sharing_changes_gradient_but_not_td_errors(make_tabular_agent):
    agent = make_tabular_agent(error_sharing=0.5)
    _, td_errors = run_update(agent)
    assert td_errors.tolist() == [-0.25, -3.5]
    assert agent.online_network.q.grad.tolist() == [[0.0625, 0.1875], [0.75, 0.25], [0, 0]]


def test_adam_uses_configured_learning_rate_and_epsilon(make_tabular_agent):
    agent = make_tabular_agent(optimizer="adam", adam_epsilon=0.5, **CONSTANT_LEARNING_RATE)
    run_update(agent)
    expected_q_values = [2 - 0.1 * 0.125 / 0.625, 0.5 - 0.1 * 0.5 / 1]
    assert agent.online_network.q.flatten()[1:3].tolist() == pytest.approx(expected_q_values)


@pytest.fixture
def batchnorm_agent(real_states):
    """An agent after one update."""
    agent = Agent(make_config(network="batchnorm", learning_rate=1e-3, ramp_updates=0), STATE_SPACE, num_actions=4)
    run_update(agent, make_batch(real_states["Breakout"]))
    return agent


def test_batchnorm_statistics_change_only_in_update(batchnorm_agent, real_states):
    batchnorm_agent.act(real_states["Breakout"], epsilon=0)
    assert batchnorm_agent.online_network.trunk[2].num_batches_tracked == 1
    run_update(batchnorm_agent, make_batch(real_states["Breakout"]))
    assert batchnorm_agent.online_network.trunk[2].num_batches_tracked == 2
    assert batchnorm_agent.target_network.trunk[2].num_batches_tracked == 0


def test_batchnorm_actions_are_independent_of_batch(batchnorm_agent, real_states):
    states = real_states["Breakout"]
    expected_actions = [batchnorm_agent.act(state[None], epsilon=0)[0] for state in states]
    assert batchnorm_agent.act(states, epsilon=0).tolist() == expected_actions


def test_target_update_copies_batchnorm_statistics(batchnorm_agent):
    batchnorm_agent.update_target_network()
    running_mean = batchnorm_agent.online_network.trunk[2].running_mean
    assert running_mean.any()
    assert torch.equal(batchnorm_agent.target_network.trunk[2].running_mean, running_mean)


def test_target_update_copies_parameters_and_buffers(make_tabular_agent):
    agent = make_tabular_agent()
    agent.online_network.statistic += 5
    agent.update_target_network()
    assert torch.equal(agent.target_network.q, agent.online_network.q)
    assert agent.target_network.statistic == 5


def test_act_is_epsilon_greedy(make_tabular_agent):
    agent = make_tabular_agent()
    states = np.uint8([0, 1] * 2000)
    greedy_actions = [1, 0] * 2000
    assert agent.act(states, epsilon=0).tolist() == greedy_actions
    assert np.mean(agent.act(states, epsilon=0.4) != greedy_actions) == pytest.approx(0.2, abs=0.02)


def test_epsilon_decays_linearly(make_tabular_agent):
    agent = make_tabular_agent(recipe="classic")
    assert [agent.compute_epsilon(step) for step in (0, 250_000, 500_000, 10**6)] == pytest.approx([1, 0.55, 0.1, 0.1])


def test_late_epsilon_applies_from_late_steps(make_tabular_agent):
    agent = make_tabular_agent(late_steps=50_000, late_epsilon=0.002)
    assert [agent.compute_epsilon(step) for step in (49_999, 50_000)] == pytest.approx([0.01, 0.002])


@pytest.mark.parametrize(
    ("recipe", "num_updates", "anneal_factor", "expected"),
    [("classic", 0, 1, 2.5e-4), ("fast", 0, 1, 7e-4 / 201), ("fast", 200, 1, 7e-4), ("fast", 200, 0.5, 3.5e-4)],
)
def test_learning_rate_warms_up_and_anneals(make_tabular_agent, recipe, num_updates, anneal_factor, expected):
    agent = make_tabular_agent(recipe=recipe)
    agent.num_updates = num_updates
    assert agent.compute_learning_rate(anneal_factor) == pytest.approx(expected)


def test_sparse_updates_match_dense(real_states):
    states = real_states["Pong"]
    sparse_agent = Agent(make_config(recipe="classic"), STATE_SPACE, num_actions=4)
    dense_agent = Agent(make_config(recipe="classic", dense=True), STATE_SPACE, num_actions=4)
    assert sparse_agent.online_network.trunk.find_sparse_layers(torch.from_numpy(states))
    assert not dense_agent.online_network.trunk.find_sparse_layers(torch.from_numpy(states))
    assert not dense_agent.target_network.trunk.find_sparse_layers(torch.from_numpy(states))
    for _ in range(5):
        actual = run_update(sparse_agent, make_batch(states))
        expected = run_update(dense_agent, make_batch(states))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "flags",
    [*({"network": name} for name in CNN_NAMES), {"head": "categorical", "noisy": True}, {"head": "quantile"}],
    ids=str,
)
def test_update_never_synchronizes_with_host(flags, real_states):
    config = make_config(**flags)
    object.__setattr__(config, "device", "meta")  # meta tensors have no data, so a copy to the host raises
    metrics, _ = run_update(Agent(config, STATE_SPACE, num_actions=4), make_batch(real_states["Pong"]))
    assert metrics["loss"].device.type == "meta"


class CatchEnv(gym.Env):
    """A ball falls for five steps in one of five columns. The reward is 1 for a catch and -1 for a miss."""

    observation_space = gym.spaces.Box(0, 255, (2, 210, 160), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, rng):
        self.rng = rng

    def render_screens(self):
        screens = np.zeros((2, 210, 160), np.uint8)
        screens[:, 40 + 24 * self.row :][:, :12, 32 * self.ball :][:, :, :16] = 200
        screens[:, 180:190, 32 * self.paddle : 32 * self.paddle + 32] = 120
        return screens

    def reset(self, *, seed=None, options=None):
        self.row = 0
        self.ball = int(self.rng.integers(5))
        self.paddle = 2
        return self.render_screens(), {}

    def step(self, action):
        self.row += 1
        self.paddle = min(4, max(0, self.paddle + action - 1))
        if self.row < 5:
            return self.render_screens(), 0, False, False, {}
        reward = 1 if self.ball == self.paddle else -1
        return self.render_screens(), reward, True, False, {"episode": {"r": reward, "l": self.row}}


def test_training_loop_learns_catch():
    def substitute_catch_env(atari_env, config):
        return wrap_env(CatchEnv(atari_env.unwrapped.rng), config)

    project = main.get_project()
    project = dataclasses.replace(project, dqn=dataclasses.replace(project.dqn, wrap_env=substitute_catch_env))
    flags = "--game Freeway --crop-top 34 --crop-bottom 16 --envs 4 --steps 4000 --warmup-steps 200"
    flags += " --epsilon-steps 1500 --update-every 4"
    flags += " --target-sync-steps 200 --n-step 2 --gamma 0.9 --evaluation-games 0 --out run"
    assert cli.run_command(project, flags.split()) == 0
    episode_returns = np.loadtxt("run/episodes.csv", delimiter=",", skiprows=1)[:, 2]
    assert episode_returns[:60].mean() < -0.2
    assert episode_returns[-100:].mean() > 0.85
    assert read_json("run/summary.json")["updates"] == (4000 - 200) / 4


def test_fused_adam_matches_unfused_on_transposed_weights(real_states):
    agents = [Agent(make_config(optimizer="adam", ramp_updates=0), STATE_SPACE, num_actions=4) for _ in range(2)]
    assert agents[0].optimizer.defaults["fused"]
    agents[1].optimizer = torch.optim.Adam(agents[1].online_network.parameters(), eps=1.5e-4)
    for agent in agents * 2:
        run_update(agent, make_batch(real_states["Pong"]))
    torch.testing.assert_close(*(agent.online_network.state_dict() for agent in agents))
