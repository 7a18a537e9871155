import contextlib
import multiprocessing
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from hypothesis import settings as hypothesis_settings

pytest.register_assert_rewrite("helpers")

from helpers import ROOT, make_config  # noqa: E402

import main  # noqa: E402
from pocketdqn.config.groups import EnvConfig  # noqa: E402
from pocketdqn.envs.atari import AtariEnv  # noqa: E402
from pocketdqn.system.worker import SPAWN  # noqa: E402
from preprocessing import wrap_env  # noqa: E402

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis_settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def use_fork_server():
    """Commands that the tests run as subprocesses still spawn their workers."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux":
            multiprocessing.set_forkserver_preload(["preload"])
            patch.setattr("pocketdqn.system.worker.SPAWN", multiprocessing.get_context("forkserver"))
        yield


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr("pocketdqn.report.files.render_chart", lambda _chart: {"png": b""})


@pytest.fixture
def use_spawn(monkeypatch):
    monkeypatch.setattr("pocketdqn.system.worker.SPAWN", SPAWN)


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch, request):
    if not request.node.get_closest_marker("renders"):  # rendering takes longer than a smoke test's training
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)


@pytest.fixture
def run_cli(capsys):
    """Run a command line in this process, require its exit status, and return (stdout, stderr)."""

    def run_command(*arguments, status=0):
        actual_status = main.main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert actual_status == status, output
        if status == 2:
            assert 1 <= len(output.err.splitlines()) <= 2, output.err
        return output

    return run_command


@pytest.fixture
def start_process():
    """Start `python main.py ...` in its own process group."""
    processes = []

    def start_command(*arguments, script=ROOT / "main.py", **options):
        command = [sys.executable, str(script), *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, start_new_session=True, **pipes | options))
        return processes[-1]

    yield start_command
    for process in processes:
        if process.poll() is None:
            for member in (*psutil.Process(process.pid).children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


@pytest.fixture(scope="session")
def real_states():
    """Twelve states from random play in each of three games."""
    states = {}
    for game in ("Pong", "Breakout", "SpaceInvaders"):
        env = wrap_env(AtariEnv(game, 0, EnvConfig()), make_config(game=game))
        rng = np.random.default_rng(0)
        env.reset()
        states[game] = np.stack([env.step(rng.integers(env.action_space.n))[0] for _ in range(120)][::10])
    return states
