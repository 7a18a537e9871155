"""Feature vectors x(s) by tile coding and radial basis functions: Sutton and Barto, sections 9.5.4 and 9.5.5."""

from typing import NamedTuple, Protocol

import numpy as np

from pocketdqn.config.groups import Config


class Axis(NamedTuple):
    low: float  # this dimension of a state is clipped to [low, high]
    high: float
    width: float  # the tile width, or the spacing of the basis centers


class Features(Protocol):
    size: int

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """Map (batch, dimensions) to (batch, size). Dimensions without an Axis are ignored."""


class TileCoding:
    """Binary features: in each of `tiling_count` offset grids, the tile that contains the state is 1."""

    def __init__(self, axes: list[Axis], tiling_count: int) -> None:
        self.low, self.high, self.width = np.array(axes, float).T
        self.shape = (tiling_count, *map(int, np.ceil((self.high - self.low) / self.width) + 1))
        # The displacement vector (1, 3, 5, ...) avoids the diagonal artifacts of uniform offsets.
        self.offsets = np.outer(np.arange(tiling_count), 2 * np.arange(len(axes)) + 1) % tiling_count / tiling_count
        self.size = int(np.prod(self.shape, dtype=float))

    def __call__(self, states: np.ndarray) -> np.ndarray:
        coordinates = (states[:, None, : len(self.low)].clip(self.low, self.high) - self.low) / self.width
        tiles = (coordinates + self.offsets).astype(int)  # (batch, tilings, axes)
        active_indices = np.ravel_multi_index((np.arange(len(self.offsets)), *tiles.transpose(2, 0, 1)), self.shape)
        features = np.zeros((len(states), self.size), np.float32)
        np.put_along_axis(features, active_indices, 1, axis=1)
        return features


class RadialBasisFunctions:
    """Gaussians centered on a regular grid, normalized so that each state's features sum to 1."""

    SIGMA = 0.6  # the standard deviation, in units of Axis.width

    def __init__(self, axes: list[Axis]) -> None:
        self.axes = axes
        self.centers = []
        for low, high, width in axes:
            indices = np.arange(np.ceil((high - low) / width) + 1)
            self.centers.append((low + high) / 2 + width * (indices - indices.mean()))
        self.size = int(np.prod([len(centers) for centers in self.centers], dtype=float))

    def __call__(self, states: np.ndarray) -> np.ndarray:
        features = np.ones((len(states), 1), np.float32)  # exp(-|s - c|^2 / 2 sigma^2) factorizes over the axes
        for values, (low, high, width), centers in zip(states.T, self.axes, self.centers, strict=False):
            gaussians = np.exp(-(((values.clip(low, high)[:, None] - centers) / (self.SIGMA * width)) ** 2) / 2)
            gaussians = (gaussians / gaussians.sum(axis=1, keepdims=True)).astype(np.float32)
            features = (features[:, :, None] * gaussians[:, None]).reshape(len(states), -1)
        return features


def make_features(config: Config) -> Features:
    """Return the agent's feature function. Its axes are the fields of `tracking.State`, in order."""
    axes = [Axis(-64, 64, config.linear.offset_width), Axis(0, 128, config.linear.distance_width)]
    if config.linear.velocity:
        width = config.linear.speed_width
        axes += [Axis(-3, 3, width), Axis(-3, 3, 2 * width), Axis(-6, 6, 3 * width)]
    return RadialBasisFunctions(axes) if config.agent == "rbf" else TileCoding(axes, config.linear.tilings)
