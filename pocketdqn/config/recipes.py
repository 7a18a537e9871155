"""Recipes: named sets of values that replace the defaults in groups.py."""

from typing import Any

from pocketdqn.config.games import SCENARIOS

# The defaults, a common laptop reproduction: Nature's settings with Double DQN, uncentered RMSProp and fewer steps.
CLASSIC: dict[str, Any] = {}

FAST = CLASSIC | {
    "steps": 300_000,
    "envs": 16,
    "warmup_steps": 3_000,
    "epsilon_end": 0.01,
    "epsilon_steps": 20_000,
    "update_every": 8,
    "n_step": 5,
    "target_sync_steps": 4_000,
    "learning_rate": 7e-4,
    "ramp_updates": 200,
    "anneal_share": 0.5,
    "rmsprop_debiased": True,
    "average_updates": 1_000,
    "background": None,  # measured by the preflight probe
    "input_gain": 4.0,
}

NATURE_2015 = CLASSIC | {
    "steps": 50_000_000,
    "epsilon_steps": 1_000_000,
    "replay_size": 1_000_000,
    "auto_fire": False,
    "double": False,
    "rmsprop_decay": 0.95,
    "rmsprop_epsilon": 0.01 / 32**2,  # the paper's 0.01 applies to a summed loss, and ours is a batch mean
    "rmsprop_centered": True,
    "evaluation_epsilon": 0.05,
}

NIPS_2013 = NATURE_2015 | {
    "steps": 10_000_000,
    "warmup_steps": 0,
    "update_every": 1,
    "target_network": False,
    "loss": "squared",
    "learning_rate": 2e-4,
    "rmsprop_decay": 0.99,
    "rmsprop_epsilon": 1e-6,
    "rmsprop_centered": False,
    "noop_starts": False,
    "max_of_two": False,
    "life_ends_return": False,
}

RAINBOW = CLASSIC | {
    "steps": 50_000_000,
    "warmup_steps": 20_000,
    "epsilon_end": 0.0,
    "epsilon_steps": 1,
    "head": "categorical",
    "noisy": True,
    "replay_size": 1_000_000,
    "prioritized": True,
    "priority_exponent": 0.5,
    "n_step": 3,
    "target_sync_steps": 8_000,
    "clip_gradient_norm": 10.0,
    "optimizer": "adam",
    "learning_rate": 6.25e-5,
    "auto_fire": False,
}

# Data-efficient Rainbow. Its replay holds the whole run.
DER = RAINBOW | {
    "steps": 100_000,
    "envs": 8,
    "warmup_steps": 1_600,
    "noise_scale": 0.1,
    "replay_size": 100_000,
    "n_step": 20,
    "update_every": 1,
    "target_sync_steps": 2_000,
    "learning_rate": 1e-4,
}

# A common course exercise: one large update after each episode.
DOOM_EPISODIC = FAST | {
    "steps": None,
    "episodes": 3_000,
    "envs": 8,
    "warmup_steps": 1_000,
    "epsilon_steps": 30_000,
    "batch_size": 256,
    "update_every": None,
    "update_every_episodes": 1,
    "n_step": 1,
    "double": False,
    "target_sync_steps": None,
    "target_sync_episodes": 10,
    "ramp_updates": 0,
    "anneal_share": 0.0,
    "average_updates": 0,
}

# The textbook linear agent for Breakout.
LINEAR_CLASSIC = CLASSIC | {
    "agent": "tiles",
    "steps": None,
    "episodes": 2_500,
    "envs": 16,
    "warmup_steps": 0,
    "gamma": 1.0,
    "frame_skip_spread": 2,
    "life_ends_return": False,
}

LINEAR_FAST = LINEAR_CLASSIC | {
    "steps": 300_000,
    "episodes": None,
    "gamma": 0.95,
    "anneal_share": 0.5,
    "alpha": 0.01,
    "epsilon": 0.01,
    "trace_decay": 0.8,
    "baseline": True,
    "baseline_alpha": 0.002,
    "frame_skip_spread": 0,
    "life_penalty": 1.0,
    "life_ends_return": True,
}
# Each linear agent has its own `fast` recipe.
FAST_LINEAR_AGENTS = {
    "tiles": LINEAR_FAST,
    "rbf": LINEAR_FAST | {"agent": "rbf", "alpha": 0.5, "offset_width": 8.0},
    "reinforce": LINEAR_FAST | {"agent": "reinforce", "alpha": 0.02, "life_penalty": 5.0},
}

RECIPES = {
    "fast": FAST,
    "classic": CLASSIC,
    "nips2013": NIPS_2013,
    "nature2015": NATURE_2015,
    "rainbow": RAINBOW,
    "der": DER,
    "doom-episodic": DOOM_EPISODIC,
    "linear-classic": LINEAR_CLASSIC,
}

