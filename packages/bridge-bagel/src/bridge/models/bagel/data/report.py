"""What `bridge check` says about the data. No image is opened."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from bridge.data.packing import plan_packs
from bridge.data.report import DataReport, ShownExample, SourceReport
from bridge.models.bagel.data.batches import Block, PlacedSample, image_shape, labels_of
from bridge.models.bagel.data.dataset import BagelDataset, Reader
from bridge.models.bagel.tokens import BagelTokenizer

_PLANNED_PACKS = 50


@dataclass
class Counts:
    """How many tokens of each kind some samples have. A slot is a latent token."""

    tokens: int = 0
    patches: int = 0
    slots: int = 0
    noised_slots: int = 0
    labels: int = 0
    label_weight: float = 0.0

    def add(self, samples: Iterable[PlacedSample]) -> Self:
        """Counts these samples too."""
        for sample in samples:
            for block in sample["blocks"]:
                self._add_block(block)
        return self

    def _add_block(self, block: Block) -> None:
        without_delimiters = block["length"] - 2
        labels = labels_of(block)
        self.tokens += block["length"]
        self.labels += len(labels)
        self.label_weight += sum(weight for *_, weight in labels)
        if block["type"] == "vit_image":
            self.patches += without_delimiters
        elif block["type"] == "vae_image":
            self.slots += without_delimiters
            if block["loss"]:
                self.noised_slots += without_delimiters

    @property
    def trained(self) -> int:
        return self.labels + self.noised_slots


def _parts(block: Block, tokens: BagelTokenizer) -> list[tuple[str, bool]]:
    """A block as pieces of text to show, each with whether it is trained."""
    opening = tokens.decode(block["ids"][:1])
    if block["type"] == "text":
        return [(opening, False), (tokens.decode(block["ids"][1:]), block["loss"])]
    latents = "noised latents" if block["loss"] else "clean latents"
    kind = "ViT patches" if block["type"] == "vit_image" else latents
    _, height, width = image_shape(block["image"])
    closing = tokens.decode(block["ids"][-1:])
    return [(opening, False), (f"[{block['length'] - 2} {kind}, {width} x {height}]", block["loss"]), (closing, False)]


def describe(dataset: BagelDataset, capacity: int, examples: int) -> DataReport:
    """The report of a run's data. Each row counts with one draw of its choices, and without dropout.

    `capacity` is the tokens of a micro-batch, and `examples` the number of each group's rows to show.
    """
    config = dataset.config
    limit = dataset.longest_sample
    place = dataset.packer(list(map(Reader, dataset.train)), dropout=False).place
    sources = []
    histogram = Counter[int]()  # by the power of two that a length is rounded up to
    shown = []
    for group in dataset.groups:
        counts = Counts()
        excesses = []
        found = group.index.summary
        for row in range(len(group.index)):
            sample = place(group.sample(row))
            counts.add([sample])
            histogram[(sample["length"] - 1).bit_length()] += 1
            if sample["length"] > limit:
                excesses.append(sample["length"] - limit)
            if row < examples:
                parts = [part for block in sample["blocks"] for part in _parts(block, dataset.tokens)]
                shown.append(ShownExample(sample["source_id"]["source"], parts))
        kinds = {"text": counts.tokens - counts.patches - counts.slots, "ViT": counts.patches, "latent": counts.slots}
        rows = found.rows, found.bad_rows, found.bad_examples, len(group.index)
        sizes = counts.tokens, counts.trained, len(excesses), sum(excesses)
        sources.append(SourceReport(group.config.path, *rows, *sizes, kinds))

    error = dataset.error()
    packer = dataset.packer(list(map(Reader, dataset.train)))
    planned = 0 if error else min(dataset.packs_per_epoch, _PLANNED_PACKS)
    packs = [[sample["length"] for sample in packer.next_placed()] for _ in range(planned)]
    passes = []
    for lengths in packs:
        (micro_batches,) = plan_packs(lengths, capacity, ranks=1)
        passes += [sum(lengths[number] for number in micro_batch) for micro_batch in micro_batches]
    room = sum(max(sum(lengths), config.packing.limit) for lengths in packs)
    return DataReport(
        sources=sources,
        notices=dataset.notices(),
        length_histogram={2**power: histogram[power] for power in range(min(histogram), max(histogram) + 1)},
        label_share=sum(source.label_tokens for source in sources) / sum(source.tokens for source in sources),
        packing_efficiency=sum(passes) / (room or 1),
        packs_per_step=config.train.batch_size,
        largest_pack=max(passes, default=0),
        steps_per_epoch=math.ceil(dataset.packs_per_epoch / config.train.batch_size),
        examples=shown,
        error=str(error) if error else None,
    )
