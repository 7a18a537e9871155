"""Time `report` and `watch --save`. The report's runs have synthetic scores and full-sized files.

python benchmarks/report.py [RUN]

Target: a report on 100 runs in under 30 s, for any distribution over games.
"""

import itertools
import sys

from common import OUTPUT_DIRECTORY, ROOT, check_target, exit_if_missed, time_command

sys.path.insert(0, str(ROOT / "tests"))
from synthetic_runs import create_synthetic_run

from pocketdqn.config.games import ATARI_GAMES

NETWORKS = ("original", "standard", "dueling", "batchnorm")
GRIDS = {  # the numbers of games, networks and seeds
    "1 run": (1, 1, 1),
    "100 runs: 5 games, 4 networks, 5 seeds": (5, 4, 5),
    "100 runs: 100 games": (100, 1, 1),
}


def time_reports() -> None:
    for index, (label, (game_count, network_count, seed_count)) in enumerate(GRIDS.items()):
        directory = OUTPUT_DIRECTORY / f"report-{index}"
        grid = itertools.product(ATARI_GAMES[:game_count], NETWORKS[:network_count], range(seed_count))
        for game, network, seed in grid:
            path = directory / f"{game}-{network}-{seed}"
            create_synthetic_run(path, 100 + seed, episodes=3000, frames=3000, game=game, network=network, seed=seed)
        seconds = time_command("report", directory)
        megabytes = (directory / "report.html").stat().st_size / 1e6
        check_target(f"{label}: {seconds:.0f} s, a page of {megabytes:.0f} MB", seconds < 30)


def time_videos(run_directory: str) -> None:
    for name, flags in itertools.product(("watch.gif", "watch.mp4"), ((), ("--saliency",))):
        path = OUTPUT_DIRECTORY / name
        seconds = time_command("watch", run_directory, "--save", path, "--steps", 900, *flags)
        print(f"one minute of {name} {' '.join(flags)}: {seconds:.0f} s, {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    time_reports()
    for run_directory in sys.argv[1:]:
        time_videos(run_directory)
    exit_if_missed()
