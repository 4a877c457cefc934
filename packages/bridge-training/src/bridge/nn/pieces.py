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
A = "lora_A.weight"
B = "lora_B.weight"
MAGNITUDE = "lora_magnitude_vector"


@dataclass(frozen=True)
class Piece:
    """A box of values in one of the source's tensors, and where a parameter holds them."""

    name: str
    """Of the source's tensor."""
    full_shape: Shape
    """Of that whole tensor."""
    offset: Shape
    """The box's corner in the source tensor."""
    shape: Shape
    """Of the box."""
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
        start = max(start, self.start)
        stop = min(stop, self.stop)
        if start >= stop:
            return
        if (start, stop) == (self.start, self.stop):
            yield self
            return
        stride = math.prod(self.shape[axis + 1 :])
        first = (start - self.start) // stride
        last = (stop - 1 - self.start) // stride
        first_whole = first if (start - self.start) % stride == 0 else first + 1
        whole_rows = range(first_whole, (stop - self.start) // stride)
        if whole_rows:
            yield self._rows(axis, whole_rows.start, len(whole_rows))
        for row in sorted({first, last}):
            if row not in whole_rows:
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
    """The piece that is all of a source tensor."""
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
    """Where parameters get their starting values, such as a model's files."""

    def read(self, piece: Piece) -> Tensor | None:
        """The piece's values, or None to leave it as it is."""


@torch.no_grad()
def fill(layout: Mapping[nn.Parameter, list[Piece]], weights: Weights) -> None:
    """Loads each parameter piece by piece. Values that no piece covers, such as vocabulary padding, become zero."""
    for parameter, pieces in layout.items():
        flat = parameter.view(-1)
        flat[pieces[-1].stop :].zero_()
        for piece in pieces:
            values = weights.read(piece)
            if values is not None:
                piece.view(flat).copy_(values)
