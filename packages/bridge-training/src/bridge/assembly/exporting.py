"""Reads a trained model out of a checkpoint a tensor at a time, and writes adapters."""

import json
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import save_file
from torch import Tensor

from bridge.assembly.adapters import CONFIG_FILE, WEIGHTS_FILE, AdapterPlan
from bridge.assembly.stacked_adapters import StackPlaces, flattened, peft_wrappers
from bridge.nn import nf4
from bridge.nn.pieces import MAGNITUDE, A, B, Shape
from bridge.nn.weights import METADATA
from bridge.training.runtime import hardware

_OF_EXPERTS = {"gate_proj", "up_proj", "down_proj"}


class Trained(Protocol):
    """A checkpoint, or one part of it. It may also say, as `Checkpoint.quantised`, what the run held in 4 bits."""

    @property
    def weights(self) -> dict[str, Shape]: ...

    def weight(self, name: str) -> Tensor: ...


def merger(checkpoint: Trained, plan: AdapterPlan) -> Callable[[str, Tensor], Tensor]:
    """Folds a layer's adapter, if it has one, into its [out, in] weight. Experts' weights may be stacked or not."""
    trained = checkpoint.weights
    places = StackPlaces(adapted_stacks(checkpoint))
    read = lru_cache(4)(checkpoint.weight)  # a layer's experts come one after another

    def merge(name: str, weight: Tensor) -> Tensor:
        place = places.find(name)
        layer = name.removesuffix(".weight") if place is None else place.stack
        if f"{layer}.{A}" not in trained:
            return weight
        down = read(f"{layer}.{A}")
        up = read(f"{layer}.{B}")
        if place is not None:
            down = down[place.expert]
            up = up[place.expert].chunk(place.parts)[place.part]
        add_product = torch.baddbmm if weight.ndim == 3 else torch.addmm
        adapted = add_product(weight.float(), up, down, alpha=plan.scale_of(layer))
        if f"{layer}.{MAGNITUDE}" not in trained:
            return adapted
        return adapted * (checkpoint.weight(f"{layer}.{MAGNITUDE}") / adapted.norm(dim=1))[:, None]

    return merge


def trained_tensors(
    checkpoint: Trained, source: Callable[[str], Tensor], plan: AdapterPlan | None, transposed: Collection[str] = ()
) -> Callable[[str], Tensor]:
    """Gives each tensor as trained, or else the `source`'s with its adapter folded in.

    The `transposed` weights are [in, out], as in GPT-2, or [experts, in, out].
    """
    trained = checkpoint.weights
    merge = None if plan is None else merger(checkpoint, plan)
    quantised: Mapping[str, torch.dtype] = getattr(checkpoint, "quantised", {})

    def as_held(name: str, weight: Tensor) -> Tensor:
        """The adapter learnt to correct the 4-bit weight, and not the source's."""
        if name not in quantised:
            return weight
        return nf4.rounded(weight.to(hardware.device_type(), quantised[name])).cpu()

    def tensor(name: str) -> Tensor:
        if name in trained:
            return checkpoint.weight(name)
        weight = source(name)
        if merge is None:
            return weight
        if name not in transposed:
            return merge(name, as_held(name, weight))
        held = as_held(name, weight.T) if weight.ndim == 2 else as_held(name, weight).mT
        return merge(name, held).mT

    return tensor


def _adapted(checkpoint: Trained, dimensions: int) -> list[str]:
    shapes = checkpoint.weights
    return sorted(name.removesuffix(f".{A}") for name in shapes if name.endswith(A) and len(shapes[name]) == dimensions)


def adapted_layers(checkpoint: Trained) -> list[str]:
    return _adapted(checkpoint, 2)


def adapted_stacks(checkpoint: Trained) -> list[str]:
    return _adapted(checkpoint, 3)


def write_adapter(
    checkpoint: Trained,
    plan: AdapterPlan,
    folder: Path,
    base: str,
    modules: Collection[str] = (),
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
    stacks = [plan.peft_name(stack) for stack in adapted_stacks(checkpoint)]
    for stack, wrapper in peft_wrappers(stacks).items():
        down, up = flattened(tensors.pop(f"{stack}.{A}"), tensors.pop(f"{stack}.{B}"))
        tensors |= {f"{wrapper}.{A}": down, f"{wrapper}.{B}": up}
    save_file(tensors, folder / WEIGHTS_FILE, METADATA)
    layers = sorted(map(plan.loaded_name, adapted_layers(checkpoint)))
    kinds = sorted({layer.rpartition(".")[2] for layer in layers})
    of_those_kinds = [module for module in modules if module.rpartition(".")[2] in kinds]
    # Serving tools expect short names. PEFT would take some of those for the routed experts' as well.
    is_ambiguous = any(module.endswith(".experts") for module in modules) and not _OF_EXPERTS.isdisjoint(kinds)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": plan.rank,
        "lora_alpha": int(plan.alpha) if plan.alpha.is_integer() else plan.alpha,
        "lora_dropout": plan.dropout,
        "use_dora": plan.dora,
        "bias": "none",
        "target_modules": kinds if len(of_those_kinds) == len(layers) and not is_ambiguous else layers,
        "inference_mode": True,
        **settings,
    }
    if stacks:
        config["target_parameters"] = sorted(map(plan.loaded_name, adapted_stacks(checkpoint)))
        config |= {"rank_pattern": plan.rank_pattern, "alpha_pattern": plan.alpha_pattern}
    if plan.whole_modules or plan.train_whole:
        config["modules_to_save"] = [*plan.whole_modules, *plan.train_whole]
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))
