"""Print the games that wait for FIRE, for WAITS_FOR_FIRE in config/games.py. Takes about three minutes.

python benchmarks/auto_fire.py [GAME ...]

An event is a reward, a lost life or the end of the episode. A game waits for FIRE if, at its start or after the first
lost life, random play without FIRE causes no event, while the same play after one FIRE press always causes one.
"""

import sys

import common  # noqa: F401 (adds the project to sys.path)
import numpy as np
from ale_py import Action, ALEInterface, ALEState

from pocketdqn.config.games import ATARI_GAMES
from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.atari import SERVE_FRAMES, load_emulator

HORIZON_FRAMES = 3000
FRAMES_PER_ACTION = 20
NOOP_FRAMES = 15
TRIAL_COUNT = 3


def sample_actions(actions: list[Action], seed: int) -> list[Action]:
    """Return one action per frame for HORIZON_FRAMES."""
    indices = np.random.default_rng(seed).integers(len(actions), size=HORIZON_FRAMES // FRAMES_PER_ACTION)
    return [actions[index] for index in indices.repeat(FRAMES_PER_ACTION)]


def causes_event(emulator: ALEInterface, state: ALEState, first_action: Action, seed: int) -> bool:
    emulator.restoreState(state)
    lives = emulator.lives()
    movement_actions = [action for action in emulator.getMinimalActionSet() if "FIRE" not in action.name]
    actions = [first_action] * SERVE_FRAMES + sample_actions(movement_actions, seed)
    return any(emulator.act(action) or emulator.lives() != lives or emulator.game_over() for action in actions)


def waits_for_fire(game: str) -> bool:
    emulator = load_emulator(game, 0, EnvConfig())
    if Action.FIRE not in emulator.getMinimalActionSet():
        return False
    for _ in range(NOOP_FRAMES):
        emulator.act(Action.NOOP)
    states = [emulator.cloneState()]
    lives = emulator.lives()
    if lives > 1:
        for action in sample_actions(emulator.getMinimalActionSet(), seed=0):
            emulator.act(action)
            if emulator.lives() < lives:
                states.append(emulator.cloneState())
                break
    return any(
        not any(causes_event(emulator, state, Action.NOOP, seed) for seed in range(TRIAL_COUNT))
        and all(causes_event(emulator, state, Action.FIRE, seed) for seed in range(TRIAL_COUNT))
        for state in states
    )


if __name__ == "__main__":
    print(*filter(waits_for_fire, sys.argv[1:] or ATARI_GAMES))
