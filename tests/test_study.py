"""The `study` command: its grid, its subprocesses, and a Ray cluster."""

import contextlib
import dataclasses
import io
import os
import secrets
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from helpers import (
    ROOT,
    assert_processes_exited,
    assert_same_run,
    posix_only,
    read_directory,
    read_json,
    simulate_edit,
    wait_until,
)
from synthetic_runs import create_synthetic_run

import main
from pocketdqn.arguments import parse_arguments
from pocketdqn.config.games import ATARI_100K_GAMES
from pocketdqn.errors import Failure
from pocketdqn.runs.code_identity import TOP_LEVEL_MODULES
from pocketdqn.study.cluster import DirectoryMirror
from pocketdqn.study.grid import make_jobs
from pocketdqn.study.training import TrainingProcess
from pocketdqn.system.compute import get_cpu_count

LINEAR_ARGS = ["--game=Breakout", "--agent=tiles", "--envs=2"]
# Long enough to be interrupted after its first checkpoint.
INTERRUPTIBLE_ARGS = [*LINEAR_ARGS, "--steps=5000", "--checkpoint-seconds=0.2", "--evaluation-games=0"]
ALPHA_STUDY_ARGS = ["study", *LINEAR_ARGS, "--steps=2000", "--evaluation-games=1", "--seeds=1", "--out=-my study"]
FINISHED_RUN = Path("-my study/breakout-tiles-fast-alpha-0.001-seed0")
MIXED_GRID = "--games pong,BREAKOUT Pong --agents dqn tiles --networks standard Dueling --double on off"


def parse_jobs(arguments):
    options = parse_arguments(main.get_project(), ["study", "--out", "s", *arguments.split()])
    lists = {name: values for name, values in options.items() if name not in ("command", "out", "seeds")}
    return make_jobs(main.get_project(), lists, options.get("seeds"), options["out"])


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    with mock.patch("matplotlib.figure.Figure.savefig"):
        assert main.main([*INTERRUPTIBLE_ARGS, f"--out={directory}"]) == 0
    return directory


@pytest.fixture(scope="module")
def alpha_study_result(tmp_path_factory):
    """Run a study of two runs, the first of which diverges."""
    directory = tmp_path_factory.mktemp("study")
    with (
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        mock.patch("matplotlib.figure.Figure.savefig"),
    ):
        status = main.main([*ALPHA_STUDY_ARGS, "--alpha", "100", "0.001"])
    return SimpleNamespace(directory=directory, status=status, out=stdout.getvalue(), err=stderr.getvalue())


@pytest.fixture
def alpha_study(alpha_study_result, monkeypatch):
    monkeypatch.chdir(alpha_study_result.directory)
    return alpha_study_result


def test_grid_has_each_combination_once():
    jobs = parse_jobs(MIXED_GRID)
    assert len(jobs) == 2 * (2 * 2 + 1) * 3
    assert len({job.directory for job in jobs}) == len(jobs)


def test_grid_is_ordered_by_seed():
    assert [job.config.seed for job in parse_jobs(MIXED_GRID)] == sorted([0, 1, 2] * 10)


def test_grid_names_directories_by_varied_settings():
    names = {job.directory.name for job in parse_jobs(MIXED_GRID)}
    assert {"pong-dueling-fast-double-false-seed1", "breakout-tiles-fast-seed2"} < names


def test_job_flags_are_independent_of_constants():
    constants = {"game": "Boxing", "network": "original", "recipe": "classic"}
    project = dataclasses.replace(main.get_project(), constants=constants)
    for job in parse_jobs(MIXED_GRID):
        assert project.resolve_config(parse_arguments(project, list(job.flags))) == job.config


@pytest.mark.parametrize(
    ("arguments", "seeds"), [("--seeds 2", [0, 1]), ("--seed 100 --seeds 2", [100, 101]), ("--seed 7 3 7", [7, 3])]
)
def test_seed_flags_select_seeds(arguments, seeds):
    assert [job.config.seed for job in parse_jobs(f"{arguments} --prioritized --no-double --steps 1e3")] == seeds


@pytest.mark.parametrize("games", ["atari100k", "Atari-100K", "pong,atari_100k"])
def test_suite_expands_to_its_games(games):
    assert sorted(job.config.game for job in parse_jobs(f"--games {games} --seeds 1")) == list(ATARI_100K_GAMES)


