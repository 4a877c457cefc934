"""The Bridge config that an Oumi config becomes."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from bridge.builders.configs import DatasetSplitParams, LoraWeightInitialization, ModelParams, PeftParams, PeftSaveMode
from bridge.builders.errors import OumiConfigError
from bridge.data.config import DataConfig
from bridge.settings import Location, Section
from bridge.training.best import Best
from bridge.training.config import ConfigContainer, FixedVocabularyModelConfig

LATEST_RULES = 2


def as_datasets(sources: Any) -> list[dict[str, Any]]:
    """Bridge's sources, such as the file in `data.train=chats.jsonl`, as Oumi's data sets."""
    listed = sources if isinstance(sources, list) else [sources]
    entries = [source if isinstance(source, dict) else {"path": source} for source in listed]
    try:
        total = sum(float(entry.get("weight") or 0) for entry in entries)
    except (TypeError, ValueError):
        raise OumiConfigError("The weight of a data source should be a number.") from None
    datasets = []
    for entry in entries:
        options = {key: value for key, value in entry.items() if key not in ("path", "weight") and value is not None}
        dataset: dict[str, Any] = {"dataset_name": str(entry.get("path", "")), **options}
        if entry.get("weight"):
            dataset["mixture_proportion"] = float(entry["weight"]) / total
        datasets.append(dataset)
    return datasets


def _as_split(value: Any) -> Any:
    return value if isinstance(value, dict | DatasetSplitParams | None) else {"datasets": as_datasets(value)}


type Split = Annotated[DatasetSplitParams | None, BeforeValidator(_as_split)]


_USE_SLICES = "is not for an Oumi run, whose splits take slices such as train[:5%]"


class OumiDataConfig(DataConfig, without=["validation_share"], reason=_USE_SLICES):
    """The `data` section, with Oumi's splits in place of Bridge's sources."""

    train: Split = None  # type: ignore[assignment]
    """The training data: Oumi's `data.train` section, or any source that Bridge takes."""
    validation: Split = None  # type: ignore[assignment]
    """The validation data: Oumi's `data.validation` section, or any source that Bridge takes."""

    @field_validator("train", "validation")
    @classmethod
    def _all_or_none_weighted(cls, sources: Any) -> Any:
        return sources  # a split checks its own proportions

    @model_validator(mode="after")
    def _one_kind_of_validation(self) -> Self:
        return self  # the rules for Bridge's own sources do not apply to a split


