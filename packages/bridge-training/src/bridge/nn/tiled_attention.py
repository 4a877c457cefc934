"""Attention as batched matrix products over tiles of queries: the plain form, for any device, type and head size.

A tile meets only the keys it can see, and query heads that share keys go through one product.
Probabilities are computed again in the backward pass, so memory is linear in the pack's length.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bridge.nn.attention_problem import Attended, AttentionProblem, Gradients
from bridge.nn.scoring import soft_capped

# Smaller tiles skip more of the causal triangle; larger ones cost fewer calls.
_CAUSAL_CPU_TILE = 64
_CPU_TILE = 256
_GPU_TILE = 1024


class _Tile(NamedTuple):
    rows: slice
    """Among (token, head of the group) pairs."""
    keys: slice
    future: Tensor | None
    """Added to the last columns of the scores."""
    expired: Tensor | None
    """Added to the first columns."""

    def mask(self, scores: Tensor) -> Tensor:
        """In place."""
        if self.future is not None:
            scores[..., -self.future.shape[1] :].add_(self.future)
        if self.expired is not None:
            scores[..., : self.expired.shape[1]].add_(self.expired)
        return scores


@functools.cache
def _triangles(size: int, group: int, device: torch.device) -> tuple[Tensor, Tensor]:
    blocked = torch.full((size, size), -torch.inf, device=device)
    return blocked.triu(1).repeat_interleave(group, 0), blocked.tril(-1).repeat_interleave(group, 0)


def _largest_tile(device: torch.device, causal: bool) -> int:
    if device.type != "cpu":
        return _GPU_TILE
    return _CAUSAL_CPU_TILE if causal else _CPU_TILE


def _tiles(problem: AttentionProblem, group: int, device: torch.device) -> Iterator[_Tile]:
    largest = _largest_tile(device, problem.causal)
    above, below = _triangles(largest, group, device)
    origin = 0
    key_origin = 0
    for length, key_length in zip(problem.lengths, problem.key_lengths, strict=True):
        tiles = math.ceil(length / largest)
        size = math.ceil(length / tiles)  # even tiles, rather than a sliver at the end
        for start in range(0, length, size):
            count = min(size, length - start)
            rows = slice((origin + start) * group, (origin + start + count) * group)
            if not problem.causal:
                yield _Tile(rows, slice(key_origin, key_origin + key_length), None, None)
                continue
            first = key_length - length + start  # the place of the tile's first query among the keys
            oldest = first - problem.window + 1 if problem.window else -count  # what that query could see
            expired = below[: count * group, max(-oldest, 0) : count] if oldest + count > 1 else None
            seen = slice(key_origin + max(oldest, 0), key_origin + first + count)
            yield _Tile(rows, seen, above[: count * group, :count], expired)
        origin += length
        key_origin += key_length


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, size] to a new fp32 [key heads, tokens * group, size]."""
    grouped = x.unflatten(1, (key_heads, -1)).transpose(0, 1)
    return torch.empty(grouped.shape, dtype=torch.float32, device=x.device).copy_(grouped).flatten(1, 2)


def _by_token(x: Tensor, tokens: int, dtype: torch.dtype) -> Tensor:
    """Undoes `_by_key_head`."""
    grouped = x.unflatten(1, (tokens, -1)).transpose(0, 1)
    return x.new_empty(grouped.shape, dtype=dtype).copy_(grouped).flatten(1, 2)


class TiledAttention:
    def forward(self, query: Tensor, key: Tensor, value: Tensor, problem: AttentionProblem) -> Attended:
        key_heads = key.shape[1]
        queries, keys, values = (_by_key_head(x, key_heads) for x in (query, key, value))
        queries *= problem.scale
        outputs = []
        log_totals = []
        for tile in _tiles(problem, query.shape[1] // key_heads, query.device):
            products = torch.bmm(queries[:, tile.rows], keys[:, tile.keys].mT)
            scores = tile.mask(soft_capped(products, problem.soft_cap))
            weights = scores.softmax(-1)
            outputs.append(torch.bmm(weights, values[:, tile.keys]))
            if tile.keys.start == tile.keys.stop:
                log_totals.append(scores.logsumexp(-1, keepdim=True))
            else:  # the largest weight is exp(largest score - log total), which spares a second round of exponentials
                log_totals.append(scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log())
        output = _by_token(torch.cat(outputs, dim=1), len(query), query.dtype)
        log_total = _by_token(torch.cat(log_totals, dim=1), len(query), torch.float32)
        return Attended(output, log_total.squeeze(-1))

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, attended: Attended, problem: AttentionProblem
    ) -> Gradients:
        key_heads = key.shape[1]
        queries, keys, values, grads = (_by_key_head(x, key_heads) for x in (query, key, value, grad))
        queries *= problem.scale
        log_totals = _by_key_head(attended.log_total.unsqueeze(-1), key_heads)
        grad_queries = []
        grad_keys = torch.zeros_like(keys)
        grad_values = torch.zeros_like(values)
        for tile in _tiles(problem, query.shape[1] // key_heads, query.device):
            own_queries = queries[:, tile.rows]
            own_grads = grads[:, tile.rows]
            seen_keys = keys[:, tile.keys]
            scores = soft_capped(torch.bmm(own_queries, seen_keys.mT), problem.soft_cap)
            slope_of_cap = None if problem.soft_cap is None else 1 - (scores / problem.soft_cap).square()
            weights = tile.mask(scores).sub_(log_totals[:, tile.rows]).exp_()
            grad_weights = torch.bmm(own_grads, values[:, tile.keys].mT)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, torch.float32)
            if slope_of_cap is not None:
                grad_scores *= slope_of_cap
            grad_queries.append(torch.bmm(grad_scores, seen_keys))
            grad_keys[:, tile.keys].add_(torch.bmm(grad_scores.mT, own_queries))
            grad_values[:, tile.keys].add_(torch.bmm(weights.mT, own_grads))
        grad_query = _by_token(torch.cat(grad_queries, dim=1).mul_(problem.scale), len(query), query.dtype)
        return grad_query, _by_token(grad_keys, len(key), key.dtype), _by_token(grad_values, len(key), value.dtype)
