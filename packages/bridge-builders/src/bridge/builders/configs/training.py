"""The `training` section."""

import os
from dataclasses import dataclass, field
from enum import auto
from typing import Any

from bridge.builders.configs.base import Choice, Params, check_workers, with_numbers
from bridge.builders.configs.monitoring import ProfilerParams, TelemetryParams
from bridge.builders.configs.objectives import GkdParams, GoldParams, GrpoParams
from bridge.builders.errors import OumiConfigError


class TrainerType(Choice):
    TRL_SFT = auto()
    TRL_DPO = auto()
    TRL_KTO = auto()
    TRL_GRPO = auto()
    TRL_GKD = auto()
    TRL_GOLD = auto()
    HF = auto()
    OUMI = auto()
    VERL_GRPO = auto()

    @property
    def objective(self) -> str:
        """What the trainer learns by, as Bridge's key `objective` names it."""
        return _OBJECTIVES.get(self, "sft")


_OBJECTIVES = {
    TrainerType.TRL_DPO: "dpo",
    TrainerType.TRL_KTO: "kto",
    TrainerType.TRL_GRPO: "grpo",
    TrainerType.VERL_GRPO: "grpo",
    TrainerType.TRL_GKD: "distill",
    TrainerType.TRL_GOLD: "distill",
}


class SchedulerType(Choice):
    LINEAR = auto()
    COSINE = auto()
    COSINE_WITH_RESTARTS = auto()
    COSINE_WITH_MIN_LR = auto()
    CONSTANT = auto()


class MixedPrecisionDtype(Choice):
    NONE = auto()
    FP16 = auto()
    BF16 = auto()


def _strategy(name: str, value: str | bool) -> str:
    strategy = str(value or "no").lower()  # YAML reads a bare `no` as false
    if strategy not in ("no", "steps", "epoch"):
        raise OumiConfigError(f"{name} is {strategy!r}. Choose from: no, steps, epoch.")
    return strategy


@dataclass
class TrainingParams(Params):
    trainer_type: TrainerType = TrainerType.HF
    trainer_kwargs: dict[str, Any] = field(default_factory=dict)
    use_peft: bool = False
    per_device_train_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    num_train_epochs: int | float = 3
    max_steps: int = -1
    seed: int = 42
    data_seed: int = 42
    use_deterministic: bool = False
    enable_gradient_checkpointing: bool = False
    gradient_checkpointing_kwargs: dict[str, Any] = field(default_factory=dict)
    mixed_precision_dtype: MixedPrecisionDtype = MixedPrecisionDtype.NONE
    compile: bool = False
    label_ignore_index: int | None = None

    optimizer: str = "adamw_torch"
    learning_rate: float = 5e-5
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, Any] = field(default_factory=dict)
    warmup_ratio: float | None = None
    warmup_steps: int | None = None
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    sgd_momentum: float = 0.0

    output_dir: str = "output"
    run_name: str | None = None
    save_steps: int = 500
    save_epoch: bool = False
    save_final_model: bool = True
    resume_from_checkpoint: str | None = None
    try_resume_from_last_checkpoint: bool = False
    eval_strategy: str | bool = "no"
    eval_steps: int = 500
    per_device_eval_batch_size: int = 8
    metrics_function: str | None = None
    logging_steps: int = 50
    include_performance_metrics: bool = False
    log_model_summary: bool = False
    enable_tensorboard: bool = True
    enable_wandb: bool = False
    enable_mlflow: bool = False

    dataloader_num_workers: int | str = 0
    dataloader_prefetch_factor: int | None = None
    dataloader_main_process_only: bool | None = None
    empty_device_cache_steps: int | None = None
    ddp_find_unused_parameters: bool | None = None

    # A script may give fields by position, so new ones go at the end.
    dataloader_persistent_workers: bool = False
    nccl_default_timeout_minutes: float | None = None
    full_determinism: bool = False

    reward_functions: list[str] | None = None
    reward_function_kwargs: dict[str, Any] = field(default_factory=dict)
    grpo: GrpoParams = field(default_factory=GrpoParams)
    gkd: GkdParams = field(default_factory=GkdParams)
    gold: GoldParams = field(default_factory=GoldParams)
    verl_config_overrides: dict[str, Any] = field(default_factory=dict)

    log_level: str = "info"
    dep_log_level: str = "warning"
    log_examples: bool = False
    logging_strategy: str | bool = "steps"
    logging_first_step: bool = False
    logging_dir: str | None = None
    include_alternative_mfu_metrics: bool = False
    profiler: ProfilerParams = field(default_factory=ProfilerParams)
    telemetry: TelemetryParams = field(default_factory=TelemetryParams)

    # transformers' callbacks read these three from their `args`. Oumi gives them in `trainer_kwargs`.

    @property
    def load_best_model_at_end(self) -> bool:
        return self.trainer_kwargs.get("load_best_model_at_end", False)

    @load_best_model_at_end.setter
    def load_best_model_at_end(self, value: bool) -> None:
        self.trainer_kwargs["load_best_model_at_end"] = value

    @property
    def metric_for_best_model(self) -> str | None:
        return self.trainer_kwargs.get("metric_for_best_model") or ("loss" if self.load_best_model_at_end else None)

    @metric_for_best_model.setter
    def metric_for_best_model(self, value: str | None) -> None:
        self.trainer_kwargs["metric_for_best_model"] = value

    @property
    def greater_is_better(self) -> bool:
        given = self.trainer_kwargs.get("greater_is_better")
        return not (self.metric_for_best_model or "loss").endswith("loss") if given is None else given

    @greater_is_better.setter
    def greater_is_better(self, value: bool | None) -> None:
        self.trainer_kwargs["greater_is_better"] = value

    def _check(self) -> None:
        self._within(1, names="gradient_accumulation_steps per_device_train_batch_size per_device_eval_batch_size")
        self._within(0, names="max_grad_norm learning_rate weight_decay warmup_steps save_steps eval_steps")
        self._within(0, names="logging_steps empty_device_cache_steps seed data_seed")
        self._within(0, 1, names="warmup_ratio adam_beta1 adam_beta2")
        self.output_dir = os.fspath(self.output_dir or "")
        self.dataloader_num_workers = check_workers("dataloader_num_workers", self.dataloader_num_workers) or 0
        self.trainer_kwargs = with_numbers(self.trainer_kwargs)
        self.lr_scheduler_kwargs = with_numbers(self.lr_scheduler_kwargs)
        self.eval_strategy = _strategy("eval_strategy", self.eval_strategy)
        self.logging_strategy = _strategy("logging_strategy", self.logging_strategy)
        if self.max_steps <= 0 and self.num_train_epochs <= 0:
            raise OumiConfigError("Neither max_steps nor num_train_epochs is positive. Set one of them.")
        if self.warmup_steps and self.warmup_ratio:
            raise OumiConfigError("Set warmup_steps or warmup_ratio, not both.")