class OumiSettings(Section):
    """The settings of an Oumi config for which Bridge has no key of its own."""

    tokenizer_name: Location | None = None
    """The Hub name or folder of the tokenizer. Default: `model.source`."""
    tokenizer_pad_token: str | None = None
    """The pad token to give the saved tokenizer."""
    tokenizer_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the tokenizer's `from_pretrained`."""
    chat_template: str | None = None
    """The name of one of the bundled chat templates, or `auto` for the tokenizer's own."""
    model_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Values that override those in the model's `config.json`."""
    attn_implementation: str | None = None
    """transformers' `attn_implementation`, for a model that runs in transformers' own layers."""
    freeze_layers: list[str] = Field(default_factory=list)
    """The paths of modules that are not trained."""
    lora_exclude_modules: list[str] | None = None
    """Regular expressions for modules that get no LoRA adapter. If this is unset, `lora.targets` defaults to PEFT's
    choice for the model."""
    lora_target_parameters: list[str] | None = None
    """PEFT's `target_parameters`: parameters that get an adapter though they are not linear layers."""
    lora_modules_to_save: list[str] | None = None
    """PEFT's `modules_to_save`: modules that are trained in full beside the adapters."""
    lora_bias: str = "none"
    """PEFT's `bias`: which biases are trained beside the adapters."""
    lora_init_weights: LoraWeightInitialization = LoraWeightInitialization.DEFAULT
    """How the adapters' weights are initialised."""
    max_prompt_length: PositiveInt | None = None
    """For DPO and GRPO: a prompt with more tokens than this is truncated from its start."""
    reward_functions: list[str] = Field(default_factory=list)
    """GRPO's reward functions, by the names that they were registered under."""
    reward_function_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for each reward function, by its name."""
    data_seed: NonNegativeInt = 42
    """The random seed for the order of the rows, in place of `train.seed`."""
    save_final_model: bool = True
    """Export the model into the run folder when training ends."""
    peft_save_mode: PeftSaveMode = PeftSaveMode.ADAPTER_ONLY
    """What that export holds after a LoRA run: the adapter, the base model too, or merged weights."""
    load_best_model_at_end: bool = False
    """Export the best step by `checkpoint.best`, and not the last one."""
    save_epoch: bool = False
    """Save a checkpoint after each epoch, unless `checkpoint.every` is set."""
    eval_epoch: bool = False
    """Validate after each epoch, unless `train.validate_every` is set."""
    metrics_function: str | None = None
    """The registered name of a function that computes metrics from each validation's predictions."""
    logging_steps: NonNegativeInt = 50
    """Write a line to `metrics_rank0000.jsonl` every N steps."""
    logging_strategy: Literal["steps", "epoch", "no"] = "steps"
    """When those lines are written: by `steps`, after each `epoch`, or (`no`) only for validations."""
    logging_first_step: bool = False
    """Also write a line for step 1."""
    include_performance_metrics: bool = False
    """Also write performance figures to `telemetry_rank0000.json`."""
    log_model_summary: bool = False
    """Print the model's modules before training."""
    use_deterministic: bool = False
    """Ask torch to use deterministic CUDA kernels."""
    empty_device_cache_steps: NonNegativeInt | None = None
    """Release CUDA's cached memory every N steps."""
    rows_per_pass: PositiveInt = 8
    """For a custom model: the rows in one forward pass, in place of `train.micro_batch_tokens`."""
    from_script: bool = False
    """Set by Bridge when the model and the data were objects that a script gave to the trainer."""
    rules: int = Field(default=1, ge=1, le=LATEST_RULES)
    """Set by Bridge: the version of the translation, so that an older run resumes as it began. From 2, DPO's reference
    includes a starting adapter, and Bridge's own layers train `lora_modules_to_save` and experts."""
    notices: list[str] = Field(default_factory=list)
    """Set by Bridge: what it changed in translating the Oumi config. These are printed when training starts."""


class OumiConfig(ConfigContainer):
    """All the settings of a run that was described by an Oumi config."""

    path_keys: ClassVar[tuple[str, ...]] = (*ConfigContainer.path_keys, "oumi.tokenizer_name")

    task: str = "oumi"
    model: FixedVocabularyModelConfig = Field(default_factory=FixedVocabularyModelConfig)
    data: OumiDataConfig = Field(default_factory=OumiDataConfig)
    oumi: OumiSettings = Field(default_factory=OumiSettings)

    @property
    def validates(self) -> bool:
        has_rows = self.data.validation or self.oumi.from_script
        return bool(has_rows and (self.train.validate_every or self.oumi.eval_epoch))

    def final_step(self, last_step: int, best: Best | None) -> int:
        """The step whose weights are the run's result."""
        if self.oumi.load_best_model_at_end and best is not None and best.step is not None:
            return best.step
        return last_step

    def _kept_of(self, kind: Any) -> dict[str, Any]:
        return {name: value for name, value in self.oumi if name in kind.__dataclass_fields__}

    def model_params(self) -> ModelParams:
        """The model's settings as Oumi's `model` section."""
        return ModelParams(
            self.model.source or "",
            model_revision=self.model.revision,
            trust_remote_code=self.model.trust_remote_code,
            load_pretrained_weights=self.model.init == "source",
            **self._kept_of(ModelParams),
        )

    def peft_params(self) -> PeftParams:
        """The LoRA settings as Oumi's `peft` section."""
        lora = self.lora
        assert lora.rank is not None
        return PeftParams(
            lora.rank, lora.alpha or 2 * lora.rank, lora.dropout, lora.targets, **self._kept_of(PeftParams)
        )
