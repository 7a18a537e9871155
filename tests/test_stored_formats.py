"""Runs that earlier releases stored. The networks have all but two hidden units zeroed, to keep the archives small."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, have_same_weights, inject_step_callbacks, interrupt, read_json

from pocketdqn.storage.files import read_tensors
from pocketdqn.storage.migrations import FORMAT, migrate_checkpoint
from pocketdqn.storage.state import CLASS_KEY

INTERRUPTED_RUNS = [
    (1, "stopped", 500),
    (2, "tiles", 400),
    (2, "rbf", 400),
    (2, "reinforce", 400),
    (3, "stopped", 500),
    (4, "stopped", 500),
    (4, "doom", 500),
    (5, "stopped", 900),
]


def unpack_fixture(stored_format):
    shutil.unpack_archive(ROOT / f"tests/fixtures/format-{stored_format}.tar.xz", filter="data")


def flatten_state(state, path=""):
    """Map the path of each leaf to its value."""
    if isinstance(state, dict) and state.keys() == {CLASS_KEY, "items"}:
        return {path: state["items"].tobytes()}  # a bytearray, which formats 1 to 4 stored as bytes
    if isinstance(state, dict) and state.keys() == {"env"}:
        return flatten_state(state["env"], path)  # a stateless wrapper, which only formats 1 to 4 stored
    if not isinstance(state, dict | list):
        return {path: np.asarray(state) if isinstance(state, torch.Tensor) else state}
    leaves = {}
    for key, item in state.items() if isinstance(state, dict) else enumerate(state):
        if key not in (CLASS_KEY, "peak_memory_mb"):
            leaves |= flatten_state(item, f"{path}/{key}")
    return leaves


def read_checkpoint_leaves(run_directory, step):
    checkpoint = read_tensors(Path(run_directory, f"checkpoints/step-{step:010}.pt"), "checkpoint")
    migrate_checkpoint(checkpoint)
    return flatten_state({key: checkpoint[key] for key in ("state", "replay")})


@pytest.mark.parametrize(("stored_format", "name", "step"), INTERRUPTED_RUNS)
def test_resume_restores_every_stored_value(run_cli, stored_format, name, step):
    unpack_fixture(stored_format)
    original = shutil.copytree(name, Path("original"))
    with inject_step_callbacks({step: interrupt}):  # saves the restored state unchanged
        run_cli("resume", name, status=130)
    assert read_tensors(Path(name, f"checkpoints/step-{step:010}.pt"), "checkpoint")["format"] == FORMAT
    np.testing.assert_equal(read_checkpoint_leaves(name, step), read_checkpoint_leaves(original, step))
    assert have_same_weights(name, original)
    assert Path(name, "episodes.csv").read_text() == (original / "episodes.csv").read_text()
    assert f"from step {step}" in run_cli("resume", name).out
    assert read_json(name, "summary.json")["steps"] == (1000 if stored_format == 5 else 600)


@pytest.mark.parametrize("stored_format", [1, 3, 4])
def test_resume_restores_every_replay_row(run_cli, stored_format):
    unpack_fixture(stored_format)
    segments = [read_tensors(path, "replay segment") for path in sorted(Path("stopped/checkpoints").glob("replay-*"))]
    restored_tables = {}

    def capture_tables_and_interrupt(state):
        restored_tables.update(state.replay.storage.get_tables())
        interrupt(state)

    with inject_step_callbacks({500: capture_tables_and_interrupt}):
        run_cli("resume", "stopped", status=130)
    frames = restored_tables.pop("frames")
    assert segments
    for segment in segments:
        rows = np.arange(*segment["span"]) % len(frames)
        assert b"".join(frames[rows].ravel()) == segment["frames"]
        np.testing.assert_equal({name: table[rows] for name, table in restored_tables.items()}, segment["tables"])


def test_format_1_run_evaluates_extends_and_reports(run_cli):
    unpack_fixture(1)
    assert "sticky evaluation" in run_cli("evaluate", "stopped", "--evaluation-games", 1).out
    assert "from step 600" in run_cli("resume", "finished", "--steps", 800).out
    assert read_json("finished/summary.json")["steps"] == 800
    stdout = run_cli("report", "stopped", "finished").out
    assert "stopped is unfinished" in stdout
    assert "finished was not evaluated" in stdout


def test_format_2_human_scores_appear_in_report(run_cli):
    unpack_fixture(2)
    run_cli("report", "tiles", "person")
    assert "Ada (a person, 3 games) | 15.0 | 7.0" in Path("report-files/scores.md").read_text()


def test_format_3_run_keeps_its_settings(run_cli):
    unpack_fixture(3)
    run_cli("resume", "stopped")
    settings = torch.load("stopped/model.pt", weights_only=True)["settings"]
    assert settings["recency"] == 1
    assert settings["negative_scale"] == 1
    assert settings["follow"] == "sideways"
