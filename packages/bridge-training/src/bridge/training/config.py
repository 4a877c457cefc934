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

TEXT_KEYS = ("objective", "dpo", "kto", "grpo", "distill", "eval")
"""The keys and sections of a config that only a model which writes text reads."""
TEXT_TRAIN_KEYS = ("loss", "cache_tokens")
"""The keys of `train` that only such a model reads."""


class FixedVocabularyModelConfig(ModelConfig, without=["add_tokens"], reason="is for the text recipes"):
    """The `model` section of a task that cannot add rows to its model's embedding."""


class TrainConfig(Section):
    """How long a run lasts, how large its steps are, and how often it validates."""

    steps: PositiveInt | None = Field(default=None, le=MAX_STEPS)
    """The number of optimizer steps to train for. The data repeats if it runs out. Overriding this unsets
    `train.epochs`, and the reverse."""
    epochs: PositiveFloat | None = Field(default=None, le=MAX_EPOCHS)
    """The number of passes over the data, rounded up to whole steps. Default: 1, unless `train.steps` is set."""
    seed: NonNegativeInt = 0
    """The random seed for shuffling, new weights and dropout."""
    batch_size: int = Field(default=16, ge=1, le=MAX_BATCH_SIZE)
    """The global batch size: rows in each optimizer step, over all GPUs. Up to 1,048,576."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in one forward pass. Lower it to save memory: gradients accumulate until the step is complete. A
    longer row gets a pass of its own. Default: 2048 on CPUs and 8192 on GPUs."""
    cache_tokens: PositiveInt | None = None
    """The size of each GPU's key-value cache while the model generates, in tokens of prompts and replies. Default:
    eight times `train.micro_batch_tokens`."""
    loss: str | None = None
    """Your own loss in place of cross entropy, as `module:function`. It takes logits and labels, and returns each
    token's loss."""
    validate_every: PositiveInt | None = 100
    """Validate every N steps, and also before the first step and after the last. `null` turns validation off."""
    patience: PositiveInt | None = None
    """Early stopping: end the run after this many validations in a row without improvement. It watches the metric in
    `checkpoint.best`, or else the validation loss or reward."""
    preview: list[str] = Field(default_factory=list)
    """Prompts that show what the model has learnt. A text model answers them before and after training, and a diffusion
    model draws them as it trains."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set train.steps or train.epochs, not both")
        return self


class EmaConfig(Section):
    """An exponential moving average (EMA) of the weights."""

    decay: float | None = Field(default=None, gt=0, lt=1)
    """Keep an exponential moving average of the trained weights with this decay, such as 0.999. `export` and `generate`
    then use it, unless given `--no-ema`."""
    warmup: bool = False
    """Use a lower decay early on, at most step / (step + 9), so that the average of a short run is not dominated by the
    starting weights."""


class CheckpointConfig(Section):
    """When checkpoints are saved, and which are kept."""

    every: PositiveInt | None = 100
    """Save a checkpoint every N steps. The last step is always saved, even with `null`."""
    every_minutes: PositiveFloat | None = None
    """Also save whenever this many minutes have passed since the last save."""
    keep: PositiveInt | None = 2
    """How many of the latest checkpoints to keep. `null` keeps all."""
    best: str | None = Field(default=None, min_length=1)
    """Also keep the checkpoint with the best value of this validation metric, such as `val_loss`."""
    lower_is_better: bool | None = None
    """Whether a lower value of `checkpoint.best` is better. Default: true if its name has the word loss, perplexity,
    error, wer, cer, mse, mae or rmse."""
    background: bool = False
    """Write each checkpoint in the background, during the next step's forward and backward passes."""


class LoggingConfig(Section):
    """Where metrics go, beside `metrics.jsonl` in the run folder."""

    tensorboard: bool = True
    """Write every metric for TensorBoard, to `tensorboard/` in the run folder."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project. Needs the `wandb` extra."""
    wandb_name: str | None = None
    """The run's name in Weights & Biases. Default: the run folder's name."""
    peak_tflops: PositiveFloat | None = None
    """One GPU's peak TFLOP/s, from which model FLOPs utilisation (MFU) is computed. Bridge knows it for common GPUs in
    bf16."""
    trace_steps: list[PositiveInt] = Field(default_factory=list)
    """Steps to profile, such as `[5, 6]`. Each rank writes a trace for Perfetto to `traces/` in the run folder."""


def transformer_engine_features() -> str | None:
    """The folder of Transformer Engine's inspection features, where that is installed."""
    spec = importlib.util.find_spec("transformer_engine")
    folder = Path(spec.origin).parent / "debug" / "features" if spec and spec.origin else None
    return str(folder) if folder and folder.is_dir() else None


class TensorInspectConfig(Section):
    """Statistics of each layer's tensors during training."""

    enabled: bool = False
    """Log statistics of each layer's tensors during training. Needs the package bridge-inspect."""
    features: dict[str, Any] | Location | None = None
    """Which statistics to log for which layers: an nvdlfw-inspect config, as a YAML file or a mapping. Default: every
    layer, every 25 steps."""
    feature_dirs: list[Location] | None = None
    """Folders of Python files that define nvdlfw-inspect features of your own."""
    log_dir: Location | None = None
    """The folder for the statistics. Default: `inspect/` in the run folder."""
    init_training_step: NonNegativeInt = 0
    """Only for a training loop of your own: the number of steps that it has already done."""
    allow_custom_feature_dirs: bool = False
    """Allow the Python files in `tensor_inspect.feature_dirs` to run."""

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
    """All the settings of a run. A task with other keys offers a subclass, under the task's name in the entry point
    group `bridge.configs`."""

    path_keys: ClassVar[tuple[str, ...]] = ("model.source", "lora.adapter", "tensor_inspect.log_dir")
    """The keys with paths that exports and reports read. A run folder records them as absolute paths."""
    code_keys: ClassVar[tuple[str, ...]] = ("callbacks", "train.loss", "eval.metrics", "grpo.rewards")
    """The keys that may name a user's function. Those in a run folder's config are never imported."""

    task: str = "language"
    """The kind of model and data, such as `language`. The recipe sets it, and it decides which keys exist."""
    output: Location | None = None
    """The run folder, for checkpoints and logs. If it already holds a checkpoint, the run resumes from there."""
    objective: ObjectiveName | None = None
    """The training method, for a model that writes text. Default: `sft`, or `dpo` when `task` is `dpo`."""
    callbacks: Names = Field(default_factory=list)
    """Your own callbacks, each as `module:name` of a class or of a function that returns one. They run on every
    rank."""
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

    @property
    def validates(self) -> bool:
        """Whether the run has validation rows, and is set to use them."""
        return bool(self.train.validate_every and (self.data.validation or self.data.validation_share))

    def to_yaml(self) -> str:
        """Every key with its value, as a file that `bridge train` takes."""
        return to_yaml(self.model_dump(mode="json"))
