"""Networks that predict each action's return distribution: C51 and QR-DQN."""

import torch
from torch import Tensor, nn

from pocketdqn.config.groups import LayersConfig
from pocketdqn.errors import InputError
from pocketdqn.kernels.quantile import compute_quantile_losses
from pocketdqn.learning.layers import replace_linear_layers


class CategoricalHead(nn.Module):
    """Bellemare et al. 2017. The outputs are the logits of fixed, evenly spaced returns."""

    DEFAULT_ATOMS = 51

    def __init__(self, num_atoms: int, value_limit: float) -> None:
        super().__init__()
        self.support = nn.Buffer(torch.linspace(-value_limit, value_limit, num_atoms), persistent=False)

    def get_distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the possible returns and their probabilities, each shaped like `outputs`."""
        return self.support.expand_as(outputs), outputs.softmax(dim=-1)

    def compute_q_values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=-1) @ self.support

    def compute_losses(self, outputs: Tensor, next_outputs: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        """Return each transition's KL divergence from the projected distribution of r + gamma Z(s', a')."""
        target_returns = returns[:, None] + discounts[:, None] * self.support
        targets = project_distribution(target_returns, next_outputs.softmax(dim=1), self.support)
        return nn.functional.kl_div(outputs.log_softmax(dim=1), targets, reduction="none").sum(dim=1)


def project_distribution(returns: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Equation 7: split each return's probability between the two nearest atoms of `support`."""
    distances = returns.clamp(support[0], support[-1])[:, :, None] - support
    fractions = (1 - distances.abs() / (support[1] - support[0])).clamp(min=0)
    return (probabilities[:, None] @ fractions)[:, 0]


class QuantileHead(nn.Module):
    """Dabney et al. 2018. Output i of n is the return's quantile at the level (i + 0.5) / n."""

    DEFAULT_ATOMS = 200

    def get_distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs, torch.full_like(outputs, 1 / outputs.shape[-1])

    def compute_q_values(self, outputs: Tensor) -> Tensor:
        return outputs.mean(dim=-1)

    def compute_losses(self, outputs: Tensor, next_outputs: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        """Equation 10 with kappa = 1: the quantile Huber loss, summed over quantiles and averaged over targets."""
        targets = returns[:, None] + discounts[:, None] * next_outputs
        levels = (torch.arange(outputs.shape[1], device=outputs.device) + 0.5) / outputs.shape[1]
        if outputs.is_cpu:
            arrays = compute_quantile_losses(outputs.detach().contiguous().numpy(), targets.numpy(), levels.numpy())
            losses, gradients = map(torch.from_numpy, arrays)
            return losses + (gradients * (outputs - outputs.detach())).sum(dim=1)  # 0, with the kernel's gradient
        return compute_quantile_losses_in_torch(outputs, targets, levels)


def compute_quantile_losses_in_torch(quantiles: Tensor, targets: Tensor, levels: Tensor) -> Tensor:
    errors = targets[:, :, None] - quantiles[:, None]
    huber_losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    return (torch.where(errors < 0, 1 - levels, levels) * huber_losses).mean(dim=1).sum(dim=1)


class DistributionalNetwork(nn.Module):
    """Gives every output of a Q-network a last axis of atoms. `forward` still returns one expected value per action.

    The output layers are the nn.Linear with one unit per action, and a dueling network's with one unit.
    """

    def __init__(self, network: nn.Module, num_actions: int, config: LayersConfig) -> None:
        super().__init__()
        self.head: CategoricalHead | QuantileHead
        if config.head == "categorical":
            num_atoms = config.atoms or CategoricalHead.DEFAULT_ATOMS
            self.head = CategoricalHead(num_atoms, config.value_limit)
        else:
            num_atoms = config.atoms or QuantileHead.DEFAULT_ATOMS
            self.head = QuantileHead()

        def add_atoms(layer: nn.Linear) -> nn.Module:
            if layer.out_features not in (1, num_actions):
                return layer
            linear = nn.Linear(layer.in_features, layer.out_features * num_atoms)
            return nn.Sequential(linear, nn.Unflatten(-1, (layer.out_features, num_atoms)))

        self.network = replace_linear_layers(network, add_atoms)
        self._output_shape = (num_actions, num_atoms)

    def compute_outputs(self, states: Tensor) -> Tensor:
        """Return the head's inputs, of shape (batch, actions, atoms)."""
        outputs = self.network(states)
        if outputs.shape[1:] != self._output_shape:
            raise InputError(
                f"--head expects outputs of shape {self._output_shape} per state, and got {tuple(outputs.shape[1:])}; "
                "end the network with an nn.Linear that has one unit per action."
            )
        return outputs

    def forward(self, states: Tensor) -> Tensor:
        return self.head.compute_q_values(self.compute_outputs(states))
