"""Two ideas that search.py tests and pocketdqn does not have. Importing this module adds them to `main` as settings."""

import itertools

import common  # noqa: F401 (adds the project to sys.path)
import torch
from torch import Tensor, nn

import main
from agent import Agent, TensorBatch, compute_q_values

DORMANT_FRACTION = 2e-3  # of the layer's mean squared bias gradient
MIN_ANNEAL_FACTOR = 0.4  # later, a recycled unit has no time to learn


class VariantAgent(Agent):
    def update(self, batch: TensorBatch, anneal_factor: float) -> tuple[dict[str, Tensor], Tensor]:
        if self.config.advantage_learning:  # Bellemare et al. 2016, with the online network's action gaps
            q_values = compute_q_values(self.online_network, batch.states)
            gaps = q_values.amax(dim=1) - q_values.gather(1, batch.actions[:, None])[:, 0]
            batch = batch._replace(returns=batch.returns - self.config.advantage_learning * gaps)
        result = super().update(batch, anneal_factor)
        period = self.config.recycle_every
        if period and self.num_updates % period == 0 and anneal_factor > MIN_ANNEAL_FACTOR:
            self.recycle_dormant_units()
        return result

    @torch.no_grad()
    def recycle_dormant_units(self) -> None:
        """After Sokar et al. 2023, with RMSProp's state as the measure of activity. The layers must form a chain."""
        layers = [layer for layer in self.online_network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
        square_avgs = {weight: state["square_avg"] for weight, state in self.optimizer.state.items()}
        for layer, next_layer in itertools.pairwise(layers):
            is_dormant = square_avgs[layer.bias] < DORMANT_FRACTION * square_avgs[layer.bias].mean()
            bound = layer.weight[0].numel() ** -0.5
            layer.weight[is_dormant] = torch.empty_like(layer.weight[is_dormant]).uniform_(-bound, bound)
            layer.bias[is_dormant] = 0
            for weight in layer.parameters():
                square_avgs[weight][is_dormant] = square_avgs[weight][~is_dormant].mean(dim=0)
            inputs = is_dormant.repeat_interleave(next_layer.weight.shape[1] // len(is_dormant))
            next_layer.weight[:, inputs] = 0
            square_avgs[next_layer.weight][:, inputs] = square_avgs[next_layer.weight].mean()


main.CUSTOM_SETTINGS |= {"advantage_learning": 0.0, "recycle_every": 0}
main.Agent = VariantAgent
