"""Test many settings at once: give each run a balanced choice of all factors, and regress its score on them.

python benchmarks/search.py run EXPERIMENT [--jobs N] [--blocks N]   train the missing runs, on one core each
python benchmarks/search.py fit EXPERIMENT                           print each level's effect on the score

The results are in search_EXPERIMENT.csv. A run's factors depend only on its index, so a search can be stopped and
continued. Seeds start at 100.
"""

import argparse
import contextlib
import csv
import functools
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import search_variants  # noqa: F401 (adds two settings)
from scipy import stats

import main
from pocketdqn.config.groups import STICKY_PROBABILITY
from pocketdqn.envs.baselines import BASELINE_SCORES
from pocketdqn.evaluation.episode import EvaluationEpisode
from pocketdqn.evaluation.policy import Policy
from pocketdqn.evaluation.protocols import make_episode_spec
from pocketdqn.system.compute import configure_torch

BUDGET_FLAGS = "--steps 100k --evaluation-games 0"
EPISODE_COUNT = 10
MAX_EPISODE_STEPS = 4_000  # bounds the cost of an agent that loops
SCORE_OFFSET = 0.1  # keeps the log finite at random play
CANDIDATE_DESIGNS = 500
SCORE_COLUMNS = ("sticky_evaluation", "last_training_return", "train_seconds")


class Experiment(NamedTuple):
    games: tuple[str, ...]
    runs_per_game: int  # in each block
    base_flags: str
    factors: dict[str, tuple[str, ...]]  # each level's flags; level 0 is the baseline


EXPERIMENTS = {
    "recipe": Experiment(
        ("Breakout", "Qbert", "Gopher", "MsPacman", "DemonAttack", "KungFuMaster", "Amidar", "RoadRunner"),
        4,
        "--explore-repeat 30 --n-step 10 --final-n-step 4",
        {
            "recenter": ("--follow off", "--follow auto"),
            "show_action": ("--no-show-action", "--show-action"),
            "sticky": ("--sticky 0", "--sticky 0.25"),
            "gamma": ("--gamma 0.96 --final-gamma 0.98", "--gamma 0.98 --final-gamma 0.99"),
            "error_sharing": ("--error-sharing 0", "--error-sharing 0.5"),
            "recency": ("--recency 1", "--recency 2"),
            "life_penalty": ("--life-penalty 0", "--life-penalty 1"),
            "learning_rate": ("--learning-rate 6e-4", "--learning-rate 3e-4"),
            "epsilon_end": ("--epsilon-end 0.01", "--epsilon-end 0.05"),
            "fade_scenery": ("--fade-scenery 0.9", "--fade-scenery 0.5"),
            "advantage_learning": ("", "--advantage-learning 0.6"),
            "recycle": ("", "--recycle-every 500"),
        },
    ),
    "pong": Experiment(
        ("Pong",),
        16,
        "--steps 180k --late-steps 70k --negative-scale 0.4",
        {
            "noisy": ("--no-noisy", "--noisy"),
            "batch_size": ("--batch-size 64 --update-every 16", "--batch-size 32 --update-every 8"),
            "show_action": ("--no-show-action", "--show-action"),
            "prioritized": ("--no-prioritized", "--prioritized"),
            "learning_rate": ("--learning-rate 7e-4", "--learning-rate 4e-4"),
            "n_step": ("--n-step 8", "--n-step 10 --final-n-step 4"),
            "error_sharing": ("--error-sharing 0.5", "--error-sharing 1"),
        },
    ),
    "rainbow": Experiment(
        ("Pong", "Breakout", "Freeway", "Qbert", "Gopher", "Assault", "MsPacman", "DemonAttack"),
        3,
        "",
        {
            "head": ("", "--head categorical", "--head quantile"),
            "noisy": ("", "--noisy"),
            "target_tau": ("", "--target-tau 0.02"),
            "random_shift": ("", "--random-shift 4"),
        },
    ),
}


def build_design_matrix(experiment: Experiment, games: list[str], levels: np.ndarray) -> np.ndarray:
    """Return a column per level above 0, and then one per game. `levels` is (runs, factors)."""
    factors = enumerate(experiment.factors.values())
    columns = [levels[:, index] == level for index, flags in factors for level in range(1, len(flags))]
    return np.column_stack([*columns, *(np.equal(games, game) for game in experiment.games)]).astype(float)


