"""The DQN agent: epsilon-greedy acting, the Double DQN loss and the target network."""

import copy
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from networks import NETWORKS
from pocketdqn.config.groups import Config, LayersConfig, OptimizerConfig, UpdateConfig
from pocketdqn.learning.augmentation import shift_batch
from pocketdqn.learning.distributional import DistributionalNetwork
from pocketdqn.learning.exploration import ActionRepeater
from pocketdqn.learning.layers import NoisyLinear, enable_noise, replace_linear_layers
from pocketdqn.learning.optimizer import AveragedModel, RMSProp, interpolate_weights
from pocketdqn.storage.state import Stateful
from pocketdqn.system.compute import upload
from pocketdqn.trunk import build_normalization, list_trunks, precompute_plans
from replay_buffer import SampleIndices, TransitionBatch


class TensorBatch(NamedTuple):
    """A TransitionBatch on the agent's device."""

    indices: SampleIndices
    states: Tensor
    actions: Tensor
    returns: Tensor
    discounts: Tensor
    next_states: Tensor
    importance_weights: Tensor
    next_target_q_values: Tensor | None  # Q_target(s', a) for every a; None without a target network


class Agent(Stateful):
    # Checkpoint key: attribute. Public attributes that you add are checkpointed under their own names.
    STATE_KEYS: ClassVar = {
        "actions": "num_actions",
        "random": "rng",
        "online": "online_network",
        "target": "target_network",
        "average": "averaged_model",
        "optimiser": "optimizer",
        "updates": "num_updates",
    }

    def __init__(self, config: Config, observation_space: Box, num_actions: int) -> None:
        torch.manual_seed(config.seed)
        self.config = config
        self.num_actions = num_actions
        self.rng = np.random.default_rng([config.seed, 2])
        self.online_network = build_network(config, observation_space, num_actions)
        self.target_network = copy.deepcopy(self.online_network)
        self.averaged_model = AveragedModel(self.online_network, config.update.average_updates)  # saved and evaluated
        self.optimizer = build_optimiser(self.online_network, config.optimization)
        self.num_updates = 0
        enable_noise(self.online_network, self.rng)  # extension: noisy layers, if there are any
        if config.exploration.explore_repeat > 1:  # extension
            self.action_repeater = ActionRepeater(config.env.envs, config.exploration.explore_repeat)

    def act(self, observations: np.ndarray, epsilon: float) -> np.ndarray:
        """Return, per environment, a random action with probability epsilon and otherwise argmax_a Q(s, a)."""
        actions = self.rng.integers(self.num_actions, size=len(observations))
        is_greedy = self.rng.random(len(observations)) >= epsilon
        if self.config.exploration.explore_repeat > 1:  # extension
            actions, is_greedy = self.action_repeater.hold_choices(actions, is_greedy, self.rng)
        if is_greedy.any():
            actions[is_greedy] = select_greedy_actions(self.online_network, observations[is_greedy])
        return actions

    def update(self, batch: TensorBatch, anneal_factor: float) -> tuple[dict[str, Tensor], Tensor]:
        """Take one gradient step. Return scalar metrics by name, and each transition's TD error."""
        compute_loss = compute_td_loss if self.config.layers.head == "scalar" else compute_distributional_loss
        loss, td_errors, chosen_q_values = compute_loss(self.online_network, batch, self.config.update)
        self.optimizer.zero_grad()
        loss.backward()
        if self.config.update.clip_gradient_norm:
            nn.utils.clip_grad_norm_(self.online_network.parameters(), self.config.update.clip_gradient_norm)
        self.optimizer.param_groups[0]["lr"] = self.compute_learning_rate(anneal_factor)
        self.optimizer.step()
        self.averaged_model.update(self.online_network)
        self.num_updates += 1
        return {"loss": loss, "mean_q": chosen_q_values.mean()}, td_errors

    def update_target_network(self) -> None:
        """Copy the online weights, or with target_tau below 1, move that fraction of the way to them."""
        interpolate_weights(self.target_network, self.online_network, self.config.update.target_tau)

    def compute_epsilon(self, global_step: int) -> float:
        """Return 1 during the warm-up, then a linear decay to epsilon_end, and late_epsilon from late_steps on."""
        config = self.config.exploration
        if global_step < self.config.learning_starts and not self.config.init_from:  # a stored policy plays instead
            return 1.0
        if config.late_epsilon is not None and config.late_steps is not None and global_step >= config.late_steps:
            return config.late_epsilon
        return 1 - (1 - config.epsilon_end) * min(1, global_step / config.epsilon_steps)

    def compute_learning_rate(self, anneal_factor: float) -> float:
        """Return learning_rate, warmed up linearly over ramp_updates and capped by anneal_factor."""
        config = self.config.optimization
        return config.learning_rate * min(anneal_factor, (self.num_updates + 1) / (config.ramp_updates + 1))

    def prepare_batch(self, batch: TransitionBatch) -> TensorBatch:
        """Convert `batch`. This runs beside `update`, so it must not read the online weights or draw random numbers."""
        if self.config.replay.random_shift:  # extension
            batch = shift_batch(batch, self.config)
        tensors = (upload(array, self.config.device) for array in batch[1:])
        states, actions, returns, discounts, next_states, weights = tensors
        states, next_states = precompute_plans(self.online_network, states, next_states)
        next_q_values = None
        if self.config.update.target_network:
            predict = compute_q_values if self.config.layers.head == "scalar" else compute_distributions
            next_q_values = predict(self.target_network, next_states)
        return TensorBatch(batch.indices, states, actions, returns, discounts, next_states, weights, next_q_values)


