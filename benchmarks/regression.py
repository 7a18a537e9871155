"""Compare steps per second with another checkout, on this one's default settings. Run it on an idle machine.

python benchmarks/regression.py CHECKOUT

Targets, against commit 227f402: a geometric mean of 1.7x on the games of speed.py; 1.5x on `batchnorm` and on Doom.
"""

import statistics
import sys
from pathlib import Path

from common import ROOT, check_target, exit_if_missed, run_script
from recordings import get_default_config
from speed import OTHER_GAMES, TRAINED_GAMES

from pocketdqn.config.groups import format_flag

SECONDS = 4
OTHER_WORK = (("Pong", "--network", "batchnorm"), ("DoomBasic",), ("DoomBasic", "--network", "batchnorm"))


def list_default_flags(game: str) -> list[str]:
    """Return the settings that determine the work per step, so that another recipe there does not change it."""
    values = get_default_config(game).flatten()
    names = ("envs", "batch_size", "update_every", "calibration_steps", "follow", "fade_scenery", "sticky")
    names += ("crop_top", "crop_bottom", "actions", "explore_repeat")
    return ["--game", game, "--warmup-steps=500", *(f"{format_flag(name)}={values[name]}" for name in names)]


def measure_ratio(checkout: Path, game: str, *flags: str) -> float:
    arguments = SECONDS, "-", *list_default_flags(game), *flags
    speed, other_speed = (run_script("throughput.py", *arguments, root=root)["speed"] for root in (ROOT, checkout))
    print(game, *flags, f"{speed:,.0f} steps/s, against {other_speed:,.0f}", flush=True)
    return speed / other_speed


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    ratio = statistics.geometric_mean(measure_ratio(checkout, game) for game in (*TRAINED_GAMES, *OTHER_GAMES))
    check_target(f"geometric mean: {ratio:.2f}x", ratio >= 1.7)
    for work in OTHER_WORK:
        ratio = measure_ratio(checkout, *work)
        check_target(f"{' '.join(work)}: {ratio:.2f}x", ratio >= 1.5)
    exit_if_missed()
