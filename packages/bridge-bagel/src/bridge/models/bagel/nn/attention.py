"""Attention over BAGEL's splits, without a mask over a pack or a sample.

A split sees itself (text only up to each token) and its sample's earlier splits, except the noised
ones. So each split is an ordinary attention problem over a gathered list of keys. The gathering also
lets tokens stay in any order, which spares the two experts from interleaving theirs in every layer.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bridge.data.order import Integers
from bridge.nn.attention import attend
from bridge.nn.segments import Segments, send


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
                own = rows[start : (start := start + length)]
                yield Run(own, keys := np.concatenate([seen, own]), mode == "causal", sample)
                seen = seen if mode == "noise" else keys


class _Call(NamedTuple):
    """Runs that are all causal or all not, laid end to end."""

    query_rows: Tensor
    key_rows: Tensor
    queries: Segments
    keys: Segments
    is_causal: bool

    @classmethod
    def of(cls, runs: list[Run]) -> "_Call":
        return cls(
            torch.from_numpy(np.concatenate([run.queries for run in runs])),
            torch.from_numpy(np.concatenate([run.keys for run in runs])),
            Segments.of([len(run.queries) for run in runs]),
            Segments.of([len(run.keys) for run in runs]),
            runs[0].is_causal,
        )

    def to(self, device: torch.device) -> "_Call":
        rows = send(self.query_rows, device), send(self.key_rows, device)
        return _Call(*rows, self.queries.to(device), self.keys.to(device), self.is_causal)


class SplitAttention:
    """Planned once for a pack and used by every layer. Takes [rows, heads, size]; rows in no run give zeros."""

    def __init__(self, runs: Iterable[Run], rows: int) -> None:
        listed = list(runs)
        texts = [run for run in listed if run.is_causal]
        images = [run for run in listed if not run.is_causal]
        self._calls = [_Call.of(alike) for alike in (texts, images) if alike]
        queries = np.concatenate([np.zeros(0, np.int64), *(run.queries for run in texts + images)])
        results = np.zeros(rows, np.int64)  # the first result is zeros
        results[queries] = np.arange(1, len(queries) + 1)
        self._results = torch.from_numpy(results)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not self._calls:  # all padding, and the layer's weights must still get gradients
            return (query + key.sum() + value.sum()) * 0
        results = [query.new_zeros(1, *query.shape[1:])]
        for call in self._calls:
            queries = query.index_select(0, call.query_rows)
            keys, values = (x.index_select(0, call.key_rows) for x in (key, value))
            results.append(attend(queries, keys, values, call.queries, causal=call.is_causal, key_segments=call.keys))
        return torch.cat(results).index_select(0, self._results)

    def to(self, device: torch.device) -> Self:
        moved = copy(self)
        moved._calls = [call.to(device) for call in self._calls]
        moved._results = send(self._results, device)
        return moved
