"""The elementwise steps of a layer. Each computes in fp32 and returns its input's type."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.nn.compiling import fused


def normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last axis, for use inside other fused functions."""
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding. Channel i pairs with channel i + half, as in transformers."""
    halves = x.float().unflatten(-1, (2, -1))  # [tokens, heads, 2, half]
    sign = torch.arange(-1, 2, 2, device=x.device)[:, None]
    return (halves * cos[:, None, None] + halves.flip(-2) * sign * sin[:, None, None]).flatten(-2)


@fused(token_arguments=1)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return normalise(x, weight, eps).to(x.dtype)


@fused(token_arguments=1)
def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_and_up.dtype)


@fused(token_arguments=1)
def squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


@fused(token_arguments=3)
def split_and_rotate(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: tuple[int, int, int], norms: tuple[Tensor, Tensor] | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """[tokens, all heads, head size] to queries, keys and values, normalised if `norms` has their weights."""
    query, key, value = qkv.split(heads, dim=1)
    if norms is not None:
        query = normalise(query, norms[0], eps)
        key = normalise(key, norms[1], eps)
    # Copying the values lets the fused projection's output be freed.
    return rotate(query, cos, sin).to(qkv.dtype), rotate(key, cos, sin).to(qkv.dtype), value.contiguous()
