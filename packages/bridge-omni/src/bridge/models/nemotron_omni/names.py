"""How the names of a run's tensors relate to the names that they are stored by.

A run names every tensor as transformers' Nemotron Omni class does once loaded, whatever it was composed from.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bridge.assembly.exporting import Trained
from bridge.models.nemotron_omni.config import Part
from bridge.nn.pieces import Shape

PREFIXES: dict[Part, str] = {
    "language": "language_model.",
    "vision": "vision_model.",
    "audio": "audio_tower.",
    "vision_projector": "multi_modal_projector.",
    "audio_projector": "embed_audio.",
}
UNUSED = re.compile(
    r"(^|\.)(mtp|input_conditioner|feature_extractor|head|post_layernorm)\.|(summary_idxs|position_ids|batches_tracked)$"
)
"""Stored tensors that training may do without. An export passes them on."""

_RADIO = "vision_model.radio_model."
_NEMOTRON = {
    f"{_RADIO}model.patch_generator.video_embedder": "vision_model.embeddings.video_patch_projection",
    f"{_RADIO}model.patch_generator.embedder": "vision_model.embeddings.patch_projection",
    f"{_RADIO}model.patch_generator.pos_embed": "vision_model.embeddings.position_embedding",
    f"{_RADIO}model.patch_generator.cls_token.token": "vision_model.embeddings.cls_register_token",
    f"{_RADIO}model.blocks.": "vision_model.encoder.layer.",
    "mlp1.0.": "multi_modal_projector.layer_norm.",
    "mlp1.1.": "multi_modal_projector.linear_1.",
    "mlp1.3.": "multi_modal_projector.linear_2.",
    "vision_projector.vision_final_layernorm.": "vision_model.final_layernorm.",
    "sound_encoder.encoder.": "audio_tower.",
    "sound_projection.norm.": "embed_audio.layer_norm.",
    "sound_projection.linear1.": "embed_audio.linear_1.",
    "sound_projection.linear2.": "embed_audio.linear_2.",
}


def nemotron_names(stored: str) -> list[str]:
    """A run's names for a tensor of the released checkpoint. A fused `qkv` has three, in the order of its rows."""
    name = stored
    for old_prefix, new_prefix in _NEMOTRON.items():
        if stored.startswith(old_prefix):
            name = new_prefix + stored.removeprefix(old_prefix)
            break
    if ".attn.qkv." in name:
        return [name.replace(".attn.qkv.", f".attention.{role}_proj.") for role in "qkv"]
    return [name.replace(".attn.proj.", ".attention.o_proj.")]


@dataclass(frozen=True)
class TrainedPart:
    """One part of a checkpoint, such as a tower, with the part's prefix taken off its tensors' names."""

    checkpoint: Trained
    prefix: str

    def _within[T](self, by_name: Mapping[str, T]) -> dict[str, T]:
        return {name.removeprefix(self.prefix): by_name[name] for name in by_name if name.startswith(self.prefix)}

    @cached_property
    def weights(self) -> dict[str, Shape]:
        return self._within(self.checkpoint.weights)

    @cached_property
    def quantised(self) -> dict[str, torch.dtype]:
        return self._within(getattr(self.checkpoint, "quantised", {}))

    def weight(self, name: str) -> Tensor:
        return self.checkpoint.weight(self.prefix + name)
