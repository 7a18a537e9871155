"""Parsing, validating and resolving settings."""

import os

import numpy as np
import pytest
import torch
from helpers import make_config, make_default_config
from hypothesis import given
from hypothesis import strategies as st

import main
from pocketdqn.arguments import COMMANDS
from pocketdqn.config import groups
from pocketdqn.config.additions import describe_game_row
from pocketdqn.config.games import ATARI_GAMES, GAMES
from pocketdqn.config.groups import GROUPS, SETTINGS, Config, format_flag
from pocketdqn.config.recipes import RECIPES
from pocketdqn.config.resolve import get_config_notices
from pocketdqn.errors import InputError


@pytest.mark.parametrize(
    ("text", "expected_game"),
    [
        (" pong ", "Pong"),
        ("Space Invaders", "SpaceInvaders"),
        ("space_invaders", "SpaceInvaders"),
        ("Ms. Pac-Man", "MsPacman"),
        ("Q*bert", "Qbert"),
        ("Montezuma's Revenge", "MontezumaRevenge"),
        ("H.E.R.O.", "Hero"),
        ("Up'n Down", "UpNDown"),
        ("doom basic", "DoomBasic"),
        ("VizdoomBasic-v1", "DoomBasic"),
        ("Doom: Defend the Centre", "DoomDefendTheCenter"),
        ("VizdoomDefendCenter-v0", "DoomDefendTheCenter"),
        ("health_gathering", "DoomHealthGathering"),
    ],
)
def test_game_name_is_normalized(text, expected_game):
    config = make_config(game=text)
    assert config.game == expected_game
    assert config == make_config(game=expected_game)


def test_numpy_scalars_are_converted_to_python_values():
    actual = make_config(
        learning_rate=np.logspace(-5, -3, 3)[2],
        gamma=np.float32(0.9),
        steps=np.linspace(0, 1e5, 3)[1],
        seed=np.int64(3),
        double=np.False_,
    )
    assert repr(actual) == repr(make_config(learning_rate=0.001, gamma=0.9, steps=50_000, seed=3, double=False))


@pytest.mark.parametrize(
    ("env_id", "min_frame_skip", "max_frame_skip", "sticky"),
    [
        ("ALE/Pong-v5", 4, 4, 0.25),
        ("ale_py:ALE/Pong-v5", 4, 4, 0.25),
        ("PongNoFrameskip-v4", 4, 4, 0),
        ("PongNoFrameskip-v0", 4, 4, 0.25),
        ("PongDeterministic-v4", 4, 4, 0),
        ("SpaceInvadersDeterministic-v4", 3, 3, 0),
        ("pong-v4", 2, 4, 0),
        ("Pong-v0", 2, 4, 0.25),
    ],
)
def test_gymnasium_id_implies_frame_skip_and_sticky(env_id, min_frame_skip, max_frame_skip, sticky):
    config = make_config(game=env_id)
    assert config.env.frame_skip - config.env.frame_skip_spread == min_frame_skip
    assert config.env.frame_skip == max_frame_skip
    assert config.env.sticky == sticky
    assert config.exploration.late_sticky == 0
    assert f"{max_frame_skip} frames per step" in " ".join(get_config_notices(config, env_id))
    assert make_config(game=env_id, sticky=0.1).env.sticky == 0.1


@pytest.mark.parametrize(
    "value", ["1500000", "1.5e6", "1.5E6", "1500k", "1.5M", "1,500,000", "1_500_000", "1 500 000", 1.5e6]
)
def test_integer_parser_accepts_common_notations(value):
    assert make_config(steps=value).budget.steps == 1_500_000


@given(st.sampled_from(list(SETTINGS)), st.text() | st.from_regex(r"[-0-9.,_ekm]{1,9}", fullmatch=True))
def test_arbitrary_text_round_trips_or_raises_input_error(name, text):
    try:
        config = make_config(**{name: text})
    except InputError as error:
        assert "--" in str(error)
    else:
        assert Config.from_flat(config.flatten()) == config


@pytest.mark.parametrize("group", GROUPS)
def test_config_group_validates_each_field(group):
    for name in vars(GROUPS[group]()):
        with pytest.raises(InputError, match=f"^{format_flag(name)}: "):
            GROUPS[group](**{name: -1})


