"""Calibration, and the other parts of the general Atari recipe."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import STATE_SPACE, have_same_weights, inject_step_callbacks, interrupt, make_config, make_default_config
from hypothesis import given
from hypothesis import strategies as st

import main
from agent import Agent
from pocketdqn.config.groups import EnvConfig, ReplayConfig
from pocketdqn.envs.atari import AtariEnv
from pocketdqn.envs.calibration import analyze_screens, calibrate_game
from pocketdqn.envs.wrappers import MergeScreens
from pocketdqn.kernels.sprites import count_levels, locate_sprite, merge_screens
from pocketdqn.learning.exploration import ActionRepeater
from pocketdqn.learning.recenter import Recenter
from pocketdqn.training.preflight import plan_run
from preprocessing import wrap_env
from replay_buffer import anneal_horizon

ARGS = ["--game=Boxing", "--calibration-steps=600", "--follow=auto", "--explore-repeat=20", "--final-n-step=2"]
ARGS += ["--envs=2", "--steps=1100", "--warmup-steps=200", "--evaluation-games=0"]


def generate_screens(seed, shape):
    return np.random.default_rng(seed).integers(3, size=shape, dtype=np.uint8)


@given(st.integers(0, 999))
def test_count_levels_matches_numpy(seed):
    screens = generate_screens(seed, (9, 3, 4))
    one_hot = screens[..., None] == np.arange(256)
    occupancy, run_counts = count_levels(screens)
    np.testing.assert_array_equal(occupancy, one_hot.sum(axis=0))
    np.testing.assert_array_equal(run_counts, one_hot[0] + (one_hot[1:] & ~one_hot[:-1]).sum(axis=0))


@given(st.integers(0, 999))
def test_locate_sprite_matches_numpy(seed):
    screens = generate_screens(seed, (2, 6, 7))
    mask = generate_screens(seed + 1, (6, 7)) > 0
    candidates = [np.argwhere((screen == 1) & mask) for screen in screens[::-1]]
    pixels = next((pixels for pixels in candidates if len(pixels) >= 6), np.full((1, 2), np.nan))
    expected = np.quantile(pixels, [0.25, 0.5, 0.75], axis=0, method="inverted_cdf")
    np.testing.assert_array_equal(locate_sprite(screens, 1, mask), expected)


@given(st.integers(0, 999))
def test_merge_screens_matches_numpy(seed):
    previous, latest, static = generate_screens(seed, (3, 5, 5))
    expected = np.where(latest != static, latest, np.where(previous != static, previous, 9))
    np.testing.assert_array_equal(
        merge_screens(np.stack([previous, latest]), static, np.full_like(static, 9)), [expected, expected]
    )


@pytest.mark.parametrize("is_controlled", [True, False])
def test_analysis_separates_player_from_other_sprites(is_controlled):
    rng = np.random.default_rng(0)
    actions = rng.integers(3, size=800)
    moves = actions if is_controlled else rng.integers(3, size=800)
    screens = np.full((800, 2, 40, 64), 50, np.uint8)
    screens[:, :, :2] = 200  # a static wall
    x = 30
    for step, move in enumerate(moves):
        x = np.clip(x + 4 * (move - 1), 0, 60)
        screens[step, :, 30:34, x : x + 4] = 120
        screens[step, :, 10:14, rng.integers(60) :][:, :, :4] = 90
    calibration = analyze_screens(screens, actions)
    assert calibration.controlled_axes == [False, is_controlled]
    assert np.unique(calibration.static_screen).tolist() == [50, 200]
    assert (calibration.sprite_level == 120) or not is_controlled


def test_calibration_finds_breakout_paddle():
    calibration = calibrate_game("Breakout", 1500, EnvConfig())
    assert (calibration.sprite_level, calibration.controlled_axes) == (110, [False, True])


@pytest.fixture(scope="module")
def calibrated_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibrated")
    assert main.main([*ARGS, "--out", str(directory)]) == 0
    return main.lab.load(directory)


def test_calibration_steps_count_in_budget(calibrated_run):
    assert calibrated_run.summary["steps"] == 1100
    assert calibrated_run.summary["updates"] == 1100 // 16 - 800 // 16


def test_stored_calibration_keeps_player_in_place(calibrated_run, monkeypatch):
    monkeypatch.setattr("pocketdqn.envs.calibration.analyze_screens", None)  # model.pt must have the result
    recenter = Recenter.from_config(calibrated_run.player().config)
    env = calibrated_run.make_env()
    env.reset()
    actions = np.random.default_rng(0).integers(env.action_space.n, size=20).repeat(5)
    states = torch.from_numpy(np.stack([env.step(action)[0] for action in actions]))
    raw, recentered = (
        np.std([np.argwhere(state[-1, 12:72].numpy() == 214).mean(axis=0) for state in batch], axis=0)
        for batch in (states, recenter(states))
    )
    assert recentered.max() < 2 < raw.min()


def test_calibrated_run_resumes_exactly(run_cli, calibrated_run):
    with inject_step_callbacks({900: interrupt}):
        assert "grey 214" in run_cli(*ARGS, "--out", "run", status=130).out
    calibrate_game.cache_clear()
    assert "Refilling" not in run_cli("resume", "run").out
    assert calibrate_game.cache_info().misses == 0
    assert have_same_weights("run", calibrated_run)


def test_action_repeater_holds_choices_for_log_uniform_durations():
    rng = np.random.default_rng(0)
    repeater = ActionRepeater(20_000, max_steps=5)
    repeater.hold_choices(np.ones(20_000, int), np.zeros(20_000, bool), rng)
    choices = [repeater.hold_choices(np.zeros(20_000, int), np.ones(20_000, bool), rng) for _ in range(5)]
    survival = 1 - np.log(np.arange(2, 7)) / np.log(6)
    assert [actions.mean() for actions, _ in choices] == pytest.approx(survival, abs=0.01)


def test_action_repeater_keeps_fraction_of_random_steps():
    rng = np.random.default_rng(0)
    repeater = ActionRepeater(1000, max_steps=30)
    is_greedy = [repeater.hold_choices(np.zeros(1000, int), rng.random(1000) >= 0.1, rng)[1] for _ in range(200)]
    assert np.mean(is_greedy) == pytest.approx(0.9, abs=0.01)


def test_agent_repeats_random_actions():
    agent = Agent(make_config(envs=1, explore_repeat=100), STATE_SPACE, 18)
    actions = np.concatenate([agent.act(np.zeros((1, 4, 84, 84), np.uint8), epsilon=1) for _ in range(500)])
    assert np.mean(actions[1:] == actions[:-1]) > 0.5


@pytest.mark.parametrize(("progress_fraction", "expected"), [(0, (16, 0.9)), (0.25, (8, 0.94)), (0.8, (4, 0.98))])
def test_horizon_anneals_over_first_half(progress_fraction, expected):
    config = ReplayConfig(n_step=16, final_n_step=4, final_gamma=0.98)
    assert anneal_horizon(config, 0.9, progress_fraction) == pytest.approx(expected)


@pytest.mark.parametrize("game", ["Seaquest", "Breakout", "ALE/Qbert-v5"])
def test_default_recipe_calibrates_games_without_row(game):
    observation = make_default_config(game=game).observation
    assert (observation.calibration_steps, observation.follow, observation.input_gain) == (3000, "auto", None)


@pytest.mark.parametrize("flags", [{"game": "Pong"}, {"game": "DoomBasic"}, {"game": "Qbert", "recipe": "classic"}])
def test_other_games_and_recipes_are_not_calibrated(flags):
    assert make_default_config(**flags).observation.calibration_steps == 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"n_step": 1}, {"n_step": 1, "final_n_step": None, "final_gamma": 0.98}),
        ({"gamma": 0.9}, {"final_n_step": 4, "final_gamma": None}),
        ({"calibration_steps": 0}, {"follow": "off"}),
        ({"fade_scenery": 0}, {"follow": "off"}),
        ({"steps": 5000}, {"calibration_steps": 0, "follow": "off"}),
        ({"steps": 5000, "calibration_steps": 500}, {"calibration_steps": 500, "follow": "auto"}),
    ],
)
def test_flag_replaces_dependent_recipe_values(flags, expected):
    values = make_default_config(game="Seaquest", **flags).flatten()
    assert {name: values[name] for name in expected} == expected


@pytest.mark.parametrize(("flags", "expected"), [({}, 9.5), ({"input_gain": 1}, 1)])
def test_input_gain_is_measured_unless_given(calibrated_run, flags, expected):
    project = main.get_project()
    calibration = dataclasses.replace(calibrated_run.player().config.calibration, gain=9.5)
    config = dataclasses.replace(make_default_config(game="Seaquest", **flags), calibration=calibration)
    assert plan_run(project.dqn, config, project.wrap_rewards).config.observation.input_gain == expected


def test_follow_grey_is_measured_unless_given():
    project = main.get_project()
    config = make_default_config(game="Breakout", follow="sideways", calibration_steps=1500)
    assert plan_run(project.dqn, config, project.wrap_rewards).config.observation.follow_grey == 110


@pytest.mark.parametrize("game", ["Pong", "Breakout", "Boxing", "Seaquest"])
def test_paper_frames_match_nature_recipe(game):
    frames = []
    for flags in ({"paper_frames": True}, {"recipe": "nature2015"}):
        config = make_default_config(game=game, **flags)
        assert Recenter.from_config(config) is None
        env = wrap_env(AtariEnv(game, 0, EnvConfig()), config)
        env.reset()
        frames.append([env.step(action % env.action_space.n)[0] for action in range(20)])
    np.testing.assert_array_equal(*frames)


@pytest.mark.parametrize(("use_both", "expected"), [(True, 7), (False, 0)])
def test_merge_screens_follows_max_of_two(use_both, expected):
    wrapper = MergeScreens(AtariEnv("Pong", 0, EnvConfig()), np.zeros((1, 1), np.uint8), 0, use_both)
    assert wrapper.observation(np.uint8([[[7]], [[0]]]))[1].item() == expected
