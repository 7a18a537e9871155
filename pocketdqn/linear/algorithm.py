"""The linear agents' training loop, policy and `Algorithm`."""

from typing import Any

import numpy as np

from pocketdqn.config.groups import SARSA, Config
from pocketdqn.envs.vector import SubprocessVectorEnv
from pocketdqn.evaluation.policy import Policy
from pocketdqn.linear.features import make_features
from pocketdqn.linear.model import LinearModel, Transition, softmax
from pocketdqn.linear.policy_plot import plot_policy
from pocketdqn.linear.reinforce import Reinforce
from pocketdqn.linear.sarsa import Sarsa
from pocketdqn.linear.tracking import wrap_env
from pocketdqn.training.algorithm import Algorithm, EnvProbe
from pocketdqn.training.state import TrainingState


@np.errstate(all="ignore")  # TrainingState reports a divergence
def train(config: Config, envs: SubprocessVectorEnv, state: TrainingState) -> None:
    compute_features = make_features(config)
    is_sarsa = config.agent in SARSA
    agent = (Sarsa if is_sarsa else Reinforce)(config, compute_features, envs.num_actions)
    state.start(agent, None, evaluation_model=agent.model)

    while state.should_continue():
        observations = envs.get_observations()
        features = compute_features(observations)
        is_learning = state.global_step >= state.learning_starts
        actions = agent.act(features) if is_learning else agent.rng.integers(envs.num_actions, size=len(features))
        envs.step_async(actions)
        result = envs.step_wait()
        epsilon = 1.0
        if is_learning:
            epsilon = config.linear.epsilon if is_sarsa else 0.0
            for metrics in agent.learn(Transition(observations, features, actions, *result[:3]), state.anneal_factor):
                state.record_update(metrics)
        state.record_step(result, epsilon)


class LinearPolicy(Policy):
    def __init__(self, config: Config) -> None:
        super().__init__(config, wrap_env)
        self.compute_features = make_features(config)
        self.model = LinearModel(self.compute_features.size, len(self.action_names))

    def values(self, states: np.ndarray) -> np.ndarray:
        values = self.model(self.compute_features(states))
        return values if self.config.agent in SARSA else softmax(values)


class LinearAlgorithm(Algorithm):
    def __init__(self) -> None:
        self.train = train
        self.wrap_env = wrap_env
        self.policy_plots = {"policy.png": plot_policy}
        self.learner_cores = 0

    def estimate_memory(self, config: Config, probe: EnvProbe, free_bytes: float) -> tuple[float, str]:
        weight_bytes = 4 * make_features(config).size * probe.num_actions
        return 4 * (config.env.envs + 16) * weight_bytes, "wider tiles or bases"  # a trace per env, copied when saving

    def load_policy(self, config: Config, weights: Any) -> LinearPolicy:
        policy = LinearPolicy(config)
        policy.model.load_state_dict(weights)
        return policy
