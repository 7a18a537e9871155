"""The sparse kernels, compared with plain torch."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import assert_matches_dense
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from networks import NETWORKS
from pocketdqn import trunk as trunk_module
from pocketdqn.kernels import hidden, windows
from pocketdqn.trunk import InputNormalization, Trunk, precompute_plans


class DoubledReLU(nn.ReLU):
    def forward(self, values):
        return 2 * super().forward(values)


def make_noise(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def build_small_trunk(**overrides):
    torch.manual_seed(0)
    layers = {
        "normalize": InputNormalization(10, 2),
        "conv1": nn.Conv2d(2, 48, (8, 4), 4),
        "relu1": nn.ReLU(),
        "conv2": nn.Conv2d(48, 5, (2, 3), (1, 2)),
        "relu2": nn.ReLU(),
        "flatten": nn.Flatten(),
        "linear": nn.Linear(5 * 3 * 2, 7),
        "relu3": nn.ReLU(),
    }
    return Trunk(*(layers | overrides).values())


@pytest.fixture
def states():
    """A batch that fits `build_small_trunk`."""
    return make_noise(5, 2, 22, 24)


@pytest.fixture
def plan_spy():
    with mock.patch.object(windows, "plan", wraps=windows.plan) as spy:
        yield spy


@pytest.mark.parametrize("name", ["original", "standard", "dueling", "der"])
@pytest.mark.parametrize("source", ["Pong", "Breakout", "SpaceInvaders", "noise", "constant", "single"])
def test_trunk_values_and_gradients_match_dense(name, source, real_states):
    batches = real_states | {
        "noise": make_noise(3, 4, 84, 84),
        "constant": torch.full((2, 4, 84, 84), 87).byte(),
        "single": make_noise(1, 4, 84, 84),
    }
    torch.manual_seed(0)
    assert_matches_dense(NETWORKS[name](4, 6, InputNormalization(87, 4)), torch.as_tensor(batches[source]))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("game", ["Pong", "SpaceInvaders"])
def test_batch_norm_matches_dense(game, training, real_states):
    torch.manual_seed(0)
    network = NETWORKS["batchnorm"](4, 6, InputNormalization(87, 4)).train(training)
    states = torch.as_tensor(real_states[game])
    assert len(network.trunk.find_sparse_layers(states)) == len(network.trunk)
    reference = copy.deepcopy(network)
    reference.trunk.use_sparse_kernels = False
    reference(states)
    assert_matches_dense(network, states)
    torch.testing.assert_close(dict(network.named_buffers()), dict(reference.named_buffers()))


NATURE_CONV_PARAMETERS = 32 * 257 + 64 * 513 + 64 * 577


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [
        ("original", 16 * 257 + 32 * 257 + 256 * 2593 + 6 * 257),
        ("standard", NATURE_CONV_PARAMETERS + 512 * 3137 + 6 * 513),
        ("dueling", NATURE_CONV_PARAMETERS + 2 * 512 * 3137 + 7 * 513),
        ("der", 32 * 101 + 64 * 801 + 2 * 256 * 577 + 7 * 257),
    ],
)
def test_network_parameter_count_matches_paper(name, expected_count):
    network = NETWORKS[name](4, 6, InputNormalization(0, 1))
    assert sum(weight.numel() for weight in network.parameters()) == expected_count


def test_dueling_mean_q_value_equals_state_value():
    network = NETWORKS["dueling"](4, 6, InputNormalization(0, 1))
    states = make_noise(2, 4, 84, 84)
    torch.testing.assert_close(network(states).mean(1), network.value(network.trunk(states)[:, :512])[:, 0])


def test_trunk_supports_odd_sizes_and_trailing_layers(states):
    assert_matches_dense(build_small_trunk(trailing=nn.Linear(7, 3)), states)


@pytest.mark.parametrize(
    ("overrides", "sparse_count", "has_notice"),
    [
        ({"relu1": nn.LeakyReLU()}, 2, True),
        ({"relu1": DoubledReLU()}, 2, True),
        ({"conv2": nn.Conv2d(48, 5, (4, 3), (1, 2), padding=(1, 0))}, 3, True),
        ({"conv2": nn.Conv2d(48, 5, 2, (1, 2), dilation=(1, 2))}, 3, True),
        ({"conv2": nn.Conv2d(48, 5, (2, 3), (1, 2), bias=False), "relu2": nn.BatchNorm2d(5, affine=False)}, 4, False),
        ({"relu2": nn.GroupNorm(1, 5)}, 4, False),
        ({"flatten": nn.Sequential(nn.Flatten(), nn.LayerNorm(30))}, 5, False),
        ({"relu3": nn.LayerNorm(7)}, 7, False),
        ({"relu3": nn.SiLU(inplace=True)}, 7, False),
        ({"linear": nn.Linear(30, 7, bias=False)}, 8, False),
    ],
    ids=str,
)
def test_trunk_accelerates_longest_supported_prefix(overrides, sparse_count, has_notice, states, caplog):
    trunk_module._warn_once.cache_clear()
    trunk = build_small_trunk(**overrides)
    assert len(trunk.find_sparse_layers(states)) == sparse_count
    assert_matches_dense(trunk, states)
    assert ("dense path" in caplog.text) == has_notice


def test_trunk_falls_back_to_dense_with_warning(states, caplog):
    trunk_module._warn_once.cache_clear()
    trunk = build_small_trunk(conv1=nn.Conv2d(2, 48, (7, 4), 4))
    assert not trunk.find_sparse_layers(states)
    assert torch.equal(trunk(states), nn.Sequential(*trunk)(states))
    assert "dense path" in caplog.text


@pytest.mark.parametrize(
    ("kernel_size", "stride", "width"), [(3, 3, 23), (6, 3, 24), (8, 4, 23), (10, 5, 25), (6, 6, 26)]
)
def test_trunk_supports_first_layer_shape(kernel_size, stride, width):
    trunk = Trunk(InputNormalization(10, 2), nn.Conv2d(2, 48, kernel_size, stride), nn.ReLU())
    assert_matches_dense(trunk, make_noise(3, 2, 22, width) // 250 * 200)


def test_use_sparse_kernels_is_per_instance(states, plan_spy):
    dense_trunk = build_small_trunk()
    dense_trunk.use_sparse_kernels = False
    dense_trunk(states)
    assert plan_spy.call_count == 0
    build_small_trunk()(states)
    assert plan_spy.call_count == 1


def test_trunk_supports_weight_reinitialization(states):
    trunk = build_small_trunk()
    for layer in (trunk[1], trunk[3], trunk[6]):
        nn.init.orthogonal_(layer.weight)
    assert_matches_dense(trunk, states)


def test_trunk_accepts_float_input(states):
    trunk = build_small_trunk()
    assert trunk.find_sparse_layers(states)
    assert not trunk.find_sparse_layers(states.float())
    torch.testing.assert_close(trunk(states.float()), trunk(states))


def test_trunk_runs_forward_hooks(states):
    trunk = build_small_trunk()
    trunk[1].register_forward_hook(lambda _layer, _input, output: -output)
    assert torch.equal(trunk(states), nn.Sequential(*trunk)(states))


def test_trunk_rejects_wrong_input_size():
    with pytest.raises(RuntimeError, match="shapes"):
        build_small_trunk()(make_noise(1, 2, 40, 40))


def test_trunk_propagates_nan_weights(states):
    trunk = build_small_trunk()
    trunk[1].weight.data.fill_(torch.nan)
    assert trunk.find_sparse_layers(states)
    assert trunk(states).isnan().all()


def test_planned_states_are_planned_once(states, plan_spy):
    trunk = build_small_trunk()
    [planned_states] = precompute_plans(trunk, states)
    assert plan_spy.call_count == 1
    trunk(planned_states)
    copy.deepcopy(trunk)(planned_states)
    assert plan_spy.call_count == 1


@pytest.mark.parametrize("edit_original", [False, True])
def test_planned_states_are_replanned_after_in_place_edit(states, edit_original):
    trunk = build_small_trunk()
    [planned_states] = precompute_plans(trunk, states)
    assert len(planned_states.plans) == 1
    (states if edit_original else planned_states).floor_divide_(2)
    torch.testing.assert_close(trunk(planned_states), nn.Sequential(*trunk)(planned_states))


def test_specialized_kernels_have_unique_cache_names():
    kernels = [hidden._build_backward_kernel(width) for width in (16, 32)]
    kernels += [hidden._build_forward_kernel(width, mask_width) for width in (16, 32) for mask_width in (16, 32)]
    assert len({kernel.py_func.__qualname__ for kernel in kernels}) == 6


@given(st.integers(0, 999), st.tuples(*[st.integers(1, 3)] * 6), st.sampled_from([0.0, 0.05, 0.5]))
def test_deduplicate_windows_matches_numpy_unique(seed, sizes, density):
    batch_size, depth, rows, columns, y_stride, x_stride = sizes
    grid = (np.random.default_rng(seed).random((batch_size, depth, 7, 6)) < density).astype(np.uint32)
    ids, unique_windows = windows.deduplicate_windows(grid, rows, columns, y_stride, x_stride)
    expected = np.lib.stride_tricks.sliding_window_view(grid, (rows, columns), (2, 3))[:, :, ::y_stride, ::x_stride]
    expected = expected.transpose(0, 2, 3, 1, 4, 5).reshape(ids.size, -1)
    assert np.array_equal(unique_windows[ids.ravel()], expected)
    assert len(unique_windows) == len(np.unique(expected, axis=0))


@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 9))
def test_group_by_tap_indexes_unique_inputs(seed, window_count, tap_count):
    input_ids = np.random.default_rng(seed).integers(6, size=(window_count, tap_count), dtype=np.uint32)
    inputs, counts, slots = windows.group_by_tap(input_ids)
    assert np.array_equal(np.take_along_axis(inputs, slots, 1), input_ids.T)
    assert counts.tolist() == [len(set(tap)) for tap in input_ids.T.tolist()]
