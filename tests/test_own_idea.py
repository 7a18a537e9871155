"""OVERRIDES, CUSTOM_SETTINGS, --config, --name, extra metrics, frame sizes, --init-from and docs/own-idea.md."""

import json
import os
import re
import shlex
import shutil
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    SMOKE_TEST_ARGS,
    have_same_weights,
    inject_step_callbacks,
    interrupt,
    load_weights,
    make_batch,
    make_default_config,
    read_json,
    simulate_edit,
)

import main
import pocketdqn
from agent import Agent
from pocketdqn import api
from pocketdqn.arguments import parse_arguments
from pocketdqn.config.groups import GROUPS
from pocketdqn.errors import InputError, Stopped
from pocketdqn.runs.code_identity import TOP_LEVEL_MODULES
from pocketdqn.runs.directory import RunDirectory, make_run_name
from pocketdqn.study.grid import make_jobs
from pocketdqn.study.study import Study
from pocketdqn.training.state import TrainingState

CARTPOLE = {"game": "CartPole-v1", "envs": 4, "steps": 1200, "warmup_steps": 400, "evaluation_games": 0}
CARTPOLE_ARGS = [f"--{name.replace('_', '-')}={value}" for name, value in CARTPOLE.items()]
PUBLISHED = {game: ROOT / f"results/reference/fast/{game.lower()}-original-fast-seed0" for game in ("Pong", "Breakout")}
MARKUP_NAME = r"../<b>$\x$ [red] %s"


@pytest.fixture(scope="module")
def baseline_run(tmp_path_factory):
    return main.lab.train(tmp_path_factory.mktemp("baseline") / "run", seed=3, gamma=0.9, **CARTPOLE).path


def write_toml(text):
    Path("idea.toml").write_text(text)
    return Path("idea.toml")


def make_study_jobs(*arguments):
    project = main.get_project()
    lists = parse_arguments(project, ["study", "--out=study", "--seeds=1", *map(str, arguments)])
    del lists["command"]
    out = lists.pop("out")
    return make_jobs(project, lists, lists.pop("seeds"), out)


def resolve_job_flags(job):
    """Return the config that the job's subprocess would train."""
    return make_default_config(**parse_arguments(main.get_project(), list(job.flags)))


def add_metrics(monkeypatch, extra_metrics):
    update = Agent.update

    def update_with_metrics(agent, *arguments):
        metrics, td_errors = update(agent, *arguments)
        return metrics | extra_metrics, td_errors

    monkeypatch.setattr(Agent, "update", update_with_metrics)


def record_figure_texts(monkeypatch):
    """Lay out each saved figure, and collect its title and y labels."""
    texts = []

    def save_figure(figure, *_, **__):
        figure.draw_without_rendering()
        texts.extend([figure.get_suptitle(), *(axes.get_ylabel() for axes in figure.axes)])

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", save_figure)
    return texts


def start_training(**settings):
    """Return the training state just before the first round."""
    states = []

    def record_and_interrupt(state):
        states.append(state)
        interrupt(state)

    first_step = make_default_config(**settings).observation.calibration_steps
    with inject_step_callbacks({first_step: record_and_interrupt}), pytest.raises(Stopped):
        main.lab.train("tuned", envs=2, **settings)
    return states[0]


def list_equal_tensors(model, weights):
    return [name for name, tensor in model.state_dict().items() if torch.equal(tensor.cpu(), weights[name])]


# Precedence and settings files


def test_each_layer_overrides_the_previous(monkeypatch):
    monkeypatch.setattr(main, "OVERRIDES", {"gamma": 0.1, "n_step": 2, "batch_size": 2, "game": "Boxing"})
    config = make_default_config(config=write_toml("n_step = 3\nbatch_size = 3"), batch_size=4)
    values = config.flatten()
    assert [values[name] for name in ("game", "gamma", "n_step", "batch_size")] == ["Boxing", 0.1, 3, 4]


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [("", {}, (None, 7, None)), ("minutes = 2", {}, (None, None, 2)), ("minutes = 2", {"steps": 9}, (9, None, None))],
)
def test_budget_replaces_lower_layers_in_any_unit(monkeypatch, text, flags, expected):
    monkeypatch.setattr(main, "OVERRIDES", {"episodes": 7})
    budget = make_default_config(config=write_toml(text), **flags).budget
    assert (budget.steps, budget.episodes, budget.minutes) == expected


