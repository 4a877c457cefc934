"""The Switch Transformer's load-balancing loss, taken per row so that packing cannot change it.

`scores` are [tokens, experts], and `ids` give each of those tokens' rows.
"""

import torch
from torch import Tensor

from bridge.nn.segments import Segments


def choice_counts(scores: Tensor, chosen: Tensor, ids: Tensor, rows: int) -> Tensor:
    """[rows, experts]: how many of a row's tokens chose each expert."""
    picks = torch.zeros_like(scores).scatter_(1, chosen, 1.0)
    return picks.new_zeros(rows, scores.shape[1]).index_add_(0, ids, picks)


def imbalance(scores: Tensor, counts: Tensor, ids: Tensor, segments: Segments, row_weights: Tensor) -> Tensor:
    """One layer's loss over these tokens, summed over rows by their weights."""
    per_row = row_weights / segments.boundaries.diff().float().square()
    return (scores * (counts * per_row[:, None])[ids]).sum() * scores.shape[1]
