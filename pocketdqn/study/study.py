"""The `study` command: trains a grid's unfinished runs concurrently, and shows their combined progress."""

import contextlib
import functools
import logging
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from pocketdqn.config.groups import Config
from pocketdqn.envs.factories import SCRIPT_MODULE
from pocketdqn.errors import Failure, InputError, Stopped
from pocketdqn.runs.code_identity import PACKAGE_DIRECTORY
from pocketdqn.runs.directory import RunDirectory, find_result_directories
from pocketdqn.study.cluster import RayCluster
from pocketdqn.study.forecast import estimate_run_seconds, format_duration, shorten_calibration
from pocketdqn.study.grid import Job, make_jobs
from pocketdqn.study.training import POLL_SECONDS, Status, TrainingProcess
from pocketdqn.system.compute import get_cpu_count, get_visible_gpus
from pocketdqn.system.memory import get_memory
from pocketdqn.system.signals import StopSignals
from pocketdqn.training.preflight import RunPlan, resolve_device
from pocketdqn.training.project import Project
from pocketdqn.visualization.progress import ProgressDisplay

log = logging.getLogger(__name__)
MAX_QUEUED_RUNS = 256  # submitted to a cluster at a time


def run_study(
    project: Project,
    signals: StopSignals,
    out: Path,
    plan_run: Callable[[Config], RunPlan],
    write_report: Callable[[], object],
    seeds: int | None = None,
    ray: str | None = None,
    **lists: list[Any],
) -> None:
    """Train every combination of the values in `lists` under `out`, then report. A failed run stops no other."""
    jobs = make_jobs(project, lists, seeds, out)
    try:
        failed = Study(project, signals, jobs, plan_run).train(ray, RunDirectory(out))
    except Stopped as error:
        error.add_note("To continue, run the same command again.")
        raise
    if any(find_result_directories(out)):
        write_report()
    if failed:
        raise Failure(f"{len(failed)} of {len(jobs)} runs failed: {', '.join(failed)}. The same command retries them.")


class LocalMachine:
    def __init__(self, project: Project, cores_per_run: int) -> None:
        self._project = project
        self._cores_per_run = cores_per_run
        self._reserved_gpus: list[str] = []  # one entry per running job that uses a GPU
        self._gpu_lock = threading.Lock()

    def run_job(self, job: Job, should_stop: Callable[[], bool]) -> Iterator[Status]:
        paths = [self._project.root, PACKAGE_DIRECTORY.parent]
        gpu = None
        with contextlib.ExitStack() as stack:
            if resolve_device(job.config, job.config.device).device == "cuda":
                with self._gpu_lock:
                    gpu = min(get_visible_gpus(), key=self._reserved_gpus.count)
                    self._reserved_gpus.append(gpu)
                stack.callback(self._reserved_gpus.remove, gpu)
            process = TrainingProcess(self._project.module, paths, job.flags, job.directory, self._cores_per_run, gpu)
            while (status := process.poll(should_stop())).exit_status is None:
                yield status
        yield status


