"""Train Stable-Baselines3's DQN on Pong for the duration of a pocketdqn run, and evaluate it by the same protocols.

python benchmarks/peer_score.py RUN FILE

RUN is a default run from this machine. FILE receives the scores as JSON.
"""

import dataclasses
import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3
from common import read_summary
from peer import make_peer_envs
from recordings import get_default_config

from pocketdqn.evaluation.episode import EnvSpec
from pocketdqn.evaluation.protocols import evaluate_policy
from pocketdqn.system.compute import configure_torch, get_cpu_count
from preprocessing import wrap_env

# The Atari settings of RL Baselines3 Zoo 2.9.2, which uses one environment.
ZOO_STEPS = 10_000_000
ZOO_SETTINGS = {
    "buffer_size": 100_000,
    "learning_rate": 1e-4,
    "batch_size": 32,
    "learning_starts": 100_000,
    "target_update_interval": 1_000,
    "train_freq": 4,
    "gradient_steps": 1,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.01,
}
# It trains on the Nature paper's uncropped observations, so the evaluation uses that recipe's preprocessing.
ENV_SPEC = EnvSpec("Pong", wrap_env=functools.partial(wrap_env, config=get_default_config("Pong", "nature2015")))


@dataclasses.dataclass(frozen=True)
class PeerPolicy:
    """The part of `Policy` that `evaluate_policy` uses."""

    model: stable_baselines3.DQN
    env_spec: EnvSpec

    def act(self, states: np.ndarray) -> np.ndarray:
        return self.model.predict(states, deterministic=True)[0]


def train_and_evaluate(seconds: float) -> dict[str, Any]:
    model = stable_baselines3.DQN("CnnPolicy", make_peer_envs("Pong", num_envs=1), device="cpu", seed=0, **ZOO_SETTINGS)
    start_time = time.perf_counter()
    model.learn(ZOO_STEPS, callback=lambda *_: time.perf_counter() - start_time < seconds)
    train_seconds = time.perf_counter() - start_time
    totals = {"steps": model.num_timesteps, "updates": model._n_updates, "train_seconds": train_seconds}
    with configure_torch(flush_denormal=False):
        result = evaluate_policy(PeerPolicy(model, ENV_SPEC), num_episodes=30, seed=0)
    metadata = {"version": stable_baselines3.__version__, "settings": ZOO_SETTINGS, "seed": 0, "cores": get_cpu_count()}
    return metadata | totals | result.summarize()


if __name__ == "__main__":
    run_directory, output_path = map(Path, sys.argv[1:])
    summary = train_and_evaluate(read_summary(run_directory)["train_seconds"])
    output_path.write_text(json.dumps(summary, indent=2) + "\n")
