"""`Trunk`: an `nn.Sequential` that computes the same result faster on a CPU."""

import functools
import logging
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from pocketdqn.config.groups import Config
from pocketdqn.kernels import windows
from pocketdqn.kernels.windows import Plan, Window
from pocketdqn.learning.layers import NoisyLinear
from pocketdqn.learning.recenter import Recenter
from pocketdqn.learning.sparse_layers import run_sparse_layers

log = logging.getLogger(__name__)
MIN_CELL_SIZE = 3  # smaller cells leave too little work per id to gain from deduplication


class InputNormalization(nn.Module):
    """Maps grey levels to (pixel - background) * gain / 255, after an optional recentering."""

    def __init__(
        self, background: int, gain: float, recenter: Recenter | None = None, shape: tuple[int, ...] = (4, 84, 84)
    ) -> None:
        super().__init__()
        self.shape = shape  # of one state
        self.background = background
        self.gain = gain
        self.recenter = recenter

    def forward(self, states: Tensor) -> Tensor:
        return self.normalize(self.recenter(states) if self.recenter else states)

    def normalize(self, pixels: Tensor) -> Tensor:
        return pixels.to(torch.float32, copy=True).sub_(self.background).mul_(self.gain / 255)


class VectorNormalization(nn.Module):
    """Divides each element by the largest magnitude that its bounds allow, if they are finite."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.shape = space.shape
        magnitudes = np.maximum(abs(space.low), abs(space.high))
        is_bounded = (magnitudes > 0) & (magnitudes < 1e6)  # some environments write infinity as the largest float
        self.divisors = nn.Buffer(torch.tensor(np.where(is_bounded, magnitudes, 1), dtype=torch.float32))

    def forward(self, states: Tensor) -> Tensor:
        return states / self.divisors


def build_normalization(config: Config, space: Any) -> nn.Module:
    """Return a network's first layer, for observations from `space`."""
    if len(space.shape) == 1:
        return VectorNormalization(space)
    background = config.observation.background or 0
    return InputNormalization(background, config.observation.input_gain or 1, Recenter.from_config(config), space.shape)


def infer_layer_sizes[Layers: nn.Sequential](layers: Layers) -> Layers:
    """Give any lazy layer, such as nn.LazyLinear, its input size. layers[0] is a normalization with a `shape`."""
    if any(isinstance(layer, LazyModuleMixin) for layer in layers):
        features = torch.zeros(1, *layers[0].shape)  # type: ignore[misc]
        with torch.no_grad():
            for layer in list(layers.eval())[1:]:
                features = layer(features)
        layers.train()
    return layers


class PlannedStates(Tensor):
    """A batch of states with the plans that `precompute_plans` made for it. Operations on it return plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    plans: dict[tuple, tuple[Plan, np.ndarray]]


class Trunk(nn.Sequential):
    """Runs its layers in order, like `nn.Sequential`. An `nn.LazyLinear` gets its input size at once.

    The longest prefix of the form `InputNormalization, (Conv2d, [BatchNorm2d], ReLU)..., Flatten, Linear, ReLU` runs on
    the sparse kernels, which read the layers' own weights and skip only repeats and zeros. The rest is plain torch.
    """

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        infer_layer_sizes(self)
        self.use_sparse_kernels = True
        for layer in self:  # keep each weight's shape, but make the output axis contiguous for the kernels
            if type(layer) is nn.Linear or type(layer) is nn.Conv2d:
                layer.weight.data = layer.weight.data.movedim(0, -1).contiguous().movedim(-1, 0)

    def forward(self, states: Tensor) -> Tensor:
        if not (sparse_layers := self.find_sparse_layers(states)):
            return super().forward(states)
        plan, cells = self._get_plan(states, sparse_layers)
        features = run_sparse_layers(sparse_layers[1:], plan, torch.from_numpy(cells))
        for layer in list(self)[len(sparse_layers) :]:
            features = layer(features)
        return features

    def train(self, mode: bool = True) -> Self:
        """Like nn.Module's, which each update calls twice, but without its slow __setattr__ for the plain layers."""
        vars(self)["training"] = mode
        for layer in self:
            if type(layer) in (nn.Conv2d, nn.ReLU, nn.Flatten, nn.Linear):
                vars(layer)["training"] = mode
            else:
                layer.train(mode)
        return self

    def find_sparse_layers(self, states: Tensor) -> list[Any]:
        """Return the leading layers that the sparse kernels compute for `states`."""
        if not self.use_sparse_kernels or not states.is_cpu or states.requires_grad:
            return []
        if states.dtype != torch.uint8 or states.ndim != 4 or not len(states):
            _warn_once(f"Using the slower dense path for {states.dtype} input of shape {tuple(states.shape[1:])}.")
            return []
        layers = list(self)
        count = _count_supported_layers(layers, tuple(states.shape[1:]))
        if any(isinstance(layer, nn.Conv2d) for layer in layers[count:]):
            _warn_once(f"Using the slower dense path from layer {count}, {layers[count]}.")
        while count and type(layers[count - 1]) in (InputNormalization, nn.Flatten):  # these have no kernel
            count -= 1
        return layers[:count]

    def _get_plan(self, states: Tensor, sparse_layers: list[Any]) -> tuple[Plan, np.ndarray]:
        """Return the plan for `states`, and its distinct cells as network inputs."""
        norm: Any = next(iter(self))
        convolutions = tuple(
            Window(*conv.kernel_size, *conv.stride) for conv in sparse_layers if type(conv) is nn.Conv2d
        )
        has_linear = any(type(layer) is nn.Flatten for layer in sparse_layers)
        plans = states.plans if isinstance(states, PlannedStates) else {}
        version = states._version  # in-place edits bump it
        key = convolutions, has_linear, norm.background, norm.gain, norm.recenter, version
        if key not in plans:
            pixels = norm.recenter(states) if norm.recenter else states
            plan = windows.plan(pixels.contiguous().numpy(), convolutions, has_linear)
            plans[key] = plan, norm.normalize(torch.from_numpy(plan.cells)).numpy()
        return plans[key]


