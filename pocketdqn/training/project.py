"""The user's project: what `main.py` passes to the package, which never imports the five top-level files."""

import dataclasses
import functools
import logging
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pocketdqn.config.custom import declare_custom_settings
from pocketdqn.config.games import GAMES
from pocketdqn.config.groups import DEFAULTS, DQN, SETTINGS, Config, Setting, parse_setting
from pocketdqn.config.resolve import merge_settings, resolve_config, select_agent
from pocketdqn.envs.factories import find_factory, list_factory_sources
from pocketdqn.envs.gym_adapter import GymFamily
from pocketdqn.envs.registry import RewardWrapper
from pocketdqn.runs.code_identity import PACKAGE_DIRECTORY, CodeIdentity, identify_code
from pocketdqn.training.dqn import DQNAlgorithm
from pocketdqn.training.sources import get_inherited_settings, parse_settings, read_initial_model, read_settings_file

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Project:
    main_file: str
    constants: dict[str, str]
    dqn: DQNAlgorithm
    wrap_rewards: RewardWrapper
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    custom_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def settings(self) -> dict[str, Setting]:
        """The package's settings and the project's own."""
        return SETTINGS | declare_custom_settings(self.custom_defaults)

    @property
    def is_installed(self) -> bool:
        return Path(self.main_file).resolve().parent == PACKAGE_DIRECTORY

    @property
    def module(self) -> str:
        return "pocketdqn.main" if self.is_installed else "main"

    @property
    def root(self) -> Path:
        """The directory that `module` is imported from."""
        return PACKAGE_DIRECTORY.parent if self.is_installed else Path(self.main_file).resolve().parent

    def format_command(self, *arguments: str) -> str:
        """Return a command line that works when pasted into the shell that started this process."""
        interpreter = Path(sys.executable)
        name = "pocketdqn" if self.is_installed else "python"
        words = [name]
        if Path(shutil.which(name) or "").parent != interpreter.parent:  # the environment is not activated
            words = [_shorten_path(interpreter), *(["-m", self.module] if self.is_installed else [])]
        if not self.is_installed:
            words.append(_shorten_path(Path(self.main_file).absolute()))
        join: Any = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        return join([*words, *arguments])

    def resolve_config(self, flags: Mapping[str, Any]) -> Config:
        """Apply, in rising precedence: the recipe, an --init-from model, main.py's constants, --config and `flags`."""
        flags = self.merge_settings(flags)
        custom = tuple((name, parse_setting(name, flags.pop(name), self.settings)) for name in self.custom_defaults)
        game = parse_setting("game", (self.constants | flags)["game"])
        is_vector = game not in GAMES and GymFamily(game, find_factory(game)).has_vector_observations()
        config = resolve_config(self.constants, flags, self.dqn.count_parameters, is_vector)
        calibration = None
        if config.init_from and config.observation.calibration_steps:
            source = read_initial_model(config.init_from).config
            calibration = source.calibration if game == source.game else None
        return dataclasses.replace(config, calibration=calibration, custom=custom)

    def get_values(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Return each setting's value in a run with `flags`."""
        return self.resolve_config(flags).flatten()

    def merge_settings(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Return `flags` on top of all that they override but the recipe, less what the agent lacks in those layers."""
        merged = self._merge_user_settings(flags)
        if init_from := parse_setting("init_from", merged.get("init_from")):
            source = read_initial_model(init_from).config
            game = parse_setting("game", (self.constants | merged)["game"])
            if "game" not in merged and game == DEFAULTS["game"]:
                game = source.game
            inherited = get_inherited_settings(source, game)
            merged = {name: inherited[name] for name in inherited if name in self.settings} | merged
        merged = {**self.custom_defaults} | merged
        agent = select_agent(self.constants | merged)
        return {name: merged[name] for name in merged if name in flags or agent in self.settings[name].agents}

    def warn_unused_settings(self, flags: Mapping[str, Any], agents: set[str]) -> None:
        """Name the settings in OVERRIDES and --config that none of `agents` has."""
        names = self._merge_user_settings(flags)
        if unused := [name for name in names if agents.isdisjoint(self.settings[name].agents)]:
            log.warning(f"Ignoring {', '.join(unused)}, which --agent {' or '.join(sorted(agents))} does not have.")

    def _merge_user_settings(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        flags = dict(flags)
        layers = [parse_settings(self.overrides, self.settings, "OVERRIDES")]
        if path := flags.pop("config", None):
            layers.append(read_settings_file(path, self.settings))
        return merge_settings(*layers, flags)

    def identify_code(self, config: Config) -> CodeIdentity:
        objects = [self.dqn.networks.get(config.network)] if config.agent in DQN else []
        if config.game not in GAMES:
            objects += list_factory_sources(config.game)
        return identify_code(Path(self.main_file).resolve().parent, *objects)


def _shorten_path(path: Path) -> str:
    return os.fspath(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
