"""Atari games behind the Gymnasium API, with the papers' no-op starts and frame skip."""

import dataclasses
import functools
from collections import deque
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np
from ale_py import Action, ALEInterface, ALEState, LoggerMode, roms

from pocketdqn.config.games import ROMS, WAITS_FOR_FIRE
from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.family import RecordedEnv
from pocketdqn.errors import InputError

MAX_EPISODE_FRAMES = 108_000  # 30 minutes
MAX_NOOPS = 30
SERVE_FRAMES = 4
NOOP = Action.NOOP.value
FIRE = Action.FIRE.value
DEFAULT_CONSOLE_SEED = 4753849  # ALE's default system_random_seed
PAL_SCREEN_HEIGHT = 250  # ALE exposes the display format only through the screen height
# ALE's saved state is incomplete for these, so each episode starts on a new emulator and is restored by replaying its
# actions. `benchmarks/resume.py games` generates the list.
RESTORED_BY_REPLAY = ("Atlantis2", "MiniatureGolf", "TicTacToe3D")
# These draw some sprites only on every third or fourth frame. Elsewhere, merging two frames is enough.
SLOW_FLICKER_GAMES = ("AirRaid", "HauntedHouse", "Othello", "Pacman", "Robotank", "WizardOfWor")


def load_emulator(game: str, seed: int, config: EnvConfig, randomize_start: bool = False) -> ALEInterface:
    """Return a deterministic stock emulator after one reset."""
    ALEInterface.setLoggerMode(LoggerMode.Error)
    emulator = ALEInterface()
    emulator.setInt("random_seed", seed)
    emulator.setInt("system_random_seed", seed if randomize_start else DEFAULT_CONSOLE_SEED)
    emulator.setFloat("repeat_action_probability", 0.0)
    # Pass the Path: on Windows, ALE decodes a str in the ANSI code page, which breaks non-ASCII paths.
    emulator.loadROM(roms.get_rom_path(ROMS[game]))  # type: ignore[arg-type]
    variants = [
        ("mode", config.mode, emulator.getAvailableModes, emulator.setMode),
        ("difficulty", config.difficulty, emulator.getAvailableDifficulties, emulator.setDifficulty),
    ]
    for name, value, list_available, select in variants:
        if value is not None:
            if value not in list_available():
                raise InputError(f"--{name}: {game} has no {name} {value}; use one of {list_available()}.")
            select(value)
    emulator.reset_game()
    return emulator


