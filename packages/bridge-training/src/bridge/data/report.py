"""What a run would train on, in numbers and in examples."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from bridge.data.attachments import KINDS
from bridge.data.dataset import Dataset, Splits
from bridge.data.encoder import Sequence
from bridge.data.packing import plan_packs

_PLANNED_STEPS = 200
_REPEATED_TOKEN = re.compile(r"(<[^<>]{1,40}>)\1{3,}")


@dataclass
class SourceReport:
    path: str
    rows_read: int
    rows_refused: int
    refusals: list[str]
    samples: int
    tokens: int
    label_tokens: int
    overlong_rows: int
    overlong_tokens: int
    modality_tokens: dict[str, int] = field(default_factory=dict)
    """`tokens` by text, image, video and audio, for a model that takes media."""


@dataclass
class Example:
    origin: str
    parts: list[tuple[str, bool]]
    """Runs of text, and whether each is trained."""


@dataclass
class DataReport:
    sources: list[SourceReport]
    notices: list[str]
    length_histogram: dict[int, int]
    """Samples by the power of two that their length rounds up to."""
    label_share: float
    packing_efficiency: float
    """Tokens over the room in the packs that hold them. Room left over is not computed on."""
    packs_per_step: float
    largest_pack: int
    steps_per_epoch: int
    examples: list[Example]
    error: str | None
    """Why training would refuse this data."""


def _example(origin: str, sequence: Sequence, decode: Callable[[list[int]], str]) -> Example:
    parts, shown, count = [], "", 0
    for trained, run in groupby(sequence.trained.tolist()):
        # Decoding from the start keeps the spaces that some tokenizers drop at the beginning of a text.
        count += len(list(run))
        text = decode(sequence.tokens[:count].tolist())
        part = text[len(shown) :]
        if sequence.media:
            part = _REPEATED_TOKEN.sub(lambda same: f"{same[1]}(x{len(same[0]) // len(same[1])})", part)
        parts.append((part, trained))
        shown = text
    return Example(origin, parts)


def pack_sizes(dataset: Splits[Any], batch_size: int, capacity: int, ranks: int) -> list[list[int]]:
    """The tokens in each pack of the first steps."""
    steps = min(-(-len(dataset.train) // batch_size), _PLANNED_STEPS)
    sizes = []
    for step in range(steps):
        lengths = dataset.train.take(step * batch_size, batch_size).column("length")
        plan = plan_packs(lengths.tolist(), capacity if dataset.config.pack else 0, ranks)
        sizes.append([int(lengths[pack].sum()) for packs in plan for pack in packs])
    return sizes


def summarise(dataset: Splits[Any], batch_size: int, capacity: int, ranks: int, examples: list[Example]) -> DataReport:
    sources, histogram = [], np.zeros(33, np.int64)
    for path, index in dataset.indexes:
        found, lengths = index.findings, index.column("length")
        counts = len(index), int(lengths.sum(dtype=np.int64)), int(index.column("labels").sum(dtype=np.int64))
        refused = found.bad_rows, found.bad_examples
        sources.append(SourceReport(path, found.rows, *refused, *counts, found.overlong_rows, found.overlong_tokens))
        histogram += np.bincount(np.frexp(lengths - 1)[1], minlength=len(histogram))
    filled = np.flatnonzero(histogram)
    steps = pack_sizes(dataset, batch_size, capacity, ranks)
    packs = [size for step in steps for size in step]
    error = dataset.budget_error()
    return DataReport(
        sources=sources,
        notices=dataset.notices(),
        length_histogram={2**power: int(histogram[power]) for power in range(filled[0], filled[-1] + 1)},
        label_share=sum(source.label_tokens for source in sources) / sum(source.tokens for source in sources),
        packing_efficiency=sum(packs) / sum(max(size, capacity) for size in packs),
        packs_per_step=len(packs) / len(steps),
        largest_pack=max(packs),
        steps_per_epoch=-(-len(dataset.train) // batch_size),
        examples=examples,
        error=str(error) if error else None,
    )


def describe(
    dataset: Dataset, batch_size: int, capacity: int, ranks: int, examples: int, decode: Callable[[list[int]], str]
) -> DataReport:
    first = dataset.train.take(0, min(examples, len(dataset.train)))
    shown = [_example(first[n].origin, s, decode) for n in range(len(first)) for s in first[n].sequences]
    report = summarise(dataset, batch_size, capacity, ranks, shown)
    if dataset.encoder.media:
        for source, (_, index) in zip(report.sources, dataset.indexes, strict=True):
            media = {str(kind): int(index.column(kind).sum(dtype=np.int64)) for kind in KINDS}
            source.modality_tokens = {"text": source.tokens - sum(media.values()), **media}
    return report
