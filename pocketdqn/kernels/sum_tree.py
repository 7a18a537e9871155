"""A sum tree, which samples indices in proportion to their priorities in logarithmic time."""

from typing import ClassVar

import numpy as np

from pocketdqn.kernels import Array, kernel
from pocketdqn.storage.state import Stateful


class SumTree(Stateful):
    """nodes[i] = nodes[2i] + nodes[2i + 1]. nodes[1] is the root, and nodes[leaf_count:] are the priorities."""

    STATE_KEYS: ClassVar = {"leaves": "leaf_count", "nodes": "nodes"}

    def __init__(self, capacity: int) -> None:
        self.leaf_count = 1 << (capacity - 1).bit_length()
        self.nodes = np.zeros(2 * self.leaf_count)

    def __getitem__(self, indices: Array) -> Array:
        return self.nodes[self.leaf_count + indices]

    def __setitem__(self, indices: Array, priorities: Array | float) -> None:
        self.nodes[self.leaf_count + indices] = priorities
        _update_ancestors(self.nodes, self.leaf_count + indices)

    def query(self, quantiles: Array) -> Array:
        """Return the index at each quantile (0 to 1) of the cumulative priorities."""
        return _find_leaves(self.nodes, quantiles) - self.leaf_count

    def get_prefix_fraction(self, index: int) -> float:
        """Return sum(priorities[:index]) / sum(priorities)."""
        path = (self.leaf_count + index) >> np.arange(self.leaf_count.bit_length() - 1)
        return self.nodes[path[path % 2 == 1] - 1].sum() / self.nodes[1]  # the left siblings on the path to the root


@kernel
def _update_ancestors(nodes: Array, leaves: Array) -> None:
    for node in leaves:
        while node > 1:
            node //= 2
            nodes[node] = nodes[2 * node] + nodes[2 * node + 1]  # recomputed, so that rounding errors do not accumulate


@kernel
def _find_leaves(nodes: Array, quantiles: Array) -> Array:
    leaves = np.empty(len(quantiles), np.int64)
    for i, remainder in enumerate(quantiles * nodes[1]):
        node = 1
        while 2 * node < len(nodes):
            node *= 2
            if remainder >= nodes[node] and nodes[node + 1] > 0:  # a rounding error must not select a priority of 0
                remainder -= nodes[node]
                node += 1
        leaves[i] = node
    return leaves
