"""Deep Q-learning on Atari, Doom or any Gymnasium environment.

Choose below, then run `python main.py`; `--help` lists every setting.
"""

import sys

import pocketdqn.system.startup  # noqa: F401 (handles --help and Ctrl-C before the slow imports below)
from agent import Agent, build_network, select_greedy_actions
from networks import NETWORKS
from pocketdqn import cli
from pocketdqn.config.groups import Config
from pocketdqn.envs.vector import SubprocessVectorEnv
from pocketdqn.lab import Lab
from pocketdqn.training.dqn import DQNAlgorithm
from pocketdqn.training.project import Project
from pocketdqn.training.state import TrainingState
from preprocessing import wrap_env, wrap_rewards
from replay_buffer import build_replay_buffer

GAME = "Pong"  # "Pong", "Breakout", "Boxing", "DoomBasic", "CartPole-v1", or see `python main.py games`
NETWORK_TYPE = "original"  # "original" (2013), "standard" (2015), "dueling" (2016), "der" (2019) or "batchnorm"
RECIPE = "fast"  # "fast", "classic", "nips2013", "nature2015", "rainbow", "der", or see docs/recipes.md
OVERRIDES = {}  # existing settings, such as {"learning_rate": 1e-3}
CUSTOM_SETTINGS = {}  # new ones with their defaults, such as {"bonus_scale": 0.0}


def train(config: Config, envs: SubprocessVectorEnv, state: TrainingState) -> None:
    """Algorithm 1 of Mnih et al. 2015: deep Q-learning with experience replay."""
    replay = build_replay_buffer(config, envs.observation_space)
    agent = Agent(config, envs.observation_space, envs.num_actions)
    state.start(agent, replay, evaluation_model=agent.averaged_model.network)  # restores the checkpoint, if any

    while state.should_continue():  # one round: a step in every environment
        # Another core starts loading random minibatches of earlier transitions.
        batches = replay.sample_batches(state.count_due_updates(), state.progress_fraction, agent.prepare_batch)

        # With probability epsilon select a random action, otherwise the one with the highest Q-value.
        observations = envs.get_observations()
        epsilon = agent.compute_epsilon(state.global_step)
        actions = agent.act(observations, epsilon)

        # Execute the actions in the emulators, which run while this core learns.
        envs.step_async(actions)

        # Perform a gradient descent step on each minibatch.
        for batch in batches:
            metrics, td_errors = agent.update(batch, state.anneal_factor)
            replay.update_priorities(batch.indices, td_errors)
            state.record_update(metrics)

        # Every C steps, reset the target network to the online network.
        for _ in range(state.count_due_events(config.update.target_sync_steps, config.update.target_sync_episodes)):
            agent.update_target_network()

        # Observe the rewards, and store the transitions.
        result = envs.step_wait()
        replay.add(observations, actions, result)
        state.record_step(result, epsilon)


def get_project() -> Project:
    """Hand these five files to the package, which never imports them."""
    algorithm = DQNAlgorithm(NETWORKS, train, wrap_env, build_network, select_greedy_actions)
    constants = {"game": GAME, "network": NETWORK_TYPE, "recipe": RECIPE}
    return Project(__file__, constants, algorithm, wrap_rewards, OVERRIDES, CUSTOM_SETTINGS)


def main(arguments: list[str] | None = None) -> int:
    """Run a command line, such as ["--game", "Breakout"], and return its exit status."""
    return cli.run_command(get_project(), arguments)


lab = Lab(get_project)  # from Python: lab.train(game="Breakout"), lab.load(directory), lab.report(directory)

if __name__ == "__main__":
    sys.exit(main())
