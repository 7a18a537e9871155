"""The quantile Huber loss and its gradient, without the (batch, targets, quantiles) intermediates."""

import numpy as np

from pocketdqn.kernels import Array, kernel


@kernel
def compute_quantile_losses(quantiles: Array, targets: Array, levels: Array) -> tuple[Array, Array]:
    """Return each row's loss, and its gradient with respect to `quantiles`."""
    losses = np.zeros_like(quantiles)
    gradients = np.zeros_like(quantiles)
    one = np.float32(1)
    for row in range(len(quantiles)):
        row_losses = losses[row]
        row_gradients = gradients[row]
        for target in targets[row]:
            for index in range(len(levels)):
                error = target - quantiles[row, index]
                clipped = max(-one, min(one, error))
                slope = clipped * (one - levels[index] if error < 0 else levels[index])
                row_losses[index] += slope * (error - np.float32(0.5) * clipped)
                row_gradients[index] -= slope
    target_count = np.float32(targets.shape[1])
    return losses.sum(axis=1) / target_count, gradients / target_count
