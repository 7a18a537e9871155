"""Learning curves: a line for each group's mean over seeds, and a band from their minimum to their maximum."""

import io
import itertools
import textwrap
import warnings
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pocketdqn.visualization.curves import COLORS, DASHES, GREY, draw_baselines, draw_placeholder, style_axes

POINT_COUNT = 60  # per curve
VALUES_PER_BIN = 10
PLOT_HEIGHT = 3.5  # inches, without the legend and the notes
# SVG text stays text instead of outlines, which is smaller and faster. The salt makes the ids reproducible.
SVG_PARAMETERS: Any = {"svg.fonttype": "none", "svg.hashsalt": "pocketdqn"}
METADATA_BY_FORMAT = {"png": None, "svg": {"Date": None}}

type Series = list[tuple[np.ndarray, np.ndarray]]  # (x, y) per seed


class Chart(NamedTuple):
    title: str
    x_label: str
    y_label: str
    series: dict[str, Series]  # by group label
    baselines: dict[str, float]
    notes: tuple[str, ...] = ()  # printed below the legend
    allow_log_scale: bool = False
    resample: bool = True  # if not, all seeds must have the same x


def resample_series(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid over the x range that all seeds cover, and their binned means on it, of shape (seeds, points)."""
    series = [(x, y) for x, y in series if len(x)]
    if not series:
        return np.empty(0), np.empty((1, 0))
    end = min(x.max() for x, _ in series)
    grid = np.linspace(min(end, max(x.min() for x, _ in series)), end, POINT_COUNT)
    resampled = []
    for x, y in series:
        bin_width = 1.000001 * max(x.max(), 1e-9) / np.clip(len(x) // VALUES_PER_BIN, 10, POINT_COUNT)
        _, bins, counts = np.unique(x // bin_width, return_inverse=True, return_counts=True)
        resampled.append(np.interp(grid, np.bincount(bins, x) / counts, np.bincount(bins, y) / counts))
    return grid, np.array(resampled)


def _wrap_text(text: str, width: int, **options: Any) -> str:
    """Wrap `text`, replacing the control characters that XML does not allow."""
    return textwrap.fill("".join(char if char.isprintable() else " " for char in text), width, **options)


def _draw_axes(axes: Axes, chart: Chart) -> None:
    values = np.empty(0)
    styles = itertools.cycle(itertools.product(("-", *DASHES), COLORS))
    for (label, series), (dashes, color) in zip(chart.series.items(), styles, strict=False):
        if not series:  # skipped after taking its style, so that a group has the same color in every chart
            continue
        x, y = resample_series(series) if chart.resample else (series[0][0], np.array([y for _, y in series]))
        marker = "o" if len(x) and x[0] == x[-1] else ""
        axes.plot(x, y.mean(axis=0), color=color, linestyle=dashes, linewidth=2, marker=marker, label=label)
        axes.fill_between(x, y.min(axis=0), y.max(axis=0), color=color, alpha=0.18, linewidth=0)
        values = np.append(values, y)
    draw_baselines(axes, chart.baselines, values)
    if not len(values):
        draw_placeholder(axes, "No data has been logged yet")
    elif chart.allow_log_scale and values.max() > 30 * values.min() > 0:
        axes.set_yscale("log")
    axes.set(xlabel=chart.x_label, xlim=(0, None))
    axes.set_ylabel(_wrap_text(chart.y_label, 36, max_lines=1, placeholder="…"), parse_math=False)
    title = _wrap_text(chart.title, 46, max_lines=2, placeholder="…")
    axes.set_title(title, y=1, fontsize=8 if "\n" in title else 12, parse_math=False)
    style_axes(axes)


def render_chart(chart: Chart) -> dict[str, bytes]:
    """Return `chart` as PNG and SVG, by file extension."""
    images = {}
    # The font may lack a glyph of a user-defined name, which raises a warning.
    with warnings.catch_warnings(action="ignore"), matplotlib.rc_context(SVG_PARAMETERS):
        figure = _make_figure(chart)
        for extension, metadata in METADATA_BY_FORMAT.items():
            buffer = io.BytesIO()
            figure.savefig(buffer, format=extension, metadata=metadata)
            images[extension] = buffer.getvalue()
    return images


def _make_figure(chart: Chart) -> Figure:
    """Lay out the figure manually, because matplotlib's layout engines draw it twice."""
    figure = Figure(figsize=(5.2, PLOT_HEIGHT), dpi=130)
    axes = figure.add_subplot()
    _draw_axes(axes, chart)
    labels = [_wrap_text(str(line.get_label()), 64) for line in axes.lines]
    column_count = 2 if max(map(len, labels), default=0) < 33 else 1
    legend = figure.legend(axes.lines, labels, loc="lower center", ncols=column_count, frameon=False, fontsize=9)
    for text in legend.texts:
        text.set_parse_math(False)
    note_text = "\n".join(_wrap_text(note, 96, subsequent_indent="    ") for note in chart.notes)
    notes = figure.text(0.03, 0.01, note_text, va="bottom", fontsize=7, color=GREY, parse_math=False)
    notes_height = notes.get_window_extent().height / figure.dpi
    footer_height = notes_height + legend.get_window_extent().height / figure.dpi + 0.1
    height = PLOT_HEIGHT + footer_height
    figure.set_figheight(height)
    axes.set_position((0.15, (footer_height + 0.55) / height, 0.82, (PLOT_HEIGHT - 0.9) / height))
    legend.set_bbox_to_anchor((0.5, 0.01 + notes_height / height))
    return figure
