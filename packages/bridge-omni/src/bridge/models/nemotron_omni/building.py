"""Constructs one rank's towers and projectors, and notes which of the source's tensors each holds."""

from typing import Any

import torch
from torch import nn

from bridge.errors import ModelError
from bridge.models.nemotron_omni.layers import Projector
from bridge.models.nemotron_omni.sound import ParakeetEncoder, WhisperEncoder
from bridge.models.nemotron_omni.towers import PARAKEET, RADIO, SIGLIP, WHISPER, Tower
from bridge.models.nemotron_omni.vision import VisionEncoder
from bridge.nn.layers import Layers, pieces_of
from bridge.nn.pieces import Piece

type Built = tuple[nn.Module, dict[str, list[Piece]]]
"""A module, and for each of its tensors the pieces of the source that it holds."""

_ENCODERS: dict[str, Any] = {WHISPER: WhisperEncoder, PARAKEET: ParakeetEncoder}


def _source_names(tower: Tower, path: str) -> list[str]:
    """What transformers calls the tensor at `path` in one of our encoders. A fused tensor has several names."""
    if tower.model_type == PARAKEET:
        return [path.removeprefix("model.")]
    table = tower.kind.names
    prefix = ""
    if path.startswith("layers."):
        _, number, path = path.split(".", 2)
        prefix = f"{table['layers']}.{number}."
    module, _, kind = path.rpartition(".")
    names = table[module or path]
    suffix = f".{kind}" if module else ""
    if isinstance(names, str):
        names = (names,)
    return [prefix + name + suffix for name in names]


def build_encoder(tower: Tower, layers: Layers, device: torch.device) -> Built:
    """This rank's share of a tower, with weights that are yet to be loaded."""
    kind = _ENCODERS.get(tower.model_type, VisionEncoder)
    encoder = kind(layers, tower).to(device)
    if tower.model_type in (SIGLIP, WHISPER) and isinstance(encoder.final_norm, nn.Identity):
        raise ModelError(f"{tower.weights.name} lacks the weights of its {tower.kind.sense} tower's last norm.")
    if tower.model_type == RADIO and encoder.layers[0].mlp_scale is None and tower.config.layerscale_value != 1:
        raise ModelError(f"{tower.weights.name} sets layerscale_value, and lacks the layer_scale weights.")
    pieces = {}
    for path, tensor in encoder.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            pieces[path] = pieces_of(tensor, _source_names(tower, path), layers.groups.tp)
    return encoder, pieces


def build_projector(tower: Tower, layers: Layers) -> Built:
    """This rank's share of a tower's projector, with weights that are yet to be loaded."""
    projector = Projector(layers, tower)
    pieces = {path: pieces_of(weight, [path], layers.groups.tp) for path, weight in projector.named_parameters()}
    return projector, pieces
