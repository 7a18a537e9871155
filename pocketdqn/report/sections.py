"""The part of a report that covers one task, and its charts."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pocketdqn.config.additions import describe_additions
from pocketdqn.config.groups import REINFORCE
from pocketdqn.envs.baselines import PUBLISHED_SCORES
from pocketdqn.report.figures import Chart, Series
from pocketdqn.report.groups import Group, format_truncated
from pocketdqn.report.iterables import group_by
from pocketdqn.report.tables import Row
from pocketdqn.visualization.curves import get_baselines
from pocketdqn.visualization.video import truncate_gif

STEPS_LABEL = "Training steps"
RETURN_LABEL = "Episode return"


class Section(NamedTuple):
    task: str
    groups: list[Group]
    rows: list[Row]  # one per group, then one per human player

    def list_additions(self) -> tuple[str, ...]:
        """Return the distinct `describe_additions` sentences, prefixed with their labels if there are several."""
        sentences = group_by(self.groups, lambda group: describe_additions(group.runs[0].config))
        if len(sentences) == 1:
            return tuple(sentences)
        return tuple(f"{'; '.join(group.label for group in groups)}: {text}" for text, groups in sentences.items())

    def iterate_charts(self) -> Iterator[tuple[str, Chart]]:
        """Yield (name, chart) for the returns, and then for each column of losses.csv."""
        if self.groups:
            yield from self._iterate_return_charts()
            yield from self._iterate_metric_charts()

    def _iterate_return_charts(self) -> Iterator[tuple[str, Chart]]:
        baselines = get_baselines(self.task) | PUBLISHED_SCORES.get(self.task, {})
        human_rows = self.rows[len(self.groups) :]
        baselines |= {row.agent: row.evaluation.mean for row in human_rows if row.evaluation.mean is not None}
        notes = self.list_additions() if self.task in PUBLISHED_SCORES else ()
        logs = {group.label: [run.episodes for run in group.runs] for group in self.groups}
        by_steps = {label: [(log["step"], log["score"]) for log in logs[label]] for label in logs}
        by_minutes = {label: [(log["seconds"] / 60, log["score"]) for log in logs[label]] for label in logs}
        yield "steps", Chart(f"{self.task}, by steps", STEPS_LABEL, RETURN_LABEL, by_steps, baselines, notes)
        yield "minutes", Chart(f"{self.task}, by time", "Minutes", RETURN_LABEL, by_minutes, baselines, notes)

    def _iterate_metric_charts(self) -> Iterator[tuple[str, Chart]]:
        runs = [run for group in self.groups for run in group.runs]
        axis_labels = {"loss": "Loss", "mean_q": "Mean Q"}
        if any(run.config.agent in REINFORCE for run in runs):
            axis_labels["mean_q"] = "Mean Q (REINFORCE: mean return)"
        for column in dict.fromkeys(column for run in runs for column in run.losses if column != "step"):
            series = {group.label: _get_metric_series(group, column) for group in self.groups}
            if column == "loss" or any(series.values()):
                title = f"{self.task}, {'mean Q' if column == 'mean_q' else column}"
                y_label = axis_labels.get(column, column)
                yield column, Chart(title, STEPS_LABEL, y_label, series, {}, allow_log_scale=column != "mean_q")

    def iterate_gifs(self, max_bytes: int) -> Iterator[tuple[str, bytes]]:
        """Yield (caption, GIF) for each group's median seed."""
        for group in self.groups:
            if runs := [run for run in group.get_scored_runs() if (run.directory / "evaluation.gif").exists()]:
                run = sorted(runs, key=lambda run: run.get_mean())[(len(runs) - 1) // 2]
                full_gif = (run.directory / "evaluation.gif").read_bytes()
                gif = truncate_gif(full_gif, max_bytes)
                content = "the start of an episode" if len(gif) < len(full_gif) else "an episode"
                name = f"{group.label}, seed {run.config.seed}{format_truncated([run])}"
                yield f"{name}: {content} with return {statistics.median_low(run.scores['evaluation']):,.10g}", gif


def _get_metric_series(group: Group, column: str) -> Series:
    """Return the logged values of `column`, without gaps, for the seeds that have any."""
    series = []
    for run in group.runs:
        is_logged = np.isfinite(run.losses.get(column, []))
        if is_logged.any():
            series.append((run.losses["step"][is_logged], run.losses[column][is_logged]))
    return series
