"""A model family is a translation of its config and a table of its weight names.

Packages offer families under the entry point group `bridge.families`, named by `model_type`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bridge.errors import ModelError
from bridge.models.language.architecture import Architecture, Rope

GROUP = "bridge.families"
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Family:
    architecture: Callable[[Any], Architecture]
    """Takes the transformers config."""
    names: Mapping[str, str | tuple[str, ...]]
    """From a Megatron module or parameter to the source's, or to those fused in it.

    Names within a layer are relative to it, and `{expert}` stands for an expert's number.
    """
    layers: str = "model.layers"
    """The source's prefix for layers."""
    loaded_prefix: tuple[str, str] = ("", "")
    """A stored prefix that transformers renames on loading, and to what. PEFT uses the new one."""
    fp32_suffixes: tuple[str, ...] = ()
    """Weights that stay in fp32 in a bf16 export."""
    draft_prefix: str | None = None
    """Of the multi-token-prediction layers, with which a server drafts tokens."""

    def has_draft_layers(self, config: Any) -> bool:
        """They are not trained, and an export copies them from the source."""
        return bool(self.draft_prefix and getattr(config, "num_nextn_predict_layers", 0))


def find_family(model_type: str) -> Family | None:
    installed = entry_points(group=GROUP)
    return installed[model_type].load() if model_type in installed.names else None


def require(config: Any, key: str, *supported: object) -> None:
    """Refuses a variant that would otherwise train as a different model."""
    if (value := getattr(config, key, supported[0])) not in supported:
        raise unsupported(config, key, value)


def unsupported(config: Any, key: str, value: object) -> ModelError:
    return ModelError(
        f"{config.name_or_path} has {key}={value!r}, which the Megatron {config.model_type} model does not implement. "
        "model.backend=transformers trains it as it is."
    )


def rope_of(config: Any, head_size: int) -> Rope:
    parameters = config.rope_parameters
    if (kind := parameters.get("rope_type", "default")) not in _STATIC_ROPE:
        raise unsupported(config, "rope_type", kind)
    if (share := parameters.get("partial_rotary_factor", 1)) != 1:
        raise unsupported(config, "partial_rotary_factor", share)
    if kind == "default":
        return Rope(1.0 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size))
    return Rope(*ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu")))
