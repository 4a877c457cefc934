"""Lets a part of a recomputed block keep its own results, so that the backward pass does not run it again."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

type Kept = Callable[[], Tensor]
"""Gives back a tensor that was put aside."""
type Keeper = Callable[[Tensor], Kept]


def keep_in_place(tensor: Tensor) -> Kept:
    """A tensor without a gradient stays the same object, with any attributes that it carries."""
    kept = tensor.detach() if tensor.requires_grad else tensor
    return lambda: kept


class _Save(torch.autograd.Function):
    """Is never run backwards. It only saves tensors, which in a recomputed block means that they are made again."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[0].new_empty(0)


@contextmanager
def recomputing_only(inputs: Sequence[Tensor]) -> Iterator[None]:
    """Of the tensors that the code inside saves, the block around it recomputes `inputs`, and the rest are kept."""
    marker = _Save.apply(*inputs)
    places = {id(tensor): place for place, tensor in enumerate(inputs)}
    del inputs
    recomputed: dict[int, Tensor] = {}

    def pack(tensor: Tensor) -> Kept:
        if id(tensor) not in places:
            return keep_in_place(tensor)
        place = places[id(tensor)]

        def take() -> Tensor:
            if not recomputed:  # torch hands them out once
                recomputed.update(enumerate(marker.grad_fn.saved_tensors))
            return recomputed[place]

        return take

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept()):
        yield


class KeptAttention:
    """The results of attention in one call of a block, under `model.recompute=keep_attention`."""

    def __init__(self, keep: Keeper) -> None:
        self.is_replaying = False
        self._keep = keep
        self._results: deque[list[Kept]] = deque()

    def run(self, kernel: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Runs the kernel in the forward pass, and gives the same results when the block is recomputed."""
        if self.is_replaying:
            return [kept().detach() for kept in self._results.popleft()]
        results = kernel()
        # Copies, since a compiled block writes over a result that its own backward pass does not need.
        self._results.append([self._keep(result.detach().clone()) for result in results])
        return results


kept_attention: ContextVar[KeptAttention | None] = ContextVar("kept_attention", default=None)
