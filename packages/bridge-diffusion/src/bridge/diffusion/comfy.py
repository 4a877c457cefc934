"""Converts a LoRA between diffusers' names and ComfyUI's.

Where ComfyUI has one fused matrix, such as FLUX's `qkv`, the adapters of its parts become one of a higher rank:
their As are stacked, and their Bs lie along a diagonal. The product is the same.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from bridge.diffusion.models.family import DiffusionFamily
from bridge.diffusion.models.original_names import by_original_name, reordered
from bridge.errors import ModelError, some_of
from bridge.nn.pieces import A, B, Shape
from bridge.nn.weights import StoredWeights

_PREFIX = "diffusion_model."
_KOHYA_PREFIX = "lora_unet_"
_SPELLINGS = {A: B, "lora_down.weight": "lora_up.weight"}  # what files call A, and what they then call B


def _matrices(family: DiffusionFamily) -> dict[str, Shape]:
    return {name.removesuffix(".weight"): shape for name, shape in family.shapes.items() if len(shape) == 2}


def from_diffusers(tensors: Mapping[str, Tensor], family: DiffusionFamily) -> dict[str, Tensor]:
    """Converts an adapter whose scale is 1 to ComfyUI's names and fused matrices."""
    matrices = _matrices(family)
    rank = next(len(tensor) for name, tensor in tensors.items() if name.endswith(A))
    converted = {}
    for original, layers in by_original_name(matrices, family.original_names).items():
        if not any(f"{layer}.{A}" in tensors for layer in layers):
            continue
        downs = []
        ups = []
        for layer in layers:  # zeros stand for a part that has no adapter
            outputs, inputs = matrices[layer]
            downs.append(tensors.get(f"{layer}.{A}", torch.zeros(rank, inputs)))
            ups.append(tensors.get(f"{layer}.{B}", torch.zeros(outputs, rank)))
        converted[f"{_PREFIX}{original}.{A}"] = torch.cat(downs)
        converted[f"{_PREFIX}{original}.{B}"] = reordered(original, torch.block_diag(*ups))
    return converted


def _unfused(down: Tensor, up: Tensor, rows: list[int]) -> list[tuple[Tensor, Tensor]]:
    """Splits the adapter of a fused matrix into an A and a B for each part. `rows` counts each part's outputs."""
    ups = up.split(rows)
    if len(down) % len(rows) == 0:
        diagonal = [part.chunk(len(rows), dim=1)[place] for place, part in enumerate(ups)]
        if torch.equal(torch.block_diag(*diagonal), up):
            return list(zip(down.chunk(len(rows)), diagonal, strict=True))
    # Other trainers adapt the fused matrix as one. Its parts then start with the same A.
    return [(down, part) for part in ups]


def _take_pair(unread: dict[str, Tensor], stem: str, shape: Shape, place: str) -> tuple[Tensor, Tensor] | None:
    """Removes a layer's adapter from `unread`, and returns its A and its scaled B. None if it has no adapter."""
    for down_name, up_name in _SPELLINGS.items():
        if f"{stem}.{down_name}" not in unread or f"{stem}.{up_name}" not in unread:
            continue
        down = unread.pop(f"{stem}.{down_name}").float()
        up = unread.pop(f"{stem}.{up_name}").float()
        if down.shape[1:] != shape[1:] or up.shape != (shape[0], len(down)) or not len(down):
            raise ModelError(f"lora.adapter: {stem} in {place} does not fit the model's matrix of {list(shape)}.")
        alpha = unread.pop(f"{stem}.alpha", torch.tensor(len(down))).float()
        if alpha.numel() != 1 or not math.isfinite(alpha):
            raise ModelError(f"lora.adapter: {stem}.alpha in {place} is not a number.")
        return down, up * (float(alpha) / len(down))
    return None


def to_diffusers(stored: StoredWeights, family: DiffusionFamily) -> dict[str, Tensor]:
    """Converts a file with ComfyUI's or kohya's names to an adapter with diffusers' names and a scale of 1."""
    matrices = _matrices(family)
    unread = {name: stored.tensor(name) for name in stored.shapes}
    converted = {}
    for original, layers in by_original_name(matrices, family.original_names).items():
        rows = [matrices[layer][0] for layer in layers]
        shape = (sum(rows), matrices[layers[0]][1])
        comfy_stem = _PREFIX + original
        kohya_stem = _KOHYA_PREFIX + original.replace(".", "_")
        pair = _take_pair(unread, comfy_stem, shape, stored.name) or _take_pair(unread, kohya_stem, shape, stored.name)
        if pair is None:
            continue
        fused_down, fused_up = pair
        parts = _unfused(fused_down, reordered(original, fused_up), rows)
        for layer, (down, up) in zip(layers, parts, strict=True):
            if down.any():  # zeros stand for a part that has no adapter
                converted[f"{layer}.{A}"] = down
                converted[f"{layer}.{B}"] = up
    if unread:
        raise ModelError(
            f"lora.adapter: {stored.name} should hold a LoRA of this {family.name} transformer alone, under "
            f"diffusers' or ComfyUI's names. It also has {some_of(sorted(unread))}."
        )
    return converted
