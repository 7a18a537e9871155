"""Settings in the real training loop. Each one's computation is tested with the module that implements it."""

import signal
from pathlib import Path

import pytest
from helpers import SMOKE_TEST_ARGS, assert_same_run, have_same_weights, load_weights, read_json
from PIL import Image

import main
from agent import Agent
from pocketdqn.visualization.progress import ProgressDisplay

FLAGS = [*SMOKE_TEST_ARGS, "--steps=260", "--warmup-steps=160", "--epsilon-steps=200", "--target-sync-steps=50"]


def read_csv_rows(path):
    return [line.split(",") for line in Path(path).read_text().splitlines()]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    assert main.main([*FLAGS, "--out", str(directory)]) == 0
    return directory


@pytest.mark.parametrize(
    "flag",
    [
        "--prioritized",
        "--rmsprop-centered",
        "--no-rmsprop-debiased",
        "--average-updates=0",
        "--background=50",
        "--input-gain=1",
        "--frame-skip=3",
    ],
)
def test_flag_changes_trained_weights(run_cli, reference_run, flag):
    run_cli(*FLAGS, flag, "--out", "run")
    assert not have_same_weights("run", reference_run)


@pytest.mark.parametrize(("recipe", "expected_updates"), [("nips2013", 40), ("nature2015", 10)])
def test_paper_recipe_trains_and_adds_epsilon_evaluation(run_cli, recipe, expected_updates):
    stdout = run_cli(*SMOKE_TEST_ARGS, "--recipe", recipe, "--steps", 240, "--evaluation-games", 1, "--out", "run").out
    summary = read_json("run/summary.json")
    assert summary["updates"] == expected_updates
    assert {"evaluation", "sticky_evaluation", "epsilon_evaluation"} < set(summary)
    assert "epsilon evaluation" in stdout


def test_budget_and_update_periods_count_episodes(run_cli, monkeypatch):
    target_updates = []
    monkeypatch.setattr(Agent, "update_target_network", lambda agent: target_updates.append(agent.num_updates))
    flags = ["--game=Breakout", "--envs=1", "--warmup-steps=0", "--evaluation-games=0", "--out=run"]
    run_cli(*flags, "--episodes", 5, "--update-every-episodes", 1, "--target-sync-episodes", 2)
    config = read_json("run/config.json")
    for name in ("steps", "update_every", "target_sync_steps"):
        assert config[name] is None
    _, *episodes = read_csv_rows("run/episodes.csv")
    assert len(episodes) == 5
    assert read_json("run/summary.json")["steps"] == int(episodes[-1][0])
    assert target_updates == [2, 4]
    assert "is finished" in run_cli("resume", "run").out


@pytest.mark.renders
def test_periodic_evaluation_is_saved_resumable_and_independent_of_training(run_cli, monkeypatch):
    flags = [*SMOKE_TEST_ARGS, "--steps=900", "--periodic-games=1"]
    run_cli(*flags, "--out", "reference")
    with monkeypatch.context() as patch:
        patch.setattr(ProgressDisplay, "show_evaluation", lambda *_: signal.raise_signal(signal.SIGINT))
        run_cli(*flags, "--evaluate-every", 450, "--periodic-gifs", "--out", "run", status=130)
    assert "from step 450" in run_cli("resume", "run").out
    assert_same_run("run", "reference")
    header, *rows = read_csv_rows("run/evaluations.csv")
    assert header == ["step", "episode", "evaluation", "sticky_evaluation"]
    assert [row[0] for row in rows] == ["450", "900"]
    first_evaluation, last_evaluation = sorted(Path("run/evaluations").iterdir())
    assert have_same_weights(last_evaluation, "run")
    assert load_weights(first_evaluation).keys() == load_weights(last_evaluation).keys()
    assert not have_same_weights(first_evaluation, last_evaluation)
    assert Image.open(first_evaluation / "evaluation.gif").n_frames > 10
    stdout = run_cli("evaluate", first_evaluation, "--evaluation-games", 1).out
    assert f"evaluation {float(rows[0][2]):.1f} " in " ".join(stdout.split())
    assert Path("run/rewards.png").read_bytes() != Path("reference/rewards.png").read_bytes()


def test_evaluation_period_counts_episodes(run_cli):
    flags = ["--envs=1", "--episodes=3", "--evaluate-every-episodes=2", "--periodic-games=1", "--out=run"]
    run_cli(*SMOKE_TEST_ARGS, *flags)
    assert [row[1] for row in read_csv_rows("run/evaluations.csv")] == ["episode", "2"]
    assert not list(Path("run").rglob("*.gif"))
