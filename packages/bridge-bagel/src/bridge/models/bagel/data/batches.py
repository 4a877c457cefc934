"""A sample once the packer has placed it, and the tensors of a batch of them.

Placing costs a few operations per entry and touches no pixel. Only `collate` does work per token.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
import torch
from torch import Tensor

type Mode = Literal["causal", "full", "noise"]
type ImageLoader = Callable[[Mapping[str, Any]], Tensor]


class Block(TypedDict):
    """An entry of the plan that dropout kept."""

    type: Literal["text", "vit_image", "vae_image"]
    length: int
    """Its two delimiters included."""
    position: int
    ids: list[int]
    """The opening delimiter, any text, and the closing one."""
    loss: bool
    closing_label: int | None
    image: Any
    patch_size: int
    grid_side: int
    timestep: float


class PlacedSample(TypedDict):
    """A sample after dropout, as blocks with positions, and the splits that its attention mask is made of."""

    source_id: dict[str, Any]
    length: int
    blocks: list[Block]
    split_lens: list[int]
    attn_modes: list[Mode]


def image_shape(image: Any) -> tuple[int, ...]:
    """The [channels, height, width] of a tensor, or of an image that is still a mapping."""
    return tuple(image["shape"] if isinstance(image, Mapping) else image.shape)


def _patches(image: Tensor, size: int) -> Tensor:
    """A view as [rows, columns, y, x, channel]."""
    if image.shape[1] % size or image.shape[2] % size:
        raise ValueError(f"an image of shape {tuple(image.shape)} does not divide into patches of {size}")
    return image.unflatten(2, (-1, size)).unflatten(1, (-1, size)).permute(1, 3, 2, 4, 0)


def patchify(image: Tensor, patch_size: int) -> Tensor:
    """[channels, height, width] to a row for each patch, in reading order, with the channel varying fastest."""
    return _patches(image, patch_size).reshape(-1, patch_size**2 * len(image))


def unpatchify(patches: Tensor, rows: int, patch_size: int) -> Tensor:
    """The inverse of `patchify`, for an image with so many `rows` of patches."""
    cells = patches.unflatten(1, (patch_size, patch_size, -1)).unflatten(0, (rows, -1))
    return cells.permute(4, 0, 2, 1, 3).flatten(3).flatten(1, 2)


def position_ids(height: int, width: int, patch_size: int, max_patches_per_side: int) -> Tensor:
    """The cell of each patch, for an image in the top left corner of a square grid."""
    rows = height // patch_size
    columns = width // patch_size
    if max(rows, columns) > max_patches_per_side:
        raise ValueError(f"{rows} x {columns} patches overrun a grid of {max_patches_per_side} a side")
    cells = np.arange(rows)[:, None] * max_patches_per_side + np.arange(columns)
    return torch.from_numpy(cells.ravel())


def attention_mask(split_lens: list[int], attn_modes: list[str]) -> Tensor:
    """One sample's additive mask, [query, key]: 0 where visible, otherwise minus infinity."""
    total = sum(split_lens)
    mask = torch.full((total, total), -torch.inf, dtype=torch.float32)
    start = 0
    for length, mode in zip(split_lens, attn_modes, strict=True):
        if mode not in ("causal", "full", "noise"):
            raise ValueError(f"{mode!r} is not an attention mode; those are causal, full and noise")
        end = start + length
        own = slice(start, end)
        if mode == "causal":
            mask[own, own].triu_(1)
        else:
            mask[own, own] = 0
        if mode != "noise":  # later splits see it
            mask[end:, own] = 0
        start = end
    return mask


def labels_of(block: Block) -> list[tuple[int, int, float]]:
    """The place in the block, the label and the weight of each cross-entropy item."""
    taught = block["ids"][1:] if block["type"] == "text" and block["loss"] else []
    items = [(place, label, 1 / len(taught) ** 0.5) for place, label in enumerate(taught)]
    if block["closing_label"] is not None:
        items.append((block["length"] - 1, block["closing_label"], 1.0))
    return items


