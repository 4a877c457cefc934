"""Builds one rank's model: the decoder, then the towers, then what is frozen, adapted and trained."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from bridge.errors import ModelError
from bridge.models.language.peft_files import AdapterPlan
from bridge.models.language.provider import add_lora, build_base
from bridge.models.language.wrapped import disable_dropout
from bridge.models.nemotron_omni.config import OmniConfig, Part
from bridge.models.nemotron_omni.layers import Projector
from bridge.models.nemotron_omni.model import OmniModel
from bridge.models.nemotron_omni.names import PREFIXES, UNUSED
from bridge.models.nemotron_omni.sound import ParakeetEncoder, WhisperEncoder
from bridge.models.nemotron_omni.sources import OmniSource
from bridge.models.nemotron_omni.towers import PARAKEET, RADIO, SIGLIP, WHISPER, Tower
from bridge.models.nemotron_omni.vision import VisionEncoder
from bridge.nn.layers import Layers, mark, pieces_of
from bridge.nn.pieces import Layout, Weights, fill
from bridge.nn.weights import StoredWeights
from bridge.training.runtime.distributed import Runtime

_ENCODERS: dict[str, Any] = {WHISPER: WhisperEncoder, PARAKEET: ParakeetEncoder}
_PROJECTORS: tuple[Part, ...] = ("vision_projector", "audio_projector")


def _source_names(tower: Tower, path: str) -> list[str]:
    if tower.model_type == PARAKEET:
        return [path.removeprefix("model.")]
    table, prefix = tower.kind.names, ""
    if path.startswith("layers."):
        _, number, path = path.split(".", 2)
        prefix = f"{table['layers']}.{number}."
    module, _, kind = path.rpartition(".")
    names, suffix = (table[module], f".{kind}") if module else (table[path], "")
    return [prefix + name + suffix for name in ([names] if isinstance(names, str) else names)]


def _load(layout: Layout, weights: Weights) -> None:
    if isinstance(weights, StoredWeights):
        expected = {piece.name: piece.full_shape for pieces in layout.values() for piece in pieces}
        weights.require_exactly(expected, filter(UNUSED.search, weights.shapes))
    fill(layout, weights)


def _encoder(tower: Tower, layers: Layers, config: OmniConfig, runtime: Runtime) -> tuple[nn.Module, Layout]:
    encoder = _ENCODERS.get(tower.model_type, VisionEncoder)(layers, tower, config.model.recompute).to(runtime.device)
    if tower.model_type == SIGLIP or tower.model_type == WHISPER:
        if isinstance(encoder.final_norm, nn.Identity):
            raise ModelError(f"{tower.weights.name} lacks the weights of its {tower.kind.sense} tower's last norm.")
    elif tower.model_type == RADIO and encoder.layers[0].mlp_scale is None and tower.config.layerscale_value != 1:
        raise ModelError(f"{tower.weights.name} sets layerscale_value, and lacks the layer_scale weights.")
    if not config.model.dropout:
        disable_dropout(encoder)
    stored = {path: t for path, t in encoder.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}
    floating: dict[str, Any] = {path: tensor for path, tensor in stored.items() if tensor.is_floating_point()}
    layout = {t: pieces_of(t, _source_names(tower, path), runtime.groups.tp) for path, t in floating.items()}
    _load(layout, tower.weights)
    return encoder, {tensor: pieces for tensor, pieces in layout.items() if isinstance(tensor, nn.Parameter)}


def _projector(tower: Tower, layers: Layers, seed: int) -> tuple[nn.Module, Layout]:
    projector = Projector(layers, tower)
    layout = {p: pieces_of(p, [path], layers.groups.tp) for path, p in projector.named_parameters()}
    _load(layout, tower.projector_weights(seed))
    return projector, layout


def _named(part: Part, layout: Layout) -> Layout:
    return {p: [replace(piece, name=PREFIXES[part] + piece.name) for piece in pieces] for p, pieces in layout.items()}


def build_model(
    source: OmniSource, config: OmniConfig, adapters: AdapterPlan | None, token_multiple: int, runtime: Runtime
) -> tuple[OmniModel, Layout]:
    """The layout has the projectors and whatever else is trained. An export takes the rest from the source."""
    decoder, decoder_layout = build_base(source.decoder, config, runtime)
    model = OmniModel(decoder, runtime.groups, token_multiple)
    parts: dict[Part, tuple[nn.Module, Layout]] = {"language": (decoder, decoder_layout)}
    layers = Layers(model.config, runtime.groups)
    with runtime.together():
        for sense, tower in source.towers.items() if model.pre_process else ():
            built = _encoder(tower, layers, config, runtime), _projector(tower, layers, config.train.seed)
            parts |= zip(tower.parts, built, strict=True)
            model.towers[sense], model.projectors[sense] = (module for module, _ in built)
    layouts = {part: _named(part, layout) for part, (_, layout) in parts.items()}
    frozen = {part: module for part, (module, _) in parts.items() if part in config.model.freeze}

    held = [part for part in parts if part in _PROJECTORS or not (adapters or part in frozen)]
    layout: Layout = {parameter: pieces for part in held for parameter, pieces in layouts[part].items()}
    if adapters:
        base = {parameter: pieces for each in layouts.values() for parameter, pieces in each.items()}
        if adapters.stored is not None:
            saved = tuple(f"{module}." for module in adapters.whole_modules)
            fill({p: pieces for p, pieces in layout.items() if pieces[0].name.startswith(saved)}, adapters)
        layout |= add_lora(model, base, adapters, config.train.seed, runtime, [*frozen.values(), model.projectors])
        model.projectors.requires_grad_(True)
    for module in frozen.values():
        module.requires_grad_(False)
    # In eval mode a transformers decoder would not recompute, and gradients still pass through it.
    model.frozen = tuple(module for module in frozen.values() if not (module is decoder and config.model.recompute))

    for part, (module, _) in parts.items():
        for parameter in module.parameters():
            mark(parameter, lr_scale=getattr(config.optimizer.lr_scales, part))
            if isinstance(module, ParakeetEncoder):  # each rank's copy feeds other tokens, so gradients are summed
                mark(parameter, sequence_parallel=model.config.sequence_parallel)
                if parameter in layout:
                    layout[parameter] = [replace(p, is_copy=runtime.groups.tp.rank() > 0) for p in layout[parameter]]
    return model.train(), layout
