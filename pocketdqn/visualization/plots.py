"""rewards.png and loss.png."""

import textwrap
from typing import IO, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pocketdqn.config.additions import describe_additions
from pocketdqn.training.state import TrainingState
from pocketdqn.visualization import curves
from pocketdqn.visualization.curves import BLUE, GREY, ORANGE, compute_moving_average

PROTOCOL_STYLES = {"evaluation": ("*", "-"), "sticky_evaluation": ("X", "--"), "epsilon_evaluation": ("D", ":")}


def plot_rewards(file: IO[bytes], state: TrainingState, summary: dict[str, Any] | None = None) -> None:
    figure, (axes, length_axes) = _make_figure(state, {"Episode return": 3, "Episode length": 1})
    steps = state.episodes.get_column("step")
    window = int(np.clip(len(steps) // 10, 5, 100))
    reference_curves = curves.read_reference_curves(state.config, state.global_step)
    for index, (x, y) in enumerate(reference_curves if state.config.logging.reference_curves else []):
        label = None if index else "published runs, default settings"
        axes.plot(x, compute_moving_average(y, window), color=GREY, alpha=0.35, linewidth=1, label=label)
    for panel, column in ((axes, "score"), (length_axes, "length")):
        values = state.episodes.get_column(column)
        panel.plot(steps, values, ".", color=BLUE, alpha=0.3, ms=5, mew=0, label="training episodes")
        panel.plot(steps, compute_moving_average(values, window), color=BLUE, lw=2, label=f"mean of the last {window}")
    length_axes.set_ylim(bottom=0)
    if not len(steps):
        curves.draw_placeholder(axes, "No episode has finished yet")
    for protocol, (marker, dashes) in PROTOCOL_STYLES.items():
        name = protocol.replace("_", " ")
        if protocol in state.evaluations.columns and state.evaluations.rows:
            points = state.evaluations.get_column("step"), state.evaluations.get_column(protocol)
            axes.plot(*points, dashes, color=ORANGE, marker=".", linewidth=1, label=f"periodic {name}")
        if result := (summary or {}).get(protocol):
            label = f"{name}: {result['mean']:,.1f}"
            if result.get("truncated_episodes"):
                label += f"\n({result['truncated_episodes']} of {len(result['scores'])} truncated)"
            axes.plot(state.global_step, result["mean"], marker, color=ORANGE, ms=10, clip_on=False, label=label)
    plotted_values = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])
    curves.draw_baselines(axes, curves.get_baselines(state.config.task), plotted_values)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, format="png")


def plot_losses(file: IO[bytes], state: TrainingState) -> None:
    """Plot each column of losses.csv in its own panel."""
    losses = state.losses
    loss_name = state.config.flatten()["loss"] or "squared"
    value_name = "Mean return" if state.config.agent == "reinforce" else "Mean Q of the actions taken"
    labels = [f"{loss_name.title()} loss", value_name, *losses.columns[3:]]
    figure, panels = _make_figure(state, dict.fromkeys(labels, 1))
    for axes, column in zip(panels, losses.columns[1:], strict=True):
        style = {"color": ORANGE if column == "loss" else BLUE, "marker": "." if len(losses.rows) < 30 else ""}
        axes.plot(losses.get_column("step"), losses.get_column(column), **style)  # type: ignore[arg-type]
    panels[0].set_ylim(bottom=0)
    if not losses.rows:
        curves.draw_placeholder(panels[0], "No loss has been logged yet")
    figure.savefig(file, format="png")


def _make_figure(state: TrainingState, heights: dict[str, int]) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(7.5, max(5.4, 1.8 * len(heights))), dpi=120, layout="constrained")
    panels = list(figure.subplots(len(heights), sharex=True, height_ratios=list(heights.values())))
    for axes, label in zip(panels, heights, strict=True):
        axes.set(ylabel=label, xlim=(0, max(state.global_step, 1) * 1.02))
        curves.style_axes(axes)
    figure.suptitle(state.config.title, parse_math=False)
    panels[0].set_title(textwrap.fill(describe_additions(state.config), 116), fontsize=8, color=GREY)
    panels[-1].set_xlabel("Training steps")
    return figure, panels
