"""A report's scores across games, beside the published agents."""

import csv
from pathlib import Path

import numpy as np
import pytest
from report_helpers import read_groups, write_report
from synthetic_runs import create_synthetic_run, make_evaluation, update_summary

from pocketdqn.config.games import ATARI_100K_GAMES
from pocketdqn.envs.baselines import BASELINE_SCORES
from pocketdqn.report.aggregates import PROFILE_THRESHOLDS, make_comparisons
from pocketdqn.report.published import PUBLISHED_RETURNS

pytestmark = pytest.mark.usefixtures("no_charts")


def create_normalized_runs(scores, **flags):
    """Create a run per game of `scores`, with that human-normalised score, and half of it with sticky actions."""
    runs = []
    for game, score in scores.items():
        random, human = BASELINE_SCORES[game]
        greedy, sticky = random + np.array([score, score / 2]) * (human - random)
        path = Path("runs", "-".join(map(str, [game, *flags.values()])))
        runs.append(create_synthetic_run(path, greedy, sticky, episodes=2, frames=3, game=game, **flags))
    return runs


def read_aggregates():
    """Return the rows of aggregates.csv by (agent, sticky, scoring)."""
    with Path("runs/report-files/aggregates.csv").open(encoding="utf-8-sig") as file:
        return {(row["agent"], row["sticky"] == "1", row["scoring"]): row for row in csv.DictReader(file)}


def find_rows(rows, agent):
    return [row for key, row in rows.items() if key[0] == agent]


def test_published_returns_cover_the_suite():
    assert tuple(PUBLISHED_RETURNS) == ATARI_100K_GAMES


def test_full_suite_has_measured_and_published_aggregates():
    create_normalized_runs({game: index**2 / 100 for index, game in enumerate(ATARI_100K_GAMES)})
    page_path, messages = write_report()
    rows = read_aggregates()
    sticky = rows["original", True, "final agent, greedy"]
    scores = np.arange(26) ** 2 / 200
    expected = [scores.mean(), np.median(scores), scores[6:20].mean()]
    assert [float(sticky[name]) for name in ("mean", "median", "iqm")] == pytest.approx(expected)
    assert float(sticky["iqm_low"]) < expected[2] < float(sticky["iqm_high"])
    [spr] = find_rows(rows, "SPR")
    assert (spr["sticky"], spr["steps"], spr["iqm"], round(float(spr["median"]), 2)) == ("0", "100000", "0.34", 0.4)
    assert rows["Dopamine's Rainbow", True, "training returns"]["iqm"] == "0.26"
    assert "4.6 h on a P100" in page_path.read_text("utf-8")
    assert "26 games, with sticky actions: original (final agent, greedy) has a human-normalised IQM" in messages[-1]


def test_published_agents_are_restricted_to_the_reports_games():
    create_normalized_runs({"Pong": 1, "Breakout": 2})
    write_report()
    [spr] = find_rows(read_aggregates(), "SPR")
    assert float(spr["iqm"]) == pytest.approx(((-5.4 + 20.7) / 35.3 + (19.6 - 1.7) / 28.8) / 2)


def test_published_agents_are_omitted_if_a_game_is_outside_the_suite():
    create_normalized_runs({"Pong": 1, "Enduro": 2})
    write_report()
    assert {agent for agent, _, _ in read_aggregates()} == {"original"}


def test_epsilon_evaluation_has_its_own_row():
    for run in create_normalized_runs({"Pong": 0, "Breakout": 0}, evaluation_epsilon=0.001):
        update_summary(run, epsilon_evaluation=make_evaluation([14.6 if "Pong" in run.name else 30.5]))
    write_report()
    assert float(read_aggregates()["original", False, "final agent, epsilon 0.001"]["iqm"]) == pytest.approx(1)


def test_agent_that_lacks_a_game_has_no_aggregate():
    create_normalized_runs({"Pong": 1, "Breakout": 2})
    create_normalized_runs({"Pong": 1}, network="dueling")
    write_report()
    assert not find_rows(read_aggregates(), "dueling")


def test_profile_gives_fraction_of_runs_above_each_threshold():
    create_normalized_runs({"Pong": 0.25, "Breakout": 0.75, "Enduro": 1.25, "Boxing": 5})
    chart = make_comparisons(read_groups()[0])[0].make_profile_chart()
    [(thresholds, fractions)] = chart.series["original (final agent, greedy)"]
    assert thresholds is PROFILE_THRESHOLDS
    assert np.interp([0, 0.5, 1, 2], thresholds, fractions).tolist() == [1, 0.75, 0.5, 0.25]


def test_next_report_deletes_stale_aggregates():
    pong, _ = create_normalized_runs({"Pong": 1, "Breakout": 2})
    write_report()
    write_report(pong, Path("runs/report.html"))
    assert not Path("runs/report-files/aggregates.csv").exists()
