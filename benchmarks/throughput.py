"""Measure pocketdqn's steps per second after the warm-up, through its command line and training loop.

python benchmarks/throughput.py SECONDS RECORDINGS|- [training flags]

With RECORDINGS (see speed.py), the environments replay recorded actions from random offsets, so that a short run
covers the screens of full episodes. Prints JSON: first_step_at (Unix time), speed, megabytes,
expected_megabytes and checkpoint_seconds.
"""

import contextlib
import dataclasses
import functools
import json
import sys
import tempfile
import time
from unittest import mock

import common  # noqa: F401 (adds the project to sys.path)
import numpy as np
from recordings import wrap_playback_env

import main
from pocketdqn import api, cli
from pocketdqn.training.callbacks import CheckpointCallback
from pocketdqn.training.state import TrainingState

UNTIMED_STEPS = 100  # after the warm-up, before the measurement starts


class MeasurementComplete(Exception):
    """Ends the run before its budget."""


def measure_run(seconds: float, recordings: str, flags: list[str]) -> dict[str, float]:
    result: dict[str, float] = {}

    class TimingCallback(CheckpointCallback):
        start_time: float | None = None
        start_step = 0

        def on_round_end(self, state: TrainingState) -> None:
            result.setdefault("first_step_at", time.time())
            now = time.perf_counter()
            if self.start_time is None:
                if state.global_step >= state.learning_starts + UNTIMED_STEPS:
                    self.start_time = now
                    self.start_step = state.global_step
            elif now - self.start_time >= seconds:
                result["speed"] = (state.global_step - self.start_step) / (now - self.start_time)
                result["megabytes"] = state.peak_memory_mb
                result["expected_megabytes"] = self.plan.expected_bytes / 1e6
                self.save(state)
                result["checkpoint_seconds"] = time.perf_counter() - now
                raise MeasurementComplete
            super().on_round_end(state)

    project = main.get_project()
    if recordings != "-":
        wrap_env = functools.partial(wrap_playback_env, np.load(recordings))
        project = dataclasses.replace(project, dqn=dataclasses.replace(project.dqn, wrap_env=wrap_env))
    with (
        tempfile.TemporaryDirectory() as run_directory,
        contextlib.redirect_stdout(sys.stderr),
        mock.patch.object(api, "CheckpointCallback", TimingCallback),
        contextlib.suppress(MeasurementComplete),
    ):
        status = cli.run_command(project, ["--device", "cpu", "--steps", "1e7", *flags, "--out", run_directory])
        sys.exit(f"The run ended with status {status} before {seconds:g} s were measured.")
    return result


if __name__ == "__main__":
    print(json.dumps(measure_run(float(sys.argv[1]), sys.argv[2], sys.argv[3:])))
