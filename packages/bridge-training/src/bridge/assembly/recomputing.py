"""`model.recompute`: a block keeps its inputs, and computes the rest again in the backward pass."""

import contextvars
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from bridge.assembly.offloading import HostMemory
from bridge.nn.recomputation import KeptAttention, keep_in_place, kept_attention
from bridge.training.config import ModelConfig


def recompute_blocks(blocks: Iterable[nn.Module], settings: ModelConfig) -> None:
    """A block may name `recomputed_methods` in place of its whole `forward`."""
    run: Callable[..., Any] = checkpoint
    if settings.backend == "te":
        from transformer_engine.pytorch import checkpoint as checkpoint_with_fp8_state

        run = checkpoint_with_fp8_state
    host = HostMemory() if settings.offload is True else None
    keeps_attention = settings.recompute == "keep_attention"
    for block in blocks:
        for name in getattr(block, "recomputed_methods", ("forward",)):
            setattr(block, name, _recomputed(getattr(block, name), run, keeps_attention, host))


def _are_tensors(value: object) -> bool:
    """Other containers are passed on as they are, since a block may write to them."""
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(member, Tensor) for member in value)


def _recomputed(
    method: Callable[..., Any], run: Callable[..., Any], keeps_attention: bool, host: HostMemory | None
) -> Callable[..., Any]:
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return method(*args, **kwargs)
        context = contextvars.copy_context()  # by the backward pass, the pack's rows are no longer current
        attention = KeptAttention(keep_in_place if host is None else host.park)
        if keeps_attention:
            context.run(kept_attention.set, attention)
        # torch looks for tensors among positional arguments only: to save them, and for their device's random state.
        given = [*args, *kwargs.values()]
        leaves, structure = tree_flatten(given, is_leaf=lambda value: value is not given and not _are_tensors(value))
        positional = len(args)
        keywords = list(kwargs)

        def call(*values: Any) -> Any:
            own = tree_unflatten(values, structure)
            return context.run(method, *own[:positional], **dict(zip(keywords, own[positional:], strict=True)))

        with nullcontext() if host is None else host.parking():
            output = run(call, *leaves, use_reentrant=False)
        attention.is_replaying = True
        return output

    return recomputed
