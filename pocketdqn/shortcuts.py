"""Answer `games` and `--help` without main.py's imports, which take seconds. This module must not import torch."""

import ast
import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pocketdqn import arguments
from pocketdqn.config.custom import declare_custom_settings
from pocketdqn.config.games import GAMES, parse_game
from pocketdqn.config.groups import SETTINGS, Setting
from pocketdqn.config.resolve import resolve_config
from pocketdqn.errors import InputError

CONSTANT_NAMES = ("GAME", "NETWORK_TYPE", "RECIPE", "OVERRIDES", "CUSTOM_SETTINGS")


@dataclasses.dataclass
class StaticProject:
    """The part of a `Project` that main.py's literal constants determine."""

    is_installed: bool
    settings: dict[str, Setting]
    values: dict[str, Any]

    def get_values(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        return self.values


def run_shortcut(main_file: Path, command_line: list[str]) -> None:
    """Print the answer and exit, or return if `command_line` needs the whole program."""
    if command_line == ["games"]:
        sys.exit(arguments.run_guarded(lambda _: arguments.print_games()))
    match command_line:
        case ["-h" | "--help" | "--version"]:
            pass
        case [command, "-h" | "--help"] if command in arguments.COMMANDS:
            pass
        case _:
            return
    if project := read_static_project(main_file):
        sys.exit(arguments.run_guarded(lambda _: arguments.parse_arguments(project, command_line)))


def read_static_project(main_file: Path) -> StaticProject | None:
    """Return None if only running `main_file` gives its settings."""
    tree = ast.parse(main_file.read_bytes())
    names = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]
    if any(names.count(name) != 2 for name in CONSTANT_NAMES):  # one assignment and one use, so nothing modifies it
        return None
    assigned = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}
    try:
        game, network, recipe, overrides, custom = (ast.literal_eval(assigned[name]) for name in CONSTANT_NAMES)
        if overrides != {} or parse_game(str(game)) not in GAMES:
            return None
        settings = SETTINGS | declare_custom_settings(custom)
        constants = {"game": game, "network": network, "recipe": recipe}
        values = resolve_config(constants, {}, count_parameters=lambda _: 0).flatten()
        large_values = resolve_config(constants, {}, count_parameters=lambda _: sys.maxsize).flatten()
    except KeyError, ValueError, InputError:
        return None
    for name, value in values.items():  # the network's size is unknown until it is built
        if value != large_values[name]:
            values[name] = f"{value} to {large_values[name]}, by the network's size"
    return StaticProject(main_file.parent == Path(__file__).parent, settings, values | custom)
