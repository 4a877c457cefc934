"""Attention as batched matrix products over tiles of queries, for whatever the faster kernels cannot take.

A tile meets only the keys it can see, and query heads that share keys go through one product.
Probabilities are computed again in the backward pass, so memory is linear in the pack's length.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bridge.nn.scoring import PLAIN, Scoring, soft_capped
from bridge.nn.segments import Segments

# Smaller tiles skip more of the causal triangle; larger ones cost fewer calls.
_CAUSAL_CPU_TILE, _CPU_TILE, _GPU_TILE = 64, 256, 1024


class _Tile(NamedTuple):
    rows: slice
    """Among (token, head of the group) pairs."""
    keys: slice
    future: Tensor | None
    """Added to the last columns of the scores."""
    expired: Tensor | None
    """Added to the first columns."""


@functools.cache
def _triangles(size: int, group: int, device: torch.device) -> tuple[Tensor, Tensor]:
    blocked = torch.full((size, size), -torch.inf, device=device)
    return blocked.triu(1).repeat_interleave(group, 0), blocked.tril(-1).repeat_interleave(group, 0)


def _tiles(
    segments: Segments, keys: Segments, causal: bool, window: int | None, group: int, device: torch.device
) -> Iterator[_Tile]:
    largest = _GPU_TILE if device.type != "cpu" else _CAUSAL_CPU_TILE if causal else _CPU_TILE
    above, below = _triangles(largest, group, device)
    origin = key_origin = 0
    for length, key_length in zip(segments.lengths, keys.lengths, strict=True):
        size = -(-length // -(-length // largest))  # even tiles, rather than a sliver at the end
        for start in range(0, length, size):
            count = min(size, length - start)
            rows = slice((origin + start) * group, (origin + start + count) * group)
            if not causal:
                yield _Tile(rows, slice(key_origin, key_origin + key_length), None, None)
                continue
            first = key_length - length + start  # the place of the tile's first query among the keys
            oldest = first - window + 1 if window else -count  # what that query could see
            expired = below[: count * group, max(-oldest, 0) : count] if oldest + count > 1 else None
            seen = slice(key_origin + max(oldest, 0), key_origin + first + count)
            yield _Tile(rows, seen, above[: count * group, :count], expired)
        origin, key_origin = origin + length, key_origin + key_length


def _scores(query: Tensor, key: Tensor, soft_cap: float | None) -> Tensor:
    return soft_capped(torch.bmm(query, key.mT), soft_cap)


def _probabilities(scores: Tensor, tile: _Tile, sinks: Tensor | None) -> Tensor:
    """Masks `scores` in place. What the probabilities lack of 1 has gone to the sink."""
    if tile.future is not None:
        scores[..., -tile.future.shape[1] :].add_(tile.future)
    if tile.expired is not None:
        scores[..., : tile.expired.shape[1]].add_(tile.expired)
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks[:, tile.rows]], dim=-1).softmax(-1)[..., :-1]


def _sink_of_each_row(sinks: Tensor | None, tokens: int, key_heads: int) -> Tensor | None:
    return None if sinks is None else _by_key_head(sinks[None, :, None].expand(tokens, -1, 1), key_heads)


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, size] to a new fp32 [key heads, tokens * group, size]."""
    grouped = x.unflatten(1, (key_heads, -1)).transpose(0, 1)
    return torch.empty(grouped.shape, dtype=torch.float32, device=x.device).copy_(grouped).flatten(1, 2)


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    grouped = x.unflatten(1, (len(like), -1)).transpose(0, 1)
    return like.new_empty(grouped.shape).copy_(grouped).flatten(1, 2)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tiles: list[_Tile], scoring: Scoring
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.tiles = tiles
        ctx.scoring = scoring
        q, k, v = (_by_key_head(x, key.shape[1]) for x in (query, key, value))
        q *= scoring.scale_for(query)
        row_sinks = _sink_of_each_row(sinks, len(query), key.shape[1])
        parts = []
        for tile in tiles:
            scores = _scores(q[:, tile.rows], k[:, tile.keys], scoring.soft_cap)
            parts.append(torch.bmm(_probabilities(scores, tile, row_sinks), v[:, tile.keys]))
        return _by_token(torch.cat(parts, dim=1), query)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        scale = ctx.scoring.scale_for(query)
        soft_cap = ctx.scoring.soft_cap
        q, k, v, grad = (_by_key_head(x, key.shape[1]) for x in (query, key, value, grad_output))
        q *= scale
        row_sinks = _sink_of_each_row(sinks, len(query), key.shape[1])
        grad_q, grad_row_sinks = [], []
        grad_k, grad_v = torch.zeros_like(k), torch.zeros_like(v)
        for tile in ctx.tiles:
            tile_q, tile_k, tile_grad = q[:, tile.rows], k[:, tile.keys], grad[:, tile.rows]
            scores = _scores(tile_q, tile_k, soft_cap)
            slope_of_cap = None if soft_cap is None else 1 - (scores / soft_cap).square()
            weights = _probabilities(scores, tile, row_sinks)
            grad_weights = torch.bmm(tile_grad, v[:, tile.keys].mT)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, torch.float32)
            if sinks is not None:  # the gradients of a softmax's inputs add up to zero
                grad_row_sinks.append(-grad_scores.sum(-1))
            if slope_of_cap is not None:
                grad_scores *= slope_of_cap
            grad_q.append(torch.bmm(grad_scores, tile_k))
            grad_k[:, tile.keys].add_(torch.bmm(grad_scores.mT, tile_q))
            grad_v[:, tile.keys].add_(torch.bmm(weights.mT, tile_grad))
        grad_sinks = None
        if sinks is not None:
            by_token = torch.cat(grad_row_sinks, dim=1).unflatten(1, (len(query), -1))
            grad_sinks = by_token.sum(1).flatten().to(sinks.dtype)
        grad_query = _by_token(torch.cat(grad_q, dim=1).mul_(scale), query)
        return grad_query, _by_token(grad_k, key), _by_token(grad_v, value), grad_sinks, None, None


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    keys: Segments,
    causal: bool,
    window: int | None,
    scoring: Scoring = PLAIN,
) -> Tensor:
    tiles = list(_tiles(segments, keys, causal, window, query.shape[1] // key.shape[1], query.device))
    return _TiledAttention.apply(query, key, value, scoring.sinks, tiles, scoring)
