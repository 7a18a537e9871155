"""Doom environments and runs, on the real ViZDoom engine."""

import contextlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import (
    assert_processes_exited,
    assert_same_run,
    inject_step_callbacks,
    interrupt,
    make_config,
    posix_only,
    read_json,
    wait_until,
    write_replay_gif,
)
from PIL import Image, ImageSequence

import main
from pocketdqn.config.games import SCENARIOS
from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs import doom_engine
from pocketdqn.envs.doom import DoomEnv
from pocketdqn.envs.registry import make_training_env
from pocketdqn.errors import Failure
from pocketdqn.storage.state import get_state, set_state
from preprocessing import wrap_env, wrap_rewards

pytestmark = posix_only
FLAGS = ["--game=DoomBasic", "--envs=2", "--steps=400", "--warmup-steps=320", "--evaluation-games=0"]
LEFT = 0
SHOOT = 2


def open_raw_env():
    return contextlib.closing(DoomEnv("DoomBasic", 0, EnvConfig()))


def open_training_env(game="DoomBasic", seed=0, **flags):
    return contextlib.closing(make_training_env(make_config(game=game, **flags), wrap_env, wrap_rewards, seed))


def list_temporary_files():
    return {*Path("/dev/shm").glob("ViZDoom*"), *Path(tempfile.gettempdir()).glob("pocketdqn-doom-*")}


def find_engines(processes):
    engines = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name() == "vizdoom":
                engines.append(process)
    return engines


@pytest.fixture
def env_and_engine():
    """A reset Doom environment and its engine process."""
    existing_children = set(psutil.Process().children())
    with open_raw_env() as env:
        env.reset()
        (engine,) = find_engines(set(psutil.Process().children()) - existing_children)
        yield env, engine


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_engine_survives_stop_signal(env_and_engine, signal_name):
    env, engine = env_and_engine
    for process in [engine, *engine.children()]:
        process.send_signal(signal.Signals[signal_name])
    assert [env.step(LEFT)[1] for _ in range(20)] == [-4] * 20


@pytest.mark.parametrize("call", [lambda env: env.step(LEFT), lambda env: env.reset()], ids=["step", "reset"])
@pytest.mark.parametrize("delay_seconds", [0, 0.3])
def test_killed_engine_raises_failure(env_and_engine, call, delay_seconds):
    env, engine = env_and_engine
    engine.kill()
    time.sleep(delay_seconds)
    with pytest.raises(Failure, match="The Doom engine failed"):
        call(env)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_engine_starts_from_non_executable_script(tmp_path, monkeypatch, newline):
    script = tmp_path / "doom_engine.sh"
    script.write_text(doom_engine.LAUNCH_SCRIPT.read_text(), newline=newline)
    monkeypatch.setattr(doom_engine, "LAUNCH_SCRIPT", script)
    with open_raw_env() as env:
        assert env.reset()[0].std() > 3


def step_with_auto_reset(env, step_index):
    observation, reward, terminated, truncated, info = env.step(step_index % env.action_space.n)
    if terminated or truncated:
        observation, _ = env.reset()
    return observation, reward, terminated, truncated, info


@pytest.mark.parametrize("game", SCENARIOS)
def test_restored_env_continues_exactly(game):
    with (
        open_training_env(game, seed=1, frame_skip_spread=2) as env,
        open_training_env(game, seed=2, frame_skip_spread=2) as restored_env,
    ):
        env.reset()
        restored_env.reset()
        for step_index in range(30):
            step_with_auto_reset(env, step_index)
        set_state(restored_env, get_state(env))
        for step_index in range(30, 90):
            expected = step_with_auto_reset(env, step_index)
            np.testing.assert_equal(step_with_auto_reset(restored_env, step_index), expected)
    assert expected[0].shape == (4, 84, 84)
    assert expected[0].std() > 3


def test_timeout_truncates_with_scaled_rewards_and_raw_return():
    with open_training_env() as env:
        assert env.action_space.n == 3
        env.reset()
        observations, rewards, terminations, truncations, infos = zip(*(env.step(LEFT) for _ in range(75)), strict=True)
    assert set(rewards) == {-0.04}
    assert not any(terminations)
    assert truncations == (False,) * 74 + (True,)
    assert infos[-1] == {"episode": {"r": -300, "l": 75}}
    assert observations[-1][-1].std() > 3  # ViZDoom's own wrapper returns a black screen here


