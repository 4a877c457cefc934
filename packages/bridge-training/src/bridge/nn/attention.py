"""Attention over packed segments. No token sees another segment.

Queries are [tokens, heads, size]. Keys and values may have fewer heads, and values may be narrower.
A `window` of w lets a token see itself and the w - 1 before it.

`key_segments` gives each query segment keys of its own. Without `causal` that is cross attention. With it,
a segment's queries are the last of its keys, and so see all the others.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.nn.cpu_attention import cpu_attention, has_cpu_kernel
from bridge.nn.gpu_attention import has_gpu_kernel, varlen_attention
from bridge.nn.recomputation import run_attention
from bridge.nn.scoring import PLAIN, Scoring, soft_capped
from bridge.nn.segments import Segments
from bridge.nn.tiled_attention import tiled_attention


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    *,
    causal: bool = True,
    window: int | None = None,
    key_segments: Segments | None = None,
    scoring: Scoring = PLAIN,
) -> Tensor:
    keys = key_segments or segments
    if not causal and window is not None:
        raise ValueError("a window needs causal attention")
    if causal and any(queries > seen for queries, seen in zip(segments.lengths, keys.lengths, strict=True)):
        raise ValueError("causal queries are the last of their keys, so there cannot be more of them")
    kernel = partial(run_attention, _kernel_for(query, scoring))
    value_size = value.shape[-1]
    if value_size >= key.shape[-1]:
        return kernel(query, key, value, segments, keys, causal, window, scoring)
    widened = F.pad(value, (0, key.shape[-1] - value_size))
    return kernel(query, key, widened, segments, keys, causal, window, scoring)[..., :value_size]


def _kernel_for(query: Tensor, scoring: Scoring) -> Callable[..., Tensor]:
    if has_gpu_kernel(query, scoring):
        return varlen_attention
    return cpu_attention if has_cpu_kernel(query.device) else tiled_attention


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scoring: Scoring = PLAIN, dropout: float = 0.0
) -> Tensor:
    """The definition, for any [queries, keys] mask. Its memory is quadratic, so give it one row at a time."""
    group = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(group, dim=1)
    value = value.repeat_interleave(group, dim=1)
    products = torch.einsum("qhd,khd->hqk", query, key).float() * scoring.scale_for(query)
    scores = soft_capped(products, scoring.soft_cap).masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float()[:, None, None].expand(-1, len(query), 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = F.dropout(scores.softmax(-1)[..., : len(key)], dropout)
    return torch.einsum("hqk,khd->qhd", weights.to(value.dtype), value)


def reference_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    *,
    causal: bool = True,
    window: int | None = None,
    key_segments: Segments | None = None,
    scoring: Scoring = PLAIN,
) -> Tensor:
    """`attend` with a mask over the whole pack. For testing the kernels only."""
    keys = key_segments or segments
    earlier_keys = keys.boundaries.diff() - segments.boundaries.diff()
    distance = (segments.positions + earlier_keys[segments.ids])[:, None] - keys.positions
    visible = segments.ids[:, None] == keys.ids
    if causal:
        visible &= distance >= 0
    if window is not None:
        visible &= distance < window
    return masked_attention(query, key, value, visible, scoring)
