"""Reads a trained model out of a checkpoint a tensor at a time, and writes adapters."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Protocol

from safetensors.torch import save_file
from torch import Tensor

from bridge.assembly.adapters import CONFIG_FILE, WEIGHTS_FILE, AdapterPlan
from bridge.nn.pieces import MAGNITUDE, A, B, Shape
from bridge.nn.weights import METADATA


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
        if magnitude not in trained:
            return adapted
        return adapted * (checkpoint.weight(magnitude) / adapted.norm(dim=1))[:, None]

    return merge


def trained_tensors(
    checkpoint: Trained, source: Callable[[str], Tensor], plan: AdapterPlan | None, transposed: Collection[str] = ()
) -> Callable[[str], Tensor]:
    """Gives each tensor as trained, or else the `source`'s with its adapter folded in.

    The `transposed` weights are [in, out], as in GPT-2.
    """
    trained = checkpoint.weights
    merge = merger(checkpoint, plan.scale if plan else 0.0)

    def tensor(name: str) -> Tensor:
        if name in trained:
            return checkpoint.weight(name)
        return merge(name, source(name).T).T if name in transposed else merge(name, source(name))

    return tensor


def adapted_layers(checkpoint: Trained) -> list[str]:
    return sorted(name.removesuffix(f".{A}") for name in checkpoint.weights if name.endswith(A))


def write_adapter(
    checkpoint: Trained,
    plan: AdapterPlan,
    folder: Path,
    base: str,
    modules: Iterable[str] = (),
    tied: Mapping[str, str] | None = None,
    **settings: object,
) -> None:
    """In PEFT's format. `modules` are all of the base model's, and `settings` are further keys of the config.

    `tied` gives the first name of each tensor that the base model also has under another. PEFT wants both.
    """
    tensors = {plan.peft_name(name): checkpoint.weight(name) for name in checkpoint.weights}
    for alias, name in (tied or {}).items():
        if plan.peft_name(name) in tensors:
            tensors[plan.peft_name(alias)] = tensors[plan.peft_name(name)].clone()
    save_file(tensors, folder / WEIGHTS_FILE, METADATA)
    layers = sorted(map(plan.loaded_name, adapted_layers(checkpoint)))
    kinds = sorted({layer.rpartition(".")[2] for layer in layers})
    of_those_kinds = [module for module in modules if module.rpartition(".")[2] in kinds]
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": plan.rank,
        "lora_alpha": int(plan.alpha) if plan.alpha.is_integer() else plan.alpha,
        "lora_dropout": plan.dropout,
        "use_dora": plan.dora,
        "bias": "none",
        # Short names where they say the same, since serving tools expect those.
        "target_modules": kinds if len(of_those_kinds) == len(layers) else layers,
        "inference_mode": True,
        **settings,
    }
    if plan.whole_modules:
        config["modules_to_save"] = list(plan.whole_modules)
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))
