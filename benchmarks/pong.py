"""Measure the default run on other seeds, then extend the first of them. Run it on an idle machine.

python benchmarks/pong.py [SEED...]

Targets: +18 (sticky +12) within 3 minutes of training; 15 s for evaluation, plots and GIF.
"""

import sys
from typing import Any

from common import check_target, exit_if_missed, get_mean_scores, read_summary, time_command, train_run

from pocketdqn.storage.csv_reader import read_columns


def check_seed(seed: int | str) -> dict[str, Any]:
    run = train_run(f"pong-seed{seed}", "--seed", seed)
    score, sticky_score = get_mean_scores(run)
    directory = run["directory"]
    evaluation_seconds = (directory / "summary.json").stat().st_mtime - (directory / "model.pt").stat().st_mtime
    check_target(
        f"seed {seed}: {score:+.1f} ({run['evaluation']['distinct_games']} distinct episodes), "
        f"sticky {sticky_score:+.1f} +/- {run['sticky_evaluation']['standard_error']:.1f}; "
        f"training {run['train_seconds']:.0f} s, evaluation and images {evaluation_seconds:.0f} s, "
        f"total {run['total_seconds']:.0f} s; {run['peak_memory_mb']} MB",
        score >= 18 and sticky_score >= 12 and run["train_seconds"] <= 180 and evaluation_seconds <= 15,
    )
    return run


def check_extension(run: dict[str, Any]) -> None:
    steps = run["steps"] * 5 // 4
    time_command("resume", run["directory"], "--steps", steps)
    score, sticky_score = get_mean_scores(read_summary(run["directory"]))
    episodes = read_columns(run["directory"] / "episodes.csv", "step", "score")
    min_return = episodes["score"][episodes["step"] > run["steps"]].min()
    check_target(
        f"extended to {steps:,} steps: {score:+.1f}, sticky {sticky_score:+.1f}; "
        f"minimum training return in the extension {min_return:+.0f}",
        score >= 15 and sticky_score >= 5 and min_return > 0,
    )


if __name__ == "__main__":
    runs = [check_seed(seed) for seed in sys.argv[1:] or (7, 8, 6)]
    check_extension(runs[0])
    exit_if_missed()
