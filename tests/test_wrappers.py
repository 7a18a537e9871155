"""The observation and action extensions: action subsets, the overlay, background attenuation and recentering."""

import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import STATE_SPACE, assert_matches_dense, make_config, make_default_config
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from agent import build_network
from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.atari import AtariEnv
from pocketdqn.envs.wrappers import OVERLAY_ROWS, AttenuateBackground, estimate_background
from pocketdqn.interactive import dashboard
from pocketdqn.kernels.translate import find_player_offsets
from pocketdqn.learning.recenter import Recenter
from pocketdqn.linear.tracking import BreakoutDetector
from preprocessing import wrap_env

BREAKOUT_FLAGS = {"fade_scenery": 0.9, "follow": "sideways", "follow_grey": 110, "show_action": True, "background": 0}
BOXING_FLAGS = {"game": "Boxing", "fade_scenery": 1, "follow": "both", "follow_grey": 214, "background": 132}


def make_env(config):
    return wrap_env(AtariEnv(config.game, 0, EnvConfig()), config)


def generate_rollout(env, step_count):
    """Yield the observations of random play. Each action lasts 5 steps, so that the player reaches the walls."""
    env.reset()
    for action in np.random.default_rng(1).integers(env.action_space.n, size=step_count // 5).repeat(5):
        observation, _, terminated, _, _ = env.step(action)
        yield env.reset()[0] if terminated else observation


def collect_states(config):
    return torch.from_numpy(np.stack(list(generate_rollout(make_env(config), step_count=40))[::5]))


def test_action_subset_maps_to_named_actions():
    env = make_env(make_config(game="Pong", actions=" leftfire, Fire "))
    env.reset()
    for action in (0, 1, 1, 0):
        env.step(action)
    assert env.action_space.n == 2
    assert env.get_wrapper_attr("action_names") == ["LEFTFIRE", "FIRE"]
    assert list(env.unwrapped.action_history[-16::4]) == [12, 1, 1, 12]


def test_overlay_encodes_last_action():
    env = make_env(make_config(game="Pong", actions="LEFTFIRE,FIRE", show_action=True, background=87))
    env.reset()
    state = [env.step(action)[0] for action in (0, 1, 1, 0)][-1]
    expected = np.array([[255, 87], [87, 255], [87, 255], [255, 87]])
    assert (state[:, :OVERLAY_ROWS, :2] == expected[:, None]).all()


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--actions NOOP,UP", "no UP; use all, or some of NOOP,FIRE,RIGHT,LEFT"),
        ("--actions LEFT,left", "different actions"),
        ("--actions LEFT", "two or more"),
        ("--fade-scenery 0 --follow both", "add --fade-scenery"),
        ("--game DoomBasic --fade-scenery 1", "only for Atari"),
        ("--follow sideways --follow-grey 111", "finds no moving player"),
        ("--follow sideways --calibration-steps 0", "give its grey level"),
    ],
)
def test_invalid_observation_config_exits_2(run_cli, tmp_path, flags, expected_message):
    assert expected_message in run_cli("--game", "Breakout", *flags.split(), status=2).err
    assert not list(tmp_path.iterdir())


def test_attenuate_background_changes_only_background_pixels():
    background = estimate_background("Boxing")
    env = AttenuateBackground(AtariEnv("Boxing", 0, EnvConfig()), "Boxing", 0.75)
    for actual in generate_rollout(env, step_count=20):
        screens = env.unwrapped.screens
        expected = np.where(screens == background, np.round(132 + (background - 132.0) / 4), screens)
        assert np.array_equal(actual, expected)


def test_estimated_background_excludes_players():
    assert estimate_background("Breakout")[57:93].all()  # the bricks
    assert not estimate_background("Breakout")[93:, 8:152].any()
    assert (estimate_background("Boxing")[40:170, 36:124] == 132).all()


