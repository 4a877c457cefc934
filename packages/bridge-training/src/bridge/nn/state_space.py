"""Mamba-2's convolution and scan, both starting afresh at each segment."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.nn.chunks import CHUNK as CHUNK
from bridge.nn.chunks import chunk_decay, entering_states, from_chunks, in_chunks
from bridge.nn.compiling import fused
from bridge.nn.kernel_checks import small_inputs
from bridge.nn.recurrence import Recurrence, forgetting_at_starts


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


def _plain(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, segment_ids: Tensor) -> Tensor:
    tokens, groups = b.shape[:2]

    def by_group(per_head: Tensor) -> Tensor:
        return per_head.unflatten(1, (groups, -1))

    # All are [chunks, groups, heads of a group, ...]. The heads of a group share b and c.
    decay = chunk_decay(log_decay, segment_ids)
    x = by_group(in_chunks(x))
    b = in_chunks(b)[:, :, None]
    c = in_chunks(c)[:, :, None]
    within = (by_group(decay.between) * (c @ b.mT)) @ x
    added = torch.einsum("nghjp,ngjs->nghps", x * by_group(decay.until_leaving), b[:, :, 0])
    states = entering_states(by_group(decay.throughout), added, torch.mul)
    across = torch.einsum("nghps,ngis->nghip", states, c[:, :, 0]) * by_group(decay.since_entering)
    return from_chunks((within + across).flatten(1, 2), tokens)


def _with_fla(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, segment_ids: Tensor) -> Tensor:
    from fla.ops.simple_gla import chunk_simple_gla

    heads_per_group = x.shape[1] // b.shape[1]
    keys = b.repeat_interleave(heads_per_group, dim=1)
    queries = c.repeat_interleave(heads_per_group, dim=1)
    log_decay = forgetting_at_starts(log_decay, segment_ids)
    output, _ = chunk_simple_gla(queries[None], keys[None], x[None], log_decay[None], scale=1.0)
    return output[0]


def _trial(tokens: int, device: torch.device) -> list[Tensor]:
    shapes = [(tokens, 4, 64), (tokens, 4), (tokens, 2, 128), (tokens, 2, 128)]
    x, rate, b, c = small_inputs(device, torch.bfloat16, *shapes)
    return [x, -0.02 * rate.float().exp(), b, c]


SCAN = Recurrence("mamba_scan", _plain, _with_fla, _trial)


def scan(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, segment_ids: Tensor) -> Tensor:
    """y = state · c, where each token does state = exp(log_decay) * state + x ⊗ b.

    `x` is [tokens, heads, size], `log_decay` [tokens, heads], and `b` and `c` [tokens, groups, state size].
    The result has the type of `b`.
    """
    return SCAN(x.to(b.dtype), log_decay, b, c, segment_ids=segment_ids)
