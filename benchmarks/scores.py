"""Check the runs of reproduce.py against their targets: the published runs, or those in its --out.

python benchmarks/scores.py [DIR]

Targets: see TARGETS. Breakout may take a million steps, with stretch targets of 90, 206 and 186. Pong also needs a
sticky mean of +10, and +18 on every seed, with a sticky +12 for `original`. The stretch for the 26 games is an IQM
of 0.68. A target whose runs are missing counts as missed.
"""

import sys
from pathlib import Path

import numpy as np
from common import REFERENCE_DIRECTORY, check_target, exit_if_missed

from pocketdqn.config.games import ATARI_100K_GAMES
from pocketdqn.report.groups import normalize_scores
from pocketdqn.report.records import RunRecord, read_results
from pocketdqn.report.statistics import compute_iqm

TARGETS = {  # the minimum mean evaluation score, and the maximum minutes of training on two cores
    ("Pong", "original"): (18, 2),
    ("Pong", "standard"): (19, 6),
    ("Pong", "dueling"): (20, 8),
    ("Breakout", "original"): (60, 45),
    ("Breakout", "standard"): (103, 45),
    ("Breakout", "dueling"): (93, 45),
    ("Boxing", "dueling"): (91, 30),
}
MIN_LONG_BREAKOUT_SCORE = 206
# part: (protocol, minimum IQM on the 26 games, maximum minutes per game on two cores)
SUITE_TARGETS = {"fast": ("sticky_evaluation", 0.52, 10), "atari100k": ("epsilon_evaluation", 0.34, 6)}


def read_part(directory: Path) -> list[RunRecord]:
    runs = read_results([directory])[0] if directory.exists() else []
    return sorted((run for run in runs if run.scores), key=lambda run: run.config.seed)


def check_scores(records: list[RunRecord], game: str, network: str) -> None:
    min_score, max_minutes = TARGETS[game, network]
    runs = [run for run in records if (run.config.game, run.config.learner) == (game, network)]
    if [run.config.seed for run in runs][:3] != [0, 1, 2]:
        check_target(f"{game}, {network}: seeds 0 to 2 are not all finished", is_met=False)
        return
    scores = np.array([run.get_mean("evaluation") for run in runs])
    sticky_scores = np.array([run.get_mean("sticky_evaluation") for run in runs])
    minutes = max(run.minutes for run in runs)
    is_met = scores.mean() >= min_score and minutes <= max_minutes and runs[0].steps <= 10**6
    if game == "Pong":
        is_met = is_met and sticky_scores.mean() >= 10 and scores.min() >= 18
        is_met = is_met and (network != "original" or sticky_scores.min() >= 12)
    message = f"{game}, {network}: {scores.round(1)}, sticky {sticky_scores.round(1)}; at most {minutes:.1f} minutes"
    check_target(message, is_met)


def check_suite(records: list[RunRecord], part: str) -> None:
    protocol, min_iqm, max_minutes = SUITE_TARGETS[part]
    runs = [run for run in records if (run.config.learner, run.config.seed) == ("original", 0)]
    if len(runs) < len(ATARI_100K_GAMES):
        check_target(f"{part}: {len(runs)} of {len(ATARI_100K_GAMES)} games are finished", is_met=False)
        return
    scores = [normalize_scores(run.config.game, run.get_adjusted_scores(protocol)).mean() for run in runs]
    iqm = compute_iqm(np.array([scores]))
    minutes = np.mean([run.minutes for run in runs])
    check_target(f"{part}: IQM {iqm:.2f}; {minutes:.1f} minutes per game", iqm >= min_iqm and minutes <= max_minutes)


if __name__ == "__main__":
    directory = Path(sys.argv[1]) if sys.argv[1:] else REFERENCE_DIRECTORY
    records = read_part(directory / "fast")
    for game, network in TARGETS:
        check_scores(records, game, network)
    long_scores = np.array([run.get_mean() for run in read_part(directory / "long")])
    is_met = len(long_scores) >= 3 and long_scores.mean() >= MIN_LONG_BREAKOUT_SCORE
    check_target(f"Breakout at 1M steps: {long_scores.round(1)}", is_met)
    for part in SUITE_TARGETS:
        check_suite(read_part(directory / part), part)
    exit_if_missed()
