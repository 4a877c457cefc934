"""A run's settings. `docs/configuration.md` describes every key."""

import importlib.util
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from bridge.data.config import DataConfig
from bridge.errors import ConfigError
from bridge.settings import Location, Section

MAX_BATCH_SIZE = 1 << 20

type Precision = Literal["fp32", "bf16"]
type Switch = Literal["auto"] | bool


class ModelConfig(Section):
    source: Location | None = None
    revision: str | None = None
    init: Literal["source", "random"] = "source"
    layers: PositiveInt | None = None
    precision: Precision | None = None
    compile: Switch = "auto"
    recompute: bool = False
    dropout: bool = True
    backend: Literal["megatron", "te", "transformers"] | None = None
    fp8: Literal["tensorwise", "blockwise", "mxfp8"] | None = None
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _fp8_needs_te(self) -> Self:
        if self.fp8 and self.backend != "te":
            raise ValueError("model.fp8 needs model.backend=te")
        return self


class TrainConfig(Section):
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    seed: NonNegativeInt = 0
    batch_size: int = Field(default=16, ge=1, le=MAX_BATCH_SIZE)
    micro_batch_tokens: PositiveInt | None = None
    validate_every: PositiveInt | None = 100
    preview: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set train.steps or train.epochs, not both")
        return self


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 5e-5
    min_lr: NonNegativeFloat = 0.0
    schedule: Literal["constant", "linear", "cosine", "cosine_restarts", "wsd"] = "constant"
    warmup_steps: NonNegativeInt = 0
    warmup_share: float = Field(default=0.0, ge=0, le=1)
    warmup_from_zero: bool = False
    cycles: PositiveFloat | None = None
    decay_share: float = Field(default=0.2, gt=0, le=1)
    weight_decay: NonNegativeFloat = 0.0
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    clip: NonNegativeFloat | None = 1.0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError("optimizer.min_lr is above optimizer.lr")
        if self.warmup_steps and self.warmup_share:
            raise ValueError("set optimizer.warmup_steps or optimizer.warmup_share, not both")
        if self.cycles and not self.schedule.startswith("cosine"):
            raise ValueError("optimizer.cycles needs the schedule cosine or cosine_restarts")
        return self


class ParallelConfig(Section):
    tensor: PositiveInt = 1
    pipeline: PositiveInt = 1
    context: PositiveInt = 1
    expert: PositiveInt = 1
    stage_layers: list[PositiveInt] | None = None
    overlap: Switch = "auto"

    @model_validator(mode="after")
    def _one_count_per_stage(self) -> Self:
        if self.stage_layers is not None and len(self.stage_layers) != self.pipeline:
            raise ValueError(f"parallel.stage_layers needs one count for each of the {self.pipeline} pipeline stages")
        return self

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.pipeline * self.context


class LoraConfig(Section):
    rank: PositiveInt | None = None
    alpha: PositiveFloat | None = None
    targets: list[str] | None = Field(default=None, min_length=1)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    dora: bool = False
    adapter: Location | None = None

    @field_validator("targets", mode="before")
    @classmethod
    def _split_commas(cls, targets: Any) -> Any:
        return [name.strip() for name in targets.split(",")] if isinstance(targets, str) else targets

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        shaping = self.rank or self.alpha or self.targets or self.dora
        if self.adapter and shaping:
            raise ValueError("lora.adapter brings its own rank, alpha, targets and dora; leave those unset")
        if not self.enabled and (shaping or self.dropout):
            raise ValueError("set lora.rank to turn LoRA on")
        if self.dora and self.dropout:
            raise ValueError("lora.dropout is not supported with lora.dora")
        return self

    @property
    def enabled(self) -> bool:
        return bool(self.rank or self.adapter)


class DpoConfig(Section):
    beta: PositiveFloat = 0.1


class EmaConfig(Section):
    decay: float | None = Field(default=None, gt=0, lt=1)
    warmup: bool = False


class CheckpointConfig(Section):
    every: PositiveInt | None = 100
    keep: PositiveInt | None = 2
    background: bool = False


class LoggingConfig(Section):
    tensorboard: bool = True
    wandb_project: str | None = None
    wandb_name: str | None = None
    peak_tflops: PositiveFloat | None = None
    trace_steps: list[PositiveInt] = Field(default_factory=list)


def transformer_engine_features() -> str | None:
    """The folder of Transformer Engine's inspection features, where that is installed."""
    spec = importlib.util.find_spec("transformer_engine")
    folder = Path(spec.origin).parent / "debug" / "features" if spec and spec.origin else None
    return str(folder) if folder and folder.is_dir() else None


class TensorInspectConfig(Section):
    """Needs the package bridge-inspect."""

    enabled: bool = False
    features: dict[str, Any] | Location | None = None
    feature_dirs: list[Location] | None = None
    log_dir: Location | None = None
    init_training_step: NonNegativeInt = 0
    allow_custom_feature_dirs: bool = False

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

    task: str = "language"
    output: Location | None = None
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    lora: LoraConfig = Field(default_factory=LoraConfig)
    dpo: DpoConfig = Field(default_factory=DpoConfig)
    ema: EmaConfig = Field(default_factory=EmaConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    logging: LoggingConfig = Field(default_factory=LoggingConfig)
    tensor_inspect: TensorInspectConfig = Field(default_factory=TensorInspectConfig)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
