"""The training loop's counters, budget and logs, and the callbacks that run between rounds."""

import math
import re
import time
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pocketdqn.config.groups import DQN, Config
from pocketdqn.envs.vector import StepResult, SubprocessVectorEnv
from pocketdqn.errors import InputError, TrainingError
from pocketdqn.evaluation.protocols import get_protocols
from pocketdqn.runs.metrics import MetricsTable
from pocketdqn.storage.state import Stateful
from pocketdqn.system.memory import measure_resident_bytes
from pocketdqn.system.signals import StopSignals

METRICS_PERIOD = 1_000  # steps per row of losses.csv
MEMORY_SAMPLE_SECONDS = 0.5
RECENT_EPISODES = 20  # the window of the moving average that progress lines and TensorBoard show


class Callback:
    def on_training_start(self, state: TrainingState) -> None:
        pass

    def on_round_end(self, state: TrainingState) -> None:
        """Also called once before the first round. Only here is the state consistent enough to be saved."""

    def on_training_end(self, state: TrainingState) -> None:
        """Called when the budget is spent or a stop signal has arrived."""


class Timer:
    def __init__(self, period_seconds: float) -> None:
        self.period_seconds = period_seconds
        self.start_time = time.monotonic()

    def poll(self) -> bool:
        """Return whether the period has passed, and restart if so."""
        if is_due := time.monotonic() - self.start_time >= self.period_seconds:
            self.start_time = time.monotonic()
        return is_due


