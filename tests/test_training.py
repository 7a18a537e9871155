"""End-to-end training runs on real games."""

import csv
import io
import os
import tracemalloc
from collections import deque
from pathlib import Path

import ale_py
import numpy as np
import pytest
from helpers import ROOT, SMOKE_TEST_ARGS, have_same_weights, load_weights, read_directory, read_json, write_replay_gif
from PIL import Image, ImageSequence

import main
from agent import Agent
from pocketdqn.learning import prefetch
from pocketdqn.training import preflight
from pocketdqn.visualization.curves import compute_moving_average

PROTOCOLS = ("evaluation", "sticky_evaluation")


def load_stock_emulator(rom, seed):
    emulator = ale_py.ALEInterface()
    emulator.setInt("random_seed", seed)
    emulator.setFloat("repeat_action_probability", 0)
    emulator.loadROM(ale_py.roms.get_rom_path(rom))
    emulator.reset_game()
    return emulator


@pytest.fixture(scope="module")
def evaluated_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "déjà vu"
    flags = ["--game", "space invaders", "--steps", "2k", "--evaluation-games", "3", "--out", str(directory)]
    assert main.main([*SMOKE_TEST_ARGS, *flags]) == 0
    return directory


def test_config_json_records_settings_and_versions(evaluated_run):
    config = read_json(evaluated_run, "config.json")
    assert config["game"] == "SpaceInvaders"
    assert config["replay_size"] == 250_000
    assert config["format"] == 5
    assert "torch" in config["versions"]


def test_summary_json_records_training_totals(evaluated_run):
    summary = read_json(evaluated_run, "summary.json")
    assert summary["steps"] == 2000
    assert summary["updates"] == 2000 // 16 - 200 // 16
    assert summary["steps_per_second"] == pytest.approx(2000 / summary["train_seconds"], rel=0.02)
    assert summary["peak_memory_mb"] > 100


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_summary_json_records_episode_returns(evaluated_run, protocol):
    result = read_json(evaluated_run, "summary.json")[protocol]
    assert len(result["scores"]) == 3
    assert result["mean"] == pytest.approx(np.mean(result["scores"]))


def test_episodes_csv_records_global_step_and_raw_return(evaluated_run):
    with (evaluated_run / "episodes.csv").open() as file:
        first_row = next(csv.DictReader(file))
    assert list(first_row) == ["step", "seconds", "score", "length", "epsilon"]
    assert int(first_row["step"]) == 2 * int(first_row["length"])
    assert int(first_row["score"]) % 5 == 0


@pytest.mark.parametrize("file_name", ["rewards.png", "loss.png"])
def test_plot_is_not_blank(evaluated_run, file_name):
    assert np.asarray(Image.open(evaluated_run / file_name)).std() > 5


def test_recorded_actions_reproduce_median_episode_and_gif(evaluated_run):
    recording = read_json(evaluated_run, "evaluation_moves.json")
    emulator = load_stock_emulator(recording["game"], recording["seed"])
    episode_return = 0
    recent_screens = deque(maxlen=2)
    screen_pairs = []
    for frame_number, action in enumerate(recording["actions"], 1):
        episode_return += emulator.act(action)
        recent_screens.append(emulator.getScreenRGB())
        if frame_number % 3 == 0 or frame_number == len(recording["actions"]):
            screen_pairs.append(np.array(recent_screens))
    assert emulator.game_over()
    assert episode_return == recording["score"]
    assert episode_return == sorted(read_json(evaluated_run, "summary.json")["evaluation"]["scores"])[1]
    gif = Image.open(evaluated_run / "evaluation.gif")
    assert gif.info["loop"] == 0
    for image, screen_pair in zip(ImageSequence.Iterator(gif), screen_pairs, strict=True):
        assert image.info["duration"] == 50
        assert (np.asarray(image.convert("RGB"))[::2, ::2] == screen_pair).all(axis=-1).any(axis=0).all()


def test_evaluate_reproduces_summary_without_writing_files(evaluated_run, run_cli, monkeypatch):
    monkeypatch.setenv("HOME", str(evaluated_run.parent))
    original_files = read_directory(evaluated_run)
    summary = read_json(evaluated_run, "summary.json")
    stdout = run_cli("evaluate", "~/déjà vu/model.pt").out
    for protocol in PROTOCOLS:
        assert f"{summary[protocol]['mean']:,.1f}" in stdout
    assert "random play" in stdout
    assert "1,668.7" in stdout  # the human baseline
    assert "n = 1," in run_cli("evaluate", evaluated_run, "--evaluation-games", 1, "--seed", 5).out
    assert read_directory(evaluated_run) == original_files


def test_gif_memory_is_independent_of_episode_length():
    def measure_peak_bytes(frame_count):
        with open(os.devnull, "wb") as file:
            tracemalloc.start()
            write_replay_gif(file, "Pong", 0, bytes(frame_count))
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return peak_bytes

    write_replay_gif(io.BytesIO(), "Pong", 0, bytes(3))  # excludes one-time allocations
    assert measure_peak_bytes(3000) < measure_peak_bytes(300) + 1_000_000


