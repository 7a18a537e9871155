"""The result of a calibration, which travels with the `Config` and is stored in model.pt."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    static_screen: np.ndarray  # each static pixel's grey level, and the screen's median level elsewhere
    gain: float  # the input gain that gives the moving pixels a fixed RMS
    sprite_level: int  # the grey level whose position the actions predict best
    sprite_mask: np.ndarray  # the pixels at which that level is part of the sprite
    sprite_center: list[float]  # (y, x): the middle of the sprite's range
    control: list[float]  # (y, x): the adjusted R^2 of the sprite's direction of motion on the last two actions
    controlled_axes: list[bool]  # (y, x)

    def describe(self) -> str:
        axes = [name for name, used in zip(("vertically", "horizontally"), self.controlled_axes, strict=True) if used]
        sprite = "no sprite that the actions control"
        if axes:
            sprite = f"the actions move the sprite of grey {self.sprite_level} {' and '.join(axes)}"
            sprite += f" (R^2 {max(self.control):.2f})"
        return f"Calibration: background {np.median(self.static_screen):.0f}, gain {self.gain:.1f}; {sprite}."
