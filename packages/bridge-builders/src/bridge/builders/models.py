"""transformers models, and users' own registered ones."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_model, save_model
from torch import nn
from transformers.models.auto import modeling_auto

from bridge.builders.configs import ModelParams, PeftParams
from bridge.builders.errors import OumiConfigError, UnsupportedError, UnusableModelError, require_package
from bridge.builders.families import is_image_text_llm
from bridge.builders.processing import loading, located
from bridge.builders.registry import REGISTRY, RegistryType
from bridge.errors import did_you_mean
from bridge.training.versioned import require_format

CUSTOM_FORMAT = 1
DRAWN = "_bridge_weights_were_drawn"
"""Marks a model with random weights, which differ between ranks and between runs of one script."""
_RECIPE = "_bridge_custom_recipe"
_DROPOUT = re.compile("dropout|pdrop|layerdrop")


def apply_model_kwargs(config: Any, params: ModelParams) -> Any:
    """Overrides the values of a transformers config, in place."""
    _override(config, params.model_kwargs, "model.model_kwargs")
    kind = params.attn_implementation
    if kind:
        if "/" in kind and not params.trust_remote_code:
            raise OumiConfigError(f"model.attn_implementation={kind} downloads code. Set model.trust_remote_code.")
        config._attn_implementation = kind
    return config


def _override(config: Any, values: dict[str, Any], place: str) -> None:
    for key, value in values.items():
        if key == "disable_dropout":
            for part in [config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))]:
                rates = [name for name, rate in vars(part).items() if _DROPOUT.search(name) and isinstance(rate, float)]
                part.update(dict.fromkeys(rates if value else (), 0.0))
        elif key.startswith("_") or not hasattr(config, key):
            known = [name for name in vars(config) if not name.startswith("_")]
            raise OumiConfigError(f"{place}: a {config.model_type} config has no {key}. {did_you_mean(key, known)}")
        elif key in config.sub_configs and isinstance(value, dict):
            _override(getattr(config, key), value, f"{place}.{key}")
        else:
            with loading("config", place, may_be_on_hub=False):
                setattr(config, key, value)
    if "num_hidden_layers" in values and "layer_types" in vars(config) and "layer_types" not in values:
        config.layer_types = config.layer_types and config.layer_types[: config.num_hidden_layers]


def _member(root: Any, path: str) -> nn.Module | nn.Parameter | None:
    for name in path.split("."):
        root = getattr(root, name, None)
    return root if isinstance(root, nn.Module | nn.Parameter) else None


def freeze(model: nn.Module, paths: Iterable[str]) -> None:
    """A path starts at the model or, since transformers 5 moved vision towers there, at its `model`."""
    for path in paths:
        found = [member for member in (_member(model, path), _member(model, f"model.{path}")) if member is not None]
        if not found:
            names = {name.removeprefix("model.") for name, _ in model.named_modules() if name}
            depth = min(path.count("."), max((name.count(".") for name in names), default=0))
            advice = did_you_mean(path, (name for name in names if name.count(".") == depth))
            raise OumiConfigError(f"model.freeze_layers: {path} is in neither the model nor its .model. {advice}")
        found[0].requires_grad_(False)


def saved_custom_model(name: str) -> dict[str, Any] | None:
    """The description in a folder that `save_custom_model` wrote."""
    try:
        stored = json.loads(Path(located(name), "config.json").read_bytes())
    except (OSError, ValueError):
        return None
    return stored if isinstance(stored, dict) and "init_kwargs" in stored else None


def is_custom_model(name: str) -> bool:
    return REGISTRY.contains(name, RegistryType.MODEL) or saved_custom_model(name) is not None


def save_custom_model(model: nn.Module, folder: Path) -> None:
    name, arguments = getattr(model, _RECIPE, (type(model).__name__, {}))
    save_model(model, str(folder / "model.safetensors"))
    described: dict[str, Any] = {"format": CUSTOM_FORMAT, "model_type": name, "init_kwargs": arguments}
    (folder / "config.json").write_text(json.dumps(described, indent=2, default=str))


def _custom_model(params: ModelParams, peft_params: PeftParams | None, arguments: dict[str, Any]) -> nn.Module:
    name = params.model_name
    stored = saved_custom_model(params.model_name)
    if params.adapter_model or (peft_params and peft_params.q_lora):
        raise UnsupportedError(f"{name} is a custom model, which takes neither model.adapter_model nor peft.q_lora.")
    if stored is None and params.load_pretrained_weights:
        raise UnusableModelError(
            f"{name} is a registered class and has no weights. Set model.load_pretrained_weights=false, "
            "or give the folder that it was saved to as model.model_name."
        )
    if stored:
        require_format(name, stored.get("format", CUSTOM_FORMAT), CUSTOM_FORMAT, UnusableModelError)
    kind = str(stored.get("model_type")) if stored else name
    if not REGISTRY.contains(kind, RegistryType.MODEL):
        raise UnusableModelError(f"{name} holds a custom model of the class {kind}. Register that class first.")
    with loading("model", name, may_be_on_hub=False):
        arguments = (stored["init_kwargs"] if stored else {}) | params.model_kwargs | arguments
        model: nn.Module = REGISTRY[kind, RegistryType.MODEL](**arguments)
        if params.load_pretrained_weights:
            load_model(model, Path(located(name), "model.safetensors"))
    setattr(model, _RECIPE, (kind, arguments))
    return model.to(params.torch_dtype) if params.torch_dtype else model


def _quantisation(params: PeftParams) -> Any:
    require_package("bitsandbytes", "bitsandbytes", "peft.q_lora", "train plain LoRA with q_lora: false")
    return transformers.BitsAndBytesConfig(
        load_in_4bit=params.q_lora_bits == 4,
        load_in_8bit=params.q_lora_bits == 8,
        bnb_4bit_quant_type=params.bnb_4bit_quant_type,
        bnb_4bit_compute_dtype=params.bnb_4bit_compute_dtype,
        bnb_4bit_quant_storage=params.bnb_4bit_quant_storage,
        bnb_4bit_use_double_quant=params.use_bnb_nested_quant,
        llm_int8_skip_modules=params.llm_int8_skip_modules,
    )


def _device_map(params: ModelParams) -> str | None:
    if params.device_map != "auto":
        return params.device_map
    if not torch.cuda.is_available():
        return None
    return f"cuda:{os.environ['LOCAL_RANK']}" if "LOCAL_RANK" in os.environ else "auto"


def _transformers_model(params: ModelParams, peft_params: PeftParams | None, options: dict[str, Any]) -> Any:
    name = located(params.model_name)
    trust = params.trust_remote_code
    if peft_params and peft_params.q_lora:
        options = {"quantization_config": _quantisation(peft_params), **options}
    with loading("model", name):
        config = transformers.AutoConfig.from_pretrained(name, revision=params.model_revision, trust_remote_code=trust)
        apply_model_kwargs(config, params)
        config.get_text_config().use_cache = False
        takes_images = is_image_text_llm(params) and (
            config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        )
        kind: Any = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
        options = {"trust_remote_code": trust, "attn_implementation": params.attn_implementation, **options}
        if not params.load_pretrained_weights:
            if options.pop("quantization_config", None):
                raise OumiConfigError("peft.q_lora quantises stored weights. Set model.load_pretrained_weights=true.")
            return kind.from_config(config, **{"dtype": params.torch_dtype or config.dtype} | options)
        stored = {"revision": params.model_revision, "device_map": _device_map(params)}
        return kind.from_pretrained(name, config=config, **{"dtype": params.torch_dtype or "auto"} | stored | options)


def build_model(model_params: ModelParams, peft_params: PeftParams | None = None, **kwargs: Any) -> nn.Module:
    """A transformers model or a registered one. `kwargs` go to its loader. `build_peft_model` adds new LoRA layers."""
    model_params.finalize_and_validate()
    if model_params.enable_liger_kernel:
        require_package("liger_kernel", "liger-kernel", "model.enable_liger_kernel", "turn that off")
    build = _custom_model if is_custom_model(model_params.model_name) else _transformers_model
    model = build(model_params, peft_params, kwargs)
    setattr(model, DRAWN, not model_params.load_pretrained_weights)
    if model_params.enable_liger_kernel:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model)
    adapter = model_params.adapter_model
    if adapter:
        import peft

        with loading("adapter", adapter):
            model = peft.PeftModel.from_pretrained(model, located(adapter), is_trainable=True)
    freeze(model, model_params.freeze_layers)
    return torch.compile(model) if model_params.compile else model  # type: ignore[return-value]
