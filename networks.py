"""Q-networks: a batch of states in, one value per action out.

Edit them freely, or add your own to NETWORKS. `Trunk` is an `nn.Sequential` that runs faster on a
CPU up to the first layer that it does not support, and as plain torch from there.
"""

from collections.abc import Callable

from torch import Tensor, nn

from pocketdqn.trunk import InputNormalization, Trunk


class NIPSDQNNetwork(nn.Module):
    """Mnih et al. 2013, "Playing Atari with Deep Reinforcement Learning"."""

    def __init__(self, stack_size: int, num_actions: int, normalize: InputNormalization) -> None:
        super().__init__()
        self.trunk = Trunk(
            normalize,
            nn.Conv2d(stack_size, 16, kernel_size=8, stride=4),  # 84x84 to 20x20
            nn.ReLU(),
            nn.Conv2d(16, 32, kernel_size=4, stride=2),  # to 9x9
            nn.ReLU(),
            nn.Flatten(),
            nn.LazyLinear(256),
            nn.ReLU(),
        )
        self.q_values = nn.Linear(256, num_actions)

    def forward(self, states: Tensor) -> Tensor:
        return self.q_values(self.trunk(states))


def build_nature_trunk(stack_size: int, normalize: InputNormalization, hidden_size: int) -> Trunk:
    return Trunk(
        normalize,
        nn.Conv2d(stack_size, 32, kernel_size=8, stride=4),  # 84x84 to 20x20
        nn.ReLU(),
        nn.Conv2d(32, 64, kernel_size=4, stride=2),  # to 9x9
        nn.ReLU(),
        nn.Conv2d(64, 64, kernel_size=3, stride=1),  # to 7x7
        nn.ReLU(),
        nn.Flatten(),
        nn.LazyLinear(hidden_size),
        nn.ReLU(),
    )


class NatureDQNNetwork(nn.Module):
    """Mnih et al. 2015, "Human-level control through deep reinforcement learning"."""

    def __init__(self, stack_size: int, num_actions: int, normalize: InputNormalization) -> None:
        super().__init__()
        self.trunk = build_nature_trunk(stack_size, normalize, hidden_size=512)
        self.q_values = nn.Linear(512, num_actions)

    def forward(self, states: Tensor) -> Tensor:
        return self.q_values(self.trunk(states))


class DuelingNetwork(nn.Module):
    """Wang et al. 2016, "Dueling Network Architectures for Deep Reinforcement Learning"."""

    def __init__(self, stack_size: int, num_actions: int, normalize: InputNormalization) -> None:
        super().__init__()
        self.trunk = build_nature_trunk(stack_size, normalize, hidden_size=2 * 512)  # both streams, side by side
        self.value = nn.Linear(512, 1)
        self.advantages = nn.Linear(512, num_actions)

    def forward(self, states: Tensor) -> Tensor:
        value_stream, advantage_stream = self.trunk(states).chunk(2, dim=1)
        return combine_streams(self.value(value_stream), self.advantages(advantage_stream))


def combine_streams(value: Tensor, advantages: Tensor) -> Tensor:
    return value + advantages - advantages.mean(dim=1, keepdim=True)


class DataEfficientNetwork(nn.Module):
    """Van Hasselt et al. 2019, "When to use parametric models in reinforcement learning?": a small dueling network."""

    def __init__(self, stack_size: int, num_actions: int, normalize: InputNormalization) -> None:
        super().__init__()
        self.trunk = Trunk(
            normalize,
            nn.Conv2d(stack_size, 32, kernel_size=5, stride=5),  # 84x84 to 16x16
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=5, stride=5),  # to 3x3
            nn.ReLU(),
            nn.Flatten(),
            nn.LazyLinear(2 * 256),
            nn.ReLU(),
        )
        self.value = nn.Linear(256, 1)
        self.advantages = nn.Linear(256, num_actions)

    def forward(self, states: Tensor) -> Tensor:
        value_stream, advantage_stream = self.trunk(states).chunk(2, dim=1)
        return combine_streams(self.value(value_stream), self.advantages(advantage_stream))


class BatchNormNetwork(nn.Module):
    """A small network that has BatchNorm after each convolution, as is common for Doom."""

    def __init__(self, stack_size: int, num_actions: int, normalize: InputNormalization) -> None:
        super().__init__()
        self.trunk = Trunk(
            normalize,
            nn.Conv2d(stack_size, 16, kernel_size=8, stride=4, bias=False),  # 84x84 to 20x20
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, kernel_size=4, stride=2, bias=False),  # to 9x9
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 32, kernel_size=3, stride=2, bias=False),  # to 4x4
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Flatten(),
            nn.LazyLinear(256),
            nn.ReLU(),
        )
        self.q_values = nn.Linear(256, num_actions)

    def forward(self, states: Tensor) -> Tensor:
        return self.q_values(self.trunk(states))


class MLPNetwork(nn.Module):
    """For vector observations."""

    def __init__(self, input_size: int, num_actions: int, normalize: nn.Module) -> None:
        super().__init__()
        self.trunk = nn.Sequential(normalize, nn.Linear(input_size, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
        self.q_values = nn.Linear(128, num_actions)

    def forward(self, states: Tensor) -> Tensor:
        return self.q_values(self.trunk(states))


NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "original": NIPSDQNNetwork,
    "standard": NatureDQNNetwork,
    "dueling": DuelingNetwork,
    "der": DataEfficientNetwork,
    "batchnorm": BatchNormNetwork,
    "mlp": MLPNetwork,
}
