"""Estimates a run's duration on one core, from a few timed steps and updates."""

import dataclasses
import math

from pocketdqn.config.groups import MAX_STEPS, Config
from pocketdqn.envs.calibration import calibrate_game
from pocketdqn.envs.registry import get_env_family
from pocketdqn.evaluation.protocols import get_protocols
from pocketdqn.training.preflight import RunPlan

STARTUP_SECONDS = 8
BRIEF_CALIBRATION_STEPS = 100
OVERHEAD_FACTOR = 1.3  # for logging and saving, and for frames that become denser as the agent improves


def shorten_calibration(config: Config) -> Config:
    """Return `config` with a brief calibration, which is enough to plan a run unless it must find the player."""
    if config.calibration or not config.observation.calibration_steps or config.observation.follow_grey is None:
        return config
    calibration = calibrate_game(config.game, BRIEF_CALIBRATION_STEPS, config.env.get_evaluation_config())
    return dataclasses.replace(config, calibration=calibration)


def estimate_run_seconds(plan: RunPlan) -> float:
    config = plan.config
    plan.algorithm.warm_up(config, plan.probe)
    action_seconds, update_seconds = plan.algorithm.measure_seconds(config, plan.probe)
    step_seconds = OVERHEAD_FACTOR * plan.probe.step_seconds + action_seconds
    episode_length = get_env_family(config.game).typical_episode_length
    update_periods = (config.update.update_every, (config.update.update_every_episodes or 0) * episode_length)
    steps = min(config.budget.steps or MAX_STEPS, (config.budget.episodes or math.inf) * episode_length)
    num_updates = sum(max(0, steps - config.exploration.warmup_steps) / period for period in update_periods if period)
    train_seconds = steps * step_seconds + OVERHEAD_FACTOR * num_updates * update_seconds
    protocol_count = len(get_protocols(config.game, config.evaluation.evaluation_epsilon))
    evaluation_seconds = protocol_count * config.evaluation.evaluation_games * episode_length * step_seconds
    return STARTUP_SECONDS + min(train_seconds, 60 * (config.budget.minutes or math.inf)) + evaluation_seconds


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(10, round(seconds, -1)):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"
