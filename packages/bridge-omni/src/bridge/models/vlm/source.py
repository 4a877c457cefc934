"""A transformers model that takes images or sound, and its processor."""

from functools import cached_property
from typing import Any

import transformers
from torch import nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from bridge.errors import ConfigError, ModelError, did_you_mean
from bridge.models.language.as_is.parts import PROJECTOR, TOWERS, parts_of
from bridge.models.language.config_files import NEMOTRON_OMNI
from bridge.models.language.source import ModelSource
from bridge.models.vlm.config import VlmModelConfig
from bridge.models.vlm.options import apply_options, shared_options
from bridge.models.vlm.thinker import ThinkerClass


class ImageTextSource(ModelSource):
    """The model, the processor and the tokenizer that a `vlm` run starts from."""

    auto_class = "AutoModelForImageTextToText"
    settings: VlmModelConfig
    applies_every_option = True

    @property
    def has_thinker(self) -> bool:
        """Whether it is one of Qwen's omni models, of which only the thinker is trained."""
        return hasattr(self.config, "thinker_config")

    @property
    def _auto_class(self) -> Any:
        if self.has_thinker:
            return ThinkerClass
        kind = self.config.model_type
        takes_images = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        if kind in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and not takes_images:
            return transformers.AutoModelForMultimodalLM
        return super()._auto_class

    @cached_property
    def family(self) -> None:
        """None, since the transformers model itself is trained, and not a mapping to Megatron's layers."""

    @cached_property
    def config(self) -> Any:
        config = super().config
        kind = config.model_type
        is_stock = type(config).__module__.startswith("transformers.")
        if kind == NEMOTRON_OMNI:
            raise ModelError(f"{self.name} is a Nemotron Omni model. Use the omni recipe.")
        if (is_stock and kind not in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES) or config.is_encoder_decoder:
            raise ModelError(
                f"{self.name} ({kind}) is no image-text chat model. The omni recipe can give a language model eyes."
            )
        if self.settings.backend not in (None, "transformers"):
            raise ConfigError(
                f"model.backend={self.settings.backend}: vlm runs the transformers model. Leave it unset."
            )
        return config

    @cached_property
    def processor(self) -> Any:
        _ = self.config  # for its message about a model of another kind
        options = self.settings.processor_options
        if not self.applies_every_option:
            return self._load_processor(shared_options(options))
        processor = self._load_processor({})
        own = {key: value for key, value in shared_options(options).items() if key in processor.to_dict()}
        if own:  # such as `image_seq_len`
            processor = self._load_processor(own)
        with self._loading("processor with model.processor_options"):
            apply_options(processor, options)
        return processor

    def _load_processor(self, options: dict[str, Any]) -> Any:
        with self._loading("processor"):
            processor = transformers.AutoProcessor.from_pretrained(self.name, **self._options, **options)
        takes_media = hasattr(processor, "image_processor") or hasattr(processor, "feature_extractor")
        if not (takes_media and hasattr(processor, "tokenizer")):
            raise ModelError(f"{self.name} has no processor for images or sound. Save the model's processor beside it.")
        return processor

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.processor.tokenizer
        tokenizer.chat_template = self.processor.chat_template or tokenizer.chat_template
        return tokenizer


class EarlierImageTextSource(ImageTextSource):
    """The source of a run that began when `model.processor_options` were only handed to transformers."""

    applies_every_option = False


def find_modules(model: Any, names: list[str], towers_keep_projectors: bool = False) -> set[nn.Module]:
    """The modules that `model.freeze` names, and all within them.

    A name is a part such as `vision`, or a path from the model or from its base model.
    """

    def within(modules: list[nn.Module]) -> set[nn.Module]:
        return {inner for module in modules for inner in module.modules()}

    known: dict[str, list[nn.Module]] = {}
    for root in (model.base_model, model):
        known |= {path: [module] for path, module in root.named_modules() if path}
    parts = parts_of(model)
    if len(parts) > 1:
        known |= parts
    found: set[nn.Module] = set()
    for name in names:
        is_absent_tower = name in TOWERS and not parts.keys().isdisjoint(TOWERS)  # the default names both
        if name not in known and not is_absent_tower:
            nearby = [name for name in known if "." not in name]
            raise ConfigError(f"model.freeze: the model has no part {name}. {did_you_mean(name, nearby)}")
        modules = within(known.get(name, []))
        if name in TOWERS and not towers_keep_projectors:
            modules -= within(parts.get(PROJECTOR, []))
        found |= modules
    return found