class Study:
    def __init__(
        self, project: Project, signals: StopSignals, jobs: list[Job], plan_run: Callable[[Config], RunPlan]
    ) -> None:
        """Raise InputError for any job that cannot run, before any is trained."""
        self._project = project
        self._signals = signals
        self._total_count = len(jobs)
        self._jobs = [job for job in jobs if RunDirectory(job.directory).read_finished_steps() is None]
        self._failed_names: list[str] = []
        self._progress = dict.fromkeys(self._jobs, 0.0)  # 1 once a job has finished or failed
        edited: set[str] = set()
        for job in jobs:
            if (directory := RunDirectory(job.directory)).has_progress():  # any other restarts with the current code
                edited.update(directory.find_code_changes(project.identify_code(job.config)))
        if names := ", ".join(sorted(edited)):
            raise InputError(
                f"{names} changed since this study's runs began; choose another --out, or undo the edits. "
                "To add the edited agent to this study, give it a new --name."
            )

        @functools.cache
        def estimate_cost(config: Config) -> tuple[float, float]:
            plan = plan_run(shorten_calibration(config))
            if getattr(project.dqn.networks.get(config.learner), "__module__", None) == "__main__":
                raise InputError(f"A study's runs cannot import the network {config.network}; put it in networks.py.")
            if config.game.startswith(f"{SCRIPT_MODULE}:"):
                raise InputError(
                    f"A study's runs cannot import {config.game}; move it to a module, as module:function."
                )
            return estimate_run_seconds(plan), plan.expected_bytes

        costs = {job: estimate_cost(job.config.replace(seed=0)) for job in self._jobs}
        self._seconds = {job: seconds for job, (seconds, _) in costs.items()}
        self._max_bytes = max((int(size) for _, size in costs.values()), default=1)

    def train(self, ray_address: str | None, directory: RunDirectory) -> list[str]:
        """Return the names of the runs that failed."""
        if not self._jobs:
            log.info(f"All {self._total_count} runs are finished.")
            return []
        backend: LocalMachine | RayCluster
        with contextlib.ExitStack() as stack:
            if ray_address:
                backend = RayCluster(self._project.module)
                codes = [self._project.identify_code(job.config) for job in self._jobs]
                source_texts = {name: text for code in codes for name, text in code.texts.items()}
                concurrency = min(len(self._jobs), stack.enter_context(backend.connect(ray_address, source_texts)))
                cores = 1
            else:  # one core per run gives a higher throughput than sequential runs on all cores
                concurrency = max(1, min(len(self._jobs), get_cpu_count(), get_memory().available // self._max_bytes))
                cores = get_cpu_count() // concurrency
                backend = LocalMachine(self._project, cores)
            stack.enter_context(directory.lock())
            seconds = max(sum(self._seconds.values()) / concurrency, *self._seconds.values())
            log.info(
                f"Runs: {len(self._jobs)} to train, {self._total_count - len(self._jobs)} finished. Concurrent runs: "
                f"{concurrency}. Cores per run: {cores}.\n"
                f"Expected time: about {format_duration(seconds / 1.5 if cores > 1 else seconds)}."
            )
            self._run_jobs(backend, MAX_QUEUED_RUNS if ray_address else concurrency)
        return self._failed_names

    def _run_jobs(self, backend: LocalMachine | RayCluster, thread_count: int) -> None:
        self._signals.deferred = True
        start_time = time.monotonic()
        with ThreadPoolExecutor(thread_count) as pool, ProgressDisplay() as display:
            futures = [pool.submit(self._run_job, backend, job) for job in self._jobs]
            while wait(futures, POLL_SECONDS).not_done:
                fraction = statistics.fmean(self._progress.values(), weights=list(self._seconds.values()))
                done_count = self._total_count - sum(progress < 1 for progress in self._progress.values())
                text = f"{done_count} of {self._total_count} runs done  {fraction:.0%}"
                if fraction > 0.05:
                    text += f"  about {format_duration((time.monotonic() - start_time) * (1 / fraction - 1))} left"
                display.show(text, fraction)
        for future in futures:
            future.result()
        self._signals.deferred = False
        self._signals.raise_if_stopped()

    def _should_stop(self) -> bool:
        return self._signals.received is not None

    def _run_job(self, backend: LocalMachine | RayCluster, job: Job) -> None:
        if self._should_stop():
            return
        cause = None
        try:
            for status in backend.run_job(job, self._should_stop):
                self._progress[job] = 0.9 * status.progress_fraction  # the evaluation accounts for the rest
                if status.exit_status:
                    cause = f"{status.stderr_tail} (exit status {status.exit_status})".strip()
        except (Failure, OSError) as error:
            cause = str(error)
        if self._should_stop():
            return
        self._progress[job] = 1
        if cause:
            self._failed_names.append(job.directory.name)
            log.warning(f"{job.directory.name} failed: {cause}")
        else:
            log.info(f"{job.directory.name} is finished.")
