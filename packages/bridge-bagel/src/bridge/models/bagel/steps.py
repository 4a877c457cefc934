"""From a step's packs to one rank's micro-batches.

Every rank knows every pack's samples, so the counts that the two losses are divided by need no
communication. Each sample's noise follows from its place in the step, so it is the same in any layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bridge.data.packing import plan_packs
from bridge.models.bagel.architecture import BagelArchitecture
from bridge.models.bagel.config import LossConfig
from bridge.models.bagel.data.batches import PlacedSample, collate, image_shape
from bridge.models.bagel.data.dataset import BagelDataset
from bridge.models.bagel.data.report import Counts
from bridge.models.bagel.nn.pack import BagelPack, TokenShare
from bridge.nn.seeding import generator_for
from bridge.training.runtime import hardware

if TYPE_CHECKING:
    from bridge.training.runtime.distributed import Runtime

type Keyed = list[tuple[str, PlacedSample]]
"""Samples, each with the key of its noise."""


@dataclass(frozen=True)
class BagelInputs:
    batch: dict[str, Any]
    images: list[Tensor]
    posterior_noise: list[Tensor]
    """For each of `images`."""
    noise: Tensor
    """For each latent slot."""


@dataclass(frozen=True)
class MicroBatch:
    pack: BagelPack
    images: list[Tensor | None]
    """None for one whose slots are all on other tensor-parallel ranks."""
    posterior_noise: list[Tensor]
    counts: Counts
    totals: Counts
    """Of all that the loss is a mean over."""


def keyed(step: object, packs: Sequence[Sequence[PlacedSample]]) -> list[Keyed]:
    return [[(f"{step}/{n}/{place}", sample) for place, sample in enumerate(pack)] for n, pack in enumerate(packs)]


def ce_count(counts: Counts, loss: LossConfig) -> float:
    return counts.label_weight if loss.ce_reweighting else counts.labels


def total_loss[T: (Tensor, float)](ce: T, mse: T, totals: Counts, loss: LossConfig) -> T:
    """What sums over some samples add to the step's loss."""
    return ce * (loss.ce_weight / (ce_count(totals, loss) or 1)) + mse * (loss.mse_weight / (totals.noised_slots or 1))


def _noise(samples: Keyed, shape: BagelArchitecture, seed: int) -> tuple[list[Tensor], Tensor]:
    posterior = []
    flow = [torch.zeros(0, shape.slot_size)]
    for key, sample in samples:
        generator = generator_for(seed, "noise", key)
        for block in (block for block in sample["blocks"] if block["type"] == "vae_image"):
            sides = (side // shape.vae_stride for side in image_shape(block["image"])[1:])
            posterior.append(torch.randn(shape.latent_channels, *sides, generator=generator))
            flow.append(torch.randn(block["length"] - 2, shape.slot_size, generator=generator))
    return posterior, torch.cat(flow)


def inputs_of(samples: Keyed, dataset: BagelDataset, dense_masks: bool = False) -> BagelInputs:
    """Decodes these samples' images."""
    batch = collate([sample for _, sample in samples], dense_masks, dataset.load_image)
    side = dataset.shape.slot_pixels
    padded = zip(batch.pop("padded_images", ()), batch.get("patchified_vae_latent_shapes", ()), strict=True)
    images = [image[:, : rows * side, : columns * side] for image, (rows, columns) in padded]
    return BagelInputs(batch, images, *_noise(samples, dataset.shape, dataset.config.train.seed))


def own_parts(packs: list[Keyed], dataset: BagelDataset, runtime: Runtime) -> list[Keyed]:
    """Packs are dealt to the data ranks in turn, and cut between samples to `train.micro_batch_tokens`."""
    config = dataset.config
    data = runtime.groups.dp
    capacity = hardware.micro_batch_tokens(config) if config.data.pack else 0

    def parts_of(rank: int) -> list[Keyed]:
        return [
            [pack[place] for place in places]
            for pack in packs[rank :: data.size()]
            for places in plan_packs([sample["length"] for _, sample in pack], capacity, 1)[0]
        ]

    # A rank without a pack still joins the reduction of gradients, and with sharded weights every pass of the others.
    passes = max(len(parts_of(rank)) for rank in range(data.size())) if config.parallel.shard else 1
    parts = parts_of(data.rank())
    return parts + [[] for _ in range(passes - len(parts))]


def _own_images(inputs: BagelInputs, share: TokenShare, shape: BagelArchitecture) -> list[Tensor | None]:
    own = share.own_places(len(inputs.noise))
    images: list[Tensor | None] = []
    start = 0
    for image in inputs.images:
        stop = start + image[0].numel() // shape.slot_pixels**2
        images.append(image if start < own.stop and stop > own.start else None)
        start = stop
    return images


def micro_batch(samples: Keyed, totals: Counts, dataset: BagelDataset, runtime: Runtime) -> MicroBatch:
    inputs = inputs_of(samples, dataset)
    share = TokenShare(runtime.groups.tp.rank(), runtime.groups.tp.size())
    pack = BagelPack.of(inputs.batch, inputs.noise, dataset.shape, dataset.config.model.timestep_shift, share)
    counts = Counts().add(sample for _, sample in samples)
    return MicroBatch(pack, _own_images(inputs, share, dataset.shape), inputs.posterior_noise, counts, totals)
