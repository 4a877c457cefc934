"""The `vlm` recipe. Its first line is what `bridge recipes` shows."""

from bridge.models.vlm.config import VlmConfig
from bridge.training.overrides import override

MEDIA_DEFAULTS = {"train.epochs": 1, "data.max_length": 8192}


def vlm() -> VlmConfig:
    """Fine-tune a transformers image-text model with its own processor, with the loss on replies."""
    return override(VlmConfig(), MEDIA_DEFAULTS)
