"""Writes a checkpoint as a transformers model or a PEFT adapter, a tensor at a time."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from bridge.models.language import peft_files
from bridge.models.language.peft_files import AdapterPlan, peft_name
from bridge.models.language.source import ModelSource
from bridge.nn.pieces import MAGNITUDE, A, B, Shape
from bridge.nn.weights import METADATA, write_shards


class Trained(Protocol):
    """A checkpoint, or one part of it."""

    @property
    def weights(self) -> dict[str, Shape]: ...

    def weight(self, name: str) -> Tensor: ...


def merger(checkpoint: Trained, scale: float) -> Callable[[str, Tensor], Tensor]:
    """Folds a layer's adapter, if it has one, into its [out, in] weight."""
    trained = checkpoint.weights

    def merge(name: str, weight: Tensor) -> Tensor:
        a, b, magnitude = (f"{name.removesuffix('weight')}{part}" for part in (A, B, MAGNITUDE))
        if a not in trained:
            return weight
        adapted = weight.float().addmm(checkpoint.weight(b), checkpoint.weight(a), alpha=scale)
        return (
            adapted * (checkpoint.weight(magnitude) / adapted.norm(dim=1))[:, None] if magnitude in trained else adapted
        )

    return merge


def export_mapped(
    checkpoint: Trained, assets: ModelSource, base: ModelSource | None, scale: float, dtype: torch.dtype, folder: Path
) -> None:
    write_shards(mapped_tensors(checkpoint, assets, base, scale, dtype), folder)


def mapped_tensors(
    checkpoint: Trained, assets: ModelSource, base: ModelSource | None, scale: float, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """`base` is the frozen model under an adapter, or None when the checkpoint has every weight."""
    assert assets.family is not None
    if base is None:
        tensors = ((name, checkpoint.weight(name)) for name in sorted(checkpoint.weights))
    else:
        merge, names = merger(checkpoint, scale), sorted(base.weights.shapes)
        tensors = ((name, merge(name, base.weights.tensor(name))) for name in names if not base.is_left_out(name))
    kept_wide = assets.family.fp32_suffixes
    return ((name, t.to(torch.float32 if name.endswith(kept_wide) else dtype)) for name, t in tensors)


@torch.no_grad()
def export_wrapped(checkpoint: Trained, model: Any, scale: float, dtype: torch.dtype, folder: Path) -> None:
    """Through transformers, which alone knows how this model's names are stored."""
    merge, trained = merger(checkpoint, scale), checkpoint.weights
    for name, parameter in model.named_parameters():
        weight = parameter.t() if isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D) else parameter
        if name in trained:
            parameter.copy_(checkpoint.weight(name))
        else:
            weight.copy_(merge(name, weight))
    model.to(dtype).save_pretrained(folder)


def export_adapter(checkpoint: Trained, assets: ModelSource, base_name: str, plan: AdapterPlan, folder: Path) -> None:
    tensors = {peft_name(name, plan.family): checkpoint.weight(name) for name in checkpoint.weights}
    save_file(tensors, folder / peft_files.WEIGHTS_FILE, METADATA)
    modules = sorted(
        name.removeprefix(peft_name("", None)).removesuffix(f".{A}") for name in tensors if name.endswith(A)
    )
    kinds = sorted({module.rpartition(".")[2] for module in modules})
    of_those_kinds = [name for name, _ in assets.skeleton.named_modules() if name.rpartition(".")[2] in kinds]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": plan.rank,
        "lora_alpha": int(plan.alpha) if plan.alpha.is_integer() else plan.alpha,
        "lora_dropout": plan.dropout,
        "use_dora": plan.dora,
        "fan_in_fan_out": isinstance(assets.skeleton.get_submodule(modules[0]), Conv1D),
        "bias": "none",
        # Short names where they say the same, since serving tools expect those.
        "target_modules": kinds if len(of_those_kinds) == len(modules) else modules,
        "inference_mode": True,
        **({"modules_to_save": list(plan.whole_modules)} if plan.whole_modules else {}),
    }
    (folder / peft_files.CONFIG_FILE).write_text(json.dumps(config, indent=2))
