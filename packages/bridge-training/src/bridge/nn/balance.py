"""The Switch Transformer's load-balancing loss, taken per row so that packing cannot change it.

`scores` are [tokens, experts], and `ids` give each of those tokens' rows.
"""

from typing import Any

import torch
from torch import Tensor

from bridge.nn.segments import Segments


def choice_counts(scores: Tensor, chosen: Tensor, ids: Tensor, rows: int) -> Tensor:
    """[rows, experts]: how many of a row's tokens chose each expert."""
    picks = torch.zeros_like(scores).scatter_(1, chosen, 1.0)
    return picks.new_zeros(rows, scores.shape[1]).index_add_(0, ids, picks)


def token_weights(segments: Segments, row_weights: Tensor) -> Tensor:
    """[tokens]: each row's weight over the square of its length, since the loss multiplies two of its means."""
    return (row_weights / segments.boundaries.diff().float().square())[segments.ids]


def imbalance_slopes(counts: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """[tokens, experts], from the tokens' `token_weights`. A layer's loss is the sum of its scores times these."""
    return counts[ids] * weights[:, None] * counts.shape[1]


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)


def with_loss(x: Tensor, loss: Tensor) -> Tensor:
    """`x` again. The backward pass that reaches it also minimises `loss`, on whichever pipeline stage that is."""
    return _WithLoss.apply(x, loss)
