"""One function per command. The command line and `lab` are thin front ends for these."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pocketdqn.config.additions import describe_additions, describe_game_row
from pocketdqn.config.groups import BUDGETS, DEFAULTS, DQN, RESUME_MUTABLE_SETTINGS, Config, format_flag, parse_setting
from pocketdqn.config.resolve import get_config_notices
from pocketdqn.errors import Failure, InputError, Stopped, TrainingError
from pocketdqn.evaluation.episode import EpisodeRecord
from pocketdqn.evaluation.policy import Policy
from pocketdqn.evaluation.protocols import ProgressHook, evaluate_policy
from pocketdqn.linear.algorithm import LinearAlgorithm, LinearPolicy
from pocketdqn.runs.checkpoints import CheckpointStore
from pocketdqn.runs.code_identity import TRAINING_ONLY_KEYS
from pocketdqn.runs.directory import RunDirectory, require_same_run, select_run_directory
from pocketdqn.runs.model import find_model_path, read_model
from pocketdqn.storage.files import write_json
from pocketdqn.system.compute import configure_torch, list_devices, set_torch_threads
from pocketdqn.system.signals import StopSignals
from pocketdqn.training.algorithm import Algorithm
from pocketdqn.training.callbacks import CheckpointCallback, CSVCallback, EvaluationCallback, TensorBoardCallback
from pocketdqn.training.preflight import RunPlan, plan_run, resolve_device
from pocketdqn.training.project import Project
from pocketdqn.training.sources import read_initial_model, select_initial_weights
from pocketdqn.training.state import Callback, TrainingState
from pocketdqn.visualization import plots, video
from pocketdqn.visualization.callbacks import ImageWriter, PlotCallback
from pocketdqn.visualization.progress import ProgressCallback, ProgressDisplay, format_scores

log = logging.getLogger(__name__)
BANNER_SETTINGS = ("learning_rate", "alpha", "batch_size", "update_every", "n_step", "gamma", "input_gain", "envs")


def train(project: Project, signals: StopSignals, out: Path | None = None, **flags: Any) -> Path:
    """Train and evaluate an agent, or continue the same unfinished run. Return its directory."""
    plan = _plan_new_run(project, project.resolve_config(flags))
    project.warn_unused_settings(flags, {plan.config.agent})
    for notice in get_config_notices(plan.config, str((project.constants | project.merge_settings(flags))["game"])):
        log.info(notice)
    code = project.identify_code(plan.config)
    directory = select_run_directory(plan.config, code, out)
    with directory.lock():
        select_run_directory(plan.config, code, directory.path)  # again, now that no other process can take it
        if directory.is_unused():
            directory.write_config(plan.config, code)
        else:
            log.info(f"Continuing the unfinished run in {directory.path}: its settings and code are unchanged.")
        store = CheckpointStore(directory.path, plan.config)
        _run_training(project, signals, CheckpointCallback(plan, code, directory, store, store.load()))
    return directory.path


def resume(project: Project, signals: StopSignals, run: Path, steps: int | None = None) -> None:
    directory = RunDirectory.from_path(run)
    with directory.lock():
        config = directory.read_config().add_custom_defaults(project.custom_defaults)
        finished_steps = directory.read_finished_steps()
        is_new_budget = steps not in (None, config.budget.steps)
        if finished_steps is not None and not is_new_budget:
            log.info(f"{directory.path} is finished, at {finished_steps:,} steps. A larger --steps extends it.")
            return
        if steps:
            config = config.replace(steps=steps, episodes=None, minutes=None)
        store = CheckpointStore(directory.path, config)
        checkpoint = store.load()
        config = store.config
        if finished_steps is not None and checkpoint is None:
            raise InputError(f"{store.path} is missing, so this run can be evaluated but not extended.")
        if is_new_budget and checkpoint and steps <= (step := checkpoint.state["run"]["step"]):
            raise InputError(f"--steps is the run's total, and it has already taken {step:,}; give more than that.")
        if config.device not in list_devices():  # the run started on another machine
            config = config.replace(device="auto")
        plan = _plan_run(project, config)
        store.config = plan.config
        code = project.identify_code(config)
        if edited := directory.find_code_changes(code):
            log.warning(f"{', '.join(edited)} changed since this run began; it continues with the current code.")
        _run_training(project, signals, CheckpointCallback(plan, code, directory, store, checkpoint))


def evaluate(project: Project, run: Path, device: str = "auto", **flags: Any) -> dict[str, Any]:
    """Evaluate a stored model without changing any file. `flags` override its evaluation settings and seed."""
    if flags.get("evaluation_games") == 0:
        raise InputError("--evaluation-games 0 would evaluate nothing; use 1 or more.")
    policy = load_policy(project, run, device)
    config = policy.config.replace(**flags)
    num_episodes = config.evaluation.evaluation_games or DEFAULTS["evaluation_games"]
    with _configure_torch(config), ProgressDisplay() as display:
        epsilon = config.evaluation.evaluation_epsilon
        summary = evaluate_policy(policy, num_episodes, config.seed, epsilon, display.show_evaluation).summarize()
    log.info(format_scores(config.task, summary))
    return summary


def load_policy(project: Project, run: Path, device: str = "auto") -> Policy:
    """Load the model in `run`, which is a run directory or a model file."""
    path = find_model_path(run)
    directory = RunDirectory(path.parent)
    model = read_model(path)
    if path == directory.model_path and directory.config_path.exists():
        require_same_run(path, model.config, directory.read_config(), RESUME_MUTABLE_SETTINGS)
    changes = project.identify_code(model.config).find_changes(model.sources)
    if edited := [name for name in changes if name not in TRAINING_ONLY_KEYS]:
        log.warning(f"{', '.join(edited)} changed since {path} was trained, so its scores may differ.")
    config = resolve_device(model.config.add_custom_defaults(project.custom_defaults), device)
    try:
        return _select_algorithm(project, config).load_policy(config, model.weights)
    except RuntimeError, TypeError, ValueError:
        raise InputError(f"The stored weights do not fit `{config.learner}`; undo your edits.") from None


# The next five commands import their modules lazily, to keep every other launch fast.


def export(project: Project, run: Path, out: Path) -> None:
    from pocketdqn.evaluation.export import export_policy, require_export_path

    require_export_path(out)
    policy = load_policy(project, run, "cpu")
    export_policy(policy, out)
    log.info(f"{out} maps a batch from {policy.observation_space} to Q-values for {', '.join(policy.action_names)}.")


def watch(project: Project, run: Path, save: Path | None = None, sticky: float = 0.0, **options: Any) -> None:
    from pocketdqn.interactive.watch import watch_policy

    policy = load_policy(project, run, "cpu")
    policy.config.replace(sticky=sticky)  # raises for Doom
    with _configure_torch(policy.config):
        watch_policy(policy, save, sticky, **options)


def play(project: Project, game: str | None = None, **options: Any) -> None:
    from pocketdqn.interactive.play import play_episodes

    play_episodes(parse_setting("game", game or project.overrides.get("game") or project.constants["game"]), **options)


def report(project: Project, directories: list[Path], out: Path | None = None) -> Path:
    from pocketdqn.report.html import write_report

    page_path, messages = write_report(directories, out, project.dqn.count_parameters, project.custom_defaults)
    log.info("\n".join([*messages, f"The report is {page_path}"]))
    return page_path


def study(project: Project, signals: StopSignals, out: Path, **options: Any) -> None:
    from pocketdqn.report.html import select_page_path
    from pocketdqn.study.study import run_study

    if out.is_file() or RunDirectory(out).config_path.exists():
        raise InputError(f"{out} is a file or a single run; give --out a directory for the study's runs.")
    page_path = select_page_path([], out / "report.html")
    write_report = functools.partial(report, project, [out], page_path)
    with configure_torch(flush_denormal=False):
        run_study(project, signals, out, functools.partial(_plan_new_run, project), write_report, **options)


def _select_algorithm(project: Project, config: Config) -> Algorithm:
    return project.dqn if config.agent in DQN else LinearAlgorithm()


def _plan_run(project: Project, config: Config) -> RunPlan:
    return plan_run(_select_algorithm(project, config), config, project.wrap_rewards)


def _plan_new_run(project: Project, config: Config) -> RunPlan:
    """Also refuse --init-from weights that do not fit, before there is a run directory."""
    plan = _plan_run(project, config)
    if config.init_from:
        model: Any
        if config.agent in DQN:
            model = project.dqn.build_network(plan.config, plan.probe.observation_space, plan.probe.num_actions)
        else:
            model = LinearPolicy(plan.config).model
        select_initial_weights(read_initial_model(config.init_from), plan.config, model.state_dict())
    return plan


def _configure_torch(config: Config) -> contextlib.AbstractContextManager[None]:
    return configure_torch(flush_denormal=config.flatten()["optimizer"] != "rmsprop")  # its kernel avoids denormals


def _run_training(project: Project, signals: StopSignals, checkpointer: CheckpointCallback) -> None:
    plan = checkpointer.plan
    config = plan.config
    directory = checkpointer.directory
    images = ImageWriter()
    log.info(_format_banner(checkpointer))
    if config.calibration:
        log.info(config.calibration.describe())
    with _add_resume_hint(project, directory, config), _configure_torch(config), ProgressDisplay() as display:

        def on_progress(*counts: int) -> None:
            signals.raise_if_stopped()
            state.sample_memory()
            display.show_evaluation(*counts)

        def evaluate_periodically(model_path: Path) -> dict[str, Any]:
            gif_writer = images if config.evaluation.periodic_gifs else None
            return _evaluate_model(plan, model_path, config.evaluation.periodic_games, on_progress, gif_writer)

        callbacks: list[Callback] = [EvaluationCallback(checkpointer.code, directory.path, evaluate_periodically)]
        if config.logging.tensorboard:
            callbacks.append(TensorBoardCallback(directory.path))
        callbacks += [ProgressCallback(display), checkpointer]
        callbacks += [CSVCallback(directory.path), PlotCallback(directory.path, images)]
        with plan.start_envs() as envs, set_torch_threads(plan.algorithm.warm_up(config, plan.probe)):
            state = TrainingState(config, envs, signals, callbacks)
            plan.algorithm.train(config, envs, state)
            state.finish()
        _write_results(plan, state, directory, images, on_progress)
    images.raise_errors()


def _write_results(
    plan: RunPlan, state: TrainingState, directory: RunDirectory, images: ImageWriter, on_progress: ProgressHook
) -> None:
    config = plan.config
    if not state.num_updates:
        raise TrainingError(
            f"The budget ended at step {state.global_step:,}, before any update (--warmup-steps is "
            f"{config.exploration.warmup_steps:,}), so there is no result; give a larger budget."
        )
    for name, plot in plan.algorithm.policy_plots.items():
        policy = plan.algorithm.load_policy(config, state.evaluation_model.state_dict())
        images.write(plot, directory.path / name, policy)
    summary = {}
    if config.evaluation.evaluation_games:
        summary = _evaluate_model(plan, directory.model_path, config.evaluation.evaluation_games, on_progress, images)
        images.write(plots.plot_rewards, directory.path / "rewards.png", state, summary)
    speed = state.global_step / state.train_seconds
    totals = {"steps": state.global_step, "updates": state.num_updates, "train_seconds": round(state.train_seconds, 2)}
    totals |= {"steps_per_second": round(speed, 1), "peak_memory_mb": round(state.peak_memory_mb)}
    write_json(directory.summary_path, totals | summary)  # last, since it marks the run as finished
    log.info(f"Trained for {state.global_step:,} steps in {state.train_seconds:,.0f} s ({speed:,.0f} steps/s).")
    if summary:
        log.info(format_scores(config.task, summary))
    log.info(f"Results are in {directory.path}")


def _evaluate_model(
    plan: RunPlan, model_path: Path, num_episodes: int, on_progress: ProgressHook, images: ImageWriter | None
) -> dict[str, Any]:
    """Return the model's summary. Given `images`, also record its median episode beside it."""
    config = plan.config
    policy = plan.algorithm.load_policy(config, read_model(model_path).weights)
    with set_torch_threads(1):
        result = evaluate_policy(policy, num_episodes, config.seed, config.evaluation.evaluation_epsilon, on_progress)
        if images:
            _record_video(policy, result.get_median_episode(), model_path.parent, images)
    return result.summarize()