def test_study_applies_each_setting_to_the_agents_that_have_it(monkeypatch):
    monkeypatch.setattr(main, "OVERRIDES", {"learning_rate": 0.5, "seed": "4"})
    jobs = make_study_jobs("--agents=dqn,tiles", "--config", write_toml("alpha = 0.25"))
    values = [resolve_job_flags(job).flatten() for job in jobs]
    assert [(row["learning_rate"], row["alpha"], row["seed"]) for row in values] == [(0.5, None, 4), (None, 0.25, 4)]


def test_study_warns_of_overrides_that_no_agent_has(monkeypatch):
    monkeypatch.setattr(main, "OVERRIDES", {"learning_rate": 0.5})
    monkeypatch.setattr("pocketdqn.training.project.log.warning", (warnings := []).append)
    make_study_jobs("--agents=tiles")
    assert warnings == ["Ignoring learning_rate, which --agent tiles does not have."]


def test_training_warns_of_overrides_that_the_agent_lacks(monkeypatch, run_cli):
    monkeypatch.setattr(main, "OVERRIDES", {"epsilon": 0.5})
    assert "Ignoring epsilon" in run_cli(*CARTPOLE_ARGS).err


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({"gamma": 2}, "OVERRIDES: --gamma: 2 is out of range"), ({"gamma", 0.9}, "OVERRIDES must be a dict")],
)
def test_invalid_overrides_are_refused(monkeypatch, run_cli, overrides, expected):
    monkeypatch.setattr(main, "OVERRIDES", overrides)
    assert expected in run_cli(status=2).err


def test_toml_accepts_bom_crlf_dashes_and_typed_strings():
    text = '\ufeff# idea\r\ngame = "ALE/Boxing-v5"\r\nsteps = "250k"\r\nlearning-rate = 1e-3\r\ndouble = "off"\r\n'
    Path("idea.toml").write_bytes(text.encode())
    expected = make_default_config(game="ALE/Boxing-v5", steps=250_000, learning_rate=1e-3, double=False)
    assert make_default_config(config=Path("idea.toml")) == expected
    assert resolve_job_flags(make_study_jobs("--config=idea.toml")[0]) == expected


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (b"steps = 250k", "not valid TOML in UTF-8: .*line 1"),
        ("steps = 5".encode("utf-16"), "not valid TOML in UTF-8"),
        (b"gama = 0.9", "idea.toml: 'gama' is not a setting; try gamma"),
        (b"[training]\nsteps = 5", r"\[training\] is a table"),
        (b"n_step = [1, 3]", "n_step takes one value"),
        (b"gamma = 2", "idea.toml: --gamma: 2 is out of range"),
    ],
)
def test_invalid_toml_is_refused(run_cli, contents, expected):
    Path("idea.toml").write_bytes(contents)
    assert re.search(expected, run_cli("--config=idea.toml", status=2).err)


def test_missing_settings_file_is_refused(run_cli):
    assert "idea.toml does not exist" in run_cli("--config=idea.toml", status=2).err


def test_config_json_reproduces_weights(baseline_run, run_cli, monkeypatch):
    monkeypatch.setattr(main, "OVERRIDES", {"episodes": 5, "final_gamma": 0.5})
    run_cli("--config", baseline_run / "config.json", "--out=again")
    assert have_same_weights("again", baseline_run)


def test_lab_reproduces_weights_from_a_run(baseline_run):
    assert have_same_weights(main.lab.train(config=main.lab.load(baseline_run)), baseline_run)


def test_study_flags_reproduce_weights_from_config_json(baseline_run, run_cli, monkeypatch):
    monkeypatch.setattr(main, "OVERRIDES", {"final_gamma": 0.5})
    [job] = make_study_jobs("--config", baseline_run / "config.json")
    run_cli(*job.flags, "--out=again")
    assert have_same_weights("again", baseline_run)


def test_misspelt_key_in_config_json_is_refused(baseline_run, run_cli):
    Path("copy.json").write_text(json.dumps(read_json(baseline_run, "config.json") | {"gama": 0.5}))
    assert "try gamma" in run_cli("--config=copy.json", status=2).err


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("lr", "learning_rate"),
        ("total_timesteps", "steps"),
        ("env_id", "game"),
        ("learning_starts", "warmup_steps"),
        ("learnig_rate", "learning_rate"),
    ],
)
def test_every_front_end_suggests_the_setting(run_cli, monkeypatch, typed, expected):
    flag = f"--{typed.replace('_', '-')}"
    suggestion = f"(calls it|nearest are) --{expected.replace('_', '-')}"
    assert re.search(suggestion, run_cli(flag, 1, status=2).err)
    assert re.search(suggestion, run_cli("study", "--out=study", f"{flag}=1", status=2).err)
    assert f"try {expected}" in run_cli("--config", write_toml(f"{typed} = 1"), status=2).err
    with pytest.raises(InputError, match=f"try {expected}"):
        main.lab.train(**{typed: 1})
    monkeypatch.setattr(main, "OVERRIDES", {typed: 1})
    assert f"try {expected}" in run_cli(status=2).err


