"""Measure memory and speed with a full replay. The last minute needs an idle machine.

python benchmarks/memory.py

Targets: 1.2 GB at 250,000 steps and 1.5 GB at 1,000,000, within 20% of the estimate; at most raw bytes plus 10%;
speed within 10%.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from common import check_target, exit_if_missed, measure_training
from recordings import get_default_config, step_with_reset

from pocketdqn.config.games import ATARI_GAMES
from pocketdqn.envs.atari import AtariEnv
from pocketdqn.learning.storage import compress_frame
from preprocessing import FRAME_SIZE, wrap_env

RAW_BYTES = FRAME_SIZE**2
TABLE_BYTES = 8 + 7 + 16  # per entry: a pointer; the action, reward and flags; the allocator's padding


def measure_filled_replay(game: str, step_count: int, replay_size: int, *flags: str) -> dict[str, float]:
    """Play randomly for `step_count` steps, then measure 15 seconds of learning."""
    size_flags = ("--warmup-steps", step_count, "--replay-size", replay_size, "--epsilon-steps", "1e9")
    flags += ("--evaluation-games", "0")  # the run stops before it, so the estimate must leave it out
    return measure_training(15, "--game", game, *size_flags, *flags)


def measure_step_bytes(game: str) -> float:
    config = get_default_config(game)
    env = wrap_env(AtariEnv(game, 0, config.env), config)
    env.reset()
    actions = np.random.default_rng(0).integers(env.action_space.n, size=400)
    frames = [step_with_reset(env, action)[-1] for action in actions]
    return TABLE_BYTES + np.mean([sys.getsizeof(compress_frame(frame)) for frame in frames])


def check_step_bytes() -> None:
    sizes = {game: measure_step_bytes(game) for game in ATARI_GAMES}
    max_game = max(sizes, key=sizes.get)
    examples = ", ".join(f"{game} {sizes[game]:.0f}" for game in ("Pong", "Breakout", max_game))
    message = f"bytes per step: {examples} (maximum); median {np.median(list(sizes.values())):.0f}; raw {RAW_BYTES}"
    check_target(message, sizes[max_game] <= 1.1 * RAW_BYTES)


if __name__ == "__main__":
    with ThreadPoolExecutor(1) as pool:  # filling the largest replay takes longer than all other measurements
        future = pool.submit(measure_filled_replay, "Breakout", 10**6, 10**6)
        check_step_bytes()
        for game in ("Pong", "Breakout"):
            megabytes = measure_filled_replay(game, 250_000, 250_000, "--network", "dueling")["megabytes"]
            check_target(f"{game}, dueling, 250,000 steps: {megabytes:.0f} MB", megabytes < 1200)
        result = future.result()
    check_target(f"Breakout, original, 1,000,000 steps: {result['megabytes']:.0f} MB", result["megabytes"] < 1500)
    error = result["expected_megabytes"] / result["megabytes"] - 1
    check_target(f"its expected memory: {result['expected_megabytes']:.0f} MB", abs(error) <= 0.2)
    baseline_speed = measure_filled_replay("Breakout", 10_000, 10**6)["speed"]
    message = f"{result['speed']:.0f} steps/s with a full replay, {baseline_speed:.0f} at 1%"
    check_target(message, result["speed"] >= 0.9 * baseline_speed)
    exit_if_missed()
