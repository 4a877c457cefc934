"""Oumi's builder functions, on Bridge. Each loads on first use, so that reading a config imports no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bridge.builders.adapters import build_peft_model
    from bridge.builders.callbacks import build_training_callbacks
    from bridge.builders.collators import build_collator_from_config, build_data_collator
    from bridge.builders.data.building import build_dataset, build_dataset_from_params, build_dataset_mixture
    from bridge.builders.families import is_image_text_llm
    from bridge.builders.models import build_model
    from bridge.builders.optimizers import build_optimizer
    from bridge.builders.processing import build_processor, build_tokenizer
    from bridge.builders.registry import build_metrics_function
    from bridge.builders.rewards import build_reward_functions
    from bridge.builders.templates import build_chat_template
    from bridge.builders.trainer import build_trainer

__all__ = [
    "build_chat_template",
    "build_collator_from_config",
    "build_data_collator",
    "build_dataset",
    "build_dataset_from_params",
    "build_dataset_mixture",
    "build_metrics_function",
    "build_model",
    "build_optimizer",
    "build_peft_model",
    "build_processor",
    "build_reward_functions",
    "build_tokenizer",
    "build_trainer",
    "build_training_callbacks",
    "is_image_text_llm",
]

_MODULES = {
    "build_chat_template": "templates",
    "build_collator_from_config": "collators",
    "build_data_collator": "collators",
    "build_dataset": "data.building",
    "build_dataset_from_params": "data.building",
    "build_dataset_mixture": "data.building",
    "build_metrics_function": "registry",
    "build_model": "models",
    "build_optimizer": "optimizers",
    "build_peft_model": "adapters",
    "build_processor": "processing",
    "build_reward_functions": "rewards",
    "build_tokenizer": "processing",
    "build_trainer": "trainer",
    "build_training_callbacks": "callbacks",
    "is_image_text_llm": "families",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
