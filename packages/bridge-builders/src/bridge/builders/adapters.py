"""LoRA through PEFT."""

import re
from typing import Any

import peft

from bridge.builders.configs import LoraWeightInitialization, PeftParams
from bridge.builders.errors import OumiConfigError
from bridge.errors import did_you_mean

_INITIALISATIONS = {LoraWeightInitialization.DEFAULT: True, LoraWeightInitialization.RANDOM: False}


def _exclusions(patterns: list[str] | None) -> str | None:
    """PEFT takes one expression for a module's whole name. Each of these may also match its end alone."""
    for pattern in patterns or ():
        try:
            re.compile(pattern)
        except re.error as error:
            raise OumiConfigError(f"peft.lora_exclude_modules: {pattern} is no regular expression ({error}).") from None
    return rf"(.*\.)?({'|'.join(patterns)})" if patterns else None


def changes_the_base(init_lora_weights: object) -> bool:
    """Such adapters start as a part of the base weights, which PEFT takes out of those."""
    return str(init_lora_weights).lower().startswith(("pissa", "olora", "corda", "loftq"))


def lora_config(params: PeftParams) -> peft.LoraConfig:
    targets = params.lora_target_modules
    start = params.lora_init_weights
    options: dict[str, Any] = {
        "r": params.lora_r,
        "lora_alpha": params.lora_alpha,
        "lora_dropout": params.lora_dropout,
        "target_modules": "all-linear" if targets == ["all-linear"] else targets,
        "exclude_modules": _exclusions(params.lora_exclude_modules),
        "target_parameters": params.lora_target_parameters,
        "modules_to_save": params.lora_modules_to_save,
        "bias": params.lora_bias,
        "init_lora_weights": _INITIALISATIONS.get(start, start.value),
    }
    task_types = peft.TaskType.__members__
    if params.lora_task_type not in task_types:
        advice = did_you_mean(params.lora_task_type, task_types)
        raise OumiConfigError(f"peft.lora_task_type is {params.lora_task_type!r}. {advice}")
    return peft.LoraConfig(task_type=task_types[params.lora_task_type], **options)


def build_peft_model(base_model: Any, use_gradient_checkpointing: bool, peft_params: PeftParams) -> Any:
    """`base_model`, frozen, with LoRA layers added in place. The flag matters only with `q_lora`."""
    if peft_params.q_lora:
        base_model = peft.prepare_model_for_kbit_training(base_model, use_gradient_checkpointing)
    config = lora_config(peft_params)
    can_generate = hasattr(base_model, "prepare_inputs_for_generation")
    if config.task_type == peft.TaskType.CAUSAL_LM and not can_generate:  # PEFT's wrapper for causal models needs that
        config.task_type = None
    return peft.get_peft_model(base_model, config)
