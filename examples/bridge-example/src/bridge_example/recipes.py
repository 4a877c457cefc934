"""The first line of a recipe's docstring is what `bridge recipes` shows."""

from bridge.training.config import ConfigContainer, OptimizerConfig, TrainConfig
from bridge.training.recipes import load_config


def phi3_lora() -> ConfigContainer:
    """Fine-tune Phi-3 on chats with LoRA."""
    return load_config("sft", {"model.source": "microsoft/Phi-3-mini-4k-instruct", "lora.rank": 16})


def sentiment() -> ConfigContainer:
    """Tell good reviews from bad ones."""
    return ConfigContainer(
        task="sentiment", train=TrainConfig(steps=20, batch_size=8), optimizer=OptimizerConfig(lr=0.1)
    )
