"""Redraw the README's GIF and chart from the published runs: `python -m docs.readme_images`."""

import contextlib
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from docs.markdown_tables import DOCS_DIRECTORY
from docs.result_tables import REFERENCE_DIRECTORY, list_held_out_groups
from main import lab
from pocketdqn.config.groups import STICKY_PROBABILITY
from pocketdqn.report.aggregates import make_comparisons
from pocketdqn.report.figures import resample_series
from pocketdqn.report.groups import normalize_scores
from pocketdqn.report.statistics import compute_iqm
from pocketdqn.visualization.curves import BLUE, GREY, style_axes

GIF_GAMES = ("pong", "breakout", "boxing", "freeway", "alien")
SKIPPED_STEPS = 150  # at the start of the episode
GIF_STEPS = 300
STEP_MILLISECONDS = 70  # 4 frames at 60 Hz, in the GIF format's unit of 10 ms


def record_screens(run_directory: Path) -> list[np.ndarray]:
    """Return part of the first episode of the run's sticky evaluation."""
    run = lab.load(run_directory)
    player = run.player()
    screens = []
    with contextlib.closing(run.make_env(sticky=STICKY_PROBABILITY, render_mode="rgb_array")) as env:
        observation, _ = env.reset()
        for _ in range(SKIPPED_STEPS + GIF_STEPS):
            observation, *_ = env.step(player.predict(observation))
            screens.append(env.render())
    return screens[SKIPPED_STEPS:]


def write_agents_gif(path: Path) -> None:
    recordings = [record_screens(REFERENCE_DIRECTORY / f"fast/{game}-original-fast-seed0") for game in GIF_GAMES]
    first, *rest = (Image.fromarray(np.hstack(screens)) for screens in zip(*recordings, strict=True))
    first.save(path, save_all=True, append_images=rest, duration=STEP_MILLISECONDS, loop=0)


def write_time_chart(path: Path) -> None:
    groups = list_held_out_groups()
    measured, *published = make_comparisons(groups)[1].aggregates
    runs = [group.runs[0] for group in groups]
    minutes = np.mean([run.minutes for run in runs])
    series = [
        (run.episodes["step"] / run.steps, normalize_scores(run.config.game, run.episodes["score"])) for run in runs
    ]
    budget_fractions, scores = resample_series(series)
    figure = Figure(figsize=(8, 4), dpi=110, layout="constrained")
    axes = figure.add_subplot()
    axes.plot(minutes * budget_fractions, compute_iqm(scores.T[:, None]), color=BLUE, linewidth=2)
    axes.plot(minutes, measured.iqm.mean, "o", color=BLUE)
    labels = {f"pocketdqn, {round(measured.steps, -3):,.0f} steps: final agent, sticky": (measured.iqm.mean, BLUE)}
    for agent in published:
        axes.axhline(agent.iqm.mean, color=GREY, linewidth=1, linestyle=":")
        labels[", ".join(filter(None, [agent.agent, f"{agent.steps:,.0f} steps", agent.time_per_game]))] = (
            agent.iqm.mean,
            GREY,
        )
    for label, (iqm, color) in labels.items():
        position = (0.1, iqm) if color == GREY else (minutes, iqm)
        axes.annotate(
            f"{label} ({iqm:.2f})",
            position,
            (0, 5),
            textcoords="offset points",
            color=color,
            fontsize=9,
            ha="left" if color == GREY else "right",
        )
    axes.set(
        xlabel="Minutes of training per game, on one CPU core",
        ylabel="Human-normalised IQM",
        xlim=(0, None),
        ylim=(0, 1.12 * max(iqm for iqm, _ in labels.values())),
    )
    axes.set_title(
        f"{measured.games} games not used in tuning. The curve has pocketdqn's training returns", fontsize=11
    )
    style_axes(axes)
    figure.savefig(path)


if __name__ == "__main__":
    write_agents_gif(DOCS_DIRECTORY / "agents.gif")
    write_time_chart(DOCS_DIRECTORY / "score-by-time.png")