def _padded(images: list[Tensor]) -> Tensor:
    """Stacks images of different sizes, each in the top left corner, with zeros around it."""
    largest = [max(sizes) for sizes in zip(*(image.shape for image in images), strict=True)]
    padded = torch.empty(len(images), *largest)
    for canvas, image in zip(padded, images, strict=True):
        _, height, width = image.shape
        canvas[:, :height, :width] = image
        canvas[:, :height, width:] = 0
        canvas[:, height:] = 0
    return padded


def _all_patches(views: list[Tensor]) -> Tensor:
    """The patches of several images, end to end. Each pixel is copied once, straight to its place."""
    counts = [view.shape[0] * view.shape[1] for view in views]
    patches = torch.empty(sum(counts), views[0][0, 0].numel())
    for part, view in zip(patches.split(counts), views, strict=True):
        part.view(view.shape).copy_(view)
    return patches


def _joined(runs: list[Any], dtype: type = np.int64) -> Tensor:
    return torch.from_numpy(np.concatenate(runs or [[]], dtype=dtype, casting="unsafe"))


def collate(samples: Sequence[PlacedSample], dense_masks: bool, load_image: ImageLoader | None) -> dict[str, Any]:
    """The official batch. The keys of a kind of token that it lacks are absent."""
    runs: dict[str, list[Any]] = defaultdict(list, packed_text_ids=[], packed_text_indexes=[], packed_position_ids=[])
    latent_images = []
    latent_shapes = []
    vit_views = []
    timesteps = []
    noised = []
    weights = []
    start = 0
    for block in (block for sample in samples for block in sample["blocks"]):
        places = np.arange(start, start + block["length"])
        start += block["length"]
        is_text = block["type"] == "text"
        inner = places[1:-1]  # without the delimiters
        runs["packed_text_ids"].append(block["ids"])
        runs["packed_text_indexes"].append(places if is_text else places[[0, -1]])
        runs["packed_position_ids"].append((places - places[0]) * is_text + block["position"])  # an image has one
        items = labels_of(block)
        if items:
            offsets, labels, item_weights = zip(*items, strict=True)
            runs["ce_loss_indexes"].append(places[list(offsets)])
            runs["packed_label_ids"].append(labels)
            weights.append(item_weights)
        if is_text:
            continue
        image = block["image"]
        size = block["patch_size"]
        if load_image and isinstance(image, Mapping):
            image = load_image(image)
        cells = position_ids(image.shape[1], image.shape[2], size, block["grid_side"]).numpy()
        if block["type"] == "vit_image":
            vit_views.append(_patches(image, size))
            runs["packed_vit_position_ids"].append(cells)
            runs["packed_vit_token_indexes"].append(inner)
            runs["vit_token_seqlens"].append([len(inner)])
        else:
            latent_images.append(image)
            latent_shapes.append((image.shape[1] // size, image.shape[2] // size))
            runs["packed_latent_position_ids"].append(cells)
            runs["packed_vae_token_indexes"].append(inner)
            timesteps.append(np.full(len(inner), block["timestep"]))
            if block["loss"]:
                noised.append(inner)

    batch: dict[str, Any] = {"sequence_length": start, "sample_lens": [sample["length"] for sample in samples]}
    batch |= {key: _joined(parts) for key, parts in runs.items()}
    batch["source_ids"] = [sample["source_id"] for sample in samples]
    split_lens = [list(sample["split_lens"]) for sample in samples]
    attn_modes = [list(map(str, sample["attn_modes"])) for sample in samples]
    if dense_masks:
        batch["nested_attention_masks"] = list(map(attention_mask, split_lens, attn_modes))
    else:
        batch |= {"split_lens": split_lens, "attn_modes": attn_modes}
    if weights:
        batch["ce_loss_weights"] = _joined(weights, np.float32)
    if vit_views:
        batch["packed_vit_tokens"] = _all_patches(vit_views)
    if latent_images:
        batch["padded_images"] = _padded(latent_images)
        batch["patchified_vae_latent_shapes"] = latent_shapes
        batch["packed_timesteps"] = _joined(timesteps, np.float32)
        batch["mse_loss_indexes"] = _joined(noised, np.int64 if noised else np.float32)  # as the official one is
    return batch
