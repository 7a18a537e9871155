"""Functions and constants that several test modules share."""

import contextlib
import copy
import json
import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box

import main
from pocketdqn.config.recipes import FAST_ATARI, GAME_ROWS, PLAYFIELD
from pocketdqn.config.resolve import resolve_config
from pocketdqn.evaluation.episode import EnvSpec, EpisodeRecord, EpisodeSpec
from pocketdqn.training.callbacks import CheckpointCallback
from pocketdqn.training.project import Project
from pocketdqn.training.state import TrainingState
from pocketdqn.trunk import list_trunks
from pocketdqn.visualization.video import write_episode_gif
from replay_buffer import TransitionBatch

ROOT = Path(__file__).parent.parent
# A real run that takes about a second.
SMOKE_TEST_ARGS = ["--game=Breakout", "--envs=2", "--steps=600", "--warmup-steps=200", "--evaluation-games=0"]
STATE_SPACE = Box(0, 255, (4, 84, 84), np.uint8)
CNN_NAMES = [name for name in main.NETWORKS if name != "mlp"]

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, process groups or resource limits")


def skip_unless_installed(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"install {' and '.join(missing)}")


def make_default_config(**flags):
    """Return the config that `python main.py` would use with these flags."""
    return main.get_project().resolve_config(flags)


def make_config(**flags):
    """Return a CPU config with `fast`'s base values. Only Pong keeps its row; Breakout and Boxing keep their crop."""
    constants = {"game": "Breakout", "network": "original", "recipe": "fast", "device": "cpu"}
    rows = {("fast", game, 0): PLAYFIELD for game in ("Breakout", "Boxing")}
    with mock.patch.dict(GAME_ROWS, rows), mock.patch.dict(FAST_ATARI, clear=True):
        return resolve_config(constants, flags, main.get_project().dqn.count_parameters)


def make_batch(states):
    ones = np.ones(len(states), np.float32)
    return TransitionBatch(None, states, np.arange(len(states)) % 4, ones, 0.9 * ones, states[::-1].copy(), ones)


def write_replay_gif(file, game, seed, actions):
    """Write the GIF of an episode that has this seed and these actions."""
    record = EpisodeRecord(EpisodeSpec(0, seed), seed, 0, actions, (), False)
    write_episode_gif(file, SimpleNamespace(env_spec=EnvSpec(game)), record)


def load_weights(run_directory):
    return torch.load(Path(run_directory, "model.pt"), weights_only=True)["weights"]


def have_same_weights(first_run, second_run):
    first = load_weights(first_run)
    second = load_weights(second_run)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def read_json(*path):
    return json.loads(Path(*path).read_text())


def read_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock"}


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.01)


@contextlib.contextmanager
def inject_step_callbacks(callbacks):
    """Call callbacks[global_step](state) once, between rounds and before the training state's own callbacks."""
    end_round = TrainingState._end_round

    def call_and_end_round(state):
        callbacks.get(state.global_step, lambda _: None)(state)
        end_round(state)

    with mock.patch.object(TrainingState, "_end_round", call_and_end_round):
        yield


def interrupt(_state):
    signal.raise_signal(signal.SIGINT)


def save_checkpoint(state):
    next(callback for callback in state._callbacks if isinstance(callback, CheckpointCallback)).save(state)


def simulate_edit(monkeypatch, file_name):
    identify_code = Project.identify_code

    def identify_edited_code(project, config):
        code = identify_code(project, config)
        return code._replace(digests=code.digests | {file_name: "edited"})

    monkeypatch.setattr(Project, "identify_code", identify_edited_code)


def assert_same_run(actual, expected):
    def read_episodes(directory):
        rows = [line.split(",") for line in Path(directory, "episodes.csv").read_text().splitlines()]
        return [row[:1] + row[2:] for row in rows]  # without the seconds

    assert have_same_weights(actual, expected)
    assert len(read_episodes(expected)) > 3
    assert read_episodes(actual) == read_episodes(expected)
    assert Path(actual, "losses.csv").read_text() == Path(expected, "losses.csv").read_text()
    assert read_json(actual, "summary.json")["updates"] == read_json(expected, "summary.json")["updates"]


def assert_processes_exited(processes):
    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert processes
    wait_until(lambda: not any(map(is_running, processes)), timeout=20)


def compute_values_and_gradients(network, states):
    network.zero_grad()
    output = network(states)
    (output * torch.linspace(-1, 2, output.numel()).view_as(output)).sum().backward()
    return [output.detach(), *(weight.grad.clone() for weight in network.parameters())]


def assert_matches_dense(network, states):
    """Compare the sparse kernels with plain torch, after checking that the two networks take different paths."""
    reference = copy.deepcopy(network)
    for trunk, reference_trunk in zip(list_trunks(network), list_trunks(reference), strict=True):
        reference_trunk.use_sparse_kernels = False
        assert trunk.find_sparse_layers(states)
        assert not reference_trunk.find_sparse_layers(states)
    results = [compute_values_and_gradients(model, states) for model in (network, reference)]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()