def _record_video(policy: Policy, episode: EpisodeRecord, directory: Path, images: ImageWriter) -> None:
    if replay := policy.env_spec.family.describe_replay(episode.replay_seed):
        replay |= {
            name: value for name in ("mode", "difficulty") if (value := getattr(policy.config.env, name)) is not None
        }
        replay |= {"score": episode.episode_return, "actions": list(episode.action_history)}
        write_json(directory / "evaluation_moves.json", replay, indent=None)
    images.write(video.write_episode_gif, directory / "evaluation.gif", policy, episode)


def _format_banner(checkpointer: CheckpointCallback) -> str:
    config = checkpointer.plan.config
    values = config.flatten()
    budget = " or ".join(f"{values[unit]:,.10g} {unit}" for unit in BUDGETS if values[unit])
    start = f", from step {checkpointer.checkpoint.state['run']['step']:,}" if checkpointer.checkpoint else ""
    settings = " ".join(f"{format_flag(name)} {values[name]:g}" for name in BANNER_SETTINGS if values[name] is not None)
    settings += "".join(f" {format_flag(name)} {value}" for name, value in config.custom)
    return (
        f"{config.title}: {budget} on {config.device}{start}.\n{describe_additions(config)}\n"
        f"{describe_game_row(config)}Settings: {settings}\n"
        f"Expected memory: {checkpointer.plan.expected_bytes / 1e9:.1f} GB. Directory: {checkpointer.directory.path}"
    )


@contextlib.contextmanager
def _add_resume_hint(project: Project, directory: RunDirectory, config: Config) -> Iterator[None]:
    steps = config.budget.steps
    budget_flags = () if directory.read_config().budget.steps == steps else ("--steps", str(steps))
    try:
        yield
    except (Stopped, Failure) as error:
        if error.resumable:
            error.add_note(f"To continue: {project.format_command('resume', str(directory.path), *budget_flags)}")
        raise