@pytest.mark.parametrize(
    ("group_class", "values", "expected_message"),
    [
        (groups.BudgetConfig, {"steps": None}, "one of --steps, --episodes, --minutes"),
        (groups.ExplorationConfig, {"late_sticky": 0.25}, "without --late-steps"),
        (groups.UpdateConfig, {"update_every": None}, "one of --update-every"),
        (groups.UpdateConfig, {"target_sync_steps": None}, "one of --target-sync-steps"),
        (groups.UpdateConfig, {"target_network": False}, "without --target-network"),
        (groups.EnvConfig, {"frame_skip_spread": 4}, "less than --frame-skip"),
        (groups.ObservationConfig, {"follow": "both"}, "--fade-scenery"),
        (Config, {"replay": groups.ReplayConfig(replay_size=10)}, "--replay-size must be at least 192"),
    ],
)
def test_config_group_validates_field_combinations(group_class, values, expected_message):
    with pytest.raises(InputError, match=expected_message):
        group_class(**values)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--game Brekout", "Breakout"),
        ("--game Pong-ram-v4", "nearest are Pong"),
        ("--game Pong-v9", "v5"),
        ("--game Warlords", "two players"),
        ("--game Space Invaders", "quotes"),
        ("--network duelling", "nearest is dueling"),
        ("--recipe clasic", "nearest is classic"),
        ("--step 5", "--steps"),
        ("evalute x", "evaluate"),
        ("--steps 1.5", "whole number"),
        ("--steps 250.000", "thousands"),
        ("--steps 1,5", "not a number"),
        ("--steps 1e30", "1,000,000,000"),
        ("--steps -5", "out of range"),
        ("--envs 100000", "1,024"),
        ("--learning-rate nan", "not a number"),
        ("--sticky 0,25", "not a number"),
        ("--sticky 2", "0.99"),
        ("--replay-size 10", "at least 416"),
        ("--replay-size 1e9 --steps 1e9 --game SpaceInvaders", "GB of memory"),
        ("--double --no-target-network", "--target-network"),
        ("--recipe nips2013 --target-sync-steps 5", "--target-network"),
        ("--game DoomBasic --sticky 0.25", "only for Atari"),
        ("--recipe classic --late-sticky 0.25", "--late-steps"),
        ("--game DoomBasik", "DoomBasic"),
        ("--steps 2000", "--warmup-steps (3,000)"),
        ("--recipe classic --steps 50k", "--warmup-steps (50,000)"),
        ("--steps 300 --warmup-steps 0", "at least 385"),
        ("--agent tiles --steps 500 --warmup-steps 500", "--warmup-steps (500)"),
        ("study --out s --steps 2000", "--warmup-steps"),
        ("resume missing", "does not exist"),
        ("evaluate .", "no config.json"),
    ],
)
def test_invalid_arguments_exit_2_without_creating_files(run_cli, arguments, expected_message):
    assert expected_message in run_cli(*arguments.split(), status=2).err
    assert not os.listdir()


def test_unavailable_device_exits_2(run_cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "use cpu" in run_cli("--device", "CUDA", status=2).err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {"game": "MsPacman", "steps": 1_000_000, "double": True}),
        ("--game Boxing --game Pong --double --no-double", {"game": "Pong", "steps": 1_500_000, "double": False}),
        ("--minutes 2", {"game": "MsPacman", "steps": None, "double": True}),
    ],
)
def test_last_flag_overrides_constants_and_recipe(run_cli, monkeypatch, arguments, expected):
    actual = {}

    def capture_config(_algorithm, config, _wrap_rewards):
        actual.update(config.flatten())
        raise InputError("Training is skipped.")

    monkeypatch.setattr("pocketdqn.api.plan_run", capture_config)
    for name, value in {"GAME": "ms. pac-man", "NETWORK_TYPE": "Dueling", "RECIPE": "Classic"}.items():
        monkeypatch.setattr(main, name, value)
    run_cli(*arguments.split(), status=2)
    assert actual["network"] == "dueling"
    assert actual["recipe"] == "classic"
    assert {name: actual[name] for name in expected} == expected


def capture_help(capsys, *flags):
    with pytest.raises(SystemExit):
        main.main([*flags, "--help"])
    return capsys.readouterr().out


def test_help_lists_every_setting(capsys):
    assert set(map(format_flag, SETTINGS)) <= set(capture_help(capsys).replace(",", " ").split())


