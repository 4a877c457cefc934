"""Reads and writes LoRA files for diffusers and ComfyUI. Each of a pipeline's experts has files of its own."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from bridge.assembly.adapters import AdapterPlan, peft_name, plan_adapters
from bridge.diffusion import comfy
from bridge.diffusion.experts import NoiseExpert
from bridge.diffusion.models.family import DiffusionFamily
from bridge.diffusion.source import PipelineSource
from bridge.errors import ConfigError, ModelError
from bridge.nn.pieces import MAGNITUDE, A, B, Piece
from bridge.nn.weights import METADATA, StoredWeights
from bridge.settings import user_path
from bridge.training.config import LoraConfig

DIFFUSERS_STEM = "pytorch_lora_weights"
COMFY_STEM = "comfyui_lora"
_PREFIX = "transformer."
_SETTINGS_KEY = "lora_adapter_metadata"


def file_name(stem: str, expert: NoiseExpert) -> str:
    """The name of an expert's adapter file, such as `pytorch_lora_weights_low_noise.safetensors`."""
    return f"{stem}_{expert.label}.safetensors" if expert.label else f"{stem}.safetensors"


@dataclass(frozen=True)
class _AdapterFile:
    """One transformer's adapter, under diffusers' names."""

    tensors: dict[str, Tensor]
    rank: int
    alpha: float
    fingerprint: str


class _AdapterWeights(StoredWeights):
    """The adapter files of all trained experts, read as one PEFT adapter."""

    def __init__(self, name: str, files: Mapping[NoiseExpert, _AdapterFile]) -> None:
        self.name = name
        self._tensors: dict[str, Tensor] = {}
        for expert, file in files.items():
            for key, tensor in file.tensors.items():
                self._tensors[peft_name(expert.prefix + key)] = tensor
        self.shapes = {key: tuple(tensor.shape) for key, tensor in self._tensors.items()}
        self.fingerprint = "".join(file.fingerprint for file in files.values())

    def read(self, piece: Piece) -> Tensor:
        return self._tensors[piece.name][piece.box]


def _stored_alpha(path: Path, rank: int) -> float:
    """LoRA's alpha from the file's metadata. Without metadata it equals the rank, which is a scale of 1."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        settings = json.loads(metadata.get(_SETTINGS_KEY, "{}"))
        alpha = float(settings.get(f"{_PREFIX}lora_alpha", rank))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"lora.adapter: the settings in {path} are damaged ({error}).") from None
    if settings.get(f"{_PREFIX}alpha_pattern"):
        raise ModelError(f"lora.adapter: {path} uses alpha_pattern, which Bridge does not implement.")
    return alpha * math.sqrt(rank) if settings.get(f"{_PREFIX}use_rslora") else alpha


def _read_file(path: Path, family: DiffusionFamily) -> _AdapterFile:
    stored = StoredWeights(str(path), [path])
    has_diffusers_names = all(name.startswith(_PREFIX) for name in stored.shapes)
    if has_diffusers_names:
        tensors = {name.removeprefix(_PREFIX): stored.tensor(name) for name in stored.shapes}
    else:
        tensors = comfy.to_diffusers(stored, family)
    ranks = {len(tensor) for name, tensor in tensors.items() if name.endswith(A) and tensor.ndim}
    if len(ranks) != 1 or 0 in ranks:
        raise ModelError(f"lora.adapter: {path} should adapt the transformer at one rank, and has {sorted(ranks)}.")
    (rank,) = ranks
    alpha = _stored_alpha(path, rank) if has_diffusers_names else rank
    return _AdapterFile(tensors, rank, alpha, stored.fingerprint)


def _adapter_paths(path: Path, experts: list[NoiseExpert]) -> dict[NoiseExpert, Path]:
    """Each expert's file. `path` is a folder of exported adapters, or the file of the only expert."""
    if path.is_dir():
        return {expert: path / file_name(DIFFUSERS_STEM, expert) for expert in experts}
    if len(experts) > 1:
        names = " and ".join(file_name(DIFFUSERS_STEM, expert) for expert in experts)
        raise ConfigError(
            f"lora.adapter: one file adapts one of the two experts. Set model.expert, or give a folder with {names}."
        )
    (expert,) = experts
    noise_in_name = re.search("(high|low)[-_ ]?noise", path.name.lower())
    if noise_in_name and expert.label and not expert.label.startswith(noise_in_name[1]):
        raise ConfigError(
            f"lora.adapter: by its name, {path.name} adapts the other expert, and model.expert is {expert.label}."
        )
    return {expert: path}


def plan_lora(config: LoraConfig, source: PipelineSource) -> AdapterPlan | None:
    """The run's adapters: new ones, or those in the files of `lora.adapter`. None for a run without LoRA."""
    if config.adapter is None:
        return plan_adapters(config)
    path = user_path(config.adapter)
    paths = _adapter_paths(path, source.trained_experts)
    files = {expert: _read_file(file, source.family) for expert, file in paths.items()}
    first, *others = files.values()
    if any((other.rank, other.alpha) != (first.rank, first.alpha) for other in others):
        raise ModelError(f"lora.adapter: the experts in {path} differ in rank or alpha. Train each with model.expert.")
    is_dora = any(name.endswith(MAGNITUDE) for name in first.tensors)
    if is_dora and config.dropout:
        raise ConfigError(f"lora.dropout is not supported with DoRA, which {path} uses.")
    stored = _AdapterWeights(str(path), files)
    return AdapterPlan(first.rank, first.alpha, config.dropout, is_dora, None, stored=stored)


def export_lora(trained: Mapping[str, Tensor], plan: AdapterPlan, source: PipelineSource, folder: Path) -> None:
    """Writes each trained expert's adapter for diffusers and, unless it is DoRA, for ComfyUI.

    The scale is folded into B, so that readers which ignore the file's settings get it right too.
    """
    for expert in source.trained_experts:
        tensors = {
            name.removeprefix(expert.prefix): tensor * (plan.scale if name.endswith(B) else 1)
            for name, tensor in sorted(trained.items())
            if name.startswith(expert.prefix)
        }
        _write_for_diffusers(tensors, plan, folder / file_name(DIFFUSERS_STEM, expert))
        if not plan.dora:
            for_comfy = comfy.from_diffusers(tensors, source.family)
            save_file(for_comfy, folder / file_name(COMFY_STEM, expert), METADATA)


def _write_for_diffusers(tensors: dict[str, Tensor], plan: AdapterPlan, path: Path) -> None:
    layers = [name.removesuffix(f".{A}") for name in tensors if name.endswith(A)]
    # A pattern, since PEFT would take FLUX's top-level `proj_out` for the end of other layers' names too.
    pattern = "|".join(map(re.escape, layers))
    settings = {"r": plan.rank, "lora_alpha": plan.rank, "use_dora": plan.dora, "target_modules": pattern}
    prefixed_settings = {_PREFIX + key: value for key, value in settings.items()}
    prefixed_tensors = {_PREFIX + name: tensor for name, tensor in tensors.items()}
    save_file(prefixed_tensors, path, METADATA | {_SETTINGS_KEY: json.dumps(prefixed_settings)})
