"""BAGEL's official attention: an additive mask over each whole sample, and keys repeated for each head."""

import itertools
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F

from bridge.models.bagel.data.batches import attention_mask
from bridge.models.bagel.nn.attention import Run
from bridge.nn.compiling import uncompiled


def _mode(is_causal: bool, is_seen: bool) -> str:
    if is_causal:
        return "causal"
    return "full" if is_seen else "noise"


class DenseAttention:
    def __init__(self, runs: list[Run]) -> None:
        self.samples = []
        for _, group in itertools.groupby(runs, key=lambda run: run.sample):
            own = list(group)
            # A split is seen by later ones if the next split's keys include its own.
            seen = [len(later.keys) - len(later.queries) == len(run.keys) for run, later in itertools.pairwise(own)]
            modes = [_mode(run.is_causal, is_seen) for run, is_seen in zip(own, [*seen, True], strict=True)]
            rows = torch.from_numpy(np.concatenate([run.queries for run in own]))
            self.samples.append((rows, attention_mask([len(run.queries) for run in own], modes)))

    def to(self, device: Any) -> Any:
        self.samples = [(rows.to(device), mask.to(device)) for rows, mask in self.samples]
        return self

    @uncompiled  # each sample has a size of its own
    def __call__(self, query: Any, key: Any, value: Any) -> Any:
        outputs = []
        for rows, mask in self.samples:
            own = (x[rows].repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (query, key, value))
            by_head = (x.transpose(0, 1)[None] for x in own)
            outputs.append(F.scaled_dot_product_attention(*by_head, mask.to(query.dtype))[0].transpose(0, 1))
        all_rows = torch.cat([rows for rows, _ in self.samples])
        return torch.zeros_like(query).index_copy(0, all_rows, torch.cat(outputs))


def with_dense_masks() -> Any:
    """Inside, it takes the place of Bridge's attention."""
    return patch("bridge.models.bagel.nn.pack.SplitAttention", lambda runs, rows: DenseAttention(list(runs)))
