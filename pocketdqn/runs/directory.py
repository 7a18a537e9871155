"""The run directory: selecting, locking and finding it, and its config.json."""

import contextlib
import importlib.metadata
import itertools
import logging
import os
import platform
import re
import shutil
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import filelock

from pocketdqn.config.calibration import Calibration
from pocketdqn.config.groups import RUNTIME_SETTINGS, Config
from pocketdqn.errors import InputError
from pocketdqn.runs.code_identity import CodeIdentity
from pocketdqn.runs.human_scores import HUMAN_FILE
from pocketdqn.storage.files import PARTIAL_SUFFIX, CorruptFileError, read_json, write_bytes, write_json
from pocketdqn.storage.migrations import FORMAT, migrate_settings
from pocketdqn.system.compute import get_cpu_count

log = logging.getLogger(__name__)
RESULTS_DIRECTORY = Path("results")
LOCK_FILE = ".lock"
PUBLISHED_MARKER = ".published"  # marks the directory of the project's own runs
LIBRARIES = ("torch", "numpy", "numba", "ale-py", "gymnasium")
RESULT_FILES = ("summary.json", "evaluation.gif", "evaluation_moves.json")
SYSTEM_FILES = ("Thumbs.db", "desktop.ini")  # file managers leave these, and hidden files, in empty directories


def _flatten_with_custom_names(config: Config) -> dict[str, Any]:
    return config.flatten() | {"custom_settings": [name for name, _ in config.custom]}


def serialize_config(config: Config) -> dict[str, Any]:
    """Return the keys by which a model or checkpoint records `config`."""
    return {
        "settings": _flatten_with_custom_names(config),
        "calibration": config.calibration and vars(config.calibration),
    }


def parse_stored_config(path: Path, stored: dict[str, Any]) -> Config:
    """Invert `serialize_config`. `stored` also has the `format`."""
    values = stored["settings"] if isinstance(stored.get("settings"), dict) else {}
    calibration = Calibration(**stored["calibration"]) if stored.get("calibration") else None
    custom = tuple((name, values[name]) for name in values.get("custom_settings", ()) if name in values)
    try:
        return Config.from_flat(migrate_settings(values, stored["format"]), calibration=calibration, custom=custom)
    except InputError as error:
        raise CorruptFileError(path, f"invalid setting ({str(error).rstrip('.')})") from None


def read_config_file(path: Path) -> Config:
    stored = read_json(path)
    return parse_stored_config(path, {"settings": stored, "format": stored["format"]})


