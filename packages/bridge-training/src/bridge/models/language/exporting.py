"""Writes a checkpoint as a transformers model or a PEFT adapter."""

from pathlib import Path
from typing import Any

import torch
from transformers.dynamic_module_utils import custom_object_save
from transformers.pytorch_utils import Conv1D

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.exporting import Trained, adapted_layers, write_adapter
from bridge.models.language.spec import DecoderSpec
from bridge.nn.weights import write_shards


def export_weights(
    checkpoint: Trained, spec: DecoderSpec, plan: AdapterPlan | None, dtype: torch.dtype, seed: int, folder: Path
) -> None:
    """Writes the whole model's weights, and the model's own code if it has any."""
    spec.source.untie_for(plan)
    write_shards(spec.exported_tensors(checkpoint, plan, dtype, seed), folder)
    if spec.source.family is None and spec.source.skeleton.is_remote_code():
        custom_object_save(spec.source.skeleton, folder)


def _tied_names(skeleton: Any) -> dict[str, str]:
    """For each later name of a shared tensor, its first name."""
    first_names = {tensor: name for name, tensor in skeleton.named_parameters()}
    every_name = skeleton.named_parameters(remove_duplicate=False)
    return {name: first_names[tensor] for name, tensor in every_name if name != first_names[tensor]}


def export_adapter(checkpoint: Trained, skeleton: Any, base_name: str, plan: AdapterPlan, folder: Path) -> None:
    """Writes a PEFT adapter into `folder`, which holds a copy of the run's assets."""
    (folder / "config.json").unlink()  # with it, loaders take the folder for a whole model
    modules = dict(skeleton.named_modules())
    layers = [modules[plan.loaded_name(layer)] for layer in adapted_layers(checkpoint)]
    settings = {"task_type": "CAUSAL_LM", "fan_in_fan_out": bool(layers) and isinstance(layers[0], Conv1D)}
    tied = _tied_names(skeleton)
    if plan.unties([*tied, *tied.values()]):
        tied = {}
    if any(map(plan.holds_whole, tied)):
        settings["ensure_weight_tying"] = True
    write_adapter(checkpoint, plan, folder, base_name, modules, tied, **settings)
