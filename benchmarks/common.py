"""Shared helpers that run the command line and check results against targets. Importing adds ROOT to sys.path."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, str(ROOT / "main.py")]
OUTPUT_DIRECTORY = ROOT / "results" / "benchmarks" / time.strftime("%Y%m%d-%H%M%S")
REFERENCE_DIRECTORY = ROOT / "results" / "reference"
sys.path.insert(0, str(ROOT))
missed_targets: list[str] = []


def time_command(*arguments: object) -> float:
    """Run `python main.py` with `arguments`, and return its duration in seconds."""
    start_time = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def read_summary(run_directory: Path) -> dict[str, Any]:
    return json.loads((run_directory / "summary.json").read_bytes())


def train_run(name: str, *flags: object) -> dict[str, Any]:
    """Return a new run's summary, with its `directory` and the command's `total_seconds`."""
    directory = OUTPUT_DIRECTORY / name
    seconds = time_command(*flags, "--out", directory)
    return read_summary(directory) | {"directory": directory, "total_seconds": seconds}


def get_mean_scores(summary: dict[str, Any]) -> tuple[float, float]:
    """Return the means of the evaluation and the sticky evaluation."""
    return summary["evaluation"]["mean"], summary["sticky_evaluation"]["mean"]


def check_target(message: str, is_met: bool) -> None:
    if not is_met:
        missed_targets.append(message)
        message += "  MISSED"
    print(message, flush=True)


def exit_if_missed() -> None:
    if missed_targets:
        sys.exit(f"Missed targets: {len(missed_targets)}")


def run_script(name: str, *arguments: object, root: Path = ROOT) -> Any:
    """Run a benchmark script of the checkout `root` in a subprocess, and return its output parsed as JSON."""
    command = [sys.executable, root / "benchmarks" / name, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return json.loads(process.stdout)


def measure_training(seconds: float, *flags: object, recordings: Path | str = "-") -> dict[str, float]:
    """Return the measurements of throughput.py."""
    return run_script("throughput.py", seconds, recordings, *flags)
