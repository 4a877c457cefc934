"""RADIO, SigLIP and CLIP."""

from functools import cache
from itertools import batched, islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.models.nemotron_omni.geometry import Grid, patchify, pixel_shuffle
from bridge.models.nemotron_omni.layers import PackedEncoder
from bridge.models.nemotron_omni.towers import CLIP, RADIO, SIGLIP, Tower
from bridge.nn.layers import Layers, replicated


class Picture(NamedTuple):
    """What the tower attends over at once: an image, or the frames of a tubelet."""

    frames: tuple[Tensor, ...]
    """[patches, values] each."""
    grid: Grid


class VisionEncoder(PackedEncoder):
    def __init__(self, layers: Layers, tower: Tower) -> None:
        super().__init__(layers, tower)
        config, kind, width = tower.config, tower.model_type, tower.shape.width
        self.patch_size, self.tubelet_size = config.patch_size, getattr(config, "video_temporal_patch_size", None) or 1
        patch = config.num_channels, self.patch_size, self.patch_size
        if kind == RADIO:
            self.table_side = config.max_img_size // self.patch_size
            self.patch_weight = replicated(layers.config, width, config.patch_dim)
            self.tubelet_weight = replicated(layers.config, width, config.video_patch_dim)
            self.positions = replicated(layers.config, 1, self.table_side**2, width)
        else:
            self.table_side = config.image_size // self.patch_size
            self.patch_weight = replicated(layers.config, width, *patch)
            self.positions = replicated(layers.config, self.table_side**2 + (kind == CLIP), width)
        self.patch_bias = replicated(layers.config, width) if kind == SIGLIP else None
        class_shape = (config.num_summary_tokens, width) if kind == RADIO else (width,)
        self.class_tokens = None if kind == SIGLIP else replicated(layers.config, *class_shape)

    def items(self, images: Tensor | None, sizes: Tensor | None, num_frames: Tensor | None) -> list[Picture]:
        """`images` are all frames' patches in order, or [frames, channels, height, width]."""
        if images is None or not images.numel():
            return []
        if images.ndim > 3:
            images = images.flatten(0, -4)
            sizes, images = torch.tensor([images.shape[-2:]] * len(images)), patchify(images, self.patch_size)
        if sizes is None:
            raise ValueError("patches need imgs_sizes, the height and width of each frame")
        grids: list[Grid] = [(h // self.patch_size, w // self.patch_size) for h, w in sizes.view(-1, 2).tolist()]
        counts = [1] * len(grids) if num_frames is None else num_frames.flatten().tolist()
        patches, lengths = images.flatten(0, -2).to(self.patch_weight.dtype), [rows * cols for rows, cols in grids]
        if sum(lengths) != len(patches) or sum(counts) != len(grids) or not all(lengths):
            raise ValueError(f"{len(patches)} patches and {sum(counts)} frames do not fit the patch grids {grids}")
        frames, pictures = zip(patches.split(lengths), grids, strict=True), []
        for count in counts:
            size = self.tubelet_size if count > 1 else 1
            for tubelet in batched(islice(frames, count), size):
                filled = tubelet + tubelet[-1:] * (size - len(tubelet))
                pictures.append(Picture(tuple(frame for frame, _ in filled), tubelet[0][1]))
        return pictures

    def tokens(self, picture: Picture) -> int:
        return self.tower.picture_tokens(picture.grid)

    def _square_of_positions(self, side: int) -> Tensor:
        table = self.positions.flatten(0, -2)[-(self.table_side**2) :].unflatten(0, (self.table_side, -1))
        if side == self.table_side:
            return table
        resized = F.interpolate(table.permute(2, 0, 1)[None].float(), (side, side), mode="bilinear")
        return resized[0].permute(1, 2, 0).to(table.dtype)

    def _embed_patches(self, pictures: list[Picture]) -> list[Tensor]:
        """One product for the images and one for the tubelets."""
        embedded: dict[int, Tensor] = {}
        for is_video in sorted({len(picture.frames) > 1 for picture in pictures}):
            chosen = {n: torch.cat(p.frames, 1) for n, p in enumerate(pictures) if (len(p.frames) > 1) == is_video}
            weight = self.tubelet_weight if is_video else self.patch_weight.flatten(1)
            outputs = F.linear(torch.cat(list(chosen.values())), weight, self.patch_bias)
            embedded |= zip(chosen, outputs.split([len(patches) for patches in chosen.values()]), strict=True)
        return [embedded[number] for number in range(len(pictures))]

    def forward(self, pictures: list[Picture]) -> Tensor:
        """[tokens, the width of the features that each joins]."""
        square, opening = cache(self._square_of_positions), []
        if self.class_tokens is not None:
            is_placed = self.tower.model_type == CLIP
            opening = [self.class_tokens + self.positions[:1] if is_placed else self.class_tokens]
        items = [
            [*opening, patches + square(max(rows, columns))[:rows, :columns].flatten(0, 1)]
            for patches, (_, (rows, columns)) in zip(self._embed_patches(pictures), pictures, strict=True)
        ]
        skipped, encoded = sum(map(len, opening)), zip(self.encode(items), pictures, strict=True)
        return torch.cat([pixel_shuffle(x[skipped:], picture.grid, self.tower.merge) for x, picture in encoded])
