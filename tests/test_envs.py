"""Atari environments, the papers' wrappers, and the vector environment."""

import contextlib
import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import ale_py
import cv2
import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, make_config
from hypothesis import given
from hypothesis import strategies as st

from pocketdqn.config.games import ATARI_GAMES, ROMS, WAITS_FOR_FIRE
from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.atari import FIRE, NOOP, RESTORED_BY_REPLAY, AtariEnv, load_emulator
from pocketdqn.envs.baselines import BASELINE_SCORES
from pocketdqn.envs.registry import make_training_env
from pocketdqn.envs.vector import SubprocessVectorEnv
from pocketdqn.envs.wrappers import estimate_background
from pocketdqn.errors import Failure
from pocketdqn.kernels.resize import resize_area
from pocketdqn.storage.state import get_state, set_state
from pocketdqn.system.worker import Worker
from preprocessing import wrap_env, wrap_rewards


def make_raw_env(game, **env_settings):
    return AtariEnv(game, 0, EnvConfig(**env_settings))


def make_wrapped_env(game, **flags):
    """Return an environment with the training wrappers and ALE's default console state."""
    config = make_config(game=game, **flags)
    return wrap_rewards(wrap_env(make_raw_env(game), config), config.reward)


def make_seeded_env(game, seed=0, **flags):
    """Return the environment that training builds for `seed`."""
    return make_training_env(make_config(game=game, **flags), wrap_env, wrap_rewards, seed)


@given(st.integers(0, 999), st.integers(84, 250), st.integers(1, 5))
def test_resize_area_matches_opencv(seed, height, repeats):
    image = np.random.default_rng(seed).integers(256, size=(height, 160), dtype=np.uint8).repeat(repeats, 0)[:height]
    expected = cv2.resize(image, (84, 84), interpolation=cv2.INTER_AREA)
    assert np.abs(resize_area(image, 84).astype(int) - expected).max() <= 1


@pytest.mark.parametrize("game", ["Pong", "Boxing"])
def test_observations_match_gymnasium_wrappers(game):
    env = wrap_env(make_raw_env(game), make_config(game=game, crop_top=0, crop_bottom=0))
    reference_env = gym.wrappers.AtariPreprocessing(gym.make(f"{game}NoFrameskip-v4"), noop_max=0)
    reference_env = gym.wrappers.FrameStackObservation(reference_env, 4)
    env.reset(options={"noops": 4})
    reference_env.reset(seed=0)
    reference_env.step(0)  # the 4 no-op frames
    reference_env.step(0)  # the SERVE_FRAMES
    for step_index, action in enumerate(np.random.default_rng(0).integers(env.action_space.n, size=200)):
        observation, reward, *_ = env.step(action)
        expected_observation, expected_reward, *_ = reference_env.step(action)
        assert reward == expected_reward
        assert observation.dtype == np.uint8
        if step_index >= 3:  # the frames from the reset have left the stack
            assert np.abs(observation.astype(int) - expected_observation).max() <= 1


def test_warp_frame_crops_to_playfield():
    env = make_wrapped_env("Pong")
    env.reset()
    frame = [env.step(2)[0][-1] for _ in range(30)][-1]
    assert np.array_equal(frame, resize_area(env.unwrapped.screens.max(axis=0)[34:194], 84))


def test_warp_frame_uses_latest_screen_without_max_of_two():
    env = make_wrapped_env("Pong", max_of_two=False, crop_top=0, crop_bottom=0)
    env.reset()
    frame = [env.step(2)[0][-1] for _ in range(30)][-1]
    screens = env.unwrapped.screens
    assert np.array_equal(frame, resize_area(screens[1], 84))
    assert not np.array_equal(frame, resize_area(screens.max(axis=0), 84))


def test_frame_stack_discards_previous_episode_on_reset():
    env = make_wrapped_env("Pong")
    env.reset()
    for _ in range(30):
        env.step(2)
    observation, _ = env.reset()
    assert (observation == observation[-1]).all()


@pytest.mark.parametrize(("life_ends_return", "expected_terminal_count"), [(True, 3), (False, 1)])
def test_episode_spans_all_lives_with_raw_return_and_clipped_rewards(life_ends_return, expected_terminal_count):
    env = make_wrapped_env("SpaceInvaders", life_ends_return=life_ends_return)
    env.reset()
    rewards = []
    terminal_count = 0
    terminated = False
    while not terminated:
        _, reward, terminated, _, info = env.step(1)
        rewards.append(reward)
        terminal_count += info.get("terminal", terminated)
    assert set(rewards) == {0, 1}
    assert info["episode"]["r"] >= 5 * sum(rewards)
    assert info["episode"]["l"] == len(rewards)
    assert terminal_count == expected_terminal_count


