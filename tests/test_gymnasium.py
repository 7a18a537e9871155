"""Training on Gymnasium environments, and ALE's game variants."""

import functools
import sys
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from helpers import assert_same_run, inject_step_callbacks, interrupt, make_default_config, read_json
from PIL import Image, ImageSequence

from main import lab
from pocketdqn.config.games import parse_game
from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs import factories
from pocketdqn.envs.atari import load_emulator
from pocketdqn.envs.gym_adapter import GymEnv, GymFamily
from pocketdqn.envs.registry import make_training_env
from pocketdqn.errors import InputError
from pocketdqn.runs.model import read_model
from pocketdqn.storage.files import write_json
from preprocessing import wrap_env, wrap_rewards

SHORT_RUN = {"steps": 400, "envs": 2, "warmup_steps": 200, "batch_size": 16}
SHORT_RUN_ARGS = [f"--{name.replace('_', '-')}={value}" for name, value in SHORT_RUN.items()]
MODULE_WITH_SIDE_EFFECT = "open('imported', 'w').close()\ndef make_env(): pass\n"


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def train_without_plots(directory, **settings):
    with mock.patch("matplotlib.figure.Figure.savefig"):
        return lab.train(out=directory, **SHORT_RUN | settings)


@pytest.fixture(scope="module")
def cartpole_run(tmp_path_factory):
    return train_without_plots(tmp_path_factory.mktemp("cartpole"), game="CartPole-v1", evaluation_games=3)


@pytest.fixture(scope="module")
def lambda_run(tmp_path_factory):
    space = spaces.Dict(cell=spaces.Discrete(3, start=1), speed=spaces.Box(-1, 1, (2,)))
    return train_without_plots(
        tmp_path_factory.mktemp("lambda"), game=lambda: toy_envs.SampleEnv(space), evaluation_games=1
    )


@pytest.fixture(scope="module")
def variant_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("variant")
    return train_without_plots(directory, game="Breakout", mode=12, difficulty=1, evaluation_games=1)


def make_wrapped_env(space):
    config = make_default_config(game="CartPole-v1")
    family = GymFamily("sample", lambda: toy_envs.SampleEnv(space))
    return make_training_env(config, wrap_env, wrap_rewards, 0, family)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CartPole-v0", "CartPole-v0"),
        ("cartpole-V0", "CartPole-v0"),
        (" cart pole ", "CartPole-v1"),
        ("mountain_car", "MountainCar-v0"),
        ("Blackjack-v1", "Blackjack-v1"),
        ("blackjack", "Blackjack"),
        ("my.module:Maze-v0", "my.module:Maze-v0"),
    ],
)
def test_game_spellings(text, expected):
    assert parse_game(text) == expected


@pytest.mark.parametrize(
    ("game", "expected_network"),
    [("FrozenLake-v1", "mlp"), ("toy_envs:make_vector_env", "mlp"), ("toy_envs:ToyCatch-v0", "original")],
)
def test_default_network_follows_observations(game, expected_network):
    assert make_default_config(game=game).network == expected_network


def test_module_in_working_directory_registers_its_id(run_cli):
    source = "import gymnasium, toy_envs\ngymnasium.register('Local-v0', toy_envs.make_vector_env)\n"
    Path("local_registration.py").write_text(source)
    run_cli("--game=local_registration:Local-v0", *SHORT_RUN_ARGS, "--evaluation-games=0", "--out=run")
    assert Path("run/source/local_registration.py").read_text() == source


def test_lambda_is_evaluated_on_raw_rewards(lambda_run):
    assert lambda_run.summary["evaluation"]["scores"] == [3.5]


def test_lambda_run_needs_its_function_in_another_process(lambda_run, monkeypatch):
    factory = factories.find_factory(lambda_run.settings.game)
    monkeypatch.delitem(factories._registered_factories, lambda_run.settings.game)
    with pytest.raises(InputError, match=r"lab\.load\(run, game=function\)"):
        lab.load(lambda_run).player()
    assert lab.load(lambda_run, game=factory).player().action_names == ["0", "1"]


