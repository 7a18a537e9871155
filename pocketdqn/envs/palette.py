"""Convert RGB images to palette indices, for GIFs."""

import itertools

import numpy as np
from PIL import Image

from pocketdqn.envs.family import TRANSPARENT_INDEX

COLOR_CUBE = np.array(list(itertools.product(np.linspace(0, 255, 5).round(), repeat=3)), np.uint8)


class Quantizer:
    """Its palette has the main colors of `first_image`, and COLOR_CUBE for any that appear later."""

    def __init__(self, first_image: Image.Image) -> None:
        colors = first_image.quantize(TRANSPARENT_INDEX - len(COLOR_CUBE), Image.Quantize.MAXCOVERAGE).getpalette()
        self.palette = np.resize(np.vstack([np.reshape(colors or [], (-1, 3)), COLOR_CUBE]), (256, 3)).astype(np.uint8)
        self._palette_image = Image.new("P", (1, 1))
        self._palette_image.putpalette(self.palette[:TRANSPARENT_INDEX].tobytes())

    def __call__(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image.quantize(palette=self._palette_image, dither=Image.Dither.NONE))
