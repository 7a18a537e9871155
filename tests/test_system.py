"""Signals, closed output, memory limits, GPUs, other operating systems and dependency bounds."""

import contextlib
import errno
import logging
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import signal
import subprocess
import sys
import time
import tomllib
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from helpers import ROOT, assert_processes_exited, inject_step_callbacks, make_config, posix_only, wait_until
from packaging.requirements import Requirement

import main
from pocketdqn.errors import Stopped
from pocketdqn.study import cluster, study
from pocketdqn.study.grid import Job
from pocketdqn.study.training import Status, TrainingProcess
from pocketdqn.system import memory
from pocketdqn.system import signals as signal_utilities
from pocketdqn.system.compute import select_device
from pocketdqn.system.signals import StopSignals
from pocketdqn.system.worker import Worker
from pocketdqn.visualization.progress import make_console

LINEAR_ARGS = ["--game=Breakout", "--agent=tiles", "--envs=2", "--evaluation-games=0"]
GB = 10**9


@contextlib.contextmanager
def defer_stop_signals():
    signals = StopSignals()
    signals.deferred = True
    with contextlib.suppress(Stopped), signals.install():
        yield signals


@posix_only
def test_study_saves_run_when_terminal_closes(start_process):
    master, terminal = os.openpty()
    arguments = ["study", *LINEAR_ARGS, "--steps", "1M", "--checkpoint-seconds", 0.3, "--seeds", 1, "--out", "s"]
    process = start_process(*arguments, stdout=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    run = Path("s/breakout-tiles-fast-seed0")
    wait_until((run / "model.pt").exists)
    descendants = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGHUP)
    os.close(master)
    assert process.communicate(timeout=60)[1] == "Stopped by SIGHUP.\nTo continue, run the same command again.\n"
    assert process.returncode == 129
    assert (run / "episodes.csv").exists()
    assert_processes_exited(descendants)


@posix_only
@pytest.mark.parametrize(("open_channel", "expected_status"), [("pipe", 141), ("openpty", 129)])
@pytest.mark.parametrize("writer", ["logging", "rich"])
def test_training_saves_checkpoint_when_output_closes(open_channel, expected_status, writer):
    reader, descriptor = getattr(os, open_channel)()

    def close_and_write(_state):
        os.close(reader)
        write = make_console().print if writer == "rich" else logging.getLogger("pocketdqn").warning
        write("text")

    with (
        open(descriptor, "w") as stream,
        contextlib.redirect_stdout(stream),
        contextlib.redirect_stderr(stream),
        inject_step_callbacks({20: close_and_write}),
    ):
        assert main.main([*LINEAR_ARGS, "--steps", "2000", "--out", "run"]) == expected_status
    assert [path.name for path in Path("run/checkpoints").glob("step-*.pt")] == ["step-0000000020.pt"]


@posix_only
def test_output_guard_propagates_other_write_errors(monkeypatch):
    monkeypatch.setattr("sys.stdout", mock.Mock(**{"flush.side_effect": OSError(errno.ENOSPC, "disk full")}))
    with pytest.raises(OSError, match="disk full"), StopSignals().install():
        print("text")


@posix_only
def test_repeated_sighup_stays_deferred():
    with signal_utilities.install_handlers({signal.SIGHUP: lambda *_: None}), defer_stop_signals() as signals:
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGHUP)
        received = signals.received
    assert received == signal.SIGHUP


@posix_only
def test_sighup_stays_ignored_under_nohup():
    with signal_utilities.install_handlers({signal.SIGHUP: signal.SIG_IGN}), defer_stop_signals() as signals:
        signal.raise_signal(signal.SIGHUP)
    assert signals.received is None


@posix_only
def test_sigcont_increments_continue_count():
    with defer_stop_signals() as signals:
        signal.raise_signal(signal.SIGCONT)
    assert signals.continue_count == 1


