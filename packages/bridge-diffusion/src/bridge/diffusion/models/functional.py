"""The elementwise steps of a diffusion block. Each computes in fp32 and returns its input's type.

Tokens are [tokens, width]. Shifts, scales and gates have a row for each clip, and `owners` gives each token's.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.nn.compiling import fused
from bridge.nn.functional import normalise

_ROPE_BASE = 10_000.0
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


class _Spread(torch.autograd.Function):
    """Indexing, with a matrix product as its gradient: atomic adds into a few rows are slow and vary in order."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, owners: Tensor) -> Tensor:
        ctx.save_for_backward(rows, owners)
        return rows.index_select(0, owners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rows, owners = ctx.saved_tensors
        return (torch.arange(len(rows), device=grad.device)[:, None] == owners).to(grad.dtype) @ grad, None


def per_clip(vectors: Tensor, count: int) -> tuple[Tensor, ...]:
    """[clips, count * width] to `count` fp32 matrices."""
    return vectors.float().unflatten(1, (count, -1)).transpose(0, 1).contiguous().unbind()


@fused(token_arguments=4)
def modulate(x: Tensor, owners: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    normed = F.layer_norm(x.float(), x.shape[1:], eps=eps)
    return torch.addcmul(_Spread.apply(shift, owners), normed, _Spread.apply(1 + scale, owners)).to(x.dtype)


@fused(token_arguments=4)
def add_gated(x: Tensor, branch: Tensor, owners: Tensor, gate: Tensor) -> Tensor:
    return torch.addcmul(x.float(), branch.float(), _Spread.apply(gate, owners)).to(x.dtype)


@fused(token_arguments=1)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x.float(), x.shape[1:], weight, bias, eps).to(x.dtype)


@fused(token_arguments=1)
def gelu(x: Tensor) -> Tensor:
    """The tanh approximation. Compiled, it is written with a sigmoid, which a CPU evaluates three times as fast."""
    if not torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    wide = x.float()
    return (wide * (_GELU_SLOPE * wide * (1 + _GELU_CUBIC * wide.square())).sigmoid()).to(x.dtype)


def rotations(positions: Tensor, axes: Sequence[int]) -> Tensor:
    """[tokens, 1, head size / 2, (cos, sin)]. Each axis of `positions` turns its share of a head's channels."""
    exponents = [torch.arange(0, size, 2, dtype=torch.float64, device=positions.device) / size for size in axes]
    angles = torch.cat([positions[:, axis, None] * _ROPE_BASE**-shares for axis, shares in enumerate(exponents)], dim=1)
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float()[:, None]


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turns neighbouring channels of fp32 [tokens, heads, size]."""
    pairs = x.unflatten(-1, (-1, 2))
    if not torch.compiler.is_compiling():  # one pass, but Inductor has no complex numbers
        return torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.view_as_complex(rotation)).flatten(
            2
        )
    (first, second), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
    return torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1).flatten(2)


@fused(token_arguments=1)
def mean_square(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).square() / x.shape[1]


@fused(token_arguments=2)
def rescale(x: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
    return (x * factor * weight).to(x.dtype)


@fused(token_arguments=3)
def rescale_and_rotate(x: Tensor, factor: Tensor, rotation: Tensor, weight: Tensor) -> Tensor:
    """To [tokens, heads, size]."""
    return _rotate((x * factor * weight).unflatten(1, (-1, 2 * rotation.shape[2])), rotation).to(x.dtype)


@fused(token_arguments=2)
def normalise_and_rotate(x: Tensor, rotation: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Each head of [tokens, heads, size] on its own."""
    return _rotate(normalise(x, weight, eps), rotation).to(x.dtype)
