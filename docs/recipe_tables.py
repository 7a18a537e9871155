"""Regenerate settings.md and the tables in recipes.md from the code: `python -m docs.recipe_tables`."""

import inspect
from pathlib import Path
from typing import Any

from docs.markdown_tables import DOCS_DIRECTORY, format_table, replace_tables, write_pages
from pocketdqn.config import recipes
from pocketdqn.config.groups import (
    AGENTS,
    ATARI_ONLY,
    DEFAULTS,
    DQN,
    MEASURED_SETTINGS,
    SETTINGS,
    format_flag,
    list_settings,
)
from pocketdqn.config.parsers import parse_bool

GROUP_TITLES = {
    "": "Run",
    "budget": "Budget",
    "exploration": "Exploration",
    "layers": "Output layers",
    "replay": "Replay",
    "update": "Update",
    "optimization": "Optimizer",
    "linear": "Linear agents",
    "env": "Environments",
    "reward": "Rewards",
    "observation": "Observations and actions",
    "evaluation": "Evaluation",
    "logging": "Logging",
}
SETTINGS_INTRODUCTION = """# Settings

Each setting is a flag. With underscores, it is also a key of `OVERRIDES`, of a `--config` file and of `config.json`,
and a keyword of `lab.train`. A switch is turned off with `--no-`, as in `--no-double`.
[Usage](usage.md#settings) gives the precedence.

The base value holds unless a [recipe](recipes.md) replaces it, as the default recipe often does; `--help` shows the
values that a command would use. `python -m docs.recipe_tables` generates this page from `pocketdqn/config/groups.py`.
"""


def format_value(name: str, value: Any) -> str:
    match value:
        case None:
            return "measured" if name in MEASURED_SETTINGS else "-"
        case bool():
            return "on" if value else "off"
        case float():
            return f"{value:.3g}"
        case int():
            return f"{value:,}"
    return value


def format_setting_row(name: str) -> list[str]:
    setting = SETTINGS[name]
    default = "fast" if name == "recipe" else setting.default  # main.py selects it
    limits = inspect.getclosurevars(setting.parse).nonlocals
    values = "on or off" if setting.parse is parse_bool else ""
    if "low" in limits:
        values = f"{limits['low']:,} to {limits['high']:,}"
    scope = [] if setting.agents == AGENTS else [f"`{agent}`" for agent in setting.agents]
    if name in ATARI_ONLY:
        scope.append("Atari")
    return [f"`{format_flag(name)}`", setting.help, values, format_value(name, default), ", ".join(scope)]


def render_settings_page() -> str:
    page = SETTINGS_INTRODUCTION
    for group in dict.fromkeys(setting.group for setting in SETTINGS.values()):
        rows = [format_setting_row(name) for name in SETTINGS if SETTINGS[name].group == group]
        page += f"\n## {GROUP_TITLES[group]}\n\n{format_table(['Flag', 'Meaning', 'Range', 'Base', 'Only for'], rows)}"
    return page


def format_recipe_table(recipes_by_title: dict[str, dict[str, Any]]) -> str:
    """Return a column per recipe, and a row per setting that any changes. An empty cell is one that its agent lacks."""
    columns = [DEFAULTS | recipe for recipe in recipes_by_title.values()]
    rows = []
    for name in SETTINGS:
        cells = [
            format_value(name, values[name]) if name in list_settings(values["agent"]) else "" for values in columns
        ]
        if set(cells) - {"", format_value(name, DEFAULTS[name])}:
            rows.append([f"`{format_flag(name)}`", *cells])
    return format_table(["Setting", *recipes_by_title], rows)


def format_overrides(values: dict[str, Any]) -> str:
    return ", ".join(f"`{format_flag(name)}` {format_value(name, value)}" for name, value in values.items())


def format_game_table() -> str:
    entries = [("fast", "any Atari game but Pong", 0, recipes.FAST_ATARI)]
    entries += [(*key, values) for key, values in recipes.GAME_ROWS.items()]
    for min_parameters, learning_rate in recipes.LARGE_NETWORK_LEARNING_RATES.items():
        entries.append(("fast", "any Atari game", min_parameters, {"learning_rate": learning_rate}))
    entries.append(("fast", "any with vector observations", 0, recipes.FAST_VECTORS))
    rows = [
        [f"`{recipe}`", game, f"from {size:,} parameters" if size else "any", format_overrides(values)]
        for recipe, game, size, values in sorted(entries, key=lambda entry: entry[0] != "fast")
    ]
    return format_table(["Recipe", "Game", "Network", "Differs in"], rows)


def render_pages() -> dict[Path, str]:
    dqn_recipes = {
        f"`{name}`": recipe for name, recipe in recipes.RECIPES.items() if (DEFAULTS | recipe)["agent"] in DQN
    }
    linear_recipes = {f"`fast`, `{agent}`": recipe for agent, recipe in recipes.FAST_LINEAR_AGENTS.items()}
    linear_recipes["`linear-classic`"] = recipes.RECIPES["linear-classic"]
    tables = {
        "settings": format_recipe_table(dqn_recipes),
        "linear": format_recipe_table(linear_recipes),
        "games": format_game_table(),
    }
    recipes_path = DOCS_DIRECTORY / "recipes.md"
    return {recipes_path: replace_tables(recipes_path, tables), DOCS_DIRECTORY / "settings.md": render_settings_page()}


if __name__ == "__main__":
    write_pages(render_pages())
