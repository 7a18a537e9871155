"""Settings from outside the flags: main.py's CUSTOM_SETTINGS, and the names that other libraries use."""

import keyword
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pocketdqn.config import parsers
from pocketdqn.config.groups import AGENTS, GROUPS, SETTINGS, Config, Setting, format_flag
from pocketdqn.errors import InputError, format_nearest

# Commands, lab.train and config.json use these names for other purposes.
RESERVED_NAMES = {"out", "config", "run", "command", "help", "seeds", "ray", "project", "signals", "format", "cores"}
RESERVED_NAMES |= {"precision", "versions", "sources", "earlier_sources", "custom_settings", "games", "networks"}
RESERVED_NAMES |= {"agents", "recipes", "version", "self", "plan_run", "write_report"}
# Each setting, and its names in CleanRL, Stable-Baselines3 and RL Baselines3 Zoo.
PEER_NAMES = {
    "game": ("env", "env_id"),
    "name": ("exp_name",),
    "steps": ("total_timesteps", "n_timesteps"),
    "envs": ("num_envs", "n_envs"),
    "learning_rate": ("lr",),
    "warmup_steps": ("learning_starts",),
    "replay_size": ("buffer_size",),
    "update_every": ("train_frequency", "train_freq"),
    "target_sync_steps": ("target_network_frequency", "target_update_interval"),
    "target_tau": ("tau",),
    "atoms": ("n_atoms", "n_quantiles"),
    "epsilon_end": ("end_e", "exploration_final_eps"),
    "epsilon_steps": ("exploration_fraction",),
    "clip_gradient_norm": ("max_grad_norm",),
}
SETTING_BY_PEER_NAME = {peer_name: name for name, peer_names in PEER_NAMES.items() for peer_name in peer_names}
PARSERS: dict[type, Callable[[str], Any]] = {
    bool: parsers.parse_bool,
    int: parsers.make_int_parser(-(2**63), 2**63),
    float: parsers.make_float_parser(-math.inf, math.inf),
    str: str,
}


def declare_custom_settings(defaults: Mapping[str, Any]) -> dict[str, Setting]:
    """Return a `Setting` for each entry of CUSTOM_SETTINGS. Its default's type selects its parser."""
    if not isinstance(defaults, Mapping):
        raise InputError('CUSTOM_SETTINGS must be a dict, such as {"bonus_scale": 0.0}.')
    for name, default in defaults.items():
        if not re.fullmatch(r"(?!no_)[a-z][a-z0-9_]*", str(name)):
            raise InputError(f"CUSTOM_SETTINGS: {name!r} is not a valid name; use lower case, such as bonus_scale.")
        if name in SETTINGS:
            raise InputError(f"CUSTOM_SETTINGS: {name} is an existing setting; move it to OVERRIDES.")
        if name in RESERVED_NAMES or name in GROUPS or keyword.iskeyword(name) or hasattr(Config, name):
            raise InputError(f"CUSTOM_SETTINGS: the name {name} is reserved; choose another.")
        if type(default) not in PARSERS:
            raise InputError(f"CUSTOM_SETTINGS: {name} is {default!r}; give it a bool, int, float or str default.")
        if isinstance(default, float) and not math.isfinite(default):
            raise InputError(
                f"CUSTOM_SETTINGS: {name} is {default}, which config.json cannot hold; use a finite value."
            )
    return {
        name: Setting("custom", default, False, PARSERS[type(default)], f"a custom {type(default).__name__}", AGENTS)
        for name, default in defaults.items()
    }


def require_known_settings(names: Collection[str], known: Collection[str], source: str) -> None:
    for name in names:
        if name not in known:
            suggestion = SETTING_BY_PEER_NAME.get(name) or format_nearest(str(name), known)
            raise InputError(f"{source}: {name!r} is not a setting; try {suggestion}.")


def suggest_flag(flag: str, known_flags: Collection[str]) -> str:
    name = SETTING_BY_PEER_NAME.get(flag.lstrip("-").replace("-", "_"), "")
    if format_flag(name) in known_flags:
        return f"pocketdqn calls it {format_flag(name)}"
    return f"the nearest are {format_nearest(flag, known_flags)}"
