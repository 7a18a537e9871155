"""Run directories with synthetic scores, for testing and benchmarking reports."""

import dataclasses
import functools
import hashlib
import io
from pathlib import Path

import numpy as np

import main
from pocketdqn.config.groups import EnvConfig
from pocketdqn.config.resolve import resolve_config
from pocketdqn.envs.atari import AtariFamily, AtariRenderer
from pocketdqn.runs.code_identity import CodeIdentity, identify_code
from pocketdqn.runs.directory import RunDirectory
from pocketdqn.runs.metrics import MetricsTable
from pocketdqn.storage.files import read_json, write_json
from pocketdqn.visualization.video import replay_actions, write_gif

CONSTANTS = {"game": "Breakout", "network": "original", "recipe": "fast", "steps": 100_000}
TRAIN_SECONDS = 123.4


@functools.cache
def make_gif(frame_count):
    file = io.BytesIO()
    renderer = AtariRenderer("Pong", 0, EnvConfig(), randomize_start=False)
    screens = replay_actions(renderer, bytes(frame_count), AtariFamily.frames_per_gif_image)
    write_gif(file, screens, renderer.palette, AtariFamily.frames_per_gif_image / renderer.frames_per_second, zoom=2)
    return file.getvalue()


@functools.cache
def get_code_identity():
    return identify_code(Path(main.__file__).parent)


def count_no_parameters(_network):
    """Stub for `count_parameters` that accepts any name, and selects the recipes' rows for small networks."""
    return 0


def create_synthetic_run(path, score, sticky=None, episodes=40, frames=90, custom=(), **flags):
    """Write a finished run without a model or a source/ directory.

    `sticky` is its sticky evaluation's mean, `frames` its GIF's length, and `custom` its custom settings.
    """
    config = resolve_config(CONSTANTS, flags, count_no_parameters)
    config = dataclasses.replace(config, custom=tuple(dict(custom).items()))
    directory = RunDirectory(Path(path))
    directory.path.mkdir(parents=True)
    directory.write_config(config, get_code_identity())
    rng = np.random.default_rng(config.seed)
    episode_table = MetricsTable("step", "seconds", "score", "length", "epsilon")
    loss_table = MetricsTable("step", "loss", "mean_q")
    for fraction in np.linspace(0, 1, episodes + 1)[1:]:
        step = int(fraction * config.budget.steps)
        seconds = round(fraction * TRAIN_SECONDS, 2)
        episode_return = round(score * fraction + rng.normal())
        episode_table.add_row(step=step, seconds=seconds, score=episode_return, length=500, epsilon=0.01)
        loss_table.add_row(step=step, loss=0.01 / (1 + 5 * fraction), mean_q=fraction)
    episode_table.write_csv(directory.path / "episodes.csv")
    loss_table.write_csv(directory.path / "losses.csv")
    (directory.path / "evaluation.gif").write_bytes(make_gif(frames))
    means = {"evaluation": score, "sticky_evaluation": score if sticky is None else sticky}
    results = {protocol: {"mean": mean, "scores": [mean - 1, mean, mean + 1]} for protocol, mean in means.items()}
    write_json(directory.summary_path, {"steps": config.budget.steps, "train_seconds": TRAIN_SECONDS} | results)
    return directory.path


def record_source(run_directory, text, file_name="agent.py"):
    """Record `text` as the run's version of `file_name`, in source/ and in config.json."""
    digests = get_code_identity().digests | {file_name: hashlib.sha256(text.encode()).hexdigest()}
    RunDirectory(run_directory).record_code(CodeIdentity({file_name: text}, digests), step=0)


def update_summary(run_directory, **evaluations):
    """Replace entire evaluations in summary.json, by protocol."""
    path = run_directory / "summary.json"
    write_json(path, read_json(path) | evaluations)


def make_evaluation(scores, truncated_count=0, idle_indices=()):
    truncation = {"truncated_episodes": truncated_count, "idle_episodes": list(idle_indices)}
    return {"mean": float(np.mean(scores)), "scores": scores} | truncation


def create_synthetic_seeds(root, scores, **flags):
    """Create one run per score, with seeds counting from 0."""
    name = "-".join(map(str, flags.values())).replace("/", "")
    return [
        create_synthetic_run(Path(root, f"{name}-{seed}"), score, seed=seed, **flags)
        for seed, score in enumerate(scores)
    ]
