"""Compare steps per second with Stable-Baselines3, on matched settings. Run it on an idle machine.

python benchmarks/speed.py [PONG_RUN BREAKOUT_RUN]

The two runs supply trained agents' actions, and default to the published ones.
Targets: 8x Stable-Baselines3 on Pong and Breakout, 4x on other games, and never slower than --dense.
"""

import sys
from pathlib import Path

import numpy as np
from common import OUTPUT_DIRECTORY, REFERENCE_DIRECTORY, check_target, exit_if_missed, measure_training, run_script
from recordings import MIN_PLAYBACK_STEPS, record_actions

import main
from pocketdqn import api

MATCHED_FLAGS = (  # the work that peer.py does, with the Nature paper's RMSProp
    *("--recipe", "classic", "--network", "standard", "--no-double", "--warmup-steps", 1000),
    *("--rmsprop-centered", "--rmsprop-decay", 0.95, "--rmsprop-epsilon", 0.01 / 32**2),
)
TRAINED_GAMES = ("Pong", "Breakout")
OTHER_GAMES = ("SpaceInvaders", "MsPacman", "Riverraid", "Enduro", "Zaxxon", "BattleZone", "Seaquest", "BeamRider")
SECONDS = 4


def save_recordings(name: str, recordings: np.ndarray) -> Path:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    path = OUTPUT_DIRECTORY / f"{name}.npy"
    np.save(path, recordings)
    return path


def record_trained_agents(run_directories: list[str]) -> dict[str, Path]:
    """Return the path of a recording for each of TRAINED_GAMES."""
    published = [REFERENCE_DIRECTORY / f"fast/{game.lower()}-original-fast-seed0" for game in TRAINED_GAMES]
    paths = {}
    for game, run_directory in zip(TRAINED_GAMES, run_directories or published, strict=True):
        policy = api.load_policy(main.get_project(), Path(run_directory), "cpu")
        paths[game] = save_recordings(game, record_actions(policy, num_envs=12, step_count=1200 + MIN_PLAYBACK_STEPS))
    return paths


def measure_speed(game: str, recordings: Path, *flags: str) -> float:
    return measure_training(SECONDS, "--game", game, *MATCHED_FLAGS, *flags, recordings=recordings)["speed"]


def find_fastest_peer_setup(*options: str) -> tuple[int, tuple[str, ...]]:
    """Return the number of environments and the options with which peer.py is fastest on Pong."""
    speeds = {(count, ()): run_script("peer.py", "Pong", count, SECONDS, *options) for count in (4, 8, 16, 32)}
    best_count = max(speeds, key=speeds.get)[0]
    speeds[best_count, ("subprocesses",)] = run_script("peer.py", "Pong", best_count, SECONDS, "subprocesses", *options)
    for (count, env_options), speed in speeds.items():
        print(f"Stable-Baselines3, {count} environments {' '.join(env_options)}: {speed:.0f} steps/s", flush=True)
    return max(speeds, key=speeds.get)


def compare_speeds(run_directories: list[str]) -> None:
    trained_paths = record_trained_agents(run_directories)
    random_actions = np.random.default_rng(0).integers(36, size=(32, 400 + MIN_PLAYBACK_STEPS))
    random_path = save_recordings("random", random_actions)
    num_envs, options = find_fastest_peer_setup()
    for game in (*TRAINED_GAMES, *OTHER_GAMES):
        peer_speed = run_script("peer.py", game, num_envs, SECONDS, *options)
        dense_speed = measure_speed(game, random_path, "--dense")
        paths = {"random play": random_path}
        min_ratio = 4
        if game in TRAINED_GAMES:
            paths["trained"] = trained_paths[game]
            min_ratio = 8
        for label, path in paths.items():
            speed = measure_speed(game, path)
            check_target(
                f"{game}, {label}: {speed:.0f} steps/s, Stable-Baselines3 {peer_speed:.0f} "
                f"({speed / peer_speed:.1f}x), --dense {dense_speed:.0f}",
                speed >= max(dense_speed, min_ratio * peer_speed),
            )


if __name__ == "__main__":
    compare_speeds(sys.argv[1:])
    exit_if_missed()
