"""Train the published runs, and write their reports. Run it on an idle machine with two cores.

python benchmarks/reproduce.py [PART...] [--out DIR]

PARTS lists the parts. Finished runs are skipped and interrupted ones resumed, so give a new --out to train your own.
Other flags are passed to every study: `--steps 4000 --evaluation-games 1` is a smoke test.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path

from common import COMMAND, REFERENCE_DIRECTORY

from pocketdqn.config.games import ATARI_100K_GAMES
from pocketdqn.report.records import read_results
from pocketdqn.visualization.curves import REFERENCE_FILE, get_reference_key

NETWORKS = ("original", "standard", "dueling")

# Each entry disables one addition of the `fast` recipe.
ABLATIONS = {
    "Pong --steps 100k": {
        "nothing": "",
        "centring": "--background 0",
        "recency": "--recency 1",
        "negative-scale": "--negative-scale 1",
        "error-sharing": "--error-sharing 0",
    },
    "Pong": {"late-sticky": "--late-sticky 0"},  # it starts at step 100,000; compare with the part `fast`
}

NETWORK_GAMES = ("Pong", "Breakout", "Boxing")
OTHER_GAMES = " ".join(game for game in ATARI_100K_GAMES if game not in NETWORK_GAMES)
ATARI_100K_FLAGS = "--steps 100k --batch-size 32 --update-every 4 --sticky 0 --evaluation-epsilon 0.001"

# Each part's studies, as (subdirectory, flags). A study of one run gives it both cores; otherwise each run has one.
PARTS = {
    "fast": [
        ("", f"--games {OTHER_GAMES} --networks original --seeds 1 --evaluation-games 10"),
        ("", f"--games Pong Breakout --networks {' '.join(NETWORKS)} --seeds 3"),
        ("", "--games Pong --networks original --seeds 5"),
        ("", "--games Boxing --networks original --seeds 1"),
        ("", "--games Boxing --networks dueling --seeds 3"),
    ],
    "long": [("", "--games Breakout --networks original --steps 1M --seeds 3")],
    "atari100k": [("", f"--games atari100k --networks original --seeds 1 {ATARI_100K_FLAGS} --evaluation-games 10")],
    # The longest runs go first, so that both cores stay busy to the end.
    "classic": [("", f"--recipes classic --games Pong Breakout --networks {' '.join(NETWORKS[::-1])} --seeds 1")],
    "variants": [
        ("", f"--games Boxing --steps 100k --seeds 2 --networks {agents}")
        for agents in ("standard --double off on", "dueling")
    ],
    "ablation": [
        (f"without-{name}", f"--networks original --seeds 2 --games {game} {flags}")
        for game, removals in ABLATIONS.items()
        for name, flags in removals.items()
    ],
}
DEFAULT_SETTINGS_PARTS = ("fast", "classic")


def train_part(part: str, directory: Path, extra_flags: list[str]) -> None:
    for subdirectory, flags in PARTS[part]:
        study = ["study", "--recipes", "fast", *flags.split(), *extra_flags, "--out", directory / subdirectory]
        subprocess.run([*COMMAND, *study], check=True)
    subprocess.run([*COMMAND, "report", directory, "--out", directory], check=True)


def write_reference_curves() -> None:
    directories = [REFERENCE_DIRECTORY / part for part in DEFAULT_SETTINGS_PARTS]
    records, _ = read_results([directory for directory in directories if directory.exists()])
    curves: dict[str, list] = {}
    for record in records:
        if record.scores:  # only a finished run has scores
            curve = [record.episodes[column].astype(int).tolist() for column in ("step", "score")]
            curves.setdefault(get_reference_key(record.config), []).append(curve)
    REFERENCE_FILE.write_text(json.dumps(curves, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--out", type=Path, default=REFERENCE_DIRECTORY)
    arguments, extra_flags = parser.parse_known_args()
    is_publishing = arguments.out.resolve() == REFERENCE_DIRECTORY
    if extra_flags and is_publishing:
        parser.error("other flags need a separate --out.")
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(PARTS)}; the parts go before any flags.")
    for part in arguments.parts or PARTS:
        # The path is relative because config.json stores it as given.
        train_part(part, Path(os.path.relpath(arguments.out / part)), extra_flags)
        if is_publishing:
            write_reference_curves()
