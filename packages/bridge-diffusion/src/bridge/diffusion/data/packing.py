"""Cuts examples into tokens and lays them end to end. A pack is not padded to its capacity."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.diffusion.data.common.diffusion_sample import DiffusionSample
from bridge.diffusion.data.examples import NoisedExample
from bridge.diffusion.models.family import DiffusionFamily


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
    """What each clip's tokens are padded to a multiple of. Megatron's packed format wants twice the context ranks."""
    return tensor_ranks * (2 * context_ranks if context_ranks > 1 else 1)


def padded(length: int, multiple: int) -> int:
    """The length, rounded up to a multiple."""
    return length + -length % multiple


def _extended(rows: Tensor, length: int) -> Tensor:
    """The rows, followed by zeros up to `length`."""
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, length - len(rows)))


def _one_length(length: int) -> Tensor:
    return torch.tensor([length], dtype=torch.int32)


def as_sample(example: NoisedExample, family: DiffusionFamily, text_length: int, multiple: int = 1) -> NoisedSample:
    """Cuts a noised clip into tokens. They and its caption's `text_length` rows are padded to a `multiple`."""
    clip = example.clip
    caption = clip.caption
    grid = family.grid(clip.latents.shape)
    tokens = family.to_tokens(clip.latents)
    length = padded(len(tokens), multiple)
    text_rows = padded(text_length, multiple)
    places = torch.arange(length)
    is_real = places < (len(tokens) if example.weight else 0)
    if family.averages_per_image:
        token_weight = example.weight / len(tokens)
        loss_counts = is_real & (places == 0)
    else:
        token_weight = example.weight
        loss_counts = is_real
    return NoisedSample(
        __key__=clip.origin,
        __restore_key__=(),
        video=_extended(tokens, length),
        context_embeddings=_extended(caption.text, text_rows),
        context_mask=torch.arange(text_rows) < len(caption.text),
        loss_mask=is_real,
        seq_len_q=_one_length(len(tokens)),
        seq_len_q_padded=_one_length(length),
        seq_len_kv=_one_length(text_length),
        seq_len_kv_padded=_one_length(text_rows),
        pos_ids=_extended(torch.cartesian_prod(*map(torch.arange, grid)), length),
        latent_shape=torch.tensor(grid, dtype=torch.int32),
        video_metadata=clip.metadata,
        timesteps=example.timestep.float().view(1),
        pooled=None if caption.pooled is None else caption.pooled[None],
        target=_extended(family.to_tokens(example.target), length),
        loss_weights=is_real * token_weight,
        loss_counts=loss_counts,
    )


def pack_samples[S: DiffusionSample](samples: Sequence[S]) -> S:
    """Joins samples into one pack: tensors along their first axis, grids as [clips, 3], and metadata in a list."""
    joined: dict[str, Any] = {}
    names = [field.name for field in fields(samples[0]) if not field.name.startswith("__")]
    for name in names:
        values = [getattr(sample, name) for sample in samples]
        if name == "video_metadata":
            joined[name] = values
        elif values[0] is None:
            joined[name] = None
        elif name == "latent_shape":
            joined[name] = torch.stack(values)
        else:
            joined[name] = torch.cat(torch.atleast_1d(values))
    key = ",".join(sample.__key__ for sample in samples)
    return type(samples[0])(__key__=key, __restore_key__=(), **joined)
