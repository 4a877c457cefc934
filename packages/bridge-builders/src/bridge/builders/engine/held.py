"""A run's model, from an object in memory, and the trained weights back into it."""

import copy
import hashlib
import json
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import peft
import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import CONFIG_NAME

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.exporting import Trained
from bridge.builders.engine.sources import AdaptableSource, splits_a_fused_layer, stored_names
from bridge.builders.models import DRAWN
from bridge.models.language.families import Family
from bridge.nn.pieces import Piece
from bridge.nn.weights import StoredWeights
from bridge.training.config import ModelConfig

if TYPE_CHECKING:
    from bridge.training.runtime.distributed import Runtime

_SAMPLED_VALUES = 1 << 16
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LIBRARIES = ("transformers.", "accelerate.", "peft.")


def unwrapped(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def inner_model(model: Any) -> Any:
    """The transformers model, with any adapters still in it."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def is_plain_lora(model: peft.PeftModel) -> bool:
    """Whether Bridge's adapters compute the same: one LoRA or DoRA, of one shape, on linear layers below the head."""
    inner = inner_model(model)
    config = model.active_peft_config
    layers: list[Any] = [module for module in inner.modules() if isinstance(module, BaseTunerLayer)]
    if len(model.peft_config) > 1 or config.peft_type != "LORA" or any(type(n) is not LoraLinear for n in layers):
        return False
    name = model.active_adapter
    variants = {type(variant).__name__ for layer in layers for variant in layer.lora_variant.values()}
    has_one_shape = len({(layer.r[name], layer.scaling[name]) for layer in layers}) == 1
    has_other_options = config.lora_bias or config.layer_replication or (config.use_dora and config.lora_dropout)
    if not has_one_shape or has_other_options or not variants <= {"DoraLinearVariant"}:
        return False
    if any(layer.merged or layer.disable_adapters or layer is inner.get_output_embeddings() for layer in layers):
        return False
    parts = [part for layer in layers for part in (layer.lora_A, layer.lora_B, layer.lora_magnitude_vector)]
    of_adapters = {parameter for part in parts for parameter in part.parameters()}
    return {parameter for parameter in model.parameters() if parameter.requires_grad} == of_adapters


def has_trained_adapter(model: Any) -> bool:
    """Whether it has an adapter that changes its outputs. A new one has a factor of zeros."""
    if not isinstance(model, peft.PeftModel):
        return False
    factors = (parameter for name, parameter in model.named_parameters() if re.search(r"lora_(embedding_)?B\b", name))
    return any(bool(factor.any()) for factor in factors)


def copy_to_train(model: Any, dtype: torch.dtype) -> Any:
    """Megatron moves parameters into buffers of its own, so it gets a copy. Most buffers keep their type."""
    from accelerate.hooks import remove_hook_from_module

    twin = remove_hook_from_module(copy.deepcopy(model), recurse=True)
    for parameter in twin.parameters():
        parameter.grad = None
        if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):  # 4-bit codes may pose as floats
            parameter.data = parameter.data.to(dtype)
    if getattr(twin, "supports_gradient_checkpointing", False) and hasattr(twin, "gradient_checkpointing_disable"):
        twin.gradient_checkpointing_disable()  # `model.recompute` takes its place
    for module in twin.modules():
        if getattr(module, "track_running_stats", False):  # its kernel wants them in the type of its weights
            module.to(dtype)
    return twin


def drawn_parameters(model: Any) -> dict[str, Tensor]:
    """Those that start at random, and so differ between the ranks and the runs of one script."""
    if isinstance(model, peft.PeftModel) or getattr(model, DRAWN, False):
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {}


def share_parameters(parameters: dict[str, Tensor], runtime: "Runtime") -> None:
    """Every rank takes rank 0's values."""
    for parameter in parameters.values() if runtime.size > 1 else ():
        values = parameter.detach().float().cpu().contiguous()
        torch.distributed.broadcast(values, 0, runtime.control)
        parameter.data.copy_(values)