class TrainingState(Stateful):
    """A round is one step in every environment."""

    STATE_KEYS: ClassVar = {
        "step": "global_step",
        "updates": "num_updates",
        "seconds": "train_seconds",
        "new_episodes": "new_episode_count",
        **{key: key for key in ("epsilon", "learning_starts", "episodes", "losses", "evaluations", "evaluation_due")},
        **{key: key for key in ("metric_sums", "metric_counts", "peak_memory_mb")},
    }

    def __init__(
        self, config: Config, envs: SubprocessVectorEnv, signals: StopSignals, callbacks: list[Callback]
    ) -> None:
        self.config = config
        self.envs = envs
        self.signals = signals
        self._callbacks = callbacks
        self.global_step = config.observation.calibration_steps
        self.num_updates = 0
        self.train_seconds = 0.0
        self.epsilon = 1.0
        self.learning_starts = config.learning_starts
        self.episodes = MetricsTable("step", "seconds", "score", "length", "epsilon")
        self.losses = MetricsTable("step", "loss", "mean_q")
        protocols = get_protocols(config.game, config.evaluation.evaluation_epsilon)
        self.evaluations = MetricsTable("step", "episode", *protocols)
        self.new_episode_count = 0  # in the latest round
        self.evaluation_due = False
        self.peak_memory_mb = 0.0
        self._memory_timer = Timer(MEMORY_SAMPLE_SECONDS)
        self.metric_sums: dict[str, Tensor] = {}  # since the last row of `losses`, on the metrics' own device
        self.metric_counts: dict[str, int] = {}

    def list_transient_attributes(self) -> Collection[str]:
        return ("envs", "signals", "agent", "replay", "evaluation_model")

    def start(self, agent: Any, replay: Any | None, evaluation_model: Any) -> None:
        """Register the objects to checkpoint, and the model to save and evaluate. Then start the clock."""
        self.agent = agent
        self.replay = replay
        self.evaluation_model = evaluation_model
        for callback in self._callbacks:
            callback.on_training_start(self)
        self.envs.get_observations()  # waits for the workers to start
        self.signals.deferred = True
        self.resume_clock()
        self._end_round()

    def should_continue(self) -> bool:
        return self.signals.received is None and not self.is_finished

    def finish(self) -> None:
        """Run the final callbacks, and raise `Stopped` if a signal ended the loop."""
        for callback in self._callbacks:
            callback.on_training_end(self)
        self.signals.deferred = False
        self.signals.raise_if_stopped()

    @property
    def is_finished(self) -> bool:
        return self.progress_fraction >= 1 and not self.evaluation_due

    @property
    def progress_fraction(self) -> float:
        budget = self.config.budget
        return max(
            self.global_step / (budget.steps or math.inf),
            len(self.episodes.rows) / (budget.episodes or math.inf),
            self.train_seconds / 60 / (budget.minutes or math.inf),
        )

    @property
    def anneal_factor(self) -> float:
        """The factor on the learning rate, which falls to 0 over the last anneal_share of the budget."""
        anneal_share = self.config.budget.anneal_share
        return min(1, (1 - self.progress_fraction) / anneal_share) if anneal_share else 1

    def count_due_events(self, step_period: int | None, episode_period: int | None = None) -> int:
        """Return how often a periodic event occurs in this round. Episodes count in the round after they end."""
        num_envs = self.config.env.envs
        step_events = _count_multiples(step_period, self.global_step + num_envs, num_envs)
        return step_events + _count_multiples(episode_period, len(self.episodes.rows), self.new_episode_count)

    def count_due_updates(self) -> int:
        if self.global_step < self.learning_starts:
            return 0
        return self.count_due_events(self.config.update.update_every, self.config.update.update_every_episodes)

    def record_update(self, metrics: Mapping[str, Tensor | float]) -> None:
        self.num_updates += 1
        for name, value in metrics.items():
            if name not in self.metric_sums:
                _require_metric_name(name, [*self.losses.columns, *self.metric_sums])
            self.metric_sums[name] = _convert_metric(name, value) + self.metric_sums.get(name, 0)
            self.metric_counts[name] = self.metric_counts.get(name, 0) + 1
        if "loss" not in self.metric_sums:
            raise InputError(f"The update's metrics ({', '.join(metrics)}) must include `loss`.")

    def record_step(self, result: StepResult, epsilon: float) -> None:
        """Complete the round: advance the counters, log, and run the callbacks."""
        metrics_due = self.count_due_events(METRICS_PERIOD)
        self.evaluation_due = bool(self.count_due_events(self.config.evaluation.evaluate_every))
        self.global_step += self.config.env.envs
        self.epsilon = epsilon
        elapsed_seconds = time.monotonic() - self._start_time
        if self.signals.continue_count == self._continue_count:
            self.train_seconds = elapsed_seconds
        else:  # the process was suspended during this round
            self.resume_clock()
        for score, length in result.episode_statistics:
            values = {"seconds": round(self.train_seconds, 2), "score": score, "length": length}
            self.episodes.add_row(step=self.global_step, epsilon=round(epsilon, 4), **values)
        self.new_episode_count = len(result.episode_statistics)
        self.evaluation_due |= bool(self.count_due_events(None, self.config.evaluation.evaluate_every_episodes))
        if metrics_due and self.metric_sums:
            self.require_finite(check_weights=False)
            means = {name: (total / self.metric_counts[name]).item() for name, total in self.metric_sums.items()}
            self.losses.add_row(**means | {"step": self.global_step})
            self.metric_sums.clear()
            self.metric_counts.clear()
        self._end_round()

    def sample_memory(self) -> None:
        if self._memory_timer.poll() or not self.peak_memory_mb:
            self.peak_memory_mb = max(self.peak_memory_mb, measure_resident_bytes() / 1e6)

    def resume_clock(self) -> None:
        """Continue from `train_seconds`, discarding the time since it was last updated."""
        self._continue_count = self.signals.continue_count
        self._start_time = time.monotonic() - self.train_seconds

    def require_finite(self, check_weights: bool = True) -> None:
        tensors = [self.metric_sums[name] for name in ("loss", "mean_q") if name in self.metric_sums]
        if check_weights:
            modules = [value for value in vars(self.agent).values() if isinstance(value, nn.Module)]
            tensors += [weight for module in modules for weight in module.parameters()]
            tensors += self.evaluation_model.state_dict().values()
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise TrainingError(
                f"The loss or the weights became NaN or infinite by step {self.global_step:,}; try a lower "
                f"{'--learning-rate' if self.config.agent in DQN else '--alpha'}. No checkpoint or model has them."
            )

    def _end_round(self) -> None:
        self.sample_memory()
        for callback in self._callbacks:
            callback.on_round_end(self)


def _require_metric_name(name: Any, columns: list[str]) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w([\w ./-]*\w)?", name):
        raise InputError(f"The metric name {name!r} is invalid; use letters, digits and underscores, as in grad_norm.")
    # The CSV reader ignores letter case.
    if name == "step" or any(column != name and column.lower() == name.lower() for column in columns):
        raise InputError(f"The metric name {name!r} is taken by another column of losses.csv; rename the metric.")


def _convert_metric(name: str, value: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(value).detach()
    except TypeError, ValueError, RuntimeError:
        raise InputError(f"The metric {name!r} is a {type(value).__name__}; return a number or a tensor.") from None
    if tensor.numel() != 1:
        raise InputError(
            f"The metric {name!r} has shape {tuple(tensor.shape)}; reduce it to a scalar, as with .mean()."
        )
    return tensor.squeeze() if tensor.ndim else tensor


def _count_multiples(period: int | None, count: int, increment: int) -> int:
    """Return the number of multiples of `period` in (count - increment, count]."""
    return count // period - (count - increment) // period if period else 0
