"""Cuts examples into tokens and lays them end to end. A pack is not padded to its capacity."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.diffusion.data.common.diffusion_sample import DiffusionSample
from bridge.diffusion.data.examples import Example
from bridge.diffusion.models.family import Family


@dataclass(kw_only=True)
class NoisedSample(DiffusionSample):
    """Everything that one clip, or one pack, gives the model and the loss."""

    timesteps: Tensor
    """One for each clip."""
    pooled: Tensor | None
    target: Tensor
    loss_weights: Tensor
    """What each token's mean squared error is multiplied by."""
    loss_counts: Tensor
    """What each token adds to the count that the step's loss is divided by."""


def padding_multiple(tensor_ranks: int, context_ranks: int) -> int:
    """Context parallelism pads each clip to twice its ranks, as Megatron's packed format does."""
    return tensor_ranks * (2 * context_ranks if context_ranks > 1 else 1)


def padded(length: int, multiple: int) -> int:
    return length + -length % multiple


def _extended(rows: Tensor, length: int) -> Tensor:
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, length - len(rows)))


def as_sample(example: Example, family: Family, text_length: int, multiple: int = 1) -> NoisedSample:
    clip, caption = example.clip, example.clip.caption
    grid, tokens = family.grid(clip.latents.shape), family.to_tokens(clip.latents)
    length, text_rows = padded(len(tokens), multiple), padded(text_length, multiple)
    q, q_padded, kv, kv_padded = torch.tensor([[len(tokens)], [length], [text_length], [text_rows]], dtype=torch.int32)
    is_real = torch.arange(length) < (len(tokens) if example.weight else 0)
    per_image = family.averages_per_image
    return NoisedSample(
        __key__=clip.origin,
        __restore_key__=(),
        video=_extended(tokens, length),
        context_embeddings=_extended(caption.text, text_rows),
        context_mask=torch.arange(text_rows) < len(caption.text),
        loss_mask=is_real,
        seq_len_q=q,
        seq_len_q_padded=q_padded,
        seq_len_kv=kv,
        seq_len_kv_padded=kv_padded,
        pos_ids=_extended(torch.cartesian_prod(*map(torch.arange, grid)), length),
        latent_shape=torch.tensor(grid, dtype=torch.int32),
        video_metadata=clip.metadata,
        timesteps=example.timestep.float().view(1),
        pooled=None if caption.pooled is None else caption.pooled[None],
        target=_extended(family.to_tokens(example.target), length),
        loss_weights=is_real * (example.weight / len(tokens) if per_image else example.weight),
        loss_counts=is_real & (torch.arange(length) == 0) if per_image else is_real,
    )


def pack_samples[S: DiffusionSample](samples: Sequence[S]) -> S:
    """Tensors are joined along their first axis, grids stacked to [clips, 3], and the metadata listed."""
    joined: dict[str, Any] = {}
    for name in (field.name for field in fields(samples[0]) if not field.name.startswith("__")):
        values = [getattr(sample, name) for sample in samples]
        if name == "video_metadata":
            joined[name] = values
        elif values[0] is None:
            joined[name] = None
        else:
            joined[name] = torch.stack(values) if name == "latent_shape" else torch.cat(torch.atleast_1d(values))
    return type(samples[0])(__key__=",".join(sample.__key__ for sample in samples), __restore_key__=(), **joined)
