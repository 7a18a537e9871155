"""What a run adds to the DQN papers' preprocessing and rewards, for outputs that show its scores."""

from pocketdqn.config.games import GAMES, WAITS_FOR_FIRE
from pocketdqn.config.groups import DQN, LINEAR, Config, format_flag
from pocketdqn.config.recipes import GAME_ROWS


def describe_game_row(config: Config) -> str:
    """Return a line with the values that `config` has from a game's own row of `fast`, or "" if there are none."""
    if config.recipe != "fast" or config.agent not in DQN:
        return ""
    rows = [row for key, row in GAME_ROWS.items() if key[:2] == (config.recipe, config.game)]
    values = config.flatten()
    own_values = {name: value for row in rows for name, value in row.items() if values[name] == value}
    settings = ", ".join(f"{format_flag(name)} {value}" for name, value in own_values.items())
    return settings and f"{config.game} has settings of its own: {settings}.\n"


def describe_additions(config: Config) -> str:
    """Return one sentence with the recipe's name and the additions that `config` enables.

    The baseline is Mnih et al. 2015, or 2013 if all three preprocessing steps that 2015 introduced are off.
    """
    if config.game not in GAMES:
        return f"Recipe {config.recipe}, on a Gymnasium environment."
    observation = config.observation
    reward = config.reward
    is_2013 = not (observation.max_of_two or config.env.noop_starts or reward.life_ends_return)
    paper_frame_skip = 3 if is_2013 and config.game == "SpaceInvaders" else 4
    lacks_player = config.calibration and not any(config.calibration.controlled_axes)
    additions = {
        "tracked ball and paddle features": config.agent in LINEAR,
        "recentered view": observation.follow != "off" and not (observation.follow == "auto" and lacks_player),
        "calibration": observation.calibration_steps,
        "faded background": observation.fade_scenery,
        "last action as input": observation.show_action,
        "fewer actions": observation.actions != "all",
        "cropping": not is_2013 and (observation.crop_top or observation.crop_bottom),
        "background subtraction": observation.background != 0,
        "input gain": observation.input_gain != 1,
        f"frame skip {config.env.frame_skip}": config.env.frame_skip != paper_frame_skip,
        "random frame skip": config.env.frame_skip_spread,
        "sticky actions": config.env.sticky or config.exploration.late_sticky,
        "automatic FIRE": config.env.auto_fire and config.game in WAITS_FOR_FIRE,
        "life penalty": reward.life_penalty,
        "step penalty": reward.step_penalty,
        "unclipped rewards": not reward.clip_rewards,
        "scaled rewards": reward.reward_scale != 1,
        "scaled negative rewards": reward.negative_scale != 1,
    }
    names = ", ".join(name for name, enabled in additions.items() if enabled)
    baseline = f"the {2013 if is_2013 else 2015} paper's preprocessing and rewards"
    if names:
        return f"Recipe {config.recipe}, as run, adds to {baseline}: {names}."
    return f"Recipe {config.recipe}, as run, adds nothing to {baseline}."
