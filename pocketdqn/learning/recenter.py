"""Recenter states on the player, which makes the network invariant to the player's position."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pocketdqn.config.groups import Config
from pocketdqn.envs.wrappers import OFFSET_ZERO, OVERLAY_ROWS
from pocketdqn.kernels.translate import find_player_offsets, translate


@dataclasses.dataclass(frozen=True)
class Recenter:
    """Translates all frames of a state by the offset that centers the player in the newest frame."""

    player_grey: int | None  # None: read the offset that SpriteOffsetOverlay wrote
    vertical: bool
    fixed_rows: int  # at the top of each frame, which stay in place
    background: int  # fills the pixels that come from outside the frame

    @classmethod
    def from_config(cls, config: Config) -> Recenter | None:
        observation = config.observation
        if observation.follow in ("sideways", "both"):
            fixed_rows = OVERLAY_ROWS if observation.show_action else 0
            return cls(observation.follow_grey, observation.follow == "both", fixed_rows, observation.background or 0)
        if observation.follow == "auto" and config.calibration and any(config.calibration.controlled_axes):
            return cls(None, True, OVERLAY_ROWS, observation.background or 0)
        return None

    def __call__(self, states: Tensor) -> Tensor:
        offsets = self.find_offsets(states) if _can_use_kernels(states) else self._find_offsets_in_torch(states)
        return self.translate(states, offsets, self.background)

    def _find_offsets_in_torch(self, states: Tensor) -> Tensor:
        frames = states[:, -1].long()
        if self.player_grey is None:
            return frames[:, 0, -2:] - OFFSET_ZERO
        matches = frames == self.player_grey
        interior = (matches[:, :, :-2] & matches[:, :, 1:-1] & matches[:, :, 2:]).long()
        count = interior.sum(dim=(1, 2))
        offsets = []
        for axis, first_index, size in ((2, 0, frames.shape[1]), (1, 1, frames.shape[2])):
            profile = interior.sum(dim=axis)
            total = (profile * (torch.arange(profile.shape[1], device=states.device) + first_index)).sum(dim=1)
            offsets.append(((total + count // 2) // count.clamp(min=1) - size // 2) * (count > 0))
        return torch.stack([offsets[0] * self.vertical, offsets[1]], dim=1)

    def find_offsets(self, states: Tensor) -> np.ndarray:
        if self.player_grey is None:
            return states[:, -1, 0, -2:].detach().cpu().numpy().astype(np.int64) - OFFSET_ZERO
        pixels = states.detach().to("cpu", torch.uint8).contiguous().numpy()
        return find_player_offsets(pixels, self.player_grey) * [self.vertical, 1]

    def translate(self, states: Tensor, offsets: Any, fill: int) -> Tensor:
        if _can_use_kernels(states):
            return torch.from_numpy(translate(states.contiguous().numpy(), offsets, self.fixed_rows, fill))
        moving = states[:, :, self.fixed_rows :]  # the torch version, for a GPU, gradients and export
        for axis, axis_offsets in zip(
            (2, 3), torch.as_tensor(offsets, device=states.device).unbind(dim=1), strict=True
        ):
            size = moving.shape[axis]
            source = (axis_offsets[:, None] + torch.arange(size, device=states.device))[:, None].unsqueeze(5 - axis)
            moving = moving.gather(axis, source.clamp(0, size - 1).expand_as(moving))
            moving = moving.masked_fill((source < 0) | (source >= size), fill)
        return torch.cat([states[:, :, : self.fixed_rows], moving], dim=2)


def _can_use_kernels(states: Tensor) -> bool:
    return states.is_cpu and states.dtype == torch.uint8 and not torch.compiler.is_exporting()
