"""Distributional heads, noisy layers, soft target updates and random shifts."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import (
    CNN_NAMES,
    STATE_SPACE,
    assert_matches_dense,
    assert_same_run,
    have_same_weights,
    inject_step_callbacks,
    interrupt,
    make_batch,
    make_config,
    make_default_config,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import main
from agent import Agent, build_network, compute_distributions, compute_q_values
from pocketdqn.errors import InputError
from pocketdqn.interactive.dashboard import DISTRIBUTION_BOX, GREEDY_COLOR, draw_dashboard
from pocketdqn.interactive.watch import generate_views
from pocketdqn.learning.augmentation import shift_batch, shift_randomly
from pocketdqn.learning.distributional import (
    CategoricalHead,
    QuantileHead,
    compute_quantile_losses_in_torch,
    project_distribution,
)
from pocketdqn.learning.layers import NoisyLinear, enable_noise
from replay_buffer import SampleIndices, TransitionBatch

HEADS = ["categorical", "quantile"]
ARGS = [
    "--game=Breakout",
    "--recipe=classic",
    "--network=der",
    "--envs=2",
    "--warmup-steps=100",
    "--evaluation-games=0",
]
ARGS += ["--epsilon-steps=100", "--target-sync-steps=20", "--batch-size=8"]
ALL_SWITCHES = ["--head=categorical", "--noisy", "--target-tau=0.5", "--random-shift=4", "--prioritized", "--n-step=3"]
ALL_SWITCHES += ["--optimizer=adam", "--steps=800", "--update-every=8"]


def project_naively(returns, probabilities, support):
    """Algorithm 1 of Bellemare et al. 2017, for one transition."""
    result = np.zeros(len(support))
    for value, probability in zip(returns, probabilities, strict=True):
        position = (min(max(value, support[0]), support[-1]) - support[0]) / (support[1] - support[0])
        lower = min(math.floor(position), len(support) - 2)
        result[lower] += probability * (lower + 1 - position)
        result[lower + 1] += probability * (position - lower)
    return result


@given(st.integers(0, 999), st.integers(2, 51))
def test_projection_matches_naive_version(seed, num_atoms):
    rng = np.random.default_rng(seed)
    arrays = rng.normal(0, 8, (3, num_atoms)), rng.dirichlet(np.ones(num_atoms), 3), np.linspace(-10, 10, num_atoms)
    expected = [project_naively(*rows, arrays[2]) for rows in zip(*arrays[:2], strict=True)]
    np.testing.assert_allclose(project_distribution(*map(torch.from_numpy, arrays)), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [(0, 1, [0.25, 0.25, 0.5]), (0.5, 0.5, [0, 0.375, 0.625]), (-0.25, 0, [0.25, 0.75, 0]), (5, 1, [0, 0, 1])],
)
def test_categorical_loss_matches_manual_target(reward, discount, expected):
    logits = torch.zeros(1, 3, requires_grad=True)
    next_logits = torch.tensor([[0.25, 0.25, 0.5]]).log()
    loss = CategoricalHead(3, 1).compute_losses(logits, next_logits, torch.tensor([reward]), torch.tensor([discount]))
    loss.backward()
    assert loss.item() == pytest.approx(sum(p * math.log(3 * p) for p in expected if p), abs=1e-6)
    assert (1 / 3 - logits.grad[0]).tolist() == pytest.approx(expected, abs=1e-6)


def test_quantile_loss_matches_manual_calculation():
    """The targets are 0.5 and 3, so the errors are (0.5, 3) at level 0.25 and (-0.5, 2) at level 0.75."""
    quantiles = torch.tensor([[0.0, 1.0]], requires_grad=True)
    loss = QuantileHead().compute_losses(quantiles, torch.tensor([[-1.0, 4.0]]), torch.ones(1), torch.tensor([0.5]))
    loss.backward()
    assert loss.item() == (0.25 * 0.125 + 0.25 * 2.5 + 0.25 * 0.125 + 0.75 * 1.5) / 2
    assert quantiles.grad.tolist() == [[-0.25 * 1.5 / 2, (0.25 * 0.5 - 0.75) / 2]]


@given(st.integers(0, 999), st.integers(2, 20))
def test_quantile_kernel_matches_torch_and_naive_versions(seed, count):
    quantiles, targets = torch.from_numpy(np.random.default_rng(seed).standard_normal((2, 2, count), np.float32))
    levels = (torch.arange(count) + 0.5) / count
    naive = [
        sum(
            abs(level - (target < quantile))
            * (min(abs(target - quantile), 1) ** 2 / 2 + max(abs(target - quantile) - 1, 0))
            for level, quantile in zip(levels.tolist(), quantiles[row].tolist(), strict=True)
            for target in targets[row].tolist()
        )
        for row in range(2)
    ]
    quantiles.requires_grad_()
    actual = QuantileHead().compute_losses(quantiles, targets, torch.zeros(2), torch.ones(2))
    expected = compute_quantile_losses_in_torch(quantiles, targets, levels)
    assert (actual * count).tolist() == pytest.approx(naive, rel=1e-4)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss @ torch.tensor([1.0, 3.0]), quantiles) for loss in (actual, expected))
    )


@pytest.mark.parametrize("head", HEADS)
def test_head_learns_known_return_distribution(head):
    """State 1 ends with 0 or 16 (probability 0.25) by action 1, or -4 by action 0. State 0 leads there for -4."""
    flags = {"value_limit": 20, "atoms": 41} if head == "categorical" else {"atoms": 40}
    config = make_config(network="mlp", recipe="classic", head=head, optimizer="adam", learning_rate=3e-3, **flags)
    agent = Agent(config, Box(0, 1, (2,)), num_actions=2)
    rng = np.random.default_rng(0)
    one_hot = np.eye(2, dtype=np.float32)
    for update_index in range(500):
        states, actions = rng.integers(2, size=(2, 64))
        rewards = np.where(states & actions, 16 * (rng.random(64) < 0.25), -4).astype(np.float32)
        discounts = np.float32(0.5 * (states == 0))
        batch = TransitionBatch(None, one_hot[states], actions, rewards, discounts, one_hot[[1] * 64], np.ones(64))
        agent.update(agent.prepare_batch(batch), anneal_factor=1 - update_index / 500)
        agent.update_target_network()
    outputs = compute_distributions(agent.online_network, torch.from_numpy(one_hot))
    returns, probabilities = agent.online_network.head.get_distribution(outputs[:, 1])
    for state, atoms in enumerate([(-4, 4), (0, 16)]):
        masses = [probabilities[state][abs(returns[state] - atom) < 2].sum().item() for atom in atoms]
        assert masses == pytest.approx([0.75, 0.25], abs=0.07)
    q_values = compute_q_values(agent.online_network, torch.from_numpy(one_hot))
    assert q_values.flatten().tolist() == pytest.approx([-2, -2, -4, 4], abs=0.5)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("network", CNN_NAMES)
def test_head_returns_expected_value_with_every_network(network, head, real_states):
    model = build_network(make_config(network=network, head=head, atoms=7), STATE_SPACE, 4)
    states = torch.from_numpy(real_states["Breakout"][:3])
    returns, probabilities = model.head.get_distribution(compute_distributions(model, states))
    assert returns.shape == (3, 4, 7)
    torch.testing.assert_close(compute_q_values(model, states), (returns * probabilities).sum(dim=2))


def test_dueling_streams_combine_per_atom(real_states):
    model = build_network(make_config(network="der", head="quantile", atoms=7), STATE_SPACE, 4)
    states = torch.from_numpy(real_states["Breakout"][:3])
    values = model.network.value(model.network.trunk(states)[:, :256])
    torch.testing.assert_close(model.compute_outputs(states).mean(dim=1), values[:, 0])


@pytest.mark.parametrize("double", [True, False])
def test_distributional_target_selects_next_action_by_double_setting(double):
    agent = Agent(
        make_config(network="mlp", recipe="classic", head="quantile", atoms=2, double=double), Box(0, 1, (1,)), 2
    )
    for network, outputs in ((agent.online_network, [0, 0, 1, 1]), (agent.target_network, [5, 5, 3, 3])):
        network.network.q_values[0].weight.data.zero_()
        network.network.q_values[0].bias.data = torch.tensor(outputs, dtype=torch.float32)
    states = np.zeros((1, 1), np.float32)
    batch = TransitionBatch(None, states, np.array([0]), *np.float32([[0], [1]]), states, np.float32([0.5]))
    metrics, td_errors = agent.update(agent.prepare_batch(batch), anneal_factor=1)
    assert td_errors.tolist() == [2.5 if double else 4.5]
    assert metrics["loss"] == 0.5 * td_errors[0]


def test_noisy_linear_matches_explicit_noisy_weights():
    layer = NoisyLinear(nn.Linear(4, 3), noise_scale=0.5)
    assert layer.weight_sigma.unique().tolist() == [0.25]
    nn.init.uniform_(layer.weight_sigma)
    layer.rng = np.random.default_rng(0)
    normals = torch.from_numpy(np.random.default_rng(0).standard_normal(7, np.float32))
    output_noise, input_noise = (normals.sign() * normals.abs().sqrt()).split([3, 4])
    weight = layer.weight + layer.weight_sigma * torch.outer(output_noise, input_noise)
    inputs = torch.rand(2, 4)
    outputs = layer(inputs), inputs @ weight.T + layer.bias + layer.bias_sigma * output_noise
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), list(layer.parameters())) for y in outputs))


def test_noisy_agent_explores_without_epsilon(real_states):
    agent = Agent(make_config(noisy=True), STATE_SPACE, num_actions=4)
    assert len({agent.act(real_states["Breakout"][:1], epsilon=0)[0] for _ in range(30)}) > 1


def test_update_trains_noise_scales(real_states):
    agent = Agent(make_config(noisy=True), STATE_SPACE, num_actions=4)
    agent.update(agent.prepare_batch(make_batch(real_states["Breakout"])), anneal_factor=1)
    assert agent.online_network.trunk[6].weight_sigma.grad.any()
    assert agent.online_network.q_values.bias_sigma.grad.any()


@pytest.mark.parametrize("network", ["original", "der"])
def test_rainbow_network_uses_sparse_kernels(network, real_states, caplog):
    model = build_network(make_config(network=network, head="categorical", noisy=True), STATE_SPACE, 4)
    enable_noise(model, np.random.default_rng(0))  # the reference gets a copy of the generator
    states = torch.from_numpy(real_states["Pong"])
    assert len(model.network.trunk.find_sparse_layers(states)) == len(model.network.trunk)
    assert_matches_dense(model, states)
    assert not caplog.text


def test_soft_update_moves_target_by_tau():
    agent = Agent(make_config(network="mlp", target_tau=0.25), Box(0, 1, (2,)), num_actions=2)
    nn.init.constant_(agent.online_network.q_values.bias, 5)
    nn.init.constant_(agent.target_network.q_values.bias, 1)
    agent.update_target_network()
    assert agent.target_network.q_values.bias.tolist() == [2, 2]


@pytest.mark.parametrize(("flags", "expected"), [({}, 4), ({"update_every": 7}, 7), ({"target_sync_steps": 99}, 99)])
def test_target_tau_applies_once_per_update_by_default(flags, expected):
    assert make_config(recipe="classic", target_tau=0.01, **flags).update.target_sync_steps == expected


def test_random_shift_covers_all_offsets_and_repeats_edges():
    states = np.arange(2 * 6 * 5, dtype=np.uint8).reshape(1, 2, 6, 5)
    shifted = shift_randomly(states.repeat(200, axis=0), 1, 0, np.random.default_rng(0))
    expected = {
        states[0][:, (np.arange(6) + dy).clip(0, 5)][:, :, (np.arange(5) + dx).clip(0, 4)].tobytes()
        for dy in (-1, 0, 1)
        for dx in (-1, 0, 1)
    }
    assert {state.tobytes() for state in shifted} == expected


def test_random_shift_keeps_overlay_rows(real_states):
    indices = SampleIndices(np.arange(12), np.arange(12), None)
    batch = make_batch(real_states["Pong"])._replace(indices=indices)
    batch.states[:, :, 0, 5] = 255
    shifted = shift_batch(batch, make_config(random_shift=4, show_action=True))
    np.testing.assert_array_equal(shifted.states[:, :, :4], batch.states[:, :, :4])
    assert (shifted.states != batch.states).any()
    assert (shifted.next_states != batch.next_states).any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"atoms": 5}, "--atoms has no effect"),
        ({"head": "quantile", "loss": "squared"}, "--loss has no effect"),
        ({"target_tau": 0.1, "target_network": False}, "--target-tau has no effect"),
    ],
)
def test_ineffective_switch_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        make_config(**flags)


def test_random_shift_is_refused_for_vectors(run_cli):
    assert "needs image observations" in run_cli("--game=CartPole-v1", "--random-shift=4", status=2).err


def test_head_refuses_network_without_linear_output(run_cli, monkeypatch):
    def build_pooling_network(stack_size, num_actions, normalize):
        return nn.Sequential(normalize, nn.Conv2d(stack_size, num_actions, 84), nn.Flatten())

    monkeypatch.setitem(main.NETWORKS, "pooling", build_pooling_network)
    assert "one unit per action" in run_cli(*ARGS, "--network=pooling", "--head=quantile", status=2).err


@pytest.fixture(scope="module")
def baseline_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    assert main.main([*ARGS, "--steps=160", "--out", str(directory)]) == 0
    return directory


@pytest.mark.parametrize("flag", ["--target-tau=0.5", "--random-shift=4"])
def test_switch_changes_trained_weights(run_cli, baseline_run, flag):
    run_cli(*ARGS, "--steps=160", flag, "--out", "run")
    assert not have_same_weights("run", baseline_run)


@pytest.fixture(scope="module")
def rainbow_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rainbow")
    assert main.main([*ARGS, *ALL_SWITCHES, "--out", str(directory)]) == 0
    return main.lab.load(directory)


def test_run_with_all_switches_resumes_exactly(run_cli, rainbow_run):
    with inject_step_callbacks({400: interrupt}):
        run_cli(*ARGS, *ALL_SWITCHES, "--out", "run", status=130)
    run_cli("resume", "run")
    assert_same_run("run", rainbow_run)


def test_stored_agent_has_no_noise(rainbow_run, real_states):
    player = rainbow_run.player()
    np.testing.assert_array_equal(player.values(real_states["Breakout"]), player.values(real_states["Breakout"]))


def test_dashboard_draws_return_distribution(rainbow_run):
    policy = copy.copy(rainbow_run.player())
    policy.compute_distribution = lambda *_: (np.linspace(-10, 10, 51), np.eye(51)[-1])
    image = draw_dashboard(policy, next(generate_views(policy, seed=0, sticky=0)))
    left, top, right, _ = DISTRIBUTION_BOX
    assert image.getpixel((right - 1, top + 10)) == GREEDY_COLOR
    assert image.getpixel((left + 1, top + 10)) != GREEDY_COLOR


def test_policy_distribution_has_q_value_as_mean(rainbow_run, real_states):
    player = rainbow_run.player()
    returns, probabilities = player.compute_distribution(real_states["Breakout"][0], action=2)
    assert returns @ probabilities == pytest.approx(player.values(real_states["Breakout"])[0, 2], abs=1e-5)


@pytest.mark.parametrize(("recipe", "network"), [("rainbow", "dueling"), ("der", "der")])
def test_recipe_takes_paper_network(recipe, network):
    assert make_default_config(recipe=recipe).network == network


def test_categorical_head_scales_gymnasium_rewards_to_its_support():
    assert make_default_config(recipe="der", game="CartPole-v1").reward.reward_scale == 0.1