def compute_td_loss(network: nn.Module, batch: TensorBatch, config: UpdateConfig) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss on y - Q(s, a), and for each transition that TD error and Q(s, a).

    2013:       y = r + gamma Q_online(s', argmax_a Q_online(s', a))
    2015:       y = r + gamma Q_target(s', argmax_a Q_target(s', a))
    Double DQN: y = r + gamma Q_target(s', argmax_a Q_online(s', a))
    """
    next_q_values = batch.next_target_q_values
    if next_q_values is None:
        next_q_values = compute_q_values(network, batch.next_states)
    next_selection_q_values = compute_q_values(network, batch.next_states) if config.double else next_q_values
    next_actions = next_selection_q_values.argmax(dim=1, keepdim=True)
    td_targets = batch.returns + batch.discounts * next_q_values.gather(1, next_actions)[:, 0]

    q_values = set_training_mode(network, True)(batch.states)
    chosen_q_values = q_values.gather(1, batch.actions[:, None])[:, 0]
    if config.error_sharing:
        chosen_q_values = share_td_error(chosen_q_values, q_values, config.error_sharing)

    if config.loss == "huber":  # quadratic up to an error of 1, and linear beyond
        losses = nn.functional.huber_loss(chosen_q_values, td_targets, reduction="none")
    else:
        losses = (td_targets - chosen_q_values).square() / 2
    return (batch.importance_weights * losses).mean(), td_targets - chosen_q_values.detach(), chosen_q_values


@torch.no_grad()
def compute_q_values(network: nn.Module, states: Tensor) -> Tensor:
    """Return Q(s, a) for every action, without gradients."""
    return set_training_mode(network, False)(states)


def select_greedy_actions(network: nn.Module, observations: np.ndarray) -> np.ndarray:
    states = torch.from_numpy(observations).to(next(network.parameters()).device)
    return compute_q_values(network, states).argmax(dim=1).cpu().numpy()


def build_network(config: Config, observation_space: Box, num_actions: int) -> nn.Module:
    normalize = build_normalization(config, observation_space)
    network = NETWORKS[config.network](observation_space.shape[0], num_actions, normalize)
    network = extend_network(network, num_actions, config.layers).to(config.device)
    for trunk in list_trunks(network):
        trunk.use_sparse_kernels = not config.dense
    return network


def build_optimiser(network: nn.Module, settings: OptimizerConfig) -> torch.optim.Optimizer:
    """Return any torch optimizer. `Agent.update` sets its learning rate before each step."""
    if settings.optimizer == "adam":
        return torch.optim.Adam(network.parameters(), settings.learning_rate, eps=settings.adam_epsilon, fused=True)
    return RMSProp(
        network.parameters(),
        settings.learning_rate,
        decay=settings.rmsprop_decay,
        epsilon=settings.rmsprop_epsilon,
        centered=settings.rmsprop_centered,
        debiased=settings.rmsprop_debiased,
    )


def set_training_mode[Network: nn.Module](network: Network, training: bool) -> Network:
    """Switch layers such as dropout and BatchNorm, skipping the module traversal if the mode is unchanged."""
    return network if network.training == training else network.train(training)


# Extensions that are not in the DQN papers.


def extend_network(network: nn.Module, num_actions: int, config: LayersConfig) -> nn.Module:
    """Apply --head and --noisy."""
    if config.head != "scalar":
        network = DistributionalNetwork(network, num_actions, config)
    if config.noisy:
        replace_linear_layers(network, lambda layer: NoisyLinear(layer, config.noise_scale))
    return network


def compute_distributional_loss(network: Any, batch: TensorBatch, config: UpdateConfig) -> tuple[Tensor, ...]:
    """Like compute_td_loss, where each Q-value is a return distribution. A transition's loss is its TD error."""
    rows = torch.arange(len(batch.actions), device=batch.actions.device)
    next_outputs = batch.next_target_q_values
    if next_outputs is None:
        next_outputs = compute_distributions(network, batch.next_states)
    selection_outputs = compute_distributions(network, batch.next_states) if config.double else next_outputs
    next_actions = network.head.compute_q_values(selection_outputs).argmax(dim=1)

    outputs = set_training_mode(network, True).compute_outputs(batch.states)
    chosen_outputs = outputs[rows, batch.actions]
    if config.error_sharing:
        chosen_outputs = share_td_error(chosen_outputs, outputs, config.error_sharing)

    next_chosen_outputs = next_outputs[rows, next_actions]
    losses = network.head.compute_losses(chosen_outputs, next_chosen_outputs, batch.returns, batch.discounts)
    return (batch.importance_weights * losses).mean(), losses.detach(), network.head.compute_q_values(chosen_outputs)


@torch.no_grad()
def compute_distributions(network: Any, states: Tensor) -> Tensor:
    """Return a DistributionalNetwork's outputs, of shape (batch, actions, atoms), without gradients."""
    return set_training_mode(network, False).compute_outputs(states)


def share_td_error(chosen_q_values: Tensor, q_values: Tensor, fraction: float) -> Tensor:
    """Send `fraction` of the gradient to every action, as a dueling value stream does. The value is unchanged."""
    return chosen_q_values + fraction * (q_values - q_values.detach()).sum(dim=1)
