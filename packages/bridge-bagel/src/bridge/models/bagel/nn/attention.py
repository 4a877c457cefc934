"""Attention over BAGEL's splits, without a mask over a pack or a sample.

A split sees itself (text only up to each token) and its sample's earlier splits, except the noised
ones. So each split is an ordinary attention problem over a gathered list of keys. The gathering also
lets tokens stay in any order, which spares the two experts from interleaving theirs in every layer.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bridge.data.order import Integers
from bridge.nn.attention import attend
from bridge.nn.segments import Segments, send

_NO_ROW = -1


class Run(NamedTuple):
    """Queries and the keys they see, as rows of the tensors. The queries are the last of the keys."""

    queries: Integers
    keys: Integers
    is_causal: bool
    sample: int


def runs_of(split_lens: Sequence[Sequence[int]], modes: Sequence[Sequence[str]], rows: Integers) -> Iterator[Run]:
    """`rows` says where each token of the pack is held. Neighbouring texts make one run."""
    start = 0
    for sample, splits in enumerate(map(zip, split_lens, modes)):
        seen = rows[:0]
        for mode, alike in groupby(splits, key=lambda split: split[1]):
            lengths = [length for length, _ in alike]
            for length in [sum(lengths)] if mode == "causal" else lengths:
                own = rows[start : start + length]
                start += length
                keys = np.concatenate([seen, own])
                yield Run(own, keys, mode == "causal", sample)
                seen = seen if mode == "noise" else keys


class _Call(NamedTuple):
    """Runs that are all causal or all not, laid end to end."""

    queries: Segments
    keys: Segments
    is_causal: bool

    @classmethod
    def of(cls, runs: list[Run]) -> "_Call":
        queries = Segments.of([len(run.queries) for run in runs])
        keys = Segments.of([len(run.keys) for run in runs])
        return cls(queries, keys, runs[0].is_causal)

    def to(self, device: torch.device) -> "_Call":
        return _Call(self.queries.to(device), self.keys.to(device), self.is_causal)


def _rows_or_zeros(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows.clamp(min=0)).masked_fill((rows == _NO_ROW)[:, None, None], 0)


class _Rearrange(torch.autograd.Function):
    """Takes each row at most once. So the backward pass is a gather too, where autograd's would add atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, rows_back: Tensor) -> Tensor:
        ctx.save_for_backward(rows_back)
        return _rows_or_zeros(x, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _rows_or_zeros(grad, *ctx.saved_tensors), None, None


class SplitAttention:
    """Planned once for a pack and used by every layer. Takes [rows, heads, size]; rows in no run give zeros."""

    def __init__(self, runs: Iterable[Run], rows: int) -> None:
        listed = list(runs)
        texts = [run for run in listed if run.is_causal]
        images = [run for run in listed if not run.is_causal]
        if not images:  # an image of zeros, so that such a pack needs no graph of its own, and an empty one has a call
            images = [Run(np.full(2, _NO_ROW), np.zeros(2, np.int64), is_causal=False, sample=0)]
        self._calls = [_Call.of(alike) for alike in (texts, images) if alike]
        query_rows = np.concatenate([run.queries for run in texts + images])
        is_real = query_rows != _NO_ROW
        result_rows = np.full(rows, _NO_ROW)
        result_rows[query_rows[is_real]] = np.flatnonzero(is_real)
        self._query_rows = torch.from_numpy(query_rows)
        self._result_rows = torch.from_numpy(result_rows)
        self._key_rows = torch.from_numpy(np.concatenate([run.keys for run in texts + images]))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query_counts = [len(call.queries.ids) for call in self._calls]
        key_counts = [len(call.keys.ids) for call in self._calls]
        queries = _Rearrange.apply(query, self._query_rows, self._result_rows).split(query_counts)
        keys = key.index_select(0, self._key_rows).split(key_counts)
        values = value.index_select(0, self._key_rows).split(key_counts)
        results = []
        for place, call in enumerate(self._calls):
            inputs = queries[place], keys[place], values[place]
            results.append(attend(*inputs, call.queries, causal=call.is_causal, key_segments=call.keys))
        return _Rearrange.apply(torch.cat(results), self._result_rows, self._query_rows)

    def to(self, device: torch.device) -> Self:
        moved = copy(self)
        moved._calls = [call.to(device) for call in self._calls]
        moved._query_rows = send(self._query_rows, device)
        moved._result_rows = send(self._result_rows, device)
        moved._key_rows = send(self._key_rows, device)
        return moved


@dataclass(frozen=True)
class ImageAttention:
    """The ViT's. Each image's patches are consecutive and see only each other, so nothing is gathered."""

    images: Segments

    @classmethod
    def of(cls, lengths: list[int], rows: int) -> Self:
        """The rows after the last image are padding."""
        padding = rows - sum(lengths)
        return cls(Segments.of([*lengths, padding] if padding else lengths))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(query, key, value, self.images, causal=False)

    def to(self, device: torch.device) -> Self:
        return type(self)(self.images.to(device))
