"""The papers' RMSProp, and a running average of the weights that it produces."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pocketdqn.kernels.rmsprop import rmsprop_step
from pocketdqn.storage.state import Stateful


class RMSProp(Optimizer):
    """weight -= lr * gradient / sqrt(square_avg - grad_avg^2 + epsilon), where grad_avg is 0 unless `centered`.

    Unlike torch's, epsilon is inside the root, as in the papers, and the variance is clamped at 0. `debiased`
    corrects square_avg for its zero initialization; correcting grad_avg too would give a first variance of 0.
    """

    # Without torch's decorator, whose first call spends seconds importing torch._dynamo.
    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)

    def __init__(
        self, params: Iterable[Tensor], lr: float, decay: float, epsilon: float, centered: bool, debiased: bool
    ) -> None:
        defaults = {"lr": lr, "decay": decay, "epsilon": epsilon, "centered": centered, "debiased": debiased}
        super().__init__(params, defaults)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None if set_to_none or weight.grad is None else torch.zeros_like(weight)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        unfused = []
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if not (state := self.state[weight]):
                grad_avg = torch.zeros_like(weight) if group["centered"] else torch.empty(0)
                state.update(step=0, square_avg=torch.zeros_like(weight), grad_avg=grad_avg)
            state["step"] += 1
            correction = 1 / (1 - group["decay"] ** state["step"]) if group["debiased"] else 1.0
            tensors = weight, weight.grad, state["square_avg"], state["grad_avg"]
            if _is_fusable(*tensors[:3]):
                arrays = [tensor.numpy().ravel("K") for tensor in tensors]
                rmsprop_step(*arrays, float(group["lr"]), group["decay"], group["epsilon"], correction)
            else:
                unfused.append((*tensors, correction))
        if unfused:
            _step_foreach(group, *zip(*unfused, strict=True))


def _is_fusable(weight: Tensor, gradient: Tensor, square_avg: Tensor) -> bool:
    same_layout = weight.stride() == gradient.stride() == square_avg.stride()
    return weight.is_cpu and weight.dtype == torch.float32 and same_layout


def _step_foreach(group: dict[str, Any], *columns: Any) -> None:
    """Update all tensors with one call per operation, since kernel launches dominate on a GPU."""
    weights, gradients, square_avgs, grad_avgs, corrections = columns
    torch._foreach_lerp_(square_avgs, torch._foreach_mul(gradients, gradients), 1 - group["decay"])
    variances = torch._foreach_mul(square_avgs, corrections)
    if group["centered"]:
        torch._foreach_lerp_(grad_avgs, gradients, 1 - group["decay"])
        torch._foreach_addcmul_(variances, grad_avgs, grad_avgs, -1)
        torch._foreach_clamp_min_(variances, 0)
    torch._foreach_add_(variances, group["epsilon"])
    torch._foreach_sqrt_(variances)
    torch._foreach_addcdiv_(weights, gradients, variances, -group["lr"])


class AveragedModel(Stateful):
    """`network` averages the source's weights over about `window` updates. With a window of 0, it is the source."""

    STATE_KEYS: ClassVar = {"network": "network", "updates": "window", "seen": "num_updates"}
    PERIOD = 10  # updates between averaging steps, each of which reads every weight

    def __init__(self, source: nn.Module, window: int) -> None:
        self.network = copy.deepcopy(source) if window else source
        self.window = window
        self.num_updates = 0

    def update(self, source: nn.Module) -> None:
        if self.window and self.num_updates % self.PERIOD == 0:
            fraction = min(1, self.PERIOD / min(self.window, self.num_updates + self.PERIOD))
            interpolate_weights(self.network, source, fraction)
        self.num_updates += 1


@torch.no_grad()
def interpolate_weights(network: nn.Module, source: nn.Module, fraction: float) -> None:
    """Move each parameter and buffer of `network` by `fraction` towards that of `source`. Integers are copied."""
    tensors = (*network.parameters(), *network.buffers())
    for tensor, source_tensor in zip(tensors, (*source.parameters(), *source.buffers()), strict=True):
        if tensor.is_floating_point() and fraction < 1:
            tensor.lerp_(source_tensor, fraction)
        else:
            tensor.copy_(source_tensor)
