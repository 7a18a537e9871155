"""Noisy layers (Fortunato et al. 2018), and the replacement of a network's linear layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pocketdqn.system.compute import upload


class NoisyLinear(nn.Module):
    """y = (weight + weight_sigma * outer(e_out, e_in)) x + bias + bias_sigma * e_out, with new noise in each call.

    There is noise only once `enable_noise` has supplied a generator, whether the mode is training or evaluation.
    """

    def __init__(self, layer: nn.Linear, noise_scale: float) -> None:
        super().__init__()
        sigma = noise_scale / layer.in_features**0.5
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.weight = layer.weight
        self.bias = layer.bias
        self.weight_sigma = nn.Parameter(torch.full_like(layer.weight, sigma))
        self.bias_sigma = nn.Parameter(layer.weight.new_full((layer.out_features,), sigma))
        self.rng: np.random.Generator | None = None

    def sample_parameters(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and the bias for one call."""
        if self.rng is None:
            return self.weight, self.bias
        normals = self.rng.standard_normal(sum(self.weight.shape), np.float32)
        noise = upload(np.sign(normals) * np.sqrt(abs(normals)), self.weight.device)
        output_noise, input_noise = noise.split(list(self.weight.shape))
        weight = _NoisyWeight.apply(self.weight, self.weight_sigma, output_noise, input_noise)
        bias_noise = self.bias_sigma * output_noise
        return weight, bias_noise if self.bias is None else self.bias + bias_noise

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, *self.sample_parameters())


class _NoisyWeight(torch.autograd.Function):
    """weight + sigma * outer(output_noise, input_noise), without a temporary of the weight's size."""

    @staticmethod
    def forward(context: Any, weight: Tensor, sigma: Tensor, output_noise: Tensor, input_noise: Tensor) -> Tensor:
        context.save_for_backward(output_noise[:, None], input_noise)
        result = sigma * input_noise
        return torch.addcmul(weight, result, output_noise[:, None], out=result)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        output_noise, input_noise = context.saved_tensors
        return gradient, (gradient * input_noise).mul_(output_noise), None, None


def enable_noise(network: nn.Module, rng: np.random.Generator) -> None:
    for layer in network.modules():
        if isinstance(layer, NoisyLinear):
            layer.rng = rng


def replace_linear_layers(network: nn.Module, replace: Callable[[nn.Linear], nn.Module]) -> nn.Module:
    """Replace each nn.Linear inside `network`, in place."""
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Linear:
            network.set_submodule(name, replace(layer))
    return network