class AtariEnv(RecordedEnv):
    """An episode spans all lives, with raw rewards. `info` has `life_lost` and the episode's count of `frames`.

    `reset(options={"noops": n})` fixes the number of no-op frames.
    """

    STATE_KEYS: ClassVar = RecordedEnv.STATE_KEYS | {
        "buttons": "action_set",
        "most_frames": "max_episode_frames",
        "screens_read": "screens_read",
    }

    def __init__(self, game: str, seed: int, config: EnvConfig, randomize_start: bool = False) -> None:
        self._load_emulator = functools.partial(load_emulator, game, seed, config, randomize_start)
        self._restore_by_replay = game in RESTORED_BY_REPLAY
        self.emulator = self._load_emulator()
        actions = self.emulator.getMinimalActionSet()
        super().__init__(seed, config, self.emulator.getScreenDims(), [action.name for action in actions])
        self.action_set = [action.value for action in actions]
        self.serve_action = FIRE if game in WAITS_FOR_FIRE else NOOP
        self.max_episode_frames = MAX_EPISODE_FRAMES
        self.screens_read = 2  # a wrapper that uses only the last screen may set this to 1

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        if self._restore_by_replay:
            self.emulator = self._load_emulator()
        elif self.action_history:  # a new emulator is already reset
            self.emulator.reset_game()
        self._start_episode(seed)
        self.screens[:] = self.emulator.getScreenGrayscale()
        if self.config.noop_starts:
            self._repeat_action(NOOP, (options or {}).get("noops") or int(self.rng.integers(1, MAX_NOOPS + 1)))
        self._serve()
        return self.screens.copy(), {}

    def step(self, action: int) -> tuple:
        previous_return = self.episode_return
        lives = self.emulator.lives()
        self._repeat_action(self.action_set[action], self._sample_frame_skip(), self.config.sticky)
        life_lost = self.emulator.lives() < lives
        if life_lost:
            self._serve()
        terminated = self.emulator.game_over(with_truncation=False)
        truncated = not terminated and self._is_done()
        info = {"life_lost": life_lost, "frames": len(self.action_history)}
        return self._finish_step(self.episode_return - previous_return, terminated, truncated, info)

    def _is_done(self) -> bool:
        return self.emulator.game_over(with_truncation=False) or len(self.action_history) >= self.max_episode_frames

    def _serve(self) -> None:
        if self.config.auto_fire and FIRE in self.action_set:
            self._repeat_action(self.serve_action, SERVE_FRAMES)

    def _repeat_action(self, action: int, frame_count: int, sticky: float = 0.0) -> None:
        """Sticky actions are implemented here, because ALE's saved state lacks the previous action."""
        history = self.action_history
        if frame_count == 1:
            self.screens[0] = self.screens[1]
        for frames_left in reversed(range(frame_count)):
            if not self._is_done():
                history.append(history[-1] if sticky and history and self.rng.random() < sticky else action)
                self.episode_return += self.emulator.act(history[-1])
            if frames_left < self.screens_read:
                self.emulator.getScreenGrayscale(self.screens[1 - frames_left])

    def list_transient_attributes(self) -> Collection[str]:
        return ("emulator", "serve_action")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"emulator": self.emulator.cloneState(include_rng=True).serialize()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({key: state[key] for key in state if key != "emulator"})
        if self._restore_by_replay:
            self.emulator = self._load_emulator()
            for action in self.action_history:
                self.emulator.act(action)
        else:
            self.emulator.restoreState(ALEState(state["emulator"]))


class AtariRenderer:
    def __init__(self, game: str, seed: int, config: EnvConfig, randomize_start: bool) -> None:
        self.emulator = load_emulator(game, seed, config, randomize_start)
        self.frames_per_second = 50 if self.emulator.getScreenDims()[0] == PAL_SCREEN_HEIGHT else 60
        self.palette = np.zeros((256, 3), np.uint8)
        self._known_indices = b""
        self._screens: deque[np.ndarray] = deque(maxlen=4 if game in SLOW_FLICKER_GAMES else 2)
        self._capture_screen()

    def apply_action(self, action: int) -> None:
        self.emulator.act(action)
        self._capture_screen()

    def render_screen(self) -> np.ndarray:
        """Remove flicker: each pixel takes its least frequent recent color, which keeps dark sprites too."""
        counts = np.bincount(np.ravel(self._screens))
        merged, *newer_screens = self._screens
        for screen in newer_screens:
            merged = np.where(counts.take(merged) < counts.take(screen), merged, screen)
        return merged

    def close(self) -> None:
        """An emulator holds no external resources."""

    def _capture_screen(self) -> None:
        screen = self.emulator.getScreen()
        self._screens.append(screen)
        if screen.tobytes().translate(None, delete=self._known_indices):
            self.palette[screen] = self.emulator.getScreenRGB()
            self._known_indices = bytes({*self._known_indices, *np.unique(screen).tolist()})


@dataclasses.dataclass
class AtariFamily:
    game: str
    is_deterministic = True
    bytes_per_env = 2_000_000
    max_concurrent_episodes = 32
    typical_episode_length = 1_000
    frames_per_gif_image = 3

    def make_env(self, seed: int, config: EnvConfig, randomize_start: bool = False) -> AtariEnv:
        return AtariEnv(self.game, seed, config, randomize_start)

    def make_renderer(self, env: Any, randomize_start: bool = False, large: bool = False) -> AtariRenderer:
        return AtariRenderer(self.game, env.replay_seed, env.config, randomize_start)

    def describe_replay(self, replay_seed: int) -> dict[str, Any]:
        return {"game": ROMS[self.game], "seed": replay_seed, "system_random_seed": DEFAULT_CONSOLE_SEED}
