"""What an Oumi config says about lengths and masks, in the keys of Bridge's `data` section."""

from typing import Any

from bridge.builders.configs import (
    DatasetParams,
    DatasetSplitParams,
    TrainerType,
    TrainingConfig,
    TrainingParams,
    TrainTarget,
)
from bridge.builders.configs.data import COMPLETIONS_COLLATOR
from bridge.builders.data.opening import count_option
from bridge.builders.errors import OumiConfigError

TRL_MAX_LENGTH = 1024
TRL_TRAINERS = (
    TrainerType.TRL_SFT,
    TrainerType.TRL_DPO,
    TrainerType.TRL_KTO,
    TrainerType.TRL_GKD,
    TrainerType.TRL_GOLD,
)
"""Those that cut rows at `TRL_MAX_LENGTH`."""
NO_LIMIT = 1 << 24
MARKER_OPTIONS = ("response_template", "end_of_turn_template", "instruction_template")


def length_given(training: TrainingParams) -> int | None:
    return training.trainer_kwargs.get("max_length") or training.trainer_kwargs.get("max_seq_length")


def masking_asked(training: TrainingParams) -> str | None:
    """The value of `data.loss_on` that a trainer's own arguments call for."""
    objective = training.trainer_type.objective
    if objective in ("kto", "distill"):
        return "last"
    if objective != "sft" or training.trainer_kwargs.get("assistant_only_loss"):
        return "assistant"
    return "last" if training.trainer_kwargs.get("completion_only_loss") else None


def trains_last_turn(options: dict[str, Any]) -> bool:
    """For the options of the completions collator."""
    if options.get("train_target"):
        if str(options["train_target"]).lower() not in TrainTarget:
            raise OumiConfigError(
                f"train_target is {options['train_target']!r}. Choose from: {', '.join(TrainTarget)}."
            )
        return TrainTarget(options["train_target"]) == TrainTarget.FINAL_ASSISTANT_TURN
    return [name for name in MARKER_OPTIONS if options.get(name)] == ["response_template"]


def collator_options(split: DatasetSplitParams) -> dict[str, Any]:
    return ({"train_target": split.train_target} if split.train_target else {}) | split.collator_kwargs


def _loss_on(config: TrainingConfig) -> str:
    split = config.data.train
    options = collator_options(split)
    if split.collator_name == COMPLETIONS_COLLATOR or options.get("train_on_completions_only"):
        return "last" if trains_last_turn(options) else "assistant"
    return masking_asked(config.training) or "all"


def block_lengths(datasets: list[DatasetParams]) -> list[int]:
    lengths = (count_option(params, "seq_length", 2) for params in datasets)
    return [length for length in lengths if length]


def data_settings(config: TrainingConfig) -> dict[str, Any]:
    data = config.data
    training = config.training
    datasets = [*data.train.datasets, *data.validation.datasets, *data.test.datasets]
    given = [length_given(training) or config.model.model_max_length, data.train.collator_kwargs.get("max_length")]
    blocks = block_lengths(datasets)
    is_limited = data.train.pack or training.trainer_kwargs.get("packing") or training.trainer_type in TRL_TRAINERS
    default = max(blocks, default=TRL_MAX_LENGTH if is_limited else NO_LIMIT)
    return {
        "max_length": min(filter(None, given), default=default),
        "overlong": "truncate",
        "loss_on": _loss_on(config),
        "template_options": config.model.chat_template_kwargs or {},
        "max_bad_rows": sum(count_option(params, "max_bad_rows", 0) or 0 for params in datasets),
    }
