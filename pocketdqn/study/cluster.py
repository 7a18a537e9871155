"""Trains on a Ray cluster without a shared file system. Each run's files are copied back as they change."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from pocketdqn.errors import Failure, InputError, import_extra
from pocketdqn.runs.code_identity import PACKAGE_DIRECTORY
from pocketdqn.runs.directory import LOCK_FILE, RunDirectory
from pocketdqn.storage.files import PARTIAL_SUFFIX, write_bytes
from pocketdqn.study.grid import Job
from pocketdqn.study.training import POLL_SECONDS, Status, TrainingProcess

log = logging.getLogger(__name__)
MAX_ATTEMPTS = 4  # per run; only a lost worker causes a retry
type FileChanges = dict[str, bytes | None]  # by relative path: the new contents, or None for a deletion


class DirectoryMirror:
    """One side of a directory that is synchronized between two machines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._synced_versions: dict[str, tuple[int, int]] = {}

    def collect_changes(self) -> FileChanges:
        """Return the changes since the last call, or none if a file disappears meanwhile: they may be inconsistent."""
        try:
            versions = self._read_versions()
            modified = [name for name in versions if versions[name] != self._synced_versions.get(name)]
            changes: FileChanges = {name: (self.path / name).read_bytes() for name in modified}
        except FileNotFoundError:
            return {}
        changes |= dict.fromkeys(self._synced_versions.keys() - versions.keys())
        self._synced_versions = versions
        return changes

    def apply_changes(self, changes: FileChanges) -> None:
        # This order keeps the directory valid throughout: config.json, segments before the checkpoint that lists
        # them, summary.json (which marks the run as finished), and then deletions.
        rank = {"config.json": 0, "summary.json": 2}
        for name in sorted(changes, key=lambda name: (changes[name] is None, rank.get(name, 1), name)):
            path = self.path / name
            if not path.resolve().is_relative_to(self.path.resolve()):
                raise Failure(f"The cluster sent a path outside the run directory: {name}.")
            if (data := changes[name]) is None:
                path.unlink(missing_ok=True)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_bytes(path, data)
        self._synced_versions = self._read_versions()

    def _read_versions(self) -> dict[str, tuple[int, int]]:
        paths = (path for path in self.path.rglob("*") if path.name != LOCK_FILE and PARTIAL_SUFFIX not in path.name)
        stats = {path.relative_to(self.path).as_posix(): path.stat() for path in paths if not path.is_dir()}
        return {name: (stat.st_mtime_ns, stat.st_size) for name, stat in stats.items()}


class TrainingActor:
    """A Ray actor. Its working directory is the uploaded copy of the code, which Ray also deletes."""

    def __init__(self, module: str, flags: tuple[str, ...], files: FileChanges, num_gpus: int) -> None:
        self._mirror = DirectoryMirror(Path(tempfile.mkdtemp(prefix="run-", dir=Path.cwd())).absolute())
        self._mirror.apply_changes(files)
        gpu = None if num_gpus else "-1"  # Ray sets CUDA_VISIBLE_DEVICES only for an actor that reserves a GPU
        self._process = TrainingProcess(module, [Path.cwd()], flags, self._mirror.path, cores=1, gpu=gpu)

    def poll(self, stop: bool) -> tuple[Status, FileChanges]:
        status = self._process.poll(stop)
        changes = self._mirror.collect_changes()
        if status.exit_status is not None:
            shutil.rmtree(self._mirror.path)
        return status, changes


class RayCluster:
    def __init__(self, module: str) -> None:
        self._ray = import_extra("ray", "--ray", extra="ray", package="'ray[client]'")
        self._module = module

    @contextlib.contextmanager
    def connect(self, address: str, source_texts: dict[str, str]) -> Iterator[int]:
        """Upload the package and the user's `source_texts`, and yield the cluster's core count."""
        with tempfile.TemporaryDirectory() as code_directory:
            shutil.copytree(PACKAGE_DIRECTORY, Path(code_directory, "pocketdqn"), ignore=lambda *_: ["__pycache__"])
            for name, text in source_texts.items():
                Path(code_directory, name).parent.mkdir(parents=True, exist_ok=True)
                Path(code_directory, name).write_text(text, "utf-8")
            runtime_env = {"working_dir": code_directory}
            try:
                self._ray.init(address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
                cause = " ".join(str(error).split())[:200]
                raise InputError(f"Cannot use a Ray cluster at {address} ({cause}); check `ray status`.") from None
            try:
                yield max(1, int(self._ray.cluster_resources().get("CPU", 1)))
            finally:
                self._ray.shutdown()

    def run_job(self, job: Job, should_stop: Callable[[], bool]) -> Iterator[Status]:
        with RunDirectory(job.directory).lock():
            for attempts_left in reversed(range(MAX_ATTEMPTS)):
                try:
                    yield from self._run_actor(job, should_stop)
                    return
                except self._ray.exceptions.RayError as error:
                    is_lost = isinstance(error, self._ray.exceptions.RayActorError) and not error.actor_init_failed
                    if not (is_lost and attempts_left):
                        raise Failure(f"Ray reports: {str(error).strip().splitlines()[-1]}") from None
                    log.warning(f"{job.directory.name} lost its worker; it resumes from its last checkpoint.")

    def _run_actor(self, job: Job, should_stop: Callable[[], bool]) -> Iterator[Status]:
        mirror = DirectoryMirror(job.directory)
        num_gpus = int(job.config.device == "cuda")
        if num_gpus and not self._ray.cluster_resources().get("GPU"):
            log.warning(f"{job.directory.name} has --device cuda, and waits for a node with a GPU to join the cluster.")
        actor_class = self._ray.remote(num_cpus=1, num_gpus=num_gpus)(TrainingActor)
        actor = actor_class.remote(self._module, job.flags, mirror.collect_changes(), num_gpus)
        try:
            status = None
            future = actor.poll.remote(False)
            while status or not should_stop():  # an actor that is not yet scheduled has no state to save
                if self._ray.wait([future], timeout=POLL_SECONDS)[0]:
                    status, changes = self._ray.get(future)
                    mirror.apply_changes(changes)
                    yield status
                    if status.exit_status is not None:
                        return
                    future = actor.poll.remote(should_stop())
        finally:
            self._ray.kill(actor)
