"""Where the sequences of a pack begin and end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor

SHORTEST_SHARE_OF_BATCH = 0.8


@dataclass(frozen=True)
class Segments:
    """Held on the host and on the device, so that neither has to ask the other.

    Code in a compiled block must not read `lengths`, or every pack would be compiled anew. It hands `host_boundaries`
    to a custom operator, which calls `lengths_of`.
    """

    lengths: tuple[int, ...]
    boundaries: Tensor
    """[segments + 1] int32: 0, then each segment's end."""
    ids: Tensor
    """[tokens]: each token's segment."""
    positions: Tensor
    """[tokens]: each token's place in its segment."""
    host_boundaries: Tensor
    """`boundaries` again, which stays on the host."""

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Self:
        boundaries = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        ids = torch.repeat_interleave(torch.tensor(lengths))
        positions = torch.arange(len(ids)) - boundaries[ids]
        return cls(tuple(lengths), boundaries, ids, positions, boundaries.clone())

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            boundaries=send(self.boundaries, device),
            ids=send(self.ids, device),
            positions=send(self.positions, device),
        )


def lengths_of(host_boundaries: Tensor) -> tuple[int, ...]:
    return tuple(end - start for start, end in pairwise(host_boundaries.tolist()))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies to the device without making the host wait for earlier kernels."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def pick(tensor: Tensor, places: list[int]) -> Tensor:
    """`tensor[places]`, which on a GPU would make the host wait."""
    return tensor.index_select(0, send(torch.tensor(places), tensor.device))


def similar_lengths(lengths: Sequence[int], share: float = SHORTEST_SHARE_OF_BATCH) -> Iterator[list[int]]:
    """Batches of row numbers, for what must be padded. No row is shorter than `share` of its batch's longest."""
    batch: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if batch and lengths[row] < share * lengths[batch[0]]:
            yield batch
            batch = []
        batch.append(row)
    yield batch
