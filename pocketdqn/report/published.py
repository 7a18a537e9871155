"""Published agents on the 26 games of the Atari 100k benchmark."""

import csv
from pathlib import Path
from typing import NamedTuple

# game: {column: mean episode return over that agent's seeds}
PUBLISHED_RETURNS = {
    row.pop("game"): {column: float(value) for column, value in row.items()}
    for row in csv.DictReader(Path(__file__).with_name("published_scores.csv").read_text().splitlines())
}
FINAL_AGENT = "final agent, epsilon 0.001"
TRAINING_RETURNS = "training returns"  # over the last 250,000 steps, which understates the final agent


class PublishedAgent(NamedTuple):
    name: str
    column: str
    steps: int
    sticky: bool
    scoring: str
    cost: str  # of one game
    iqm: float  # over all runs of the 26 games, which the per-game means cannot give


# DER, DrQ and SPR are from Agarwal et al. 2021, BBF from its released runs, and the rest from Dopamine's baselines.
PUBLISHED_AGENTS = (
    PublishedAgent("DER", "der_100k", 100_000, False, FINAL_AGENT, "hours on a P100", 0.18),
    PublishedAgent("DrQ(ε)", "drq_eps_100k", 100_000, False, FINAL_AGENT, "hours on a P100", 0.28),
    PublishedAgent("SPR", "spr_100k", 100_000, False, FINAL_AGENT, "4.6 h on a P100", 0.34),
    PublishedAgent(
        "BBF (replay ratio 2)", "bbf_sticky_100k", 100_000, True, FINAL_AGENT, "2.5 h on half an A100", 0.84
    ),
    PublishedAgent("Dopamine's Rainbow", "rainbow_sticky_1m", 1_000_000, True, TRAINING_RETURNS, "", 0.26),
    PublishedAgent("Dopamine's QR-DQN", "qr_dqn_sticky_1m", 1_000_000, True, TRAINING_RETURNS, "", 0.62),
    PublishedAgent("Dopamine's DQN", "dqn_sticky_50m", 50_000_000, True, TRAINING_RETURNS, "days on a GPU", 1.18),
)