def test_single_run_refuses_suite(run_cli):
    assert "study --games atari100k" in run_cli("--game", "Atari 100k", status=2).err


@pytest.mark.parametrize(("input_gain", "is_reused"), [(9.3, True), (5, False)])
def test_grid_reuses_stored_run_only_with_the_measured_values(input_gain, is_reused):
    stored_run = create_synthetic_run("s/any name", 1, n_step=3, background=0, input_gain=input_gain, device="cpu")
    directory = parse_jobs("--games Breakout --seeds 1 --steps 100k --n-step 3 1")[0].directory
    assert (directory == stored_run) == is_reused


def test_grid_avoids_directory_of_different_run():
    other_run = create_synthetic_run("s/breakout-original-fast-n-step-1-seed0", 1, n_step=2)
    assert parse_jobs("--games Breakout --seeds 1 --steps 100k --n-step 3 1")[1].directory == Path(f"{other_run}-2")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--games Pong", "--out"),
        ("--out s --games Pong Brekout", "Breakout"),
        ("--out s --networks original duelling", "nearest is dueling"),
        ("--out s --games Pong Boxing --agents tiles", "only Breakout and Pong"),
        ("--out s --agents tiles rbf --n-step 1 3", "only for --agent dqn"),
        ("--out s --n-step 1 0", "out of range"),
        ("--out s --double maybe", "on, off"),
        ("--out s --seed 1 2 --seeds 3", "either"),
        ("--out s --seeds 1000 --n-step 1 2", "1,000"),
    ],
)
def test_invalid_study_exits_2_before_training(run_cli, arguments, expected_message):
    assert expected_message in run_cli("study", *arguments.split(), status=2).err
    assert not os.listdir()


def test_study_prints_estimate_and_progress(alpha_study):
    assert alpha_study.out.index("Expected time") < alpha_study.out.index("is finished")
    assert "runs done" in alpha_study.out


def test_study_reports_failed_run(alpha_study):
    assert alpha_study.status == 1
    assert "alpha-100.0-seed0 failed: The loss or the weights became NaN" in alpha_study.err
    assert "1 of 2 runs failed" in alpha_study.err


def test_study_writes_report_despite_failed_run(alpha_study):
    assert "alpha 0.001" in Path("-my study/report.html").read_text()


