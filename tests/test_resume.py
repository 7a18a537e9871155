"""Interrupting, resuming and extending a run, including under I/O errors and corrupt files."""

import errno
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from helpers import (
    ROOT,
    SMOKE_TEST_ARGS,
    assert_processes_exited,
    assert_same_run,
    have_same_weights,
    inject_step_callbacks,
    interrupt,
    posix_only,
    read_directory,
    read_json,
    save_checkpoint,
    simulate_edit,
    wait_until,
)
from PIL import Image

import main
from agent import Agent
from networks import NIPSDQNNetwork
from pocketdqn.runs.directory import RunDirectory
from pocketdqn.storage import files
from pocketdqn.storage.csv_reader import read_columns
from pocketdqn.system.compute import list_devices
from preprocessing import wrap_rewards

# This run includes a replay wraparound, episode ends, sticky actions and target network updates.
FLAGS = [*SMOKE_TEST_ARGS, "--steps=1200", "--replay-size=300", "--sticky=0.25", "--target-sync-steps=150"]


class SimulatedKill(BaseException):
    """Simulates SIGKILL: the product does not catch it."""


def simulate_kill(*_):
    raise SimulatedKill


def list_checkpoint_files(run_directory):
    return sorted(path.name for path in (run_directory / "checkpoints").iterdir())


def edit_config(run_directory, **changes):
    (run_directory / "config.json").write_text(json.dumps(read_json(run_directory, "config.json") | changes))


