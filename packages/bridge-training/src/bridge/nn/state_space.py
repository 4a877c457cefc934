"""Mamba-2's convolution and scan in plain torch, both starting afresh at each segment."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.nn.compiling import fused

CHUNK = 64


@fused(token_arguments=2)
def causal_convolution(x: Tensor, positions: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Depthwise over [tokens, ...] with `weight` [..., width], followed by SiLU."""
    width = weight.shape[-1]
    padded = torch.cat([x.new_zeros(width - 1, *x.shape[1:]), x]).float()
    total = padded[width - 1 :] * weight[..., -1]
    for lag in range(1, width):
        in_segment = (positions >= lag).view(-1, *[1] * (x.ndim - 1))
        total = total + padded[width - 1 - lag : -lag] * in_segment * weight[..., -1 - lag]
    return F.silu(total if bias is None else total + bias).to(x.dtype)


def scan(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, segment_ids: Tensor) -> Tensor:
    """y = state · c, where each token does state = exp(log_decay) * state + x ⊗ b.

    `x` is [tokens, heads, size], `log_decay` [tokens, heads], and `b` and `c` [tokens, groups, state size].
    Within a chunk this is a masked matrix product; only the states between chunks are sequential.
    """
    tokens, groups = b.shape[:2]

    def chunked(t: Tensor) -> Tensor:
        return torch.cat([t, t.new_zeros(-tokens % CHUNK, *t.shape[1:])]).unflatten(0, (-1, CHUNK))

    # Axes: n chunk, i and j tokens, g group, h head of the group, p head size, s state size.
    ids, b, c = chunked(segment_ids), chunked(b.float()), chunked(c.float())
    x = chunked(x.float()).unflatten(2, (groups, -1))
    elapsed = chunked(log_decay.float()).cumsum(1).unflatten(2, (groups, -1))  # nigh

    reaches = (ids[:, :, None] == ids[:, None]).tril()[..., None, None]
    decay = (elapsed[:, :, None] - elapsed[:, None]).masked_fill(~reaches, -torch.inf).exp()  # nijgh
    mixing = decay * torch.einsum("nigs,njgs->nijg", c, b)[..., None]
    within = torch.einsum("nijgh,njghp->nighp", mixing, x)

    added = torch.einsum("njghp,njgs->nghps", x * decay[:, -1, ..., None], b)
    continues = ids == F.pad(ids[:-1, -1], (1, 0), value=-1)[:, None]
    carried = elapsed.exp() * continues[..., None, None]  # how much of the entering state each token sees
    entering = [torch.zeros_like(added[0])]
    for kept, new in zip(carried[:-1, -1].unbind(), added[:-1].unbind(), strict=True):
        entering.append(entering[-1] * kept[..., None, None] + new)
    across = torch.einsum("nghps,nigs->nighp", torch.stack(entering), c) * carried[..., None]
    return (within + across).flatten(0, 1).flatten(1, 2)[:tokens]