def test_version_flag_prints_the_version(capsys):
    with pytest.raises(SystemExit):
        main.main(["--version"])
    assert capsys.readouterr().out == f"pocketdqn {pocketdqn.__version__}\n"


# Custom settings


def test_custom_flags_reach_config_json_and_run_settings(monkeypatch, run_cli):
    monkeypatch.setattr(main, "CUSTOM_SETTINGS", {"bonus": 0.0, "depth": 1, "gated": True, "kind": "a"})
    run_cli(*CARTPOLE_ARGS, "--bonus=0.5", "--depth=2k", "--no-gated", "--out=run")
    expected = {"bonus": 0.5, "depth": 2000, "gated": False, "kind": "a"}
    assert read_json("run/config.json").items() >= expected.items()
    assert vars(main.lab.load("run").settings).items() >= expected.items()


def test_custom_setting_is_an_attribute_of_every_group(monkeypatch):
    monkeypatch.setattr(main, "CUSTOM_SETTINGS", {"bonus": 0.0})
    config = make_default_config(bonus=0.5).replace(seed=1)
    assert {group.bonus for group in (config, *(getattr(config, name) for name in GROUPS))} == {0.5}


def test_custom_setting_reaches_environment_workers(monkeypatch):
    def wrap_rewards(env, config):
        return gym.wrappers.TransformReward(env, lambda _: config.bonus)

    monkeypatch.setattr(main, "CUSTOM_SETTINGS", {"bonus": 0.0})
    monkeypatch.setattr(main, "wrap_rewards", wrap_rewards)
    rewards = []
    with inject_step_callbacks({4: lambda state: rewards.extend(state.replay.storage.rewards[0])}):
        main.lab.train(bonus=0.5, **CARTPOLE)
    assert rewards == [0.5] * 4


def test_study_sweeps_custom_settings(monkeypatch):
    monkeypatch.setattr(main, "CUSTOM_SETTINGS", {"bonus": 0.0, "gated": True})
    jobs = make_study_jobs("--bonus", -1, 0.5, "--gated", "off")
    assert [dict(resolve_job_flags(job).custom) for job in jobs] == [{"bonus": x, "gated": False} for x in (-1, 0.5)]
    assert jobs[1].directory.name == "pong-original-fast-bonus-0.5-seed0"


@pytest.mark.parametrize(
    ("defaults", "expected"),
    [
        *(({name: 1}, "not a valid name") for name in ("Bonus", "my-bonus", "no_bonus", 3)),
        *(({name: 1}, "reserved") for name in ("out", "replay", "title", "lambda", "version", "agents", "plan_run")),
        *(({"bonus": default}, "bool, int, float or str") for default in (None, [1])),
        ({"gamma": 0.9}, "move it to OVERRIDES"),
        ({"bonus": float("inf")}, "finite"),
        ({"bonus", 0.5}, "must be a dict"),
    ],
)
def test_invalid_custom_setting_is_refused(monkeypatch, run_cli, defaults, expected):
    monkeypatch.setattr(main, "CUSTOM_SETTINGS", defaults)
    assert expected in run_cli(status=2).err


@pytest.mark.parametrize(("before", "after"), [({}, {"bonus": 0.5}), ({"bonus": 0.5}, {})], ids=["added", "removed"])
def test_stored_run_opens_after_custom_settings_change(monkeypatch, run_cli, before, after):
    monkeypatch.setattr(main, "CUSTOM_SETTINGS", before)
    main.lab.train("run", **CARTPOLE)
    monkeypatch.setattr(main, "CUSTOM_SETTINGS", after)
    run_cli("evaluate", "run", "--evaluation-games=1")
    run_cli("resume", "run", "--steps=2400")
    run_cli("report", "run")
    assert dict(make_default_config(config=Path("run")).custom) == after
    assert main.lab.load("run").settings.bonus == 0.5


def test_study_retries_a_run_without_checkpoint_after_an_edit(monkeypatch):
    project = main.get_project()
    [job] = make_study_jobs(*CARTPOLE_ARGS)
    job.directory.mkdir(parents=True)
    RunDirectory(job.directory).write_config(job.config, project.identify_code(job.config))
    simulate_edit(monkeypatch, "agent.py")
    assert Study(project, None, [job], lambda config: api._plan_run(project, config))._jobs == [job]