def design_block(experiment: Experiment, block: int) -> list[tuple[str, list[int]]]:
    """Return each run's game and levels. Every game has every level, in the most informative of many random orders."""
    level_counts = np.array([len(flags) for flags in experiment.factors.values()])
    runs_per_game = experiment.runs_per_game
    games = np.repeat(experiment.games, runs_per_game).tolist()
    levels = np.arange(len(games)).reshape(len(experiment.games), runs_per_game, 1) % level_counts
    rng = np.random.default_rng(block)
    candidates = [rng.permuted(levels, axis=1).reshape(len(games), -1) for _ in range(CANDIDATE_DESIGNS)]

    def measure_information(candidate: np.ndarray) -> float:
        matrix = build_design_matrix(experiment, games, candidate)
        return round(np.linalg.slogdet(matrix.T @ matrix).logabsdet, 6)

    return list(zip(games, max(candidates, key=measure_information).tolist(), strict=True))


def train_run(experiment: Experiment, path: Path, index: int, game: str, levels: list[int]) -> None:
    level_flags = [flags[level] for flags, level in zip(experiment.factors.values(), levels, strict=True)]
    flags = " ".join([BUDGET_FLAGS, experiment.base_flags, *level_flags]).split()
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(None):
        if status := main.main(["--game", game, "--seed", str(100 + index), *flags, "--out", directory]):
            sys.exit(status)
        run = main.lab.load(directory)
        last_return = run.episodes["score"][-20:].mean().round(1)
        scores = [measure_sticky_score(run.player()), last_return, run.summary["train_seconds"]]
    with path.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow([index, game, *levels, *scores])


def measure_sticky_score(policy: Policy) -> float:
    seed = policy.config.seed
    specs = [make_episode_spec(policy.env_spec, seed, index, STICKY_PROBABILITY) for index in range(EPISODE_COUNT)]
    episodes = [EvaluationEpisode(policy.env_spec, spec) for spec in specs]
    with configure_torch(flush_denormal=False):
        for _ in range(MAX_EPISODE_STEPS):
            if running := [episode for episode in episodes if not episode.done]:
                actions = policy.act(np.array([episode.observation for episode in running]))
                for episode, action in zip(running, actions.tolist(), strict=True):
                    episode.step(action)
    return float(np.mean([episode.raw_env.episode_return for episode in episodes]))


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def print_effects(experiment: Experiment, rows: list[dict[str, str]]) -> None:
    """Fit log(human-normalized sticky score + SCORE_OFFSET)."""
    games = [row["game"] for row in rows]
    random, human = np.transpose([BASELINE_SCORES[game] for game in games])
    normalized = (np.array([float(row["sticky_evaluation"]) for row in rows]) - random) / (human - random)
    targets = np.log(normalized.clip(min=0) + SCORE_OFFSET)
    levels = np.array([[int(row[name]) for name in experiment.factors] for row in rows])
    matrix = build_design_matrix(experiment, games, levels)
    effects, _, rank, _ = np.linalg.lstsq(matrix, targets)
    if len(rows) <= rank or rank < matrix.shape[1]:
        sys.exit(f"{len(rows)} runs are too few to estimate {matrix.shape[1]} terms.")
    variance = np.sum((targets - matrix @ effects) ** 2) / (len(rows) - rank)
    margins = stats.t.ppf(0.975, len(rows) - rank) * np.sqrt(variance * np.diag(np.linalg.inv(matrix.T @ matrix)))
    print(f"{len(rows)} runs. Factor on the score, with its 95% interval:")
    labels = [label for flags in experiment.factors.values() for label in flags[1:]]
    for label, effect, margin in zip(labels, effects, margins, strict=False):
        print("  {}: {:.2f} ({:.2f} to {:.2f})".format(label, *np.exp([effect, effect - margin, effect + margin])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("command", choices=("run", "fit"))
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--blocks", type=int, default=1)
    arguments = parser.parse_args()
    experiment = EXPERIMENTS[arguments.experiment]
    path = Path(__file__).with_name(f"search_{arguments.experiment}.csv")
    if arguments.command == "run":
        if not path.exists():
            path.write_text(",".join(["index", "game", *experiment.factors, *SCORE_COLUMNS]) + "\n")
        finished = {int(row["index"]) for row in read_rows(path)}
        runs = [run for block in range(arguments.blocks) for run in design_block(experiment, block)]
        missing = [(index, *run) for index, run in enumerate(runs) if index not in finished]
        os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # the core count that each run sees
        train = functools.partial(train_run, experiment, path)
        with ProcessPoolExecutor(arguments.jobs) as pool:
            for future in [pool.submit(train, *run) for run in missing]:
                future.result()
    print_effects(experiment, read_rows(path))
