"""A model family is a translation of its config and a table of its weight names.

Packages offer families under the entry point group `bridge.families`, named by `model_type`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bridge.errors import ModelError
from bridge.models.language.architecture import Architecture, Rope
from bridge.training import plugins

GROUP = "bridge.families"
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Family:
    """Maps one transformers `model_type` onto Megatron's layers."""

    architecture: Callable[[Any], Architecture]
    """Translates the transformers config."""
    names: Mapping[str, str | tuple[str, ...]]
    """For each Megatron module or parameter, its name in the source, or the names of those that are fused in it.

    Names within a layer are relative to it, and `{expert}` stands for an expert's number.
    """
    layers: str = "model.layers"
    """The source's prefix for layers."""
    loaded_prefix: tuple[str, str] = ("", "")
    """A stored prefix that transformers renames on loading, and to what. PEFT uses the new one."""
    fp32_suffixes: tuple[str, ...] = ()
    """Weights that stay in fp32 in a bf16 export."""
    draft_prefix: str | None = None
    """The prefix of the multi-token-prediction layers, with which a server drafts tokens."""

    def has_draft_layers(self, config: Any) -> bool:
        """Whether the model has such layers. They are not trained, and an export copies them from the source."""
        return bool(self.draft_prefix and getattr(config, "num_nextn_predict_layers", 0))


def find_family(model_type: str) -> Family | None:
    """The family that an installed package offers for a `model_type`, if any does."""
    installed = plugins.installed(GROUP)
    return installed[model_type].load() if model_type in installed.names else None


def require(config: Any, key: str, *supported: object) -> None:
    """Refuses a config whose `key` is none of the `supported` values, as it would train as a different model."""
    value = getattr(config, key, supported[0])
    if value not in supported:
        raise unsupported(config, key, value)


def unsupported(config: Any, key: str, value: object) -> ModelError:
    """The error for a config value that a family does not implement."""
    return ModelError(
        f"{config.name_or_path} has {key}={value!r}, which the Megatron {config.model_type} model does not implement. "
        "model.backend=transformers trains it as it is."
    )


def rope_of(config: Any, head_size: int) -> Rope:
    """The rotary embedding of a transformers config. Refuses one that is partial or changes with the length."""
    parameters = config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind not in _STATIC_ROPE:
        raise unsupported(config, "rope_type", kind)
    share = parameters.get("partial_rotary_factor", 1)
    if share != 1:
        raise unsupported(config, "partial_rotary_factor", share)
    if kind == "default":
        exponents = torch.arange(0, head_size, 2).float() / head_size
        return Rope(1.0 / parameters["rope_theta"] ** exponents)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"))
    return Rope(frequencies, magnitude)
