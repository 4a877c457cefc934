"""In a recomputed block, an MLP takes a long row a tile of tokens at a time. Its wide activations stay small."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bridge.nn.compiling import uncompiled
from bridge.nn.recomputation import recomputing_only

TILE_TOKENS = {"cpu": 2048, "cuda": 8192}
"""A pack of the default size is one tile."""


def is_token_wise(module: nn.Module) -> bool:
    """An MLP of linear layers and activations alone. One with a router, a convolution or weights of its own is not."""
    if not type(module).__name__.endswith(("MLP", "Mlp", "FeedForward")):
        return False
    weighted = [child for child in module.children() if any(True for _ in child.parameters())]
    is_plain = all(type(child).__name__.endswith(("Linear", "Conv1D")) for child in weighted)
    return len(weighted) > 1 and is_plain and not any(True for _ in module.parameters(recurse=False))


def tile_mlps(blocks: Iterable[nn.Module], device: str) -> None:
    for module in {module for block in blocks for module in block.modules() if is_token_wise(module)}:
        module.forward = _tiled(module.forward, TILE_TOKENS[device])


def _tiled(forward: Callable[..., Tensor], tile_tokens: int) -> Callable[..., Tensor]:
    def tiled(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_short = x.numel() <= tile_tokens * x.shape[-1]
        if is_short or any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            return forward(x, *args, **kwargs)
        return _in_tiles(lambda tile: forward(tile, *args, **kwargs), x, tile_tokens)

    return tiled


@uncompiled
def _in_tiles(forward: Callable[[Tensor], Tensor], x: Tensor, tile_tokens: int) -> Tensor:
    sizes = x.shape[:-1]
    axis = sizes.index(max(sizes))
    tiles = x.chunk(math.ceil(sizes.numel() / tile_tokens), dim=axis)
    if not torch.is_grad_enabled() or not x.requires_grad:
        return torch.cat([forward(tile) for tile in tiles], dim=axis)
    # With its inputs saved first, the block's recomputation ends here. Each tile is then recomputed in its turn.
    with recomputing_only(tiles):
        return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in tiles], dim=axis)
