"""CartPole and MountainCar with the default settings, beside Stable-Baselines3 with RL Baselines3 Zoo's settings.

python benchmarks/control.py [SEED...]

Targets: a final mean return of 475 within 30 s of training on CartPole, and of -120 within 120 s on MountainCar; and
half of the peer's time to that score. Both sides are evaluated on 10 episodes every 5,000 steps. The time to the
score is the training time until one first reaches it, or the whole budget if none does. Run it on a quiet machine.
"""

import csv
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
from common import check_target, exit_if_missed, train_run
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

EVALUATION_PERIOD = 5_000
EVALUATION_EPISODES = 10
TARGETS = {"CartPole-v1": (475, 30), "MountainCar-v0": (-120, 120)}
ZOO_STEPS = {"CartPole-v1": 50_000, "MountainCar-v0": 120_000}
ZOO_NAMES = ("learning_rate", "batch_size", "buffer_size", "gamma", "target_update_interval", "train_freq")
ZOO_NAMES += ("gradient_steps", "exploration_fraction", "exploration_final_eps")
ZOO_VALUES = {
    "CartPole-v1": (2.3e-3, 64, 100_000, 0.99, 10, 256, 128, 0.16, 0.04),
    "MountainCar-v0": (4e-3, 128, 10_000, 0.98, 600, 16, 8, 0.2, 0.07),
}


def time_peer(game: str, seed: int, target: float) -> tuple[float, float]:
    """Return the training seconds and the score at the first evaluation that reaches `target`, or at the last."""
    settings: dict[str, Any] = dict(zip(ZOO_NAMES, ZOO_VALUES[game], strict=True))
    model = DQN("MlpPolicy", game, learning_starts=1000, policy_kwargs={"net_arch": [256, 256]}, seed=seed, **settings)
    env = Monitor(gym.make(game))
    env.reset(seed=seed)
    results = [(0.0, -float("inf"))]
    start_time = time.perf_counter()

    def evaluate(*_: object) -> bool:
        nonlocal start_time
        if model.num_timesteps % EVALUATION_PERIOD == 0:
            seconds = results[-1][0] + time.perf_counter() - start_time
            results.append((seconds, evaluate_policy(model, env, n_eval_episodes=EVALUATION_EPISODES)[0]))
            start_time = time.perf_counter()
        return results[-1][1] < target

    model.learn(ZOO_STEPS[game], callback=evaluate)
    return results[-1]


def read_time_to_score(run_directory: Path, target: float) -> float:
    """Return the training seconds at the first episode end after an evaluation reached `target`, or at the last."""
    with (run_directory / "evaluations.csv").open() as file:
        steps = [int(row["step"]) for row in csv.DictReader(file) if float(row["evaluation"]) >= target]
    with (run_directory / "episodes.csv").open() as file:
        episodes = list(csv.DictReader(file))
    return float(next((row for row in episodes if steps and int(row["step"]) >= steps[0]), episodes[-1])["seconds"])


if __name__ == "__main__":
    for game, (target, max_seconds) in TARGETS.items():
        for seed in map(int, sys.argv[1:] or (0, 1, 2)):
            flags = "--evaluate-every", EVALUATION_PERIOD, "--periodic-games", EVALUATION_EPISODES
            run = train_run(f"{game}-seed{seed}", "--game", game, "--seed", seed, *flags)
            score = run["evaluation"]["mean"]
            check_target(
                f"{game}, seed {seed}: {score:.1f} after {run['train_seconds']:.1f} s of training",
                score >= target and run["train_seconds"] <= max_seconds,
            )
            seconds = read_time_to_score(run["directory"], target)
            peer_seconds, peer_score = time_peer(game, seed, target)
            check_target(
                f"  time to {target}: {seconds:.1f} s; peer {peer_seconds:.1f} s, at {peer_score:.1f}",
                seconds <= peer_seconds / 2,
            )
    exit_if_missed()
