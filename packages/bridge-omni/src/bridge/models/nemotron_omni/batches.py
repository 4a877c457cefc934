"""Lays rows end to end in the batch format of `docs/omni.md`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bridge.data.encoder import Sequence
from bridge.models.nemotron_omni.frontend import Features
from bridge.nn.segments import Segments

IGNORED = -100


@dataclass
class GenericVisualInputs:
    """What any processor may give for pictures and video. Nemotron Omni reads `pixel_values` alone."""

    pixel_values: Tensor | None = None
    pixel_values_videos: Tensor | None = None
    image_grid_thw: Tensor | None = None
    video_grid_thw: Tensor | None = None
    second_per_grid_ts: Tensor | None = None
    image_sizes: Tensor | None = None
    image_position_ids: Tensor | None = None
    mm_token_type_ids: Tensor | None = None

    def as_model_kwargs(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def normalized_for_model(self) -> dict[str, Tensor]:
        """As `as_model_kwargs`, with the batch axis of pixels and grids merged into their first."""

        def is_batched(name: str, value: Tensor) -> bool:
            return (
                value.ndim == 5 if name.startswith("pixel_values") else name.endswith("_grid_thw") and value.ndim == 3
            )

        return {name: t.flatten(0, 1) if is_batched(name, t) else t for name, t in self.as_model_kwargs().items()}


def collate(sequences: list[Sequence], features: list[Features], dtype: torch.dtype) -> dict[str, Any]:
    """One packed row. `features` are those of the sequences' media, or none for a stage that has no towers."""
    sequences = sequences or [Sequence(np.zeros(2, np.int32), np.zeros(2, bool))]  # a rank with nothing left to do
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
    if seen := [(item.patches, item.size) for item in features if item.patches is not None]:
        pixels = torch.cat([patches.flatten(0, 1).to(dtype) for patches, _ in seen])
        batch["visual_inputs"] = GenericVisualInputs(pixel_values=pixels[None])
        batch["imgs_sizes"] = torch.tensor([size for patches, size in seen for _ in patches])
        batch["num_frames"] = torch.tensor([len(patches) for patches, _ in seen])
    if mels := [mel.to(dtype) for item in features for mel in item.mels]:
        batch["sound_clips"] = nn.utils.rnn.pad_sequence(mels, batch_first=True)
        batch["sound_length"] = torch.tensor([len(mel) for mel in mels])
    return batch
