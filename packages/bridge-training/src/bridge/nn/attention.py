"""Attention over packed segments. No token sees another segment.

Queries are [tokens, heads, size]. Keys and values may have fewer heads, and values may be narrower.
A `window` of w lets a token see itself and the w - 1 before it.

`key_segments` gives each query segment keys of its own. Without `causal` that is cross attention. With it,
a segment's queries are the last of its keys, and so see all the others.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.nn.attention_operator import attention_operator
from bridge.nn.scoring import PLAIN, Scoring, soft_capped
from bridge.nn.segments import Segments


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
    """[tokens, heads, the values' size], by the fastest kernel that the device has for these shapes."""
    keys = segments if key_segments is None else key_segments
    value_size = value.shape[-1]
    missing_channels = key.shape[-1] - value_size
    output, _ = attention_operator(
        query,
        key,
        F.pad(value, (0, missing_channels)) if missing_channels > 0 else value,
        scoring.sinks,
        segments.boundaries,
        keys.boundaries,
        segments.host_boundaries,
        keys.host_boundaries,
        causal,
        window,
        scoring.scale,
        scoring.soft_cap,
    )
    return output[..., :value_size] if missing_channels > 0 else output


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
