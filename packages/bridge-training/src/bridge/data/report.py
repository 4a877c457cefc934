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
from bridge.data.literal import LiteralTokenizer
from bridge.data.packing import plan_packs

SPELT_OUT = "«", "»"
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
class ShownExample:
    origin: str
    parts: list[tuple[str, bool]]
    """Runs of text, and whether each is trained."""
    has_spelt_out_tokens: bool = False
    """Whether `SPELT_OUT` marks special-token text that is not the token."""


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
    steps_per_epoch: int | None
    """None for a stream, whose length is not known."""
    examples: list[ShownExample]
    error: str | None
    """Why training would refuse this data."""


def _mark_spelt_out(text: str, ids: list[int], literal: LiteralTokenizer, decode: Callable[[list[int]], str]) -> str:
    """Special-token text that `ids` spell in ordinary tokens would look just like the token."""
    is_spelt: list[bool] = []
    for is_special, run in groupby(ids, key=literal.special.__contains__):
        is_spelt += [not is_special] * len(literal.special_text.findall(decode(list(run))))
    in_turn = iter(is_spelt)
    return literal.special_text.sub(lambda found: found[0].join(SPELT_OUT) if next(in_turn, False) else found[0], text)


def _example(
    origin: str, sequence: Sequence, literal: LiteralTokenizer, decode: Callable[[list[int]], str]
) -> ShownExample:
    example = ShownExample(origin, [])
    shown = ""
    stop = 0
    for trained, run in groupby(sequence.trained.tolist()):
        start = stop
        stop += len(list(run))
        # Decoding from the start keeps the spaces that some tokenizers drop at the beginning of a text.
        text = decode(sequence.tokens[:stop].tolist())
        part = _mark_spelt_out(text[len(shown) :], sequence.tokens[start:stop].tolist(), literal, decode)
        example.has_spelt_out_tokens |= part != text[len(shown) :]
        if sequence.media:
            part = _REPEATED_TOKEN.sub(lambda same: f"{same[1]}(x{len(same[0]) // len(same[1])})", part)
        example.parts.append((part, trained))
        shown = text
    return example


def pack_sizes(dataset: Splits[Any], batch_size: int, capacity: int, ranks: int) -> list[list[int]]:
    """The tokens in each pack of the first steps."""
    steps = min(-(-len(dataset.train) // batch_size), _PLANNED_STEPS)
    sizes = []
    for step in range(steps):
        lengths = dataset.train.take(step * batch_size, batch_size).column("length")
        plan = plan_packs(lengths.tolist(), capacity if dataset.config.pack else 0, ranks)
        sizes.append([int(lengths[pack].sum()) for packs in plan for pack in packs])
    return sizes


def summarise(
    dataset: Splits[Any], batch_size: int, capacity: int, ranks: int, examples: list[ShownExample]
) -> DataReport:
    sources = []
    histogram = np.zeros(33, np.int64)
    for path, index in dataset.indexes:
        found = index.findings
        lengths = index.column("length")
        counts = len(index), int(lengths.sum(dtype=np.int64)), int(index.column("labels").sum(dtype=np.int64))
        refused = found.bad_rows, found.bad_examples
        sources.append(SourceReport(path, found.rows, *refused, *counts, found.overlong_rows, found.overlong_tokens))
        histogram += np.bincount(np.frexp(lengths - 1)[1], minlength=len(histogram))
    filled = np.flatnonzero(histogram)
    steps = pack_sizes(dataset, batch_size, capacity, ranks)
    packs = [size for step in steps for size in step]
    longest_row = max(int(index.column("length").max(initial=0)) for _, index in dataset.indexes)
    error = dataset.budget_error()
    return DataReport(
        sources=sources,
        notices=dataset.notices(),
        length_histogram={2**power: int(histogram[power]) for power in range(filled[0], filled[-1] + 1)},
        label_share=sum(source.label_tokens for source in sources) / sum(source.tokens for source in sources),
        packing_efficiency=sum(packs) / sum(max(size, capacity) for size in packs),
        packs_per_step=len(packs) / len(steps),
        largest_pack=max(*packs, longest_row),  # only the first steps are planned
        steps_per_epoch=-(-len(dataset.train) // batch_size),
        examples=examples,
        error=str(error) if error else None,
    )


def describe(
    dataset: Dataset, batch_size: int, capacity: int, ranks: int, examples: int, decode: Callable[[list[int]], str]
) -> DataReport:
    first = dataset.train.take(0, min(examples, len(dataset.train)))
    literal = dataset.encoder.literal
    shown = [_example(first[n].origin, s, literal, decode) for n in range(len(first)) for s in first[n].sequences]
    report = summarise(dataset, batch_size, capacity, ranks, shown)
    if dataset.encoder.media:
        for source, (_, index) in zip(report.sources, dataset.indexes, strict=True):
            media = {str(kind): int(index.column(kind).sum(dtype=np.int64)) for kind in KINDS}
            source.modality_tokens = {"text": source.tokens - sum(media.values()), **media}
    return report
