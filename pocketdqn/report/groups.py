"""Group the runs that differ only in their seeds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pocketdqn.envs.baselines import get_baseline_scores
from pocketdqn.report.iterables import group_by
from pocketdqn.report.labels import make_labels
from pocketdqn.report.records import RunRecord


class Group(NamedTuple):
    """One agent on one task, with one run per seed. A label identifies the same agent on every task."""

    task: str
    label: str
    runs: list[RunRecord]

    def get_scored_runs(self, protocol: str = "evaluation") -> list[RunRecord]:
        return [run for run in self.runs if protocol in run.scores]

    def get_adjusted_means(self, protocol: str = "evaluation") -> np.ndarray:
        return np.array([run.get_adjusted_scores(protocol).mean() for run in self.get_scored_runs(protocol)])

    def get_normalized_means(self, protocol: str = "evaluation") -> np.ndarray:
        """Return an empty array if a run has truncated episodes but no record of which were idle."""
        if any(run.median_truncated for run in self.runs):
            return np.empty(0)
        return normalize_scores(self.task, self.get_adjusted_means(protocol))

    @property
    def steps(self) -> float:
        return float(np.mean([run.steps for run in self.runs]))


def normalize_scores(task: str, scores: np.ndarray) -> np.ndarray:
    """Map the random baseline to 0 and the human baseline to 1. Return an empty array if either is unknown."""
    random, human = get_baseline_scores(task)
    return np.empty(0) if random is None or human is None else (scores - random) / (human - random)


def count_truncated(runs: list[RunRecord], protocol: str) -> int | None:
    """Return the number of truncated episodes in `runs`, or None if no run has a count."""
    counts = [run.results[protocol].get("truncated_episodes") for run in runs]
    return sum(filter(None, counts)) if any(count is not None for count in counts) else None


def format_truncated(runs: list[RunRecord], protocol: str = "evaluation") -> str:
    """Return the suffix for a score of `runs`, which is empty unless an episode was truncated."""
    count = count_truncated(runs, protocol) or 0
    if protocol == "evaluation" and (median_count := sum(run.median_truncated for run in runs)):
        return f" [at least {count + median_count} truncated]"
    return f" [{count} of {sum(len(run.scores[protocol]) for run in runs)} truncated]" if count else ""


def make_groups(runs: list[RunRecord], count_parameters: Callable[[str], int]) -> tuple[list[Group], list[str]]:
    """Return the groups, and a warning for each run that is excluded as a duplicate seed."""
    labels = make_labels(runs, count_parameters)
    groups = []
    warnings = []
    for (task, label), members in sorted(group_by(runs, lambda run: (run.config.task, labels[run])).items()):
        groups.append(Group(task, label, []))
        for seed, duplicates in sorted(group_by(members, lambda run: run.config.seed).items()):
            kept, *excluded = sorted(duplicates, key=lambda run: -len(run.scores.get("evaluation", ())))
            groups[-1].runs.append(kept)
            warnings += [f"{run.name} repeats seed {seed} of {kept.name}, so it is excluded." for run in excluded]
    return groups, warnings
