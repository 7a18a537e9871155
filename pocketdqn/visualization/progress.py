"""Progress output: a live line in a terminal, and a periodic plain line elsewhere."""

import datetime
import json
import math
import os
import time
from collections import deque
from typing import Any, Self

import numpy as np
import rich.progress
from rich.console import Console

from pocketdqn.training.state import RECENT_EPISODES, Callback, Timer, TrainingState
from pocketdqn.visualization.curves import get_baselines

JSON_PROGRESS_VARIABLE = "POCKETDQN_JSON_PROGRESS"  # if set, training also prints {"progress_fraction": x} lines
PLAIN_LINE_SECONDS = 10
REFRESH_SECONDS = 0.5
SPEED_WINDOW = 40  # the displayed speed is measured over this many refreshes


def make_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class ProgressDisplay:
    def __init__(self) -> None:
        self.console = make_console()
        columns = rich.progress.BarColumn(bar_width=None), rich.progress.TextColumn("{task.description}")
        self._bar = rich.progress.Progress(
            *columns, console=self.console, auto_refresh=False, transient=True, disable=not self.console.is_interactive
        )
        self._task = self._bar.add_task("starting", total=1)
        self._display_time = -math.inf

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    def show(self, text: str, fraction: float, force: bool = False) -> None:
        if self.console.is_interactive:
            self._bar.update(self._task, completed=fraction, description=text, refresh=True)
        elif force or time.monotonic() - self._display_time >= PLAIN_LINE_SECONDS:
            self.console.print(text)
        else:
            return
        self._display_time = time.monotonic()

    def show_evaluation(self, finished_count: int, total_count: int, step_count: int) -> None:
        if time.monotonic() - self._display_time > REFRESH_SECONDS:
            text = f"evaluating: {finished_count} of {total_count} episodes, {step_count:,} steps"
            self.show(text, finished_count / total_count)


class ProgressCallback(Callback):
    def __init__(self, display: ProgressDisplay) -> None:
        self.display = display
        self._timer = Timer(REFRESH_SECONDS)
        self._history: deque[tuple[float, int, float]] = deque(maxlen=SPEED_WINDOW)
        self._is_learning = False
        self._has_printed_estimate = False

    def on_round_end(self, state: TrainingState) -> None:
        if self._history and not state.is_finished and not self._timer.poll():
            return
        if not self._is_learning and state.global_step >= state.learning_starts:
            self._is_learning = True
            self._history.clear()  # the warm-up's speed does not predict the rest
        fraction = min(state.progress_fraction, 1)
        self._history.append((state.train_seconds, state.global_step, fraction))
        seconds, steps, gained_fraction = np.subtract(self._history[-1], self._history[0])
        speed = f"{steps / seconds:,.0f}" if seconds else "-"
        eta = "- left" if self._is_learning else "warming up"
        if self._is_learning and gained_fraction > 0:
            remaining = datetime.timedelta(seconds=round((1 - fraction) * seconds / gained_fraction))
            eta = f"{remaining} left"
            if seconds > 5 and not self._has_printed_estimate:
                self._has_printed_estimate = True
                self.display.console.print(f"Expected time: {remaining} more of training.")
        returns = state.episodes.get_column("score", last=RECENT_EPISODES)
        mean_return = f"{returns.mean():,.1f}" if len(returns) else "-"
        text = f"step {state.global_step:,} ({fraction:.0%})  {speed} steps/s  {eta}  return {mean_return}"
        self.display.show(f"{text}  epsilon {state.epsilon:.2f}", fraction, force=state.is_finished)
        if JSON_PROGRESS_VARIABLE in os.environ:
            print(json.dumps({"progress_fraction": fraction}), flush=True)


def format_scores(game: str, summary: dict[str, Any]) -> str:
    lines = [f"{game}, mean episode return:"]
    for protocol, result in summary.items():
        returns = result["scores"]
        details = f"n = {len(returns)}, from {min(returns):,.10g} to {max(returns):,.10g}"
        if result.get("truncated_episodes"):
            details += f", {result['truncated_episodes']} truncated at the time limit"
        if "distinct_games" in result:
            details += f", {result['distinct_games']} distinct"
        elif result["standard_error"] is not None:
            details += f", +/- {result['standard_error']:,.1f} (standard error)"
        lines.append(f"  {protocol.replace('_', ' '):18} {result['mean']:9,.1f}  {details}")
    return "\n".join(lines + [f"  {name:18} {score:9,.1f}" for name, score in get_baselines(game).items()])
