"""Qwen's omni models hold a thinker, which writes text and is trained, and further models that speak."""

import re
from typing import Any

import transformers

SPEAKERS_FILE = "spk_dict.pt"
"""transformers needs it to load the whole model. An export copies it, and Bridge never opens it."""
_SPEAKING = r"^(talker|token2wav|code2wav)\."


class ThinkerClass:
    """Stands in for an auto class: takes the whole model's config and files, and gives its thinker."""

    @staticmethod
    def from_config(config: Any, **options: Any) -> Any:
        model = transformers.AutoModelForImageTextToText.from_config(config.thinker_config, **options)
        model._keys_to_ignore_on_load_unexpected = [_SPEAKING]  # an export passes such tensors on
        return model

    @staticmethod
    def from_pretrained(name: str, *, config: Any, **options: Any) -> Any:
        thinker = config.thinker_config
        kind: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(thinker)]
        model, report = kind.from_pretrained(name, config=thinker, **options)
        report["unexpected_keys"] = [key for key in report["unexpected_keys"] if not re.match(_SPEAKING, key)]
        return model, report
