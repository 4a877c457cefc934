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
def recomputing_only(inputs: Sequence[Tensor], keep: Keeper = keep_in_place) -> Iterator[None]:
    """Of the tensors that the code inside saves, the block around it recomputes `inputs`, and `keep` gets the rest."""
    marker = _Save.apply(*inputs)
    places = {id(tensor): place for place, tensor in enumerate(inputs)}
    del inputs
    recomputed: dict[int, Tensor] = {}

    def pack(tensor: Tensor) -> Kept:
        if id(tensor) not in places:
            return keep(tensor)
        place = places[id(tensor)]

        def take() -> Tensor:
            if not recomputed:  # torch hands them out once
                recomputed.update(enumerate(marker.grad_fn.saved_tensors))
            return recomputed[place]

        return take

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept()):
        yield


class KeptAttention:
    """The outputs of attention in one call of a block."""

    def __init__(self, keep: Keeper) -> None:
        self.is_replaying = False
        self._keep = keep
        self._outputs: deque[Kept] = deque()

    def run(self, kernel: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
        if self.is_replaying:
            _Save.apply(*inputs)
            return self._outputs.popleft()().detach().requires_grad_()
        saved: dict[Tensor, Kept] = {}

        def keep_once(tensor: Tensor) -> Kept:
            """Most kernels save their output too."""
            saved[tensor] = self._keep(tensor)
            return saved[tensor]

        with recomputing_only(inputs, keep_once):
            output = kernel()
        self._outputs.append(saved.get(output) or self._keep(output))
        saved.clear()
        return output


kept_attention: ContextVar[KeptAttention | None] = ContextVar("kept_attention", default=None)


def run_attention(kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    """Under `model.recompute=keep_attention`, the kernel's forward pass runs once."""
    kept = kept_attention.get()
    has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    if kept is None or not has_backward:
        return kernel(query, key, value, *rest)
    return kept.run(lambda: kernel(query, key, value, *rest), (query, key, value))
