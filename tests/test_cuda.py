"""CUDA compared with the CPU. Where CUDA is available, most other tests train on it too."""

import os

import pytest
import torch
from helpers import (
    CNN_NAMES,
    SMOKE_TEST_ARGS,
    STATE_SPACE,
    assert_same_run,
    inject_step_callbacks,
    interrupt,
    make_batch,
    make_default_config,
    read_json,
)

from agent import Agent
from pocketdqn.system.compute import configure_torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def compute_td_errors_and_gradients(states, **flags):
    agent = Agent(make_default_config(learning_rate=1e-5, ramp_updates=0, **flags), STATE_SPACE, num_actions=4)
    with configure_torch(flush_denormal=False):
        td_errors = [agent.update(agent.prepare_batch(make_batch(states)), anneal_factor=1)[1] for _ in range(3)]
    assert td_errors[0].device.type == flags["device"]
    return td_errors, [weight.grad for weight in agent.online_network.parameters()]


@pytest.mark.parametrize("network", CNN_NAMES)
@pytest.mark.parametrize(("game", "recipe"), [("Pong", "fast"), ("Breakout", "fast"), ("Pong", "classic")])
def test_cuda_gradients_match_cpu(game, recipe, network, real_states):
    flags = {"game": game, "recipe": recipe, "network": network}
    actual = compute_td_errors_and_gradients(real_states[game], device="cuda", **flags)
    expected = compute_td_errors_and_gradients(real_states[game], device="cpu", **flags)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5, check_device=False)


@pytest.mark.parametrize("head", ["categorical", "quantile"])
def test_cuda_distributional_gradients_match_cpu(head, real_states):
    flags = {"recipe": "der", "head": head}
    actual = compute_td_errors_and_gradients(real_states["Pong"], device="cuda", **flags)
    expected = compute_td_errors_and_gradients(real_states["Pong"], device="cpu", **flags)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5, check_device=False)


@pytest.mark.parametrize("flag", [*(f"--network={name}" for name in CNN_NAMES), "--recipe=der"])
def test_cuda_resume_is_exact(run_cli, flag):
    flags = [*SMOKE_TEST_ARGS, "--steps", 1200, "--update-every", 4, flag]
    assert "on cuda" in run_cli(*flags, "--out", "reference").out
    with inject_step_callbacks({700: interrupt}):
        run_cli(*flags, "--out", "run", status=130)
    run_cli("resume", "run")
    assert_same_run("run", "reference")


def test_cuda_run_resumes_without_gpu(run_cli, start_process):
    with inject_step_callbacks({400: interrupt}):
        run_cli(*SMOKE_TEST_ARGS, "--optimizer", "adam", "--out", "run", status=130)
    for command in (["resume", "run"], ["evaluate", "run", "--evaluation-games", 1]):
        process = start_process(*command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        output = process.communicate()
        assert process.returncode == 0, output
    assert read_json("run/summary.json")["steps"] == 600
