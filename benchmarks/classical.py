"""Measure the linear agents on Breakout. Run it on an idle machine.

python benchmarks/classical.py

Targets: tiles 100, rbf 50 and reinforce 20 on each seed, within 10 minutes; 60% of the bare emulator's speed.
"""

import json
import time

import joblib
import numpy as np
from common import (
    OUTPUT_DIRECTORY,
    check_target,
    exit_if_missed,
    get_mean_scores,
    read_summary,
    time_command,
    train_run,
)

from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.atari import load_emulator
from pocketdqn.system.compute import get_cpu_count

TARGET_SCORES = {"tiles": 100, "rbf": 50, "reinforce": 20}
SECONDS = 6


def measure_emulator_speed() -> float:
    """Return steps of four frames per second, without screen reads. The actions include FIRE, to serve the ball."""
    emulator = load_emulator("Breakout", 0, EnvConfig())
    rng = np.random.default_rng(0)
    step_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < SECONDS:
        for action in rng.choice([0, 1, 3, 4], 50).tolist():
            for _ in range(4):
                emulator.act(action)
            if emulator.game_over():
                reset_time = time.perf_counter()
                emulator.reset_game()  # not timed, since a trained agent rarely resets
                start_time += time.perf_counter() - reset_time
        step_count += 50
    return step_count / (time.perf_counter() - start_time)


def check_speed() -> None:
    """Time each agent's default run with seed 0. `check_scores` reuses these runs."""
    cpu_count = get_cpu_count()
    emulator_speed = sum(joblib.Parallel(cpu_count)(joblib.delayed(measure_emulator_speed)() for _ in range(cpu_count)))
    print(f"bare emulators on {cpu_count} core(s): {emulator_speed:.0f} steps/s")
    for agent in TARGET_SCORES:
        speed = train_run(f"breakout-{agent}-fast-seed0", "--game", "Breakout", "--agent", agent)["steps_per_second"]
        check_target(f"{agent}: {speed:.0f} steps/s, {speed / emulator_speed:.0%}", speed >= 0.6 * emulator_speed)


def check_scores() -> None:
    study = ("study", "--games", "Breakout", "--out", OUTPUT_DIRECTORY)
    time_command(*study, "--agents", *TARGET_SCORES, "--velocity", "on", "off")
    time_command(*study, "--agent", "reinforce", "--no-baseline")
    time_command(*study, "--recipe", "linear-classic")
    for path in sorted(OUTPUT_DIRECTORY.glob("*/summary.json")):
        summary = read_summary(path.parent)
        config = json.loads(path.with_name("config.json").read_bytes())
        score, sticky_score = get_mean_scores(summary)
        seconds = summary["train_seconds"]
        disabled_flags = [f"--no-{name}" for name in ("velocity", "baseline") if config[name] is False]
        target_score = 0
        if config["recipe"] == "fast" and not disabled_flags:
            target_score = TARGET_SCORES[config["agent"]]
        name = " ".join([config["agent"], config["recipe"], *disabled_flags, f"seed {config['seed']}"])
        message = f"{name}: {score:.1f} (sticky {sticky_score:.1f}), {summary['steps']:,} steps in {seconds:.0f} s"
        check_target(message, score >= target_score and seconds <= 600)


if __name__ == "__main__":
    check_speed()
    check_scores()
    exit_if_missed()