def list_trunks(network: nn.Module) -> list[Trunk]:
    return [module for module in network.modules() if isinstance(module, Trunk)]


def precompute_plans(network: nn.Module, *batches: Tensor) -> list[Any]:
    """Find the repeated patches of equally shaped `batches`, for all networks like `network`. No weights are read."""
    matches = [(trunk, trunk.find_sparse_layers(batches[0])) for trunk in list_trunks(network)]
    if not any(sparse_layers for _, sparse_layers in matches):
        return list(batches)
    planned_batches = [states.as_subclass(PlannedStates) for states in batches]
    for states in planned_batches:
        states.plans = {}
        for trunk, sparse_layers in matches:
            if sparse_layers:
                trunk._get_plan(states, sparse_layers)
    return planned_batches


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


# The layer types that may follow each one. The prefix ends at the ReLU after the Linear.
NEXT_TYPES: dict[type | None, tuple[type, ...]] = {
    None: (InputNormalization,),
    InputNormalization: (nn.Conv2d,),
    nn.Conv2d: (nn.ReLU, nn.BatchNorm2d),
    nn.BatchNorm2d: (nn.ReLU,),
    nn.ReLU: (nn.Conv2d, nn.Flatten),
    nn.Flatten: (nn.Linear,),
    nn.Linear: (nn.ReLU,),
}


def _count_supported_layers(layers: list[Any], shape: tuple[int, ...]) -> int:
    """Return the length of the prefix that the kernels support, for states of `shape`."""
    previous_type = None
    for index, layer in enumerate(layers):
        layer_type = nn.Linear if type(layer) is NoisyLinear else type(layer)
        supported = layer_type in NEXT_TYPES[previous_type] and "forward" not in vars(layer)
        supported = supported and not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)
        if supported and layer_type is nn.Conv2d:
            rows, columns = layer.kernel_size
            supported = (layer.padding, layer.dilation, layer.groups) == ((0, 0), (1, 1), 1)
            supported &= shape[0] == layer.in_channels and rows <= shape[1] and columns <= shape[2]
            supported &= index > 1 or Window(rows, columns, *layer.stride).get_cell_size() >= MIN_CELL_SIZE
            height = (shape[1] - rows) // layer.stride[0] + 1
            shape = (layer.out_channels, height, (shape[2] - columns) // layer.stride[1] + 1)
        elif supported and layer_type is nn.BatchNorm2d:
            supported = layer.affine and layer.track_running_stats and layer.momentum is not None
            supported &= layer.num_features == shape[0]
        elif supported and layer_type is nn.Flatten:
            supported = (layer.start_dim, layer.end_dim) == (1, -1)
        elif supported and layer_type is nn.Linear:
            supported = layer.in_features == shape[0] * shape[1] * shape[2]
        if supported and layer_type in (nn.Conv2d, nn.Linear):
            supported = layer.weight.dtype == torch.float32
        if not supported:
            return index
        if previous_type is nn.Linear:
            return index + 1
        previous_type = layer_type
    return len(layers)
