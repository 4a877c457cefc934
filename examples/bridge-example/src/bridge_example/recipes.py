"""The first line of a recipe's docstring is what `bridge recipes` shows."""

from bridge.training.config import ConfigContainer
from bridge.training.recipes import load_config


def phi3_lora() -> ConfigContainer:
    """Fine-tune Phi-3 on chats with LoRA."""
    return load_config("sft", {"model.source": "microsoft/Phi-3-mini-4k-instruct", "lora.rank": 16})


def sentiment() -> ConfigContainer:
    """Tell good reviews from bad ones."""
    settings = {"task": "sentiment", "train": {"steps": 20, "batch_size": 8}, "optimizer": {"lr": 0.1}}
    return ConfigContainer.model_validate(settings)