def test_estimated_background_matches_golden_digest():
    pixels = estimate_background("Breakout").tobytes() + estimate_background("Boxing").tobytes()
    assert hashlib.sha256(pixels).hexdigest()[:12] == "a6e6d3508599"


@given(arrays(np.uint8, (3, 2, 9, 8), elements=st.sampled_from([0, 7, 7, 9]), fill=st.nothing()))
def test_find_player_offsets_matches_numpy_centroid(states):
    for mask, actual in zip(states[:, -1] == 7, find_player_offsets(states, 7), strict=True):
        coordinates = np.argwhere(mask[:, :-2] & mask[:, 1:-1] & mask[:, 2:]) + np.array([0, 1])
        expected = np.floor(coordinates.mean(axis=0) + 0.5) - 4 if len(coordinates) else [0, 0]
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=["kernel", "torch"])
@given(st.integers(-9, 9), st.integers(-9, 9), st.sampled_from([0, 4]))
def test_translate_matches_padded_slice(dtype, dy, dx, fixed_rows):
    states = np.random.default_rng(0).integers(256, size=(2, 3, 12, 10), dtype=np.uint8)
    padded = np.pad(states[0, :, fixed_rows:], ((0, 0), (9, 9), (9, 9)), constant_values=5)
    expected = states.copy()
    expected[0, :, fixed_rows:] = padded[:, 9 + dy :, 9 + dx :][:, : 12 - fixed_rows, :10]
    recenter = Recenter(player_grey=0, vertical=True, fixed_rows=fixed_rows, background=5)
    actual = recenter.translate(torch.from_numpy(states).to(dtype), np.array([[dy, dx], [0, 0]]), fill=5)
    assert np.array_equal(actual, expected)


def test_recenter_tracks_breakout_paddle():
    config = make_config(**BREAKOUT_FLAGS, max_of_two=False)
    env = make_env(config)
    recenter = Recenter.from_config(config)
    detector = BreakoutDetector()
    paddle_positions = []
    for state in generate_rollout(env, step_count=150):
        dy, dx = recenter.find_offsets(torch.from_numpy(state[None]))[0]
        _, paddle = detector.detect(env.unwrapped.screens[1])
        paddle_positions.append(paddle)
        assert dy == 0
        assert abs((dx + 42.5) * 160 / 84 - paddle) < 6  # the right wall occludes half of the paddle
    assert max(paddle_positions) > 130


@pytest.mark.parametrize("flags", [BREAKOUT_FLAGS, BOXING_FLAGS])
def test_network_receives_recentered_states(flags):
    config = make_config(**flags)
    states = collect_states(config)
    recentered = Recenter.from_config(config)(states)
    network = build_network(config, STATE_SPACE, 3)
    reference = build_network(make_config(**flags | {"follow": "off"}), STATE_SPACE, 3)
    reference.load_state_dict(network.state_dict())
    assert not torch.equal(recentered[-1], states[-1])
    assert torch.equal(network(states), reference(recentered))
    assert_matches_dense(network, states)


@pytest.mark.parametrize("flags", [BREAKOUT_FLAGS, BOXING_FLAGS])
def test_dashboard_shows_recentered_frame(flags):
    config = make_config(**flags)
    states = collect_states(config)
    episode = SimpleNamespace(raw_env=SimpleNamespace(episode_return=0), observation=states[-1].numpy())
    view = dashboard.StepView(episode, np.zeros((210, 160, 3), np.uint8), np.zeros(3), max_values=[0.0], seconds=0)
    image = dashboard.draw_dashboard(SimpleNamespace(config=config, action_names=["A", "B", "C"]), view)
    expected = Recenter.from_config(config)(states)[-1, -1]
    assert np.array_equal(np.asarray(image.crop(dashboard.OBSERVATION_BOX))[::2, ::2, 0], expected)


def test_disabling_fade_disables_follow():
    assert make_default_config(game="Breakout").observation.follow == "auto"
    assert make_default_config(game="Breakout", fade_scenery=0).observation.follow == "off"
