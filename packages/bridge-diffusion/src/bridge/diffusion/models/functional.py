"""The elementwise steps of a diffusion block. Each computes in fp32 and returns its input's type.

Tokens are [tokens, width]. Shifts, scales and gates have a row for each clip, and `owners` gives each token's clip.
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
_GELU_SLOPE = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715


class _RowPerToken(torch.autograd.Function):
    """Gives each token its clip's row. The gradient is a matrix product, as atomic adds are slow and vary in order."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, owners: Tensor) -> Tensor:
        ctx.save_for_backward(rows, owners)
        return rows.index_select(0, owners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rows, owners = ctx.saved_tensors
        clips = torch.arange(len(rows), device=grad.device)
        membership = clips[:, None] == owners  # [clips, tokens]
        return membership.to(grad.dtype) @ grad, None


def per_clip(vectors: Tensor, count: int) -> tuple[Tensor, ...]:
    """Splits [clips, count * width] into `count` fp32 matrices of [clips, width]."""
    return vectors.float().unflatten(1, (count, -1)).transpose(0, 1).contiguous().unbind()


@fused(token_arguments=4)
def modulate(x: Tensor, owners: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    """Adaptive layer norm: normalises each token, then scales and shifts it by its clip's vectors."""
    normed = F.layer_norm(x.float(), x.shape[1:], eps=eps)
    token_shift = _RowPerToken.apply(shift, owners)
    token_scale = _RowPerToken.apply(1 + scale, owners)
    return torch.addcmul(token_shift, normed, token_scale).to(x.dtype)


@fused(token_arguments=4)
def add_gated(x: Tensor, branch: Tensor, owners: Tensor, gate: Tensor) -> Tensor:
    """Adds a branch to the residual stream, times each token's gate."""
    return torch.addcmul(x.float(), branch.float(), _RowPerToken.apply(gate, owners)).to(x.dtype)


@fused(token_arguments=1)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Layer norm with a learned weight and bias."""
    return F.layer_norm(x.float(), x.shape[1:], weight, bias, eps).to(x.dtype)


@fused(token_arguments=1)
def gelu(x: Tensor) -> Tensor:
    """The tanh approximation. Compiled, it is written with a sigmoid, which a CPU evaluates three times as fast."""
    if not torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    wide = x.float()
    scaled = _GELU_SLOPE * wide * (1 + _GELU_CUBIC * wide.square())
    return (wide * scaled.sigmoid()).to(x.dtype)


def rotations(positions: Tensor, axes: Sequence[int]) -> Tensor:
    """The rotary embedding, as [tokens, 1, head size / 2, (cos, sin)].

    `axes` gives the number of a head's channels that each axis of `positions` turns.
    """
    angles_by_axis = []
    for axis, size in enumerate(axes):
        exponents = torch.arange(0, size, 2, dtype=torch.float64, device=positions.device) / size
        angles_by_axis.append(positions[:, axis, None] * _ROPE_BASE**-exponents)
    angles = torch.cat(angles_by_axis, dim=1)
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float()[:, None]


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turns neighbouring channels of fp32 [tokens, heads, size]."""
    pairs = x.unflatten(-1, (-1, 2))
    if not torch.compiler.is_compiling():  # one pass, but Inductor has no complex numbers
        turned = torch.view_as_complex(pairs.contiguous()) * torch.view_as_complex(rotation)
        return torch.view_as_real(turned).flatten(2)
    first, second = pairs.unbind(-1)
    cos, sin = rotation.unbind(-1)
    return torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1).flatten(2)


@fused(token_arguments=1)
def mean_square(x: Tensor) -> Tensor:
    """Each token's mean square, as fp32 [tokens, 1]: the first half of an RMSNorm."""
    return torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).square() / x.shape[1]


@fused(token_arguments=2)
def rescale(x: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
    """The second half of an RMSNorm: multiplies by each token's `factor` and each channel's `weight`."""
    return (x * factor * weight).to(x.dtype)


@fused(token_arguments=3)
def rescale_and_rotate(x: Tensor, factor: Tensor, rotation: Tensor, weight: Tensor) -> Tensor:
    """`rescale`, then the rotary embedding. Returns [tokens, heads, size]."""
    head_size = 2 * rotation.shape[2]
    heads = (x * factor * weight).unflatten(1, (-1, head_size))
    return _rotate(heads, rotation).to(x.dtype)


@fused(token_arguments=2)
def normalise_and_rotate(x: Tensor, rotation: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over each head of [tokens, heads, size], then the rotary embedding."""
    return _rotate(normalise(x, weight, eps), rotation).to(x.dtype)
