"""The published runs, and the plots that compare a user's run with them."""

import io
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import ROOT, make_default_config, read_json
from synthetic_runs import create_synthetic_run, make_evaluation

import main
from pocketdqn.arguments import parse_arguments
from pocketdqn.config.additions import describe_additions
from pocketdqn.config.groups import MEASURED_SETTINGS
from pocketdqn.report.records import read_results
from pocketdqn.runs.directory import PUBLISHED_MARKER, find_result_directories
from pocketdqn.training.state import TrainingState
from pocketdqn.visualization.curves import GREY, REFERENCE_FILE, get_reference_key
from pocketdqn.visualization.plots import plot_losses, plot_rewards

REFERENCE_DIRECTORY = ROOT / "results/reference"


@pytest.fixture(scope="module")
def default_runs():
    runs, _ = read_results([REFERENCE_DIRECTORY])
    return [run for run in runs if run.directory.parent.name == run.config.recipe and run.finished]


@pytest.fixture
def saved_figures(monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    return figures


def make_breakout_config(**flags):
    return make_default_config(**{"game": "Breakout", "recipe": "fast"} | flags)


def make_training_state(global_step=10, **flags):
    """Return a state with empty logs and no environments."""
    state = TrainingState(make_breakout_config(**flags), envs=mock.Mock(), signals=mock.Mock(), callbacks=[])
    state.global_step = global_step
    return state


def test_published_runs_match_default_config(default_runs):
    assert len(default_runs) >= 18
    for run in default_runs:
        flags = {name: run.settings[name] for name in ("game", "network", "recipe", "seed")}
        if run.config.game not in ("Pong", "Breakout", "Boxing"):
            flags["evaluation_games"] = 10
        expected = make_default_config(**{name: value for name, value in flags.items() if value is not None})
        measured = [name for name in MEASURED_SETTINGS if expected.flatten()[name] is None]
        assert not run.config.find_differences(expected, ignored=("device", *measured)), run.name


def test_published_fast_runs_have_one_code_version(default_runs):
    assert len({run.get_code_key() for run in default_runs if run.config.recipe == "fast"}) == 1


def test_reference_curves_match_published_runs(default_runs):
    curves = json.loads(REFERENCE_FILE.read_bytes())
    assert sum(map(len, curves.values())) == len(default_runs)
    for run in default_runs:
        expected = [run.episodes["step"].tolist(), run.episodes["score"].tolist()]
        assert expected in curves[get_reference_key(run.config)]


@pytest.mark.parametrize(
    ("flags", "global_step", "curve_count"),
    [({}, 50_000, 1), ({"n_step": 1}, 50_000, 1), ({}, 10, 0), ({"game": "Zaxxon"}, 50_000, 0)],
)
def test_reward_plot_shows_reference_curves_up_to_global_step(saved_figures, flags, global_step, curve_count):
    plot_rewards(io.BytesIO(), make_training_state(global_step, **flags))
    reference_lines = [line for line in saved_figures[0].axes[0].lines if line.get_alpha() and len(line.get_xdata())]
    assert len(reference_lines) == curve_count
    for line in reference_lines:
        assert 0.9 * global_step < np.max(line.get_xdata()) <= global_step


@pytest.mark.parametrize(("flag", "curve_count"), [("--reference-curves", 1), ("--no-reference-curves", 0)])
def test_reference_curves_flag_controls_grey_curves(saved_figures, flag, curve_count):
    reference_curves = parse_arguments(main.get_project(), [flag])["reference_curves"]
    plot_rewards(io.BytesIO(), make_training_state(50_000, reference_curves=reference_curves))
    grey_curves = [line for line in saved_figures[0].axes[0].lines if line.get_color() == GREY and line.get_alpha()]
    assert len(grey_curves) == curve_count


def test_reward_legend_shows_truncated_count_above_zero(saved_figures):
    summary = {"evaluation": make_evaluation([1, 2, 3], 2), "sticky_evaluation": make_evaluation([1])}
    plot_rewards(io.BytesIO(), make_training_state(), summary)
    labels = [text.get_text() for text in saved_figures[0].legends[0].texts if "evaluation" in text.get_text()]
    assert labels == ["evaluation: 2.0\n(2 of 3 truncated)", "sticky evaluation: 1.0"]


@pytest.mark.parametrize("plot", [plot_rewards, plot_losses])
def test_plot_title_lists_additions(saved_figures, plot):
    state = make_training_state()
    plot(io.BytesIO(), state)
    assert saved_figures[0].axes[0].get_title().replace("\n", " ") == describe_additions(state.config)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, "Recipe fast, as run, adds to the 2015 paper's preprocessing and rewards: recentered view, "),
        ({"actions": "NOOP,LEFT"}, "fewer actions"),
        ({}, "life penalty"),
        ({"game": "Pong"}, "sticky actions, scaled negative rewards."),  # Pong does not wait for FIRE
        ({"agent": "tiles"}, ": tracked ball and paddle features, automatic FIRE, life penalty."),
        ({"recipe": "classic"}, ": cropping, automatic FIRE."),
        ({"recipe": "nature2015"}, "adds nothing to the 2015 paper's"),
        ({"recipe": "nature2015", "step_penalty": 1, "frame_skip": 2}, ": frame skip 2, step penalty."),
        ({"recipe": "nips2013"}, "adds nothing to the 2013 paper's"),
        ({"recipe": "nips2013", "game": "SpaceInvaders"}, "adds nothing to the 2013 paper's"),
        ({"game": "Qbert"}, ": recentered view, calibration, faded background, last action as input, "),
        (
            {"game": "Qbert", "paper_frames": True, "sticky": 0, "life_penalty": 0, "background": 0, "input_gain": 1},
            "fast, as run, adds nothing",
        ),
    ],
)
def test_describe_additions_follows_config(flags, expected):
    assert expected in describe_additions(make_breakout_config(**flags))


@pytest.mark.parametrize("game", ["pong", "breakout"])
def test_published_model_reproduces_published_score(game):
    run = REFERENCE_DIRECTORY / f"fast/{game}-original-fast-seed0"
    expected = read_json(run, "summary.json")["evaluation"]["scores"][:1]
    assert main.lab.load(run).evaluate(games=1)["evaluation"]["scores"] == expected


@pytest.mark.parametrize(
    ("root", "expected"),
    [("results", "user"), ("results/reference", "published"), ("results/reference/fast", "published")],
)
def test_find_result_directories_skips_published_runs_unless_requested(root, expected):
    create_synthetic_run("results/user", 5)
    create_synthetic_run("results/reference/fast/published", 9, seed=1)
    shutil.copy(REFERENCE_DIRECTORY / PUBLISHED_MARKER, "results/reference")
    assert [directory.name for directory in find_result_directories(Path(root))] == [expected]
