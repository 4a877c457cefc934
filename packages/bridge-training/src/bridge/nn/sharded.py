"""For code that meets a model under `parallel.shard`. On any other model these do the plain thing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def is_shard(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def held_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a parameter or a gradient, as a plain tensor over the same memory."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached


def run_inside[T](model: nn.Module, function: Callable[[], T]) -> T:
    """Runs code that uses parts of a model without calling the model itself. Every rank must do so at once.

    The weights outside the blocks are gathered meanwhile, and a block gathers its own whenever it is called.
    """
    run = getattr(model, "run_gathered", None)
    return function() if run is None else run(function)


@contextmanager
def keeping_in_step(model: nn.Module, inner: nn.Module, filler: Callable[[], object]) -> Iterator[None]:
    """For code that calls `inner` as often as it likes, such as generation. Every rank must enter this at once.

    A rank that has finished calls `filler` for each call that another still makes.
    """
    if not hasattr(model, "shard_group"):
        yield
        return
    device = next(model.parameters()).device

    def announce(*_: object) -> None:
        most_calls(model, 1, device)

    with inner.register_forward_pre_hook(announce):
        yield
    while most_calls(model, 0, device):
        filler()


def most_calls(model: nn.Module, own_calls: int, device: torch.device) -> int:
    """How often this rank must go through the model's blocks, since they gather their weights from all ranks."""
    group = getattr(model, "shard_group", None)
    if group is None:
        return own_calls
    calls = torch.tensor(own_calls, device=device)
    dist.all_reduce(calls, dist.ReduceOp.MAX, group=group)
    return int(calls)
