"""The evaluation protocols: full episodes with raw returns, at the policy's own frame skip."""

import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np

from pocketdqn.config.groups import STICKY_PROBABILITY
from pocketdqn.envs.atari import MAX_NOOPS
from pocketdqn.envs.registry import get_env_family
from pocketdqn.evaluation.episode import EnvSpec, EpisodeBatch, EpisodeRecord, EpisodeSpec
from pocketdqn.evaluation.policy import Policy
from pocketdqn.system.compute import get_cpu_count
from pocketdqn.system.worker import Worker

MIN_EPISODES_PER_WORKER = 4  # with fewer, starting a worker costs more than it saves
MAX_WORKERS = 8
MAX_EPISODES = 1_000

type ProgressHook = Callable[[int, int, int], None]  # (finished episodes, total episodes, steps in all episodes)


class EvaluationResult(NamedTuple):
    game: str
    records: dict[str, list[EpisodeRecord]]  # by protocol, which is the key in summary.json

    def get_median_episode(self) -> EpisodeRecord:
        records = sorted(self.records["evaluation"], key=lambda record: record.episode_return)
        return records[(len(records) - 1) // 2]

    def summarize(self) -> dict[str, Any]:
        summary: dict[str, Any] = {}
        for protocol, records in self.records.items():
            returns = [record.episode_return for record in records]
            summary[protocol] = {
                "mean": statistics.fmean(returns),
                "scores": returns,
                "truncated_episodes": sum(record.truncated for record in records),
                "idle_episodes": [index for index, record in enumerate(records) if record.is_idle],
            }
            if protocol == "evaluation" and get_env_family(self.game).is_deterministic:
                summary[protocol]["distinct_games"] = len({record.rewards for record in records})
            else:
                error = statistics.stdev(returns) / math.sqrt(len(returns)) if len(returns) > 1 else None
                summary[protocol]["standard_error"] = error
        return summary


def get_protocols(game: str, epsilon: float) -> dict[str, dict[str, Any]]:
    """Return each protocol's name, and the fields in which its EpisodeSpec differs from a seeded, greedy one."""
    protocols: dict[str, dict[str, Any]] = {"evaluation": {}}
    if get_env_family(game).is_deterministic:
        protocols = {"evaluation": {"seed": 0}, "sticky_evaluation": {"sticky": STICKY_PROBABILITY}}
    if epsilon:
        protocols["epsilon_evaluation"] = {"epsilon": epsilon}
    return protocols


def _get_episode_seed(run_seed: int, index: int) -> int:
    seeds = np.random.default_rng([run_seed, 3]).integers(2**31, size=MAX_EPISODES)
    return int(seeds[index]) if index < MAX_EPISODES else index % 2**31


def make_episode_spec(env_spec: EnvSpec, run_seed: int, index: int, sticky: float) -> EpisodeSpec:
    """Return episode `index` of a run's sticky evaluation, or of its plain one if `sticky` is 0."""
    spec = EpisodeSpec(index % MAX_NOOPS, _get_episode_seed(run_seed, index), sticky)
    return spec if sticky else spec._replace(**get_protocols(env_spec.game, epsilon=0)["evaluation"])


def evaluate_policy(
    policy: Policy, num_episodes: int, seed: int, epsilon: float = 0.0, on_progress: ProgressHook = lambda *_: None
) -> EvaluationResult:
    """Play `num_episodes` under each protocol. Identical specs are played once."""
    base_specs = [EpisodeSpec(index % MAX_NOOPS, _get_episode_seed(seed, index)) for index in range(num_episodes)]
    protocols = get_protocols(policy.env_spec.game, epsilon)
    specs = {name: [spec._replace(**changes) for spec in base_specs] for name, changes in protocols.items()}
    records = _play_episodes(policy, list(dict.fromkeys(itertools.chain(*specs.values()))), on_progress)
    return EvaluationResult(policy.env_spec.game, {name: [records[spec] for spec in specs[name]] for name in specs})


def count_evaluation_workers(episode_count: int) -> int:
    return max(1, min(get_cpu_count(), MAX_WORKERS, episode_count // MIN_EPISODES_PER_WORKER))


def _play_episodes(policy: Policy, specs: list[EpisodeSpec], on_progress: ProgressHook) -> dict[EpisodeSpec, Any]:
    worker_count = count_evaluation_workers(len(specs))
    records: dict[EpisodeSpec, EpisodeRecord] = {}
    step_count = 0
    with contextlib.ExitStack() as stack:
        workers = {}
        for index in range(worker_count):
            worker = Worker(functools.partial(EpisodeBatch, policy.env_spec, specs[index::worker_count]))
            stack.callback(worker.close)
            worker.call_async("step", [])
            workers[worker.connection] = worker
        while workers:  # the other workers step while the policy acts for one
            connection: Any = wait(list(workers))[0]
            observations, new_records = workers[connection].call_wait()
            records |= new_records
            on_progress(len(records), len(specs), step_count)
            step_count += len(observations)
            if len(observations):
                workers[connection].call_async("step", policy.act(observations).tolist())
            else:
                del workers[connection]
    return records