def test_killing_monster_terminates_episode():
    with open_training_env() as env:
        env.reset()
        terminated = False
        while not terminated:
            _, reward, terminated, truncated, info = env.step(SHOOT)
            if truncated:
                env.reset()
    assert reward > 0.9
    assert not truncated
    assert info.get("terminal", terminated)


def test_gif_shows_episode_in_color_at_real_time():
    with open_raw_env() as env:
        env.reset()
        last_screen = [env.step(LEFT)[0][1] for _ in range(7)][-1]
    with open("episode.gif", "wb") as file:
        write_replay_gif(file, "DoomBasic", 0, bytes(env.action_history))
    with Image.open("episode.gif") as gif:
        images = [image.convert("RGB") for image in ImageSequence.Iterator(gif)]
    assert sum(image.info["duration"] for image in images) == pytest.approx(28 / 35 * 1000, abs=5)
    pixels = np.asarray(images[-1], float)[::2, ::2]
    assert np.corrcoef(pixels.mean(axis=2).ravel(), last_screen.ravel())[0, 1] > 0.98
    assert pixels.std(axis=2).max() > 10


@pytest.mark.parametrize("network", ["standard", "dueling"])
def test_train_supports_other_networks(run_cli, network):
    run_cli(*FLAGS, "--network", network, "--out", "run")
    assert read_json("run/summary.json")["updates"] == 10


def test_batchnorm_run_evaluates_and_resumes_exactly(run_cli):
    flags = [*FLAGS, "--network=batchnorm", "--recipe=doom-episodic", "--batch-size=16", "--steps=600"]
    flags += ["--evaluation-games=2"]
    stdout, stderr = run_cli(*flags, "--out", "reference")
    assert stderr == ""
    assert "-149" in stdout  # the random baseline
    assert "sticky" not in stdout
    summary = read_json("reference/summary.json")
    assert "sticky_evaluation" not in summary
    assert len(summary["evaluation"]["scores"]) == 2
    assert "standard_error" in summary["evaluation"]
    assert summary["updates"] > 1
    assert Image.open("reference/evaluation.gif").size == (320, 240)
    assert f"{summary['evaluation']['mean']:.1f}" in run_cli("evaluate", "reference").out
    with inject_step_callbacks({450: interrupt}):
        run_cli(*flags, "--out", "run", status=130)
    run_cli("resume", "run")
    assert_same_run("run", "reference")
    assert read_json("run/summary.json")["evaluation"] == summary["evaluation"]
    assert sorted(os.listdir()) == ["reference", "run"]
    wait_until(lambda: not find_engines(psutil.Process().children(recursive=True)), timeout=10)


@pytest.mark.parametrize(
    ("terminate", "expected_status", "expected_message"),
    [
        pytest.param(lambda process, _: os.killpg(process.pid, signal.SIGINT), 130, "To continue", id="sigint_group"),
        pytest.param(lambda process, _: os.killpg(process.pid, signal.SIGTERM), 143, "To continue", id="sigterm_group"),
        pytest.param(lambda process, _: os.killpg(process.pid, signal.SIGKILL), -9, None, id="sigkill_group"),
        pytest.param(lambda process, _: process.kill(), -9, None, id="sigkill_parent"),
        pytest.param(lambda _, engine: engine.parent().kill(), 1, "worker died", id="sigkill_worker"),
        pytest.param(lambda _, engine: engine.kill(), 1, "The Doom engine failed", id="sigkill_engine"),
    ],
)
def test_terminated_run_leaks_no_processes_or_files(start_process, terminate, expected_status, expected_message):
    existing_files = list_temporary_files()
    process = start_process(*FLAGS, "--steps", "1e6", "--checkpoint-seconds", 0.2, "--out", "run")
    wait_until(lambda: list(Path("run").glob("checkpoints/step-*.pt")) or process.poll() is not None)
    descendants = psutil.Process(process.pid).children(recursive=True)
    terminate(process, find_engines(descendants)[0])
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == expected_status
    if expected_message is not None:  # a process that receives SIGKILL prints nothing
        assert expected_message in stderr
    if expected_status > 128:  # a graceful stop, which needs the engines until it has saved
        assert Path("run/rewards.png").exists()
    assert_processes_exited(descendants)
    # An engine that another pytest worker is starting has such files too, for a moment. Leaked ones remain.
    wait_until(lambda: list_temporary_files() <= existing_files, timeout=20)
    assert os.listdir() == ["run"]


def test_missing_vizdoom_reports_install_command(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "vizdoom", None)
    monkeypatch.setattr(main, "GAME", "DoomBasic")
    assert "pip install vizdoom" in run_cli(status=2).err
    assert not os.listdir()