def edit_tensor_file(path, edit):
    stored = torch.load(path, weights_only=True)
    edit(stored)
    torch.save(stored, path)


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """An uninterrupted run. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("reference")
    assert main.main([*FLAGS, "--out", str(directory)]) == 0
    return directory


@pytest.fixture(scope="module")
def interrupted_run_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("interrupted")
    with inject_step_callbacks({300: save_checkpoint, 500: save_checkpoint, 700: interrupt}):
        assert main.main([*FLAGS, "--out", str(directory)]) == 130
    return directory


@pytest.fixture
def interrupted_run(interrupted_run_template):
    return shutil.copytree(interrupted_run_template, Path("my run"))


@pytest.fixture
def finished_run(reference_run):
    return shutil.copytree(reference_run, Path("run"))


def test_interrupted_run_has_plot_and_model_but_no_summary(run_cli, interrupted_run):
    assert np.asarray(Image.open(interrupted_run / "rewards.png")).std() > 5
    assert not (interrupted_run / "summary.json").exists()
    assert "evaluation" in run_cli("evaluate", interrupted_run, "--evaluation-games", 1).out


def test_resume_is_exact_and_uses_stored_config(run_cli, interrupted_run, reference_run, monkeypatch):
    monkeypatch.setattr(main, "GAME", "Boxing")
    monkeypatch.setattr("pocketdqn.config.recipes.RECIPES", {})
    assert "from step 700" in run_cli("resume", interrupted_run / "model.pt").out
    assert_same_run(interrupted_run, reference_run)
    assert list_checkpoint_files(interrupted_run) == ["step-0000001200.pt"]
    assert "is finished" in run_cli("resume", interrupted_run).out


def test_checkpoint_store_keeps_two_checkpoints_and_disjoint_segments(interrupted_run):
    assert list_checkpoint_files(interrupted_run) == [
        "replay-000000000-000000150.pt",
        "replay-000000150-000000250.pt",
        "replay-000000250-000000350.pt",
        "step-0000000500.pt",
        "step-0000000700.pt",
    ]


def test_train_continues_only_run_with_same_config_and_code(run_cli, interrupted_run, reference_run, monkeypatch):
    Path("results").mkdir()
    directory = interrupted_run.rename("results/breakout-original-fast-seed0")
    original_files = read_directory(directory)
    assert "another --final-gamma and --gamma," in run_cli(*FLAGS, "--gamma", 0.9, "--out", directory, status=2).err
    assert f"{directory}-2" in run_cli(*FLAGS, "--steps", 240).out
    with monkeypatch.context() as patch:
        simulate_edit(patch, "agent.py")
        assert "agent.py was edited" in run_cli(*FLAGS, "--out", directory, status=2).err
        with inject_step_callbacks({0: interrupt}):
            assert f"resume {directory}-3" in run_cli(*FLAGS, status=130).err
    assert read_directory(directory) == original_files
    assert "Continuing" in run_cli(*FLAGS).out
    assert_same_run(directory, reference_run)


def test_resume_is_exact_with_custom_layers_adam_and_priorities(run_cli, monkeypatch):
    def build_custom_network(*arguments):
        network = NIPSDQNNetwork(*arguments)
        network.trunk.extend([torch.nn.BatchNorm1d(256), torch.nn.Dropout()])
        return network

    monkeypatch.setitem(main.NETWORKS, "original", build_custom_network)
    flags = [*SMOKE_TEST_ARGS, "--steps=460", "--optimizer=adam", "--prioritized"]
    run_cli(*flags, "--out", "reference")
    with inject_step_callbacks({260: save_checkpoint, 320: interrupt}):
        run_cli(*flags, "--out", "run", status=130)
    run_cli("resume", "run")
    assert have_same_weights("run", "reference")


def test_resume_accepts_added_stateless_wrapper(run_cli, interrupted_run, reference_run, monkeypatch):
    monkeypatch.setattr(main, "wrap_rewards", lambda *args: gym.wrappers.TransformReward(wrap_rewards(*args), float))
    assert "from step 700" in run_cli("resume", interrupted_run).out
    assert_same_run(interrupted_run, reference_run)


def test_added_metric_becomes_losses_column_and_survives_resume(run_cli, monkeypatch):
    update = Agent.update

    def update_with_added_metric(agent, *arguments):
        metrics, td_errors = update(agent, *arguments)
        return metrics | {"doubled_loss": 2 * metrics["loss"]}, td_errors

    monkeypatch.setattr(Agent, "update", update_with_added_metric)
    monkeypatch.setattr("pocketdqn.training.state.METRICS_PERIOD", 100)
    with inject_step_callbacks({350: interrupt}):  # one row is complete, and the next is half accumulated
        run_cli(*SMOKE_TEST_ARGS, "--steps", 400, "--out", "run", status=130)
    run_cli("resume", "run")
    assert Path("run/losses.csv").read_text().startswith("step,loss,mean_q,doubled_loss\n")
    columns = read_columns(Path("run/losses.csv"), "step", "loss", "doubled_loss")
    assert columns["step"].tolist() == [300, 400]
    assert columns["doubled_loss"] == pytest.approx(2 * columns["loss"])


def test_resume_replaces_unavailable_device(run_cli, interrupted_run, reference_run):
    available_devices = list_devices()
    unavailable_device = "cuda" if "mps" in available_devices else "mps"
    edit_config(interrupted_run, device=unavailable_device)
    for path in interrupted_run.rglob("*.pt"):
        edit_tensor_file(path, lambda stored: stored["settings"].update(device=unavailable_device))
    assert f"on {available_devices[0]}, from step 700" in run_cli("resume", interrupted_run).out
    assert_same_run(interrupted_run, reference_run)
    assert read_json(interrupted_run, "config.json")["device"] == available_devices[0]


def test_resume_restarts_run_killed_before_first_checkpoint(run_cli, reference_run):
    with inject_step_callbacks({100: simulate_kill}), pytest.raises(SimulatedKill):
        run_cli(*FLAGS, "--out", "run")
    assert "resume run" in run_cli("evaluate", "run", status=2).err
    run_cli("resume", "run")
    assert_same_run("run", reference_run)


@pytest.mark.parametrize("file_prefix", ["replay-", "step-0000000900", "step-0000001200", "model", "summary"])
def test_resume_recovers_from_kill_during_write(run_cli, interrupted_run, reference_run, monkeypatch, file_prefix):
    write_bytes = files.write_bytes

    def write_partially(path, data):
        if path.name.startswith(file_prefix):
            Path(f"{path}{files.PARTIAL_SUFFIX}").write_bytes(data[: len(data) // 2])
            simulate_kill()
        write_bytes(path, data)

    with monkeypatch.context() as patch, inject_step_callbacks({900: save_checkpoint}), pytest.raises(SimulatedKill):
        patch.setattr(files, "write_bytes", write_partially)
        run_cli("resume", interrupted_run)
    run_cli("resume", interrupted_run)
    assert_same_run(interrupted_run, reference_run)
    assert not list(interrupted_run.rglob("*.partial"))


def start_training_process(start_process):
    """Return the process and its children, once it has written a checkpoint."""
    process = start_process(*FLAGS, "--checkpoint-seconds", 0.1, "--out", "my run")
    wait_until(lambda: list(Path("my run").glob("checkpoints/step-*.pt")) or process.poll() is not None)
    return process, psutil.Process(process.pid).children()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
@posix_only
def test_signal_to_process_group_saves_resumable_run(run_cli, start_process, reference_run, stop_signal):
    process, children = start_training_process(start_process)
    os.killpg(process.pid, stop_signal)
    _, stderr = process.communicate(timeout=60)
    resume_command = main.get_project().format_command("resume", "my run")
    assert process.returncode == 128 + stop_signal
    assert stderr == f"Stopped by {stop_signal.name}.\nTo continue: {resume_command}\n"
    assert_processes_exited(children)
    run_cli("resume", "my run")
    assert_same_run("my run", reference_run)


@posix_only
def test_lock_excludes_other_processes_and_sigkill_leaks_no_resources(run_cli, start_process, reference_run):
    existing_shared_memory = set(Path("/dev/shm").glob("pym-*"))
    process, children = start_training_process(start_process)
    process.send_signal(signal.SIGSTOP)
    assert "Another process" in run_cli("resume", "my run", status=2).err
    assert "Another process" in run_cli(*FLAGS, "--out", "my run", status=2).err
    process.kill()
    assert process.communicate(timeout=60)[1] == ""
    assert_processes_exited(children)
    wait_until(lambda: set(Path("/dev/shm").glob("pym-*")) <= existing_shared_memory, timeout=20)
    run_cli("resume", "my run")
    assert_same_run("my run", reference_run)


def test_resume_recovers_from_killed_worker(run_cli, interrupted_run, reference_run):
    with inject_step_callbacks({800: lambda state: state.envs._workers[0].process.kill()}):
        stderr = run_cli("resume", interrupted_run, status=1).err
    assert "worker died (Killed" in stderr
    assert "resume 'my run'" in stderr
    run_cli("resume", interrupted_run)
    assert_same_run(interrupted_run, reference_run)


def test_full_disk_preserves_run_directory(run_cli, interrupted_run, reference_run, monkeypatch):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    original_files = read_directory(interrupted_run)
    with monkeypatch.context() as patch, inject_step_callbacks({720: save_checkpoint}):
        patch.setattr(os, "fsync", raise_no_space)
        assert "No space left on device" in run_cli("resume", interrupted_run, status=1).err
    assert read_directory(interrupted_run) == original_files
    run_cli("resume", interrupted_run)
    assert_same_run(interrupted_run, reference_run)


def test_file_size_limit_preserves_run_directory(run_cli, interrupted_run):
    resource = pytest.importorskip("resource")
    original_files = read_directory(interrupted_run)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with inject_step_callbacks({800: lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, hard_limit))}):
            assert "File too large" in run_cli("resume", interrupted_run, status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert read_directory(interrupted_run) == original_files


def test_output_directory_below_file_exits_2(run_cli):
    Path("file").touch()
    assert "Cannot write to file/run: Not a directory" in run_cli(*FLAGS, "--out", "file/run", status=2).err


def test_output_directory_without_permission_exits_2(run_cli, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(Path, "mkdir", raise_permission_error)  # file modes have no effect on root
    assert "Permission denied" in run_cli(*FLAGS, status=2).err


def test_nan_loss_preserves_run_directory(run_cli, interrupted_run):
    original_files = read_directory(interrupted_run)
    with inject_step_callbacks({800: lambda state: state.agent.online_network.q_values.bias.data.fill_(torch.nan)}):
        assert "NaN" in run_cli("resume", interrupted_run, status=1).err
    assert read_directory(interrupted_run) == original_files


@pytest.mark.parametrize("render_function", ["plots.plot_rewards", "video.write_episode_gif"])
def test_rendering_error_preserves_model_and_summary(run_cli, monkeypatch, render_function):
    monkeypatch.setattr(f"pocketdqn.visualization.{render_function}", lambda *_: 1 / 0)
    flags = [*SMOKE_TEST_ARGS, "--steps=240", "--evaluation-games=1", "--out=run"]
    assert "ZeroDivisionError" in run_cli(*flags, status=1).err
    assert read_json("run/summary.json")["evaluation"]["scores"]
    assert Path("run/model.pt").exists()


class UnpicklingMarker:
    """Creates the directory `unpickled` if a loader executes it."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:5000])


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


