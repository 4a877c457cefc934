"""Attention by torch's variable-length kernels, for bf16 on GPUs from Ampere on."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from bridge.nn.scoring import PLAIN, Scoring, add_sinks, sink_gradient
from bridge.nn.segments import Segments

_MAX_HEAD_SIZE = 256
_UNLIMITED = -1


def has_gpu_kernel(query: Tensor, scoring: Scoring) -> bool:
    size = query.shape[-1]
    if not query.is_cuda or query.dtype == torch.float32 or scoring.soft_cap is not None:
        return False
    return size % 8 == 0 and size <= _MAX_HEAD_SIZE and torch.cuda.get_device_capability(query.device) >= (8, 0)


@functools.cache
def _varlen_groups_heads() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


class _FlashAttention(torch.autograd.Function):
    """`problem` holds the kernel's arguments from the boundaries to `is_causal`, and `options` its keywords."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, problem: Any, options: Any
    ) -> Tensor:
        results = torch.ops.aten._flash_attention_forward(query, key, value, *problem, False, **options)
        output, log_total, random_state, unused, _ = results
        if sinks is not None:
            output, by_token = add_sinks(output, log_total.T, sinks)
            log_total = by_token.T.contiguous()
        ctx.save_for_backward(query, key, value, output, log_total, sinks)
        ctx.arguments = (*problem, random_state, unused)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_total, sinks = ctx.saved_tensors
        gradients = torch.ops.aten._flash_attention_backward(
            grad_output.contiguous(), query, key, value, output, log_total, *ctx.arguments, **ctx.options
        )
        grad_sinks = None if sinks is None else sink_gradient(grad_output, output, log_total.T, sinks)
        return *gradients, grad_sinks, None, None


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    keys: Segments,
    causal: bool,
    window: int | None,
    scoring: Scoring = PLAIN,
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    earlier = window - 1 if window else _UNLIMITED
    later = 0 if causal else _UNLIMITED
    extent = segments.boundaries, keys.boundaries, max(segments.lengths), max(keys.lengths)
    # `varlen_attn` may choose cuDNN. Only the flash kernel is sure to put causal queries after the other keys.
    if scoring.sinks is not None or (causal and segments.lengths != keys.lengths):
        limits = {"scale": scoring.scale, "window_size_left": earlier, "window_size_right": later}
        return _FlashAttention.apply(query, key, value, scoring.sinks, (*extent, 0.0, causal), limits)

    options: dict[str, Any] = {"window_size": (earlier, later), "scale": scoring.scale}
    group = query.shape[1] // key.shape[1]
    if group > 1 and _varlen_groups_heads():
        options["enable_gqa"] = True
    elif group > 1:
        key = key.repeat_interleave(group, 1)
        value = value.repeat_interleave(group, 1)
    output = varlen_attn(query, key, value, *extent, **options)
    assert isinstance(output, Tensor)
    return output
