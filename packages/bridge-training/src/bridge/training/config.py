"""A run's settings. `docs/configuration.md` is generated from the fields and their docstrings."""

import importlib.util
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from bridge.data.config import DataConfig
from bridge.errors import ConfigError
from bridge.settings import Location, Section
from bridge.training.model_config import MAX_GROUP_SIZE as MAX_GROUP_SIZE
from bridge.training.model_config import MAX_LORA_RANK as MAX_LORA_RANK
from bridge.training.model_config import LoraConfig as LoraConfig
from bridge.training.model_config import ModelConfig as ModelConfig
from bridge.training.model_config import OptimizerConfig as OptimizerConfig
from bridge.training.model_config import ParallelConfig as ParallelConfig
from bridge.training.model_config import Precision as Precision
from bridge.training.model_config import Switch as Switch
from bridge.training.objective_config import DistillConfig, EvalConfig, GrpoConfig, KtoConfig, Names, ObjectiveName
from bridge.training.objective_config import DpoConfig as DpoConfig
from bridge.yaml_values import to_yaml

MAX_BATCH_SIZE = 1 << 20
MAX_STEPS = 10**12
MAX_EPOCHS = 10**6


class TrainConfig(Section):
    steps: PositiveInt | None = Field(default=None, le=MAX_STEPS)
    """The length of the run, wrapping over epochs; overriding this or `epochs` unsets the other."""
    epochs: PositiveFloat | None = Field(default=None, le=MAX_EPOCHS)
    """The length in passes over the data, rounded up to whole steps; one, if neither this nor `steps` is set."""
    seed: NonNegativeInt = 0
    """For shuffling, new weights and dropout."""
    batch_size: int = Field(default=16, ge=1, le=MAX_BATCH_SIZE)
    """Rows per optimizer step over all ranks, up to 1,048,576."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens per forward pass (a longer row gets one to itself); unset, 2048 on CPUs and 8192 on GPUs."""
    cache_tokens: PositiveInt | None = None
    """Tokens of prompts and replies that a rank holds while it generates; unset, eight times `micro_batch_tokens`."""
    loss: str | None = None
    """`module:function` that gives each token's loss from logits and labels, in place of cross entropy."""
    validate_every: PositiveInt | None = 100
    """Steps between validations, which also come before the first step and after the last; `null` for none."""
    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a gain in `checkpoint.best`, or else in the loss or reward."""
    preview: list[str] = Field(default_factory=list)
    """Prompts to sample: text before and after training, pictures while it goes on."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set train.steps or train.epochs, not both")
        return self


class EmaConfig(Section):
    decay: float | None = Field(default=None, gt=0, lt=1)
    """Keep a moving average of the trained weights, which `export` and `generate` use unless given `--no-ema`."""
    warmup: bool = False
    """Limit the decay to step / (step + 9), so that a short run forgets its starting weights."""


class CheckpointConfig(Section):
    every: PositiveInt | None = 100
    """Steps between saves, or `null`; the last step is always saved."""
    every_minutes: PositiveFloat | None = None
    """Also save once this many minutes have passed since the last save."""
    keep: PositiveInt | None = 2
    """How many of the latest to keep; `null` keeps all."""
    best: str | None = Field(default=None, min_length=1)
    """A validation metric, such as `val_loss`; its best step is saved, and kept beside the latest."""
    lower_is_better: bool | None = None
    """For that metric; unset, true if its name has the word loss, perplexity, error, wer, cer, mse, mae or rmse."""
    background: bool = False
    """Write during the next step's forward and backward passes."""


class LoggingConfig(Section):
    tensorboard: bool = True
    """Write every metric to `tensorboard/` in the run."""
    wandb_project: str | None = None
    """Setting it turns W&B on; needs the `wandb` extra."""
    wandb_name: str | None = None
    """Unset, the run folder's name."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak, for showing MFU; known for common GPUs in bf16."""
    trace_steps: list[PositiveInt] = Field(default_factory=list)
    """Steps to profile, such as `[5, 6]`; each rank writes a trace for Perfetto to `traces/` in the run."""


def transformer_engine_features() -> str | None:
    """The folder of Transformer Engine's inspection features, where that is installed."""
    spec = importlib.util.find_spec("transformer_engine")
    folder = Path(spec.origin).parent / "debug" / "features" if spec and spec.origin else None
    return str(folder) if folder and folder.is_dir() else None


class TensorInspectConfig(Section):
    """Needs the package bridge-inspect."""

    enabled: bool = False
    """Log statistics of layers; needs the package bridge-inspect."""
    features: dict[str, Any] | Location | None = None
    """An nvdlfw-inspect config, as a YAML file or a mapping; unset, every layer every 25 steps."""
    feature_dirs: list[Location] | None = None
    """Folders of your own features."""
    log_dir: Location | None = None
    """Where the statistics go; unset, `inspect` in the run."""
    init_training_step: NonNegativeInt = 0
    """The steps already done, in a loop of your own."""
    allow_custom_feature_dirs: bool = False
    """Needed for those, since their code runs."""

    def finalize(self) -> None:
        """Fills in Transformer Engine's features, and refuses other folders of code unless they are allowed."""
        engine = transformer_engine_features() if self.enabled else None
        if self.enabled and not self.allow_custom_feature_dirs and set(self.feature_dirs or ()) - {engine}:
            raise ConfigError(
                "tensor_inspect.feature_dirs runs every Python file in those folders. "
                "If you trust them, set tensor_inspect.allow_custom_feature_dirs=true."
            )
        if engine and not self.feature_dirs:
            self.feature_dirs = [engine]


class ConfigContainer(Section):
    """A task with settings of its own offers a subclass, under its name in the entry point group `bridge.configs`."""

    path_keys: ClassVar[tuple[str, ...]] = ("model.source", "lora.adapter", "tensor_inspect.log_dir")
    """What exports and reports read. A run folder records these as absolute paths."""
    code_keys: ClassVar[tuple[str, ...]] = ("callbacks", "train.loss", "eval.metrics", "grpo.rewards")
    """What may name a function of the user's. These are never imported from a run folder's config."""
    can_add_tokens: ClassVar[bool] = True

    task: str = "language"
    """The kind of training; a recipe sets it, and it decides which further keys exist."""
    output: Location | None = None
    """The run folder."""
    objective: ObjectiveName | None = None
    """What a model that writes text learns from; unset, `sft`, or `dpo` for that task."""
    callbacks: Names = Field(default_factory=list)
    """Your own callbacks as `module:name`, each a class or a function that returns one. Every rank makes them."""
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    lora: LoraConfig = Field(default_factory=LoraConfig)
    dpo: DpoConfig = Field(default_factory=DpoConfig)
    kto: KtoConfig = Field(default_factory=KtoConfig)
    grpo: GrpoConfig = Field(default_factory=GrpoConfig)
    distill: DistillConfig = Field(default_factory=DistillConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    ema: EmaConfig = Field(default_factory=EmaConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    logging: LoggingConfig = Field(default_factory=LoggingConfig)
    tensor_inspect: TensorInspectConfig = Field(default_factory=TensorInspectConfig)

    @model_validator(mode="after")
    def _tokens_can_be_added(self) -> Self:
        if self.model.add_tokens and not self.can_add_tokens:
            raise ValueError(f"model.add_tokens is for the text recipes, and task={self.task} cannot grow its model")
        return self

    @property
    def validates(self) -> bool:
        return bool(self.train.validate_every and (self.data.validation or self.data.validation_share))

    def to_yaml(self) -> str:
        return to_yaml(self.model_dump(mode="json"))
