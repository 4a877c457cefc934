"""Finds a transformers model's decoder, towers and projectors from its structure, rather than from their names."""

from typing import Any

from torch import nn

from bridge.models.language.as_is.passes import decoder_of
from bridge.models.language.spec import LANGUAGE

PROJECTOR = "projector"
TOWERS = {"vision": "image", "audio": "audio"}
"""Each tower, and transformers' word for what it encodes."""


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def _projectors_within(tower: nn.Module, width: int) -> list[nn.Module]:
    """What follows a tower's layers and ends at the decoder's `width`, such as Qwen-VL's `merger`."""

    def ends_at_width(module: nn.Module) -> bool:
        return any(isinstance(inner, nn.Linear) and inner.out_features == width for inner in module.modules())

    children = list(tower.children())
    has_layers = [any(isinstance(inner, nn.ModuleList) for inner in child.modules()) for child in children]
    if not any(has_layers):
        return []
    return list(filter(ends_at_width, children[has_layers.index(True) + 1 :]))


def parts_of(model: Any) -> dict[str, list[nn.Module]]:
    """The modules of each part. A projector may lie within a tower, and comes after it here."""
    wholes = (model, model.base_model)
    decoder = decoder_of(model)
    if decoder in wholes:
        return {LANGUAGE: [model]}
    language = [decoder, model.get_input_embeddings(), model.get_output_embeddings()]
    parts = {LANGUAGE: [module for module in language if module is not None]}
    towers = []
    for part, modality in TOWERS.items():
        tower = model.get_encoder(modality=modality)
        if tower is not None and tower not in wholes:  # transformers answers with the whole for a tower it lacks
            parts[part] = [tower]
            towers.append(tower)

    known = {module for modules in parts.values() for module in modules}
    projectors = [child for child in model.base_model.children() if known.isdisjoint(child.modules())]
    if not any(map(_has_weights, projectors)):
        width = model.get_input_embeddings().weight.shape[1]
        projectors += [module for tower in towers for module in _projectors_within(tower, width)]
    return parts | {PROJECTOR: projectors} if projectors else parts