# Names and metrics


def test_name_is_literal_text_in_directory_banner_and_plots(monkeypatch, run_cli):
    texts = record_figure_texts(monkeypatch)
    out = run_cli(*CARTPOLE_ARGS, "--name", MARKUP_NAME).out
    assert os.listdir("results") == ["cartpole-v1-..-b-x-red-s-mlp-fast-seed0"]
    assert f"{MARKUP_NAME}: CartPole-v1" in out
    assert sum(text.startswith(MARKUP_NAME) for text in texts) == 2


def test_longest_name_fits_a_directory_name():
    assert len(make_run_name(make_default_config(name="\U00020000" * 60)).encode()) <= 255


@pytest.mark.parametrize("name", ["", "a" * 61, "\x1b[31m"])
def test_invalid_name_is_refused(run_cli, name):
    assert "printable characters" in run_cli(f"--name={name}", status=2).err


def test_extra_metrics_reach_csv_and_plot(monkeypatch):
    texts = record_figure_texts(monkeypatch)
    add_metrics(monkeypatch, {"grad_norm": torch.tensor([2.0]), "self": np.float64(0.5), "ratio": float("inf")})
    run = main.lab.train(**CARTPOLE)
    assert (run.path / "losses.csv").read_text().startswith("step,loss,mean_q,grad_norm,self,ratio\n")
    assert [run.losses[name].tolist() for name in ("grad_norm", "self", "ratio")] == [[2], [0.5], [np.inf]]
    assert "grad_norm" in texts


def test_extra_metrics_reach_tensorboard(monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    add_metrics(monkeypatch, {"grad_norm": 2, "score": 3})
    run = main.lab.train(tensorboard=True, **CARTPOLE)
    accumulator = events.EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [accumulator.Scalars(tag)[0].value for tag in ("grad_norm", "update/score")] == [2, 3]


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"loss": 1, "errors": torch.ones(32)}, r"'errors' has shape \(32,\)"),
        ({"loss": 1, "errors": None}, "'errors' is a NoneType"),
        ({"loss": 1, "step": 1}, "'step' is taken"),
        ({"loss": 1, "Loss": 1}, "'Loss' is taken"),
        ({"loss": 1, "$a,b$": 1}, "is invalid"),
        ({"errors": 1}, "must include `loss`"),
    ],
)
def test_invalid_metric_is_refused(metrics, expected):
    with pytest.raises(InputError, match=expected):
        TrainingState(make_default_config(), None, None, []).record_update(metrics)


# Frame size and stack length

SHAPE_BY_EDIT = {"FRAME_SIZE = 64": (4, 64, 64), "FRAME_SIZE = 50": (4, 50, 50), "STACK_SIZE = 2": (2, 84, 84)}


@pytest.mark.parametrize(("edit", "shape"), SHAPE_BY_EDIT.items())
def test_one_edit_changes_the_input_shape(monkeypatch, edit, shape):
    source = re.sub(rf"(?m)^{edit.split()[0]} = \d+", edit, (ROOT / "preprocessing.py").read_text())
    module = types.ModuleType("edited_preprocessing")  # not importable, so workers receive its code by value
    exec(source, vars(module))
    monkeypatch.setattr(main, "wrap_env", module.wrap_env)
    run = main.lab.train(game="Pong", envs=2, steps=80, warmup_steps=40, evaluation_games=0)
    assert run.player().values(np.zeros((1, *shape), np.uint8)).shape == (1, 6)


@pytest.mark.parametrize("network", ["original", "standard", "dueling", "batchnorm"])
@pytest.mark.parametrize("shape", SHAPE_BY_EDIT.values())
def test_every_cnn_updates_on_edited_input_shape(network, shape):
    agent = Agent(make_default_config(network=network, device="cpu"), gym.spaces.Box(0, 255, shape, np.uint8), 4)
    states = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    metrics, _ = agent.update(agent.prepare_batch(make_batch(states)), 1)
    assert metrics["loss"].isfinite()


# --init-from


@pytest.mark.parametrize("game", PUBLISHED)
def test_init_from_loads_published_agent(game):
    state = start_training(init_from=PUBLISHED[game])
    weights = load_weights(PUBLISHED[game])
    source = RunDirectory(PUBLISHED[game]).read_config()
    for network in (state.agent.online_network, state.agent.target_network, state.evaluation_model):
        assert list_equal_tensors(network, weights) == list(weights)
    assert state.config.game == game
    assert state.config.observation == source.observation


