"""policy.png: a linear agent's greedy action for each position of the ball relative to the paddle."""

from typing import IO

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from pocketdqn.evaluation.policy import Policy
from pocketdqn.linear.tracking import State
from pocketdqn.visualization.curves import BLUE, ORANGE

OFFSETS = np.arange(-63.5, 64)
DISTANCES = np.arange(1, 128, 2.0)
LATERAL_SPEED = 1.5  # pixels per frame
APPROACH_SPEED = 2.0
# The paddle's negative and positive direction on the screen, each with its joystick action.
DIRECTIONS = {"Breakout": {"left": "LEFT", "right": "RIGHT"}, "Pong": {"up": "RIGHT", "down": "LEFT"}}
COLORS = (BLUE, "#dddddd", ORANGE, "white")  # by category: negative move, no move, positive move, unvisited


def plot_policy(file: IO[bytes], policy: Policy) -> None:
    (negative, negative_action), (positive, positive_action) = DIRECTIONS[policy.config.game].items()
    categories = np.array([1 - (negative_action in name) + (positive_action in name) for name in policy.action_names])
    speeds = {f"Incoming ball, moving {negative}": -LATERAL_SPEED, f"Incoming ball, moving {positive}": LATERAL_SPEED}
    speeds = speeds if policy.config.linear.velocity else {"Any ball velocity": 0.0}
    figure = Figure(figsize=(7.5, 4.4), dpi=120, layout="constrained")
    panels = figure.subplots(1, len(speeds), sharey=True, squeeze=False)[0]
    for axes, (title, speed) in zip(panels, speeds.items(), strict=True):
        rows = []
        for distance in DISTANCES:
            values = policy.values(np.array([State(offset, distance, speed, APPROACH_SPEED, 0) for offset in OFFSETS]))
            rows.append(np.where(np.ptp(values, axis=1) > 0, categories[values.argmax(axis=1)], 3))
        axes.pcolormesh(OFFSETS, DISTANCES, rows, cmap=ListedColormap(COLORS), vmin=0, vmax=3)
        axes.plot([-8, 8], [0, 0], color="black", linewidth=6, clip_on=False, solid_capstyle="butt")  # the paddle
        axes.set(title=title, xlabel=f"Ball offset in pixels ({positive} is +)")
    panels[0].set_ylabel("Ball distance in pixels")
    labels = (f"move {negative}", "no-op", f"move {positive}", "unvisited")
    patches = [Patch(facecolor=color, edgecolor="grey") for color in COLORS]
    figure.legend(patches, labels, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(policy.config.title)
    figure.savefig(file, format="png")
