"""The sizes that images are given, and their pixels as the model takes them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bridge.errors import ConfigError
from bridge.models.bagel.architecture import BagelArchitecture
from bridge.models.bagel.config import BagelDataConfig

OFFICIAL_SIDES = {"latent_sides": (512, 1024), "vit_sides": (378, 980), "edit_vit_sides": (224, 518)}
SIZE_KEYS = {*OFFICIAL_SIDES, "max_pixels", "official_quirks"}


@dataclass(frozen=True)
class Sizing:
    """The official rule for resizing an image: limits on its sides and its area, in multiples of `stride`."""

    shortest: int
    longest: int
    """Where an image's proportions do not allow both, this one holds."""
    stride: int
    max_pixels: int
    official_quirks: bool = False

    def _scaled(self, size: tuple[int, int], scale: float) -> tuple[int, int]:
        width, height = (self.stride * max(round(round(side * scale) / self.stride), 1) for side in size)
        return width, height

    def size(self, original: tuple[int, int], images: int = 1) -> tuple[int, int]:
        """The width and height for an image of the `original` size. The `images` of one sample share `max_pixels`."""
        down_to_longest = min(self.longest / max(original), 1)
        up_to_shortest = self.shortest / min(original)
        size = self._scaled(original, max(down_to_longest, up_to_shortest))
        share = self.max_pixels / images / math.prod(size)
        if share < 1:
            # The official code scales each side by the ratio of the areas, and so shrinks too far.
            size = self._scaled(size, share if self.official_quirks else math.sqrt(share))
        if max(size) > self.longest:
            size = self._scaled(size, self.longest / max(size))
        return size


def sizing(data: BagelDataConfig, key: str, shape: BagelArchitecture, default: tuple[int, int] | None = None) -> Sizing:
    """The `Sizing` for a key of `OFFICIAL_SIDES`. A default gives way to a smaller grid; a setting must fit it."""
    is_latent = key == "latent_sides"
    stride = shape.slot_pixels if is_latent else shape.vit.patch_size
    grid = shape.latent_grid if is_latent else shape.vit_grid
    fitting_default = [min(side, grid * stride) for side in default or OFFICIAL_SIDES[key]]
    shortest, longest = getattr(data, key) or fitting_default
    if round(longest / stride) > grid:
        name = f"max_latent_size={grid}" if is_latent else f"ViT grid of {grid} a side"
        raise ConfigError(
            f"data.{key} lets images reach {longest} pixels, but the model's {name} covers only {grid * stride} "
            f"({stride} for each patch). Lower data.{key}."
        )
    return Sizing(shortest, longest, stride, data.max_pixels, data.official_quirks)


def resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """The image at another width and height, by bicubic interpolation."""
    return image.resize(size, Image.Resampling.BICUBIC)


def to_pixels(image: Image.Image) -> Tensor:
    """Converts an image to [3, height, width] in [-1, 1]."""
    return torch.from_numpy((np.asarray(image, np.float32) / 255 - 0.5) / 0.5).permute(2, 0, 1)
