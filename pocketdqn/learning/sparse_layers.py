"""Run torch layers, with gradients, on a plan's unique windows. `features` has one row per unique window."""

import math
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pocketdqn.kernels import convolution, hidden
from pocketdqn.kernels.windows import Plan, Taps
from pocketdqn.learning.layers import NoisyLinear


def run_sparse_layers(layers: list[Any], plan: Plan, cells: Tensor) -> Tensor:
    """Return what the torch `layers` would. Each run of layers up to a BatchNorm2d is one node of the graph."""
    features = cells
    start = 0  # the index in plan.layers of the first layer that has not run
    parameters: list[Tensor | None] = []
    for index, layer in enumerate(layers):
        if type(layer) in (nn.Conv2d, nn.Linear, NoisyLinear):
            parameters += layer.sample_parameters() if type(layer) is NoisyLinear else (layer.weight, layer.bias)
        if parameters and (type(layer) is nn.BatchNorm2d or index == len(layers) - 1):
            stop = start + len(parameters) // 2
            has_relu = type(layer) is nn.ReLU
            features = _SparseLayers.apply(plan.layers[start:stop], start == 0, has_relu, features, *parameters)
            start = stop
            parameters = []
        elif type(layer) is nn.ReLU and not parameters:
            features = features.relu()
        if type(layer) is nn.BatchNorm2d:
            features = _apply_batch_norm(layer, features, plan.grids[start - 1])
    if len(plan.layers) > len(plan.grids):  # the last one is linear
        return features
    features = nn.functional.embedding(torch.from_numpy(plan.grids[-1].view(np.int32)), features)
    return features.permute(0, 3, 1, 2).contiguous()


def _apply_batch_norm(layer: Any, features: Tensor, grid: np.ndarray) -> Tensor:
    """In training, each row counts as often as its id occurs in `grid`."""
    mean, variance = layer.running_mean, layer.running_var
    if layer.training:
        frequencies = torch.from_numpy((np.bincount(grid.ravel()) / grid.size).astype(np.float32))
        mean = frequencies @ features
        variance = frequencies @ (features - mean).square()
        with torch.no_grad():
            layer.running_mean.lerp_(mean, layer.momentum)
            layer.running_var.lerp_(variance * (grid.size / max(1, grid.size - 1)), layer.momentum)
            layer.num_batches_tracked += 1
    return torch.addcmul(layer.bias, features - mean, layer.weight * (variance + layer.eps).rsqrt())


def _view_by_tap(weight: np.ndarray, cell_area: int | None) -> np.ndarray:
    """Return a view of `weight` whose axes flatten to (input channels, taps, outputs). The first layer reads cells."""
    if not cell_area:
        return weight.reshape(len(weight), -1).T
    size = math.isqrt(cell_area)
    outputs, frames, rows, columns = weight.shape  # here a cell's pixels are the channels, and each frame has its taps
    return weight.reshape(outputs, frames, rows // size, size, columns // size, size).transpose(3, 5, 2, 4, 1, 0)


def _select_kernels(weight: Tensor) -> ModuleType:
    return convolution if weight.ndim == 4 else hidden


class _SparseLayers(torch.autograd.Function):
    """`parameters` has each layer's weight and its bias or None. Every layer but the last has a ReLU."""

    @staticmethod
    def forward(
        context: Any, layers: list[Taps], reads_cells: bool, last_has_relu: bool, inputs: Tensor, *parameters: Any
    ) -> Tensor:
        context.layers = []
        context.reads_cells = reads_cells
        features = np.ascontiguousarray(inputs.numpy())
        for depth, (taps, weight, bias) in enumerate(zip(layers, parameters[::2], parameters[1::2], strict=True)):
            view = _view_by_tap(weight.numpy(), features.shape[1] if reads_cells and not depth else None)
            weights = np.ascontiguousarray(view)  # copies only the first
            biases = np.zeros(len(weight), np.float32) if bias is None else np.ascontiguousarray(bias.numpy())
            layer = features, taps, weights.reshape(-1, len(taps.counts), len(weight))
            features = _select_kernels(weight).forward(*layer, biases, last_has_relu or depth < len(layers) - 1)
            context.layers.append(layer)
        output = torch.from_numpy(features)
        context.save_for_backward(output if last_has_relu else None, *parameters[::2])
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        activations, *weights = context.saved_tensors
        gradient = output_gradient.numpy()
        gradient = np.ascontiguousarray(gradient if activations is None else gradient * (activations.numpy() > 0))
        gradients: list[np.ndarray] = []
        for depth, weight in reversed(list(enumerate(weights))):
            features, taps, tap_weights = context.layers[depth]
            propagate = depth > 0 or not context.reads_cells
            kernels = _select_kernels(weight)
            by_tap, bias_gradient, gradient = kernels.backward(features, taps, tap_weights, gradient, propagate)
            if propagate:
                weight_gradient = by_tap.reshape(-1, len(weight)).T.reshape(weight.shape)
            else:
                weight_gradient = np.empty_like(weight.numpy())
                view = _view_by_tap(weight_gradient, features.shape[1])
                view[...] = by_tap.reshape(view.shape)
            gradients[:0] = weight_gradient, bias_gradient
        pairs = zip([gradient, *gradients], context.needs_input_grad[3:], strict=True)
        return None, None, None, *(torch.from_numpy(array) if is_needed else None for array, is_needed in pairs)
