"""LoRA in the file that diffusers' `load_lora_weights` reads."""

import json
import math
import re
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from bridge.assembly.adapters import AdapterPlan, peft_name, plan_adapters
from bridge.assembly.exporting import Trained, adapted_layers
from bridge.errors import ConfigError, ModelError
from bridge.nn.pieces import MAGNITUDE, A, B
from bridge.nn.weights import METADATA, Renamed, StoredWeights
from bridge.settings import user_path
from bridge.training.config import LoraConfig

LORA_FILE = "pytorch_lora_weights.safetensors"
_PREFIX, _SETTINGS_KEY = "transformer.", "lora_adapter_metadata"


def _stored_plan(config: LoraConfig, path: Path) -> AdapterPlan:
    stored = StoredWeights(str(path), [path])
    ranks = {shape[0] for name, shape in stored.shapes.items() if name.endswith(A) and shape}
    if len(ranks) != 1 or not all(name.startswith(_PREFIX) for name in stored.shapes):
        raise ModelError(
            f"lora.adapter: {path} should adapt the transformer alone, at one rank, under diffusers' names."
        )
    (rank,), is_dora = ranks, any(name.endswith(MAGNITUDE) for name in stored.shapes)
    try:
        with safe_open(path, "pt") as file:
            settings = json.loads((file.metadata() or {}).get(_SETTINGS_KEY, "{}"))
        alpha = float(settings.get(f"{_PREFIX}lora_alpha", rank))
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"lora.adapter: the settings in {path} are damaged ({error}).") from None
    if settings.get(f"{_PREFIX}alpha_pattern"):
        raise ModelError(f"lora.adapter: {path} uses alpha_pattern, which Bridge does not implement.")
    if is_dora and config.dropout:
        raise ConfigError(f"lora.dropout is not supported with DoRA, which {path} uses.")
    alpha *= math.sqrt(rank) if settings.get(f"{_PREFIX}use_rslora") else 1
    under_peft_names = Renamed(stored, lambda name: [peft_name(name.removeprefix(_PREFIX))])
    return AdapterPlan(rank, alpha, config.dropout, is_dora, targets=None, stored=under_peft_names)


def plan_lora(config: LoraConfig) -> AdapterPlan | None:
    if config.adapter is None:
        return plan_adapters(config)
    path = user_path(config.adapter)
    return _stored_plan(config, path / LORA_FILE if path.is_dir() else path)


def export_lora(checkpoint: Trained, plan: AdapterPlan, folder: Path) -> None:
    """The scale is folded into B, so that readers which ignore the file's settings get it right too."""
    names = sorted(checkpoint.weights)
    tensors = {_PREFIX + name: checkpoint.weight(name) * (plan.scale if name.endswith(B) else 1) for name in names}
    # A pattern, since PEFT would take FLUX's top-level `proj_out` for the end of other layers' names too.
    pattern = "|".join(map(re.escape, adapted_layers(checkpoint)))
    settings = {"r": plan.rank, "lora_alpha": plan.rank, "use_dora": plan.dora, "target_modules": pattern}
    described = json.dumps({_PREFIX + key: value for key, value in settings.items()})
    save_file(tensors, folder / LORA_FILE, METADATA | {_SETTINGS_KEY: described})