def test_study_divides_cores_among_runs(alpha_study):
    assert read_json(FINISHED_RUN, "config.json")["cores"] == max(1, get_cpu_count() // 2)


def test_study_skips_finished_runs(alpha_study, run_cli):
    files_before = read_directory(FINISHED_RUN)
    out = run_cli(*ALPHA_STUDY_ARGS, "--alpha", 0.001).out
    assert "All 1 runs are finished." in out
    assert "to train" not in out
    assert read_directory(FINISHED_RUN) == files_before


def test_study_refuses_edited_code(alpha_study, run_cli, monkeypatch):
    simulate_edit(monkeypatch, "agent.py")
    assert "agent.py changed" in run_cli(*ALPHA_STUDY_ARGS, "--alpha", 0.001, status=2).err


def test_process_status_has_json_progress_and_only_stderr():
    lines = ['{"progress_fraction": 0.5}', "step 9 (70%)", "7", '{"other": 1}']
    Path("failing.py").write_text(f"print(*{lines}, sep='\\n', flush=True)\nraise SystemExit('The cause.')")
    process = TrainingProcess("failing", [Path.cwd()], (), Path("run"), cores=1, gpu=None)
    wait_until(lambda: process.poll() == (0.5, 1, "The cause."), timeout=20)


@posix_only
def test_interrupted_study_resumes_exactly(run_cli, start_process, reference_run, monkeypatch):
    arguments = ["study", *INTERRUPTIBLE_ARGS, "--seeds", 1, "--out", "s"]
    process = start_process(*arguments)
    run = Path("s/breakout-tiles-fast-seed0")
    wait_until((run / "model.pt").exists)
    descendants = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    assert "same command" in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert_processes_exited(descendants)
    assert (run / "episodes.csv").exists()
    assert not (run / "summary.json").exists()
    monkeypatch.setattr("pocketdqn.api.report", mock.Mock())
    run_cli(*arguments)
    assert_same_run(run, reference_run)


@pytest.fixture
def mirrors():
    """Return two synchronized mirrors of a run."""
    local = DirectoryMirror(create_synthetic_run("local", 1))
    remote = DirectoryMirror(Path("remote"))
    remote.apply_changes(local.collect_changes())
    return local, remote


def test_synchronized_mirrors_have_no_changes(mirrors):
    assert [mirror.collect_changes() for mirror in mirrors] == [{}, {}]


def test_mirror_sends_deletions_and_complete_files(mirrors):
    local, remote = mirrors
    Path("local/losses.csv").unlink()
    Path("local/episodes.csv").write_text("new")
    Path("local/model.pt.partial").write_text("incomplete")
    changes = local.collect_changes()
    remote.apply_changes(changes)
    assert changes == {"losses.csv": None, "episodes.csv": b"new"}
    assert sorted(os.listdir("remote")) == ["config.json", "episodes.csv", "evaluation.gif", "summary.json"]


def test_mirror_refuses_path_outside_directory():
    with pytest.raises(Failure, match="outside"):
        DirectoryMirror(Path("remote")).apply_changes({"../stray": b""})


def test_ray_code_directory_includes_imported_local_module(run_cli, monkeypatch, tmp_path):
    for module in TOP_LEVEL_MODULES:
        shutil.copy(ROOT / f"{module}.py", tmp_path)
    Path("networks.py").write_text("import custom_layers\n")
    Path("custom_layers.py").write_text("WIDTH = 3\n")
    monkeypatch.setattr(main, "__file__", str(tmp_path / "main.py"))

    def copy_code_and_fail(_address, runtime_env, **_options):
        shutil.copytree(runtime_env["working_dir"], "uploaded")
        raise ConnectionError

    monkeypatch.setitem(sys.modules, "ray", mock.Mock(init=copy_code_and_fail))
    run_cli("study", *LINEAR_ARGS, "--out=s", "--ray=unused", status=2)
    assert Path("uploaded/custom_layers.py").read_text() == "WIDTH = 3\n"


@pytest.fixture
def ray_cluster(monkeypatch):
    """Start a head node without cores, on the loopback address and in a private temporary directory."""
    temp_directory = tempfile.mkdtemp(prefix="ray")  # socket paths have a length limit, which tmp_path may exceed
    monkeypatch.setenv("RAY_TMPDIR", temp_directory)
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    from ray.cluster_utils import Cluster

    node_args = {"node_ip_address": "127.0.0.1", "object_store_memory": 100_000_000}
    health_check = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head_args = node_args | {"num_cpus": 0, "include_dashboard": False, "_system_config": health_check}
    cluster = Cluster(initialize_head=True, head_node_args=head_args)
    cluster.add_worker = lambda: cluster.add_node(num_cpus=1, **node_args)
    yield cluster
    cluster.shutdown()
    shutil.rmtree(temp_directory, ignore_errors=True)


@posix_only
def test_ray_run_resumes_exactly_after_node_loss(ray_cluster, start_process, reference_run):
    process = start_process("study", *INTERRUPTIBLE_ARGS, "--seeds", 1, "--out", "s", "--ray", ray_cluster.address)
    removed_node = ray_cluster.add_worker()  # starts while the study imports its modules
    run = Path("s/breakout-tiles-fast-seed0")
    wait_until(lambda: process.poll() is not None or any(run.glob("checkpoints/step-*.pt")))
    assert process.poll() is None, process.communicate()
    descendants = psutil.Process(removed_node.all_processes["raylet"][0].process.pid).children(recursive=True)
    trainer = next(child for child in descendants if "--agent=tiles" in child.cmdline())
    assert str(ROOT) not in trainer.environ()["PYTHONPATH"].split(os.pathsep)  # it imports the uploaded code
    assert trainer.environ()["CUDA_VISIBLE_DEVICES"] == "-1"
    ray_cluster.remove_node(removed_node, allow_graceful=False)
    first_config = (run / "config.json").read_text()
    assert not (run / "summary.json").exists()
    ray_cluster.add_worker()
    out, err = process.communicate(timeout=100)
    assert process.returncode == 0, (out, err)
    assert "lost its worker" in err
    assert (run / "config.json").read_text() == first_config  # a restart would have stored a different `out`
    assert not Path(read_json(run, "config.json")["out"]).is_relative_to(Path.cwd())
    assert_same_run(run, reference_run)
    assert Path("s/report.html").exists()
    assert_processes_exited(descendants)
