"""Verdicts and comparability warnings for the groups of one task."""

import itertools
from collections.abc import Iterator

import numpy as np

from pocketdqn.envs.baselines import get_baseline_scores
from pocketdqn.report import statistics
from pocketdqn.report.groups import Group, count_truncated, format_truncated
from pocketdqn.report.iterables import is_varied
from pocketdqn.report.records import PROTOCOLS, RunRecord, find_differing_sources
from pocketdqn.report.statistics import MIN_SEEDS, SIGNIFICANCE_LEVEL

MAX_GROUPS_FOR_ALL_PAIRS = 4  # with more groups, only the pairs that include the best group are listed
BUDGET_TOLERANCE = 1.05  # maximum ratio of comparable step counts
MIN_RETAINED_FRACTION = 0.4  # of the lead over random play; retaining less under sticky actions is a collapse
MIN_LEAD_FRACTION = 0.25  # of the human lead; smaller leads are not tested, unless above 4 times the random score
NUMBER_WORDS = {1: "one", 2: "two", 3: "three", 4: "four", 5: "five"}
SEED_REQUIREMENT = f"A verdict requires at least {NUMBER_WORDS[MIN_SEEDS]} seeds of each."


def compare_groups(groups: list[Group]) -> Iterator[str]:
    """Yield a ranking if seeds are too few, a verdict per listed pair, and one per group that collapses."""
    ranked = sorted(filter(Group.get_scored_runs, groups), key=lambda group: -group.get_adjusted_means().mean())
    testable = [group for group in ranked if len(group.get_scored_runs()) >= MIN_SEEDS]
    if len(ranked) > 2 and len(testable) < len(ranked):
        yield _describe_ranking(ranked)
        yield from _compare_pairs(testable)
    else:
        yield from _compare_pairs(ranked)
    for group in ranked:
        runs = [run for run in group.get_scored_runs() if "sticky_evaluation" in run.scores]
        if collapsed := list(filter(_has_collapsed, runs)):
            seeds = f" on {len(collapsed)} of {len(runs)} seeds" if len(runs) > 1 else ""
            scores = f"from {_format_mean(collapsed)} to {_format_mean(collapsed, 'sticky_evaluation')}"
            yield f"{group.label} collapses under sticky actions{seeds}, {scores}, so it has memorised."


def _format_mean(runs: list[RunRecord], protocol: str = "evaluation") -> str:
    mean = np.mean([run.get_adjusted_scores(protocol).mean() for run in runs])
    return f"{mean:,.1f}{format_truncated(runs, protocol)}"


def _format_seed_count(seed_count: int) -> str:
    return f"{NUMBER_WORDS.get(seed_count, seed_count)} {'seed' if seed_count == 1 else 'seeds'}"


def _format_difference(value: float) -> str:
    """Use one decimal, or up to four where rounding would hide the sign."""
    return f"{value:,.1f}" if abs(value) >= 0.05 else f"{round(value, 4):z.1g}"


def _describe_ranking(ranked: list[Group]) -> str:
    seed_counts = [len(group.get_scored_runs()) for group in ranked]
    seeds = _format_seed_count(min(seed_counts))
    seeds = f"as few as {seeds}" if is_varied(seed_counts) else f"{seeds} each"
    ranking = "; ".join(f"{group.label} ({_format_mean(group.get_scored_runs())})" for group in ranked)
    return f"With {seeds}, this order may be chance (a verdict requires {NUMBER_WORDS[MIN_SEEDS]}): {ranking}."


def _compare_pairs(ranked: list[Group]) -> Iterator[str]:
    pairs = list(itertools.combinations(ranked, 2))
    p_values = np.array([statistics.compute_p_value(*map(Group.get_adjusted_means, pair)) for pair in pairs])
    adjusted_p_values = statistics.apply_holm_correction(p_values)
    levels = statistics.compute_holm_levels(p_values)
    for (better, worse), p_value, level in zip(pairs, adjusted_p_values, levels, strict=True):
        if len(ranked) <= MAX_GROUPS_FOR_ALL_PAIRS or better is ranked[0]:
            yield f"{_describe_pair(better, worse, p_value)} {_describe_difference(better, worse, level)}"


def _describe_difference(better: Group, worse: Group, level: float) -> str:
    better_means = better.get_adjusted_means()
    worse_means = worse.get_adjusted_means()
    text = f"The difference is {_format_difference(better_means.mean() - worse_means.mean())}"
    interval = statistics.compute_difference_interval(better_means, worse_means, level)
    if interval is None:
        return f"{text}. {SEED_REQUIREMENT}"
    return f"{text} (95% interval {' to '.join(map(_format_difference, interval))})."


