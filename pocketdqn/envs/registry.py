"""From a game's name to its environments."""

import dataclasses
import math
from collections.abc import Callable

import gymnasium as gym

from pocketdqn.config.games import ROMS, SCENARIOS
from pocketdqn.config.groups import DEFAULTS, Config, RewardConfig, format_flag
from pocketdqn.envs.atari import RESTORED_BY_REPLAY, AtariFamily
from pocketdqn.envs.doom import DoomFamily
from pocketdqn.envs.factories import find_factory
from pocketdqn.envs.family import EnvFamily
from pocketdqn.envs.gym_adapter import GymFamily
from pocketdqn.envs.wrappers import StickySchedule
from pocketdqn.errors import InputError

type ObservationWrapper = Callable[[gym.Env, Config], gym.Env]
type RewardWrapper = Callable[[gym.Env, RewardConfig], gym.Env]
IMAGE_SETTINGS = ("crop_top", "crop_bottom", "show_action", "actions")  # their wrappers do not apply to vectors


def get_env_family(game: str) -> EnvFamily:
    if game in ROMS:
        return AtariFamily(game)
    return DoomFamily(game) if game in SCENARIOS else GymFamily(game, find_factory(game))


def make_training_env(
    config: Config,
    wrap_env: ObservationWrapper,
    wrap_rewards: RewardWrapper,
    seed: int,
    family: EnvFamily | None = None,
) -> gym.Env:
    """A worker process is given `family`, since it may be unable to look the game up by name."""
    family = family or get_env_family(config.game)
    # A checkpoint that is restored by replay does not store the power-on state, so that state must be constant.
    env: gym.Env = family.make_env(seed, config.env, config.game not in RESTORED_BY_REPLAY)
    _require_applicable_settings(config, env.observation_space.shape or ())
    late_steps = config.exploration.late_steps
    if late_steps is not None and config.exploration.late_sticky > config.env.sticky and seed % 2 == 0:
        late_config = dataclasses.replace(config.env, sticky=config.exploration.late_sticky)
        env = StickySchedule(env, late_config, delay_steps=math.ceil(late_steps / config.env.envs))
    return wrap_rewards(wrap_env(env, config), config.reward)


def _require_applicable_settings(config: Config, shape: tuple[int, ...]) -> None:
    observation = config.observation
    if len(shape) == 1:
        if changed := [name for name in IMAGE_SETTINGS if getattr(observation, name) != DEFAULTS[name]]:
            raise InputError(f"{format_flag(changed[0])} is only for image observations; remove it for {config.game}.")
    elif observation.crop_top + observation.crop_bottom >= shape[1]:
        raise InputError(f"--crop-top and --crop-bottom remove all {shape[1]} rows of {config.game}; lower them.")
