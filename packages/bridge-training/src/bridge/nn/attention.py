"""Attention over packed segments. No token sees another segment.

Queries are [tokens, heads, size]; keys and values may have fewer heads. A `window` of w lets a token
see itself and the w - 1 before it. Cross attention passes `key_segments`, one for each query segment.
"""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from bridge.nn.cpu_attention import cpu_attention, has_cpu_kernel
from bridge.nn.segments import Segments
from bridge.nn.tiled_attention import tiled_attention

_MAX_FLASH_HEAD_SIZE = 256


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    *,
    causal: bool = True,
    window: int | None = None,
    key_segments: Segments | None = None,
) -> Tensor:
    if not causal and window is not None:
        raise ValueError("a window needs causal attention")
    if causal and key_segments is not None:
        raise ValueError("cross attention cannot be causal")
    return _kernel_for(query)(query, key, value, segments, key_segments or segments, causal, window)


def _kernel_for(query: Tensor) -> Callable[..., Tensor]:
    if _has_flash(query):
        return varlen_attention
    return cpu_attention if has_cpu_kernel(query.device) else tiled_attention


def _has_flash(query: Tensor) -> bool:
    size = query.shape[-1]
    is_supported = query.is_cuda and query.dtype != torch.float32 and size % 8 == 0 and size <= _MAX_FLASH_HEAD_SIZE
    return is_supported and torch.cuda.get_device_capability(query.device) >= (8, 0)


@functools.cache
def _varlen_groups_heads() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, keys: Segments, causal: bool, window: int | None
) -> Tensor:
    """torch's variable-length flash or cuDNN kernel."""
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, object] = {"window_size": (window - 1 if window else -1, 0) if causal else (-1, -1)}
    if (group := query.shape[1] // key.shape[1]) > 1:
        if _varlen_groups_heads():
            options["enable_gqa"] = True
        else:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    longest = max(segments.lengths), max(keys.lengths)
    output = varlen_attn(query, key, value, segments.boundaries, keys.boundaries, *longest, **options)  # type: ignore[arg-type]
    assert isinstance(output, Tensor)
    return output


def reference_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    *,
    causal: bool = True,
    window: int | None = None,
    key_segments: Segments | None = None,
) -> Tensor:
    """The definition, with a mask over the whole pack. For testing the kernels only."""
    keys = key_segments or segments
    visible = segments.ids[:, None] == keys.ids
    distance = segments.positions[:, None] - keys.positions
    if causal:
        visible &= distance >= 0
    if window is not None:
        visible &= distance < window
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)
