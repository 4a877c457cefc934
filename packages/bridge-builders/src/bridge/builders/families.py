"""What Oumi assumes about a model from its `model_type`."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from bridge.builders.configs import ModelParams
from bridge.builders.registry import REGISTRY, RegistryType


@dataclass(frozen=True)
class FamilyDefaults:
    sees_images: bool = False
    chat_template: str | None = None
    """Used even where the tokenizer has one of its own."""
    fallback_template: str = "default"
    pad_token: str | None = None
    padding_side: str | None = None


def _vision(chat_template: str | None = None) -> FamilyDefaults:
    return FamilyDefaults(sees_images=True, chat_template=chat_template, padding_side="right")


_BY_MODEL_TYPE = {
    "gpt2": FamilyDefaults(fallback_template="gpt2", pad_token="<|endoftext|>"),
    "llama": FamilyDefaults(pad_token="<|finetune_right_pad_id|>"),  # only Llama 3.1 and later have it
    "llava": _vision("llava"),
    "mllama": _vision("llama3-instruct"),
    "qwen2_vl": _vision("qwen2-vl-instruct"),
    "qwen2_5_vl": _vision("qwen2-vl-instruct"),
    "qwen3_vl": _vision("qwen3-vl-instruct"),
    "qwen3_vl_moe": _vision("qwen3-vl-instruct"),
    "phi3_v": _vision("phi3-instruct"),
    "internvl": _vision("internvl3"),
    "molmo": _vision("molmo"),
    **dict.fromkeys(("idefics", "idefics2", "idefics3", "smolvlm", "llava_next", "llava_onevision"), _vision()),
    **dict.fromkeys(("blip", "blip-2", "instructblip", "paligemma", "chameleon", "vipllava"), _vision()),
    **dict.fromkeys(("phi4mm", "phi4_multimodal"), _vision()),
}


def defaults_of(name: str, revision: str | None = None) -> FamilyDefaults:
    """Reads `config.json` as plain values, so no code runs. A model that cannot be found has no defaults."""
    if not name or REGISTRY.contains(name, RegistryType.MODEL):
        return FamilyDefaults()
    try:
        stored, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
    except (OSError, ValueError, TypeError):
        return FamilyDefaults()
    return _BY_MODEL_TYPE.get(str(stored.get("model_type")), FamilyDefaults())


def is_image_text_llm(model_params: ModelParams) -> bool:
    """Whether the model is of a known vision-language type, and not loaded with `text_only`."""
    return not model_params.text_only and defaults_of(model_params.model_name, model_params.model_revision).sees_images
