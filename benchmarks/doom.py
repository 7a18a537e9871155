"""Measure scores on DoomBasic.

python benchmarks/doom.py fast      # target: 75 over 100 episodes within 5 minutes, on every seed
python benchmarks/doom.py episodic  # with and without a target network; plots doom-episodic.png beside the runs
"""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from common import OUTPUT_DIRECTORY, check_target, exit_if_missed, train_run
from matplotlib.figure import Figure

from pocketdqn.storage.csv_reader import read_columns
from pocketdqn.visualization.curves import BLUE, ORANGE, compute_moving_average, style_axes

SEEDS = (0, 1, 2)
TARGET_VARIANTS = {  # by flag: the legend label and the color
    "target-network": ("target updated every 10 episodes", BLUE),
    "no-target-network": ("no target network", ORANGE),
}


def format_result(run: dict[str, Any]) -> str:
    mean = run["evaluation"]["mean"]
    standard_error = run["evaluation"]["standard_error"]
    return f"{mean:.1f} +/- {standard_error:.1f} after {run['steps']:,} steps, {run['train_seconds']:.0f} s"


def train_variants(flags_by_variant: dict[str, tuple[str, ...]]) -> dict[tuple[str, int], dict[str, Any]]:
    """Train every variant with every seed, two runs at a time on one core each."""
    os.environ["LOKY_MAX_CPU_COUNT"] = "1"
    futures = {}
    with ThreadPoolExecutor(2) as pool:
        for variant, seed in itertools.product(flags_by_variant, SEEDS):
            flags = ("--game", "DoomBasic", "--seed", seed, *flags_by_variant[variant])
            futures[variant, seed] = pool.submit(train_run, f"doom-{variant}-{seed}", *flags)
    return {key: future.result() for key, future in futures.items()}


def check_fast_recipe() -> None:
    runs = train_variants({network: ("--network", network) for network in ("original", "batchnorm")})
    for (network, seed), run in runs.items():
        is_met = run["evaluation"]["mean"] >= 75 and run["train_seconds"] <= 300
        check_target(f"{network}, seed {seed}: {format_result(run)}; total {run['total_seconds']:.0f} s", is_met)


def compare_target_variants() -> None:
    flags = ("--network", "batchnorm", "--recipe", "doom-episodic")
    runs = train_variants({variant: (*flags, f"--{variant}") for variant in TARGET_VARIANTS})
    figure = Figure(figsize=(11, 3.6), dpi=110, layout="constrained")
    return_axes, loss_axes, value_axes = figure.subplots(1, 3, sharex=True)
    for (variant, seed), run in runs.items():
        print(f"{variant}, seed {seed}: {format_result(run)}")
        episodes = read_columns(run["directory"] / "episodes.csv", "step", "score")
        losses = read_columns(run["directory"] / "losses.csv", "step", "loss", "mean_q")
        episode_counts = np.searchsorted(episodes["step"], losses["step"])
        label, color = TARGET_VARIANTS[variant]
        style = {"color": color, "linewidth": 1.2}
        (line,) = return_axes.plot(compute_moving_average(episodes["score"], 100), **style)
        if seed == SEEDS[0]:
            line.set_label(label)
        loss_axes.semilogy(episode_counts, losses["loss"], **style)
        value_axes.plot(episode_counts, losses["mean_q"], **style)
    for axes, title in zip(figure.axes, ("Episode return, mean of the last 100", "Huber loss", "Mean Q"), strict=True):
        axes.set(title=title, xlabel="Episodes")
        style_axes(axes)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    path = OUTPUT_DIRECTORY / "doom-episodic.png"
    figure.savefig(path)
    print(f"The plot is {path}")


if __name__ == "__main__":
    {"fast": check_fast_recipe, "episodic": compare_target_variants}[sys.argv[1]]()
    exit_if_missed()
