"""The Python API, and TensorBoard logging."""

import os
import re
import sys
from pathlib import Path
from unittest import mock

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from helpers import ROOT, SMOKE_TEST_ARGS, inject_step_callbacks, interrupt, read_json, save_checkpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from main import lab
from pocketdqn.errors import InputError
from pocketdqn.storage.csv_reader import read_columns

# Runs in the kernel, after the examples.
NOTEBOOK_CHECKS = """
import main, numpy, threadpoolctl
assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {2}
assert torch.get_num_threads() == 2
assert scores["evaluation"]["scores"][0] == run.summary["evaluation"]["scores"][0]
assert episode_return == run.summary["evaluation"]["scores"][0]
assert numpy.allclose(q_values, player.values(observation[None]), atol=1e-4)
assert mine.player().network.trunk.find_sparse_layers(torch.from_numpy(observation[None]))
assert "cannot tell" in page.read_text("utf-8")
assert main.main(["study", "--game", "Breakout", "--networks", "tiny", "--out", "study"]) == 2
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """Run the examples of docs/python.md in a Jupyter kernel. Return the cells' outputs and the results directory."""
    directory = tmp_path_factory.mktemp("notebook")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.DOTALL)
    short_run = "steps=600, envs=2, warmup_steps=200, evaluation_games=1"
    sources = [
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import main, threadpoolctl, torch; torch.set_num_threads(2); threadpoolctl.threadpool_limits(2, 'blas')",
        *(example.replace("steps=50_000", short_run) for example in examples),
        NOTEBOOK_CHECKS,
    ]
    document = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    with mock.patch.dict(os.environ, IPYTHONDIR=str(directory / "ipython")):
        nbclient.execute(document, cwd=str(directory), kernel_name="python3", timeout=600)
    return [output for cell in document.cells for output in cell.outputs], directory / "results"


def test_notebook_displays_plot(notebook):
    assert any("image/png" in output.get("data", {}) for output in notebook[0])


def test_notebook_network_is_saved_as_source(notebook):
    (path,) = notebook[1].glob("*tiny*/source/notebook.py")
    assert "nn.Conv2d(stack_size, 16, kernel_size=8, stride=8)" in path.read_text("utf-8")


def test_study_refuses_notebook_network(notebook):
    assert any("put it in networks.py" in output.get("text", "") for output in notebook[0])


def test_episodes_match_csv(notebook):
    run = lab.load(next(notebook[1].glob("*original*")))
    logged_rows = np.loadtxt(run.path / "episodes.csv", delimiter=",", skiprows=1, ndmin=2)
    assert len(logged_rows) > 0
    assert run.episodes["length"].tolist() == logged_rows[:, 3].tolist()


def test_plot_lists_available_kinds(notebook):
    with pytest.raises(InputError, match="it has loss, rewards"):
        lab.load(next(notebook[1].glob("*original*"))).plot("policy")


def get_torch_options():
    cudnn = torch.backends.cudnn
    return {
        "threads": torch.get_num_threads(),
        "flush_denormal": sys.float_info.min / 2 == 0,
        "cudnn": (cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32),
    }


@pytest.mark.parametrize(("optimizer", "flush_denormal"), [("adam", False), ("rmsprop", True)])
def test_train_restores_global_torch_options(request, optimizer, flush_denormal):
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    if not torch.set_flush_denormal(flush_denormal):
        pytest.skip("this CPU cannot flush denormals")
    torch.set_num_threads(2)
    training_options = {}
    with (
        torch.backends.cudnn.flags(enabled=True, deterministic=False, benchmark=True, allow_tf32=True),
        inject_step_callbacks({0: lambda _: training_options.update(get_torch_options())}),
    ):
        expected = get_torch_options()
        lab.train(game="Breakout", steps=240, envs=2, warmup_steps=200, evaluation_games=0, optimizer=optimizer)
        assert get_torch_options() == expected
    for name in ("threads", "flush_denormal", "cudnn"):
        assert training_options[name] != expected[name]


@pytest.mark.parametrize(
    ("settings", "expected_message"), [({"learning_rat": 0.1}, "learning_rate"), ({"steps": -1}, "out of range")]
)
def test_train_refuses_invalid_setting(settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        lab.train(**settings)


def test_load_refuses_missing_directory():
    with pytest.raises(InputError, match="does not exist"):
        lab.load("missing")


def test_train_refuses_module_edited_after_import(monkeypatch):
    spec, mtime = lab.loaded_modules["agent"]
    monkeypatch.setitem(lab.loaded_modules, "agent", (spec, mtime - 1))
    with pytest.raises(InputError, match=r"agent\.py was edited after it was imported"):
        lab.train(steps=4000)


def test_tensorboard_matches_csv_logs_after_checkpoint_fallback(run_cli):
    with inject_step_callbacks({800: save_checkpoint, 1200: interrupt}):
        run_cli(*SMOKE_TEST_ARGS, "--steps", 2000, "--tensorboard", "--out", "run", status=130)
    Path("run/checkpoints/step-0000001200.pt").unlink()
    run_cli("resume", "run")
    events = EventAccumulator("run/tensorboard").Reload()
    values = {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    episodes = read_columns(Path("run/episodes.csv"), "step", "score", "length")
    losses = read_columns(Path("run/losses.csv"), "step", "loss", "mean_q")
    for table in (episodes, losses):
        for tag in table.keys() - {"step"}:
            assert [event.step for event in events.Scalars(tag)] == table["step"].tolist()
            assert values[tag] == pytest.approx(table[tag])
    assert values["moving_average"][-1] == pytest.approx(episodes["score"].mean())
    assert values["epsilon"] == pytest.approx([0.95, 0.9], abs=0.002)
    assert 0.2 < values["steps_per_second"][-1] / read_json("run/summary.json")["steps_per_second"] < 5


@pytest.mark.parametrize(
    ("module", "arguments"), [("tensorboard", "--tensorboard"), ("ray", "study --agents tiles --out s --ray auto")]
)
def test_missing_extra_reports_install_command(run_cli, monkeypatch, module, arguments):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{module}]'" in run_cli(*arguments.split(), status=2).err
    assert not list(Path().iterdir())