def test_anonymous_functions_get_distinct_names():
    def make_closure(name):
        return lambda: gym.make(name)

    functions = [lambda: gym.make("A-v0"), lambda: gym.make("B-v0"), make_closure("A-v0"), make_closure("B-v0")]
    functions += [functools.partial(gym.make, "FrozenLake-v1", is_slippery=value) for value in (True, False)]
    assert len(set(map(factories.register_factory, functions))) == len(functions)


def test_equal_lambdas_get_the_same_name():
    assert factories.register_factory(lambda: gym.make("A-v0")) == factories.register_factory(lambda: gym.make("A-v0"))


def test_partial_of_gym_make_has_sources():
    factory = functools.partial(gym.make, "FrozenLake-v1", is_slippery=False)
    assert factories.list_factory_sources(factories.register_factory(factory)) == [factory]


def test_function_that_returns_a_shared_environment_is_refused():
    env = toy_envs.make_vector_env()
    with pytest.raises(InputError, match="same environment twice"):
        lab.train(game=lambda: env)


@pytest.mark.parametrize(
    ("space", "expected_shape"),
    [
        (spaces.Box(-np.inf, np.inf, (3,), np.float64), (3,)),
        (spaces.Box(-1, 1, (), np.float64), (1,)),
        (spaces.Discrete(5, start=-2), (5,)),
        (spaces.MultiBinary(3), (3,)),
        (spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([2, 2])]), (7,)),
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1, (2, 2))), (7,)),
        (spaces.Box(0, 255, (5, 5, 3), np.uint8), (75,)),
        (spaces.Box(0, 1, (10, 10, 4), bool), (400,)),
        (spaces.Box(0, 255, (8, 8), np.uint8), (4, 84, 84)),
        (spaces.Box(0, 255, (30, 50, 1), np.uint8), (4, 84, 84)),
        (spaces.Box(0, 255, (30, 50, 4), np.uint8), (4, 84, 84)),
        (spaces.Box(0, 255, (480, 640, 3), np.uint8), (4, 84, 84)),
        (spaces.Box(0, 1, (3, 30, 50)), (4, 84, 84)),
    ],
    ids=str,
)
def test_observation_spaces(space, expected_shape):
    env = make_wrapped_env(space)
    env.reset()
    observation = env.step(1)[0]
    assert observation.shape == expected_shape
    assert observation in env.observation_space


@pytest.mark.parametrize(
    ("convert", "high"),
    [
        (lambda rgb: rgb.transpose(2, 0, 1), 255),
        (lambda rgb: (rgb / 255).astype(np.float32), 1),
        (lambda rgb: rgb.astype(np.float64), 255),
        (lambda rgb: np.asarray(Image.fromarray(rgb).convert("L"))[None], 255),
    ],
)
def test_image_formats_give_the_same_screens(convert, high):
    rgb = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    pixels = convert(rgb)
    space = spaces.Box(0, high, pixels.shape, pixels.dtype.type)
    env = gym.wrappers.TransformObservation(toy_envs.make_vector_env(), lambda _: pixels, space)
    screens = GymEnv("sample", env, 0, EnvConfig()).reset()[0]
    assert np.array_equal(screens[1], Image.fromarray(rgb).convert("L"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("Pendulum-v1", "DQN needs Discrete"),
        ("toy_envs:make_multi_action_env", "DQN needs Discrete"),
        ("toy_envs:make_text_env", "Text observation space"),
        ("toy_envs:make_dict_image_env", "Dict observation space"),
        ("toy_envs:make_stacked_env", "unstacked image"),
        ("toy_envs:make_string", "expected a gymnasium.Env"),
        ("CartPole-v1 --network standard", "--network mlp"),
        ("CartPole-v1 --network batchnorm", "--network mlp"),
        ("toy_envs:CatchEnv --network mlp", "convolutional network"),
        ("toy_envs:CatchEnv --crop-top 32", "all 32 rows"),
        ("CartPole-v1 --crop-top 2", "only for image observations"),
        ("CartPole-v1 --sticky 0.25", "only for Atari"),
        ("CartPole-v1 --mode 1", "only for Atari"),
        ("CartPole-v9", "nearest are CartPole-v"),
        ("Cartpool", "nearest are CartPole-v"),
        ("toy_envs:ToyCatch-v1", "nearest are ToyCatch-v0"),
        ("toy_envs:make_missing_env", "not defined"),
        ("missing_package.envs:Maze-v0", "No module named"),
        ("Breakout --mode 1", "no mode 1"),
        ("Breakout --difficulty 2", "no difficulty 2"),
    ],
)
def test_refusal_leaves_no_files(run_cli, arguments, expected_message):
    assert expected_message in run_cli("--game", *arguments.split(), status=2).err
    assert not list(Path().iterdir())


