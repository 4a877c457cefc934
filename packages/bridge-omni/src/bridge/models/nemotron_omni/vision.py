"""The vision towers: RADIO, SigLIP and CLIP."""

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


class PicturePatches(NamedTuple):
    """What the tower attends over at once: an image, or the frames of a tubelet."""

    frames: tuple[Tensor, ...]
    """[patches, values] each."""
    grid: Grid

    @property
    def is_tubelet(self) -> bool:
        return len(self.frames) > 1


class VisionEncoder(PackedEncoder):
    """A ViT on packed pictures of any size. Called with pictures, it gives the features of their tokens, in order."""

    def __init__(self, layers: Layers, tower: Tower) -> None:
        super().__init__(layers, tower)
        config = tower.config
        kind = tower.model_type
        width = tower.shape.width
        self.patch_size = config.patch_size
        self.tubelet_size = getattr(config, "video_temporal_patch_size", None) or 1
        if kind == RADIO:
            self.table_side = config.max_img_size // self.patch_size
            self.patch_weight = replicated(layers.config, width, config.patch_dim)
            self.tubelet_weight = replicated(layers.config, width, config.video_patch_dim)
            self.positions = replicated(layers.config, 1, self.table_side**2, width)
        else:
            self.table_side = config.image_size // self.patch_size
            self.patch_weight = replicated(layers.config, width, config.num_channels, self.patch_size, self.patch_size)
            class_positions = 1 if kind == CLIP else 0
            self.positions = replicated(layers.config, class_positions + self.table_side**2, width)
        self.patch_bias = replicated(layers.config, width) if kind == SIGLIP else None
        class_shape = (config.num_summary_tokens, width) if kind == RADIO else (width,)
        self.class_tokens = None if kind == SIGLIP else replicated(layers.config, *class_shape)

    def items(self, images: Tensor | None, sizes: Tensor | None, num_frames: Tensor | None) -> list[PicturePatches]:
        """Splits a batch into pictures. `images` are all frames' patches, or [frames, channels, height, width]."""
        if images is None or not images.numel():
            return []
        if images.ndim > 3:
            images = images.flatten(0, -4)
            sizes = torch.tensor([images.shape[-2:]] * len(images))
            images = patchify(images, self.patch_size)
        if sizes is None:
            raise ValueError("patches need imgs_sizes, the height and width of each frame")
        grids: list[Grid] = [(rows, columns) for rows, columns in (sizes.view(-1, 2) // self.patch_size).tolist()]
        counts = [1] * len(grids) if num_frames is None else num_frames.flatten().tolist()
        patches = images.flatten(0, -2).to(self.patch_weight.dtype)
        lengths = [rows * columns for rows, columns in grids]
        if sum(lengths) != len(patches) or sum(counts) != len(grids) or not all(lengths):
            raise ValueError(f"{len(patches)} patches and {sum(counts)} frames do not fit the patch grids {grids}")
        remaining_frames = zip(patches.split(lengths), grids, strict=True)
        pictures = []
        for count in counts:
            size = self.tubelet_size if count > 1 else 1
            for tubelet in batched(islice(remaining_frames, count), size):
                frames, frame_grids = zip(*tubelet, strict=True)
                filler = frames[-1:] * (size - len(frames))  # a video's last frame repeats to fill its tubelet
                pictures.append(PicturePatches(frames + filler, frame_grids[0]))
        return pictures

    def tokens(self, picture: PicturePatches) -> int:
        return self.tower.picture_tokens(picture.grid)

    def _square_of_positions(self, side: int) -> Tensor:
        """The position embeddings, resized to [side, side, width]."""
        without_class_token = self.positions.flatten(0, -2)[-(self.table_side**2) :]
        table = without_class_token.unflatten(0, (self.table_side, -1))
        if side == self.table_side:
            return table
        resized = F.interpolate(table.permute(2, 0, 1)[None].float(), (side, side), mode="bilinear")
        return resized[0].permute(1, 2, 0).to(table.dtype)

    def _embed_patches(self, pictures: list[PicturePatches]) -> list[Tensor]:
        """Embeds each picture's patches, in one product for the images and one for the tubelets."""
        embedded: dict[int, Tensor] = {}
        for is_tubelet in (False, True):
            numbers = [number for number, picture in enumerate(pictures) if picture.is_tubelet == is_tubelet]
            if not numbers:
                continue
            patches = [torch.cat(pictures[number].frames, dim=1) for number in numbers]
            weight = self.tubelet_weight if is_tubelet else self.patch_weight.flatten(1)
            outputs = F.linear(torch.cat(patches), weight, self.patch_bias)
            embedded.update(zip(numbers, outputs.split([len(own) for own in patches]), strict=True))
        return [embedded[number] for number in range(len(pictures))]

    def _opening(self) -> list[Tensor]:
        """The class tokens that come before each picture's patches, if the tower has any."""
        if self.class_tokens is None:
            return []
        if self.tower.model_type == CLIP:
            return [self.class_tokens + self.positions[:1]]
        return [self.class_tokens]

    def forward(self, pictures: list[PicturePatches]) -> Tensor:
        """Returns [tokens, merge * merge * width]."""
        square_of_positions = cache(self._square_of_positions)
        opening = self._opening()
        items = []
        for picture, patches in zip(pictures, self._embed_patches(pictures), strict=True):
            rows, columns = picture.grid
            positions = square_of_positions(max(rows, columns))[:rows, :columns]
            items.append([*opening, patches + positions.flatten(0, 1)])

        class_count = sum(map(len, opening))
        tokens = []
        for picture, features in zip(pictures, self.encode(items), strict=True):
            tokens.append(pixel_shuffle(features[class_count:], picture.grid, self.tower.merge))
        return torch.cat(tokens)