def require_same_run(path: Path, stored: Config, expected: Config, ignored: tuple[str, ...]) -> None:
    if flags := stored.find_differences(expected, ignored):
        raise CorruptFileError(path, f"belongs to another run, since its {flags[0]} differs from config.json's")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.json"
        self.model_path = path / "model.pt"
        self.summary_path = path / "summary.json"

    @classmethod
    def from_path(cls, path: Path) -> RunDirectory:
        """Open the existing run that `path` is, or is a file of."""
        directory = cls(path.parent if path.is_file() else path)
        if not directory.config_path.is_file():
            cause = "is not a run (it has no config.json)" if directory.path.is_dir() else "does not exist"
            raise InputError(f"{directory.path} {cause}; give a run directory that training printed.")
        return directory

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory if needed, and exclude other processes. The lock is released if this process dies."""
        lock = filelock.FileLock(self.path / LOCK_FILE, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another process is using {self.path}; stop it first, or choose another --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}; choose another directory.") from None
        try:
            yield
        finally:
            lock.release()

    def read_config(self) -> Config:
        return read_config_file(self.config_path)

    def write_config(self, config: Config, code: CodeIdentity) -> None:
        versions = {"python": platform.python_version()}
        versions |= {name: importlib.metadata.version(name) for name in LIBRARIES}
        metadata = {"out": str(self.path), "precision": "float32", "cores": get_cpu_count(), "versions": versions}
        write_json(self.config_path, _flatten_with_custom_names(config) | metadata | {"sources": code.digests})

    def find_code_changes(self, code: CodeIdentity) -> list[str]:
        stored = read_json(self.config_path).get("sources")
        return code.find_changes(stored if isinstance(stored, dict) else {})

    def record_code(self, code: CodeIdentity, step: int) -> None:
        """Copy the user's code to source/. If other code trained the first `step` steps, keep that on record."""
        source = self.path / "source"
        if self.find_code_changes(code):
            earlier_source = self.path / f"source-until-{step}-steps"
            if step and source.exists() and not earlier_source.exists():
                source.rename(earlier_source)
            shutil.rmtree(source, ignore_errors=True)
            stored = read_json(self.config_path)
            history = stored.get("earlier_sources", [])
            if step and not any(entry["until_step"] >= step for entry in history):
                stored["earlier_sources"] = [*history, {"until_step": step, "sources": stored.get("sources")}]
            write_json(self.config_path, stored | {"sources": code.digests})
        for name, text in code.texts.items():
            if not (source / name).exists():
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                write_bytes(source / name, text.encode())

    def is_unused(self) -> bool:
        if not self.path.is_dir():
            return not self.path.exists()
        ignored = (self.config_path.name + PARTIAL_SUFFIX, *SYSTEM_FILES)
        return all(name.startswith(".") or name in ignored for name in os.listdir(self.path))

    def has_progress(self) -> bool:
        return self.summary_path.exists() or any(self.path.glob("checkpoints/step-*.pt"))

    def read_finished_steps(self) -> int | None:
        """Return the step count of the stored result, or None if the run is unfinished or being extended."""
        if not self.summary_path.exists():
            return None
        steps = self._read_summary_steps()
        budget = self.read_config().budget
        return steps if budget.minutes or budget.episodes or steps >= (budget.steps or 0) else None

    def _read_summary_steps(self) -> int:
        steps = read_json(self.summary_path).get("steps")
        if not isinstance(steps, int):
            raise CorruptFileError(self.summary_path, "`steps` is missing or not an integer")
        return steps

    def find_conflict(self, config: Config, code: CodeIdentity) -> str | None:
        """Describe the contents that prevent a run with `config` and `code` from using this directory, if any."""
        if self.is_unused():
            return None
        try:
            if self.read_finished_steps() is not None:
                return "a finished run"
            if flags := config.find_differences(self.read_config(), RUNTIME_SETTINGS):
                return f"a run with another {' and '.join(flags[:3])}"
            if edited := self.find_code_changes(code):
                return f"a run made before {edited[0]} was edited"
        except InputError:
            return "other files"
        return None

    def update_budget(self, config: Config) -> None:
        """Store `config`. If that extends a finished run, first archive the run and then remove its result."""
        if self.summary_path.exists():
            steps = self._read_summary_steps()
            log.info(f"The result at {steps:,} steps is kept in {self._archive_result(steps)}.")
        stored = read_json(self.config_path)
        if config != self.read_config() or stored["format"] < FORMAT:
            write_json(self.config_path, stored | _flatten_with_custom_names(config) | {"format": FORMAT})
        self.remove_result()

    def _archive_result(self, steps: int) -> Path:
        """Copy the finished run, checkpoint included, so that it can still be reported and extended."""
        archive = self.path / f"at-{steps}-steps"
        if not archive.exists():
            partial = archive.with_name(archive.name + PARTIAL_SUFFIX)
            shutil.copytree(self.path, partial, ignore=shutil.ignore_patterns("at-*", LOCK_FILE), dirs_exist_ok=True)
            if self.read_finished_steps() is None:  # the budget was raised by editing config.json
                write_json(partial / self.config_path.name, read_json(self.config_path) | {"steps": steps})
            partial.rename(archive)
        return archive

    def remove_result(self) -> None:
        for name in RESULT_FILES:
            (self.path / name).unlink(missing_ok=True)


def select_run_directory(config: Config, code: CodeIdentity, out: Path | None) -> RunDirectory:
    """Return the directory of an unfinished run with the same `config` and `code`, or else an unused one."""
    if out is not None:
        if conflict := RunDirectory(out).find_conflict(config, code):
            raise InputError(f"{out} already holds {conflict}, and is never overwritten; choose another --out.")
        return RunDirectory(out)
    name = make_run_name(config)
    for directory in map(RunDirectory, [RESULTS_DIRECTORY / name, *sorted(RESULTS_DIRECTORY.glob(f"{name}-*"))]):
        if not directory.is_unused() and not directory.find_conflict(config, code):
            return directory
    return RunDirectory(find_unused_path(RESULTS_DIRECTORY / name))


def make_run_name(config: Config, *labels: str) -> str:
    return make_slug(config.task, config.name or "", config.learner, config.recipe, *labels, f"seed{config.seed}")


def make_slug(*parts: str) -> str:
    slug = re.sub(r"[^\w.]+", "-", "-".join(parts)).lower()
    return slug.encode()[:200].decode(errors="ignore").rstrip(".-")  # file systems limit a name's bytes


def find_unused_path(preferred: Path, reserved: Container[Path] = ()) -> Path:
    numbered = (preferred.with_name(f"{preferred.name}-{number}") for number in itertools.count(2))
    paths = itertools.chain([preferred], numbered)
    return next(path for path in paths if path not in reserved and RunDirectory(path).is_unused())


def find_result_directories(root: Path) -> Iterator[Path]:
    """Yield the directories of runs and human scores under `root`, without descending into them.

    Published runs are included only if `root` is at or below their marker, so they never pass for a user's seeds.
    """
    for directory, subdirectories, files in root.walk():
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        if PUBLISHED_MARKER in files and directory != root:
            subdirectories.clear()
        if HUMAN_FILE in files or ("config.json" in files and _is_run_config(directory / "config.json")):
            subdirectories.clear()
            yield directory


def _is_run_config(path: Path) -> bool:
    """Distinguish a run's config.json, even a corrupt one, from another program's."""
    if any(path.with_name(name).exists() for name in ("episodes.csv", LOCK_FILE)):
        return True
    return all(key in path.read_bytes() for key in (b'"recipe"', b'"warmup_steps"'))