CORRUPTIONS = {
    "truncated": truncate_file,
    "empty": lambda path: path.write_bytes(b""),
    "bit_flip": flip_bit,
    "other_program": lambda path: torch.save({"weight": torch.ones(2)}, path),
    "code_in_torch_file": lambda path: torch.save({"format": 1, "settings": UnpicklingMarker()}, path),
    "code_in_pickle": lambda path: path.write_bytes(pickle.dumps(UnpicklingMarker())),
    "other_run": lambda path: edit_tensor_file(path, lambda stored: stored["settings"].update(seed=9)),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_file_is_named_and_not_executed(run_cli, interrupted_run, corruption):
    for path in [interrupted_run / "model.pt", *interrupted_run.glob("checkpoints/step-*")]:
        CORRUPTIONS[corruption](path)
    original_files = read_directory(interrupted_run)
    assert "model.pt" in run_cli("evaluate", interrupted_run, status=2).err
    assert "step-0000000700.pt" in run_cli("resume", interrupted_run, status=2).err
    assert read_directory(interrupted_run) == original_files
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("file_name", ["step-0000000700.pt", "replay-000000250-000000350.pt"])
def test_resume_falls_back_to_previous_checkpoint(run_cli, interrupted_run, reference_run, file_name):
    truncate_file(interrupted_run / "checkpoints" / file_name)
    stdout, stderr = run_cli("resume", interrupted_run)
    assert file_name in stderr
    assert "from step 500" in stdout
    assert_same_run(interrupted_run, reference_run)


@pytest.mark.parametrize(
    ("command", "file_name"), [("evaluate", "model.pt"), ("resume", "checkpoints/step-0000000700.pt")]
)
def test_tensor_file_with_newer_format_exits_2(run_cli, interrupted_run, command, file_name):
    edit_tensor_file(interrupted_run / file_name, lambda stored: stored.update(format=99))
    assert "upgrade" in run_cli(command, interrupted_run, status=2).err


@pytest.mark.parametrize(("changes", "expected_message"), [({"format": 99}, "upgrade"), ({"envs": 0}, "--envs")])
def test_resume_refuses_invalid_config(run_cli, interrupted_run, changes, expected_message):
    edit_config(interrupted_run, **changes)
    assert expected_message in run_cli("resume", interrupted_run, status=2).err


def test_resume_locates_json_syntax_error(run_cli, interrupted_run):
    (interrupted_run / "config.json").write_text('{\n"steps": 5,\n}')
    assert "invalid JSON at line 2" in run_cli("resume", interrupted_run, status=2).err


def test_extension_refuses_smaller_budget(run_cli, finished_run):
    assert "already taken 1,200" in run_cli("resume", finished_run, "--steps", 1000, status=2).err


def test_extension_refills_replay_continues_schedules_and_is_resumable(
    run_cli, finished_run, reference_run, monkeypatch
):
    learning_rates = []
    update = Agent.update

    def update_and_record_rate(agent, *arguments):
        result = update(agent, *arguments)
        learning_rates.append(agent.optimizer.param_groups[0]["lr"])
        return result

    monkeypatch.setattr(Agent, "update", update_and_record_rate)
    assert "from step 1,500" in run_cli("resume", finished_run, "--steps", "2k").out
    summary = read_json(finished_run, "summary.json")
    assert summary["steps"] == 2000
    assert summary["updates"] == 1200 // 16 - 200 // 16 + 2000 // 16 - 1500 // 16
    assert learning_rates[0] == pytest.approx(6e-4 * 64 / 201)  # the ramp continues after update 63
    assert learning_rates[-1] == pytest.approx(6e-4 * (1 - 1998 / 2000) / 0.5)
    assert not have_same_weights(finished_run, reference_run)
    assert have_same_weights(finished_run / "at-1200-steps", reference_run)
    assert read_json(finished_run, "at-1200-steps/summary.json") == read_json(reference_run, "summary.json")
    assert (finished_run / "episodes.csv").read_text().startswith((reference_run / "episodes.csv").read_text())

    # The same extension, killed at its start and interrupted during the refill.
    interrupted_extension = shutil.copytree(reference_run, Path("interrupted"))
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(RunDirectory, "remove_result", simulate_kill)
        run_cli("resume", interrupted_extension, "--steps", "2k")
    with inject_step_callbacks({1300: interrupt}):
        run_cli("resume", interrupted_extension, status=130)
    run_cli("resume", interrupted_extension)
    assert_same_run(interrupted_extension, finished_run)


def test_extension_by_editing_config_archives_result(run_cli, finished_run, reference_run):
    edit_config(finished_run, steps=1240)
    run_cli("resume", finished_run)
    assert read_json(finished_run, "at-1200-steps/summary.json") == read_json(reference_run, "summary.json")


def test_refused_extension_preserves_run_directory(run_cli, finished_run, monkeypatch):
    original_files = read_directory(finished_run)
    monkeypatch.setitem(main.NETWORKS, "original", main.NETWORKS["standard"])
    assert "undo your edits" in run_cli("resume", finished_run, "--steps", "2k", status=2).err
    assert read_directory(finished_run) == original_files


def test_refill_follows_latest_budget_and_archive_is_extendable(run_cli, finished_run, reference_run):
    with inject_step_callbacks({1250: interrupt}):
        run_cli("resume", finished_run, "--steps", "5M", status=130)
    assert "ends before any update" in run_cli("resume", finished_run, "--steps", 1252, status=2).err
    assert "from step 1,300" in run_cli("resume", finished_run, "--steps", 1400).out
    assert read_json(finished_run, "summary.json")["updates"] == read_json(reference_run, "summary.json")["updates"] + 6
    run_cli("resume", finished_run / "at-1200-steps", "--steps", 1400)
    assert_same_run(finished_run / "at-1200-steps", finished_run)


@pytest.mark.parametrize("budget_flag", ["--episodes=1", "--minutes=0.001"])
def test_budget_that_ends_without_updates_fails(run_cli, budget_flag):
    stderr = run_cli("--game", "Breakout", "--envs", 2, budget_flag, "--out", "run", status=1).err
    assert "before any update (--warmup-steps is 3,000)" in stderr
    assert not Path("run/summary.json").exists()


@posix_only
def test_suspended_time_is_not_training_time(run_cli, monkeypatch):
    monotonic = time.monotonic

    def simulate_one_hour_suspension(_state):
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600)
        signal.raise_signal(signal.SIGCONT)

    with inject_step_callbacks({220: simulate_one_hour_suspension}):
        run_cli(*SMOKE_TEST_ARGS, "--steps", 240, "--minutes", 30, "--out", "run")
    summary = read_json("run/summary.json")
    assert summary["steps"] == 240
    assert summary["train_seconds"] < 600


