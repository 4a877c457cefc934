"""Collates rows into one packed batch, in the format that `nemotron_omni_step.forward_step` takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bridge.data.encoder import Sequence
from bridge.models.nemotron_omni.frontend import Features
from bridge.nn.segments import Segments

IGNORED = -100


def _has_batch_axis(name: str, value: Tensor) -> bool:
    if name.startswith("pixel_values"):
        return value.ndim == 5
    return name.endswith("_grid_thw") and value.ndim == 3


@dataclass
class GenericVisualInputs:
    """The tensors that a processor may give for pictures and video. Nemotron Omni reads `pixel_values` alone."""

    pixel_values: Tensor | None = None
    pixel_values_videos: Tensor | None = None
    image_grid_thw: Tensor | None = None
    video_grid_thw: Tensor | None = None
    second_per_grid_ts: Tensor | None = None
    image_sizes: Tensor | None = None
    image_position_ids: Tensor | None = None
    mm_token_type_ids: Tensor | None = None

    def as_model_kwargs(self) -> dict[str, Tensor]:
        """The fields that are set, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def normalized_for_model(self) -> dict[str, Tensor]:
        """Like `as_model_kwargs`, with the batch axis of pixels and grids merged into the axis after it."""
        return {
            name: value.flatten(0, 1) if _has_batch_axis(name, value) else value
            for name, value in self.as_model_kwargs().items()
        }


def _vision_entries(features: list[Features], dtype: torch.dtype) -> dict[str, Any]:
    pixels = []
    frame_sizes = []
    frame_counts = []
    for item in features:
        if item.patches is not None:
            pixels.append(item.patches.flatten(0, 1).to(dtype))
            frame_sizes += [item.size] * len(item.patches)
            frame_counts.append(len(item.patches))
    if not pixels:
        return {}
    return {
        "visual_inputs": GenericVisualInputs(pixel_values=torch.cat(pixels)[None]),
        "imgs_sizes": torch.tensor(frame_sizes),
        "num_frames": torch.tensor(frame_counts),
    }


def _sound_entries(features: list[Features], dtype: torch.dtype) -> dict[str, Any]:
    mels = [mel.to(dtype) for item in features for mel in item.mels]
    if not mels:
        return {}
    return {
        "sound_clips": nn.utils.rnn.pad_sequence(mels, batch_first=True),
        "sound_length": torch.tensor([len(mel) for mel in mels]),
    }


def collate(sequences: list[Sequence], features: list[Features], dtype: torch.dtype) -> dict[str, Any]:
    """Lays sequences end to end as a batch of one packed row.

    `features` are those of the sequences' media, in order. They are empty on a pipeline stage that has no towers.
    """
    if not sequences:  # a rank with nothing left to do runs two tokens without labels
        sequences = [Sequence(np.zeros(2, np.int32), np.zeros(2, bool))]
    segments = Segments.of([len(sequence) for sequence in sequences])
    tokens = torch.from_numpy(np.concatenate([sequence.tokens for sequence in sequences])).long()
    # No sequence's first token is trained, so no label reaches across a boundary.
    is_labelled = torch.from_numpy(np.concatenate([sequence.trained for sequence in sequences])).roll(-1)
    batch: dict[str, Any] = {
        "tokens": tokens[None],
        "labels": torch.where(is_labelled, tokens.roll(-1), IGNORED)[None],
        "loss_mask": is_labelled.float()[None],
        "position_ids": segments.positions[None],
        "cu_seqlens": segments.boundaries[None],
        "cu_seqlens_argmin": torch.tensor([[len(segments.boundaries)]]),
        "max_seqlen": torch.tensor([[max(segments.lengths)]]),
        "row_weights": [float(sequence.trained.sum()) for sequence in sequences],
    }
    return batch | _vision_entries(features, dtype) | _sound_entries(features, dtype)
