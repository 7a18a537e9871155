"""The parts that a run's plots and a report's figures share."""

import json
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from pocketdqn.config.groups import Config
from pocketdqn.envs.baselines import get_baseline_scores

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#7b3fbf")
BLUE, ORANGE = COLORS[:2]
GREY = "#555555"
DASHES = (":", "--", "-.", (0, (6, 2, 1, 2, 1, 2)))
REFERENCE_FILE = Path(__file__).with_name("reference.json")  # written by benchmarks/reproduce.py


def style_axes(axes: Axes) -> None:
    if axes.get_xlim()[1] > 1000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)


def draw_placeholder(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.6, text, transform=axes.transAxes, ha="center", color=GREY)


def get_baselines(game: str) -> dict[str, float]:
    scores = zip(("random play", "human"), get_baseline_scores(game), strict=True)
    return {name: score for name, score in scores if score is not None}


def draw_baselines(axes: Axes, baselines: dict[str, float], values: np.ndarray) -> None:
    """Draw a labelled line per baseline. One far above `values` gets only its label, or it would flatten them."""
    extent = np.append(values, min(baselines.values(), default=0))
    ceiling = extent.max() + 2 * np.ptp(extent) if len(values) else np.inf
    for index, (name, score) in enumerate(baselines.items()):
        dashes = DASHES[index % len(DASHES)]
        if score <= ceiling:
            axes.axhline(score, color=GREY, linewidth=1, linestyle=dashes, label=f"{name}: {score:,.1f}")
        else:
            axes.plot([], color=GREY, linewidth=1, linestyle=dashes, label=f"{name}: {score:,.1f} (above the plot)")


def compute_moving_average(values: np.ndarray, window: int) -> np.ndarray:
    """Return the mean of each value and up to `window - 1` values before it."""
    sums = np.cumsum(values, dtype=float)
    sums[window:] = sums[window:] - sums[:-window]
    return sums / np.minimum(np.arange(1, len(values) + 1), window)


def get_reference_key(config: Config) -> str:
    return f"{config.task} {config.learner} {config.recipe}"


def read_reference_curves(config: Config, max_step: int) -> list[np.ndarray]:
    """Return [steps, returns] up to `max_step` for each published run of this game, learner and recipe."""
    curves = map(np.array, json.loads(REFERENCE_FILE.read_bytes()).get(get_reference_key(config), []))
    return [curve[:, curve[0] <= max_step] for curve in curves if curve[0, 0] <= max_step]