def test_help_lists_commands_before_setting_groups(capsys):
    first_words = [line.split()[0] for line in capture_help(capsys).splitlines() if line.strip()]
    command_indices = [first_words.index(command) for command in COMMANDS]
    group_indices = [first_words.index(f"{group}:") for group in ("agent", *GROUPS)]
    assert max(command_indices) < min(group_indices)


@pytest.mark.parametrize(("flags", "expected"), [([], "[340,000]"), (["--game", "Breakout"], "[400,000]")])
def test_help_shows_resolved_values(capsys, flags, expected):
    assert f"over all environments {expected}" in " ".join(capture_help(capsys, *flags).split())


def test_games_command_lists_every_game(run_cli):
    assert run_cli("games").out.split() == GAMES
    assert len(GAMES) > 100


@pytest.mark.parametrize(
    ("flags", "expected_sticky", "expected_epsilon"),
    [
        ({}, 0.25, 0.001),
        ({"sticky": 0}, 0, 0.001),
        ({"epsilon_end": 0.1}, 0.25, None),
        ({"sticky": 0, "late_sticky": 0.5}, 0.5, 0.001),
    ],
)
def test_sticky_and_epsilon_flags_disable_recipe_late_values(flags, expected_sticky, expected_epsilon):
    exploration = make_config(game="Pong", **flags).exploration
    assert exploration.late_sticky == expected_sticky
    assert exploration.late_epsilon == expected_epsilon


def test_budget_below_late_steps_gives_notice():
    assert "late settings have no effect" in next(get_config_notices(make_config(game="Pong", steps=1000), "Pong"))


def test_fast_has_same_settings_for_all_atari_games_but_pong():
    expected = make_default_config(game="Alien")
    games = [game for game in ATARI_GAMES if make_default_config(game=game).find_differences(expected, ["game"])]
    assert games == ["Pong"]


@pytest.mark.parametrize(("game", "other_flags"), [("Breakout", set()), ("Pong", {"--input-gain"})])
@pytest.mark.parametrize(("network", "learning_rate"), [("standard", 4e-4), ("dueling", 3e-4)])
def test_larger_network_has_lower_rate_and_same_budget(game, other_flags, network, learning_rate):
    small, large = (make_default_config(game=game, network=name) for name in ("original", network))
    assert set(small.find_differences(large)) == {"--network", "--learning-rate"} | other_flags
    assert large.optimization.learning_rate == learning_rate


def test_game_row_description_omits_overridden_values():
    description = describe_game_row(make_default_config(game="Pong", n_step=3))
    assert "--negative-scale 0.4" in description
    assert "--n-step" not in description
    assert describe_game_row(make_default_config(game="Breakout")) == ""


def test_network_size_row_extends_game_row():
    small = make_config(game="Pong", network="original")
    large = make_config(game="Pong", network=" Standard")
    assert large.optimization.learning_rate < small.optimization.learning_rate
    assert large.replay.recency == small.replay.recency
    assert large.replay.recency > 1


@pytest.mark.parametrize(("flags", "expected_rate"), [({"learning_rate": 0.5}, 0.5), ({"recipe": "classic"}, 2.5e-4)])
def test_flag_or_other_recipe_overrides_network_size_row(flags, expected_rate):
    assert make_config(game="Pong", network="standard", **flags).optimization.learning_rate == expected_rate


def test_network_size_row_ignores_network_name(monkeypatch):
    monkeypatch.setitem(main.NETWORKS, "custom", type("CustomNetwork", (main.NETWORKS["standard"],), {}))
    expected = make_config(game="Pong", network="standard").replace(network="custom")
    assert make_config(game="Pong", network="custom") == expected


@pytest.mark.parametrize(
    ("constant", "flags", "expected"),
    [("original", {}, "standard"), ("dueling", {}, "dueling"), ("original", {"network": "original"}, "original")],
)
def test_paper_recipe_uses_paper_network_unless_overridden(monkeypatch, constant, flags, expected):
    monkeypatch.setattr(main, "NETWORK_TYPE", constant)
    assert make_default_config(recipe="nature2015", **flags).network == expected


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_resolves_and_has_only_known_settings(recipe):
    assert make_default_config(recipe=recipe).recipe == recipe
    assert RECIPES[recipe].keys() <= SETTINGS.keys()
