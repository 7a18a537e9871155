import copy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, make_config
from torch import nn

from agent import build_optimiser
from pocketdqn.learning import optimizer as optimizer_module
from pocketdqn.learning.optimizer import AveragedModel, RMSProp

DEFAULT_OPTIONS = {"lr": 0.01, "decay": 0.9, "epsilon": 1e-4, "centered": False, "debiased": False}


def run_rmsprop(initial_weight, gradients, fused=True, **options):
    """Return the final weight and the optimizer, after checking that the requested implementation ran."""
    weight = initial_weight.clone()
    optimizer = RMSProp([weight], **DEFAULT_OPTIONS | options)
    is_fusable = optimizer_module._is_fusable
    with (
        mock.patch.object(optimizer_module, "_is_fusable", lambda *tensors: fused and is_fusable(*tensors)),
        mock.patch.object(optimizer_module, "rmsprop_step", wraps=optimizer_module.rmsprop_step) as kernel_spy,
    ):
        for gradient in gradients:
            weight.grad = gradient.clone()
            optimizer.step()
    assert kernel_spy.call_count == (len(gradients) if fused else 0)
    return weight, optimizer


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("debiased", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_rmsprop_fused_step_matches_foreach_step(centered, debiased, transposed):
    torch.manual_seed(0)
    weight = torch.randn(9, 150)
    gradients = torch.randn(12, 9, 150)
    gradients[:, 2:4] = 0  # rows with a zero gradient in all steps, in the first steps and in the last steps
    gradients[:5, 5] = 0
    gradients[3:, 7] = 0
    if transposed:
        weight = weight.T
        gradients = gradients.transpose(1, 2)
    actual, fused = run_rmsprop(weight, gradients, fused=True, centered=centered, debiased=debiased)
    expected, foreach = run_rmsprop(weight, gradients, fused=False, centered=centered, debiased=debiased)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(fused.state[actual]["square_avg"], foreach.state[expected]["square_avg"])


@pytest.mark.parametrize("centered", [False, True])
def test_rmsprop_matches_torch_without_epsilon(centered):
    torch.manual_seed(0)
    weight = torch.randn(50)
    gradients = torch.randn(5, 50)
    actual, _ = run_rmsprop(weight, gradients, centered=centered, epsilon=1e-20)
    reference = torch.optim.RMSprop([weight], lr=0.01, alpha=0.9, eps=0, centered=centered)
    for gradient in gradients:
        weight.grad = gradient
        reference.step()
    torch.testing.assert_close(actual, weight)


def test_rmsprop_supports_lr_scheduler():
    weight = torch.zeros(1)
    weight.grad = torch.ones(1)
    optimizer = RMSProp([weight], **DEFAULT_OPTIONS | {"lr": 1, "decay": 0, "epsilon": 0})  # each step is exactly lr
    assert isinstance(optimizer, torch.optim.Optimizer)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    assert weight.item() == -(1 + 0.5 + 0.25)


def test_rmsprop_state_dict_round_trips():
    torch.manual_seed(0)
    weight, optimizer = run_rmsprop(torch.randn(50), torch.randn(5, 50), centered=True, debiased=True)
    restored_weight = weight.clone()
    restored_optimizer = RMSProp([restored_weight], **DEFAULT_OPTIONS)
    restored_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    weight.grad = restored_weight.grad = torch.randn(50)
    optimizer.step()
    restored_optimizer.step()
    assert torch.equal(restored_weight, weight)


def test_rmsprop_does_not_import_dynamo():
    code = f"""
import sys, torch
from pocketdqn.learning.optimizer import RMSProp
weight = torch.ones(1)
weight.grad = torch.ones(1)
optimizer = RMSProp([weight], **{DEFAULT_OPTIONS})
optimizer.step()
optimizer.zero_grad()
optimizer.load_state_dict(optimizer.state_dict())
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "False"


@pytest.mark.parametrize(("recipe", "expected_step"), [("classic", 0.29), ("nature2015", 0.0096)])
def test_recipe_epsilon_damps_typical_hidden_gradient(recipe, expected_step):
    """A much smaller step than classic's stalls a short run, and an undamped one leaves Pong's filters dead."""
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.grad = torch.tensor([[3e-5]])
    optimizer = build_optimiser(layer, make_config(recipe=recipe, learning_rate=1).optimization)
    for _ in range(300):
        nn.init.zeros_(layer.weight)
        optimizer.step()
    assert -layer.weight.item() == pytest.approx(expected_step, rel=0.02)


def test_rmsprop_adds_epsilon_inside_square_root():
    weight, _ = run_rmsprop(torch.ones(1), torch.tensor([[3.0]]), epsilon=0.1)
    assert weight.item() == pytest.approx(1 - 0.01 * 3 / np.sqrt(0.9 + 0.1))


def test_rmsprop_debiasing_corrects_zero_initialization():
    weight, _ = run_rmsprop(torch.ones(1), torch.tensor([[3.0]]), epsilon=7, debiased=True)
    assert weight.item() == pytest.approx(1 - 0.01 * 3 / 4)


@pytest.mark.parametrize("fused", [False, True])
def test_centered_rmsprop_stays_finite_with_constant_gradient(fused):
    gradients = torch.linspace(1, 99, 100).expand(400, 100)
    weight, _ = run_rmsprop(torch.ones(100), gradients, fused, centered=True, epsilon=1e-12)
    assert weight.isfinite().all()


def test_rmsprop_flushes_idle_averages_to_zero():
    weight, optimizer = run_rmsprop(torch.ones(70), [torch.ones(70)] + [torch.zeros(70)] * 750, centered=True)
    assert not optimizer.state[weight]["square_avg"].any()
    assert not optimizer.state[weight]["grad_avg"].any()


def test_averaged_model_switches_from_mean_to_exponential_average():
    network = nn.Linear(1, 1, bias=False)
    averaged_model = AveragedModel(network, window=100)
    for value, update_count, expected in [(2, 20, 2), (4, 20, 3), (9, 2000, 9)]:
        network.weight.data.fill_(value)
        for _ in range(update_count):
            averaged_model.update(network)
        assert averaged_model.network.weight.item() == pytest.approx(expected, abs=1e-4)


def test_averaged_model_with_zero_window_is_source():
    network = nn.Linear(1, 1)
    assert AveragedModel(network, window=0).network is network
