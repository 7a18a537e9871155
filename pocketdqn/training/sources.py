"""Read the settings in OVERRIDES and in the files that --config and --init-from name, and the latter's weights."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from pocketdqn.config.custom import RESERVED_NAMES, require_known_settings
from pocketdqn.config.groups import DQN, SETTINGS, Config, Setting, list_settings, parse_setting
from pocketdqn.errors import InputError
from pocketdqn.runs.directory import read_config_file
from pocketdqn.runs.model import ModelFile, find_model_path, read_model
from pocketdqn.storage.files import read_json
from pocketdqn.storage.migrations import FORMAT

# A model's weights are only meaningful with these settings, in addition to those of the observation group.
MODEL_SETTINGS = (
    *("game", "frame_skip", "frame_skip_spread", "mode", "difficulty"),
    *("velocity", "tilings", "offset_width", "distance_width", "speed_width"),
)


def parse_settings(values: Mapping[str, Any], settings: Mapping[str, Setting], source: str) -> dict[str, Any]:
    """Validate `values`, naming `source` in any error. A game stays as typed, since an id implies other settings."""
    if not isinstance(values, Mapping):
        raise InputError(f'{source} must be a dict, such as {{"learning_rate": 1e-3}}.')
    for name, value in values.items():
        if isinstance(value, dict):
            raise InputError(f"{source}: [{name}] is a table; put every setting at the top level.")
    require_known_settings(values, settings, source)
    parsed = {}
    for name, value in values.items():
        if isinstance(value, list | tuple) and name != "actions":
            raise InputError(f"{source}: {name} takes one value; to try several, give them to `study` as a flag.")
        try:
            parsed[name] = parse_setting(name, value, settings)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
    return parsed | {name: values[name] for name in values if name == "game"}


def read_settings_file(path: Path, settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Return the settings in a TOML file, a run's config.json or a run directory."""
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"--config {path} does not exist.")
    if path.suffix.lower() == ".json":
        return _read_run_settings(path, settings)
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        hint = 'write lines such as `game = "Pong"`, `steps = "250k"` and `double = false`'
        raise InputError(f"--config {path} is not valid TOML in UTF-8: {error}; {hint}.") from None
    return parse_settings({key.replace("-", "_"): value for key, value in values.items()}, settings, str(path))


def _read_run_settings(path: Path, settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Omit the device, which is this machine's, and custom settings that are no longer declared."""
    values = (config := read_config_file(path)).flatten()
    if (stored := read_json(path))["format"] == FORMAT:  # a key that the user added to a copy
        require_known_settings(sorted(stored.keys() - RESERVED_NAMES - values.keys()), settings, str(path))
    names = [name for name in settings if config.agent in settings[name].agents and name != "device"]
    return {name: (stored | values)[name] for name in names if name in stored | values}


def read_initial_model(init_from: str) -> ModelFile:
    try:
        return read_model(find_model_path(Path(init_from)))
    except InputError as error:
        raise InputError(f"--init-from: {error}") from None


def get_inherited_settings(source: Config, game: str) -> dict[str, Any]:
    """Return the settings that a run on `game` takes from the model that it starts from."""
    names = ["agent", "network", *(name for name in SETTINGS if SETTINGS[name].group == "layers")]
    if game == source.game:
        names += [name for name in SETTINGS if SETTINGS[name].group == "observation" or name in MODEL_SETTINGS]
    values = {name: source.flatten()[name] for name in names if name in list_settings(source.agent)}
    if game == source.game and source.agent in DQN:
        values["epsilon_steps"] = 1  # a trained agent needs no initial exploration
    return values | dict(source.custom)


def select_initial_weights(source: ModelFile, config: Config, initial: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the stored tensors that fit `initial`: all, or with another game or other actions, most of the values."""
    shapes = {name: tensor.shape for name, tensor in initial.items()}
    weights = {name: tensor for name, tensor in source.weights.items() if tensor.shape == shapes.get(name)}
    if skipped := [name for name in [*initial, *source.weights] if name not in weights]:
        stored = source.config
        has_same_actions = stored.game == config.game and stored.observation.actions == config.observation.actions
        value_count = sum(tensor.numel() for tensor in initial.values())
        if has_same_actions or 2 * sum(tensor.numel() for tensor in weights.values()) < value_count:
            raise InputError(
                f"--init-from: {skipped[0]} of `{stored.learner}` on {stored.game} does not fit "
                f"`{config.learner}` on {config.game}; use the stored network, --head, --noisy and input shape."
            )
    return weights