def _describe_pair(better: Group, worse: Group, p_value: float) -> str:
    scores = f"{_format_mean(better.get_scored_runs())} against {_format_mean(worse.get_scored_runs())}"
    if p_value >= SIGNIFICANCE_LEVEL:
        seeds = _format_seed_count(min(len(better.get_scored_runs()), len(worse.get_scored_runs())))
        return f"{seeds.capitalize()} cannot tell {better.label} and {worse.label} apart: {scores}."
    if _have_unequal_budgets(better, worse):
        steps = f"after {better.steps:,.0f} steps against {worse.steps:,.0f}"
        return f"{better.label} scores more than {worse.label} ({scores}), but {steps}, so they are not comparable."
    evidence = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    verdict = f"{better.label} beats {worse.label}: {scores} ({evidence})"
    sticky_means = [group.get_adjusted_means("sticky_evaluation") for group in (better, worse)]
    if all(map(len, sticky_means)) and sticky_means[0].mean() < sticky_means[1].mean():
        return f"{verdict}, but it scores lower under sticky actions."
    return f"{verdict}."


def _has_collapsed(run: RunRecord) -> bool:
    """Test a single run, because one seed may memorise an action sequence while another does not."""
    random_score, human_score = get_baseline_scores(run.config.task)
    baseline = random_score or 0.0
    min_lead = min(MIN_LEAD_FRACTION * (human_score - baseline), 4 * abs(baseline) or np.inf) if human_score else 0
    lead = run.get_adjusted_scores().mean() - baseline
    sticky_scores = run.get_adjusted_scores("sticky_evaluation")
    if len(sticky_scores) < 2 or lead <= min_lead or run.median_truncated:
        return False
    upper_bound = sticky_scores.mean() + 2 * sticky_scores.std(ddof=1) / np.sqrt(len(sticky_scores))
    return upper_bound - baseline < MIN_RETAINED_FRACTION * lead


def _have_unequal_budgets(first: Group, second: Group) -> bool:
    budgets = [(group.runs[0].settings["episodes"], group.runs[0].settings["minutes"]) for group in (first, second)]
    if budgets[0] == budgets[1] and any(budgets[0]):
        return False
    return max(first.steps, second.steps) > BUDGET_TOLERANCE * min(first.steps, second.steps)


def _iterate_truncation_warnings(group: Group) -> Iterator[str]:
    for run in group.runs:
        if run.median_truncated:
            cause = f"{run.name} reached the frame limit in its median episode and has no record of idle episodes"
            yield f"{cause}, so its scores may be inflated, and {group.label} has no human-normalised score."
    for protocol in PROTOCOLS:
        if count_truncated(runs := group.get_scored_runs(protocol), protocol):
            mean = np.mean([run.get_mean(protocol) for run in runs])
            text = f"{group.label} has {protocol.replace('_', ' ')} {mean:,.1f}{format_truncated(runs, protocol)}"
            idle_count = sum(len(run.results[protocol].get("idle_episodes", [])) for run in runs)
            if idle_count and get_baseline_scores(group.task)[1] is not None:
                text += f"; normalised scores and verdicts count the {idle_count} without a reward as random play"
            yield f"{text}."


def iterate_warnings(groups: list[Group]) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs]
    yield from (f"{run.name} is unfinished, so it has no score." for run in runs if not run.finished)
    yield from (f"{run.name} was not evaluated." for run in runs if run.finished and not run.scores)
    for group in groups:
        yield from _iterate_truncation_warnings(group)
    finished = [group for group in groups if group.runs[0].finished]
    if any(_have_unequal_budgets(*pair) for pair in itertools.combinations(finished, 2)):
        budgets = "; ".join(f"{group.label}: {group.steps:,.0f}" for group in finished)
        yield f"The runs trained for different numbers of steps, so they are not comparable ({budgets})."
    if is_varied(counts := [len(run.scores["evaluation"]) for run in runs if "evaluation" in run.scores]):
        yield f"The scores are not comparable: the evaluations have from {min(counts)} to {max(counts)} episodes."
    yield from (f"{run.name} was resumed with edited code." for run in runs if "earlier_sources" in run.metadata)
    if edited := find_differing_sources(runs):
        yield f"The runs used different versions of {', '.join(edited)}."
    if is_varied(run.get_metadata("versions").get("ale-py") for run in runs):
        yield "The runs used different versions of the emulator."
    if is_varied(run.get_hardware_key() for run in runs):
        yield "The runs used different devices or numbers of cores, so their minutes are not comparable."