def run_python(*arguments, agent_source):
    """Run Python in a directory with a copy of main.py whose first slow import is replaced by `agent_source`."""
    Path("main.py").write_bytes((ROOT / "main.py").read_bytes())
    Path("agent.py").write_text(f"import signal, sys\n{agent_source}")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("arguments", [["main.py"], ["-m", "main"], ["entry_point.py"]])
def test_sigint_during_imports_exits_130(arguments):
    module = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["pocketdqn"].split(":")[0]
    Path("entry_point.py").write_text(
        f"import pocketdqn\npocketdqn.__path__.append('.')\nfrom {module} import main\nmain()"
    )
    result = run_python(*arguments, agent_source="signal.raise_signal(signal.SIGINT)")
    assert (result.returncode, result.stderr) == (130, "")


def test_importing_main_leaves_signal_handlers_unchanged():
    Path("user.py").write_text("import signal\nsignal.signal(signal.SIGINT, signal.SIG_DFL)\nfrom main import lab")
    result = run_python("user.py", agent_source="sys.exit(signal.getsignal(signal.SIGINT).name)")
    assert result.stderr == "SIG_DFL\n"


def test_sigint_in_finalizer_raises_stopped():
    start_time = time.monotonic()
    with pytest.raises(Stopped, match="SIGINT"), StopSignals().install():
        weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
        wait_until(lambda: time.monotonic() - start_time > 5)
    assert time.monotonic() - start_time < 5


@posix_only
@pytest.mark.parametrize("signal_number", signal_utilities.STOP_SIGNALS)
def test_signal_during_worker_start_reaches_only_the_parent(use_spawn, monkeypatch, signal_number):
    spawn_process = multiprocessing.util.spawnv_passfds

    def spawn_and_signal(*arguments):
        pid = spawn_process(*arguments)
        os.kill(pid, signal_number)
        os.kill(os.getpid(), signal_number)
        return pid

    multiprocessing.resource_tracker.ensure_running()
    monkeypatch.setattr(multiprocessing.util, "spawnv_passfds", spawn_and_signal)
    received = []
    with signal_utilities.install_handlers({signal_number: lambda number, _: received.append(number)}):
        worker = Worker(list)
    with contextlib.closing(worker):
        worker.call_async("copy")
        assert worker.call_wait() == []
        os.kill(worker.process.pid, signal_number)
        worker.call_async("copy")
        assert worker.call_wait() == []
    assert received == [signal_number]


def test_windows_workers_start_in_a_new_process_group(monkeypatch):
    create_process = mock.Mock()
    winapi = SimpleNamespace(CreateProcess=create_process, CREATE_NEW_PROCESS_GROUP=0x200)
    monkeypatch.setitem(sys.modules, "_winapi", winapi)
    monkeypatch.setattr(signal_utilities, "sys", SimpleNamespace(platform="win32"))
    with signal_utilities.shield_spawn():
        winapi.CreateProcess("python", "command", None, None, False, 0, None, None, None)
    create_process.assert_called_once_with("python", "command", None, None, False, 0x200, None, None, None)
    assert winapi.CreateProcess is create_process


@pytest.fixture
def popen(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", mock.MagicMock())
    return subprocess.Popen


def test_windows_study_stops_a_run_with_ctrl_break(monkeypatch, popen):
    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
    monkeypatch.setattr(signal, "CTRL_BREAK_EVENT", 1, raising=False)
    process = TrainingProcess("main", [], (), Path("run"), cores=1, gpu=None)
    process.poll(stop=True)
    process.poll(stop=True)
    assert popen.call_args.kwargs["creationflags"] == 0x200
    assert popen.return_value.send_signal.call_args_list == [mock.call(1)]


CGROUPS = {
    "v2 container": {"membership": "0::/\n", "memory.max": GB, "memory.stat": f"anon {GB // 4}\nfile {GB // 2}\n"},
    "v2 limit on an ancestor": {
        "membership": "0::/job/step\n",
        "job/step/memory.max": "max\n",
        "job/memory.max": GB,
        "job/memory.stat": f"anon {GB // 8}\nanon_thp 7\nshmem {GB // 8}\n",
    },
    "v1 container": {
        "membership": "5:cpu,cpuacct:/docker/id\n4:memory:/docker/id\n0::/\n",
        "memory/memory.limit_in_bytes": GB,
        "memory/memory.stat": f"rss 7\ntotal_rss {GB // 4}\ntotal_cache {GB // 2}\n",
    },
}


@pytest.fixture
def mock_cgroup(monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=32 * GB))
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "membership")

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return write_files


