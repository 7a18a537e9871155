"""A trained agent outside pocketdqn: its Gymnasium environment, lone model files and exported networks."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import ROOT

from main import lab, main
from pocketdqn.errors import InputError

PUBLISHED_RUNS = {
    "Pong": ROOT / "results/reference/fast/pong-original-fast-seed0",
    "Breakout": ROOT / "results/reference/fast/breakout-original-fast-seed0",
}
SHORT_RUNS = {
    "CartPole": {"game": "CartPole-v1", "evaluation_games": 3},
    "Doom": {"game": "DoomBasic", "evaluation_games": 0},
    "linear": {"game": "Breakout", "agent": "tiles", "evaluation_games": 0},
}
EXPORTS = ["Breakout.pt2", "Breakout.onnx", "CartPole.pt2", "CartPole.onnx"]
BATCH_SIZES = [1, 2, 7]
INFERENCE_SCRIPT = f"""
import sys
sys.modules["pocketdqn"] = None  # makes any import of it fail
import numpy as np, onnxruntime, torch
for name in {EXPORTS}:
    observations = np.load(name.split(".")[0] + ".npy")
    for size in {BATCH_SIZES}:
        if name.endswith(".pt2"):
            q_values = torch.export.load(name).module()(torch.from_numpy(observations[:size])).numpy()
        else:
            (q_values,) = onnxruntime.InferenceSession(name).run(["q_values"], dict(observations=observations[:size]))
        np.save(f"{{name}}-{{size}}.npy", q_values)
"""


@pytest.fixture(scope="module")
def get_run(tmp_path_factory):
    @functools.cache
    def load_or_train(name):
        if name in PUBLISHED_RUNS:
            return lab.load(PUBLISHED_RUNS[name])
        with mock.patch("matplotlib.figure.Figure.savefig"):
            return lab.train(tmp_path_factory.mktemp(name), steps=240, envs=2, warmup_steps=200, **SHORT_RUNS[name])

    return load_or_train


@pytest.fixture(scope="module")
def export_directory(get_run, tmp_path_factory):
    """Holds EXPORTS, observations from random play, and the Q-values that another process computed for them."""
    directory = tmp_path_factory.mktemp("exports")
    for name in ("Breakout", "CartPole"):
        env = get_run(name).make_env()
        env.reset()
        actions = [1, 1, 1, 2, 2, 2, 2] if name == "Breakout" else [0, 1, 0, 1, 0, 1, 0]  # the paddle leaves the center
        np.save(directory / name, [env.step(action)[0] for action in actions])
    for name in EXPORTS:
        assert main(["export", str(get_run(Path(name).stem).path), "--out", str(directory / name)]) == 0
    subprocess.run([sys.executable, "-I", "-c", INFERENCE_SCRIPT], cwd=directory, check=True)
    return directory


def play_episode(env, player):
    observation, _ = env.reset()
    episode_return = 0
    while True:
        observation, reward, terminated, truncated, _ = env.step(player.predict(observation))
        episode_return += reward
        if terminated or truncated:
            return episode_return


@pytest.mark.filterwarnings("ignore:.*(infinity|not having a spec)")
@pytest.mark.parametrize("name", ["Pong", "Doom", "linear", "CartPole"])
def test_make_env_passes_check_env(get_run, name):
    with get_run(name).make_env(render_mode="rgb_array") as env:
        check_env(env)


def test_predict_loop_gives_stored_cartpole_scores(get_run):
    run = get_run("CartPole")
    env = run.make_env()
    player = run.player()
    assert [play_episode(env, player) for _ in range(3)] == run.summary["evaluation"]["scores"]


@pytest.mark.parametrize(("sticky", "protocol"), [(0, "evaluation"), (0.25, "sticky_evaluation")])
def test_predict_loop_gives_published_pong_score(get_run, sticky, protocol):
    run = get_run("Pong")
    assert play_episode(run.make_env(sticky), run.player()) == run.summary[protocol]["scores"][0]


def test_human_render_mode_continues_after_reset(get_run, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with get_run("CartPole").make_env(render_mode="human") as env:
        env.reset()
        env.reset()
        assert env.step(0)[1] == 1


@pytest.mark.parametrize("options", [{"sticky": 0.25}, {"render_mode": "ansi"}])
def test_make_env_refuses_invalid_option(get_run, options):
    with pytest.raises(InputError, match=next(iter(options))):
        get_run("CartPole").make_env(**options)


def test_step_requires_reset(get_run):
    with pytest.raises(gym.error.ResetNeeded):
        get_run("CartPole").make_env().step(0)


@pytest.mark.parametrize(
    "observation",
    [
        np.zeros((210, 160, 3), np.uint8),
        np.zeros((4, 84, 84), np.float32),
        np.zeros((1, 4, 84, 84), np.uint8),
        (np.zeros((4, 84, 84), np.uint8), {}),
    ],
    ids=["raw", "float", "batch", "with_info"],
)
def test_predict_points_to_make_env(get_run, observation):
    with pytest.raises(InputError, match="make_env"):
        get_run("Pong").player().predict(observation)


def test_lone_model_file_gives_the_same_score(get_run):
    run = get_run("CartPole")
    lone = lab.load(shutil.copy(run.path / "model.pt", "agent.pt"))
    assert play_episode(lone.make_env(), lone.player()) == run.summary["evaluation"]["scores"][0]


def test_lone_model_file_has_no_summary(get_run):
    lone = lab.load(shutil.copy(get_run("CartPole").path / "model.pt", "model.pt"))
    with pytest.raises(InputError, match="without its run directory"):
        _ = lone.summary


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("name", EXPORTS)
def test_exported_file_gives_the_same_q_values(get_run, export_directory, name, batch_size):
    observations = np.load(export_directory / f"{Path(name).stem}.npy")[:batch_size]
    expected = get_run(Path(name).stem).player().values(observations)
    np.testing.assert_allclose(np.load(export_directory / f"{name}-{batch_size}.npy"), expected, atol=1e-4)


def test_breakout_q_values_depend_on_recentering(get_run, export_directory):
    observations = np.load(export_directory / "Breakout.npy")
    player = get_run("Breakout").player()
    player.network.trunk[0].recenter = None
    assert not np.allclose(player.values(observations), np.load(export_directory / "Breakout.onnx-7.npy"), atol=1e-2)


@pytest.mark.parametrize(
    ("name", "out", "expected_message"),
    [("CartPole", "a.pt", "use .pt2"), ("CartPole", "missing/a.pt2", "another path"), ("linear", "a.pt2", "network")],
)
def test_export_refusal_leaves_no_files(get_run, run_cli, name, out, expected_message):
    assert expected_message in run_cli("export", get_run(name).path, "--out", out, status=2).err
    assert not list(Path().iterdir())
