"""How pixels become patches, and neighbouring features become one token."""

import torch.nn.functional as F
from torch import Tensor

type Grid = tuple[int, int]
"""Rows and columns of patches."""


def parts_of(length: int, size: int) -> int:
    """How many parts of `size` it takes to cover `length`."""
    return (length + size - 1) // size


def patchify(pixels: Tensor, size: int) -> Tensor:
    """[frames, channels, height, width] to [frames, patches row by row, (channel, y, x)]. A ragged edge is left out."""
    tiles = pixels.unfold(2, size, size).unfold(3, size, size)  # frame, channel, row, column, y, x
    return tiles.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


def pixel_shuffle(features: Tensor, grid: Grid, merge: int) -> Tensor:
    """Joins each square of `merge` x `merge` features, row by row. Zeros fill a grid that does not divide."""
    rows, columns = grid
    padded = F.pad(features.unflatten(0, grid), (0, 0, 0, -columns % merge, 0, -rows % merge))
    squares = padded.unflatten(1, (-1, merge)).unflatten(0, (-1, merge))  # row, y, column, x, channel
    return squares.transpose(1, 2).flatten(2).flatten(0, 1)


def stack_frames(features: Tensor, merge: int) -> Tensor:
    """Joins each run of `merge` features. Zeros fill the last."""
    padded = F.pad(features, (0, 0, 0, -len(features) % merge))
    return padded.unflatten(0, (-1, merge)).flatten(1)