@pytest.mark.parametrize("layout", CGROUPS)
def test_memory_is_capped_by_the_cgroup(mock_cgroup, layout):
    mock_cgroup(CGROUPS[layout])
    assert memory.get_memory() == (GB, 0.75 * GB)


@pytest.mark.parametrize("files", [{}, {"membership": "4:memory:/\n", "memory/memory.limit_in_bytes": 2**63 - 4096}])
def test_memory_without_limit_equals_host_memory(mock_cgroup, files):
    mock_cgroup(files)
    assert memory.get_memory() == (64 * GB, 32 * GB)


def test_run_larger_than_the_cgroup_is_refused(run_cli, mock_cgroup):
    mock_cgroup(CGROUPS["v2 container"])
    assert "has 1.0;" in run_cli("--replay-size", "3M", "--steps", "3M", status=2).err


def test_study_concurrency_fits_the_cgroup(run_cli, mock_cgroup, monkeypatch):
    mock_cgroup(CGROUPS["v2 container"])
    monkeypatch.setattr(study, "get_cpu_count", lambda: 8)
    monkeypatch.setattr(study.Study, "_run_jobs", lambda *_: None)
    assert "Concurrent runs: 1." in run_cli("study", *LINEAR_ARGS, "--out", "s").out


@pytest.mark.parametrize(("requested", "expected"), [("auto", "cpu"), ("mps", "mps")])
def test_select_device_uses_mps_only_on_request(monkeypatch, requested, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert select_device(requested) == expected


@pytest.mark.parametrize(("visible", "first_gpu", "second_gpu"), [(None, "0", "1"), ("3, GPU-ab", "3", "GPU-ab")])
def test_study_starts_each_run_on_the_least_used_gpu(monkeypatch, popen, visible, first_gpu, second_gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(TrainingProcess, "poll", lambda *_: Status(0, None, ""))
    machine = study.LocalMachine(main.get_project(), cores_per_run=1)
    runs = []

    def start_run(device):
        runs.append(machine.run_job(Job(make_config(device=device), (), Path("run")), should_stop=lambda: False))
        next(runs[-1])
        return popen.call_args.kwargs["env"].get("CUDA_VISIBLE_DEVICES")

    assert [start_run("auto"), start_run("cpu"), start_run("cuda")] == [first_gpu, visible, second_gpu]
    runs.pop().close()
    assert start_run("auto") == second_gpu


@pytest.mark.parametrize(("device", "num_gpus", "visible"), [("auto", 0, "-1"), ("cuda", 1, "2")])
def test_ray_run_has_only_reserved_gpu_visible(monkeypatch, popen, device, num_gpus, visible):
    ray = mock.Mock()
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    job = Job(make_config(device=device), (), Path("run"))
    list(cluster.RayCluster("main").run_job(job, should_stop=lambda: True))
    assert ray.remote.call_args.kwargs["num_gpus"] == num_gpus
    cluster.TrainingActor(*ray.remote()().remote.call_args.args)
    assert popen.call_args.kwargs["env"]["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.parametrize(
    ("name", "version", "allowed"),
    [("ale-py", "0.12.1", True), ("ale-py", "0.12.2", False), ("vizdoom", "1.3.0", False), ("vizdoom", "1.3.1", True)],
)
def test_dependency_bounds_exclude_incompatible_releases(name, version, allowed):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"] + project["optional-dependencies"]["doom"])
    specifiers = {requirement.name: requirement.specifier for requirement in requirements}
    assert specifiers[name].contains(version) == allowed
