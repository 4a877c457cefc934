"""Says which parts of which Hugging Face tensors a rank's parameter holds.

A fused, sharded or stacked parameter is a run of pieces, each a box of one source tensor. That one
description drives loading, random initialisation, checkpoints and export. So each rank reads only its
share, and a checkpoint, which is keyed by the source's names, fits every layout.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor, nn

type Shape = tuple[int, ...]

# PEFT's names for an adapter's tensors, which follow the name of the layer it adapts.
A, B, MAGNITUDE = "lora_A.weight", "lora_B.weight", "lora_magnitude_vector"


@dataclass(frozen=True)
class Piece:
    name: str
    full_shape: Shape
    offset: Shape
    """The box's corner in the source tensor."""
    shape: Shape
    start: int = 0
    """Where its values begin in the flattened parameter."""
    is_copy: bool = False
    """Another tensor- or pipeline-parallel rank holds the same box, and is the one to save it."""

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(corner, corner + size) for corner, size in zip(self.offset, self.shape, strict=True))

    def view(self, flat: Tensor, origin: int = 0) -> Tensor:
        """This piece within `flat`, which holds the flattened parameter from position `origin` on."""
        return flat[self.start - origin : self.stop - origin].view(self.shape)

    def within(self, start: int, stop: int, axis: int = 0) -> Iterator["Piece"]:
        """The boxes that cover this piece's overlap with a range of the flattened parameter."""
        start, stop = max(start, self.start), min(stop, self.stop)
        if start >= stop:
            return
        if (start, stop) == (self.start, self.stop):
            yield self
            return
        stride = math.prod(self.shape[axis + 1 :])
        first, last = (start - self.start) // stride, (stop - 1 - self.start) // stride
        whole = range(-(-(start - self.start) // stride), (stop - self.start) // stride)
        if whole:
            yield self._rows(axis, whole.start, len(whole))
        for row in sorted({first, last}):
            if row not in whole:
                yield from self._rows(axis, row, 1).within(start, stop, axis + 1)

    def _rows(self, axis: int, first: int, count: int) -> "Piece":
        return replace(
            self,
            offset=_with(self.offset, axis, self.offset[axis] + first),
            shape=_with(self.shape, axis, count),
            start=self.start + first * math.prod(self.shape[axis + 1 :]),
        )


def _with(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])


type Layout = dict[nn.Parameter, list[Piece]]


def whole(name: str, shape: Sequence[int], is_copy: bool = False) -> Piece:
    return Piece(name, tuple(shape), (0,) * len(shape), tuple(shape), is_copy=is_copy)


def share(piece: Piece, axis: int, rank: int, ranks: int) -> Piece:
    """One rank's equal part of a piece."""
    size = piece.shape[axis] // ranks
    return replace(
        piece, offset=_with(piece.offset, axis, piece.offset[axis] + rank * size), shape=_with(piece.shape, axis, size)
    )


def in_sequence(pieces: Iterable[Piece]) -> list[Piece]:
    """Lays pieces end to end in one parameter."""
    laid: list[Piece] = []
    for piece in pieces:
        laid.append(replace(piece, start=laid[-1].stop if laid else 0))
    return laid


class Weights(Protocol):
    def read(self, piece: Piece) -> Tensor | None:
        """None leaves the piece as it is."""


@torch.no_grad()
def fill(layout: Mapping[nn.Parameter, list[Piece]], weights: Weights) -> None:
    """Values that no piece covers, such as vocabulary padding, become zero."""
    for parameter, pieces in layout.items():
        flat = parameter.view(-1)
        flat[pieces[-1].stop :].zero_()
        for piece in pieces:
            values = weights.read(piece)
            if values is not None:
                piece.view(flat).copy_(values)
