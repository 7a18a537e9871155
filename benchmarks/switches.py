"""Measure what each of Rainbow's switches costs, and compare two agents with the dense path. Run it on an idle machine.

python benchmarks/switches.py [GAME]

Targets: `rainbow` and `--head quantile` at 3x the faster of --dense and, for the latter, sb3-contrib's QR-DQN.
"""

import sys

from common import check_target, exit_if_missed, measure_training, run_script
from speed import MATCHED_FLAGS

SECONDS = 15
SWITCHES = ("", "--head categorical", "--head quantile", "--noisy", "--target-tau 0.01", "--random-shift 4")
PEER_ENVS = 8


def measure_speed(game: str, *flags: object) -> float:
    return measure_training(SECONDS, "--game", game, *flags, "--warmup-steps", 1000)["speed"]


if __name__ == "__main__":
    game = sys.argv[1] if sys.argv[1:] else "Pong"
    for switch in SWITCHES:
        print(f"fast {switch}: {measure_speed(game, '--epsilon-steps', 1, *switch.split()):.0f} steps/s", flush=True)
    agents = {"rainbow": ("--recipe", "rainbow"), "quantile": (*MATCHED_FLAGS, "--head", "quantile")}
    for name, flags in agents.items():
        baselines = {"--dense": measure_speed(game, *flags, "--dense")}
        if name == "quantile":
            baselines["sb3-contrib"] = run_script("peer.py", game, PEER_ENVS, SECONDS, "quantile")
        speed = measure_speed(game, *flags)
        figures = ", ".join(f"{label} {value:.0f} ({speed / value:.1f}x)" for label, value in baselines.items())
        check_target(f"{name}: {speed:.0f} steps/s; {figures}", speed >= 3 * max(baselines.values()))
    exit_if_missed()
