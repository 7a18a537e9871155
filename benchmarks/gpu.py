"""Compare steps per second on CUDA with the CPU and with Stable-Baselines3 on CUDA. Run it on an idle machine.

python benchmarks/gpu.py

Targets: CUDA, which `--device auto` selects, is never slower than the CPU, and reaches 10x Stable-Baselines3.
"""

from common import check_target, exit_if_missed, measure_training, run_script
from speed import MATCHED_FLAGS, find_fastest_peer_setup

SECONDS = 4


def compare_devices(label: str, flags: tuple[object, ...], peer_speed: float = 0.0) -> None:
    cuda_speed = measure_training(SECONDS, *flags, "--device", "cuda")["speed"]
    cpu_speed = measure_training(SECONDS, *flags, "--device", "cpu")["speed"]
    message = f"{label}: {cuda_speed:.0f} steps/s, CPU {cpu_speed:.0f}"
    if peer_speed:
        message += f", Stable-Baselines3 {peer_speed:.0f} ({cuda_speed / peer_speed:.1f}x)"
    check_target(message, cuda_speed >= max(cpu_speed, 10 * peer_speed))


if __name__ == "__main__":
    for game in ("Pong", "Breakout"):
        compare_devices(f"{game}, default settings", ("--game", game))
    num_envs, options = find_fastest_peer_setup("cuda")
    for game in ("Pong", "MsPacman"):
        peer_speed = run_script("peer.py", game, num_envs, SECONDS, *options, "cuda")
        compare_devices(f"{game}, matched settings", ("--game", game, *MATCHED_FLAGS), peer_speed)
    exit_if_missed()
