"""What `bridge check` says about the data. No image is opened."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from bridge.data.packing import plan_packs
from bridge.data.report import DataReport, Example, SourceReport
from bridge.models.bagel.data.batches import Block, PlacedSample, image_shape, labels_of
from bridge.models.bagel.data.dataset import Dataset, Reader
from bridge.models.bagel.tokens import Tokens

_PLANNED_PACKS = 50


@dataclass
class Counts:
    tokens: int = 0
    patches: int = 0
    slots: int = 0
    noised_slots: int = 0
    labels: int = 0
    label_weight: float = 0.0

    def add(self, samples: Iterable[PlacedSample]) -> Self:
        for block in (block for sample in samples for block in sample["blocks"]):
            inner, labels = block["length"] - 2, labels_of(block)
            self.tokens += block["length"]
            self.patches += inner * (block["type"] == "vit_image")
            self.slots += inner * (block["type"] == "vae_image")
            self.noised_slots += inner * (block["type"] == "vae_image" and block["loss"])
            self.labels += len(labels)
            self.label_weight += sum(weight for *_, weight in labels)
        return self

    @property
    def trained(self) -> int:
        return self.labels + self.noised_slots


def _parts(block: Block, tokens: Tokens) -> list[tuple[str, bool]]:
    opening, closing = tokens.decode(block["ids"][:1]), tokens.decode(block["ids"][-1:])
    if block["type"] == "text":
        return [(opening, False), (tokens.decode(block["ids"][1:]), block["loss"])]
    _, height, width = image_shape(block["image"])
    kind = "ViT patches" if block["type"] == "vit_image" else "noised latents" if block["loss"] else "clean latents"
    return [(opening, False), (f"[{block['length'] - 2} {kind}, {width} x {height}]", block["loss"]), (closing, False)]


def describe(dataset: Dataset, capacity: int, examples: int) -> DataReport:
    """`capacity` is that of a micro-batch. Each row counts with one draw of its choices, and without dropout."""
    config, limit = dataset.config, dataset.longest_sample
    place = dataset.packer(list(map(Reader, dataset.train)), dropout=False).place
    sources, histogram, shown = [], Counter[int](), []
    for group in dataset.groups:
        counts, excesses, found = Counts(), [], group.index.summary
        for row in range(len(group.index)):
            sample = place(group.sample(row))
            counts.add([sample])
            histogram[(sample["length"] - 1).bit_length()] += 1
            excesses += [sample["length"] - limit] * (sample["length"] > limit)
            if row < examples:
                parts = [part for block in sample["blocks"] for part in _parts(block, dataset.tokens)]
                shown.append(Example(sample["source_id"]["source"], parts))
        kinds = {"text": counts.tokens - counts.patches - counts.slots, "ViT": counts.patches, "latent": counts.slots}
        rows = found.rows, found.bad_rows, found.bad_examples, len(group.index)
        sizes = counts.tokens, counts.trained, len(excesses), sum(excesses)
        sources.append(SourceReport(group.config.path, *rows, *sizes, kinds))

    error, packer = dataset.error(), dataset.packer(list(map(Reader, dataset.train)))
    planned = 0 if error else min(dataset.packs_per_epoch, _PLANNED_PACKS)
    packs = [[sample["length"] for sample in packer.next_placed()] for _ in range(planned)]
    passes = [sum(pack[n] for n in part) for pack in packs for part in plan_packs(pack, capacity, 1)[0]]
    return DataReport(
        sources=sources,
        notices=dataset.notices(),
        length_histogram={2**power: histogram[power] for power in range(min(histogram), max(histogram) + 1)},
        label_share=sum(source.label_tokens for source in sources) / sum(source.tokens for source in sources),
        packing_efficiency=sum(passes) / (sum(max(sum(pack), config.packing.limit) for pack in packs) or 1),
        packs_per_step=config.train.batch_size,
        largest_pack=max(passes, default=0),
        steps_per_epoch=-(-dataset.packs_per_epoch // config.train.batch_size),
        examples=shown,
        error=str(error) if error else None,
    )
