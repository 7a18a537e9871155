"""Train the default recipe on eight Atari games that it was not tuned on, and on Freeway.

python benchmarks/learning.py [DIR [flags]]

A study in DIR is continued. Targets, on sticky scores: twice the human-normalized IQM of Dopamine's Rainbow at 1M
steps; 25 on Freeway; and on each game, 80% of the mean of the last 20 training returns.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from common import COMMAND, OUTPUT_DIRECTORY, check_target, exit_if_missed

from pocketdqn.report.groups import normalize_scores
from pocketdqn.report.published import PUBLISHED_RETURNS
from pocketdqn.report.records import read_results
from pocketdqn.report.statistics import compute_iqm

HELD_OUT_GAMES = ("Alien", "Asterix", "BattleZone", "CrazyClimber", "Hero", "Krull", "PrivateEye", "UpNDown")
RAINBOW_SCORES = {game: PUBLISHED_RETURNS[game]["rainbow_sticky_1m"] for game in HELD_OUT_GAMES}
MIN_FREEWAY_SCORE = 25


def compute_normalized_iqm(scores: dict[str, float]) -> float:
    return float(compute_iqm(np.array([[normalize_scores(game, np.array(scores[game])) for game in HELD_OUT_GAMES]])))


if __name__ == "__main__":
    directory = Path(sys.argv[1]) if sys.argv[1:] else OUTPUT_DIRECTORY
    flags = ["--games", "Freeway", *RAINBOW_SCORES, "--seeds", "1", "--evaluation-games", "10", "--out", directory]
    flags += sys.argv[2:]
    subprocess.run([*COMMAND, "study", *flags], check=True)
    scores = {}
    for run in read_results([directory])[0]:
        score = scores[run.config.game] = run.get_mean("sticky_evaluation")
        training_return = run.episodes["score"][-20:].mean()
        check_target(
            f"{run.config.game}: {run.get_mean('evaluation'):,.1f} (sticky {score:,.1f}), "
            f"last training returns {training_return:,.1f}; {run.minutes:.1f} minutes",
            score >= training_return - 0.2 * abs(training_return),
        )
    check_target(f"Freeway: {scores['Freeway']:.1f}", scores["Freeway"] >= MIN_FREEWAY_SCORE)
    iqm, rainbow_iqm = compute_normalized_iqm(scores), compute_normalized_iqm(RAINBOW_SCORES)
    check_target(f"IQM: {iqm:.2f}, and {rainbow_iqm:.2f} for Rainbow", iqm >= 2 * rainbow_iqm)
    exit_if_missed()