def save_part(model: Any, part: str, folder: Path, dtype: torch.dtype | None = None) -> None:
    """The `adapter`, the `base` under it, or the `whole` model with any adapter merged. `model` stays as it is."""
    if part == "adapter":
        (folder / "config.json").unlink(missing_ok=True)  # with it, loaders take the folder for a whole model
        settings = getattr(model, "generation_config", None)
        if settings:  # PEFT writes none, and it says where to stop
            settings.save_pretrained(folder)
    elif isinstance(model, peft.PeftModel):
        twin = copy.deepcopy(model)
        model = twin.merge_and_unload() if part == "whole" else twin.unload()
    if dtype and part != "adapter":
        model = copy_to_train(model, dtype) if model.dtype != dtype else model
    model.save_pretrained(folder)


def fingerprint_of(model: Any, unread: Iterable[str]) -> str:
    """Of values spread over each parameter, but only of the shapes of those in `unread`."""
    digest = hashlib.sha256()
    skipped = set(unread)
    for name, parameter in model.named_parameters():
        digest.update(f"{name}{tuple(parameter.shape)}{parameter.requires_grad}".encode())
        if name not in skipped:
            values = parameter.detach().flatten()[:: max(parameter.numel() // _SAMPLED_VALUES, 1)]
            digest.update(values.float().cpu().numpy().tobytes())
    return f"sha256:{digest.hexdigest()}"


class HeldWeights(StoredWeights):
    """Tensors in memory, under the names and in the shapes that their files would have."""

    def __init__(self, name: str, tensors: dict[str, Tensor], skeleton: Any = None) -> None:
        self.name = name
        self._tensors = tensors
        self._skeleton = skeleton
        self._owners = stored_names(skeleton, tensors) if skeleton else dict(zip(tensors, tensors, strict=True))
        self._latest: dict[str, Tensor] = {}
        meta = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
        self.shapes = {stored: tuple(tensor.shape) for stored, tensor in self._as_stored(meta).items()}
        self.fingerprint = "held"

    def _as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(self._skeleton, tensors) if self._skeleton else tensors

    def read(self, piece: Piece) -> Tensor:
        if piece.name not in self._latest:
            owner = self._owners[piece.name]
            self._latest = self._as_stored({owner: self._tensors[owner]})
        return self._latest[piece.name][piece.box]

    @torch.no_grad()
    def take(self, trained: dict[str, str], checkpoint: Trained) -> None:
        """`trained` gives the checkpoint's name for each of ours that it has."""
        self._latest = {}
        for owner in dict.fromkeys(map(self._owners.__getitem__, trained)):
            whole = self._tensors[owner]
            parts = [name for name in trained if self._owners[name] == owner]
            if self.shapes[parts[0]] == whole.shape:
                whole.copy_(checkpoint.weight(trained[parts[0]]))
                continue
            # Splitting the positions of its values as the tensor itself is split tells where each part belongs.
            places = self._as_stored({owner: torch.arange(whole.numel(), device=whole.device).view(whole.shape)})
            for name in parts:
                whole.put_(places[name], checkpoint.weight(trained[name]).to(whole))


class _HeldFiles:
    """A model in memory has no files, but for the config that it would write."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def file(self, name: str) -> None:
        return None

    def json(self, name: str) -> Any:
        return json.loads(self._config.to_json_string()) if name == CONFIG_NAME else {}


class HeldSource(AdaptableSource):
    """A transformers model in memory, or a PEFT model around one."""

    def __init__(self, settings: ModelConfig, model: Any, tokenizer: Any, is_own_reference: bool = False) -> None:
        self.settings = settings
        self.name = str(settings.source)
        self.model = model
        self.inner = inner_model(model)
        self.config = copy.deepcopy(self.inner.config)
        self.files: Any = _HeldFiles(self.config)
        self.tokenizer = tokenizer
        self.has_adapters = model is not self.inner
        # A checkpoint replaces what was drawn, unless DPO goes on comparing with it.
        self._replaced = {} if is_own_reference and not self.has_adapters else drawn_parameters(model)

    def file(self, name: str) -> Path | None:
        return None

    @cached_property
    def _stock(self) -> Any:
        with torch.device("meta"):
            return type(self.inner)(copy.deepcopy(self.config))

    @property
    def skeleton(self) -> Any:
        return self._stock if self.family else self.inner

    @property
    def starts_from_files(self) -> bool:
        return False

    @property
    def frozen(self) -> set[str]:
        return set() if self.has_adapters else self.frozen_in(self.inner)

    def _is_stock(self) -> bool:
        if not (type(self.inner).__module__.startswith("transformers.") and "ForCausalLM" in type(self.inner).__name__):
            return False
        own = {
            name: m.get_base_layer() if isinstance(m, BaseTunerLayer) else m for name, m in self.inner.named_modules()
        }
        hooks = [hook for module in own.values() for kind in _HOOKS for hook in getattr(module, kind).values()]
        hooks += [vars(module)["forward"] for module in own.values() if "forward" in vars(module)]
        return (
            all(type(own.get(name)) is type(module) for name, module in self._stock.named_modules())
            and self._base_tensors().keys() == self._stock.state_dict().keys()
            and all(str(getattr(hook, "__module__", "")).startswith(_LIBRARIES) for hook in hooks)
        )

    def obstacle(self, family: Family) -> str | None:
        if self.settings.init == "random":
            return "some of its random weights stay frozen"
        if getattr(self.inner, "is_quantized", False):
            return "it is already quantised"
        if self.has_adapters and not is_plain_lora(self.model):
            return "its adapters are more than plain LoRA on linear layers"
        if not self._is_stock():
            return "it has modules or hooks that a stock model lacks"
        return "part of a fused layer is frozen" if splits_a_fused_layer(family, self.frozen) else None

    def _base_tensors(self) -> dict[str, Tensor]:
        tensors = self.inner.state_dict().items()
        return {name.replace(".base_layer.", "."): tensor for name, tensor in tensors if ".lora_" not in name}

    def _base_weights(self) -> HeldWeights:
        return HeldWeights(self.name, self._base_tensors(), self._stock)

    def _adapter_weights(self) -> HeldWeights:
        name = self.model.active_adapter
        tensors = peft.get_peft_model_state_dict(self.model, adapter_name=name, save_embedding_layers=False)
        return HeldWeights(self.name, tensors)

    @cached_property
    def weights(self) -> HeldWeights:
        return self._base_weights()

    @cached_property
    def adapters(self) -> AdapterPlan | None:
        """None also where PEFT's own layers are trained, as parts of the model."""
        if not (self.has_adapters and self.family):
            return None
        name = self.model.active_adapter
        config = self.model.active_peft_config
        layer = next(module for module in self.inner.modules() if isinstance(module, LoraLinear))
        return AdapterPlan(
            rank=layer.r[name],
            alpha=layer.scaling[name] * layer.r[name],
            dropout=config.lora_dropout,
            dora=config.use_dora,
            targets=None,
            renaming=self.renaming,
            stored=self._adapter_weights(),
        )

    @cached_property
    def fingerprint(self) -> str:
        described = {key: value for key, value in self.config.to_diff_dict().items() if key != "transformers_version"}
        text = fingerprint_of(self.model, self._replaced) + json.dumps(described, sort_keys=True, default=str)
        return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"

    def load_in_transformers(self, dtype: torch.dtype, seed: int = 0) -> Any:
        return copy_to_train(self.inner, dtype)

    def without_adapters(self) -> "HeldSource":
        """For DPO's reference."""
        twin = copy.deepcopy(self.model)
        twin.base_model.disable_adapter_layers()
        return HeldSource(self.settings.model_copy(update={"backend": "transformers"}), twin, self.tokenizer)

    def take(self, checkpoint: Trained) -> None:
        """Puts a checkpoint's weights into the model. Its tensors are looked up anew, as `model.to` replaces them."""
        if self.adapters:
            names = {self.adapters.peft_name(name): name for name in checkpoint.weights}
            self._adapter_weights().take(names, checkpoint)
        elif self.family:
            self._base_weights().take({name: name for name in checkpoint.weights}, checkpoint)
        else:
            take_parameters(self.inner, checkpoint)


@torch.no_grad()
def take_parameters(model: nn.Module, checkpoint: Trained) -> None:
    for name in checkpoint.weights:
        model.get_parameter(name).copy_(checkpoint.weight(name))
