"""The `play` command: keyboard input under the agents' evaluation protocols."""

import logging
import re
import secrets
from pathlib import Path

import numpy as np
from PIL import Image

from pocketdqn.config.games import GAMES, SCENARIOS
from pocketdqn.config.groups import STICKY_PROBABILITY
from pocketdqn.errors import InputError
from pocketdqn.evaluation.episode import EnvSpec, EpisodeSpec, EvaluationEpisode
from pocketdqn.evaluation.protocols import get_protocols
from pocketdqn.interactive.dashboard import BACKGROUND_COLOR, MUTED_COLOR, draw_screen, draw_text
from pocketdqn.interactive.window import Window
from pocketdqn.runs.directory import RESULTS_DIRECTORY, RunDirectory, make_slug
from pocketdqn.runs.human_scores import HUMAN_FILE, HumanScores

log = logging.getLogger(__name__)
KEY_HINT = "Arrows: move    Space: fire    Esc: quit (an unfinished episode is discarded)"
ATARI_KEYS = {"up": "UP", "down": "DOWN", "left": "LEFT", "right": "RIGHT", "space": "FIRE"}
PONG_KEYS = ATARI_KEYS | {"up": "RIGHT", "down": "LEFT"}  # Pong's horizontal actions move the paddle vertically
# A Doom action is one button. A key selects the first of its buttons that the scenario has.
DOOM_KEYS = {"space": ["ATTACK"], "left": ["TURN_LEFT", "MOVE_LEFT"], "right": ["TURN_RIGHT", "MOVE_RIGHT"]}
DOOM_KEYS |= {"a": ["MOVE_LEFT"], "d": ["MOVE_RIGHT"], "up": ["MOVE_FORWARD"], "down": ["MOVE_BACKWARD"]}


def play_episodes(
    game: str, name: str = "you", sticky: float = 0.0, evaluation_games: int | None = None, out: Path | None = None
) -> None:
    """Play until the window closes or `evaluation_games` episodes end, and append each return to human.json."""
    protocol = "sticky_evaluation" if sticky else "evaluation"
    if game not in GAMES:
        raise InputError(f"play has keys only for Atari and Doom, not for {game}.")
    if evaluation_games == 0:
        raise InputError("--evaluation-games 0 would play nothing; use 1 or more.")
    if sticky not in (0, STICKY_PROBABILITY):
        raise InputError(f"Agents are evaluated with --sticky 0 or {STICKY_PROBABILITY}; use one of those.")
    if protocol not in get_protocols(game, epsilon=0):
        raise InputError(f"--sticky is only for Atari games; remove it for {game}.")
    directory = RunDirectory(out or RESULTS_DIRECTORY / make_slug(game, "human", name))
    _load_scores(directory, game, name)  # refuses a conflicting directory before a window opens
    with Window(f"pocketdqn: play {game}", "`watch RUN --save FILE` works without one") as window:
        EvaluationEpisode(EnvSpec(game), EpisodeSpec(0, 0)).env.close()  # a missing library must leave no directory
        with directory.lock():
            human = _load_scores(directory, game, name)
            returns = human.scores[protocol]
            initial_count = len(returns)
            message = f"{name}, get ready."
            while len(returns) - initial_count != evaluation_games:
                spec = EpisodeSpec(len(returns), secrets.randbelow(2**31), sticky)
                returns.append(_play_episode(window, game, spec, message))
                human.write(directory.path)
                message = f"You scored {returns[-1]:,.10g}. Your mean over {len(returns)}: {np.mean(returns):,.1f}."
                log.info(f"{message} Saved in {directory.path}")


def select_action(game: str, keys: set[str], action_names: list[str]) -> int | None:
    """Return the action with the most buttons, all of which `keys` press, or None if there is no such action."""
    if game in SCENARIOS:
        available = (name for key, names in DOOM_KEYS.items() if key in keys for name in names if name in action_names)
        return next(map(action_names.index, available), None)
    pressed = {button for key, button in (PONG_KEYS if game == "Pong" else ATARI_KEYS).items() if key in keys}
    buttons = [set(re.findall("UP|DOWN|LEFT|RIGHT|FIRE", name)) for name in action_names]
    candidates = [action for action in range(len(buttons)) if buttons[action] <= pressed]
    return max(candidates, key=lambda action: (len(buttons[action]), buttons[action] != {"FIRE"}), default=None)


def _load_scores(directory: RunDirectory, game: str, name: str) -> HumanScores:
    if directory.is_unused():
        return HumanScores(name, game)
    human = HumanScores.read(directory.path) if (directory.path / HUMAN_FILE).exists() else None
    if not human or (human.game, human.name.casefold()) != (game, name.casefold()):
        raise InputError(f"{directory.path} holds files other than {name}'s {game} scores; choose another --out.")
    return human


def _play_episode(window: Window, game: str, spec: EpisodeSpec, message: str) -> float:
    episode = EvaluationEpisode(EnvSpec(game), spec)
    env = episode.raw_env

    def show_screen(screen: np.ndarray, caption: str = "") -> None:
        image = Image.new("RGB", (640, 676), BACKGROUND_COLOR)
        draw_screen(image, screen, (0, 24, 640, 654))
        draw_text(image, 8, 4, caption or f"Score {env.episode_return:,.10g}")
        draw_text(image, 8, image.height - 20, KEY_HINT, MUTED_COLOR)
        window.show(image, 1 / episode.renderer.frames_per_second)

    first_screen = episode.render_rgb()
    while "return" not in window.poll_keys():
        show_screen(first_screen, f"{message} Press Enter to start.")
    action = 0
    while not episode.done:
        keys = {*window.poll_keys(), *window.held_keys}  # includes any key pressed and released between two steps
        selected_action = select_action(game, keys, env.action_names)
        if selected_action is None and game in SCENARIOS:  # Doom has no no-op action, so the episode pauses
            show_screen(episode.render_rgb())
            continue
        action = action if selected_action is None else selected_action
        replayed_count = len(env.action_history)
        episode.step(action)
        for frame_count in range(replayed_count, len(env.action_history)):
            show_screen(episode.render_rgb(frame_count + 1))
    return env.episode_return
