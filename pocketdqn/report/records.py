"""Find run directories, and read the data that a report needs from each."""

import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pocketdqn.envs.atari import MAX_EPISODE_FRAMES
from pocketdqn.envs.baselines import get_baseline_scores
from pocketdqn.errors import InputError
from pocketdqn.report.iterables import is_varied
from pocketdqn.runs.code_identity import PACKAGE_KEY
from pocketdqn.runs.directory import RunDirectory, find_result_directories
from pocketdqn.runs.human_scores import HUMAN_FILE, HUMAN_PROTOCOLS, HumanScores, is_score_list
from pocketdqn.storage.csv_reader import read_columns, read_metrics
from pocketdqn.storage.files import CorruptFileError, read_json

MAX_RUNS = 2_000
PROTOCOLS = (*HUMAN_PROTOCOLS, "epsilon_evaluation")


class RunRecord:
    """One run's config, logs and results. `results` and `scores` (the episode returns) are keyed by protocol."""

    def __init__(self, directory: Path, custom_defaults: Mapping[str, Any] | None = None) -> None:
        run = RunDirectory(directory)
        self.directory = directory
        self.name = directory.resolve().name  # a report may be shared, so it omits the full path
        self.custom_defaults = dict(custom_defaults or {})
        self.config = run.read_config().add_custom_defaults(self.custom_defaults)
        self.settings = self.config.flatten()
        self.metadata = read_json(run.config_path)
        self.finished = run.read_finished_steps() is not None
        summary = _read_summary(run.summary_path) if self.finished else {}
        self.results = {protocol: summary[protocol] for protocol in PROTOCOLS if protocol in summary}
        self.scores: dict[str, list[float]] = {protocol: summary[protocol]["scores"] for protocol in self.results}
        if self.finished and not (directory / "episodes.csv").exists():
            raise CorruptFileError(directory / "episodes.csv", "file not found")
        self.episodes = _read_episodes(directory / "episodes.csv")
        self.losses = _read_losses(directory / "losses.csv")
        self.steps = int(summary.get("steps", self.episodes["step"].max(initial=0)))
        self.minutes = summary.get("train_seconds", self.episodes["seconds"].max(initial=0)) / 60
        # Older summaries have no truncation counts, so only the recorded median episode can show a truncation.
        has_counts = any("truncated_episodes" in result for result in self.results.values())
        self.median_truncated = bool(self.results) and not has_counts and _is_recording_truncated(directory)

    def get_mean(self, protocol: str = "evaluation") -> float:
        return statistics.fmean(self.scores[protocol])

    def get_adjusted_scores(self, protocol: str = "evaluation") -> np.ndarray:
        """Return the scores, with idle episodes set to the random baseline if the task has a human baseline."""
        scores = np.array(self.scores[protocol], float)
        random_score, human_score = get_baseline_scores(self.config.task)
        if human_score is not None:
            scores[self.results[protocol].get("idle_episodes", [])] = random_score
        return scores

    def get_metadata(self, section: str) -> dict[str, str]:
        """Return `sources` or `versions` from config.json, or an empty dict if the section is invalid."""
        entries = self.metadata.get(section)
        return {name: str(value) for name, value in entries.items()} if isinstance(entries, dict) else {}

    def get_hardware_key(self) -> tuple[str, str]:
        """Return the device and the core count. Minutes are comparable only where both are equal."""
        return self.config.device, str(self.metadata.get("cores"))

    def get_source_digests(self) -> dict[str, str]:
        digests = self.get_metadata("sources")
        if self.metadata["format"] < 5:  # the package's digest then included comments
            digests.pop(PACKAGE_KEY, None)
        return digests

    def get_code_key(self) -> str:
        """Return a key that is equal for runs trained by the same code over the same steps."""
        return json.dumps([self.get_source_digests(), self.metadata.get("earlier_sources", [])], sort_keys=True)


def list_setting_names(runs: list[RunRecord]) -> list[str]:
    """Return the package's settings, and then every custom setting that any of `runs` has."""
    return list(dict.fromkeys(name for run in runs for name in run.settings))


def find_differing_sources(runs: list[RunRecord]) -> list[str]:
    """Return the names of the source files whose digests differ among `runs`."""
    sources = [run.get_source_digests() for run in runs]
    return sorted(name for name in set().union(*sources) if is_varied(digests.get(name) for digests in sources))


def format_setting(name: str, value: Any, none_text: str = "-") -> str:
    if value is None:
        return none_text
    if name == "init_from" and Path(value).is_absolute():  # a report may be shared, so it omits the full path
        return "/".join(["…", *Path(value).parts[-2:]])
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _read_summary(path: Path) -> dict[str, Any]:
    summary: dict[str, Any] = {"train_seconds": 0} | read_json(path)
    if not is_score_list([summary["train_seconds"]]):
        raise CorruptFileError(path, "`train_seconds` is not a number")
    for protocol in sorted(summary.keys() & PROTOCOLS):
        result = summary[protocol]
        if not (isinstance(result, dict) and result.get("scores") and is_score_list(result["scores"])):
            raise CorruptFileError(path, f"`scores` in {protocol} is not a non-empty list of numbers")
        is_count_valid = _is_index_list([result.get("truncated_episodes", 0)], len(result["scores"]) + 1)
        if not (is_count_valid and _is_index_list(result.get("idle_episodes", []), len(result["scores"]))):
            raise CorruptFileError(path, f"truncated_episodes or idle_episodes is out of range in {protocol}")
    return summary


def _is_index_list(values: Any, length: int) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < length for value in values)


def _read_episodes(path: Path) -> dict[str, np.ndarray]:
    columns = ("step", "seconds", "score")
    return read_columns(path, *columns) if path.exists() else dict.fromkeys(columns, np.empty(0))


def _read_losses(path: Path) -> dict[str, np.ndarray]:
    return read_metrics(path) if path.exists() else dict.fromkeys(("step", "loss"), np.empty(0))


def _is_recording_truncated(directory: Path) -> bool:
    path = directory / "evaluation_moves.json"
    actions = read_json(path).get("actions") if path.exists() else None
    return isinstance(actions, list) and len(actions) >= MAX_EPISODE_FRAMES


def read_results(
    paths: list[Path], custom_defaults: Mapping[str, Any] | None = None
) -> tuple[list[RunRecord], list[HumanScores]]:
    """Return the runs and the human scores at or under `paths`, without duplicates.

    A run that predates a custom setting gets its value from `custom_defaults`.
    """
    unique: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist; give run directories or their parent directories.")
        if not (directories := list(find_result_directories(path.parent if path.is_file() else path))):
            raise InputError(f"{path} holds no runs; give run directories or their parent directories.")
        unique |= {directory.resolve(): directory for directory in directories}
    if len(unique) > MAX_RUNS:
        raise InputError(f"These directories hold {len(unique):,} runs; a report takes at most {MAX_RUNS:,}.")
    runs = [RunRecord(path, custom_defaults) for path in unique.values() if not (path / HUMAN_FILE).exists()]
    return runs, [HumanScores.read(path) for path in unique.values() if (path / HUMAN_FILE).exists()]
