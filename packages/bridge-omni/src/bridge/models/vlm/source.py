"""An image-text model and its processor."""

from functools import cached_property
from typing import Any

import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from bridge.errors import ConfigError, ModelError, did_you_mean
from bridge.models.language.as_is.spec import parts_of
from bridge.models.language.source import ModelSource
from bridge.models.vlm.config import VlmModelConfig
from bridge.models.vlm.processors import option_names, require_known_options
from bridge.models.vlm.recognising import NEMOTRON_OMNI


class ImageTextSource(ModelSource):
    auto_class = "AutoModelForImageTextToText"
    settings: VlmModelConfig

    @cached_property
    def family(self) -> None:
        """The transformers model itself is trained."""

    @cached_property
    def config(self) -> Any:
        config = super().config
        kind, is_stock = config.model_type, type(config).__module__.startswith("transformers.")
        if kind == NEMOTRON_OMNI:
            raise ModelError(f"{self.name} is a Nemotron Omni model. Use the omni recipe.")
        if (is_stock and kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES) or config.is_encoder_decoder:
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
        with self._loading("processor"):
            processor = transformers.AutoProcessor.from_pretrained(self.name, **self._options, **options)
        if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
            raise ModelError(f"{self.name} has no processor for images. Save the model's processor beside it.")
        known = option_names(processor.image_processor) | option_names(getattr(processor, "video_processor", None))
        require_known_options(options, known | processor.to_dict().keys())
        return processor

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.processor.tokenizer
        tokenizer.chat_template = self.processor.chat_template or tokenizer.chat_template
        return tokenizer


def find_modules(model: Any, names: list[str]) -> list[nn.Module]:
    """By role, or by path from the model or from its base."""
    known = {name: [module] for root in (model.base_model, model) for name, module in root.named_modules() if name}
    parts = parts_of(model)
    known |= parts if len(parts) > 1 else {}
    if unknown := [name for name in names if name not in known]:
        nearby = [name for name in known if "." not in name]
        raise ConfigError(f"model.freeze: the model has no part {unknown[0]}. {did_you_mean(unknown[0], nearby)}")
    return [module for name in names for module in known[name]]
