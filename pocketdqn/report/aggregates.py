"""Human-normalised scores across games, beside the published agents that have the same protocol."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pocketdqn.config.games import ATARI_100K_GAMES
from pocketdqn.envs.baselines import get_baseline_scores
from pocketdqn.report import statistics
from pocketdqn.report.figures import Chart
from pocketdqn.report.groups import Group, format_truncated, normalize_scores
from pocketdqn.report.iterables import group_by, is_varied
from pocketdqn.report.published import PUBLISHED_AGENTS, PUBLISHED_RETURNS
from pocketdqn.report.records import PROTOCOLS, RunRecord
from pocketdqn.report.tables import Estimate, Row, Table, flatten_estimates

PROFILE_THRESHOLDS = np.linspace(0, 2, 201)
STATISTICS = (statistics.compute_mean, statistics.compute_median, statistics.compute_iqm)


class Aggregate(NamedTuple):
    """One agent under one protocol. The fields other than `scores` are the columns of aggregates.csv."""

    agent: str
    sticky: bool
    scoring: str
    games: int
    seeds: int | None  # None for a published agent
    steps: float
    time_per_game: str
    mean: Estimate
    median: Estimate
    iqm: Estimate
    scores: np.ndarray  # (seeds, games); a published agent has one row, of its per-game means

    def get_csv_cells(self) -> dict[str, Any]:
        return flatten_estimates({name: value for name, value in self._asdict().items() if name != "scores"})

    def format_cells(self) -> dict[str, str]:
        return {
            "Agent": self.agent,
            "IQM": self.iqm.format_text(".2f"),
            "Median": self.median.format_text(".2f"),
            "Mean": self.mean.format_text(".2f"),
            "Steps": f"{self.steps:,.0f}",
            "Time per game": self.time_per_game,
            "Scored on": self.scoring,
            "Seeds": str(self.seeds or "published"),
        }


class Comparison(NamedTuple):
    """The aggregates with sticky actions, or those without."""

    sticky: bool
    aggregates: list[Aggregate]

    @property
    def title(self) -> str:
        return f"{self.aggregates[0].games} games, {'with' if self.sticky else 'without'} sticky actions"

    @property
    def file_stem(self) -> str:
        return "profile-sticky" if self.sticky else "profile"

    def format_table(self) -> Table:
        cells = [aggregate.format_cells() for aggregate in self.aggregates]
        return [list(cells[0]), *(list(row.values()) for row in cells)]

    def iterate_messages(self) -> Iterator[str]:
        for aggregate in self.aggregates:
            if aggregate.seeds:
                iqm = aggregate.iqm.format_text(".2f")
                yield f"{self.title}: {aggregate.agent} ({aggregate.scoring}) has a human-normalised IQM of {iqm}."

    def make_profile_chart(self) -> Chart:
        """Plot the fraction of runs that score above each threshold (Agarwal et al. 2021)."""
        series = {}
        for aggregate in self.aggregates:
            fractions = statistics.compute_profile(aggregate.scores, PROFILE_THRESHOLDS)
            label = f"{aggregate.agent} ({aggregate.scoring})"
            if not aggregate.seeds:
                label = f"{aggregate.agent}, {aggregate.steps:,.0f} steps"
            series[label] = [(PROFILE_THRESHOLDS, seed_fractions) for seed_fractions in fractions]
        return Chart(self.title, "Human-normalised score", "Fraction of runs above it", series, {}, resample=False)


def make_comparisons(groups: list[Group]) -> list[Comparison]:
    """Aggregate each agent that has a score on every game that has a human baseline, if there are several games."""
    eligible = [group for group in groups if group.get_scored_runs() and get_baseline_scores(group.task)[1] is not None]
    games = sorted({group.task for group in eligible})
    agents = [
        members for members in group_by(eligible, lambda group: group.label).values() if len(members) == len(games)
    ]
    if len(games) < 2:
        return []
    measured = [aggregate for members in agents for aggregate in _iterate_measured_aggregates(members)]
    published = list(_iterate_published_aggregates(games))
    return [
        Comparison(sticky, [aggregate for aggregate in measured + published if aggregate.sticky == sticky])
        for sticky in sorted({aggregate.sticky for aggregate in measured})
    ]


def iterate_iqm_rows(comparisons: list[Comparison]) -> Iterator[Row]:
    """Yield the rows of scores.csv that have the greedy evaluation's IQM."""
    for aggregate in (aggregate for comparison in comparisons for aggregate in comparison.aggregates):
        if not aggregate.sticky and aggregate.scoring == _format_scoring(0):
            yield Row("All games (IQM)", aggregate.agent, aggregate.seeds, human_normalised=aggregate.iqm)


def _format_scoring(epsilon: float) -> str:
    return f"final agent, epsilon {epsilon:g}" if epsilon else "final agent, greedy"


def _iterate_measured_aggregates(groups: list[Group]) -> Iterator[Aggregate]:
    """`groups` is one agent on each game. Every game contributes the same number of seeds."""
    for protocol in PROTOCOLS:
        columns = [group.get_normalized_means(protocol) for group in groups]
        seed_count = min(map(len, columns))
        runs = [run for group in groups for run in group.get_scored_runs(protocol)[:seed_count]]
        epsilons = [run.settings["evaluation_epsilon"] if protocol == "epsilon_evaluation" else 0 for run in runs]
        if not seed_count or is_varied(epsilons):
            continue
        scores = np.column_stack([column[:seed_count] for column in columns])
        mean, median, iqm = (
            Estimate(float(statistic(scores)), statistics.compute_bootstrap_interval(scores, statistic))
            for statistic in STATISTICS
        )
        yield Aggregate(
            agent=groups[0].label,
            sticky=protocol == "sticky_evaluation",
            scoring=_format_scoring(epsilons[0]),
            games=len(groups),
            seeds=seed_count,
            steps=float(np.mean([run.steps for run in runs])),
            time_per_game=_format_time(runs),
            mean=mean,
            median=median,
            iqm=iqm._replace(suffix=format_truncated(runs, protocol)),
            scores=scores,
        )


def _format_time(runs: list[RunRecord]) -> str:
    text = f"{np.mean([run.minutes for run in runs]):,.1f} min"
    device, cores = runs[0].get_hardware_key()
    if is_varied(run.get_hardware_key() for run in runs):
        return text
    return f"{text} on {device}" if device != "cpu" else f"{text} on {cores} CPU {'core' if cores == '1' else 'cores'}"


def _iterate_published_aggregates(games: list[str]) -> Iterator[Aggregate]:
    """Yield each published agent on `games`, or none if any of them has no published scores."""
    if not set(games) <= set(ATARI_100K_GAMES):
        return
    for agent in PUBLISHED_AGENTS:
        returns = [np.array([PUBLISHED_RETURNS[game][agent.column]]) for game in games]
        scores = np.column_stack(list(map(normalize_scores, games, returns, strict=True)))
        mean, median, iqm = (Estimate(float(statistic(scores))) for statistic in STATISTICS)
        if len(games) == len(ATARI_100K_GAMES):
            iqm = Estimate(agent.iqm)
        yield Aggregate(
            agent.name,
            agent.sticky,
            agent.scoring,
            len(games),
            None,
            agent.steps,
            agent.cost,
            mean,
            median,
            iqm,
            scores,
        )
