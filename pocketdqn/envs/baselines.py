"""Baseline episode returns: random play, a human tester and the DQN papers."""

import csv
from pathlib import Path

# game: (random, human), as tabulated for the 57-game suite in DeepMind's dqn_zoo. Doom's is our measurement.
BASELINE_SCORES = {
    row["game"]: (float(row["random"]), float(row["human"]) if row["human"] else None)
    for row in csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines())
}
# Mnih et al. 2013 (10M steps) and 2015 (50M steps).
PUBLISHED_SCORES = {
    "Pong": {"DQN 2013": 20.0, "DQN 2015": 18.9},
    "Breakout": {"DQN 2013": 168.0, "DQN 2015": 401.2},
    "Boxing": {"DQN 2015": 71.8},
}


def get_baseline_scores(game: str) -> tuple[float | None, float | None]:
    """Return (random, human), with None for an unknown score."""
    return BASELINE_SCORES.get(game, (None, None))
