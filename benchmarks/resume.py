"""Check that runs resume exactly. Nothing is timed.

python benchmarks/resume.py kills   # SIGKILL at 100 random times, up to ten per run
python benchmarks/resume.py games   # the games whose emulator state does not restore exactly
"""

import contextlib
import io
import multiprocessing
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
from common import OUTPUT_DIRECTORY, check_target, exit_if_missed
from recordings import step_with_reset

import main
from pocketdqn.config.games import ATARI_GAMES
from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.atari import AtariEnv
from pocketdqn.runs.model import read_model
from pocketdqn.storage.files import PARTIAL_SUFFIX
from pocketdqn.storage.state import get_state, set_state

# Checkpoints are frequent enough for kills to interrupt them, and the replay is small enough to wrap around.
FLAGS = (
    *("--game", "Breakout", "--envs", 4, "--steps", 5000, "--warmup-steps", 400, "--replay-size", 2000),
    *("--sticky", 0.25, "--target-sync-steps", 500, "--checkpoint-seconds", 0.2, "--evaluation-games", 1),
)
KILL_COUNT = 100
KILLS_PER_RUN = 10
FORKSERVER = multiprocessing.get_context("forkserver")  # preloads torch, so that no kill occurs during its import
PROCESS_LOCK = threading.Lock()  # starting a process reaps finished ones, which must not race with a join


def read_outputs(run_directory: Path) -> tuple:
    """Return the weights, the episode rows without their `seconds`, and the other deterministic files."""
    weights = [tensor.numpy().tobytes() for tensor in read_model(run_directory / "model.pt").weights.values()]
    rows = [line.split(",") for line in (run_directory / "episodes.csv").read_text().splitlines()]
    files = [(run_directory / name).read_bytes() for name in ("losses.csv", "evaluation_moves.json", "evaluation.gif")]
    return weights, [row[:1] + row[2:] for row in rows], files


def run_without_output(arguments: tuple) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        sys.exit(main.main([str(argument) for argument in arguments]))


def run_with_timeout(timeout: float | None, *arguments: object) -> bool:
    """Run a command line in a new process, and kill it after `timeout` seconds. Return whether it was killed."""
    process = FORKSERVER.Process(target=run_without_output, args=(arguments,))
    with PROCESS_LOCK:
        process.start()
    wait([process.sentinel], timeout)
    with PROCESS_LOCK:
        if process.is_alive():
            process.kill()
        process.join()
    assert process.exitcode in (0, -signal.SIGKILL), arguments
    return process.exitcode != 0


def get_kill_phase(run_directory: Path) -> str:
    if any(run_directory.rglob(f"*{PARTIAL_SUFFIX}")):
        return "during a write"
    if any(run_directory.glob("checkpoints/step-*.pt")):
        return "between writes"
    return "before any checkpoint"


def train_with_kills(run_index: int, run_seconds: float) -> tuple[Path, list[str]]:
    """Kill and resume a run until it finishes. Return its directory and the phase of each kill."""
    directory = OUTPUT_DIRECTORY / f"killed-{run_index}"
    rng = np.random.default_rng(run_index)
    phases = []
    while not (directory / "summary.json").exists():
        arguments = (*FLAGS, "--out", directory)
        if (directory / "config.json").exists():
            arguments = ("resume", directory)
        timeout = rng.uniform(0, run_seconds / 2) if len(phases) < KILLS_PER_RUN else None
        if run_with_timeout(timeout, *arguments):
            phases.append(get_kill_phase(directory))
    return directory, phases


def check_kills() -> None:
    FORKSERVER.set_forkserver_preload(["main", "matplotlib.backends.backend_agg"])
    run_with_timeout(None, "games")  # starts the fork server
    start_time = time.perf_counter()
    run_with_timeout(None, *FLAGS, "--out", OUTPUT_DIRECTORY / "reference")
    run_seconds = time.perf_counter() - start_time
    expected = read_outputs(OUTPUT_DIRECTORY / "reference")
    exact_count = 0
    run_count = 0
    phases = []
    with ThreadPoolExecutor(2) as pool:
        while len(phases) < KILL_COUNT:  # a run can finish in fewer than KILLS_PER_RUN kills
            for directory, run_phases in pool.map(train_with_kills, (run_count, run_count + 1), [run_seconds] * 2):
                if read_outputs(directory) == expected:
                    exact_count += len(run_phases)
                phases += run_phases
            run_count += 2
    phase_counts = ", ".join(f"{phases.count(phase)} {phase}" for phase in sorted(set(phases)))
    message = f"{exact_count} of {len(phases)} kills, in {run_count} runs, resumed exactly ({phase_counts})"
    check_target(message, exact_count == len(phases))


def is_restored_exactly(game: str) -> bool:
    env = AtariEnv(game, 0, EnvConfig())
    restored_env = AtariEnv(game, 1, EnvConfig())
    rng = np.random.default_rng(0)
    env.reset()
    for _ in range(40):
        restored_env.reset()  # a resumed run also resets its environments before restoring them
        set_state(restored_env, get_state(env))
        for action in rng.integers(env.action_space.n, size=50):
            if not np.array_equal(step_with_reset(env, action), step_with_reset(restored_env, action)):
                return False
            if env.episode_return != restored_env.episode_return:
                return False
    return True


if __name__ == "__main__":
    if sys.argv[1:] == ["games"]:
        print("Not exact:", ", ".join(game for game in ATARI_GAMES if not is_restored_exactly(game)))
    else:
        check_kills()
    exit_if_missed()
