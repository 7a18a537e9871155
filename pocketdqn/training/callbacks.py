"""Callbacks for checkpoints, periodic evaluation, the CSV logs and TensorBoard."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pocketdqn.errors import Failure, InputError, Stopped
from pocketdqn.runs.checkpoints import Checkpoint, CheckpointStore
from pocketdqn.runs.code_identity import CodeIdentity
from pocketdqn.runs.directory import RunDirectory
from pocketdqn.runs.model import ModelFile
from pocketdqn.storage.state import find_unsupported, get_state, set_state
from pocketdqn.training.preflight import RunPlan
from pocketdqn.training.sources import read_initial_model, select_initial_weights
from pocketdqn.training.state import METRICS_PERIOD, RECENT_EPISODES, Callback, Timer, TrainingState

log = logging.getLogger(__name__)
REFRESH_SECONDS = 30  # between rewrites of the logs and plots
BUILTIN_TAGS = ("score", "moving_average", "length", "epsilon", "steps_per_second")  # in TensorBoard
UNSUPPORTED_HINT = "give it state_dict() and load_state_dict(), or start its name with _ to leave it out"


def get_model_file(state: TrainingState, code: CodeIdentity) -> ModelFile:
    state.require_finite()
    return ModelFile(state.config, state.global_step, state.evaluation_model.state_dict(), code.digests)


@dataclasses.dataclass
class CheckpointCallback(Callback):
    """Restores `checkpoint` at the start, and saves checkpoints and model.pt periodically and at the end."""

    plan: RunPlan
    code: CodeIdentity
    directory: RunDirectory
    store: CheckpointStore
    checkpoint: Checkpoint | None

    def on_training_start(self, state: TrainingState) -> None:
        contents = _collect_state(state) | {"replay": state.replay and state.replay.state_dict()}
        if unsupported := next(find_unsupported(contents), None):
            raise InputError(f"Cannot checkpoint {unsupported}; {UNSUPPORTED_HINT}.")
        if self.checkpoint:
            _restore_state(state, self.checkpoint)
            if state.envs.restarted_indices:  # their last stored steps have become episode ends
                self.store.invalidate_last_segment()
            if state.replay and state.progress_fraction < 1:
                self._schedule_refill(state, is_empty=self.checkpoint.replay is None)
        elif state.config.init_from:
            _load_initial_weights(state, read_initial_model(state.config.init_from))
        self.directory.update_budget(state.config)  # only now, so that a refused resume changes nothing
        self.directory.record_code(self.code, state.global_step)
        self._timer = Timer(state.config.logging.checkpoint_seconds)

    def on_round_end(self, state: TrainingState) -> None:
        if state.should_continue() and self._timer.poll():
            self.save(state)
            self._timer.start_time = time.monotonic()

    def on_training_end(self, state: TrainingState) -> None:
        self.save(state)

    def save(self, state: TrainingState) -> None:
        model = get_model_file(state, self.code)
        self.store.save(state.global_step, _collect_state(state), state.replay, state.is_finished)
        model.write(self.directory.model_path)

    def _schedule_refill(self, state: Any, is_empty: bool) -> None:
        """After an extension, delay learning until the replay has refilled: a nearly empty one ruins the agent."""
        config = state.config
        refill_start = state.global_step - state.replay.storage.add_count * config.env.envs
        is_extended = refill_start > config.observation.calibration_steps
        if is_extended and (is_empty or state.global_step <= state.learning_starts):
            refill_steps = min(config.replay.replay_size, refill_start, (config.budget.steps - refill_start) // 2)
            state.learning_starts = max(config.learning_starts, refill_start + refill_steps, state.global_step)
            self.plan.require_updates(state.learning_starts, "keep the earlier result", refill_start)
            log.info(f"Refilling the replay: learning continues from step {state.learning_starts:,}.")


def _load_initial_weights(state: TrainingState, source: ModelFile) -> None:
    """Load `source` into each of the agent's copies of the model."""
    initial = state.evaluation_model.state_dict()
    weights = select_initial_weights(source, state.config, initial)
    if skipped := [name for name in initial if name not in weights]:
        log.info(f"{', '.join(skipped)} have other shapes in {state.config.init_from}, and start from random values.")
    copies = [value for value in vars(state.agent).values() if type(value) is type(state.evaluation_model)]
    for model in (*copies, state.evaluation_model):
        model.load_state_dict(initial | weights)


def _collect_state(state: TrainingState) -> dict[str, Any]:
    contents = get_state({"agent": state.agent, "games": state.envs})
    contents |= {"run": state.state_dict(), "torch_random": torch.get_rng_state()}
    if (device := state.config.device) != "cpu":
        contents[f"{device}_random"] = torch.get_device_module(device).get_rng_state()
    return contents