def test_locked_csv_file_loses_no_training_steps(run_cli, interrupted_run, reference_run, monkeypatch):
    replace = Path.replace

    def replace_unless_locked(source, target):
        if target.name == "episodes.csv":
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_locked)
        patch.setattr("pocketdqn.training.callbacks.REFRESH_SECONDS", 0.05)
        stderr = run_cli("resume", interrupted_run, status=1).err
    assert "close any program that has it open. Training continues." in stderr
    assert "from step 1,200" in run_cli("resume", interrupted_run).out
    assert_same_run(interrupted_run, reference_run)


def test_output_directory_may_contain_file_manager_files(run_cli):
    Path("run").mkdir()
    for name in (".DS_Store", "Thumbs.db"):
        Path("run", name).touch()
    run_cli(*SMOKE_TEST_ARGS, "--steps", 240, "--out", "run")
    assert Path("run/.DS_Store").exists()


def test_banner_names_additions_and_main_settings(run_cli):
    stdout = run_cli(*SMOKE_TEST_ARGS, "--steps", 240).out
    assert "--learning-rate 0.0006" in stdout
    assert "life penalty" in stdout


def test_evaluate_explains_published_run_without_model(run_cli):
    stderr = run_cli("evaluate", ROOT / "results/reference/fast/pong-original-fast-seed1", status=2).err
    assert "logs and scores but no model.pt" in stderr


def test_report_skips_unrelated_config_files(run_cli, reference_run):
    Path("runs/editor").mkdir(parents=True)
    Path("runs/editor/config.json").write_text('{"format": 2, // an editor theme')
    shutil.copytree(reference_run, "runs/editor/run")
    run_cli("report", "runs")
    assert "1 run," in Path("runs/report.html").read_text()


def test_resume_command_works_without_activated_environment(run_cli, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    with inject_step_callbacks({300: interrupt}):
        stderr = run_cli(*SMOKE_TEST_ARGS, "--agent", "tiles", "--out", "my run", status=130).err
    subprocess.run(stderr.partition("To continue: ")[2], shell=True, check=True, capture_output=True)
    assert read_json("my run/summary.json")["steps"] == 600


def test_resume_command_is_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: sys.executable)
    monkeypatch.setattr(sys, "platform", "win32")
    assert main.get_project().format_command("resume", r"C:\my run").endswith(r' resume "C:\my run"')
