"""The evaluation protocols: episode starts, truncation, frame skip, console state and progress."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from helpers import make_config, read_json

from pocketdqn import api
from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.atari import FIRE, MAX_EPISODE_FRAMES
from pocketdqn.evaluation import protocols
from pocketdqn.evaluation.episode import EnvSpec, EpisodeBatch, EpisodeRecord, EpisodeSpec, EvaluationEpisode
from pocketdqn.evaluation.protocols import EvaluationResult, evaluate_policy
from pocketdqn.linear.algorithm import LinearPolicy
from pocketdqn.visualization.callbacks import ImageWriter
from pocketdqn.visualization.progress import ProgressDisplay, format_scores


def make_constant_policy(game, action=0, max_frames=MAX_EPISODE_FRAMES, **env_settings):
    def limit_frames(env):
        env.max_episode_frames = max_frames
        return env

    env_spec = EnvSpec(game, EnvConfig(**env_settings), limit_frames)
    return SimpleNamespace(env_spec=env_spec, act=lambda observations: np.full(len(observations), action))


def test_protocols_cover_all_noop_starts_and_distinct_sticky_seeds():
    with mock.patch.object(protocols, "_play_episodes", wraps=protocols._play_episodes) as play_episodes:
        result = evaluate_policy(make_constant_policy("Breakout", max_frames=300), num_episodes=32, seed=0)
    noop_counts = [record.action_history.index(FIRE) for record in result.records["evaluation"]]
    assert noop_counts == [*range(1, 31), 1, 2]
    specs = play_episodes.call_args.args[1]
    assert Counter(spec.sticky for spec in specs) == {0: 30, 0.25: 32}
    sticky_seeds = {record.replay_seed for record in result.records["sticky_evaluation"]}
    assert sticky_seeds == {spec.seed for spec in specs if spec.sticky}
    assert len(sticky_seeds) == 32
    assert result.summarize()["evaluation"]["distinct_games"] < 30


class StepCounter(gym.Wrapper):
    """Its state differs between episodes whose emulators are identical."""

    step_count = 0

    def step(self, action):
        self.step_count += 1
        return self.env.step(action)


def play_batch(env_spec, specs):
    """Return the records, and the number of steps played."""
    batch = EpisodeBatch(env_spec, specs)
    observations, records = batch.step([])
    step_count = 0
    while len(observations):
        step_count += len(observations)
        observations, new_records = batch.step([2] * len(observations))
        records |= new_records
    return records, step_count


@pytest.mark.parametrize(("wrapper", "is_merged"), [(gym.Wrapper, True), (StepCounter, False)])
def test_identical_episodes_are_played_once(wrapper, is_merged):
    env_spec = make_constant_policy("Pong", max_frames=1200).env_spec
    env_spec.wrap_env = lambda env, limit_frames=env_spec.wrap_env: wrapper(limit_frames(env))
    specs = [EpisodeSpec(index, 0) for index in (0, 4, 8, 1)]
    separate = [play_batch(env_spec, [spec]) for spec in specs]
    records, step_count = play_batch(env_spec, specs)
    assert records == {spec: record for result, _ in separate for spec, record in result.items()}
    assert len(records[specs[1]].rewards) > 3
    assert (step_count < sum(count for _, count in separate)) == is_merged


def test_epsilon_affects_only_epsilon_evaluation():
    result = evaluate_policy(make_constant_policy("Breakout"), num_episodes=3, seed=0, epsilon=0.5)
    movement_fractions = {
        protocol: np.mean([action > FIRE for record in records for action in record.action_history])
        for protocol, records in result.records.items()
    }
    expected = {"evaluation": 0, "sticky_evaluation": 0, "epsilon_evaluation": pytest.approx(0.25, abs=0.07)}
    assert movement_fractions == expected


def test_policy_that_never_serves_is_truncated_and_idle():
    policy = make_constant_policy("Tennis", max_frames=600)
    summary = evaluate_policy(policy, num_episodes=2, seed=0, epsilon=1e-9).summarize()
    assert [result["truncated_episodes"] for result in summary.values()] == [2, 2, 2]
    assert [result["idle_episodes"] for result in summary.values()] == [[0, 1]] * 3
    assert format_scores("Tennis", summary).count("2 truncated") == 3


def test_terminated_episode_is_not_truncated():
    summary = evaluate_policy(make_constant_policy("Breakout"), num_episodes=1, seed=0).summarize()
    assert summary["evaluation"]["truncated_episodes"] == 0
    assert "truncated" not in format_scores("Breakout", summary)


def test_idle_episodes_are_truncated_without_positive_reward():
    outcomes = [((), False), ((), True), (((0, 1), (5, -2)), True), (((0, -1),), True)]
    records = [EpisodeRecord(None, 0, 0, b"", rewards, truncated) for rewards, truncated in outcomes]
    result = EvaluationResult("Tennis", {"evaluation": records}).summarize()["evaluation"]
    assert result["truncated_episodes"] == 3
    assert result["idle_episodes"] == [1, 3]


def test_progress_advances_within_episodes():
    on_progress = mock.Mock()
    evaluate_policy(make_constant_policy("Pong", max_frames=45), num_episodes=1, seed=0, on_progress=on_progress)
    expected = [(0, 2, step_count) for step_count in range(0, 20, 2)] + [(2, 2, 20)]
    assert [call.args for call in on_progress.call_args_list] == expected


def test_progress_display_shows_step_count(capsys):
    ProgressDisplay().show_evaluation(0, 2, 1500)
    assert "1,500 steps" in capsys.readouterr().out


def test_policy_keeps_only_frame_skip_of_training_env_config():
    config = make_config(agent="tiles", frame_skip=3, frame_skip_spread=1, sticky=0.5, noop_starts=False)
    assert LinearPolicy(config).env_spec.config == EnvConfig(frame_skip=3, frame_skip_spread=1)


@pytest.mark.parametrize(("frame_skip", "spread", "expected_step_count"), [(1, 0, 600), (6, 0, 100), (4, 2, 200)])
def test_evaluation_uses_policy_frame_skip_with_same_frame_limit(frame_skip, spread, expected_step_count):
    policy = make_constant_policy("Pong", max_frames=605, frame_skip=frame_skip, frame_skip_spread=spread)
    on_progress = mock.Mock()
    result = evaluate_policy(policy, num_episodes=1, seed=0, on_progress=on_progress)
    assert [len(record.action_history) for (record,) in result.records.values()] == [605, 605]
    _, episode_count, step_count = on_progress.call_args.args
    assert step_count / episode_count == pytest.approx(expected_step_count, abs=10)


@pytest.mark.parametrize(("sticky", "expected_distinct_count"), [(0, 1), (0.25, 3)])
def test_console_state_depends_on_seed_only_in_sticky_episodes(sticky, expected_distinct_count):
    final_observations = set()
    for seed in (0, 1, 2, 2):
        episode = EvaluationEpisode(EnvSpec("Assault"), EpisodeSpec(start_index=0, seed=seed, sticky=sticky))
        for _ in range(100):
            episode.step(0)
        final_observations.add(episode.observation.tobytes())
    assert len(final_observations) == expected_distinct_count


def test_recorded_actions_replay_in_stock_emulator():
    policy = make_constant_policy("Assault", action=2)
    policy.config = make_config(game="Assault")
    result = evaluate_policy(policy, num_episodes=1, seed=1)
    api._record_video(policy, result.get_median_episode(), Path(), mock.Mock(ImageWriter))
    recording = read_json("evaluation_moves.json")
    emulator = ale_py.ALEInterface()
    assert recording["system_random_seed"] == emulator.getInt("system_random_seed")
    emulator.setInt("random_seed", recording["seed"])
    emulator.setFloat("repeat_action_probability", 0)
    emulator.loadROM(ale_py.roms.get_rom_path(recording["game"]))
    emulator.reset_game()
    assert sum(map(emulator.act, recording["actions"])) == recording["score"]
    assert emulator.game_over()