@pytest.mark.parametrize("sticky", [0, 0.9])
def test_auto_fire_lets_noop_policy_finish_breakout(sticky):
    env = make_raw_env("Breakout", sticky=sticky)
    env.reset(options={"noops": 7})
    assert list(env.action_history) == [NOOP] * 7 + [FIRE] * 4
    assert any(env.step(0)[2] for _ in range(1000))


@pytest.mark.parametrize(
    ("flags", "expected_actions"),
    [
        ({"auto_fire": False}, [NOOP] * 2),
        ({"noop_starts": False}, [FIRE] * 4),
        ({"noop_starts": False, "auto_fire": False}, []),
    ],
)
def test_noop_starts_and_auto_fire_can_be_disabled(flags, expected_actions):
    env = make_seeded_env("Breakout", **flags)
    env.reset(options={"noops": 2})
    assert list(env.unwrapped.action_history) == expected_actions


@pytest.mark.parametrize("game", ["BasicMath", "HumanCannonball", "Bowling"])
def test_auto_fire_skips_games_that_do_not_wait_for_fire(game):
    env = make_raw_env(game)
    env.reset(options={"noops": 7})
    assert list(env.action_history) == [NOOP] * 11


def test_waits_for_fire_matches_measurement():
    games = ["BasicMath", "HumanCannonball", "Pong", *WAITS_FOR_FIRE]
    command = [sys.executable, ROOT / "benchmarks/auto_fire.py", *games]
    output = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert tuple(output.split()) == WAITS_FOR_FIRE


@pytest.mark.parametrize(
    ("game", "expected_digest"),
    [("BasicMath", "7749e45f7cca"), ("Boxing", "0b8e0ccfdc6a"), ("Assault", "92a65a69e0cc")],
)
def test_estimate_background_is_stable(game, expected_digest):
    assert hashlib.sha256(estimate_background(game).tobytes()).hexdigest()[:12] == expected_digest


def test_load_emulator_passes_rom_as_path():
    with mock.patch("pocketdqn.envs.atari.ALEInterface") as interface:
        load_emulator("Pong", 0, EnvConfig())
    assert isinstance(interface.return_value.loadROM.call_args.args[0], Path)


def test_training_console_state_depends_on_seed():
    def get_final_observation(seed):
        env = make_seeded_env("Assault", seed, noop_starts=False)
        env.reset()
        return [env.step(0)[0] for _ in range(100)][-1].tobytes()

    expected = get_final_observation(1)
    assert get_final_observation(1) == expected
    assert get_final_observation(2) != expected


@pytest.mark.parametrize("game", ["Assault", *RESTORED_BY_REPLAY])
def test_checkpoint_with_default_console_state_restores_exactly(game):
    env = make_raw_env(game)
    env.reset()
    restored_env = make_seeded_env(game, seed=2**31 - 1).unwrapped
    restored_env.reset()
    set_state(restored_env, get_state(env))
    for action in np.random.default_rng(0).integers(env.action_space.n, size=150):
        assert np.array_equal(restored_env.step(action)[0], env.step(action)[0])


def test_reward_scale_applies_to_unclipped_rewards():
    env = make_seeded_env("SpaceInvaders", clip_rewards=False, reward_scale=0.1)
    env.reset()
    reward_sum = sum(env.step(1)[1] for _ in range(200))
    assert env.unwrapped.episode_return > 5
    assert reward_sum == pytest.approx(0.1 * env.unwrapped.episode_return)


def test_negative_scale_applies_only_to_negative_rewards():
    env = make_wrapped_env("Boxing", negative_scale=0.25, reward_scale=2)
    env.reset()
    sign_reward_pairs = set()
    for action in np.random.default_rng(0).integers(18, size=600):
        previous_return = env.unwrapped.episode_return
        reward = env.step(action)[1]
        sign_reward_pairs.add((np.sign(env.unwrapped.episode_return - previous_return), reward))
    assert sign_reward_pairs == {(-1, -0.5), (0, 0), (1, 2)}


def test_time_limit_truncates_without_terminal():
    env = make_wrapped_env("Pong")
    assert env.unwrapped.max_episode_frames == 108_000
    env.unwrapped.max_episode_frames = 50
    env.reset(options={"noops": 1})
    *_, terminated, truncated, info = [env.step(0) for _ in range(12)][-1]
    assert truncated
    assert not terminated
    assert not info["terminal"]
    assert len(env.unwrapped.action_history) == 50


def step_alternating_actions(env, step_count):
    """Return, for each step, whether each of its frames executed the requested action."""
    raw_env = env.unwrapped
    matches = []
    for step_index in range(step_count):
        action = 2 + step_index % 2
        start_index = len(raw_env.action_history)
        env.step(action)
        matches.append([executed == raw_env.action_set[action] for executed in raw_env.action_history[start_index:]])
    return matches


def test_frame_skip_repeats_action():
    env = make_raw_env("Pong")
    env.reset()
    assert step_alternating_actions(env, 400) == [[True] * 4] * 400


