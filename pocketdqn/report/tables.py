"""The report's tables, and their CSV and Markdown forms."""

import csv
import io
import re
from typing import Any, NamedTuple

import numpy as np

from pocketdqn.config.groups import SETTINGS, format_flag
from pocketdqn.report import statistics
from pocketdqn.report.groups import Group, count_truncated, format_truncated, normalize_scores
from pocketdqn.report.iterables import is_varied
from pocketdqn.report.records import PROTOCOLS, RunRecord, format_setting, list_setting_names
from pocketdqn.runs.human_scores import HUMAN_PROTOCOLS, HumanScores

type Table = list[list[str]]  # the header, then the rows


class Estimate(NamedTuple):
    mean: float | None = None
    interval: tuple[float, float] | None = None
    suffix: str = ""
    truncated_count: int | None = None

    def format_text(self, spec: str = ",.1f") -> str:
        bounds = f" ({self.interval[0]:{spec}} to {self.interval[1]:{spec}})" if self.interval else ""
        return "" if self.mean is None else f"{self.mean:{spec}}{bounds}{self.suffix}"


class Row(NamedTuple):
    """The names and order of the fields define the columns of scores.csv."""

    game: str  # Config.task
    agent: str
    seeds: int | None = None
    steps: float | None = None
    minutes: float | None = None
    evaluation: Estimate = Estimate()
    sticky: Estimate = Estimate()
    human_normalised: Estimate = Estimate()
    each_seed: str = ""
    epsilon: Estimate = Estimate()

    def format_cells(self) -> dict[str, str]:
        return {
            "Agent": self.agent,
            "Evaluation": self.evaluation.format_text(),
            "Sticky": self.sticky.format_text(),
            "Epsilon": self.epsilon.format_text(),
            "Human-normalised": self.human_normalised.format_text(",.0%"),
            "Seeds": str(self.seeds or ""),
            "Steps": "" if self.steps is None else f"{self.steps:,.0f}",
            "Minutes": "" if self.minutes is None else f"{self.minutes:,.1f}",
            "Each seed": self.each_seed,
        }

    def get_csv_cells(self) -> dict[str, Any]:
        counts = {
            f"{name}_truncated": getattr(self, name).truncated_count for name in ("evaluation", "sticky", "epsilon")
        }
        return flatten_estimates(self._asdict()) | counts


def flatten_estimates(fields: dict[str, Any]) -> dict[str, Any]:
    """Replace each Estimate by three cells: its mean and its bounds."""
    cells: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, Estimate):
            low, high = value.interval or (None, None)
            cells |= {name: value.mean, f"{name}_low": low, f"{name}_high": high}
        else:
            cells[name] = value
    return cells


def _estimate_mean(values: np.ndarray) -> Estimate:
    return Estimate(values.mean(), statistics.compute_t_interval(values)) if len(values) else Estimate()


def _estimate_score(group: Group, protocol: str) -> Estimate:
    runs = group.get_scored_runs(protocol)
    suffix = format_truncated(runs, protocol)
    if protocol == "epsilon_evaluation":
        suffix += " at epsilon " + " / ".join(sorted({f"{run.settings['evaluation_epsilon']:g}" for run in runs}))
    estimate = _estimate_mean(np.array([run.get_mean(protocol) for run in runs]))
    return estimate._replace(suffix=suffix, truncated_count=count_truncated(runs, protocol))


def make_group_row(group: Group) -> Row:
    scored = group.get_scored_runs()
    runs = scored or group.runs
    greedy, sticky, epsilon = (_estimate_score(group, protocol) for protocol in PROTOCOLS)
    normalized = _estimate_mean(group.get_normalized_means())
    per_seed = "; ".join(f"seed {run.config.seed}: {run.get_mean():,.1f}{format_truncated([run])}" for run in scored)
    minutes = float(np.mean([run.minutes for run in runs]))
    return Row(group.task, group.label, len(runs), group.steps, minutes, greedy, sticky, normalized, per_seed, epsilon)


def make_human_row(human: HumanScores) -> Row:
    """A human player counts as one seed, so the estimates have no interval."""
    returns = [np.array(human.scores[protocol]) for protocol in HUMAN_PROTOCOLS]
    normalized_returns = normalize_scores(human.game, returns[0])
    greedy, sticky, normalized = (Estimate(_estimate_mean(x).mean) for x in (*returns, normalized_returns))
    episode_count = sum(map(len, returns))
    label = f"{human.name} (a person, {episode_count} {'game' if episode_count == 1 else 'games'})"
    return Row(human.game, label, evaluation=greedy, sticky=sticky, human_normalised=normalized)


def _has_setting(run: RunRecord, name: str) -> bool:
    return name not in SETTINGS or run.config.agent in SETTINGS[name].agents


def format_differing_settings(groups: list[Group]) -> Table:
    """Return a row per setting that differs among one task's runs, ignoring the agents that do not have it."""
    runs = [run for group in groups for run in group.runs]
    table = [["Setting", *(group.label for group in groups)]]
    for name in list_setting_names(runs):
        if name not in ("seed", "name") and is_varied(r.settings.get(name) for r in runs if _has_setting(r, name)):
            texts = [[format_setting(name, run.settings.get(name)) for run in group.runs] for group in groups]
            table.append([format_flag(name), *(" / ".join(dict.fromkeys(seed_texts)) for seed_texts in texts)])
    return table


def format_shared_settings(groups: list[Group]) -> dict[str, str]:
    """Return, by flag, the settings that have the same value in all of one task's runs."""
    runs = [run for group in groups for run in group.runs]
    shared = {}
    for name in list_setting_names(runs):
        value = runs[0].settings.get(name)
        if value is not None and all(run.settings.get(name) == value for run in runs):
            shared[format_flag(name)] = format_setting(name, value)
    return shared


def format_scores(rows: list[Row]) -> Table:
    """Return the rows as text, without the columns that are empty in every row."""
    cells = [row.format_cells() for row in rows]
    header = [name for name in cells[0] if any(row[name] for row in cells)]
    return [header, *([row[name] for name in header] for row in cells)]


def encode_csv(rows: list[dict[str, Any]]) -> bytes:
    table = [{name: _format_csv_cell(value) for name, value in row.items()} for row in rows]
    text = io.StringIO()
    csv.writer(text).writerows([table[0].keys(), *(row.values() for row in table)])
    return text.getvalue().encode("utf-8-sig")  # Excel needs the BOM to detect UTF-8


def _format_csv_cell(value: Any) -> str:
    if isinstance(value, str):  # the apostrophe prevents formula injection in a spreadsheet
        return "'" + value if re.match(r"\s*[=+\-@]", value) else value
    return "" if value is None else f"{value:.10g}"


def encode_markdown(rows: list[Row]) -> bytes:
    table = [{"Game": row.game} | row.format_cells() for row in rows]
    lines = [list(table[0]), ["---"] * len(table[0])]
    for row in table:
        lines.append([re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(cell.split())) for cell in row.values()])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines).encode()
