"""Give every Atari game and Doom scenario a short run through calibration, training, evaluation and the GIF.

python benchmarks/all_games.py [GAME...]

Atari episodes are limited to MAX_EPISODE_FRAMES, since an untrained agent idles for 30 minutes in many games.
"""

import contextlib
import sys
import tempfile
import traceback
from pathlib import Path

import gymnasium as gym
from common import check_target, exit_if_missed, read_summary
from PIL import Image

import main
import preprocessing
from pocketdqn.config.games import GAMES, ROMS
from pocketdqn.config.groups import Config

MAX_EPISODE_FRAMES = 2_000
FLAGS = ["--steps=1000", "--warmup-steps=200", "--envs=2", "--batch-size=16", "--evaluation-games=1"]
ATARI_FLAGS = ["--calibration-steps=500", "--follow=auto", "--late-steps=800"]


def wrap_short_env(env: gym.Env, config: Config) -> gym.Env:
    if config.game in ROMS:
        env.unwrapped.max_episode_frames = MAX_EPISODE_FRAMES
    return preprocessing.wrap_env(env, config)


def run_game(game: str, directory: Path) -> str:
    """Return a description of the run's outputs, or raise if any is missing."""
    with contextlib.redirect_stdout(None):
        status = main.main(["--game", game, *FLAGS, *(ATARI_FLAGS if game in ROMS else []), "--out", str(directory)])
    if status:
        raise RuntimeError(f"exit status {status}")
    summary = read_summary(directory)
    with Image.open(directory / "evaluation.gif") as gif:
        gif.seek(gif.n_frames - 1)
        color_count = len(gif.convert("RGB").getcolors())
        return (
            f"score {summary['evaluation']['mean']:g}; GIF of {gif.n_frames} frames, ending with {color_count} colors"
        )


if __name__ == "__main__":
    main.wrap_env = wrap_short_env
    for game in sys.argv[1:] or GAMES:
        with tempfile.TemporaryDirectory() as directory:
            try:
                check_target(f"{game}: {run_game(game, Path(directory))}", is_met=True)
            except Exception:
                check_target(f"{game}: {traceback.format_exc(limit=-2)}", is_met=False)
    exit_if_missed()