@pytest.mark.parametrize(("values", "window", "expected"), [([2, 4, 9, 2], 3, [2, 3, 5, 5]), ([2], 5, [2])])
def test_moving_average_uses_partial_windows(values, window, expected):
    assert compute_moving_average(np.array(values), window).tolist() == expected


@pytest.mark.parametrize(
    ("game", "network", "recipe", "expected_updates"),
    [("Pong", "dueling", "fast", 80 // 16), ("Boxing", "standard", "classic", 80 // 4)],
)
def test_train_supports_other_games_networks_and_recipes(run_cli, game, network, recipe, expected_updates):
    run_cli(*SMOKE_TEST_ARGS, "--game", game, "--network", network, "--recipe", recipe, "--steps", 280)
    summary = read_json(f"results/{game}-{network}-{recipe}-seed0".lower(), "summary.json")
    assert summary["updates"] == expected_updates
    assert "evaluation" not in summary


def test_train_is_reproducible_on_any_core_count_and_never_overwrites(run_cli, monkeypatch):
    def simulate_core_count(core_count):
        monkeypatch.setattr(prefetch, "get_thread_count", lambda: core_count)
        monkeypatch.setattr(preflight, "get_cpu_count", lambda: core_count)

    monkeypatch.setattr(preflight, "MIN_ENVS_PER_WORKER", 1)
    flags = [*SMOKE_TEST_ARGS, "--envs=8", "--update-every=2", "--steps=280"]
    first_run = "results/breakout-original-fast-seed0"
    second_run = f"{first_run}-2"
    simulate_core_count(1)
    run_cli(*flags)
    original_files = read_directory(first_run)
    run_cli(*flags, "--seed", 1, "--out", "other_seed")
    assert not have_same_weights(first_run, "other_seed")
    simulate_core_count(4)  # 4 threads and 3 workers
    assert second_run in run_cli(*flags).out
    assert have_same_weights(first_run, second_run)
    assert "finished run" in run_cli(*flags, "--out", first_run, status=2).err
    assert "other files" in run_cli(*flags, "--out", "results", status=2).err
    assert read_directory(first_run) == original_files


def test_periodic_events_occur_when_period_is_not_multiple_of_env_count(run_cli, monkeypatch):
    target_updates = []
    monkeypatch.setattr(Agent, "update_target_network", lambda agent: target_updates.append(agent.num_updates))
    flags = ["--envs=3", "--update-every=7", "--target-sync-steps=100", "--warmup-steps=210", "--out=run"]
    run_cli(*SMOKE_TEST_ARGS, *flags)
    assert len(target_updates) == 6
    assert read_json("run/summary.json")["updates"] == 600 // 7 - 210 // 7


def test_time_budget_replaces_step_budget_on_dense_path(run_cli):
    run_cli("--envs", 2, "--minutes", 0.02, "--warmup-steps", 0, "--evaluation-games", 0, "--dense", "--out", "run")
    assert read_json("run/summary.json")["train_seconds"] >= 1.2
    assert read_json("run/config.json")["steps"] is None


def test_top_level_file_edits_take_effect_with_plain_output(start_process, run_cli, tmp_path):
    edits = {
        "main.py": ('GAME = "Pong"', 'GAME = "Boxing"'),
        "preprocessing.py": ("STACK_SIZE = 4", "STACK_SIZE = 2"),
        "networks.py": ("256", "64"),
        "agent.py": ('{"loss": loss, "mean_q": chosen_q_values.mean()}', '{"loss": 7.0, "mean_q": 8.0}'),
        "replay_buffer.py": ("self.add_count += 1", "self.add_count += 1; open('added', 'w').close()"),
    }
    for file_name, (old, new) in edits.items():
        source = (ROOT / file_name).read_text()
        assert old in source
        Path(file_name).write_text(source.replace(old, new))
    flags = ["--envs=2", "--steps=1000", "--warmup-steps=800", "--evaluation-games=0", "--out=run"]
    process = start_process(*flags, script=tmp_path / "main.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    stdout, stderr = process.communicate(timeout=200)
    assert stderr == ""
    assert process.returncode == 0
    assert stdout.splitlines()[1].startswith("Boxing")  # after the notice about --late-steps
    assert "steps/s" in stdout
    assert "\x1b" not in stdout
    assert "A.L.E" not in stdout
    assert Path("run/source/agent.py").read_text() == Path("agent.py").read_text()
    weight_shapes = [tuple(tensor.shape) for tensor in load_weights("run").values()]
    assert weight_shapes[0] == (16, 2, 8, 8)
    assert weight_shapes[-2] == (18, 64)
    assert Path("run/losses.csv").read_text() == "step,loss,mean_q\n1000,7,8\n"
    assert Path("added").exists()
    assert "weights do not fit" in run_cli("evaluate", "run", status=2).err  # this process has the unedited network
