"""The detectors, compared with the emulator's RAM. Only these tests read the RAM."""

import numpy as np
import pytest

from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.atari import AtariEnv, load_emulator
from pocketdqn.linear.tracking import ABSENT_BALL_DISTANCE, BreakoutDetector, PongDetector, State, Tracker

NOOP = 0
FIRE = 1
RIGHT = 3
LEFT = 4


def generate_episode(game, seed, select_action):
    """Yield each frame's screen and RAM. `select_action` gets the last two frames' RAM and a random aim offset."""
    emulator = load_emulator(game, 0, EnvConfig())
    rng = np.random.default_rng(seed)
    previous_ram = ram = emulator.getRAM().astype(int)
    for frame in range(20_000):
        if frame % 50 == 0:
            aim_offset = rng.integers(-3, 4)
        emulator.act(select_action(previous_ram, ram, aim_offset))
        previous_ram = ram
        ram = emulator.getRAM().astype(int)
        yield emulator.getScreenGrayscale(), ram
        if emulator.game_over():
            return


def select_breakout_action(previous_ram, ram, aim_offset):
    if ram[101] == 0:  # no ball is in play
        return FIRE
    error = ram[99] + 2 * (ram[99] - previous_ram[99]) - ram[72] - 6 + aim_offset
    if abs(error) <= 4:
        return NOOP
    return RIGHT if error > 0 else LEFT


def select_pong_action(_previous_ram, ram, aim_offset):
    error = ram[54] - ram[51] - 6 + 3 * aim_offset
    if abs(error) <= 6:
        return NOOP
    return LEFT if error > 0 else RIGHT


def is_breakout_ball_visible(screen, x, y, paddle_columns):
    """Return whether any pixel of a ball at (x, y) is outside the bricks, the walls and the paddle."""
    return any(
        screen[row, column]
        and not screen[row, column // 8 * 8 :][:8].all()
        and not (189 <= row < 193 and column in paddle_columns)
        for row in range(max(y, 32), min(y + 4, 196))
        for column in range(max(x, 8), min(x + 2, 152))
    )


def test_breakout_detector_matches_ram():
    matches = {"paddle": [], "ball": [], "ball_in_brick_rows": [], "ball_at_paddle": [], "ball_with_few_bricks": []}
    paddle_lengths = set()
    false_positives = 0
    for seed in (0, 1):
        detector = BreakoutDetector()
        for screen, ram in generate_episode("Breakout", seed, select_breakout_action):
            ball, paddle = detector.detect(screen)
            x = ram[99] - 49
            y = ram[101] + 9
            left = ram[72] - 47
            length = 16 if screen[189:193, min(left + 15, 151)].all() and screen[190, min(left + 13, 151)] else 12
            paddle_lengths.add(detector.paddle_length)
            matches["paddle"].append(abs(paddle - (left + length / 2)) <= 2)
            errors = (abs(ball.lateral - x - 1), abs(189 - ball.distance - y - 2)) if ball else None
            if not (ram[101] and is_breakout_ball_visible(screen, x, y, range(left, left + length))):
                false_positives += errors is not None and sum(errors) > 4
                continue
            is_match = errors is not None and max(errors) <= 2
            matches["ball"].append(is_match)
            if 53 < y < 93:
                matches["ball_in_brick_rows"].append(is_match)
            if y > 185:
                matches["ball_at_paddle"].append(is_match)
            if np.count_nonzero(screen[57:93:6, 12:152:8]) < 15:
                matches["ball_with_few_bricks"].append(is_match)
    for category, results in matches.items():
        assert len(results) > 200, category
        assert np.mean(results) >= 0.99, category
    assert paddle_lengths == {12, 16}
    assert false_positives == 0


def test_pong_detector_matches_ram():
    detector = PongDetector()
    ball_matches = []
    paddle_matches = []
    for frame, (screen, ram) in enumerate(generate_episode("Pong", 0, select_pong_action)):
        ball, paddle = detector.detect(screen)
        x = ram[49] - 49
        y = ram[54] - 14
        if frame:  # the first frame has a different palette
            paddle_matches.append(abs(paddle - (ram[51] - 14 + 8)) <= 2)
        if ram[54] and (screen[max(34, y - 1) : min(194, y + 4), max(0, x) : x + 3] == 236).any():
            error = max(abs(ball.lateral - y - 2), abs(140 - ball.distance - x - 1)) if ball else np.inf
            ball_matches.append(error <= 2)
    assert len(ball_matches) > 3000
    assert np.mean(ball_matches) >= 0.99
    assert np.mean(paddle_matches) >= 0.99


@pytest.mark.parametrize("spread", [0, 2])
def test_tracker_speeds_are_independent_of_frame_skip(spread):
    env = Tracker(AtariEnv("Breakout", 0, EnvConfig(frame_skip_spread=spread)), "Breakout")
    env.reset()
    states = [State(*env.step(NOOP)[0]) for _ in range(12)]
    assert {(abs(state.lateral_speed), state.approach_speed) for state in states[2:]} == {(1, 1)}  # the serve's speeds


def test_tracker_keeps_occluded_ball_for_three_screens():
    env = Tracker(AtariEnv("Breakout", 0, EnvConfig()), "Breakout")
    env.reset()
    last_visible = [State(*env.step(NOOP)[0]) for _ in range(5)][-1]
    screen = env.unwrapped.screens[-1].copy()
    screen[93:189, 8:152] = 0
    states = [State(*env._update_state(screen, frame)) for frame in range(100, 116, 4)]
    assert [state.distance for state in states] == [last_visible.distance] * 3 + [ABSENT_BALL_DISTANCE]
    assert states[0] == last_visible
    assert (states[-1].lateral_speed, states[-1].approach_speed) == (0, 0)