def test_init_from_fills_the_replay_with_the_stored_policy():
    assert start_training(init_from=PUBLISHED["Pong"]).agent.compute_epsilon(16) == pytest.approx(0.01)


def test_published_agent_still_wins_after_first_updates():
    run = main.lab.train(init_from=PUBLISHED["Pong"], steps=5000, anneal_share=0, evaluation_games=0)
    env = run.make_env()
    player = run.player()
    observation, _ = env.reset(seed=0)
    score = 0
    for _ in range(600):
        observation, reward, *_ = env.step(player.predict(observation))
        score += reward
    assert score > 0


def test_init_from_loads_lone_model_file(baseline_run):
    shutil.copy(baseline_run / "model.pt", "agent.pt")
    weights = load_weights(baseline_run)
    assert list_equal_tensors(start_training(init_from="agent.pt").agent.online_network, weights) == list(weights)


def test_init_from_loads_linear_agent(run_cli):
    run_cli(*SMOKE_TEST_ARGS, "--agent=tiles", "--tilings=2", "--out=linear")
    weights = load_weights("linear")
    assert weights["weights"].any()
    assert list_equal_tensors(start_training(init_from="linear").agent.model, weights) == ["weights"]
    assert resolve_job_flags(make_study_jobs("--init-from=linear")[0]).linear.tilings == 2


@pytest.mark.parametrize(
    ("game", "settings"), [("Pong", {"game": "Freeway"}), ("Breakout", {"actions": "NOOP,RIGHT,LEFT"})]
)
def test_init_from_replaces_only_output_layer_for_other_actions(game, settings):
    state = start_training(init_from=PUBLISHED[game], **settings)
    weights = load_weights(PUBLISHED[game])
    assert list_equal_tensors(state.agent.online_network, weights) == [name for name in weights if "trunk" in name]


def test_init_from_inherits_custom_settings(monkeypatch):
    monkeypatch.setattr(main, "CUSTOM_SETTINGS", {"width": 1})
    run = main.lab.train(width=2, **CARTPOLE)
    assert make_default_config(init_from=str(run.path)).width == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--init-from=missing"], "--init-from: missing does not exist"),
        (["--init-from=."], "is not a run"),
        (["--init-from", PUBLISHED["Pong"], "--network=dueling"], "does not fit `dueling`"),
        (["--init-from", PUBLISHED["Pong"], "--agent=tiles"], "does not fit `tiles`"),
        (["--init-from", PUBLISHED["Pong"], "--game=CartPole-v1"], "cannot take observations"),
    ],
)
def test_invalid_init_from_creates_no_files(run_cli, arguments, expected):
    assert expected in run_cli(*arguments, status=2).err
    assert not os.listdir()


# docs/own-idea.md


def apply_diff(path, diff):
    old, new = ("\n".join(line[1:] for line in diff.splitlines() if line[0] != sign) for sign in "+-")
    source = path.read_text()
    assert source.count(old) == 1
    path.write_text(source.replace(old, new))


def test_own_idea_page_leads_to_a_report_on_both_agents(start_process):
    for module in TOP_LEVEL_MODULES:
        shutil.copy(ROOT / f"{module}.py", ".")
    page = (ROOT / "docs/own-idea.md").read_text("utf-8")
    for file_name, language, block in re.findall(r"^In `(\w+\.py)`|^```(\w+)\n(.*?)^```", page, re.S | re.M):
        if file_name:
            edited_path = Path(file_name)
        elif language == "diff":
            apply_diff(edited_path, block)
        else:
            _, script, *arguments = shlex.split(block)
            arguments += ["--steps=1200", "--warmup-steps=400", "--envs=4", "--evaluation-games=1"]
            process = start_process(*arguments, script=script, env=os.environ | {"PYTHONPATH": str(ROOT)})
            output = process.communicate(timeout=600)
            assert process.returncode == 0, output
    runs = [main.lab.load(path) for path in sorted(Path("results/idea").glob("cartpole-*"))]
    expected = [(name, seed) for name in ("baseline", "penalty") for seed in range(3)]
    assert [(run.settings.name, run.settings.seed) for run in runs] == expected
    assert not have_same_weights(runs[0], runs[3])
    assert runs[3].losses["abs_td_error"].all()
    scores = Path("results/idea/report-files/scores.md").read_text("utf-8")
    assert "baseline" in scores
    assert "penalty" in scores
