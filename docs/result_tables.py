"""Regenerate the score tables of results.md and the README from the published runs: `python -m docs.result_tables`."""

import functools
from pathlib import Path

import numpy as np

from docs.markdown_tables import DOCS_DIRECTORY, format_table, replace_tables, write_pages
from pocketdqn.envs.baselines import BASELINE_SCORES
from pocketdqn.report.aggregates import Comparison, make_comparisons
from pocketdqn.report.groups import Group, format_truncated, normalize_scores
from pocketdqn.report.iterables import group_by
from pocketdqn.report.published import PUBLISHED_RETURNS
from pocketdqn.report.records import RunRecord, read_results

REFERENCE_DIRECTORY = DOCS_DIRECTORY.parent / "results" / "reference"
NETWORKS = ("original", "standard", "dueling")
NETWORK_GAMES = ("Pong", "Breakout", "Boxing")  # these were trained with several networks or seeds
TUNING_GAMES = {
    *("Amidar", "Assault", "Boxing", "Breakout", "DemonAttack", "Freeway", "Gopher", "Jamesbond", "KungFuMaster"),
    *("MsPacman", "Pong", "Qbert", "RoadRunner", "Seaquest"),
}


@functools.cache
def read_groups(part: str = "fast") -> list[Group]:
    """Return a group per game and network, labelled with the network."""
    runs = sorted(read_results([REFERENCE_DIRECTORY / part])[0], key=lambda run: run.config.seed)
    groups = [
        Group(*key, members) for key, members in group_by(runs, lambda r: (r.config.game, r.config.network)).items()
    ]
    return sorted(groups, key=lambda group: (group.task, NETWORKS.index(group.label)))


def list_held_out_groups() -> list[Group]:
    return [group for group in read_groups() if group.label == "original" and group.task not in TUNING_GAMES]


def format_score(game: str, score: float) -> str:
    if game == "Pong":
        return f"{score:+.1f}"
    return f"{score:,.0f}" if BASELINE_SCORES[game][1] > 100 else f"{score:,.1f}"


def format_mean(runs: list[RunRecord], protocol: str) -> str:
    mean = np.mean([run.get_mean(protocol) for run in runs])
    return format_score(runs[0].config.game, mean) + format_truncated(runs, protocol)


def format_scores(runs: list[RunRecord]) -> str:
    """Return the mean evaluation score, and the sticky one in parentheses."""
    return f"{format_mean(runs, 'evaluation')} ({format_mean(runs, 'sticky_evaluation')})"


def format_minutes(runs: list[RunRecord]) -> str:
    return f"{np.mean([run.minutes for run in runs]):.1f}"


def format_seed_table(groups: list[Group]) -> str:
    rows = []
    for group in groups:
        seeds = ", ".join(f"{run.config.seed}: {format_scores([run])}" for run in group.runs)
        rows.append([group.task, f"`{group.label}`", format_scores(group.runs), seeds, format_minutes(group.runs)])
    return format_table(["Game", "Network", "Mean", "Each seed", "Minutes"], rows)


def format_game_table() -> str:
    rows = []
    for game, label, (run, *_) in read_groups():
        if label == "original":
            normalized = normalize_scores(game, run.get_adjusted_scores("sticky_evaluation")).mean()
            published = [PUBLISHED_RETURNS[game][column] for column in ("rainbow_sticky_1m", "qr_dqn_sticky_1m")]
            rows.append(
                [
                    f"{game} †" if game in TUNING_GAMES else game,
                    format_mean([run], "evaluation"),
                    format_mean([run], "sticky_evaluation"),
                    f"{normalized:.2f}",
                    *(format_score(game, score) for score in (run.episodes["score"][-20:].mean(), *published)),
                    format_minutes([run]),
                ]
            )
    header = ["Game", "Evaluation", "Sticky", "Sticky, normalised", "Last 20 training returns"]
    return format_table([*header, "Rainbow, 1M steps", "QR-DQN, 1M steps", "Minutes"], rows)


def format_comparison(comparison: Comparison) -> str:
    header, *rows = comparison.format_table()
    rows[0][0] = "**pocketdqn**"
    return format_table(header, rows)


def format_headline_table() -> str:
    groups = {(group.task, group.label): group for group in read_groups()}
    rows = []
    for game in NETWORK_GAMES:
        cells = []
        for network in NETWORKS:
            runs = groups[game, network].runs if (game, network) in groups else []
            cells.append(f"{format_scores(runs)}, {len(runs)} {'seeds' if runs[1:] else 'seed'}" if runs else "")
        rows.append([game, *cells, *(format_score(game, score) for score in BASELINE_SCORES[game])])
    greedy, sticky = (comparison.aggregates[0] for comparison in make_comparisons(list_held_out_groups()))
    title = f"{sticky.games} games not used in tuning, human-normalised IQM"
    rows.append([title, f"{greedy.iqm.mean:.2f} ({sticky.iqm.mean:.2f}), 1 seed", "", "", "0", "1"])
    return format_table(["Game", *(f"`{network}`" for network in NETWORKS), "Random", "Human"], rows)


def render_pages() -> dict[Path, str]:
    greedy, sticky = make_comparisons(list_held_out_groups())
    tables = {
        "headline": format_headline_table(),
        "networks": format_seed_table([group for group in read_groups() if group.task in NETWORK_GAMES]),
        "long": format_seed_table(read_groups("long")),
        "games": format_game_table(),
        "greedy": format_comparison(greedy),
        "sticky": format_comparison(sticky),
    }
    return {
        path: replace_tables(path, tables)
        for path in (DOCS_DIRECTORY / "results.md", DOCS_DIRECTORY.parent / "README.md")
    }


if __name__ == "__main__":
    write_pages(render_pages())
