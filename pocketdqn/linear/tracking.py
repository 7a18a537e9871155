"""Detect the ball and the paddle on a greyscale screen. Positions are in pixels, and speeds in pixels per frame."""

import re
from typing import ClassVar, NamedTuple

import gymnasium as gym
import numpy as np

from pocketdqn.config.groups import Config
from pocketdqn.storage.state import Stateful

HISTORY_LENGTH = 4  # screens for which a detection is kept, in case the ball is occluded
ABSENT_BALL_DISTANCE = 128.0  # an undetected ball is reported at rest, at this distance from the track's center


class Ball(NamedTuple):
    lateral: float  # the center's coordinate along the paddle's track
    distance: float  # from the track


class State(NamedTuple):
    offset: float  # the ball's lateral position minus the paddle's
    distance: float
    lateral_speed: float
    approach_speed: float
    paddle_speed: float  # the paddle keeps moving after the joystick is released


def _find_center(mask: np.ndarray, top: int, left: int) -> tuple[float, float] | None:
    """Return the (y, x) center of the ball's visible pixels. The ball is 4x2, so the error is at most 1.5 pixels."""
    flat_mask = mask.tobytes()
    if (first_index := flat_mask.find(1)) < 0:
        return None
    first_row, first_column = divmod(first_index, mask.shape[1])
    last_row, last_column = divmod(flat_mask.rfind(1), mask.shape[1])
    return top + (first_row + last_row + 1) / 2, left + (first_column + last_column + 1) / 2


class BreakoutDetector(Stateful):
    """Segments by shape, because the ball takes the color of the bricks or the paddle on the same scanline."""

    STATE_KEYS: ClassVar = {"length": "paddle_length", "paddle": "paddle", "last_across": "previous_ball_x"}
    PLAYFIELD = np.s_[32:196, 8:152]  # the rows and columns inside the walls
    TRACK_Y = 189
    TRACK_CENTER = 80.0
    BRICK_PATTERN = np.uint64(0x0101010101010101)  # eight aligned foreground pixels
    PADDLE_PATTERN = re.compile(b"\x01{3,}")  # a run that is wider than the ball

    def __init__(self) -> None:
        self.paddle_length = 16
        self.paddle = self.previous_ball_x = self.TRACK_CENTER

    def detect(self, screen: np.ndarray) -> tuple[Ball | None, float]:
        top, left = (axis.start for axis in self.PLAYFIELD)
        mask = screen[self.PLAYFIELD] != 0
        track = mask[self.TRACK_Y - top :][:4]
        if match := self.PADDLE_PATTERN.search((track[0] & track[-1]).tobytes()):
            start, end = match.span()
            if end < mask.shape[1]:  # otherwise the wall occludes the paddle's end
                ball_pixels = (end - start) % 4  # the paddle is 16 or 12 pixels long; any excess is the adjacent ball
                self.paddle_length = end - start - ball_pixels
                if self.previous_ball_x < left + (start + end) / 2:
                    start += ball_pixels
                end = start + self.paddle_length
            track[:, start:end] = False
            self.paddle = left + start + self.paddle_length / 2
        words = mask.view(np.uint64)
        np.putmask(words, words == self.BRICK_PATTERN, 0)
        if (center := _find_center(mask, top, left)) is None:
            return None, self.paddle
        self.previous_ball_x = center[1]
        return Ball(center[1], self.TRACK_Y - center[0]), self.paddle


class PongDetector(Stateful):
    STATE_KEYS: ClassVar = {"paddle": "paddle"}
    ROWS = slice(34, 194)  # inside the walls
    TRACK_X = 140
    TRACK_CENTER = 114.0
    BALL_GREY = 236
    PADDLE_GREY = 147
    PADDLE_LENGTH = 16

    def __init__(self) -> None:
        self.paddle = self.TRACK_CENTER

    def detect(self, screen: np.ndarray) -> tuple[Ball | None, float]:
        rows = np.flatnonzero(screen[self.ROWS, self.TRACK_X : self.TRACK_X + 4] == self.PADDLE_GREY) // 4
        if len(rows):
            paddle_top = rows[0] if rows[0] else rows[-1] + 1 - self.PADDLE_LENGTH  # a wall may occlude either end
            self.paddle = self.ROWS.start + float(paddle_top + self.PADDLE_LENGTH / 2)
        center = _find_center(screen[self.ROWS] == self.BALL_GREY, self.ROWS.start, 0)
        return center and Ball(center[0], self.TRACK_X - center[1]), self.paddle


DETECTORS: dict[str, type[BreakoutDetector | PongDetector]] = {"Breakout": BreakoutDetector, "Pong": PongDetector}


def wrap_env(env: gym.Env, config: Config) -> gym.Env:
    return Tracker(env, config.game)


class Tracker(Stateful, gym.Wrapper):
    """Converts a step's last screen to a `State`. The ball's speeds come from its two latest detections."""

    STATE_KEYS: ClassVar = {
        "finder": "detector",
        "sightings": "detections",
        "last_paddle": "previous_paddle",
        "last_frame": "previous_frame",
    }

    def __init__(self, env: gym.Env, game: str) -> None:
        super().__init__(env)
        env.set_wrapper_attr("screens_read", 1)
        self.detector = DETECTORS[game]()
        self.detections: list[list[float]] = []  # per screen: [frame, lateral, distance], or [] without a ball
        self.previous_paddle = 0.0
        self.previous_frame = 0
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(State._fields),), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        screens, info = self.env.reset(seed=seed, options=options)
        self.detector = type(self.detector)()
        self.detections = []
        self.previous_frame = 0
        return self._update_state(screens[-1], frame=0), info  # reset gives no frame number, so no speeds either

    def step(self, action: int) -> tuple:
        screens, reward, terminated, truncated, info = self.env.step(action)
        if info["life_lost"]:
            self.detections = []
        return self._update_state(screens[-1], info["frames"]), reward, terminated, truncated, info

    def _update_state(self, screen: np.ndarray, frame: int) -> np.ndarray:
        ball, paddle = self.detector.detect(screen)
        self.detections = [*self.detections, [frame, *ball] if ball and frame else []][-HISTORY_LENGTH:]
        valid = list(filter(None, self.detections)) or [[frame, self.detector.TRACK_CENTER, ABSENT_BALL_DISTANCE]]
        ball_frame, lateral, distance = valid[-1]
        previous_ball_frame, previous_lateral, previous_distance = valid[-2:][0]
        elapsed = max(1, ball_frame - previous_ball_frame)
        ball_speeds = (lateral - previous_lateral) / elapsed, (previous_distance - distance) / elapsed
        paddle_shift = paddle - self.previous_paddle if self.previous_frame else 0
        paddle_speed = paddle_shift / max(1, frame - self.previous_frame)
        self.previous_paddle = paddle
        self.previous_frame = frame
        return np.array(State(lateral - paddle, distance, *ball_speeds, paddle_speed), np.float32)
