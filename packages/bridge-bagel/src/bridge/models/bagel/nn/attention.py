"""Attention over BAGEL's splits, without a mask over a pack or a sample.

A split sees itself (text only up to each token) and its sample's earlier splits, except the noised
ones. So each split is an ordinary attention problem over a gathered list of keys. The gathering also
lets tokens stay in any order, which spares the two experts from interleaving theirs in every layer.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.data.order import Integers
from bridge.nn.attention import attend
from bridge.nn.cpu_attention import cpu_attention, has_cpu_kernel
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


class SplitAttention(ABC):
    """Planned once for a pack and used by every layer. Takes [rows, heads, size]; rows in no run give zeros."""

    def _gather_for(self, calls: list[list[Run]], rows: int) -> None:
        """Where a row is a query of several calls, the last one gives its result."""
        none = [np.zeros(0, np.int64)]
        queries = np.concatenate(none + [run.queries for runs in calls for run in runs])
        keys = np.concatenate(none + [run.keys for runs in calls for run in runs])
        results = np.zeros(rows, np.int64)
        np.maximum.at(results, queries, np.arange(1, len(queries) + 1))
        self._indexes = [torch.from_numpy(index) for index in (queries, keys, results)]
        self._query_counts = [sum(len(run.queries) for run in runs) for runs in calls]
        self._key_counts = [sum(len(run.keys) for run in runs) for runs in calls]

    @abstractmethod
    def _call(self, number: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not self._query_counts:  # all padding, and the layer's weights must still get gradients
            return (query + key.sum() + value.sum()) * 0
        queries, keys, results = self._indexes
        inputs = zip(
            query.index_select(0, queries).split(self._query_counts),
            key.index_select(0, keys).split(self._key_counts),
            value.index_select(0, keys).split(self._key_counts),
            strict=True,
        )
        zeros = query.new_zeros(1, *query.shape[1:])
        return torch.cat([zeros, *(self._call(n, *parts) for n, parts in enumerate(inputs))]).index_select(0, results)

    def to(self, device: torch.device) -> Self:
        moved = copy(self)
        moved._indexes = [send(index, device) for index in self._indexes]
        return moved


class BatchedAttention(SplitAttention):
    """For eager runs on CPUs: one call of torch's flash kernel for all runs of a shape."""

    def __init__(self, runs: Iterator[Run], rows: int) -> None:
        by_shape = defaultdict(list)
        for run in runs:
            is_offset = run.is_causal and len(run.keys) > len(run.queries)
            shape = len(run.queries), len(run.keys), run.is_causal
            by_shape[shape].append(run._replace(queries=run.queries[::-1]) if is_offset else run)
        self._shapes = list(by_shape)
        self._gather_for(list(by_shape.values()), rows)

    def _call(self, number: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys, is_causal = self._shapes[number]
        mask = None
        if is_causal and keys > queries:
            # With the queries reversed, query i sees key j if i + j < keys: overlapping views of one vector.
            ramp = F.pad(query.new_zeros(keys), (0, queries - 1), value=-torch.inf)
            mask, is_causal = ramp.as_strided((1, 1, queries, keys), (0, 0, 1, 1)), False
        q, k, v = (x.unflatten(0, (-1, n)).transpose(1, 2) for x, n in ((query, queries), (key, keys), (value, keys)))
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)
        return attended.transpose(1, 2).flatten(0, 1)


class VariableLengthAttention(SplitAttention):
    """For GPUs: a causal call over each sample up to its last text, and a cross-attention call for all images.

    The first also computes results for the images before that text, which the second replaces.
    """

    def __init__(self, runs: Iterator[Run], rows: int) -> None:
        listed = list(runs)
        texts = {run.sample: run._replace(queries=run.keys) for run in listed if run.is_causal}
        self._plan(list(texts.values()), [run for run in listed if not run.is_causal], rows)

    def _plan(self, texts: list[Run], images: list[Run], rows: int) -> None:
        calls = [call for call in (texts, images) if call]
        self._segments = [
            (Segments.of([len(run.queries) for run in call]), Segments.of([len(run.keys) for run in call]))
            for call in calls
        ]
        self._is_causal = [call[0].is_causal for call in calls]
        self._gather_for(calls, rows)

    def _call(self, number: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (queries, keys), is_causal = self._segments[number], self._is_causal[number]
        return attend(query, key, value, queries, causal=is_causal, key_segments=None if is_causal else keys)

    def to(self, device: torch.device) -> Self:
        moved = super().to(device)
        moved._segments = [(queries.to(device), keys.to(device)) for queries, keys in self._segments]
        return moved


class CompiledCpuAttention(VariableLengthAttention):
    """The CPU kernel lets causal queries follow other keys, so nothing is computed twice."""

    def __init__(self, runs: Iterator[Run], rows: int) -> None:
        listed = list(runs)
        self._plan([run for run in listed if run.is_causal], [run for run in listed if not run.is_causal], rows)

    def _call(self, number: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return cpu_attention(query, key, value, *self._segments[number], self._is_causal[number], None)


def plan_attention(runs: Iterator[Run], rows: int, device: torch.device) -> SplitAttention:
    if device.type == "cuda":
        return VariableLengthAttention(runs, rows)
    return CompiledCpuAttention(runs, rows) if has_cpu_kernel(device) else BatchedAttention(runs, rows)