def _restore_state(state: Any, checkpoint: Checkpoint) -> None:
    if unsupported := next(find_unsupported(checkpoint.state | {"replay": checkpoint.replay}), None):
        raise InputError(f"The checkpoint could not store {unsupported}; for a new run, {UNSUPPORTED_HINT}.")
    try:
        for key, target in {"run": state, "agent": state.agent, "games": state.envs}.items():
            set_state(target, checkpoint.state[key])
        torch.set_rng_state(checkpoint.state["torch_random"])
        if (device_rng_state := checkpoint.state.get(f"{state.config.device}_random")) is not None:
            torch.get_device_module(state.config.device).set_rng_state(device_rng_state)
        if checkpoint.replay is not None:
            state.replay.load_state_dict(checkpoint.replay)
            checkpoint.restore_tables(state.replay.storage)
            storage = state.replay.storage
            storage.episode_ends[(storage.add_count - 1) % storage.capacity_per_env, state.envs.restarted_indices] = (
                True
            )
        if state.envs.restarted_indices:
            log.warning(f"{state.config.game} does not replay from its seed, so the run continues with new episodes.")
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"The checkpoint does not match the code ({cause}); undo your edits.") from None


@dataclasses.dataclass
class EvaluationCallback(Callback):
    """Saves and evaluates the model whenever `state.evaluation_due` is set. That is not training time."""

    code: CodeIdentity
    run_path: Path
    evaluate_model: Callable[[Path], dict[str, Any]]  # from a model file to its summary

    def on_round_end(self, state: TrainingState) -> None:
        if state.evaluation_due:
            model = get_model_file(state, self.code)
            directory = self.run_path / "evaluations" / f"step-{state.global_step:010}"
            directory.mkdir(parents=True, exist_ok=True)
            model.write(directory / "model.pt")
            with contextlib.suppress(Stopped):  # it stays due for when the run is resumed
                means = {name: result["mean"] for name, result in self.evaluate_model(directory / "model.pt").items()}
                state.evaluations.add_row(step=state.global_step, episode=len(state.episodes.rows), **means)
                state.evaluation_due = False
            state.resume_clock()


class CSVCallback(Callback):
    def __init__(self, run_path: Path) -> None:
        self.run_path = run_path
        self._timer = Timer(REFRESH_SECONDS)

    def on_round_end(self, state: TrainingState) -> None:
        if self._timer.poll():
            try:
                self.on_training_end(state)
            except Failure as error:  # the checkpoint has the rows, so a file that Excel has locked can wait
                log.warning(f"{error} Training continues.")

    def on_training_end(self, state: TrainingState) -> None:
        state.episodes.write_csv(self.run_path / "episodes.csv")
        state.losses.write_csv(self.run_path / "losses.csv")
        if state.evaluations.rows:
            state.evaluations.write_csv(self.run_path / "evaluations.csv")


class TensorBoardCallback(Callback):
    def __init__(self, run_path: Path) -> None:
        self.path = run_path / "tensorboard"
        self._writer: Any = None

    def on_round_end(self, state: TrainingState) -> None:
        step = state.global_step
        if self._writer is None:  # the first call, when any checkpoint has been restored
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(self.path), purge_step=step + 1)  # drops a lost attempt's later events
            self._previous = step, state.train_seconds
            return
        scalars = []
        for age in reversed(range(state.new_episode_count)):
            scores = state.episodes.get_column("score", RECENT_EPISODES + age)
            scores = scores[: len(scores) - age]
            length = state.episodes.get_column("length", age + 1)[0]
            scalars += [("score", scores[-1]), ("moving_average", scores.mean()), ("length", length)]
        if state.losses.rows and state.losses.rows[-1][0] == step:
            tags = [f"update/{name}" if name in BUILTIN_TAGS else name for name in state.losses.columns[1:]]
            scalars += zip(tags, state.losses.rows[-1][1:], strict=True)
        previous_step, previous_seconds = self._previous
        if step // METRICS_PERIOD > previous_step // METRICS_PERIOD and state.train_seconds > previous_seconds:
            speed = (step - previous_step) / (state.train_seconds - previous_seconds)
            scalars += [("epsilon", state.epsilon), ("steps_per_second", speed)]
            self._previous = step, state.train_seconds
        for tag, value in scalars:
            if not math.isnan(value):
                self._writer.add_scalar(tag, value, step)
        if scalars:
            self._writer.flush()  # before a checkpoint covers this step

    def on_training_end(self, state: TrainingState) -> None:
        self._writer.close()