def test_missing_dependency_is_refused():
    with pytest.raises(InputError, match="No module named 'missing_package'"):
        GymFamily("sample", lambda: __import__("missing_package")).make_env(0, EnvConfig())


def test_environment_without_rendering_has_no_gif(lambda_run):
    assert not list(lambda_run.path.glob("*.gif*"))


def test_watch_refuses_environment_without_rendering(lambda_run, run_cli):
    assert "rgb_array" in run_cli("watch", lambda_run.path, "--save=video.gif", status=2).err
    assert not list(Path().iterdir())


def test_cartpole_trains_without_pygame(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    run_cli("--game=CartPole-v1", *SHORT_RUN_ARGS, "--evaluation-games=1", "--out=run")
    assert not Path("run/evaluation.gif").exists()


def test_gif_renders_the_median_episode(cartpole_run):
    with Image.open(cartpole_run.path / "evaluation.gif") as gif:
        assert gif.size == (600, 400)
        assert gif.n_frames == np.median(cartpole_run.summary["evaluation"]["scores"])


def test_watch_saves_cartpole_video(cartpole_run, run_cli):
    run_cli("watch", cartpole_run.path, "--save=video.gif", "--steps=5")
    with Image.open("video.gif") as gif:
        assert gif.n_frames == 5


def test_evaluate_repeats_cartpole_scores(cartpole_run):
    assert cartpole_run.evaluate() == {"evaluation": cartpole_run.summary["evaluation"]}


@pytest.mark.renders
def test_study_reports_on_cartpole(run_cli):
    run_cli("study", "--games=cartpole", "--seeds=2", *SHORT_RUN_ARGS, "--evaluation-games=2", "--out=study")
    assert len(list(Path("study").glob("*/summary.json"))) == 2
    assert "CartPole-v1" in Path("study/report.html").read_text("utf-8")


def test_resume_is_exact_on_seeded_environment(cartpole_run, run_cli):
    with inject_step_callbacks({300: interrupt}):
        run_cli("--game=CartPole-v1", *SHORT_RUN_ARGS, "--evaluation-games=0", "--out=run", status=130)
    run_cli("resume", "run")
    assert_same_run("run", cartpole_run.path)


def test_every_restart_of_unseeded_environment_ends_its_episodes(run_cli):
    storages = []
    with inject_step_callbacks({100: interrupt}):
        run_cli("--game=toy_envs:make_unseeded_env", *SHORT_RUN_ARGS, "--evaluation-games=0", "--out=run", status=130)
    with inject_step_callbacks({300: interrupt}):
        run_cli("resume", "run", status=130)
    with inject_step_callbacks({380: lambda state: storages.append(state.replay.storage)}):
        output = run_cli("resume", "run")
    assert "continues with new episodes" in output.out + output.err
    steps, envs = np.indices((storages[0].add_count, 2))
    assert np.argwhere(storages[0].is_truncated(steps, envs)).tolist() == [[49, 0], [49, 1], [149, 0], [149, 1]]


def test_pixel_game_is_learned():
    schedule = {"steps": 2400, "warmup_steps": 400, "epsilon_steps": 1200, "target_sync_steps": 200}
    run = lab.train(game=toy_envs.CatchEnv, envs=4, update_every=8, average_updates=0, **schedule)
    assert run.summary["evaluation"]["mean"] >= 0.9  # random play scores -1/3
    with Image.open(run.path / "evaluation.gif") as gif:
        assert (255, 0, 0) in [color for _, color in gif.convert("RGB").getcolors()]


@pytest.mark.parametrize("variant", [{"mode": 12}, {"difficulty": 1}])
def test_variant_changes_training_environment(variant):
    def play_steps(**flags):
        env = make_training_env(make_default_config(game="Breakout", **flags), lambda env, _: env, wrap_rewards, 0)
        env.reset()
        return np.array([env.step(action)[0] for action in np.random.default_rng(0).integers(4, size=300)])

    assert not np.array_equal(play_steps(**variant), play_steps())


def replay_moves(run, variant):
    moves = read_json(run.path, "evaluation_moves.json")
    emulator = load_emulator("Breakout", moves["seed"], EnvConfig(**{name: moves[name] for name in variant}))
    score = sum(map(emulator.act, moves["actions"]))
    return score, emulator


def test_evaluation_moves_replay_in_the_variant(variant_run):
    score, emulator = replay_moves(variant_run, ["mode", "difficulty"])
    assert [score] == variant_run.summary["evaluation"]["scores"]
    assert emulator.game_over()


def test_gif_shows_the_variant(variant_run):
    def count_different_pixels(variant):
        screen = replay_moves(variant_run, variant)[1].getScreenRGB()
        return (last_frame != screen).any(axis=2).sum()

    with Image.open(variant_run.path / "evaluation.gif") as gif:
        *_, last_frame = (np.asarray(frame.convert("RGB"))[::2, ::2] for frame in ImageSequence.Iterator(gif))
    assert count_different_pixels(["mode", "difficulty"]) < count_different_pixels([])


@pytest.mark.parametrize(
    "game",
    [
        "os:getcwd",
        "numpy:seterr",
        "pip.__main__:main",
        "main:main",
        "main:Lab",
        "pocketdqn.system.compute:list_devices",
    ],
)
def test_library_function_is_never_selected(game):
    with pytest.raises(InputError, match="library"):
        factories.find_factory(game)


def test_library_function_imported_by_script_is_never_selected(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "seterr", np.seterr, raising=False)
    with pytest.raises(InputError, match="library"):
        factories.find_factory("python:seterr")


@pytest.mark.parametrize(
    ("working_directory", "file_name", "module"),
    [
        (".", "run/source/foreign.py", "run.source.foreign"),
        (".", "run/__init__.py", "run.foreign"),
        ("run", "run/foreign.py", "foreign"),
        ("run/source", "run/source/foreign.py", "foreign"),
    ],
)
@pytest.mark.parametrize("has_config", [True, False])
def test_stored_run_never_imports_its_own_files(
    cartpole_run, monkeypatch, tmp_path, working_directory, file_name, module, has_config
):
    Path("run/source").mkdir(parents=True)
    Path(file_name).write_text(MODULE_WITH_SIDE_EFFECT)
    model = read_model(cartpole_run.path / "model.pt")
    model = model._replace(config=model.config.replace(game=f"{module}:make_env"))
    model.write(Path("run/model.pt"))
    if has_config:
        write_json(Path("run/config.json"), model.config.flatten())
    monkeypatch.chdir(working_directory)
    monkeypatch.syspath_prepend(Path.cwd())  # as in a notebook
    with pytest.raises(InputError, match="never imported"):
        lab.load(tmp_path / "run/model.pt").player()
    assert not Path("imported").exists()
    sys.modules.pop("run", None)
    sys.modules.pop("run.source", None)
