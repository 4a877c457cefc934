"""`model.recompute`: a block keeps its inputs, and computes the rest again in the backward pass."""

import contextvars
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_blocks(blocks: Iterable[nn.Module], uses_transformer_engine: bool) -> None:
    """A block may name `recomputed_methods` in place of its whole `forward`."""
    run: Callable[..., Any] = checkpoint
    if uses_transformer_engine:
        from transformer_engine.pytorch import checkpoint as checkpoint_with_fp8_state

        run = checkpoint_with_fp8_state
    for block in blocks:
        for name in getattr(block, "recomputed_methods", ("forward",)):
            setattr(block, name, _recomputed(getattr(block, name), run))


def _recomputed(method: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return method(*args, **kwargs)
        context = contextvars.copy_context()  # by the backward pass, the pack's rows are no longer current
        positional = len(args)
        keywords = list(kwargs)

        def call(*values: Any) -> Any:
            return context.run(method, *values[:positional], **dict(zip(keywords, values[positional:], strict=True)))

        # All by position, since only those tell torch which device's random state to restore.
        return run(call, *args, *kwargs.values(), use_reentrant=False)

    return recomputed
