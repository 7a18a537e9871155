"""Combine a recipe, main.py's constants and the user's flags into a `Config`."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pocketdqn.config import groups, recipes
from pocketdqn.config.games import GAMES, ROMS, get_implied_settings
from pocketdqn.config.groups import DEFAULTS, LINEAR, SETTINGS, Config, format_flag, list_settings, parse_setting
from pocketdqn.errors import InputError

ALTERNATIVES = (groups.BUDGETS, groups.UPDATE_PERIODS, groups.TARGET_PERIODS)
# For a flag that the selected agent lacks, the flag with the same role.
COUNTERPARTS = {"learning_rate": "alpha", "alpha": "learning_rate", "epsilon_end": "epsilon", "epsilon": "epsilon_end"}


def select_agent(choices: Mapping[str, Any]) -> str:
    recipe = recipes.RECIPES[parse_setting("recipe", choices["recipe"])]
    return parse_setting("agent", choices.get("agent") or (DEFAULTS | recipe)["agent"])


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Return the union of `layers`. A later one replaces an earlier one's value, in whichever unit that is."""
    merged: dict[str, Any] = {}
    for layer in layers:
        superseded = [name for names in ALTERNATIVES if any(map(layer.get, names)) for name in names]
        merged = {name: value for name, value in merged.items() if name not in superseded} | dict(layer)
    return merged


def resolve_config(
    constants: Mapping[str, Any],
    flags: Mapping[str, Any],
    count_parameters: Callable[[str], int],
    is_vector: bool = False,
) -> Config:
    """`flags` override `constants`, which override the recipe. `count_parameters` gives a named network's size."""
    choices = {**constants, **flags}
    agent = select_agent(choices)
    if unused := [name for name in flags if name not in list_settings(agent)]:
        counterpart = COUNTERPARTS.get(unused[0], "")
        hint = f"{agent} takes {format_flag(counterpart)}" if counterpart in list_settings(agent) else "remove it"
        agents = " or ".join(SETTINGS[unused[0]].agents)
        raise InputError(f"{format_flag(unused[0])} is only for --agent {agents}; {hint}.")
    chosen = {name: parse_setting(name, value) for name, value in choices.items()} | {"agent": agent}
    if "network" not in flags and chosen["network"] == DEFAULTS["network"]:
        chosen["network"] = "mlp" if is_vector else recipes.PAPER_NETWORKS.get(chosen["recipe"], chosen["network"])
    implied = get_implied_settings(str(choices["game"]))
    if "frame_skip" in chosen:
        implied.pop("frame_skip_spread", None)
    values = _get_recipe_values(chosen, count_parameters)
    if is_vector and chosen["recipe"] == "fast":
        values |= recipes.FAST_VECTORS
    _drop_superseded_values(values, implied | chosen)
    return Config.from_flat(values | implied | chosen)


def _get_recipe_values(chosen: Mapping[str, Any], count_parameters: Callable[[str], int]) -> dict[str, Any]:
    if chosen["recipe"] == "fast" and chosen["agent"] in LINEAR:
        values = DEFAULTS | recipes.FAST_LINEAR_AGENTS[chosen["agent"]]
        for name in ("alpha", "baseline_alpha"):  # each tiling adds its own step
            values[name] *= values["tilings"] / chosen.get("tilings", values["tilings"])
        return values
    values = DEFAULTS | recipes.RECIPES[chosen["recipe"]]
    if (chosen["agent"] in LINEAR) != (values["agent"] in LINEAR):
        hint = "fast or linear-classic" if chosen["agent"] in LINEAR else "another recipe, or a linear --agent"
        raise InputError(f"The recipe {chosen['recipe']} is not for --agent {chosen['agent']}; use {hint}.")
    if chosen["game"] not in ROMS:
        values |= {name: type(values[name])() for name in groups.ATARI_ONLY}  # False, 0 or None
    if chosen["game"] not in GAMES:
        values |= recipes.GYMNASIUM
        if chosen.get("head", values["head"]) == "categorical":
            values["reward_scale"] = recipes.CATEGORICAL_REWARD_SCALE
    is_general = chosen["recipe"] == "fast" and ("fast", chosen["game"], 0) not in recipes.GAME_ROWS
    if is_general and chosen["game"] in ROMS:
        values |= recipes.FAST_ATARI
    if reward_scale := recipes.REWARD_SCALES.get(chosen["game"]):
        values |= {"clip_rewards": False, "reward_scale": reward_scale}
    for (recipe, game, min_parameters), row in recipes.GAME_ROWS.items():
        is_match = (recipe, game) == (chosen["recipe"], chosen["game"])
        if is_match and (not min_parameters or count_parameters(chosen["network"]) >= min_parameters):
            values |= row
    if chosen["recipe"] == "fast" and chosen["game"] in ROMS:
        parameter_count = count_parameters(chosen["network"])
        for min_parameters, learning_rate in recipes.LARGE_NETWORK_LEARNING_RATES.items():
            if parameter_count >= min_parameters:
                values["learning_rate"] = learning_rate
    return values


def _drop_superseded_values(values: dict[str, Any], chosen: Mapping[str, Any]) -> None:
    """Reset, in place, the recipe's values that would contradict the user's choices."""
    for alternatives in ALTERNATIVES:
        if any(chosen.get(name) for name in alternatives):
            values |= dict.fromkeys(alternatives)
    if chosen.get("target_tau", 1) < 1 and not any(map(chosen.get, groups.TARGET_PERIODS)):  # one per update
        values |= zip(groups.TARGET_PERIODS, map({**values, **chosen}.get, groups.UPDATE_PERIODS), strict=True)
    if "sticky" in chosen:
        values["late_sticky"] = 0.0
    if "epsilon_end" in chosen or "epsilon_steps" in chosen:
        values["late_epsilon"] = None
    if chosen.get("follow") in ("sideways", "both"):
        values["follow_grey"] = None  # measured by the calibration
    for name in chosen.keys() & {"n_step", "gamma"}:
        values[f"final_{name}"] = None
    if chosen.get("paper_frames"):
        values |= recipes.PAPER_FRAMES
        if chosen["recipe"] == "fast":  # nips2013 has its own paper's value
            values["max_of_two"] = chosen["game"] in ROMS
    if (chosen.get("steps") or math.inf) < recipes.MIN_CALIBRATED_BUDGET and chosen.get("follow") != "auto":
        values["calibration_steps"] = 0
    lacks_calibration = values["follow"] == "auto" and not chosen.get("calibration_steps", values["calibration_steps"])
    if chosen.get("fade_scenery") == 0 or lacks_calibration:
        values["follow"] = "off"
    if not chosen.get("target_network", values["target_network"]):
        values |= dict.fromkeys(groups.TARGET_PERIODS) | {"double": False}


def get_config_notices(config: Config, typed_game: str) -> Iterator[str]:
    late_steps = config.exploration.late_steps
    if late_steps and config.budget.steps and config.budget.steps <= late_steps:
        yield f"The run ends before --late-steps ({late_steps:,}), so the late settings have no effect."
    if get_implied_settings(typed_game):
        env = config.env
        min_skip = f"{env.frame_skip - env.frame_skip_spread} to " if env.frame_skip_spread else ""
        yield (
            f"{typed_game} is {config.game} with {min_skip}{env.frame_skip} frames per step (skipped once), "
            f"and sticky actions of {env.sticky:g} in training."
        )