PLAYFIELD = {"crop_top": 34, "crop_bottom": 16}  # the 160 x 160 square below the score

# Larger batches share more repeated patches, so each transition costs less.
LARGE_BATCHES = {"envs": 32, "batch_size": 64, "update_every": 16, "target_sync_steps": 1_000}

# `fast` on every Atari game but Pong. benchmarks/search.py measures the effects.
FAST_ATARI = LARGE_BATCHES | {
    "steps": 400_000,
    "calibration_steps": 3_000,
    "fade_scenery": 0.9,
    "follow": "auto",
    "show_action": True,
    "input_gain": None,  # measured by the calibration
    "explore_repeat": 30,
    "late_steps": 100_000,  # deterministic episodes teach fastest; sticky actions then make the policy robust
    "late_sticky": 0.25,
    "n_step": 10,
    "final_n_step": 4,
    "gamma": 0.96,
    "final_gamma": 0.98,
    "life_penalty": 1.0,
    "recency": 2.0,
    "learning_rate": 6e-4,
}
MIN_CALIBRATED_BUDGET = 10_000  # in steps; a shorter run keeps its steps for learning

# What --paper-frames restores.
PAPER_FRAMES = {
    "calibration_steps": 0,
    "fade_scenery": 0.0,
    "follow": "off",
    "show_action": False,
    "crop_top": 0,
    "crop_bottom": 0,
    "actions": "all",
}

# Pong has these in place of FAST_ATARI, with which its agents return every ball and never score. recency replays the
# rare winning shot soon, and negative_scale offsets its risk. late_epsilon exposes rallies that a policy always loses.
FAST_PONG = LARGE_BATCHES | {
    "steps": 340_000,
    "late_steps": 100_000,
    "late_epsilon": 0.001,
    "late_sticky": 0.25,
    "recency": 3.0,
    "n_step": 8,
    "gamma": 0.98,
    "error_sharing": 0.5,
    "negative_scale": 0.4,
    "input_gain": 8.0,
}

# `fast` on every Atari game: the learning rate from each parameter count. It is about proportional to count^-0.5.
LARGE_NETWORK_LEARNING_RATES = {1_000_000: 4e-4, 2_500_000: 3e-4}

# Gymnasium environments, in every recipe: their steps are not frames, and their rewards are not game scores.
GYMNASIUM = {"frame_skip": 1, "clip_rewards": False}

CATEGORICAL_REWARD_SCALE = 0.1  # there, so that a reward of 1 per step fits a categorical head's atoms

# `fast` for vector observations.
FAST_VECTORS = {
    "steps": 120_000,
    "envs": 16,
    "warmup_steps": 2_000,
    "epsilon_steps": 20_000,
    "explore_repeat": 50,
    "batch_size": 128,
    "update_every": 16,
    "target_sync_steps": 200,
    "error_sharing": 0.5,
    "learning_rate": 2e-3,
    "average_updates": 200,
    "reward_scale": 0.1,
    "background": 0,
    "input_gain": 1.0,
}

# (recipe, game, minimum parameter count of the network): values that replace the recipe's, applied in this order.
GAME_ROWS: dict[tuple[str, str, int], dict[str, Any]] = {
    ("classic", "Pong", 0): PLAYFIELD | {"steps": 1_500_000},
    ("classic", "Breakout", 0): PLAYFIELD,
    ("classic", "Boxing", 0): PLAYFIELD,
    ("fast", "Pong", 0): PLAYFIELD | FAST_PONG,
    ("fast", "Pong", 1_000_000): {"input_gain": 16.0},
    ("fast", "DoomBasic", 0): {"steps": 40_000, "evaluation_games": 100},
    ("nips2013", "Pong", 0): PLAYFIELD,
    ("nips2013", "Breakout", 0): PLAYFIELD,
    ("nips2013", "SpaceInvaders", 0): {"frame_skip": 3},  # at 4, the blinking lasers are never in a frame
    ("doom-episodic", "DoomBasic", 0): {"evaluation_games": 100},
}
# A paper's recipe takes the paper's network, unless a flag or a changed NETWORK_TYPE selects another.
PAPER_NETWORKS = {"nips2013": "original", "nature2015": "standard", "rainbow": "dueling", "der": "der"}

# In every recipe, Doom's rewards are scaled to about 1: their sign would not separate a missed shot from waiting.
REWARD_SCALES = dict.fromkeys(SCENARIOS, 0.01)
REWARD_SCALES |= dict.fromkeys(("DoomDefendTheCenter", "DoomDefendTheLine", "DoomMyWayHome", "DoomPredictPosition"), 1)
