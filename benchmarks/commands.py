"""Time each command on small and large inputs. Run it on an idle machine, with the kernels already compiled.

python benchmarks/commands.py

Targets: 0.5 s for `games` and `--help`; 5 s from launch to the first step; a set-up of --envs 256 within the time
of 20,000 steps; priorities cost under 10% of the speed, and checkpoints under 3%.
"""

import os
import time
from types import SimpleNamespace

import numpy as np
import psutil
from common import OUTPUT_DIRECTORY, check_target, exit_if_missed, measure_training, time_command, train_run
from recordings import get_default_config, step_with_reset

from pocketdqn.envs.atari import MAX_EPISODE_FRAMES
from pocketdqn.envs.registry import make_training_env
from pocketdqn.evaluation.episode import EnvSpec, EpisodeRecord, EpisodeSpec
from pocketdqn.visualization.video import write_episode_gif
from preprocessing import wrap_env, wrap_rewards


def time_commands() -> None:
    for argument in ("games", "--help"):
        seconds = time_command(argument)
        check_target(f"{argument}: {seconds:.2f} s", seconds <= 0.5)
    run = train_run("short", "--game", "SpaceInvaders", "--steps", 4000, "--evaluation-games", 0)
    print(f"a run of 4,000 steps, without evaluation: {run['total_seconds']:.0f} s")
    for flags in ("--game Pong", "--game Seaquest", "--recipe classic"):
        launch_time = time.time()
        seconds = measure_training(0.1, *flags.split(), "--warmup-steps", 0)["first_step_at"] - launch_time
        check_target(f"launch to first step, {flags}: {seconds:.1f} s", seconds <= 5)
    run_256 = train_run("envs-256", "--envs", 256, "--steps", 20_000, "--evaluation-games", 0)
    setup_seconds = run_256["total_seconds"] - run_256["train_seconds"]
    message = f"--envs 256: {setup_seconds:.0f} s outside {run_256['train_seconds']:.0f} s of training"
    check_target(message, setup_seconds <= run_256["train_seconds"])
    for num_episodes in (1, 30):
        seconds = time_command("evaluate", run["directory"], "--evaluation-games", num_episodes)
        print(f"evaluate, {2 * num_episodes} episodes of SpaceInvaders: {seconds:.0f} s")


def time_longest_video() -> None:
    """Tennis reaches the frame limit when no action serves."""
    path = OUTPUT_DIRECTORY / "long.gif"
    start_time = time.perf_counter()
    initial_bytes = psutil.Process().memory_info().rss
    actions = np.random.default_rng(0).integers(2, 10, MAX_EPISODE_FRAMES // 20, np.uint8).repeat(20)
    with path.open("wb") as file:
        record = EpisodeRecord(EpisodeSpec(0, 0), 0, 0, actions.tobytes(), (), True)
        write_episode_gif(file, SimpleNamespace(env_spec=EnvSpec("Tennis")), record)
    added_bytes = psutil.Process().memory_info().rss - initial_bytes
    print(
        f"video of {MAX_EPISODE_FRAMES:,} frames: {time.perf_counter() - start_time:.0f} s, "
        f"a file of {path.stat().st_size / 1e6:.0f} MB, {added_bytes / 1e6:.0f} MB more memory"
    )


def measure_env_speed(game: str, step_count: int = 5000) -> float:
    env = make_training_env(get_default_config(game), wrap_env, wrap_rewards, seed=0)
    env.reset()
    start_time = time.perf_counter()
    for action in np.random.default_rng(0).integers(env.action_space.n, size=step_count):
        step_with_reset(env, action)
    return step_count / (time.perf_counter() - start_time)


def check_priority_cost() -> None:
    speeds = [
        [measure_training(5, "--game", "Breakout", *flags)["speed"] for flags in ((), ("--prioritized",))]
        for _ in range(2)
    ]
    uniform_speed, prioritized_speed = np.mean(speeds, axis=0)
    message = f"--prioritized on Breakout: {prioritized_speed:.0f} steps/s, uniform {uniform_speed:.0f}"
    check_target(message, prioritized_speed >= 0.9 * uniform_speed)


def check_checkpoint_cost() -> None:
    """The replay holds more unsaved steps than this network takes in one checkpoint period of 60 s."""
    flags = ("--game", "SpaceInvaders", "--network", "dueling", "--warmup-steps", 30_000)
    seconds = measure_training(0.1, *flags)["checkpoint_seconds"]
    check_target(f"checkpoint of 30,000 steps of SpaceInvaders, dueling: {seconds:.2f} s", seconds < 0.03 * 60)


def time_core_counts() -> None:
    cores = sorted(os.sched_getaffinity(0))
    for core_count in sorted({1, 2, len(cores)}):
        os.sched_setaffinity(0, cores[:core_count])
        print(f"default recipe on {core_count} core(s): {measure_training(10)['speed']:.0f} steps/s")


if __name__ == "__main__":
    time_commands()
    time_longest_video()
    print(f"emulation and preprocessing alone, Pong, one core: {measure_env_speed('Pong'):.0f} steps/s")
    check_priority_cost()
    check_checkpoint_cost()
    time_core_counts()
    exit_if_missed()
