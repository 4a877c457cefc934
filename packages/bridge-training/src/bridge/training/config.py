"""A run's settings. `docs/configuration.md` is generated from the fields and their docstrings."""

import importlib.util
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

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
from bridge.yaml_values import to_yaml

MAX_BATCH_SIZE = 1 << 20
MAX_STEPS = 10**12
MAX_EPOCHS = 10**6
MAX_LORA_RANK = 1 << 14
MAX_GROUP_SIZE = 4096

type Precision = Literal["fp32", "bf16"]
type Switch = Literal["auto"] | bool


class ModelConfig(Section):
    source: Location | None = None
    """A Hub name, or a folder with `config.json`, a tokenizer and safetensors weights."""
    revision: str | None = None
    """A Hub branch, tag or commit."""
    init: Literal["source", "random"] = "source"
    """`random` keeps the source's config and tokenizer and draws new weights from `train.seed`."""
    layers: PositiveInt | None = None
    """Keep only this many of the first layers."""
    precision: Precision | None = None
    """`bf16` keeps fp32 master weights and gradients; unset, it is chosen where the processor has bf16 instructions."""
    compile: Switch = "auto"
    """Compile the layers of a packed model; `auto` does so on GPUs, and on CPUs from 50M parameters."""
    recompute: bool = False
    """Keep only each layer's input, and compute the rest again in the backward pass."""
    dropout: bool = True
    """`false` turns off any dropout or router noise that the source's config asks for."""
    backend: Literal["megatron", "te", "transformers"] | None = None
    """Unset, Megatron layers where the model has a family, and otherwise the transformers model itself."""
    fp8: Literal["tensorwise", "blockwise", "mxfp8"] | None = None
    """The FP8 recipe, with the `te` backend."""
    trust_remote_code: bool = False
    """Let the source's own Python code run."""
    add_tokens: list[str] = Field(default_factory=list)
    """New special tokens, as a list or joined by commas; under LoRA, the embedding and the head are then trained."""

    @field_validator("add_tokens", mode="before")
    @classmethod
    def _split_commas(cls, tokens: Any) -> Any:
        return [token.strip() for token in tokens.split(",")] if isinstance(tokens, str) else tokens or []

    @field_validator("add_tokens")
    @classmethod
    def _distinct_tokens(cls, tokens: list[str]) -> list[str]:
        if not all(token.strip() and token.isprintable() for token in tokens):
            raise ValueError("a token is empty, or holds a character that cannot be printed")
        if len(set(tokens)) < len(tokens):
            raise ValueError("a token is listed twice")
        return tokens

    @model_validator(mode="after")
    def _fp8_needs_te(self) -> Self:
        if self.fp8 and self.backend != "te":
            raise ValueError("model.fp8 needs model.backend=te")
        return self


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
    validate_every: PositiveInt | None = 100
    """Steps between validations, which also follow the first and last step; `null` for none."""
    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a gain in `checkpoint.best`, or else in the loss."""
    preview: list[str] = Field(default_factory=list)
    """Prompts to sample: text before and after training, pictures while it goes on."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set train.steps or train.epochs, not both")
        return self


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 5e-5
    """AdamW's peak learning rate."""
    min_lr: NonNegativeFloat = 0.0
    """Where decay would arrive one step after the last."""
    schedule: Literal["constant", "linear", "cosine", "cosine_restarts", "wsd"] = "constant"
    """What follows the warm-up; `wsd` is constant, then linear."""
    warmup_steps: NonNegativeInt = 0
    """Step k of these uses k / `warmup_steps` of the peak."""
    warmup_share: float = Field(default=0.0, ge=0, le=1)
    """The warm-up as a part of the run instead, rounded up to whole steps."""
    warmup_from_zero: bool = False
    """Step k uses (k - 1) / `warmup_steps`, as in transformers."""
    cycles: PositiveFloat | None = None
    """Periods of `cosine`, or descents of `cosine_restarts`; unset, one descent."""
    decay_share: float = Field(default=0.2, gt=0, le=1)
    """The part of the run in which `wsd` decays."""
    weight_decay: NonNegativeFloat = 0.0
    """Spares norms, biases and other one-dimensional parameters."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """The decay of Adam's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    clip: NonNegativeFloat | None = 1.0
    """The largest gradient norm; 0 or `null` for no clipping."""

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
    tensor: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Ranks that share each weight matrix, with sequence parallelism."""
    pipeline: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Stages that the layers are divided into."""
    context: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Ranks that share each pack."""
    expert: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Ranks that share the experts."""
    stage_layers: list[PositiveInt] | None = None
    """The number of layers on each stage; unset, even."""
    overlap: Switch = "auto"
    """Reduce gradients during the backward pass; `auto` does so on GPUs."""

    @model_validator(mode="after")
    def _one_count_per_stage(self) -> Self:
        if self.stage_layers is not None and len(self.stage_layers) != self.pipeline:
            raise ValueError(f"parallel.stage_layers needs one count for each of the {self.pipeline} pipeline stages")
        return self

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.pipeline * self.context


class LoraConfig(Section):
    rank: PositiveInt | None = Field(default=None, le=MAX_LORA_RANK)
    """Setting it turns LoRA on; up to 16,384."""
    alpha: PositiveFloat | None = None
    """The update is scaled by `alpha / rank`; unset, twice the rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Hugging Face names, as a list or joined by commas; unset, all linear layers."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """On the adapter's input."""
    dora: bool = False
    """Train a magnitude for each output as well; takes no dropout."""
    adapter: Location | None = None
    """A PEFT adapter's folder to start from, in place of rank, alpha, targets and dora."""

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
    """How strongly the model is held to its reference."""
    reference: Literal["base", "adapter"] | None = None
    """With `lora.adapter`: the source alone, which is the default, or with that adapter as it starts, as in TRL."""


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
    can_add_tokens: ClassVar[bool] = True

    task: str = "language"
    """The kind of training; a recipe sets it, and it decides which further keys exist."""
    output: Location | None = None
    """The run folder."""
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
