"""The front end for Python and notebooks. `main.lab` is the instance to use."""

import dataclasses
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from pocketdqn import api
from pocketdqn.config.custom import require_known_settings
from pocketdqn.config.groups import parse_setting
from pocketdqn.envs.factories import register_factory
from pocketdqn.errors import InputError
from pocketdqn.evaluation.policy import Policy
from pocketdqn.evaluation.policy_env import PolicyEnv
from pocketdqn.runs.code_identity import TOP_LEVEL_MODULES
from pocketdqn.runs.directory import RunDirectory
from pocketdqn.runs.model import read_model
from pocketdqn.storage.csv_reader import read_columns, read_metrics
from pocketdqn.storage.files import read_json
from pocketdqn.system.signals import StopSignals
from pocketdqn.training.project import Project

type PathLike = str | os.PathLike[str]


def _expand_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _stamp_modules() -> dict[str, tuple[object, int]]:
    """Return each imported top-level module's spec, which a reload replaces, and its file's modification time."""
    specs: Any = {name: getattr(sys.modules.get(name), "__spec__", None) for name in TOP_LEVEL_MODULES}
    return {name: (spec, os.stat(spec.origin).st_mtime_ns) for name, spec in specs.items() if spec}


@dataclasses.dataclass(frozen=True)
class Lab:
    get_project: Callable[[], Project]
    loaded_modules: dict[str, tuple[object, int]] = dataclasses.field(default_factory=_stamp_modules)

    def train(self, out: PathLike | None = None, **settings: Any) -> SavedRun:
        """Train and evaluate an agent. Any flag is a keyword: `game="Breakout", n_step=3, double=False`."""
        project = self.get_project()
        require_known_settings(settings, [*project.settings, "config"], "lab.train")
        if callable(settings.get("game")):
            settings["game"] = register_factory(settings["game"])
        if settings.get("config"):
            settings["config"] = _expand_path(settings["config"])
        if settings.get("init_from"):
            settings["init_from"] = os.fspath(settings["init_from"])
        for name, (spec, mtime) in _stamp_modules().items():
            loaded_spec, loaded_mtime = self.loaded_modules.get(name, (None, 0))
            if spec is loaded_spec and mtime != loaded_mtime:  # the run would record code that it did not execute
                raise InputError(f"{name}.py was edited after it was imported; restart Python or the notebook kernel.")
        with StopSignals().install() as signals:
            return self.load(api.train(project, signals, _expand_path(out) if out else None, **settings))

    def load(self, run: PathLike, game: Callable[[], gym.Env] | None = None) -> SavedRun:
        """Open a run directory or a lone model file. `game` supplies a function that the run cannot import."""
        path = _expand_path(run)
        if path.suffix == ".pt" and not (path.name == "model.pt" and path.with_name("config.json").exists()):
            config = read_model(path).config
        else:
            path = RunDirectory.from_path(path).path
            config = RunDirectory(path).read_config()
        if game:
            register_factory(game, config.game)
        values = config.add_custom_defaults(self.get_project().custom_defaults).flatten()
        return SavedRun(path, types.SimpleNamespace(**values), self.get_project)

    def report(self, *runs: PathLike, out: PathLike | None = None) -> Path:
        """Compare runs, or directories that hold them. Return the page's path."""
        if not runs:
            raise InputError("Give at least one run to report on.")
        with StopSignals().install():
            return api.report(self.get_project(), list(map(_expand_path, runs)), _expand_path(out) if out else None)


@dataclasses.dataclass(frozen=True)
class SavedRun:
    path: Path
    settings: Any = dataclasses.field(repr=False)
    get_project: Callable[[], Project] = dataclasses.field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def summary(self) -> dict[str, Any]:
        return read_json(self._get_file("summary.json"))

    @property
    def episodes(self) -> dict[str, np.ndarray]:
        return read_columns(self._get_file("episodes.csv"), "step", "seconds", "score", "length", "epsilon")

    @property
    def losses(self) -> dict[str, np.ndarray]:
        """The columns of losses.csv, including any metrics that the update returns."""
        return read_metrics(self._get_file("losses.csv"))

    def _get_file(self, name: str) -> Path:
        if self.path.is_file():
            raise InputError(f"{self.path} is a model without its run directory, so it has no {name}.")
        return self.path / name

    def make_env(self, sticky: float = 0.0, render_mode: str | None = None) -> gym.Env:
        """Return an environment with this agent's observations and actions, and raw rewards."""
        policy = self.player()
        sticky = policy.config.replace(sticky=sticky).env.sticky  # raises unless it is valid for this game
        if render_mode == "human":
            return gym.wrappers.HumanRendering(PolicyEnv(policy, sticky, "rgb_array"))
        return PolicyEnv(policy, sticky, render_mode)

    def evaluate(self, games: int | None = None, seed: int | None = None) -> dict[str, Any]:
        """Evaluate the model again on `games` episodes. Return each protocol's result, as in `summary`."""
        values = {"evaluation_games": games, "seed": seed}
        flags = {name: parse_setting(name, value) for name, value in values.items() if value is not None}
        with StopSignals().install():
            return api.evaluate(self.get_project(), self.path, **flags)

    def player(self) -> Policy:
        with StopSignals().install():
            return api.load_policy(self.get_project(), self.path)

    def plot(self, kind: str = "rewards") -> Image.Image:
        """Return the plot of the `rewards`, the `loss`, or a linear agent's `policy`. A notebook displays it."""
        available = sorted(path.stem for path in self.path.glob("*.png"))
        if kind.lower() not in available:
            raise InputError(f"{self.path} has no plot of {kind!r}; it has {', '.join(available) or 'none yet'}.")
        with Image.open(self.path / f"{kind.lower()}.png") as image:
            return image.copy()
