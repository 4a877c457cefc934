"""The Bridge config that an Oumi config becomes."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from bridge.builders.configs import DatasetSplitParams, LoraWeightInitialization, ModelParams, PeftParams, PeftSaveMode
from bridge.builders.errors import OumiConfigError
from bridge.data.config import DataConfig
from bridge.settings import Location, Section
from bridge.training.best import Best
from bridge.training.config import ConfigContainer

LATEST_RULES = 2


def as_datasets(sources: Any) -> list[dict[str, Any]]:
    """Bridge's sources, such as the file in `data.train=chats.jsonl`, as Oumi's data sets."""
    entries = [s if isinstance(s, dict) else {"path": s} for s in (sources if isinstance(sources, list) else [sources])]
    try:
        total = sum(float(entry.get("weight") or 0) for entry in entries)
    except (TypeError, ValueError):
        raise OumiConfigError("The weight of a data source should be a number.") from None
    return [
        {"dataset_name": str(entry.get("path", ""))}
        | {key: value for key, value in entry.items() if key not in ("path", "weight") and value is not None}
        | ({"mixture_proportion": float(entry["weight"]) / total} if entry.get("weight") else {})
        for entry in entries
    ]


def _as_split(value: Any) -> Any:
    return value if isinstance(value, dict | DatasetSplitParams | None) else {"datasets": as_datasets(value)}


type Split = Annotated[DatasetSplitParams | None, BeforeValidator(_as_split)]


class OumiDataConfig(DataConfig):
    train: Split = None  # type: ignore[assignment]
    """A split as Oumi writes it, or any of Bridge's sources."""
    validation: Split = None  # type: ignore[assignment]
    """The same, for validation."""

    @field_validator("train", "validation")
    @classmethod
    def _all_or_none_weighted(cls, sources: Any) -> Any:
        return sources  # a split checks its own proportions

    @model_validator(mode="after")
    def _one_kind_of_validation(self) -> Self:
        if self.validation_share:
            raise ValueError("an Oumi run takes no data.validation_share; give the splits slices such as train[:5%]")
        return self


class OumiSettings(Section):
    tokenizer_name: Location | None = None
    """Where the tokenizer comes from, if not from `model.source`."""
    tokenizer_pad_token: str | None = None
    """The pad token of the saved tokenizer."""
    tokenizer_kwargs: dict[str, Any] = Field(default_factory=dict)
    """For loading the tokenizer."""
    chat_template: str | None = None
    """The name of a bundled template, or `auto` for the tokenizer's own."""
    model_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Override the values of the model's `config.json`."""
    attn_implementation: str | None = None
    """For a model that runs in transformers."""
    freeze_layers: list[str] = Field(default_factory=list)
    """Paths of modules that are not trained."""
    lora_exclude_modules: list[str] | None = None
    """Expressions for modules that get no adapter. Unset, `lora.targets` are PEFT's for the model."""
    lora_target_parameters: list[str] | None = None
    """As in PEFT."""
    lora_modules_to_save: list[str] | None = None
    """As in PEFT."""
    lora_bias: str = "none"
    """As PEFT's `bias`."""
    lora_init_weights: LoraWeightInitialization = LoraWeightInitialization.DEFAULT
    """How adapters start."""
    max_prompt_length: PositiveInt | None = None
    """For DPO and GRPO: a longer prompt loses its start."""
    reward_functions: list[str] = Field(default_factory=list)
    """The registered names of GRPO's rewards."""
    reward_function_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of each, by its name."""
    data_seed: NonNegativeInt = 42
    """For the order of the rows, in place of `train.seed`."""
    save_final_model: bool = True
    """At the end, write the model into the run folder."""
    peft_save_mode: PeftSaveMode = PeftSaveMode.ADAPTER_ONLY
    """What that means under LoRA."""
    load_best_model_at_end: bool = False
    """The final model is that of the best step by `checkpoint.best`."""
    save_epoch: bool = False
    """Set `checkpoint.every` to an epoch, unless it is set."""
    eval_epoch: bool = False
    """Set `train.validate_every` to an epoch, unless it is set."""
    metrics_function: str | None = None
    """A registered function of each validation's predictions."""
    logging_steps: NonNegativeInt = 50
    """Steps between the lines of `metrics_rank0000.jsonl`."""
    logging_strategy: Literal["steps", "epoch", "no"] = "steps"
    """`epoch` writes those lines at the end of each epoch instead, and `no` only for validations."""
    logging_first_step: bool = False
    """Write one for step 1 too."""
    include_performance_metrics: bool = False
    """Also write `telemetry_rank0000.json`."""
    log_model_summary: bool = False
    """Print the model's modules."""
    use_deterministic: bool = False
    """Ask torch for deterministic CUDA kernels."""
    empty_device_cache_steps: NonNegativeInt | None = None
    """Steps between releases of CUDA's cached memory."""
    rows_per_pass: PositiveInt = 8
    """For a custom model, in place of `train.micro_batch_tokens`."""
    from_script: bool = False
    """Records that the model and the rows were a script's own objects."""
    rules: int = Field(default=1, ge=1, le=LATEST_RULES)
    """From 2, DPO refers to a starting adapter, and Bridge's own layers train `lora_modules_to_save` and experts."""
    notices: list[str] = Field(default_factory=list)
    """What the translation changed. They are shown when training starts."""


class OumiConfig(ConfigContainer):
    can_add_tokens: ClassVar[bool] = False
    path_keys: ClassVar[tuple[str, ...]] = (*ConfigContainer.path_keys, "oumi.tokenizer_name")

    task: str = "oumi"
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
        return ModelParams(
            self.model.source or "",
            model_revision=self.model.revision,
            trust_remote_code=self.model.trust_remote_code,
            load_pretrained_weights=self.model.init == "source",
            **self._kept_of(ModelParams),
        )

    def peft_params(self) -> PeftParams:
        lora = self.lora
        assert lora.rank is not None
        return PeftParams(
            lora.rank, lora.alpha or 2 * lora.rank, lora.dropout, lora.targets, **self._kept_of(PeftParams)
        )