def test_frame_skip_spread_varies_frame_count():
    env = make_raw_env("Pong", frame_skip_spread=2)
    env.reset()
    assert set(map(len, step_alternating_actions(env, 100))) == {2, 3, 4}


def test_sticky_actions_match_probability():
    env = make_raw_env("Pong", sticky=0.25)
    env.reset()
    assert np.mean(step_alternating_actions(env, 400), axis=0)[0] == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize(("seed", "becomes_sticky"), [(0, True), (1, False)])
def test_late_sticky_applies_to_even_seeds_and_survives_restore(seed, becomes_sticky):
    env = make_seeded_env("Pong", seed, envs=2, late_steps=40, late_sticky=0.9)
    restored_env = make_seeded_env("Pong", seed, envs=2, late_steps=40, late_sticky=0.9)
    env.reset()
    restored_env.reset()
    assert np.all(step_alternating_actions(env, 20))
    set_state(restored_env, get_state(env))
    late_matches = step_alternating_actions(env, 20)
    assert np.all(late_matches) != becomes_sticky
    assert step_alternating_actions(restored_env, 20) == late_matches


def test_atari_games_are_exactly_supported_roms():
    supported = [
        game for game, rom in ROMS.items() if ale_py.ALEInterface.isSupportedROM(ale_py.roms.get_rom_path(rom))
    ]
    assert supported == ATARI_GAMES


def test_baseline_scores_use_known_game_names():
    assert set(BASELINE_SCORES) <= {*ATARI_GAMES, "DoomBasic"}


def test_every_atari_game_resets_and_steps():
    for game in ATARI_GAMES:
        env = make_wrapped_env(game)
        env.reset()
        assert env.step(env.action_space.n - 1)[0].shape == (4, 84, 84), game


@pytest.mark.parametrize("game", ["Breakout", "Qbert", "Assault", *RESTORED_BY_REPLAY])
def test_restored_env_continues_exactly(game):
    env = make_seeded_env(game, seed=1, sticky=0.25, frame_skip_spread=3)
    restored_env = make_seeded_env(game, seed=2, sticky=0.25, frame_skip_spread=3)
    env.reset()
    restored_env.reset()
    for step_index in range(300):
        _, _, terminated, _, _ = env.step(step_index % 4)
        if terminated:
            env.reset()
    set_state(restored_env, get_state(env))
    for step_index in range(100):
        expected = env.step(step_index % 3)
        np.testing.assert_equal(restored_env.step(step_index % 3), expected)
        _, _, terminated, _, _ = expected
        if terminated:
            assert np.array_equal(restored_env.reset()[0], env.reset()[0])


@pytest.mark.parametrize("num_workers", [1, 3])
def test_vector_env_matches_sequential_envs(num_workers):
    make_env = functools.partial(make_training_env, make_config(game="Breakout"), wrap_env, wrap_rewards)
    seeds = [5, 6, 7]
    reference_envs = [make_env(seed) for seed in seeds]
    observations = [env.reset()[0] for env in reference_envs]
    episode_count = 0
    space = reference_envs[0].observation_space
    with contextlib.closing(SubprocessVectorEnv(make_env, seeds, num_workers, space, num_actions=4)) as envs:
        for actions in np.random.default_rng(0).integers(4, size=(220, 3)):
            assert np.array_equal(envs.get_observations(), observations)
            envs.step_async(actions)
            steps = [env.step(action) for env, action in zip(reference_envs, actions, strict=True)]
            observations, rewards, terminations, _, infos = map(list, zip(*steps, strict=True))
            result = envs.step_wait()
            assert result.rewards.tolist() == rewards
            assert result.terminals.tolist() == [info["terminal"] for info in infos]
            assert result.episode_ends.tolist() == terminations
            episodes = [info["episode"] for info in infos if "episode" in info]
            assert result.episode_statistics == [(episode["r"], episode["l"]) for episode in episodes]
            for env_index in np.flatnonzero(terminations):
                observations[env_index], _ = reference_envs[env_index].reset()
                episode_count += 1
    assert episode_count > 0


def test_worker_is_spawned_without_torch(use_spawn):
    class ImportProbe:  # local, so that the worker does not import this module
        def inspect_process(self):
            import multiprocessing

            import pocketdqn.envs.vector
            import pocketdqn.evaluation.episode  # noqa: F401
            import preprocessing  # noqa: F401

            return multiprocessing.get_start_method(), list(sys.modules)

    with contextlib.closing(Worker(ImportProbe)) as worker:
        worker.call_async("inspect_process")
        start_method, module_names = worker.call_wait()
    assert start_method == "spawn"
    assert "torch" not in module_names


def test_worker_error_raises_failure():
    with contextlib.closing(Worker(object)) as worker:
        worker.call_async("missing")
        with pytest.raises(Failure, match="no attribute 'missing'"):
            worker.call_wait()
